"""Finding a free scale that governs many effects. Its joint mode is no estimate of it."""

from collections.abc import Collection

import torch
from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.tolerances import same_when_batched
from ppl_devices.models.density import Density
from ppl_devices.models.layout import Block
from ppl_devices.optimize.scaling import Probes

_MANY = 20
_FEWEST_FOR_A_SCALE = 3


def warn_of_free_scales(density: Density) -> None:
    try:
        governed = _governing_scales(density)
    except (ValueError, RuntimeError):  # A model need not run at the points that are tried.
        return
    if governed:
        scales = dict.fromkeys(scale for each in governed.values() for scale in each)
        names = ", ".join(f'"{name}"' for name in governed)
        warn(
            f"The scale of the many effects in {quoted(governed)} is set by {quoted(scales)}, and "
            f"a joint mode puts such a scale far too high or at zero. If their prior is smooth, "
            f"integrate the effects out: find_map(model, integrate=[{names}])."
        )


def _governing_scales(density: Density) -> dict[str, list[str]]:
    """For each variable of effects, the small variables that scale it. Empty if all are few.

    A centred scale is in the effects' own prior. A non-centred one changes the rest of the model
    only while the effects are not zero.
    """
    layout = density.layout
    largest = max(block.size for block in layout.blocks)
    scales = [b for b in layout.blocks if b.constrained or b.size == 1]
    scales = [b for b in scales if 0 < _FEWEST_FOR_A_SCALE * b.size <= largest]
    if largest < _MANY or not scales:
        return {}
    # Off the start, where a slope may vanish by symmetry.
    flat = density.start + 0.1 * Probes(density.start).draw()
    point, vectors = layout.split(flat), _unbounded_vectors(density, flat)
    scales = [block for block in scales if block not in vectors]
    if not any(block.size >= _MANY for block in vectors) or not scales:
        return {}
    without_effects = _Dependence(density, point, scales, zeroed=vectors).of_the_rest()
    # While effects and scalars are zero, a mean has no slope in a prior, but a log scale has.
    scalars = [block for block in scales if not block.constrained]
    in_priors = _Dependence(density, point, scales, zeroed=vectors + scalars)

    def governing(effects: Block) -> list[str]:
        found = in_priors.of_terms([effects.name])
        if len(without_effects) < len(scales):
            others = [block for block in vectors if block != effects]
            found |= _Dependence(density, point, scales, others).of_the_rest() - without_effects
        small = [b for b in scales if _FEWEST_FOR_A_SCALE * b.size <= effects.size]
        return [block.name for block in small if block.name in found]

    found = {b: governing(b) for b in vectors if b.name not in density.param_names}
    found = {block: names for block, names in found.items() if names}
    # Small factors are named too, since their scales would collapse if they were left out.
    is_many = any(block.size >= _MANY for block in found)
    return {block.name: names for block, names in found.items()} if is_many else {}


def _unbounded_vectors(density: Density, flat: Tensor) -> list[Block]:
    """Those with no transform, or with a linear one such as that of `pm.ZeroSumNormal`."""
    vectors = [block for block in density.layout.blocks if block.size > 1]
    if not any(block.constrained for block in vectors):
        return vectors
    with torch.no_grad():
        once, twice = density.constrain(flat), density.constrain(2 * flat)
    return [
        block for block in vectors if same_when_batched(2 * once[block.name], twice[block.name])
    ]


class _Dependence:
    """Which of `scales` the terms of the density have a slope in, with some variables at zero."""

    def __init__(
        self, density: Density, point: dict[str, Tensor], scales: list[Block], zeroed: list[Block]
    ) -> None:
        point = point | {block.name: torch.zeros_like(point[block.name]) for block in zeroed}
        self._leaves = {block.name: point[block.name].detach().requires_grad_() for block in scales}
        self._terms, self._latent = density.terms(point | self._leaves), density.layout.slices

    def of_the_rest(self) -> set[str]:
        """Of the terms that are not priors."""
        return self.of_terms([name for name in self._terms if name not in self._latent])

    def of_terms(self, names: Collection[str]) -> set[str]:
        terms = [x for name, x in self._terms.items() if name in names and x.requires_grad]
        if not terms:
            return set()
        leaves = list(self._leaves.values())
        slopes = torch.autograd.grad(terms, leaves, retain_graph=True, materialize_grads=True)
        return {name for name, x in zip(self._leaves, slopes, strict=True) if x.abs().gt(0).any()}
