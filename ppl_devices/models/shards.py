"""One log density over several ranks, each of which holds some rows of the data.

A rank's share is its own rows' terms, and an equal part of every other term. That is right only
if the ranks agree about everything else, which is checked here at points that rank 0 chooses.
"""

import math
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.autograd import differentiating
from ppl_devices.core.errors import (
    DisagreementError,
    InvalidValueError,
    UnsupportedTypeError,
    warn,
)
from ppl_devices.core.placement import CPU, dtype_name
from ppl_devices.core.random import private_randomness
from ppl_devices.core.tolerances import rank_tolerance
from ppl_devices.models.density import Density, Share
from ppl_devices.models.layout import Layout
from ppl_devices.models.shards_survey import (
    Survey,
    Surveyor,
    block_lookups,
    local_latent,
    used_by_row,
    warn_of_copy,
)
from ppl_devices.ranks.collectives import Ranks

# At a start of zeros, a term can be equal on ranks on which it is another function.
_DISTANCES = (0.0, 0.05, 0.8)
_NO_DENSITY = (torch.linalg.LinAlgError, ArithmeticError, ValueError)
_BEFORE_THE_SPLIT = (
    "Compute whatever comes from the data (means, scales, category codes) before the split."
)


def checked_sites(shard_sites: Any) -> tuple[str, ...]:
    """The names, sorted; none for `None`."""
    if shard_sites is None:
        return ()
    if isinstance(shard_sites, str):
        return (shard_sites,)
    is_list = isinstance(shard_sites, Collection) and not isinstance(shard_sites, Mapping)
    if not is_list or not all(isinstance(name, str) for name in shard_sites):
        raise UnsupportedTypeError(
            f'shard_sites must be a list of site names, such as ["y"]; found {shard_sites!r}.'
        )
    if not len(shard_sites):
        raise InvalidValueError(
            "shard_sites is empty. Name the observed sites whose rows the ranks divide, or pass "
            "None for each process to work alone."
        )
    return tuple(sorted(set(map(str, shard_sites))))


def share_density(density: Density, sites: Sequence[str], ranks: Ranks) -> None:
    """Make `density` this rank's share, starting where rank 0's does."""
    layout, dtype = density.layout, density.start.dtype
    ranks.require_same("the call", {"shard_sites": sorted(sites), "dtype": dtype_name(dtype)})
    with ranks.together(), torch.no_grad():
        surveyor = density.surveyor(sites)
    if ranks.size == 1:
        return
    require_same_shapes(layout.shapes, ranks)
    ranks.require_same("the parameters", {"their order": list(layout.slices), **surveyor.labels})
    density.start = ranks.broadcast(density.start.clone())
    steps = _weights(2 * layout.size).view(2, -1).to(dtype).to(density.start.device)
    points = [density.start + far * steps[index % 2] for index, far in enumerate(_DISTANCES)]

    data = ranks.gather({name: _checksum(each) for name, each in surveyor.observations.items()})
    for name in sites:
        if all(each[name][0] == data[0][name][0] for each in data):
            _refuse_latents_by_row(surveyor, layout, name, points[1], ranks)
    found = [each for point in points if (each := _compared(surveyor, sites, point, ranks))]
    _warn_of_copies(sites, data, found, dtype)
    named = found[0][0]["deterministic"] if found else ()
    common = (n for n in named if not any(_odd_rank(f, "deterministic", n, dtype) for f in found))
    density.share = Share(frozenset(sites), ranks.size, frozenset(common))


def confirm_shares(density: Density, ranks: Ranks, point: Tensor | None) -> None:
    """Compare the ranks again, at rank 0's `point`: near the posterior, no huge term hides any."""
    if density.share is not None:
        point = ranks.from_first(point).detach().to(density.start.device)
        _compared(density.surveyor(()), density.share.sites, point, ranks)


def require_same_shapes(shapes: Mapping[str, Sequence[int]], ranks: Ranks) -> None:
    """Raise on every rank unless all have parameters of these names and shapes."""
    first, *others = ranks.gather({name: tuple(shape) for name, shape in shapes.items()})
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                here, there = (
                    f"has shape {each[name]}" if name in each else "is missing"
                    for each in (first, other)
                )
                raise DisagreementError(
                    f'The ranks disagree about the parameters: "{name}" {here} on rank 0 and '
                    f"{there} on rank {rank}. All ranks share every parameter, so there can be no "
                    f"latent for each of a rank's rows. {_BEFORE_THE_SPLIT}"
                )


def _compared(
    surveyor: Surveyor, sites: Collection[str], point: Tensor, ranks: Ranks
) -> list[Any] | None:
    """Each rank's summary of its model at `point`, or `None` if one has no density there."""
    with ranks.together(), torch.no_grad(), private_randomness([point.device], 0):
        try:
            summary = _summary(surveyor.survey(point), point.numel())
        except _NO_DENSITY:
            summary = None  # A fault of the model's own is reported when its start is checked.
    found = ranks.gather(summary)
    if None in found:
        return None
    for name in _names(found, "parameters"):
        if rank := _odd_rank(found, "parameters", name, point.dtype):
            raise DisagreementError(
                f'Ranks 0 and {rank} disagree about the parameters: "{name}" has another support '
                f"or, if it is held constant, another value. Give every rank the same model and "
                f"parameter store, and seed any random initial values. {_BEFORE_THE_SPLIT}"
            )
    for name in _names(found, "terms"):
        if name not in sites and (rank := _odd_rank(found, "terms", name, point.dtype)):
            here, there = (
                f"{terms[name][1]:.10g}" if name in terms else "missing"
                for terms in (found[0]["terms"], found[rank]["terms"])
            )
            raise DisagreementError(
                f'The ranks disagree about "{name}", which is not sharded: at one point, its log '
                f"density is {here} on rank 0 and {there} on rank {rank}. If each rank has its own "
                f"rows of it, add it to shard_sites. {_BEFORE_THE_SPLIT}"
            )
    return found


