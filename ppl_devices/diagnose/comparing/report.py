"""What `compare` returns."""

from dataclasses import dataclass, field
from typing import Literal

import torch

_ROWS_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One output, site or gradient that is not the same on both devices.

    Attributes:
        name: which one.
        verdict: whether rounding explains it.
        detail: the values at its worst entry.
    """

    name: str
    verdict: Literal["rounding", "mismatch"]
    detail: str


@dataclass(frozen=True, kw_only=True, repr=False)
class ComparisonReport:
    """How a function or model on a device compares with the same on the CPU. Print it.

    Attributes:
        verdict: `"exact"`, `"rounding"` or `"mismatch"`.
        device: the device that was compared with the CPU.
        compared: the names of the outputs, sites and gradients.
        differences: those of them that differ, in the order computed.
        operation: for a mismatch, the first operation that disagrees, with its line.
        layouts: for a mismatch, the verdict with the inputs laid out in other ways.
        notes: what could not be checked, and why.
    """

    verdict: Literal["exact", "rounding", "mismatch"]
    device: torch.device
    compared: tuple[str, ...]
    differences: tuple[Difference, ...] = ()
    operation: str | None = None
    layouts: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        relation = {
            "exact": "agree exactly",
            "rounding": "differ by no more than rounding explains",
            "mismatch": "differ by more than rounding explains",
        }[self.verdict]
        shown = [each for each in self.differences if each.verdict == self.verdict]
        lines = [f"{self.verdict}: {self.device} and the CPU {relation}"]
        lines += [f"  {each.name}: {each.detail}" for each in shown[:_ROWS_SHOWN]]
        if len(shown) > _ROWS_SHOWN:
            lines.append(f"  and {len(shown) - _ROWS_SHOWN:,} more, in .differences")
        if self.operation:
            lines.append(f"First to disagree: {self.operation}")
        for layout, verdict in self.layouts.items():
            outcome = "too" if verdict == "mismatch" else "no longer, so the layout is the cause"
            lines.append(f"With each input as a {layout} they disagree {outcome}.")
        return "\n".join([*lines, *self.notes])
