"""What is known of a model's sites, in plain values that need neither Pyro nor PyMC."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Literal, NamedTuple

from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, quoted, warn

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
    discrete: bool = False
    auxiliary: bool = False  # a guide's own, which the model lacks
    # The names that the user wrote, if this is an auxiliary site of a reparameterisation or a mask.
    aliases: tuple[str, ...] = ()
    conditioned: bool = False  # observed by `poutine.condition`, and not by `obs=`
    redrawn: bool = False  # a latent site whose draws the caller wants ignored
    given: bool = False  # an observed site whose data the caller wants kept


Sites = Mapping[str, Site]


def names_of(sites: Sites, *kinds: Kind) -> list[str]:
    return [name for name, site in sites.items() if site.kind in kinds]


def fixed_by(drawn: Collection[str], sites: Sites) -> list[str]:
    """The latent sites that take their values from the draws named in `drawn`."""
    return [name for name in names_of(sites, "latent") if name in drawn and not sites[name].redrawn]


def checked_patterns(option: str, given: object) -> tuple[str, ...]:
    """An option that takes one site name or several."""
    names = () if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UnsupportedTypeError(f"{option} must be a list of site names; found {given!r}.")
    return tuple(dict.fromkeys(names))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Only `*` is special, as site names often have brackets."""
    return any(
        re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name)
        if "*" in pattern
        else pattern == name
        for pattern in patterns
    )


def select(
    option: str, patterns: Iterable[str], known: Collection[str], what: str = "sites"
) -> list[str]:
    """The names in `known` that match, in the order of the patterns. Each pattern must match."""
    found = {each: [name for name in known if matches(name, [each])] for each in patterns}
    if unknown := [pattern for pattern, names in found.items() if not names]:
        raise InvalidValueError(
            f"{option}= names {quoted(unknown)}; with these arguments, the model's {what} are "
            f"{quoted(known, limit=20) or 'none'}. Choose among those."
        )
    return list(dict.fromkeys(name for names in found.values() for name in names))


def fits(shape: Sequence[int], site: Sequence[int]) -> bool:
    """Whether a draw is the site's: padded on the left as by `Predictive`, or squeezed."""

    def unpadded(sizes: Sequence[int]) -> list[int]:
        return list(dropwhile(lambda size: size == 1, sizes))

    return unpadded(shape) == unpadded(site) or list(shape) == [n for n in site if n != 1]


def check_named(option: str, patterns: Iterable[str], sites: Sites, kind: Kind) -> None:
    """Each pattern must match a site of this kind, by its name or an alias."""
    names = [each for name in names_of(sites, kind) for each in (*sites[name].aliases, name)]
    select(option, patterns, dict.fromkeys(names), f"{kind} sites")


def misfits(draws: Mapping[str, Tensor], sites: Sites, leading: int) -> list[str]:
    """The latent sites whose draws, after `leading` axes, have another shape than the site."""
    fixed = fixed_by(draws, sites)
    return [name for name in fixed if not fits(draws[name].shape[leading:], sites[name].shape)]


def check_sizes(draws: Mapping[str, Tensor], sites: Sites, leading: int) -> None:
    """A draw of another size than its site might broadcast, and nothing would be raised."""
    for name in misfits(draws, sites, leading):
        found = f"each of its draws has shape {tuple(draws[name].shape[leading:])}"
        raise misfit(name, found, sites[name].shape)


def fixed_draws(draws: Mapping[str, Tensor], sites: Sites) -> dict[str, Tensor]:
    """Of draws along the first axis, those that the model is run at, in their sites' shapes."""
    check_sizes(draws, sites, 1)
    return {k: draws[k].reshape(len(draws[k]), *sites[k].shape) for k in fixed_by(draws, sites)}


def misfit(name: str, found: str, site: Sequence[int]) -> InvalidValueError:
    return InvalidValueError(
        f'The latent site "{name}" has shape {tuple(site)} with these arguments, but {found}. '
        "Its draws belong to the rows or groups that were fitted, so pass arguments of that size. "
        f'For new ones, policy.predict(..., redraw=["{name}"]) draws it from the model instead.'
    )


def warn_of_ignored_data(names: Collection[str], otherwise: str = "") -> None:
    """For observed sites that a prediction draws afresh and reads, but does not return."""
    if names:
        warn(
            f"The data passed for {quoted(names)} bears on the result, but is not used: observed "
            "sites are drawn afresh. To use it, name the site in given=. If fresh draws are meant, "
            f"add it to sites={otherwise}."
        )
