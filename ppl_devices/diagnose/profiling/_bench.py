"""Timing one device within a budget. What is too slow or too large runs with fewer chains."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from torch import Tensor

from ppl_devices.core.available import room_on
from ppl_devices.core.errors import first_line
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.diagnose.profiling import _engines
from ppl_devices.diagnose.profiling._measure import peak_bytes, seconds_for
from ppl_devices.diagnose.profiling.report import Kind, Obstacle, Timing
from ppl_devices.models.batched import BatchedModel

_SHARE_FOR_A_CALL = 1 / 60  # of the whole profile's time
_LONGEST_TIMING = 0.25  # seconds, unless one call takes more
_GRADIENTS_TO_TRACE = 50  # Recording and checking a graph take up to this many eager ones.
_WORTHWHILE_GROWTH = 2


class Limits(NamedTuple):
    seconds: float
    memory: int | None
    compile: bool


class _Cost(NamedTuple):
    """What was measured, with `chains` chains."""

    kind: Kind
    chains: int
    seconds: float  # a gradient
    setup_seconds: float
    shared_bytes: int
    bytes_per_chain: float

    def bytes_for(self, chains: int) -> int:
        return round(self.shared_bytes + chains * self.bytes_per_chain)


class Bench:
    """Call `time_eager`, and then `time_fastest`.

    Attributes:
        timings: the rows so far.
        notes: why some are missing, or not compiled.
    """

    def __init__(self, placement: Placement, counts: Sequence[int], limits: Limits) -> None:
        self.timings: list[Timing] = []
        self.notes: list[str] = []
        self._placement, self._device = placement, placement.device
        self._counts, self._limits = counts, limits
        self._call_seconds = limits.seconds * _SHARE_FOR_A_CALL
        self._timing_seconds = min(_LONGEST_TIMING, self._call_seconds)
        self._ready: tuple[BatchedModel, Tensor, _Cost] | None = None

    def time_eager(self, place: Callable[[Placement], tuple[BatchedModel, Tensor]]) -> None:
        """`place` gives the model, and a point at which its density is finite."""
        try:
            start = perf_counter()
            model, point = place(self._placement)
            setup = perf_counter() - start
            peak = peak_bytes(lambda: model(point[None]), self._device, ())
            # Eager chains take turns: each adds a point and a gradient, and no speed.
            own = 2 * point.nbytes
            cost = _Cost("eager", 1, self._time(_engines.eager(model, point[None])), setup, 0, peak)
            self._ready = model, point, cost
            cost = cost._replace(shared_bytes=peak - own, bytes_per_chain=own)
            for chains in self._counts:
                if _is_worth_timing(count := self._affordable(cost, chains), cost, chains):
                    seconds = self._time(_engines.eager(model, point.repeat(count, 1))) / count
                    cost = cost._replace(chains=count, seconds=seconds)
                self._add(cost, chains)
        except Exception as error:
            if self._device == CPU:
                raise  # The model is at fault, and not a device.
            self._ready = None
            self._leave_out("eager", self._obstacle(error))

    def time_fastest(self, deadline: float) -> None:
        if self._ready is None:
            return
        (model, point, eager), self._ready = self._ready, None
        kind: Kind = "compiled" if self._limits.compile else "traced"
        try:
            self._time_graphs(model, point, eager, kind, deadline)
        except Exception as error:
            obstacle = self._obstacle(error)
            last = self.timings[-1].kind
            self._leave_out(kind if last == "eager" else last, obstacle)
        if model.reason is not None:
            self.notes.append(f"Only eager, as {model.reason}.")

    def _time_graphs(
        self, model: BatchedModel, point: Tensor, eager: _Cost, kind: Kind, deadline: float
    ) -> None:
        start, needed = perf_counter(), _GRADIENTS_TO_TRACE * eager.seconds
        if start + needed > deadline:
            return self._run_out_of_time(kind)
        model.trace(point)
        tracing = perf_counter() - start
        # Until a graph has run, a chain is taken to cost what an eager one does.
        cost = eager._replace(chains=0)
        for chains in self._counts:
            while _is_worth_timing(count := self._affordable(cost, chains), cost, chains):
                # Batching a graph takes about as long as tracing it did.
                if cost.chains and perf_counter() + tracing + count * cost.seconds > deadline:
                    break
                if (found := self._measure(model, point.repeat(count, 1), deadline)) is None:
                    return None
                setup = eager.setup_seconds + tracing + found.setup_seconds
                cost = found._replace(setup_seconds=setup)
            self._add(cost, chains)

    def _measure(self, model: BatchedModel, points: Tensor, deadline: float) -> _Cost | None:
        if model.graph is None:
            return None
        start, chains = perf_counter(), len(points)
        gradients = _engines.fastest(
            model,
            points,
            compile=self._limits.compile,
            seconds_left=deadline - start,
            note=self.notes.append,
        )
        if gradients is None:
            return None
        kind, repeat, weigh, shared = gradients
        setup = perf_counter() - start
        own = max(1, weigh() - shared) / chains
        return _Cost(kind, chains, self._time(repeat) / chains, setup, shared, own)

    def _time(self, repeat: Callable[[int], object]) -> float:
        return seconds_for(repeat, self._device, self._timing_seconds)

    def _affordable(self, cost: _Cost, chains: int) -> int:
        """Running out of the host's memory would end the process, so half is left spare."""
        room = min(room_on(self._device).nbytes / 2, self._limits.memory or float("inf"))
        in_time = self._call_seconds / cost.seconds
        # So little is saved by leaving out less than half that it is not worth an estimate.
        count = chains if chains <= _WORTHWHILE_GROWTH * in_time else in_time
        return max(1, int(min(count, room / cost.bytes_per_chain)))

    def _add(self, cost: _Cost, chains: int) -> None:
        fits = cost.chains == chains or (
            (chains - cost.chains) * cost.bytes_per_chain <= room_on(self._device).nbytes
        )
        timing = Timing(
            device=self._device,
            kind=cost.kind,
            chains=chains,
            seconds=cost.seconds if fits else None,
            peak_bytes=cost.bytes_for(chains),
            setup_seconds=cost.setup_seconds if fits else None,
            timed_chains=cost.chains,
            obstacle=None if fits else "out of memory",
        )
        self.timings.append(timing)

    def _obstacle(self, error: Exception) -> Obstacle:
        if is_out_of_memory(error):
            return "out of memory"
        self.notes.append(f"On {self._device}: {type(error).__name__}: {first_line(error)}")
        return "failed"

    def _run_out_of_time(self, kind: Kind) -> None:
        self.notes.append("Tracing would take too long. Pass a larger seconds= to time it.")
        self._leave_out(kind, "out of time")

    def _leave_out(self, kind: Kind, obstacle: Obstacle) -> None:
        done = sum((timing.kind == "eager") == (kind == "eager") for timing in self.timings)
        self.timings += [
            Timing(device=self._device, kind=kind, chains=chains, obstacle=obstacle)
            for chains in self._counts[done:]
        ]


def _is_worth_timing(count: int, cost: _Cost, wanted: int) -> bool:
    return count > cost.chains and (count == wanted or count >= _WORTHWHILE_GROWTH * cost.chains)
