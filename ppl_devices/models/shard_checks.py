"""The check that ranks, each with its own rows, agree about everything else.

`find_map` and `sample` come here with a density at chosen points, and `fit` with a step of SVI.
A function that takes `ranks` is a collective, and raises on every rank or on none.
"""

import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import rank_tolerance
from ppl_devices.models._row_use import Gradients, Shapes, latents_by_row
from ppl_devices.models.errors import ModelError
from ppl_devices.models.sketch import Sketch, Sketches, projected, sketches_agree
from ppl_devices.ranks.collectives import Ranks

BEFORE_THE_SPLIT = (
    "Compute whatever comes from the data (means, scales, category codes) before the split."
)

Pointwise = tuple[Tensor, Shapes, Gradients]


class Survey(NamedTuple):
    """A model at one point, by name."""

    terms: dict[str, Tensor]  # Log densities, summed or not.
    parameters: dict[str, Tensor]  # Constrained values, and `pyro.param`s held constant.
    deterministic: dict[str, Tensor]


class Surveyor(Protocol):
    """Reads one kind of model. Making one refuses the sites that no number of ranks could share."""

    # By sharded site, its data; for a term that has none, its log density.
    observations: dict[str, Tensor]
    # Plain data that gives meaning to the parameters' entries.
    labels: dict[str, Any]

    def survey(self, flat: Tensor) -> Survey: ...

    def pointwise(self, name: str, flat: Tensor) -> Tensor:
        """The log density of a sharded site, with as few of its entries summed as can be."""


def sketch_values(values: Mapping[str, Tensor]) -> Sketches:
    def sketch(value: Tensor) -> Sketch:
        projection, norm = projected(_finite_entries(value))
        return Sketch(str(value.shape), projection, norm, rank_tolerance(value.dtype) * norm)

    return {name: sketch(value) for name, value in values.items()}


def sketch_terms(terms: Mapping[str, Tensor], dimension: int = 1) -> Sketches:
    """A term that comes summed may be what is left after `dimension` large parts have cancelled."""

    def sketch(term: Tensor) -> Sketch:
        entries = _finite_entries(term)
        size = entries.abs().sum().item() + math.sqrt(dimension)
        return Sketch("a sum", entries.sum().item(), rounding=rank_tolerance(term.dtype) * size)

    return {name: sketch(term) for name, term in terms.items()}


def differences(by_rank: Sequence[Sketches]) -> dict[str, int]:
    """For each name that is not the same everywhere, the first rank that differs from rank 0."""
    found: dict[str, int] = {}
    for rank, other in enumerate(by_rank[1:], 1):
        for name in by_rank[0] | other:
            if not sketches_agree(by_rank[0].get(name), other.get(name)):
                found.setdefault(name, rank)
    return found


def parameters_disagree(by_rank: Sequence[Sketches]) -> str | None:
    """The message for parameters that differ between ranks, if any do."""
    for name, rank in differences(by_rank).items():
        return (
            f'Ranks 0 and {rank} disagree about the parameters: "{name}" has another support or, '
            f"if it is not trained, another value. Give every rank the same model, weights and "
            f"parameter store, and seed any random initial values. {BEFORE_THE_SPLIT}"
        )
    return None


def terms_disagree(by_rank: Sequence[Sketches], sharded: Collection[str]) -> str | None:
    """The message for terms that differ between ranks and are not sharded, if any do."""
    for name, rank in differences(by_rank).items():
        if name not in sharded:
            here, there = (
                f"{terms[name][1]:.10g}" if name in terms else "missing"
                for terms in (by_rank[0], by_rank[rank])
            )
            return (
                f'The ranks disagree about "{name}", which is not sharded: at one point, its log '
                f"density is {here} on rank 0 and {there} on rank {rank}. If each rank has its own "
                f"rows of it, add it to shard_sites. {BEFORE_THE_SPLIT}"
            )
    return None


