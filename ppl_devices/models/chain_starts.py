"""A starting point for each chain."""

from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.models.batched import Model
from ppl_devices.models.errors import ModelError, is_rejection
from ppl_devices.models.pyro.density import PyroDensity
from ppl_devices.nuts.random import Stream, fold, uniform
from ppl_devices.nuts.state import Density, on_host

_SPREAD = 2.0
_ATTEMPTS = 100
_MOST_HALVINGS = 60


def first_point(model: Model, init: Any, keys: Tensor) -> Tensor:
    """A start for the first chain, at which the model has been validated. It is on the host."""
    density, device = model.density, model.density.placement.device
    for attempt in range(_ATTEMPTS):
        point = _proposals(density, init, keys[:1], attempt, is_last=attempt == _ATTEMPTS - 1)
        if _is_finite(on_host(model, device), point) and _is_valid(model, point[0]):
            return point[0]
    where = f"the last of {_ATTEMPTS} starting points tried"
    model.check(point[0], where)
    raise ModelError(f"The log density is not finite at {where}. Pass init=.")


def starting_points(model: Model, init: Any, keys: Tensor, first: Tensor) -> Tensor:
    """Distinct points with finite densities, one a chain, on the host."""
    evaluate = on_host(model, model.density.placement.device)
    points = first.repeat(len(keys), 1)
    waiting = torch.arange(len(keys), device=CPU) > 0
    for attempt in range(_ATTEMPTS):
        if not waiting.any():
            break
        points[waiting] = _proposals(model.density, init, keys[waiting], attempt)
        waiting &= ~_is_finite(evaluate, points)
    points[waiting] = first
    return _jittered(evaluate, points, keys)


def _proposals(
    density: PyroDensity, init: Any, keys: Tensor, attempt: int, *, is_last: bool = False
) -> Tensor:
    keys = fold(fold(keys, Stream.START), attempt)
    # Later attempts stay nearer the origin, where exponentials do not overflow.
    spread = _SPREAD * 0.9 ** max(0, attempt - _ATTEMPTS // 2)
    points = spread * (2 * uniform(keys, density.layout.size, density.start.dtype) - 1)
    for row, key in enumerate([] if init is None else keys.tolist()):
        try:
            points[row] = density.initial_point(init, seed=key % 2**63, spread=spread).to(CPU)
        except Exception as error:
            if is_last or not is_rejection(error):
                raise
            points[row] = torch.nan
    return points


def _is_valid(model: Model, point: Tensor) -> bool:
    """Another point may mend a distribution's parameter. Bad data is an error at once."""
    try:
        model.check(point, "the starting point")
    except ModelError as error:
        if not str(error.__cause__).startswith("Expected parameter"):
            raise
        return False
    return True


def _is_finite(evaluate: Density, points: Tensor) -> Tensor:
    log_density, gradient = evaluate(points)
    return log_density.isfinite() & gradient.isfinite().all(1)


def _jittered(evaluate: Density, points: Tensor, keys: Tensor) -> Tensor:
    """Move apart what chains have in common, by a few posterior standard deviations at most."""
    shared = points == points[0]
    shared[0] = shared[1:].any(0)
    if not shared.any():
        return points
    offset = (2 * uniform(fold(keys, Stream.JITTER), points.shape[1], points.dtype) - 1) * shared
    # A typical draw lies half a unit of log density a dimension below the mode.
    lowest = evaluate(points)[0] - 2 * shared.sum(1) - 2
    for _ in range(_MOST_HALVINGS):
        log_density, gradient = evaluate(points + offset)
        near = (log_density >= lowest) & log_density.isfinite() & gradient.isfinite().all(1)
        if near.all():
            break
        offset[~near] /= 2
    return torch.where(near[:, None], points + offset, points)
