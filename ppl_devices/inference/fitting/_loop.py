"""The steps of a fit: compiled in blocks where a graph serves, and by stock SVI where none does."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ppl_devices.core.errors import warn
from ppl_devices.core.interrupts import on_ctrl_c
from ppl_devices.core.progress import progress_bar
from ppl_devices.inference.fitting._batches import Batches
from ppl_devices.inference.fitting._shards import FitShards, Plan
from ppl_devices.inference.fitting._state import FitState
from ppl_devices.inference.fitting._tracer import Tracer
from ppl_devices.inference.fitting.step.compiled import CompiledStep
from ppl_devices.results.fit import Stop

_FIRST_BLOCK = 8
_SECONDS_A_BLOCK = 0.2  # how long Ctrl-C and the progress bar may have to wait
_LOSSES_SHOWN = 100


class Patience:
    """Stops when `window` steps in a row are on average no better than the best such window."""

    def __init__(self, window: int, min_delta: float) -> None:
        self.window, self._min_delta, self._best = window, min_delta, math.inf
        self._seen, self._has_improved = 0, True

    def is_over(self, losses: Sequence[float]) -> bool:
        """Whether such a window ends with the last of `losses`."""
        while self._seen + self.window <= len(losses):
            mean = math.fsum(losses[self._seen : self._seen + self.window]) / self.window
            self._has_improved = mean < self._best - self._min_delta
            self._best, self._seen = min(self._best, mean), self._seen + self.window
        return self._seen == len(losses) and not self._has_improved


def take_steps(
    state: FitState,
    tracer: Tracer,
    batches: Batches,
    shards: FitShards | None,
    *,
    steps: int,
    patience: Patience,
    progress: bool,
    save_if_due: Callable[[], None],
) -> Stop | None:
    """Gives why the fit stopped, or `None` if a second Ctrl-C cut a step short."""
    losses, block, interrupts = state.losses, _FIRST_BLOCK, _Interrupts(shards is not None)

    def plan(stop: Stop | None) -> Plan:
        if stop is not None or (compiled := tracer.compiled_for(batches.next())) is None:
            return Plan(stop)
        most = min(block, steps - len(losses), patience.window - len(losses) % patience.window)
        count = compiled.begin(min(most, compiled.state.most_steps))
        tensors = batches.alike(count)
        return Plan() if refuses_writes(compiled, count) else Plan(None, compiled, tensors)

    def refuses_writes(compiled: CompiledStep, block_steps: int) -> bool:
        """A generator that resets or clamps a parameter must run between any two steps.

        Values are compared, since a write through `.data` leaves no other sign.
        """
        if not batches.streams or block_steps < 2 or compiled.is_untouched():
            return False
        tracer.refuse("its batches write to its parameters")
        warn(
            f"The batches write to a parameter, and up to {block_steps} of them were read ahead of "
            f"their steps, so that may have taken effect too early. The remaining steps are stock "
            f"SVI's, which reads none ahead. To avoid both, make such changes between two fits."
        )
        return True

    def stock_step() -> None:
        batch = batches.next()
        with shards.step(batch) if shards else nullcontext(tracer.gradient(batch)) as gradient:
            state.update(gradient)
            batches.advance(1)
            tracer.learn(batch, gradient)

    bar = progress_bar(
        shown=progress, total=steps, initial=len(losses), unit="step", desc="Fitting"
    )
    last_block: tuple[CompiledStep, int] | None = None  # unless a stock step has followed it
    try:
        with bar, on_ctrl_c(interrupts.on_signal):
            while (done := len(losses)) < steps:
                if patience.is_over(losses):
                    return "patience"
                stop = batches.wait()  # Ctrl-C is not held back while a loader is slow.
                if last_block is not None:
                    refuses_writes(*last_block)
                with interrupts.held():
                    stop, start = (
                        "interrupt" if interrupts.is_waiting else stop,
                        time.perf_counter(),
                    )
                    stop, compiled, tensors = shards.agree(plan, stop) if shards else plan(stop)
                    if stop is not None:
                        return stop
                    kept = 0 if compiled is None else tracer.run(compiled, tensors)
                    batches.advance(kept)
                    if compiled is None or kept < len(tensors):
                        last_block = None
                        stock_step()
                    else:
                        last_block = compiled, kept
                        # No result depends on where blocks end, so the clock may choose that.
                        pace = max((time.perf_counter() - start) / kept, 1e-9)
                        block = max(1, min(4 * block, int(_SECONDS_A_BLOCK / pace)))
                if progress:
                    recent = losses[-_LOSSES_SHOWN:]
                    bar.set_postfix_str(f"loss {sum(recent) / len(recent):.6g}", False)
                    bar.update(len(losses) - done)
                with interrupts.held():
                    if len(losses) < steps:
                        save_if_due()
    except KeyboardInterrupt:
        return None if interrupts.has_cut else "interrupt"
    return "steps"


class _Interrupts:
    """Ctrl-C waits for the end of a step or a block, unless it is pressed again.

    If `is_polled`, it waits until the loop looks at `is_waiting`, so that ranks stop together.
    """

    def __init__(self, is_polled: bool) -> None:
        self.is_waiting = self.has_cut = self._is_held = False
        self._is_polled = is_polled

    @contextmanager
    def held(self) -> Iterator[None]:
        self._is_held = True
        try:
            yield
        except BaseException:
            self.has_cut = True
            raise
        finally:
            self._is_held = False
        if self.is_waiting and not self._is_polled:
            raise KeyboardInterrupt

    def on_signal(self, *_: object) -> None:
        if self.is_waiting or not (self._is_held or self._is_polled):
            raise KeyboardInterrupt
        self.is_waiting = True
