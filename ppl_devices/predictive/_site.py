"""What is known of a sample site, in plain values that need no Pyro."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["latent", "observed", "deterministic", "factor"]


class Plate(NamedTuple):
    """A plate around a site. A sequential one has no `dim`, and `step` counts its iterations."""

    name: str
    dim: int | None
    size: int  # -1 where the model gives none
    step: int = 0


@dataclass(frozen=True, kw_only=True)
class Site:
    kind: Kind
    shape: tuple[int, ...]
    event_dim: int
    plates: tuple[Plate, ...]  # outermost first
    # The shape of the log probability; None where the distribution has none.
    point_shape: tuple[int, ...] | None
    enumerable: bool = False
    marked_for_enumeration: bool = False
    improper: bool = False
    masked: bool = False
    switched_off: bool = False  # masked as a whole


def quoted(names: Iterable[object], limit: int = 6) -> str:
    """Site names for a message."""
    listed = [f'"{name}"' for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
