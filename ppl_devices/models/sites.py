"""What is known of a sample site, in plain values that need no Pyro."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Literal, NamedTuple

from ppl_devices.core.errors import InvalidValueError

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
    improper: bool = False  # an `ImproperUniform`, or a distribution with `.mask(False)`
    reparameterised: bool = False
    masked: bool = False
    switched_off: bool = False  # masked as a whole


def fits(shape: Sequence[int], site: Sequence[int]) -> bool:
    """Whether a draw is the site's: padded on the left as by `Predictive`, or squeezed."""

    def unpadded(sizes: Sequence[int]) -> list[int]:
        return list(dropwhile(lambda size: size == 1, sizes))

    return unpadded(shape) == unpadded(site) or list(shape) == [n for n in site if n != 1]


def misfit(name: str, found: str, site: Sequence[int]) -> InvalidValueError:
    return InvalidValueError(
        f'The latent site "{name}" has shape {tuple(site)} with these arguments, but {found}. '
        "Its draws belong to the rows or groups that were fitted, so pass arguments of that size. "
        f'For new ones, policy.predict(..., redraw=["{name}"]) draws it from the model instead.'
    )
