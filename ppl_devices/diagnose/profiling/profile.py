"""`profile`: times a model's gradient on the CPU and on a device, and says where to run it."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.autograd import without_autocast
from ppl_devices.core.checks import is_number, whole_number
from ppl_devices.core.errors import InvalidValueError, PplDevicesWarning, UnsupportedTypeError
from ppl_devices.core.options import Compile
from ppl_devices.core.placement import CPU, Placement, has_float64
from ppl_devices.diagnose.profiling._advice import recommendation
from ppl_devices.diagnose.profiling._bench import Bench, Limits
from ppl_devices.diagnose.profiling.report import ProfileReport
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.chain_starts import first_point
from ppl_devices.models.model import as_model
from ppl_devices.models.precision import working_placement
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.nuts.random import chain_keys
from ppl_devices.transfer.activate import default_dtype


def profile(
    model: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    placement: Placement,
    memory_limit: int | None,
    compile: Compile,
    chains: Iterable[int] | int,
    *,
    seconds: float,
) -> ProfileReport:
    counts, seconds = _checked_counts(chains), _checked_seconds(seconds)
    deadline, device, notes = perf_counter() + seconds, placement.device, []
    move = f"move to {device}"
    if placement.dtype is None and not has_float64(device):
        placement, move = Placement(device, torch.float32), f"{move} with dtype=torch.float32"
        notes.append(f"{device} has no float64: sample runs there only with dtype=torch.float32.")
    dtype = working_placement(placement, "profile")[0].dtype
    assert dtype is not None
    if device == CPU:
        notes.append("The policy's device is the CPU, so there is no move to weigh.")
    if compile is False:
        notes.append("Not compiled, as the policy has compile=False.")

    # With "auto", a run of the default length is always compiled.
    limits = Limits(seconds, memory_limit, compile is not False)
    sides = dict.fromkeys((CPU, device))
    benches = [Bench(Placement(side, dtype), counts, limits) for side in sides]
    place = _Placer(model, args, kwargs)
    with (
        sandbox(model, grad=True, device=device),
        without_autocast(),
        default_dtype(dtype),
        warnings.catch_warnings(action="ignore", category=PplDevicesWarning),  # They become notes.
    ):
        for bench in benches:
            bench.time_eager(place)
        for index, bench in enumerate(benches):
            now = perf_counter()
            bench.time_fastest(now + (deadline - now) / (len(benches) - index))
    timings = tuple(timing for bench in benches for timing in bench.timings)
    return ProfileReport(
        device=device,
        dtype=dtype,
        timings=timings,
        recommendation=recommendation(timings, device, move),
        notes=tuple(dict.fromkeys(notes + [note for bench in benches for note in bench.notes])),
    )


class _Placer:
    """Gives the model on a device, and the point at which every device evaluates it."""

    def __init__(self, *call: Any) -> None:
        self._call = call
        self._point: Tensor | None = None

    def __call__(self, placement: Placement) -> tuple[BatchedModel, Tensor]:
        model, args, kwargs = self._call
        batched = BatchedModel(as_model(model, args, kwargs, placement).density(jacobian=True))
        if self._point is None:
            self._point = first_point(batched, None, chain_keys(0, 1, CPU))
        return batched, self._point.to(placement.device)


def _checked_counts(chains: Iterable[int] | int) -> list[int]:
    given = chains if isinstance(chains, Iterable) and not isinstance(chains, str) else [chains]
    if not (counts := {whole_number("chains", count, 1) for count in given}):
        raise InvalidValueError("chains must hold at least one number, as in chains=(4, 256).")
    return sorted(counts)


def _checked_seconds(seconds: object) -> float:
    if not is_number(seconds):
        raise UnsupportedTypeError(f"seconds must be a number; found {seconds!r}.")
    if not 0 < seconds < math.inf:
        raise InvalidValueError(f"seconds must be positive and finite; found {seconds}.")
    return float(seconds)
