"""From timings to one line on where to run."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ppl_devices.core.placement import CPU
from ppl_devices.diagnose.profiling.report import Timing, chains_text, rounded

_CLEAR_GAIN = 1.25  # Timings on a busy machine differ by nearly this much.
_GRADIENTS_PER_DRAW = 12
_USUAL_DRAWS = 2000  # with those of warm-up
_STAY, _FEWER = "stay on the CPU", "there is no room"


class _Choice(NamedTuple):
    action: str
    case: str


def recommendation(timings: Sequence[Timing], device: torch.device, move: str) -> str:
    """`move` is the wording for going to `device`."""
    choices = []
    for chains in sorted({timing.chains for timing in timings}):
        here, there = (
            [each for each in timings if (each.device, each.chains) == (side, chains)]
            for side in (CPU, device)
        )
        action, why = _alone(here) if device == CPU else _choose(here, there, move)
        choices.append(_Choice(action, f"{chains_text(chains)} ({why})"))
    line = "; ".join(
        f"{action} for {' and '.join(choice.case for choice in group)}"
        for action, group in itertools.groupby(choices, lambda choice: choice.action)
    )
    return f"{line[0].upper()}{line[1:]}."


def _alone(timings: Sequence[Timing]) -> tuple[str, str]:
    eager, last = timings[0], timings[-1]
    if last.obstacle == "out of memory":
        return _FEWER, "out of memory"
    if last is eager or last.seconds is None or eager.seconds is None:
        return _STAY, "only eager was timed"
    return _STAY, f"{_times(eager.seconds / last.seconds)} as fast {last.kind}"


def _choose(here: Sequence[Timing], there: Sequence[Timing], move: str) -> tuple[str, str]:
    """Each side's rows run from eager to the engine that `sample` would use."""
    cpu, other, caveat = here[-1], there[-1], ""
    if other.obstacle in ("out of memory", "failed"):
        if cpu.obstacle == "out of memory":
            return _FEWER, "out of memory"
        return _STAY, f"{other.obstacle} on {other.device}"
    if cpu.obstacle == "out of memory":
        return move, "out of memory on the CPU"
    if cpu.seconds is None or other.seconds is None:
        cpu, other, caveat = here[0], there[0], " when eager"
    elif cpu.kind != "eager" and min(cpu.timed_chains, other.timed_chains) < cpu.chains:
        caveat = ", by an estimate"
    if cpu.seconds is None or other.seconds is None:
        return _STAY, f"{other.device} was not timed"
    gain = cpu.seconds / other.seconds
    if gain <= 1 / _CLEAR_GAIN:
        return _STAY, f"{_times(1 / gain)} as fast{caveat}"
    if gain < _CLEAR_GAIN:
        return _STAY, f"about as fast{caveat}"
    saved_per_draw = (cpu.seconds - other.seconds) * cpu.chains * _GRADIENTS_PER_DRAW
    draws = ((other.setup_seconds or 0) - (cpu.setup_seconds or 0)) / saved_per_draw
    if draws > _USUAL_DRAWS:
        return _STAY, f"{other.device} repays its set-up only after {rounded(draws, 2)} draws"
    return move, f"{_times(gain)} as fast{caveat}"


def _times(ratio: float) -> str:
    return f"{rounded(ratio, 2)} times"
