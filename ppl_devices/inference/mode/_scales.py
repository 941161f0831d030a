"""Finding a free scale that governs many effects. Its joint mode is no estimate of it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.models.density import Density
from ppl_devices.optimize.scaling import Probes

_MANY = 20


def warn_of_free_scales(density: Density) -> None:
    if governed := _governing_scales(density):
        scales = dict.fromkeys(scale for each in governed.values() for scale in each)
        names = ", ".join(f'"{name}"' for name in governed)
        warn(
            f"The scale of the many effects in {quoted(governed)} is set by {quoted(scales)}, and "
            f"a joint mode puts such a scale far too high or at zero. Integrate the effects out: "
            f"find_map(model, integrate=[{names}])."
        )


def _governing_scales(density: Density) -> dict[str, list[str]]:
    """For each large variable, the small ones that scale it.

    A centred scale is in the variable's own prior. A non-centred one has no say in the rest of the
    model while all effects are zero, and has once this variable is not.
    """
    layout = density.layout
    effects = [b for b in layout.blocks if b.size >= _MANY and not b.constrained]
    effects = [b for b in effects if b.name not in density.param_names]
    largest = max((block.size for block in effects), default=0)
    scales = [b for b in layout.blocks if b.constrained or b.size == 1]
    scales = [block for block in scales if 0 < 5 * block.size <= largest]
    if not scales:
        return {}
    # Off the start, where a slope may vanish by symmetry.
    moved = layout.split(density.start + 0.1 * Probes(density.start).draw())
    moved |= {block.name: moved[block.name].detach().requires_grad_() for block in scales}
    others = [b for b in layout.blocks if not b.constrained and b.size > 1]

    def having_a_say(terms: Iterable[Tensor]) -> list[str]:
        total = sum(terms, torch.zeros_like(density.start[0]))
        if not total.requires_grad:
            return []
        leaves = [moved[block.name] for block in scales]
        slopes = torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
        found = zip(scales, slopes, strict=True)
        return [b.name for b, slope in found if slope is not None and slope.abs().gt(0).any()]

    def evaluated(kept: str | None) -> tuple[dict[str, Tensor], list[str]]:
        zeros = {b.name: torch.zeros_like(moved[b.name]) for b in others if b.name != kept}
        terms = density.terms(moved | zeros)
        return terms, having_a_say(x for name, x in terms.items() if name not in layout.slices)

    governing = {}
    try:
        _, regardless = evaluated(None)
        if not any(block.constrained or block.name not in regardless for block in scales):
            return {}
        for block in effects:
            terms, in_the_rest = evaluated(block.name)
            found = having_a_say([terms[block.name]] if block.name in terms else [])
            found = [b.name for b in scales if b.constrained and b.name in found]  # Not a mean.
            found += [name for name in in_the_rest if name not in regardless]
            governing[block.name] = [
                b.name for b in scales if b.name in found and 5 * b.size <= block.size
            ]
    except (ValueError, RuntimeError):  # The model cannot be run there, which is not its fault.
        return {}
    return {name: found for name, found in governing.items() if found}
