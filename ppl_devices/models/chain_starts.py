"""A starting point for each chain."""

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.models.batched import Evaluator
from ppl_devices.models.density import Density
from ppl_devices.models.errors import ModelError, is_rejection
from ppl_devices.models.inits import ChainInits
from ppl_devices.nuts.metric import MANY_CHAINS
from ppl_devices.nuts.random import Stream, fold, uniform
from ppl_devices.nuts.state import on_host

_SPREAD = 2.0
_ATTEMPTS = 100
_MOST_HALVINGS = 60
_FEWEST_GROUPS, _MOST_GROUPS = 8, 16

# A random start is compared with the points 1/2, 1/4 and 1/8 of the way to it from the origin, and
# with three more such rays. Along one ray, a quadratic log density grows in size by a factor of 64
# at most. A factor of more than `_HOPELESS` therefore means that it has exploded.
_RAYS, _POINTS_A_RAY = 4, 4
_HOPELESS = 100

_FIRST_CLIMBING_STEP = 0.1
_STEPS_A_ROUND, _MOST_ROUNDS = 8, 25


def first_point(model: Evaluator, init: object, keys: Tensor) -> Tensor:
    """A start for the first chain, at which the model has been validated. It is on the host."""
    for attempt in range(_ATTEMPTS):
        point = _proposals(model.density, [init], keys[:1], attempt)
        if _log_density(model, point).isfinite() and _is_valid(model, point[0]):
            return point[0]
    raise _no_start(model, point[0], f"the last of {_ATTEMPTS} starting points tried")


def starting_points(model: Evaluator, inits: ChainInits, keys: Tensor, first: Tensor) -> Tensor:
    """A point with a finite density for each chain, on the host.

    Many chains start in groups, each from one point, as nested R-hat needs (arXiv 2110.13017).
    """
    density, chains = model.density, len(keys)
    earlier, are_given = inits.last_positions(density), inits.differ(density, first)
    count = chains if are_given else _group_count(chains)
    group = torch.arange(chains, device=CPU) * count // chains
    leaders = torch.searchsorted(group, torch.arange(count, device=CPU))
    keys = keys[leaders]

    points = first.repeat(count, 1) if earlier is None else earlier[leaders]
    waiting = leaders > 0 if earlier is None else ~_log_density(model, points).isfinite()
    for attempt in range(_ATTEMPTS):
        if not waiting.any():
            break
        given = [inits.of(chain) for chain in leaders[waiting].tolist()]
        points[waiting] = _proposals(density, given, keys[waiting], attempt)
        waiting &= ~_log_density(model, points).isfinite()
    if are_given:
        for chain in waiting.nonzero().flatten().tolist():
            raise _no_start(model, points[chain], f"the starting point of chain {chain}")
        return points
    points[waiting] = first
    if inits.first is None:
        points = _climbed(model, _without_hopeless(model, points, keys, rows=chains))
    return _jittered(model, points, keys)[group]


def _group_count(chains: int) -> int:
    """As many groups as can be of equal size. Few chains are each a group of their own."""
    if chains < MANY_CHAINS:
        return chains
    counts = range(_MOST_GROUPS, _FEWEST_GROUPS - 1, -1)
    return next((count for count in counts if chains % count == 0), _MOST_GROUPS)


