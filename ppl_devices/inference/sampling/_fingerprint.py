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
from ppl_devices.core.tolerances import magnified_rounding, term_allowance
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.errors import is_rejection, kind_of
from ppl_devices.results.sample import Fingerprint, SampleResult

Figures = dict[str, float]

# Each position costs a run of the model itself, so a run without a checkpoint takes few.
_POSITIONS_IN_A_CHECKPOINT, _POSITIONS_OTHERWISE = 256, 8
_MOST_NUMBERS = 2**18
_POSITIONS_WITH_VALUES = 3
CHECKED_CHAINS = 4
# The shares of the draws that may differ. A stored value loses digits near a bound, and float64
# cannot repeat the rounding of float32.
_TOLERATED_IN_TOTALS, _TOLERATED_ACROSS_DTYPES = 0.02, 0.25
_TOTAL, _REST = "the log density", "the term of the other sites"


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


def compared(stored: Fingerprint, runner: Runner) -> tuple[Fingerprint, str | None]:
    """The model's own fingerprint at the same positions, and how the two differ, if they do."""
    dtypes = stored.positions.dtype, runner.model.density.start.dtype
    positions = stored.positions.to(CPU).to(dtypes[1])
    own = extended(None, positions.unbind(), runner)
    shared = stored.figures.keys() & own.figures.keys()

    def rows(fingerprint: Fingerprint) -> list[Figures]:
        columns = zip(*(column.tolist() for column in fingerprint.figures.values()), strict=True)
        return [_pooled(dict(zip(fingerprint.figures, x, strict=True)), shared) for x in columns]

    def nudged(row: int, factor: float) -> Figures:
        return _pooled(_figures(runner, positions[row] * factor, row), shared)

    return own, _difference(rows(stored), rows(own), nudged, *dtypes, tolerated=0)


def difference_at_last_draws(runner: Runner, points: Tensor, log_density: Tensor) -> str | None:
    """For chains with no fingerprint, which stopped at `points` with these log densities."""

    def total(row: int, factor: float = 1.0) -> Figures:
        return {_TOTAL: float(runner.model(points[row, None].to(runner.device) * factor)[0])}

    expected = [{_TOTAL: value} for value in log_density[:CHECKED_CHAINS].tolist()]
    found = [total(row) for row in range(len(expected))]
    return _difference(expected, found, total, log_density.dtype, points.dtype, tolerated=0)


def difference_in_totals(run: SampleResult, runner: Runner) -> str | None:
    """For a run from the first release, which stored only the total log density of each draw."""
    density, lp = runner.model.density, run.stats["lp"].to(CPU)
    count = min(lp.numel(), most_positions(density.layout.size, True))
    places = [(number % len(lp), number * lp.shape[1] // count) for number in range(count)]
    latents = [run.samples[name] for name in density.layout.shapes]
    places = [place for place in places if not any(x[place].isnan().any() for x in latents)]

    def total(row: int, factor: float = 1.0) -> Figures:
        values = {name: run.samples[name][places[row]] * factor for name in density.layout.shapes}
        try:
            return {_TOTAL: sum(runner.terms(density.initial_point(values)).values())}
        except Exception as error:
            # A draw can have been rounded onto the edge of its support.
            if not is_rejection(error) and kind_of(error) != "start":
                raise
            return {_TOTAL: math.nan}

    found = [total(row) for row in range(len(places))]
    gaps = lp.new_tensor([each[_TOTAL] - lp[at] for each, at in zip(found, places, strict=True)])
    # Engines add up in different orders, so only the changes from draw to draw count.
    offset = float(gaps.nanmedian()) if places else 0.0
    expected = [{_TOTAL: float(lp[place]) + offset} for place in places]
    dtypes = lp.dtype, density.start.dtype
    return _difference(expected, found, total, *dtypes, tolerated=_TOLERATED_IN_TOTALS)


def _figures(runner: Runner, point: Tensor, row: int) -> Figures:
    """Each site's term at `point` and, in the first few rows, the mean of each site's value.

    A changed bound may leave every term as it was, but it changes the constrained values.
    """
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
    """Adds up the figures that only one side has, as a site may have been renamed or split."""
    rest = sum(value for name, value in figures.items() if name not in shared)
    return {name: value for name, value in figures.items() if name in shared} | {_REST: rest}


def _difference(
    expected: Sequence[Figures],
    found: Sequence[Figures],
    nudged: Callable[[int, float], Figures],
    stored_dtype: torch.dtype,
    dtype: torch.dtype,
    *,
    tolerated: float,
) -> str | None:
    """What differs, if more than the share `tolerated` of the rows differ beyond rounding.

    `nudged(row, factor)` evaluates at the row's point times `factor`, which shows how far this
    model magnifies rounding, or is random.
    """
    eps = max(torch.finfo(each).eps for each in (stored_dtype, dtype))
    spare = len(expected) * (tolerated if stored_dtype is dtype else _TOLERATED_ACROSS_DTYPES)
    for row, (theirs, ours) in enumerate(zip(expected, found, strict=True)):
        excess = {
            name: abs(ours[name] - value) - term_allowance(value, stored_dtype, dtype)
            for name, value in theirs.items()
        }
        off = [name for name, each in excess.items() if not each <= 0]
        if not off or not _is_finite(theirs):
            continue
        noise = _noise(ours, functools.partial(nudged, row), eps)
        if not _is_finite(noise):
            continue  # Rounding decides whether there is a density, as for a Cholesky factor.
        name = next((name for name in off if not excess[name] <= noise[name]), None)
        if name is not None and (spare := spare - 1) < 0:
            now, then = ours[name], theirs[name]
            return f"At one of the run's draws, {name} is {now:.8g}, and was {then:.8g}"
    return None


def _noise(figures: Figures, nudged: Callable[[float], Figures], eps: float) -> Figures:
    def as_tensor(given: Figures) -> list[Tensor]:
        values = [given.get(name, 0.0) for name in figures]
        return [torch.tensor(values, dtype=torch.float64, device=CPU)]

    (noise,) = magnified_rounding(as_tensor(figures), lambda x: as_tensor(nudged(x)), eps)
    return dict(zip(figures, noise.tolist(), strict=True))


def _is_finite(figures: Figures) -> bool:
    return math.isfinite(sum(figures.values()))
