"""A step as a graph, run in the fastest way that gives stock SVI's results."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ppl_devices.compiler.backends.cpp.program import Program
from ppl_devices.compiler.backends.inductor import compile_with_inductor, require_inductor
from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.engine import Engine, joined_reasons
from ppl_devices.compiler.errors import (
    CompileError,
    UntraceableError,
)
from ppl_devices.compiler.fallback import Compile, reason_to_replay
from ppl_devices.compiler.payoff import compiling_pays
from ppl_devices.compiler.trace.record import Function, Trace
from ppl_devices.inference.fitting.step._noise import NoiseLayout, NoiseStream
from ppl_devices.inference.fitting.step._runners import Batches, GraphRunner, NativeRunner, Runner
from ppl_devices.inference.fitting.step.graph import (
    Example,
    repeats,
    share_graph,
    share_inputs,
    step_graph,
)
from ppl_devices.inference.fitting.step.shared import SharedRunner, Sharing
from ppl_devices.inference.fitting.step.state import State


class CompiledStep:
    """Raises `UntraceableError` if not even the replayed graph repeats `example`.

    Args:
        calls: how many steps it is expected to take.
        sharing: makes `run` a collective. Building and testing the step is not one.
    """

    def __init__(
        self,
        example: Example,
        state: State,
        compile: Compile,
        calls: int,
        memory_limit: int | None,
        sharing: Sharing | None = None,
    ) -> None:
        self.state, self._device = state, example.loss.device
        self._layout = NoiseLayout(example.recording.draws)
        given = example, state, self._layout
        choice = _Choice(*given) if sharing is None else _SharedChoice(*given, sharing)
        self._runner, self.engine = choice.best(compile, calls)
        self.noise = NoiseStream(self._layout, self._device, memory_limit)
        self._rates: list[Tensor] = []

    def begin(self, most: int) -> int:
        """Read the parameters and the optimiser. Gives how many steps the block may have."""
        count = min(most, self.noise.ready())
        self.state.read(into=self._runner.state)
        self._rates = self.state.rates(count)
        return count

    def run(self, count: int, batches: Batches) -> list[float]:
        """The losses of up to `count` steps, after which all is as stock SVI would leave it."""
        feeds = [*(table[:count] for table in self._rates), *self.noise.peek(count)]
        with torch.no_grad():
            losses = self._runner.run(feeds, batches)
        self.state.write(self._runner.state, len(losses))
        self.noise.advance(len(losses))
        return losses

    def previous_values(self) -> list[Tensor]:
        """Of the state's parameters, before the last step kept; good until the next block."""
        return self.state.values(self._runner.previous)

    def take_noise(self) -> Callable[[], AbstractContextManager[Any]]:
        """The noise of the step at which a block halted, so that stock SVI can take that step."""
        rows = [rows[0] for rows in self.noise.peek(1)]
        self.noise.advance(1)
        return lambda: self._layout.replaying(rows)


class _Choice:
    def __init__(self, example: Example, state: State, layout: NoiseLayout) -> None:
        self._example, self._state, self._device = example, state, example.loss.device
        self._feeds = example.feeds(layout)
        self._trace, self._inputs = self._graph(layout)

    def best(self, compile: Compile, calls: int) -> tuple[Runner, Engine]:
        runner, why_not = None, None
        if compile is False:
            why_not = "the policy has compile=False"
        elif compile == "auto" and not compiling_pays(self._trace, self._device, calls):
            why_not = "compiling would take longer than it would save in a fit so short"
        else:
            try:
                runner = self._compiled()
            except Exception as error:
                why_not = reason_to_replay(error, "The step")
        if runner is None:
            runner = self._graph_runner(replay(self._trace))
            if not self._is_right(runner):
                raise UntraceableError("its graph does not give stock SVI's results")
        reasons = [why_not, self._finish(runner)]
        return runner, Engine(
            kind="traced" if why_not else "compiled",
            device=self._device,
            reason=joined_reasons(*reasons),
        )

    def _graph(self, layout: NoiseLayout) -> tuple[Trace, list[Tensor]]:
        example = self._example
        inputs = [*example.before, *(feed[0] for feed in self._feeds), *example.batch]
        return step_graph(example, self._state, layout), inputs

    def _finish(self, runner: Runner) -> str | None:
        """Gives what keeps the runner from being faster, if anything does."""
        is_captured = isinstance(runner, GraphRunner) and runner.capture(self._is_right)
        if self._device.type == "cuda" and not is_captured:
            return "its step could not be kept as a CUDA graph"
        return None

    def _native_runner(self) -> Runner:
        return NativeRunner(self._trace, self._state.group_count)

    def _compiled(self) -> Runner:
        runner: Runner
        if self._device.type == "cpu":
            runner = self._native_runner()
        else:
            require_inductor(self._device)
            runner = self._graph_runner(compile_with_inductor(self._trace, self._inputs))
        if not self._is_right(runner):
            raise CompileError("the compiled step does not give stock SVI's results")
        return runner

    def _graph_runner(self, step: Function) -> GraphRunner:
        counts = self._state.group_count, len(self._example.before)
        return GraphRunner(step, self._inputs, self._example.loss, counts)

    def _is_right(self, runner: Runner) -> bool:
        example = self._example
        with torch.no_grad():
            for held, value in zip(runner.state, example.before, strict=True):
                held.copy_(value)
            losses = runner.run(self._feeds, [example.batch])
        return bool(losses) and repeats(example, self._state, losses[0], runner.state)


class _SharedChoice(_Choice):
    """Chooses for the gradient alone."""

    def __init__(
        self, example: Example, state: State, layout: NoiseLayout, sharing: Sharing
    ) -> None:
        self._layout, self._sharing = layout, sharing
        super().__init__(example, state, layout)

    def _graph(self, layout: NoiseLayout) -> tuple[Trace, list[Tensor]]:
        given = self._example, self._state, layout
        return share_graph(*given, self._sharing.order), share_inputs(*given)

    def _finish(self, runner: Runner) -> None:
        assert isinstance(runner, SharedRunner)
        runner.join()

    def _native_runner(self) -> Runner:
        program = Program(self._trace)
        return self._graph_runner(lambda *inputs: [rows[0] for rows in program(*inputs)])

    def _graph_runner(self, step: Function) -> GraphRunner:
        return SharedRunner(step, self._example, self._state, self._layout, self._sharing)
