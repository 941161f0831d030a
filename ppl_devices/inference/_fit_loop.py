"""The steps of a fit: compiled in blocks where a graph serves, and by stock SVI where none does."""

import contextlib
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

from ppl_devices.inference._fit_batches import Batch, Batches
from ppl_devices.inference._fit_stock import Gradient, StockSteps
from ppl_devices.inference._fit_tracing import Tracer
from ppl_devices.results._engine import Engine
from ppl_devices.results._fit import Stop
from ppl_devices.svi._compiled import CompiledStep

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

    def is_over(self, losses: list[float]) -> bool:
        """Ask once, as each window ends."""
        mean = math.fsum(losses[-self.window :]) / self.window
        improved = mean < self._best - self._min_delta
        self._best = min(self._best, mean)
        return not improved


class Loop:
    """One run of steps.

    Attributes:
        losses: those of the steps taken. Whatever is raised, the parameters match them.
    """

    def __init__(self, stock: StockSteps, tracer: Tracer, batches: Batches) -> None:
        self.losses: list[float] = []
        self._stock, self._tracer, self._batches = stock, tracer, batches
        self._engines: Counter[Engine] = Counter()
        self._block, self._halts = _FIRST_BLOCK, 0
        self._interrupts = _Interrupts()

    def run(self, steps: int, patience: Patience | None, progress: bool) -> Stop:
        losses = self.losses
        window = patience.window if patience else steps
        with tqdm(total=steps, disable=not progress, unit="step", desc="Fitting") as bar:
            try:
                with self._interrupts.handled():
                    while (done := len(losses)) < steps:
                        if (batch := self._batches.next()) is None:
                            return "batches"
                        self._advance(batch, min(steps - done, window - done % window))
                        if progress:
                            recent = losses[-_LOSSES_SHOWN:]
                            bar.set_postfix_str(f"loss {sum(recent) / len(recent):.6g}", False)
                            bar.update(len(losses) - done)
                        ends_window = len(losses) % window == 0 and len(losses) < steps
                        if patience and ends_window and patience.is_over(losses):
                            return "patience"
            except KeyboardInterrupt:
                return "interrupt"
        return "steps"

    def engine(self, device: Any) -> Engine:
        refusal, traced = self._tracer.refusal, self._engines.total()
        if refusal is not None:
            since = f"after {traced} steps as a graph, " if traced else ""
            return Engine(kind="eager", device=device, reason=since + refusal)
        if not self._tracer.is_uniform and 2 * traced < len(self.losses) - _LEARNING_STEPS:
            reason = "its minibatches differ in shape, or hold more than dense tensors"
            return Engine(kind="eager", device=device, reason=reason)
        if not traced:
            reason = "recording a graph would take longer than it would save in a fit so short"
            return Engine(kind="eager", device=device, reason=reason)
        return self._engines.most_common(1)[0][0]

    def _advance(self, batch: Batch, most: int) -> None:
        """Take at least one step."""
        tracer = self._tracer
        if batch.change is not None:
            tracer.refuse(f"`{batch.change}` changes between minibatches")
        compiled = tracer.compiled_for(batch)
        if compiled is not None and not compiled.state.is_in_step():
            tracer.refuse("minibatches of different shapes train different parameters")
        elif compiled is not None:
            self._run_block(compiled, most)
            return
        self._stock_step(lambda: tracer.gradient(batch, len(self.losses)))

    def _run_block(self, compiled: CompiledStep, most: int) -> None:
        start = time.perf_counter()
        count, tensors = self._batches.alike(compiled.begin(min(most, self._block)))
        with self._interrupts.held():
            losses = compiled.run(count, tensors)
            self.losses += losses
        if losses:
            self._batches.advance(len(losses))
            self._engines[compiled.engine] += len(losses)
            parameters = compiled.state.parameters
            self._stock.previous = list(zip(parameters, compiled.previous_values(), strict=True))
        if len(losses) < count:
            self._redo(compiled)
            return
        self._watch()
        # The steps' results do not depend on where blocks end, so the clock may choose that.
        pace = (time.perf_counter() - start) / count
        self._block = max(1, min(4 * self._block, int(_SECONDS_A_BLOCK / max(pace, 1e-9))))

    def _redo(self, compiled: CompiledStep) -> None:
        """Stock SVI takes the step that the graph would not, or says what is wrong with it."""
        batch = self._batches.next()
        assert batch is not None
        self._halts += 1
        if self._halts > _FREE_HALTS + len(self.losses) // _STEPS_A_HALT:
            self._tracer.refuse("too many steps overflowed, or took another branch inside Pyro")
        noise = compiled.take_noise()
        self._stock_step(lambda: self._stock.gradient(lambda: self._tracer.call(batch), noise))

    def _stock_step(self, differentiate: Callable[[], Gradient]) -> None:
        with self._interrupts.held():
            loss, parameters = differentiate()
            self._stock.update(parameters)
            self.losses.append(loss)
        self._batches.advance(1)
        self._tracer.learn()
        self._watch()

    def _watch(self) -> None:
        if self._batches.streams:
            self._batches.watch = self._tracer.watch()


class _Interrupts:
    """Ctrl-C waits for the end of a step or a block, unless it is pressed again."""

    def __init__(self) -> None:
        self._is_held = self._is_waiting = False

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        if self._is_waiting:
            raise KeyboardInterrupt

    def _on_signal(self, *_: Any) -> None:
        if self._is_waiting or not self._is_held:
            raise KeyboardInterrupt
        self._is_waiting = True
