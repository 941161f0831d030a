"""What `profile` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from ppl_devices.core.memory import format_bytes
from ppl_devices.core.placement import dtype_name
from ppl_devices.diagnose.table import aligned

Kind = Literal["eager", "traced", "compiled"]
Obstacle = Literal["out of memory", "out of time", "failed"]

_HEADER = ("device", "engine", "chains", "per gradient", "peak memory", "set-up", "")


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One row of a profile: one engine on one device, for one number of chains.

    Attributes:
        device: where the model ran.
        kind: `"eager"`, `"compiled"`, or `"traced"` where `sample` could not compile either.
        chains: how many chains the figures are for.
        seconds: the time of one chain's log density and gradient, when all chains take one.
        peak_bytes: the most that the data and the evaluation hold on the device at once.
        setup_seconds: the time to place, trace and compile the model.
        timed_chains: how many chains were run. If fewer than `chains`, the figures are estimates.
        obstacle: why there is no time: `"out of memory"`, `"out of time"` or `"failed"`.
    """

    device: torch.device
    kind: Kind
    chains: int
    seconds: float | None = None
    peak_bytes: int | None = None
    setup_seconds: float | None = None
    timed_chains: int = 0
    obstacle: Obstacle | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ProfileReport:
    """The cost of a model's gradient on the CPU and on a device. Print it for a table.

    Attributes:
        device: the device that was weighed against the CPU.
        dtype: what both computed in.
        timings: the rows of the table.
        recommendation: one line on where to run `sample`.
        notes: why a row is missing, or not compiled.
    """

    device: torch.device
    dtype: torch.dtype
    timings: tuple[Timing, ...]
    recommendation: str
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        title = f"One chain's log density and gradient, in {dtype_name(self.dtype)}"
        table = aligned([_HEADER, *map(_cells, self.timings)], right=range(2, 6))
        return "\n".join([title, *table, *self.notes, self.recommendation])


def _cells(timing: Timing) -> list[str]:
    remark: str = timing.obstacle or ""
    if timing.obstacle is None and timing.timed_chains < timing.chains:
        remark = f"estimated from {chains_text(timing.timed_chains)}"
    return [
        str(timing.device),
        timing.kind,
        f"{timing.chains:,}",
        "-" if timing.seconds is None else _duration(timing.seconds),
        "-" if timing.peak_bytes is None else format_bytes(timing.peak_bytes),
        "-" if timing.setup_seconds is None else f"{timing.setup_seconds:.1f} s",
        remark,
    ]


def chains_text(count: int) -> str:
    return "1 chain" if count == 1 else f"{count:,} chains"


def rounded(number: float, digits: int) -> str:
    """To significant digits, without an exponent."""
    return f"{float(f'{number:.{digits}g}'):,.10g}"


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{rounded(seconds / size, 3)} {unit}"
    return f"{rounded(seconds * 1e9, 3)} ns"
