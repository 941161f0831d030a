"""What a run is asked to do, and the stages of its warm-up."""

from typing import NamedTuple

_FIRST_WINDOW = 10
_GROWTH = 1.4
_STEP_SIZE_SHARE = 0.12
# While the metric is poor, trees are deep and teach little more than shallow ones.
_EARLY_DEPTHS = (5, 5, 6, 7, 7)  # of the first windows


class Settings(NamedTuple):
    warmup: int
    target_accept: float
    max_depth: int
    fits_metric: bool = True


class Stage(NamedTuple):
    """Iterations up to `end`. After a stage that `fits_metric`, the step size starts afresh."""

    start: int
    end: int
    max_depth: int
    fits_metric: bool


def warmup_stages(settings: Settings) -> list[Stage]:
    """Growing windows for the metric, then one for the step size alone."""
    warmup = settings.warmup
    last_fit = warmup - max(round(_STEP_SIZE_SHARE * warmup), min(25, warmup // 2), _FIRST_WINDOW)
    stages: list[Stage] = []
    start, length = 0, float(_FIRST_WINDOW)
    while settings.fits_metric and start + _FIRST_WINDOW <= last_fit:
        end = start + round(length)
        if len(stages) >= 2:
            length *= _GROWTH
        if end + length > last_fit:
            end = last_fit
        limits = _EARLY_DEPTHS[len(stages) :][:1]
        stages.append(Stage(start, end, min([settings.max_depth, *limits]), fits_metric=True))
        start = end
    return [*stages, Stage(start, warmup, settings.max_depth, fits_metric=False)]