def warn_of_copies(
    observations: Mapping[str, Tensor], terms: Sequence[Sequence[Sketches]], ranks: Ranks
) -> None:
    """Only a warning, as small shards of counts can be equal by chance.

    `terms` has every rank's, at each of some points. Equal data is no copy if its terms differ.
    """
    data = ranks.gather({name: _checksum(each) for name, each in observations.items()})

    def is_copy(name: str, rank: int) -> bool:
        pairs = [(by_rank[0].get(name), by_rank[rank].get(name)) for by_rank in terms]
        return (
            data[0][name] == data[rank][name]
            and any(term is not None and term[1] != 0 for term, _ in pairs)
            and all(sketches_agree(*pair) for pair in pairs)
        )

    for rank in range(1, ranks.size):
        if names := [name for name in observations if is_copy(name, rank)]:
            warn(
                f"Ranks 0 and {rank} have the same data for {quoted(names)}, and it is counted "
                f"once for each, which makes the posterior too narrow. With shard_sites, each rank "
                f"passes only its own rows, such as y[rank::size]."
            )
            return


def refuse_latents_by_row(
    site: str, observed: Tensor, pointwise: Callable[[int], Pointwise | None], ranks: Ranks
) -> None:
    """With equally long shards, a latent for each row has the same shape on all ranks.

    Args:
        pointwise: gives the site's log density by row, the shapes of the latents that have an axis
            of the given length, and a way to differentiate by those; or `None` if there are none.
    """
    if len(set(ranks.gather(tuple(observed.shape)))) > 1:
        return
    rows = max(observed.shape, default=0)
    with ranks.together():
        probe = pointwise(rows)
        own = {} if probe is None else latents_by_row(probe[0], rows, probe[1], probe[2])
    found = ranks.gather(own)
    names = [name for name in found[0] if all(name in each for each in found)]
    for name in names:
        if not all(each[name] for each in found):
            raise local_latent(
                name,
                f'has an entry for each of a rank\'s rows of the sharded site "{site}"',
                "If the ranks do mean the same entries, make the shards differ in length.",
            )
    if names:
        warn(
            f'On every rank, the rows of "{site}" pick the entries 0, 1, 2, ... of "{names[0]}". '
            f"That is right if each rank has one row of each group. If each rank has numbered its "
            f"own rows, different rows share a value and the posterior is wrong: number them "
            f"before the split."
        )


def check_site_names(
    sharded: Collection[str], observed: Collection[str], others: Collection[str]
) -> None:
    """`others` are the model's latent and deterministic sites."""
    for name in sharded:
        stem = name.removesuffix("_observed")
        if f"{stem}_unobserved" in others and f"{stem}_observed" in observed:
            raise local_latent(f"{stem}_unobserved", f'holds the missing values of "{stem}"')
        if name not in observed:
            found = "is not observed" if name in others else "the model does not have"
            choices = f"Choose from {quoted(observed)}." if observed else "It has no such site."
            raise ModelError(
                f'shard_sites names "{name}", which {found}. Only observed sites, factors and '
                f"potentials can be summed over ranks. {choices}"
            )


def local_latent(name: str, found: str, otherwise: str = "") -> ModelError:
    message = (
        f'The latent "{name}" {found}. All ranks share every latent, so different rows would get '
        f"the same value. Sum it out (as with MixtureSameFamily or pm.Mixture), or give it an "
        f"entry for each row of the whole data and index it by the rank's row numbers. {otherwise}"
    )
    return ModelError(message.rstrip(), site=name)


def _finite_entries(tensor: Tensor) -> Tensor:
    host = tensor.detach().to(CPU).to_dense()
    host = torch.view_as_real(host) if host.is_complex() else host
    return host.double().flatten().nan_to_num(nan=0.0, posinf=1.0, neginf=-1.0)


def _checksum(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    return tuple(tensor.shape), zlib.crc32(_finite_entries(tensor).contiguous().numpy().data)
