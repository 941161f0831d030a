"""Running the model and the ticks in this process. A sharded run overrides the same methods."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.core.memory import return_freed_memory
from ppl_devices.core.options import RunOptions
from ppl_devices.inference.sampling.engine import TickEngine
from ppl_devices.models.batched import BatchedModel, Evaluator
from ppl_devices.nuts.block import BlockRun, block_length, new_workspace
from ppl_devices.nuts.chains import Advance
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.nuts.stepper import EagerStepper, Stepper
from ppl_devices.nuts.tick import Workspace

_LARGE_STATE = 2**19  # numbers


class Runner:
    """Holds the compiled code and the device's buffers. The chains' state is the driver's.

    Call `prepare` once, `begin` before each segment of a run, and then `run_block`.

    Attributes:
        model: evaluates the whole log density.
        engine: how the ticks run, after `begin`.
        why_moved: why the run is not on the policy's device, if it is not.
        is_trusted: false once a graph has proved unfaithful, and the model runs eagerly.
        survives_ctrl_c: whether Ctrl-C can return the draws so far.
    """

    engine: Engine
    survives_ctrl_c = True
    # Ticks can be compiled into one program with the density only if that is the whole model's.
    _fuses_ticks = True

    def __init__(
        self, model: BatchedModel, options: RunOptions, chains: int, why_moved: str | None
    ) -> None:
        self.model: Evaluator = model
        self.options, self.why_moved, self.is_trusted = options, why_moved, True
        self._batched, self._chains = model, chains
        self.device = model.density.placement.device

    def prepare(
        self, point: Tensor, iterations: int, is_trusted: bool = True, began_as: str | None = None
    ) -> None:
        """Trace the model at `point`, and choose the engine.

        Args:
            iterations: the length of run for which to choose.
            began_as: the kind of engine to keep, unless the policy insists on another.
        """
        model, compile, why_not = self._batched, self.options.compile, None
        if compile == "auto" and began_as is not None:
            compile = began_as == "compiled"
            why_not = "the run began uncompiled, and keeps its engine unless compile=True"
        point = point.to(model.density.start.dtype).to(self.device)
        model.trace(point)
        if not is_trusted:
            self._distrust()
        self._ticks = TickEngine(
            model,
            point.repeat(self._chains, 1),
            compile,
            iterations,
            why_not,
            with_ticks=self._fuses_ticks,
        )
        model.drop_examples()

    def begin(self, state: ChainState, settings: Settings) -> int:
        """Make the buffers and the ticks. Returns the most draws that a block can have."""
        self._make_room()
        length = block_length(state.position, settings, self.options.memory_limit)
        has_guards = bool(self._batched.guards)
        work = new_workspace(state, settings, length, self.device, has_guards=has_guards)
        self._stepper, self.engine = self._new_stepper(state, settings, work)
        return length

    def run_block(
        self,
        state: ChainState,
        draws: int,
        *,
        max_depth: int,
        adapting: bool,
        seconds: float,
        watch: Callable[[int], None],
    ) -> Advance:
        """Ctrl-C cuts a block short, and so does the end of `seconds`, once there is one draw.

        Args:
            watch: is told now and then how many of the draws all chains have made.
        """
        self._make_room()
        while True:
            run = BlockRun(self._stepper, state, draws, max_depth=max_depth, adapting=adapting)
            interrupted = False
            try:
                run.run(watch, seconds)
            except KeyboardInterrupt:
                if run.finished == 0 or not self.survives_ctrl_c:
                    raise
                interrupted = True
            if self._confirms_rejections(run):
                break
            self._stepper = EagerStepper(self.model, self._stepper.work)
        if self._batched.graph is None:
            self.engine = self._ticks.engine
        run.finished = self._finished_by_all(run.finished)
        return Advance(*run.collect(), interrupted)

    def end(self) -> None:
        """Free what `begin` made."""
        vars(self).pop("_stepper", None)
        self._make_room()

    def site_values(
        self, positions: Tensor, first: int, device_bytes: float = 0
    ) -> dict[str, Tensor]:
        """For positions (chain, draw, dimension) that begin with draw `first`.

        They are on the host, unless they take fewer than `device_bytes`.
        """
        return self._batched.site_values(positions, first, self.options.memory_limit, device_bytes)

    def terms(self, point: Tensor) -> dict[str, float]:
        """Each site's term of the log density, from the model itself."""
        with torch.no_grad():
            terms = self._batched.density.terms(point.to(self.device))
        return {name: float(term) for name, term in terms.items()}

    def confirms(self, positions: Tensor, log_density: Tensor) -> bool:
        """Whether the model itself has these log densities. If not, it runs eagerly from now on."""
        if not self._is_faithful(positions, log_density):
            self._distrust()
            return False
        return True

    def _make_room(self) -> None:
        if self._chains * self._batched.density.layout.size >= _LARGE_STATE:
            return_freed_memory()

    def _new_stepper(
        self, state: ChainState, settings: Settings, work: Workspace
    ) -> tuple[Stepper, Engine]:
        return self._ticks.stepper(state, settings, work)

    def _confirms_rejections(self, run: BlockRun) -> bool:
        """Whether the model, too, has no density where its graph took another branch."""
        if isinstance(self._stepper, EagerStepper):
            return True  # It calls the model, which checks each point at once.
        if self._batched.guards:
            with contextlib.suppress(UntraceableError):
                self._batched.check_guards(run.rejected())
        return self._batched.graph is not None

    def _finished_by_all(self, finished: int) -> int:
        return finished

    def _is_faithful(self, positions: Tensor, log_density: Tensor) -> bool:
        return self._batched.confirms(positions, log_density)

    def _distrust(self) -> None:
        self.is_trusted = False
        self._batched.distrust_graph()


def planned_iterations(warmup: int, draws: int) -> int:
    """The run length used to decide whether to compile.

    It is at least twice the warm-up, so that a short run and its extension choose the same engine.
    """
    return warmup + max(draws, warmup)