def _proposals(density: Density, inits: list[object], keys: Tensor, attempt: int) -> Tensor:
    """One point for each init, or NaN if the model refuses a value on the way."""
    keys = fold(fold(keys, Stream.START), attempt)
    # Later attempts stay nearer the origin, where exponentials do not overflow.
    spread = _SPREAD * 0.9 ** max(0, attempt - _ATTEMPTS // 2)
    offsets = spread * (2 * uniform(keys, density.layout.size, density.start.dtype) - 1)
    points = density.origin + offsets
    for row, (init, key) in enumerate(zip(inits, keys.tolist(), strict=True)):
        try:
            if init is not None:
                points[row] = density.initial_point(init, seed=key % 2**63, spread=spread).to(CPU)
        except Exception as error:
            if attempt == _ATTEMPTS - 1 or not is_rejection(error):
                raise
            points[row] = torch.nan
    return points


def _without_hopeless(model: Evaluator, points: Tensor, keys: Tensor, rows: int) -> Tensor:
    """Replace each random start at which the density has exploded, as a recursion's can.

    Taking the best candidate instead would draw all chains to the same mode, and hide the others.

    Args:
        rows: how many points the model evaluates at once.
    """
    (count, dimension), origin = points.shape, model.density.origin

    def candidates(starts: Tensor, numbers: Tensor) -> Tensor:
        """They are made again when needed, as all of them may not fit in memory."""
        ray, halvings = numbers // _POINTS_A_RAY, numbers % _POINTS_A_RAY
        ray_keys = fold(fold(keys[starts], Stream.START), _ATTEMPTS + ray)
        ends = _SPREAD * (2 * uniform(ray_keys, dimension, points.dtype) - 1)
        ends = torch.where(ray[:, None] == 0, points[starts] - origin, ends)
        return origin + ends / 2 ** halvings[:, None]

    each = _RAYS * _POINTS_A_RAY
    batches = torch.arange(count * each, device=CPU).split(rows)
    heights = [_log_density(model, candidates(batch // each, batch % each)) for batch in batches]
    height = torch.cat(heights).view(count, each)
    best = height.amax(1, keepdim=True)
    is_hopeful = best - height <= _HOPELESS * (best.abs() + dimension + 10)
    return candidates(torch.arange(count, device=CPU), is_hopeful.int().argmax(1))


def _climbed(model: Evaluator, points: Tensor) -> Tensor:
    """Bring each start that is very far down nearer to the top of its own slope.

    The climb follows only the signs of the gradient (Rprop), so no scale or explosion hinders it.
    It goes on only while it gains more than a unit of log density a step for each dimension. That
    is more than the neck of a funnel gives, where the density rises without end but has no mass.
    """
    margin = _STEPS_A_ROUND * (points.shape[1] + 2)
    top, step = points, torch.full_like(points, _FIRST_CLIMBING_STEP)
    height, gradient = _evaluate(model, points)
    climbing = gradient.abs().sum(1) > margin
    if not climbing.any():
        return points
    for _ in range(_MOST_ROUNDS):
        before = height
        for _ in range(_STEPS_A_ROUND):
            trial = torch.addcmul(top, step, gradient.sign())
            new_height, new_gradient = _evaluate(model, trial)
            rose = (climbing & (new_height > height))[:, None]
            overshot = new_gradient.sign() != gradient.sign()
            overshot |= ~rose & ~overshot.any(1, keepdim=True)
            step = torch.where(overshot, step / 2, torch.where(rose, 2 * step, step))
            top, gradient = trial.where(rose, top), new_gradient.where(rose, gradient)
            height = new_height.where(rose[:, 0], height)
        if not (climbing := height - before > margin).any():
            break
    # Going back towards the random start keeps the starts wider apart than the posterior's draws.
    return _moved(model, top, points - top, lowest=height - margin)


def _jittered(model: Evaluator, points: Tensor, keys: Tensor) -> Tensor:
    """Move apart what starts have in common, by a few posterior standard deviations at most."""
    shared = (points == points.roll(1, 0)) | (points == points.roll(-1, 0))
    if len(points) == 1 or not shared.any():
        return points
    offset = (2 * uniform(fold(keys, Stream.JITTER), points.shape[1], points.dtype) - 1) * shared
    # A typical draw lies half a unit of log density a dimension below the mode.
    return _moved(model, points, offset, _log_density(model, points) - 2 * shared.sum(1) - 2)


def _moved(model: Evaluator, points: Tensor, offset: Tensor, lowest: Tensor) -> Tensor:
    """Add as much of `offset`, by halves, as keeps the log density above `lowest`."""
    for _ in range(_MOST_HALVINGS):
        if (near := _log_density(model, points + offset) >= lowest).all():
            break
        offset[~near] /= 2
    return torch.where(near[:, None], points + offset, points)


def _log_density(model: Evaluator, points: Tensor) -> Tensor:
    return _evaluate(model, points)[0]


def _evaluate(model: Evaluator, points: Tensor) -> tuple[Tensor, Tensor]:
    """The log density is minus infinity wherever it or its gradient is not finite."""
    log_density, gradient = on_host(model, model.density.placement.device)(points)
    is_finite = log_density.isfinite() & gradient.isfinite().all(1)
    return log_density.where(is_finite, -torch.inf), gradient.clone()


def _is_valid(model: Evaluator, point: Tensor) -> bool:
    """Another point may mend a distribution's parameter. Bad data is an error at once."""
    try:
        model.check(point, "the starting point")
    except ModelError as error:
        if error.kind != "parameter":
            raise
        return False
    return True


def _no_start(model: Evaluator, point: Tensor, where: str) -> ModelError:
    """The model's own check raises a better error, which names the site, if it can."""
    model.check(point, where)
    return ModelError(f"The log density is not finite at {where}. Pass another init.", kind="start")
