"""A step as a graph, run in the fastest way that gives stock SVI's results."""

import torch
from torch import Tensor

from ppl_devices.compiler.backends.native import NativeExecutable
from ppl_devices.compiler.backends.protocol import Executable, Job
from ppl_devices.compiler.build import build
from ppl_devices.compiler.engine import Engine, with_reason
from ppl_devices.compiler.trace.recorder import Guard
from ppl_devices.core.options import Compile
from ppl_devices.core.placement import CPU
from ppl_devices.inference.fitting.step._runners import (
    BatchTensors,
    GraphRunner,
    NativeRunner,
    StepRunner,
)
from ppl_devices.inference.fitting.step.graph import (
    Example,
    repeats,
    share_graph,
    share_inputs,
    step_graph,
)
from ppl_devices.inference.fitting.step.noise import NoiseLayout, NoiseStream, StepNoise
from ppl_devices.inference.fitting.step.shared import SharedRunner, Sharing
from ppl_devices.inference.fitting.step.state import FlatState


class CompiledStep:
    """Raises `UntraceableError` if not even the replayed graph repeats `example`.

    Args:
        calls: how many steps it is expected to take.
        sharing: makes `run` a collective. Building and testing the step is not one.
    """

    def __init__(
        self,
        example: Example,
        state: FlatState,
        compile: Compile,
        calls: int,
        memory_limit: int | None,
        sharing: Sharing | None = None,
    ) -> None:
        self.state, self._device = state, example.loss.device
        self._layout = NoiseLayout(example.recording.draws)
        self._runner, self.engine = _best_runner(
            example, state, self._layout, sharing, compile, calls
        )
        self.noise = NoiseStream(self._layout, self._device, memory_limit)
        self._rates: list[Tensor] = []
        self._guards, self._gradient = example.recording.guards, example.gradient

    def begin(self, most: int) -> int:
        """Read the parameters and the optimiser. Gives how many steps the block may have."""
        count = min(most, self.noise.ready())
        self.state.read(into=self._runner.state)
        self._rates = self.state.rates(count)
        return count

    def is_untouched(self) -> bool:
        """Whether the parameters, moments and buffers are as `begin` found or `run` left them."""
        pairs = zip(self.state.read(), self._runner.state, strict=True)
        return all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in pairs)

    def run(self, count: int, batches: BatchTensors) -> list[float]:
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

    def take_noise(self) -> StepNoise:
        """The noise of the step at which a block halted, so that stock SVI can take that step."""
        rows = [rows[0] for rows in self.noise.peek(1)]
        self.noise.advance(1)
        return StepNoise(self._layout.draws, self._layout.unpack(rows))

    def failed_guard(self, batch: list[Tensor], noise: list[Tensor]) -> Guard | None:
        """The first guard that does not hold in the next step, if it has this batch and noise."""
        with torch.no_grad():
            found = self._gradient(*self.state.arguments(self.state.read()), *batch, *noise)
        flags = zip(self._guards, self.state.results(found)[-1], strict=True)
        return next((guard for guard, holds in flags if not holds), None)


def _best_runner(
    example: Example,
    state: FlatState,
    layout: NoiseLayout,
    sharing: Sharing | None,
    compile: Compile,
    calls: int,
) -> tuple[StepRunner, Engine]:
    feeds, runners = example.feeds(layout), list[StepRunner]()
    if sharing is None:
        job = Job(step_graph(example, state, layout), example.inputs(layout))
    else:  # Only the gradient is compiled.
        given = example, state, layout
        job = Job(share_graph(*given, sharing.order), share_inputs(*given))

    def is_right(runner: StepRunner) -> bool:
        with torch.no_grad():
            for held, value in zip(runner.state, example.before, strict=True):
                held.copy_(value)
            losses = runner.run(feeds, [example.batch])
        return bool(losses) and repeats(example, state, losses[0], runner.state)

    def check(step: Executable) -> bool:
        if sharing is not None:
            runners[:] = [SharedRunner(step, example, state, layout, sharing)]
        elif isinstance(step, NativeExecutable) and step.device == CPU:
            runners[:] = [NativeRunner(step, state.group_count)]
        else:
            runners[:] = [GraphRunner(step, example.loss, state.group_count, len(example.before))]
        return is_right(runners[0])

    _, engine = build(job, compile, calls=calls, check=check, subject="step")
    (runner,) = runners
    if isinstance(runner, SharedRunner):
        runner.join()
    elif (
        job.device.type == "cuda"
        and isinstance(runner, GraphRunner)
        and not runner.capture(is_right)
    ):
        engine = with_reason(engine, "its step could not be kept as a CUDA graph")
    return runner, engine
