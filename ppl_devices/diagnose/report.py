"""What `audit` returns."""

import os
from dataclasses import dataclass

import torch

from ppl_devices.core.placement import dtype_name
from ppl_devices.diagnose.table import aligned

_ROWS_SHOWN = 40
_LONGEST_PATH = 100


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One tensor that is on the wrong device or has the wrong dtype.

    Attributes:
        path: the site, variable or attribute path that leads to it.
        device: where it is.
        dtype: its dtype. For a model wrapped by another policy, that policy's.
        shape: its shape; None for such a model, and for a device or dtype that an object remembers.
        source: for a run of a model, the user's `file:line`.
        code: the text of that line.
    """

    path: str
    device: torch.device
    dtype: torch.dtype | None
    shape: tuple[int, ...] | None
    source: str | None = None
    code: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class AuditReport:
    """Every misplaced tensor of an object, or of one run of a model. Print it for a table."""

    expected: str
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        count = len(self.findings)
        if count == 0:
            return f"Every tensor is on {self.expected}."
        lines = aligned([_cells(finding) for finding in self.findings[:_ROWS_SHOWN]])
        if count > _ROWS_SHOWN:
            lines.append(f"  and {count - _ROWS_SHOWN:,} more, in .findings")
        subject = "1 tensor is" if count == 1 else f"{count:,} tensors are"
        remedy = "Run the model as policy.wrap(model), or move these with policy.move(...)."
        return "\n".join([f"{subject} not on {self.expected}", *lines, remedy])


def _cells(finding: Finding) -> list[str]:
    where = os.path.basename(finding.source or "")
    return [
        _shortened(finding.path),
        str(finding.device),
        "" if finding.dtype is None else dtype_name(finding.dtype),
        "" if finding.shape is None else str(finding.shape),
        f"{where}, in `{finding.code}`" if finding.code else where,
    ]


def _shortened(path: str) -> str:
    """One long path would widen every row."""
    half = _LONGEST_PATH // 2
    return path if len(path) <= _LONGEST_PATH else f"{path[:half]}...{path[-half:]}"
