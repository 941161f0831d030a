"""How a piece of work ran."""

from dataclasses import dataclass, replace
from typing import Literal

import torch


@dataclass(frozen=True, kw_only=True, repr=False)
class Engine:
    """How and where a result was computed.

    Attributes:
        kind: `"compiled"` (machine code), `"traced"` (a recorded graph, replayed) or `"eager"`.
        device: where the model was evaluated.
        reason: why that was not the fastest way, or not the policy's device; otherwise `None`.
    """

    kind: Literal["compiled", "traced", "eager"]
    device: torch.device
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} on {self.device}" + (f" ({self.reason})" if self.reason else "")

    def __repr__(self) -> str:
        return f"Engine({self})"


def joined_reasons(*reasons: str | None) -> str | None:
    """For `Engine.reason`: those that there are."""
    return "; ".join(filter(None, reasons)) or None


def with_reason(engine: Engine, reason: str | None) -> Engine:
    """`engine`, with `reason` after any that it has."""
    return replace(engine, reason=joined_reasons(engine.reason, reason))
