"""Choosing how ticks are run: the fastest way that the model, the device and the policy allow."""

from torch import Tensor

from ppl_devices.compiler.backends.cpp.program import Program
from ppl_devices.compiler.backends.inductor import compile_with_inductor, require_inductor
from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.engine import Engine, joined_reasons
from ppl_devices.compiler.errors import CompileError
from ppl_devices.compiler.fallback import Compile, reason_to_replay
from ppl_devices.compiler.payoff import compiling_pays
from ppl_devices.models.batched import BatchedModel
from ppl_devices.nuts.block import behave_alike, trial_run
from ppl_devices.nuts.native import native_stepper
from ppl_devices.nuts.state import ChainState
from ppl_devices.nuts.stepper import (
    TICKS_AT_ONCE,
    Stepper,
    captured_stepper,
    eager_stepper,
    graph_stepper,
    trace_tick,
)
from ppl_devices.nuts.tick import Workspace

_TYPICAL_TICKS_PER_DRAW = 12
_OPERATIONS_PER_TICK = 250


class TickEngine:
    """On the CPU the density is compiled at once, so that the search for a start can use it.

    Args:
        iterations: how many the run is taken to have.
        why_not: the reason to give if `compile` is false.
    """

    def __init__(
        self, model: BatchedModel, chains: int, compile: Compile, iterations: int, why_not: str
    ) -> None:
        self.model, self._device = model, model.density.placement.device
        self._program: Program | None = None
        self._why_not = why_not if compile is False else None
        if model.graph is None or compile is False:
            return
        ticks = iterations * _TYPICAL_TICKS_PER_DRAW
        if compile == "auto" and not compiling_pays(
            model.graph, self._device, ticks, rows=chains, other_operations=_OPERATIONS_PER_TICK
        ):
            self._why_not = "compiling would take longer than it would save in a run so short"
            return
        try:
            if self._device.type == "cpu":
                program = Program(model.graph, chains)
                if not model.evaluate_with(program):
                    raise CompileError("the compiled code does not give the model's values")
                self._program = program
            else:
                require_inductor(self._device)
        except Exception as error:
            self._why_not = reason_to_replay(error, "The model")

    def stepper(self, state: ChainState, work: Workspace) -> tuple[Stepper, Engine]:
        """Compiled and captured code is used only once it has done what the plain tick does."""
        model = self.model
        if model.guards:  # Only the model's own call checks them.
            return eager_stepper(model, work), self.density_alone(state.position.to(self._device))
        if self._program is not None and model.graph is not None:
            try:
                stepper = native_stepper(self._program, work)
                _check(stepper, eager_stepper(model, work), state, work)
                return stepper, Engine(kind="compiled", device=self._device)
            except Exception as error:
                self._why_not = reason_to_replay(error, "The model")
        density = model.as_one_graph(state.position.to(self._device))
        if density is None:
            engine = Engine(kind="eager", device=self._device, reason=model.reason)
            return eager_stepper(model, work), engine

        example = trial_run(state, work)
        trace, inputs = trace_tick(
            lambda x: density(x)[:2], example.tree, example.noise(1)[0], work
        )
        stepper = graph_stepper(replay(trace), work)
        if self._why_not is None:
            try:
                compiled = graph_stepper(compile_with_inductor(trace, inputs), work)
                _check(compiled, stepper, state, work)
                stepper = compiled
            except Exception as error:
                self._why_not = reason_to_replay(error, "The model")
        reasons = [self._why_not]
        example = trial_run(state, work)
        captured = captured_stepper(stepper, example.tree, example.noise(TICKS_AT_ONCE))
        if captured is not None and behave_alike(captured, stepper, state, work, TICKS_AT_ONCE):
            stepper = captured
        elif self._device.type == "cuda":
            reasons.append("its ticks could not be kept as a CUDA graph")
        return stepper, Engine(
            kind="traced" if self._why_not else "compiled",
            device=self._device,
            reason=joined_reasons(*reasons),
        )

    def density_alone(self, points: Tensor) -> Engine:
        """Make the model itself fast for as many rows as `points`, where no tick can include it."""
        model, device = self.model, self._device
        if self._program is not None and model.graph is not None:
            return Engine(kind="compiled", device=device)
        if not model.evaluate_as_one_graph(points):
            return Engine(kind="eager", device=device, reason=model.reason)
        reason = self._why_not or "with shard_sites, a model is compiled only on the CPU"
        return Engine(kind="traced", device=device, reason=reason)


def _check(stepper: Stepper, reference: Stepper, state: ChainState, work: Workspace) -> None:
    if not behave_alike(stepper, reference, state, work, ticks=2):
        raise CompileError("the compiled tick does not give the plain tick's results")
