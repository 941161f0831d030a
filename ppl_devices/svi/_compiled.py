"""A step as a graph, run in the fastest way that gives stock SVI's results."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor

from ppl_devices.core._errors import warn
from ppl_devices.core._memory import is_out_of_memory
from ppl_devices.core.tracing._errors import (
    CompileError,
    NoCompilerError,
    UntraceableError,
    first_line,
)
from ppl_devices.core.tracing._inductor import compile_with_inductor, require_inductor
from ppl_devices.core.tracing._payoff import compiling_pays
from ppl_devices.core.tracing._record import Function
from ppl_devices.core.tracing._replay import replay
from ppl_devices.results._engine import Engine
from ppl_devices.svi._graph import Example, repeats, step_graph
from ppl_devices.svi._noise import NoiseLayout, NoiseStream
from ppl_devices.svi._runners import Batches, GraphRunner, NativeRunner, Runner
from ppl_devices.svi._state import State

Compile = bool | Literal["auto"]


class CompiledStep:
    """Raises `UntraceableError` if not even the replayed graph repeats `example`.

    Args:
        calls: how many steps it is expected to take.
    """

    def __init__(
        self, example: Example, state: State, compile: Compile, calls: int, memory_limit: int | None
    ) -> None:
        self.state, self._device = state, example.loss.device
        self._layout = NoiseLayout(example.recording.draws)
        self._runner, self.engine = _Choice(example, state, self._layout).best(compile, calls)
        self._noise = NoiseStream(self._layout, self._device, memory_limit)
        self._rates: list[Tensor] = []

    def begin(self, most: int) -> int:
        """Read the parameters and the optimiser. Gives how many steps the block may have."""
        count = min(most, self._noise.ready())
        self.state.read(into=self._runner.state)
        self._rates = self.state.rates(count)
        return count

    def run(self, count: int, batches: Batches) -> list[float]:
        """The losses of up to `count` steps, after which all is as stock SVI would leave it."""
        feeds = [*(table[:count] for table in self._rates), *self._noise.peek(count)]
        with torch.no_grad():
            losses = self._runner.run(feeds, batches)
        self.state.write(self._runner.state, len(losses))
        self._noise.advance(len(losses))
        return losses

    def previous_values(self) -> list[Tensor]:
        """Of the state's parameters, before the last step kept; good until the next block."""
        return self.state.values(self._runner.previous)

    def take_noise(self) -> Callable[[], AbstractContextManager[Any]]:
        """The noise of the step at which a block halted, so that stock SVI can take that step."""
        rows = [rows[0] for rows in self._noise.peek(1)]
        self._noise.advance(1)
        return lambda: self._layout.replaying(rows)


class _Choice:
    def __init__(self, example: Example, state: State, layout: NoiseLayout) -> None:
        self._example, self._state, self._device = example, state, example.loss.device
        self._feeds = example.feeds(layout)
        self._trace = step_graph(example, state, layout)
        self._inputs = [*example.before, *(feed[0] for feed in self._feeds), *example.batch]

    def best(self, compile: Compile, calls: int) -> tuple[Runner, Engine]:
        runner, why_not = None, None
        if compile is False:
            why_not = "the policy has compile=False"
        elif compile == "auto" and not compiling_pays(self._trace, self._device, calls):
            why_not = "compiling would take longer than it would save in a fit so short"
        else:
            try:
                runner = self._compiled()
            except NoCompilerError as error:
                why_not = str(error)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                why_not = f"compiling failed ({first_line(error)})"
                warn(f"The step runs as a traced graph, which is slower: {why_not}.")
        if runner is None:
            runner = self._graph_runner(replay(self._trace))
            if not self._is_right(runner):
                raise UntraceableError("its graph does not give stock SVI's results")
        reasons = [why_not]
        is_captured = isinstance(runner, GraphRunner) and runner.capture(self._is_right)
        if self._device.type == "cuda" and not is_captured:
            reasons.append("its step could not be kept as a CUDA graph")
        return runner, Engine(
            kind="traced" if why_not else "compiled",
            device=self._device,
            reason="; ".join(filter(None, reasons)) or None,
        )

    def _compiled(self) -> Runner:
        runner: Runner
        if self._device.type == "cpu":
            runner = NativeRunner(self._trace, self._state.group_count)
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
