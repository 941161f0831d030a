"""One log density over several ranks, each of which holds some rows of the data.

A rank's share is its own rows' terms, and an equal part of every other term. That is right only
if the ranks agree about everything else, which is checked here at points that rank 0 chooses.
"""

import functools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ppl_devices.core.autograd import differentiating
from ppl_devices.core.errors import DisagreementError, InvalidValueError, UnsupportedTypeError
from ppl_devices.core.placement import CPU, dtype_name
from ppl_devices.core.random import private_randomness
from ppl_devices.models import shard_checks as checks
from ppl_devices.models.density import Density, Share
from ppl_devices.models.layout import Layout
from ppl_devices.models.shard_checks import Pointwise, Surveyor
from ppl_devices.models.sites import checked_patterns
from ppl_devices.models.sketch import Sketches
from ppl_devices.ranks.collectives import Ranks

# At a start of zeros, a term can be equal on ranks on which it is another function.
_DISTANCES = (0.0, 0.05, 0.8)
_NO_DENSITY = (torch.linalg.LinAlgError, ArithmeticError, ValueError)


def checked_sites(shard_sites: object) -> tuple[str, ...]:
    """The names, sorted; none for `None`."""
    if isinstance(shard_sites, Mapping):  # Its values would be ignored.
        raise UnsupportedTypeError("shard_sites must be a list of site names; found a dict.")
    names = checked_patterns("shard_sites", shard_sites)
    if shard_sites is not None and not names:
        raise InvalidValueError(
            "shard_sites is empty. Name the observed sites whose rows the ranks divide, or pass "
            "None for each process to work alone."
        )
    return tuple(sorted(map(str, names)))


def share_density(density: Density, sites: Sequence[str], ranks: Ranks) -> None:
    """Make `density` this rank's share, starting where rank 0's does."""
    layout, dtype = density.layout, density.start.dtype
    ranks.require_same("the call", {"shard_sites": sorted(sites), "dtype": dtype_name(dtype)})
    with ranks.together(), torch.no_grad():
        surveyor = density.surveyor(sites)
    if ranks.size == 1:
        return
    _require_same_shapes(layout.shapes, ranks)
    ranks.require_same("the parameters", {"their order": list(layout.slices), **surveyor.labels})
    density.start = ranks.broadcast(density.start.clone())
    generator = torch.Generator(CPU).manual_seed(0)
    uniform = torch.rand(2, layout.size, generator=generator, dtype=torch.float64, device=CPU)
    steps = (2 * uniform - 1).to(dtype).to(density.start.device)
    points = [density.start + far * steps[index % 2] for index, far in enumerate(_DISTANCES)]

    for name in sites:
        pointwise = functools.partial(_pointwise, surveyor, layout, name, points[1])
        with differentiating():
            checks.refuse_latents_by_row(name, surveyor.observations[name], pointwise, ranks)
    found = [each for point in points if (each := _compared(surveyor, sites, point, ranks))]
    checks.warn_of_copies(surveyor.observations, [terms for terms, _ in found], ranks)
    common = set(found[0][1][0]) if found else set()
    common -= {name for _, deterministic in found for name in checks.differences(deterministic)}
    density.share = Share(frozenset(sites), ranks.size, frozenset(common))


def confirm_shares(density: Density, ranks: Ranks, point: Tensor | None) -> None:
    """Compare the ranks again, at rank 0's `point`: near the posterior, no huge term hides any."""
    if density.share is not None:
        point = ranks.from_first(point).detach().to(density.start.device)
        _compared(density.surveyor(()), density.share.sites, point, ranks)


def _require_same_shapes(shapes: Mapping[str, Sequence[int]], ranks: Ranks) -> None:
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
                    f"latent for each of a rank's rows. {checks.BEFORE_THE_SPLIT}"
                )


def _compared(
    surveyor: Surveyor, sites: Collection[str], point: Tensor, ranks: Ranks
) -> tuple[Sequence[Sketches], Sequence[Sketches]] | None:
    """Each rank's terms and deterministic values at `point`; `None` if one has no density there."""
    with ranks.together(), torch.no_grad(), private_randomness([point.device], 0):
        try:
            survey = surveyor.survey(point)
        except _NO_DENSITY:
            own = None  # A fault of the model's own is reported when its start is checked.
        else:
            own = (
                checks.sketch_terms(survey.terms, point.numel()),
                checks.sketch_values(survey.parameters),
                checks.sketch_values(survey.deterministic),
            )
    found = ranks.gather(own)
    if None in found:
        return None
    terms, parameters, deterministic = zip(*found, strict=True)
    if why := checks.parameters_disagree(parameters) or checks.terms_disagree(terms, sites):
        raise DisagreementError(why)
    return terms, deterministic


def _pointwise(
    surveyor: Surveyor, layout: Layout, site: str, point: Tensor, rows: int
) -> Pointwise | None:
    shapes = {name: shape for name, shape in layout.shapes.items() if rows in shape}
    leaf = point.detach().clone().requires_grad_()

    def gradients(term: Tensor) -> dict[str, Tensor]:
        return layout.split(torch.autograd.grad(term, leaf, retain_graph=True)[0])

    try:
        return (surveyor.pointwise(site, leaf), shapes, gradients) if shapes else None
    except _NO_DENSITY:
        return None
