"""The steps of a fit: compiled in blocks where a graph serves, and by stock SVI where none does."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.interrupts import on_ctrl_c
from ppl_devices.core.placement import CPU
from ppl_devices.core.progress import progress_bar
from ppl_devices.inference.fitting._batches import Batch, Batches
from ppl_devices.inference.fitting._state import Gradient, StockSteps
from ppl_devices.inference.fitting._tracer import Mean, Tracer
from ppl_devices.inference.fitting.step.compiled import CompiledStep
from ppl_devices.results.fit import Stop

_FIRST_BLOCK = 32
_SECONDS_A_BLOCK = 0.2  # how long Ctrl-C and the progress bar may have to wait
_LEARNING_STEPS = 4
_FREE_HALTS = 8
_STEPS_A_HALT = 20
_LOSSES_SHOWN = 100


class Patience:
    """Stops when `window` steps in a row are on average no better than the best such window."""

    def __init__(self, window: int, min_delta: float) -> None:
        self.window, self._min_delta, self._best = window, min_delta, math.inf
        self._seen, self._has_improved = 0, True

    def is_over(self, losses: list[float]) -> bool:
        """Whether such a window ends with the last of `losses`."""
        while self._seen + self.window <= len(losses):
            mean = math.fsum(losses[self._seen : self._seen + self.window]) / self.window
            self._has_improved = mean < self._best - self._min_delta
            self._best, self._seen = min(self._best, mean), self._seen + self.window
        return self._seen == len(losses) and not self._has_improved


class Loop:
    """One run of steps.

    Attributes:
        losses: those of the steps taken. Whatever is raised, the parameters match them.
    """

    def __init__(self, stock: StockSteps, tracer: Tracer, batches: Batches) -> None:
        self.losses: list[float] = []
        self._losses, self._converted = torch.empty(0, dtype=torch.float64, device=CPU), 0
        self.stock, self.tracer, self.batches = stock, tracer, batches
        self._engines: Counter[Engine] = Counter()
        self._block, self._halts = _FIRST_BLOCK, 0
        self._interrupts = _Interrupts()

    def run(
        self, steps: int, patience: Patience | None, progress: bool, pause: Callable[[], bool]
    ) -> Stop:
        """`pause` is called between blocks, and says whether it did anything."""
        losses = self.losses
        window = patience.window if patience else steps
        bar = progress_bar(
            shown=progress, total=steps, initial=len(losses), unit="step", desc="Fitting"
        )
        try:
            with bar, self._interrupts.handled():
                while (done := len(losses)) < steps:
                    if patience and patience.is_over(losses):
                        return "patience"
                    if stop := self._advance(min(steps - done, window - done % window)):
                        return stop
                    if progress:
                        recent = losses[-_LOSSES_SHOWN:]
                        bar.set_postfix_str(f"loss {sum(recent) / len(recent):.6g}", False)
                        bar.update(len(losses) - done)
                    with self._interrupts.held():
                        if len(losses) < steps and pause():
                            self._watch()
        except KeyboardInterrupt:
            return "interrupt"
        return "steps"

    @property
    def is_between_steps(self) -> bool:
        """False once a second Ctrl-C, or an error, has cut a step short."""
        return not self._interrupts.has_cut

    def history(self) -> dict[str, Any]:
        """Plain data for `resume`."""
        engines = [(each.kind, each.reason, count) for each, count in self._engines.items()]
        return {"engines": engines, "halts": self._halts, "tracer": self.tracer.knowledge()}

    def resume(self, history: Mapping[str, Any], done: int, is_moved: bool) -> None:
        """On another device, or in another dtype, the best engine has to be found anew."""
        self.tracer.resume(None if is_moved else history["tracer"], done)
        self._watch()
        if is_moved:
            return
        self._halts = history["halts"]
        for kind, reason, count in history["engines"]:
            self._engines[Engine(kind=kind, device=self.stock.device, reason=reason)] = count

    def loss_tensor(self) -> Tensor:
        """Only the losses since the last call are converted. What it gives is never rewritten."""
        done, kept = len(self.losses), self._converted
        if done > len(self._losses):
            grown = torch.empty(max(done, 2 * kept), dtype=torch.float64, device=CPU)
            grown[:kept], self._losses = self._losses[:kept], grown
        self._losses[kept:done] = torch.tensor(self.losses[kept:], dtype=torch.float64, device=CPU)
        self._converted = done
        return self._losses[:done]

    def finish(self) -> None:
        """After the last step."""

    def engine(self) -> Engine:
        device, taken = self.stock.device, len(self.losses) - self.tracer.since
        refusal, traced = self.tracer.refusal, self._engines.total()
        if refusal is not None:
            since = f"after {traced} steps as a graph, " if traced else ""
            return Engine(kind="eager", device=device, reason=since + refusal)
        if not self.tracer.is_uniform and 2 * traced < taken - _LEARNING_STEPS:
            reason = "its minibatches differ in shape, or hold more than dense tensors"
            return Engine(kind="eager", device=device, reason=reason)
        if not traced:
            reason = "recording a graph would take longer than it would save in a fit so short"
            return Engine(kind="eager", device=device, reason=reason)
        return self._engines.most_common(1)[0][0]

    def _advance(self, most: int) -> Stop | None:
        """Take at least one step, or say why not."""
        if (batch := self.batches.next()) is None:
            return "batches"
        with self._interrupts.held():
            compiled = self._compiled_for(batch)
            start = time.perf_counter()
            if compiled is None:
                self._stock_step(lambda: self.tracer.gradient(batch, len(self.losses)))
            else:
                self._run_block(compiled, *self._plan(compiled, most), start)
        return None

    def _compiled_for(self, batch: Batch) -> CompiledStep | None:
        tracer = self.tracer
        if batch.change is not None:
            tracer.refuse(f"`{batch.change}` changes between minibatches")
        if tracer.rehearse(batch):
            self._watch()
        compiled = tracer.compiled_for(batch)
        if compiled is not None and not compiled.state.is_in_step():
            tracer.refuse("minibatches of different shapes train different parameters")
            return None
        return compiled

    def _plan(self, compiled: CompiledStep, most: int) -> tuple[int, list[list[Tensor]]]:
        return self.batches.alike(compiled.begin(min(most, self._block)))

    def _run_block(
        self, compiled: CompiledStep, count: int, tensors: list[list[Tensor]], start: float
    ) -> None:
        losses = compiled.run(count, tensors)
        self.losses += losses
        if losses:
            self.batches.advance(len(losses))
            self._engines[compiled.engine] += len(losses)
            parameters = compiled.state.parameters
            self.stock.previous = list(zip(parameters, compiled.previous_values(), strict=True))
        if len(losses) < count:
            self._redo(compiled)
            return
        self._watch()
        # The steps' results do not depend on where blocks end, so the clock may choose that.
        pace = (time.perf_counter() - start) / count
        self._block = max(1, min(4 * self._block, int(_SECONDS_A_BLOCK / max(pace, 1e-9))))

    def _redo(self, compiled: CompiledStep) -> None:
        """Stock SVI takes the step that the graph would not, or says what is wrong with it."""
        batch = self.batches.next()
        assert batch is not None
        self._halts += 1
        if self._halts > _FREE_HALTS + len(self.losses) // _STEPS_A_HALT:
            self.tracer.refuse("too many steps overflowed, or took another branch inside Pyro")
        noise = compiled.take_noise()
        self._stock_step(lambda: self.stock.gradient(lambda: self.tracer.call(batch), noise))

    def _stock_step(self, differentiate: Callable[[], Gradient]) -> None:
        self._update(differentiate())

    def _update(self, gradient: Gradient, mean: Mean | None = None) -> None:
        self.stock.update(gradient.parameters)
        self.losses.append(gradient.loss if mean is None else mean.loss)
        self.batches.advance(1)
        self.tracer.learn(mean)
        self._watch()

    def _watch(self) -> None:
        if self.batches.streams:
            self.batches.watch = self.tracer.watch()


class _Interrupts:
    """Ctrl-C waits for the end of a step or a block, unless it is pressed again."""

    def __init__(self) -> None:
        self.is_waiting = self.has_cut = self._is_held = False
        self.is_polled = False  # The loop then asks for `is_waiting` when it suits it.

    def handled(self) -> contextlib.AbstractContextManager[None]:
        return on_ctrl_c(self._on_signal)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._is_held = True
        try:
            yield
        except BaseException:
            self.has_cut = True
            raise
        finally:
            self._is_held = False
        if self.is_waiting and not self.is_polled:
            raise KeyboardInterrupt

    def _on_signal(self, *_: Any) -> None:
        if self.is_waiting or not (self._is_held or self.is_polled):
            raise KeyboardInterrupt
        self.is_waiting = True
