"""Recognising a run's model by each site's term of the log density, at draws from across the run.

The total at the last draw is not enough. A prior can be lost in the rounding of a large likelihood,
and a bound or a truncation may change the density only in a tail.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import term_allowance
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.errors import ModelError, is_rejection
from ppl_devices.results.sample import Fingerprint, SampleResult

Figures = dict[str, float]

# Each position costs a run of the model itself, so a run without a checkpoint takes few.
_POSITIONS_IN_A_CHECKPOINT, _POSITIONS_OTHERWISE = 256, 8
_MOST_NUMBERS = 2**18
_POSITIONS_WITH_VALUES = 3
_NUDGES = (-8, -4, -2, 2, 4, 8)  # in units of the last bit
_ROUNDING_MARGIN = 20
_REST = "the other sites"


def most_positions(dimension: int, has_checkpoint: bool) -> int:
    most = _POSITIONS_IN_A_CHECKPOINT if has_checkpoint else _POSITIONS_OTHERWISE
    return min(most, max(1, _MOST_NUMBERS // dimension))


def extended(old: Fingerprint | None, positions: Sequence[Tensor], runner: Runner) -> Fingerprint:
    """`old`, and the model's figures at more positions."""
    before = 0 if old is None else len(old.positions)
    rows = [_figures(runner, point, before + n) for n, point in enumerate(positions)]
    known = {} if old is None else old.figures
    figures = {}
    for name in dict.fromkeys([*known, *(name for row in rows for name in row)]):
        column = positions[0].new_tensor([row.get(name, 0.0) for row in rows])
        figures[name] = torch.cat([known.get(name, column.new_zeros(before)), column])
    earlier = [] if old is None else old.positions.unbind()
    return Fingerprint(torch.stack([*earlier, *positions]), figures)


def checked(stored: Fingerprint, runner: Runner) -> Fingerprint | str:
    """The model's own fingerprint at the same positions, or else how the two differ."""
    dtype = runner.model.density.start.dtype
    positions = stored.positions.to(CPU).to(dtype)
    own = extended(None, positions.unbind(), runner)
    expected, found = ({k: v.tolist() for k, v in each.figures.items()} for each in (stored, own))
    shared = expected.keys() & found.keys()

    def nudged(row: int, factor: float) -> Figures:
        return _pooled(_figures(runner, positions[row] * factor, row), shared)

    for row in range(len(positions)):
        theirs, ours = (
            _pooled({name: x[row] for name, x in each.items()}, shared)
            for each in (expected, found)
        )
        again = functools.partial(nudged, row)
        if why := _difference(theirs, ours, again, stored.positions.dtype, dtype):
            return why
    return own


def difference_in_totals(run: SampleResult, runner: Runner) -> str | None:
    """For a run from the first release, which stored only the total log density of each draw."""
    density, lp = runner.model.density, run.stats["lp"].to(CPU)
    shapes, chains = density.layout.shapes, len(lp)

    def total(chain: int, draw: int, factor: float = 1.0) -> Figures:
        values = {name: run.samples[name][chain, draw] * factor for name in shapes}
        terms = runner.terms(density.initial_point(values))
        return {"the log density": math.fsum(terms.values())}

    count, offset = min(lp.numel(), most_positions(density.layout.size, True)), None
    for number in range(count):
        place = number % chains, number * lp.shape[1] // count
        try:
            found = total(*place)
            # Engines add up in different orders, so only the changes from draw to draw count.
            offset = found["the log density"] - float(lp[place]) if offset is None else offset
            expected, again = float(lp[place]) + offset, functools.partial(total, *place)
            dtypes = lp.dtype, density.start.dtype
            if why := _difference({"the log density": expected}, found, again, *dtypes):
                return why
        except ModelError:  # A draw can have been rounded onto the edge of its support.
            continue
    return None


def _figures(runner: Runner, point: Tensor, row: int) -> Figures:
    """A changed bound may change no term. It changes the values at any point, so a few do."""
    density = runner.model.density
    try:
        figures = {f'the term of "{name}"': term for name, term in runner.terms(point).items()}
        if row < _POSITIONS_WITH_VALUES:
            with torch.no_grad():
                values = density.constrain(point.to(runner.device))
            figures |= {
                f'the mean of "{k}"': float(v.mean().nan_to_num()) for k, v in values.items()
            }
    except Exception as error:
        if not is_rejection(error):
            raise
        return {_REST: math.nan}
    return figures


def _pooled(figures: Mapping[str, float], shared: set[str]) -> Figures:
    """An observed site may have been renamed or split, and the model still be the same."""
    rest = sum(value for name, value in figures.items() if name not in shared)
    return {name: value for name, value in figures.items() if name in shared} | {_REST: rest}


def _difference(
    expected: Figures,
    found: Figures,
    again: Callable[[float], Figures],
    stored_dtype: torch.dtype,
    dtype: torch.dtype,
) -> str | None:
    """`again(factor)` evaluates at the point times `factor`.

    Moving a point by its last bits shows how far this model magnifies rounding, or is random.
    """
    eps, nudged = max(torch.finfo(each).eps for each in (stored_dtype, dtype)), None
    for name, value in expected.items():
        own = found[name]
        excess = abs(own - value) - term_allowance(value, stored_dtype, dtype)
        if own != value and not excess <= 0:
            nudged = nudged or [again(1 + nudge * eps) for nudge in _NUDGES]
            if not any(excess <= _ROUNDING_MARGIN * abs(x.get(name, own) - own) for x in nudged):
                return f"At one of the run's draws, {name} is {own:.8g}, and was {value:.8g}"
    return None
