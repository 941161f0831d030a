"""Choosing how ticks are run: the fastest way that the model, the device and the policy allow."""

import dataclasses

from torch import Tensor

from ppl_devices.compiler.backends.graph import GraphExecutable, replayed
from ppl_devices.compiler.backends.native import NativeExecutable
from ppl_devices.compiler.backends.protocol import Executable, Job
from ppl_devices.compiler.build import build, reason_to_fall_back
from ppl_devices.compiler.engine import Engine, with_reason
from ppl_devices.compiler.errors import CompileError, UntraceableError
from ppl_devices.core.options import Compile
from ppl_devices.models.batched import BatchedModel
from ppl_devices.nuts.native import NativeStepper, tick_epilogue
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState, on_host
from ppl_devices.nuts.stepper import EagerStepper, GraphStepper, Stepper
from ppl_devices.nuts.tick import Workspace
from ppl_devices.nuts.trial import adopt_cuda_graph, follows_plain_tick

_TYPICAL_TICKS_PER_DRAW = 12


class TickEngine:
    """Compiles the density at once, so that the search for starts can use it.

    Args:
        points: one for each chain, at which the density is finite.
        iterations: how many the run is taken to have.
        why_not: the reason to report if `compile` is false although the policy did not say so.
        with_ticks: false if only the density is wanted.
    """

    def __init__(
        self,
        model: BatchedModel,
        points: Tensor,
        compile: Compile,
        iterations: int,
        why_not: str | None = None,
        *,
        with_ticks: bool = True,
    ) -> None:
        self._model, self._device, rows = model, points.device, len(points)
        self._density: Executable | None = None
        if model.graph is None:
            return
        epilogue = tick_epilogue(points, has_guards=bool(model.guards)) if with_ticks else None
        try:
            self._density, self._engine = build(
                Job(model.graph, [points], has_rows=True, epilogue=epilogue),
                compile,
                calls=iterations * _TYPICAL_TICKS_PER_DRAW,
                check=lambda density: model.matches(density, rows),
            )
        except UntraceableError as error:
            model.distrust_graph(error)
            return
        model.use(self._density, rows)
        if compile is False and why_not is not None:
            self._engine = dataclasses.replace(self._engine, reason=why_not)

    @property
    def engine(self) -> Engine:
        """How the density runs. The model may give up its graph at any call."""
        if self._model.graph is None:
            return Engine(kind="eager", device=self._device, reason=self._model.reason)
        return self._engine

    def stepper(
        self, state: ChainState, settings: Settings, work: Workspace
    ) -> tuple[Stepper, Engine]:
        """Compiled and captured ticks are used only once they have done what the plain one does."""
        density, engine = self._density, self.engine
        if density is None or engine.kind == "eager":
            return EagerStepper(self._model, work), engine
        stepper: Stepper = GraphStepper(density, work, replayed)
        if engine.kind == "compiled":
            try:
                stepper = self._compiled(density, state, settings, work)
            except Exception as error:
                if self._model.graph is None:
                    return self.stepper(state, settings, work)
                reason = reason_to_fall_back(error, "model")
                engine = Engine(kind="traced", device=self._device, reason=reason)
        needs_graph = self._device.type == "cuda" and stepper.batch is None
        if needs_graph and not adopt_cuda_graph(stepper, state):
            engine = with_reason(engine, "its ticks could not be kept as a CUDA graph")
        return stepper, engine

    def _compiled(
        self, density: Executable, state: ChainState, settings: Settings, work: Workspace
    ) -> Stepper:
        stepper: Stepper
        if isinstance(density, NativeExecutable):
            stepper = NativeStepper(density, work)
        else:
            assert isinstance(density, GraphExecutable)
            stepper = GraphStepper(density, work, density.translate)
        if not follows_plain_tick(stepper, on_host(self._model, self._device), state, settings):
            raise CompileError("the compiled tick does not give the plain tick's results")
        return stepper
