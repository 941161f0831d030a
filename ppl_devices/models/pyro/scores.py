"""Scoring sample sites, and adding up their log densities with enumerated sites summed out."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import opt_einsum
import pyro
import torch
from pyro.distributions import Independent, MaskedDistribution
from pyro.ops.contract import contract_to_tensor
from pyro.ops.packed import pack
from pyro.ops.rings import Ring
from torch import Tensor

from ppl_devices.core.errors import quoted
from ppl_devices.models.errors import ModelError
from ppl_devices.models.pyro.support import BoundedMixture, within_support
from ppl_devices.transfer.pyro_private import distribution_mask, enumeration_ids


class Term(NamedTuple):
    """A site's log density, masked but not yet scaled."""

    log_prob: Tensor
    site: Mapping[str, Any]
    is_enumerated: bool


def masked_log_prob(
    site: Mapping[str, Any], *, is_latent: bool = False, checks_support: bool = True
) -> Tensor:
    """A site's log density, zero where it is masked, and not scaled."""
    value, (fn, mask) = site["value"], as_scored(site)
    log_prob = fn.log_prob(value, *site["args"], **site["kwargs"])
    if checks_support:
        log_prob = within_support(fn, value, log_prob, is_latent=is_latent)
    if mask is False:
        return torch.zeros_like(log_prob)
    return torch.where(mask, log_prob, 0.0) if isinstance(mask, Tensor) else log_prob


def as_scored(site: Mapping[str, Any]) -> tuple[Any, Tensor | bool | None]:
    """A site's distribution and mask, with copies of the masks, which a model may update later."""
    mask = site["mask"]
    return _rebuilt(site["fn"]), mask.clone() if isinstance(mask, Tensor) else mask


def _rebuilt(fn: Any) -> Any:
    if type(fn) is MaskedDistribution and isinstance(mask := distribution_mask(fn), Tensor):
        return MaskedDistribution(_rebuilt(fn.base_dist), mask.clone())
    if type(fn) is Independent and (base := _rebuilt(fn.base_dist)) is not fn.base_dist:
        return Independent(base, fn.reinterpreted_batch_ndims)
    if BoundedMixture.is_needed_for(fn):
        return BoundedMixture(fn.mixture_distribution, fn.component_distribution, False)
    return fn


def log_probs(sites: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    """Scaled, masked and unvalidated. A site that cannot be scored is left out."""
    for site in sites:
        try:
            with pyro.validation_enabled(False):
                log_prob = scaled(Term(masked_log_prob(site, checks_support=False), site, False))
        except (ValueError, RuntimeError, IndexError, AttributeError):
            continue
        yield site["name"], torch.as_tensor(log_prob)


def log_probs_by_name(sites: Iterable[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Flat and detached. In a loss, a name comes for the guide and the model, in each particle."""
    parts: dict[str, list[Tensor]] = {}
    for name, log_prob in log_probs(sites):
        parts.setdefault(name, []).append(log_prob.detach().cpu().reshape(-1))
    return {name: torch.cat(each) for name, each in parts.items()}


def sum_terms(
    terms: Mapping[str, Term], *, scale_marginal: bool, ring: Ring | None = None
) -> dict[str, Tensor]:
    """Scalars that add up to the log joint density, by name as in `Density.terms`.

    Pyro has two readings of a scaled enumerated site. Its NUTS scales each term before the sum
    over states; its ELBO scales the marginal (`scale_marginal`), as if the data were repeated.
    """
    coupled = {name: term for name, term in terms.items() if enumerated_dims(term)}
    totals = {name: scaled(term).sum() for name, term in terms.items() if name not in coupled}
    if not coupled:
        return totals
    if scale_marginal and any(
        t.is_enumerated and not _is_one(t.site["scale"]) for t in coupled.values()
    ):
        log_probs = {name: term.log_prob for name, term in coupled.items()}
        total = _common_scale(coupled) * marginal(coupled, log_probs, ring, {})
    else:
        total = marginal(coupled, {name: scaled(term) for name, term in coupled.items()}, ring, {})
    return totals | {", ".join(coupled): total}


def marginal(
    terms: Mapping[str, Term],
    log_probs: Mapping[str, Tensor],
    ring: Ring | None,
    symbols: dict[Hashable, str],
) -> Tensor:
    """`symbols` is filled with the letter of each plate's name and enumerated site's number."""

    def symbol(key: Hashable) -> str:
        return symbols.setdefault(key, opt_einsum.get_symbol(len(symbols)))

    tree: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    summed: set[str] = set()
    for name, term in terms.items():
        frames = [frame for frame in term.site["cond_indep_stack"] if frame.vectorized]
        plates = {frame.dim: symbol(frame.name) for frame in frames}
        states = {dim: symbol(key) for dim, key in enumerated_dims(term).items()}
        summed.update(states.values())
        try:
            packed = pack(log_probs[name], plates | states)
        except ValueError as error:
            raise ModelError(
                f'Site "{name}" involves an enumerated site, and its log density, of shape '
                f"{tuple(log_probs[name].shape)}, has a dimension that no plate declares. Put "
                f"the site in a pyro.plate, or use .to_event.",
                site=name,
            ) from error
        tree.setdefault(frozenset(plates.values()), []).append(packed)
    try:
        with opt_einsum.shared_intermediates() as cache:
            return contract_to_tensor(tree, summed, cache=cache, ring=ring)
    except NotImplementedError as error:
        raise ModelError(f"The sites {quoted(terms)} cannot be summed out: {error}") from error


def enumerated_dims(term: Term) -> dict[int, int]:
    shape = term.log_prob.shape
    known = enumeration_ids(term.site)
    return {dim: key for dim, key in known.items() if len(shape) >= -dim and shape[dim] > 1}


def _is_one(scale: Any) -> bool:
    return not isinstance(scale, Tensor) and scale == 1


def scaled(term: Term) -> Tensor:
    return term.log_prob if _is_one(term.site["scale"]) else term.log_prob * term.site["scale"]


def _common_scale(terms: Mapping[str, Term]) -> float:
    scales = [term.site["scale"] for term in terms.values()]
    is_scalar = all(not isinstance(scale, Tensor) or scale.dim() == 0 for scale in scales)
    if not is_scalar or len({float(scale) for scale in scales}) > 1:
        raise ModelError(
            f"The sites {quoted(terms)} are summed out together but are scaled differently. "
            f"Give them one scalar poutine.scale, or sum out by hand with MixtureSameFamily."
        )
    return float(scales[0])