def _summary(survey: Survey, size: int) -> dict[str, dict[str, Any]]:
    """Of each tensor: its shape, one number, and the scale of that number's rounding error."""

    def of_term(term: Tensor) -> tuple[Any, float, float]:
        entries = _finite_entries(term)
        return (), entries.sum().item(), entries.abs().sum().item() + math.sqrt(size)

    def of_value(value: Tensor) -> tuple[Any, float, float]:
        entries = _finite_entries(value)
        return tuple(value.shape), (entries @ _weights(len(entries))).item(), entries.norm().item()

    return {
        "terms": {name: of_term(term) for name, term in survey.terms.items()},
        "parameters": {name: of_value(value) for name, value in survey.parameters.items()},
        "deterministic": {name: of_value(value) for name, value in survey.deterministic.items()},
    }


def _finite_entries(tensor: Tensor) -> Tensor:
    host = tensor.detach().to(CPU).to_dense()
    host = torch.view_as_real(host) if host.is_complex() else host
    return host.double().flatten().nan_to_num(nan=0.0, posinf=1.0, neginf=-1.0)


def _weights(count: int) -> Tensor:
    """Uniform, since normal draws round differently on different processors."""
    generator = torch.Generator(CPU).manual_seed(0)
    return 2 * torch.rand(count, generator=generator, dtype=torch.float64, device=CPU) - 1


def _names(found: list[Any], kind: str) -> Iterable[str]:
    return dict.fromkeys(name for summary in found for name in summary[kind])


def _odd_rank(found: list[Any], kind: str, name: str, dtype: torch.dtype) -> int | None:
    """The first rank on which `name` is not what it is on rank 0."""
    first, *others = (summary[kind].get(name) for summary in found)
    return next((r for r, other in enumerate(others, 1) if not _agree(first, other, dtype)), None)


def _agree(one: Any, other: Any, dtype: torch.dtype) -> bool:
    if one is None or other is None:
        return one is other
    slack = rank_tolerance(dtype)
    is_close = one[1] == other[1] or abs(one[1] - other[1]) <= slack * max(one[2], other[2])
    return one[0] == other[0] and is_close


def _checksum(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    return tuple(tensor.shape), zlib.crc32(_finite_entries(tensor).contiguous().numpy().data)


def _warn_of_copies(
    sites: Sequence[str], data: list[Any], found: list[Any], dtype: torch.dtype
) -> None:
    def are_copies(name: str, one: int, other: int) -> bool:
        terms = [(each[one]["terms"].get(name), each[other]["terms"].get(name)) for each in found]
        return (
            data[one][name] == data[other][name]
            and any(term is not None and term[1] != 0 for term, _ in terms)
            and all(_agree(*pair, dtype) for pair in terms)
        )

    for rank in range(1, len(data)):
        if names := [name for name in sites if are_copies(name, 0, rank)]:
            return warn_of_copy(rank, names)
    return None


def _refuse_latents_by_row(
    surveyor: Surveyor, layout: Layout, site: str, point: Tensor, ranks: Ranks
) -> None:
    """With equally long shards, a latent for each row has the same shape on all ranks."""
    with ranks.together():
        own = _latents_by_row(surveyor, layout, site, point)
    found = ranks.gather(own)
    for name in found[0]:
        if not all(name in each for each in found):
            continue
        if not all(each[name] for each in found):
            raise local_latent(
                name,
                f'has an entry for each of a rank\'s rows of the sharded site "{site}"',
                "If the ranks do mean the same entries, make the shards differ in length.",
            )
        warn(
            f'On every rank, the rows of "{site}" pick the entries 0, 1, 2, ... of "{name}". That '
            f"is right if each rank has one row of each group. If each rank has numbered its own "
            f"rows, different rows share a value and the posterior is wrong: number them before "
            f"the split."
        )


def _latents_by_row(
    surveyor: Surveyor, layout: Layout, site: str, point: Tensor
) -> dict[str, bool]:
    """By name, whether the rows reach it only through an index, as they reach a group's effect."""
    rows = max(surveyor.observations[site].shape, default=0)
    shapes = {block.name: block.shape for block in layout.blocks if rows in block.shape}
    if not shapes:
        return {}
    with differentiating():
        leaf = point.detach().clone().requires_grad_()
        try:
            log_probs = surveyor.pointwise(site, leaf)
        except _NO_DENSITY:
            return {}

        def gradients(term: Tensor) -> dict[str, Tensor]:
            return layout.split(torch.autograd.grad(term, leaf, retain_graph=True)[0])

        if not (names := used_by_row(log_probs, rows, shapes, gradients)):
            return {}
        block_lookups(log_probs, rows)
        direct = used_by_row(log_probs, rows, shapes, gradients)
        return {name: name not in direct for name in names}
