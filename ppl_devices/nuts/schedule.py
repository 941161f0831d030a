"""What a run is asked to do, and the stages of its warm-up."""

from typing import NamedTuple

GREATEST_DEPTH = 20  # that `max_depth` may be
_FIRST_WINDOW = 10
_GROWTH = 1.4
_STEP_SIZE_SHARE = 0.12  # of warm-up, after the last fit of the metric
_FINDING_SHARE = 0.15  # of that, before the step size is refined
# While the metric is poor, trees are deep and teach little more than shallow ones.
_EARLY_DEPTHS = (5, 5, 6, 7, 7)  # of the first windows
# Stuck chains are restarted in this part of warm-up. Before it they have had too little time to
# find their own way, and after it they would have too little to part from the chains they copy.
_RESTART_SHARES = (0.1, 0.6)


class Settings(NamedTuple):
    warmup: int
    target_accept: float
    max_depth: int
    fits_metric: bool = True


class Stage(NamedTuple):
    """Iterations up to `end`. After each stage the adaptation of the step size starts afresh.

    Attributes:
        restarts_until: if given, chains that would still be stuck at that iteration are restarted
            at the end of this stage.
    """

    start: int
    end: int
    max_depth: int
    fits_metric: bool
    restarts_until: int | None = None
    refines_step: bool = False


def warmup_stages(settings: Settings) -> list[Stage]:
    """Growing windows for the metric, then stages that find the step size and refine it."""
    warmup = settings.warmup
    last_fit = warmup - max(round(_STEP_SIZE_SHARE * warmup), min(25, warmup // 2), _FIRST_WINDOW)
    earliest_restart, latest_restart = (round(share * warmup) for share in _RESTART_SHARES)
    stages: list[Stage] = []
    start, length = 0, float(_FIRST_WINDOW)
    while settings.fits_metric and start + _FIRST_WINDOW <= last_fit:
        end = start + round(length)
        if len(stages) >= 2:
            length *= _GROWTH
        if end + length > last_fit:
            end = last_fit
        max_depth = min([settings.max_depth, *_EARLY_DEPTHS[len(stages) :][:1]])
        restarts = bool(stages) and earliest_restart <= end <= latest_restart
        stages.append(Stage(start, end, max_depth, True, latest_restart if restarts else None))
        start = end
    if warmup - start < 2 * _FIRST_WINDOW:
        return [*stages, Stage(start, warmup, settings.max_depth, fits_metric=False)]
    found = start + max(_FIRST_WINDOW, round(_FINDING_SHARE * (warmup - start)))
    return [
        *stages,
        Stage(start, found, settings.max_depth, fits_metric=False),
        Stage(found, warmup, settings.max_depth, fits_metric=False, refines_step=True),
    ]
