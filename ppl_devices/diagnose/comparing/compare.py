"""`compare`: runs a function or a model on a device and on the CPU, and judges the difference."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ppl_devices.core.calls import checked_arguments, require_values
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, first_line
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.diagnose.comparing._judge import are_identical, judged
from ppl_devices.diagnose.comparing._layouts import other_layouts
from ppl_devices.diagnose.comparing._locate import first_disagreement
from ppl_devices.diagnose.comparing._rounding import Results
from ppl_devices.diagnose.comparing._subject import Layout, Subject
from ppl_devices.diagnose.comparing.report import ComparisonReport, Difference

_REFERENCE = Placement(CPU, torch.float64)
_TF32 = (
    "If that is a convolution or a product, TensorFloat-32 may be why: it keeps three digits. "
    "Compare again with allow_tf32 = False in torch.backends.cudnn and torch.backends.cuda.matmul."
)


def compare(
    fn: Callable[..., Any],
    placement: Placement,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None,
) -> ComparisonReport:
    if not callable(fn):
        raise UnsupportedTypeError(
            f"compare takes a function, and found a {type(fn).__name__}. "
            "Write policy.compare(fn, args=(x,))."
        )
    args, kwargs = checked_arguments(args, kwargs)
    require_values(placement.device, "compare")
    subject = Subject(fn, args, kwargs, placement.dtype)
    if not subject.on_cpu:
        raise InvalidValueError(
            "There is nothing to compare: the function returned no tensor or number, and has no "
            "Pyro site. Return the values in question."
        )
    found, where, caveats = _judge(subject, placement, subject.on_cpu, lambda tensor: tensor)
    report = ComparisonReport(
        verdict=_verdict(found),
        device=placement.device,
        compared=tuple(subject.on_cpu),
        differences=tuple(found),
        notes=(*_notes(subject, placement), *caveats),
    )
    if report.verdict != "mismatch":
        return report
    first = next(each.name for each in found if each.verdict == "mismatch")
    operation = first_disagreement(subject, where) or first
    return dataclasses.replace(report, operation=operation, layouts=_layouts(subject, placement))


class _Judgement(NamedTuple):
    differences: list[Difference]
    placement: Placement  # At which they were found.
    caveats: tuple[str, ...] = ()


def _judge(subject: Subject, placement: Placement, on_cpu: Results, layout: Layout) -> _Judgement:
    on_device = subject.run(placement, layout=layout)
    if are_identical(on_device, on_cpu):
        return _Judgement([], placement)

    def run_reference() -> Results:
        return subject.run(_REFERENCE, layout=layout)

    try:
        reference = run_reference()
    except Exception as error:
        raise InvalidValueError(
            f"The results on {placement.device} and on the CPU differ. Judging that takes a run in "
            f"float64, which failed with {error!r}. Let the function take any floating-point dtype."
        ) from error
    found = judged(on_device, on_cpu, reference, run_reference, subject.dtype)
    if _verdict(found) == "mismatch":
        return _Judgement(found, placement, (_TF32,) if _allows_tf32(placement, subject) else ())
    if subject.dtype is torch.float64:
        return _Judgement(found, placement)

    # Rounding shrinks with the precision and a fault does not. In float64, one value dropped from
    # a million shows, where float32's own rounding would cover it.
    finer = Placement(placement.device, torch.float64)
    try:
        in_float64 = subject.run(finer, layout=layout)
    except (RuntimeError, MemoryError, TypeError) as error:  # No float64, or no room for it.
        reason = first_line(error)
        return _Judgement(found, placement, (f"Not confirmed on the device in float64: {reason}",))
    if are_identical(in_float64, reference):
        return _Judgement(found, placement)
    faults = {
        each.name: dataclasses.replace(each, detail=f"repeated in float64, {each.detail}")
        for each in judged(in_float64, reference, reference, run_reference, torch.float64)
        if each.verdict == "mismatch"
    }
    return _Judgement(list(({each.name: each for each in found} | faults).values()), finer)


def _allows_tf32(placement: Placement, subject: Subject) -> bool:
    if placement.device.type != "cuda" or subject.dtype is not torch.float32:
        return False
    backends: Any = torch.backends
    return "tf32" in (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision)


def _layouts(subject: Subject, placement: Placement) -> dict[str, str]:
    verdicts: dict[str, str] = {}
    for name, layout in other_layouts(subject.inputs()):
        try:
            on_cpu = subject.run(Placement(CPU, placement.dtype), layout=layout)
        except Exception:  # The function needs its inputs' shapes.
            continue
        if all(x.numel() == subject.on_cpu.get(key, x).numel() for key, x in on_cpu.items()):
            verdicts[name] = _verdict(_judge(subject, placement, on_cpu, layout).differences)
    return verdicts


def _verdict(found: list[Difference]) -> Literal["exact", "rounding", "mismatch"]:
    if any(each.verdict == "mismatch" for each in found):
        return "mismatch"
    return "rounding" if found else "exact"


def _notes(subject: Subject, placement: Placement) -> list[str]:
    notes = []
    if placement.device == CPU:
        notes.append("The policy's device is the CPU, so this shows only that a run repeats.")
    if subject.no_gradients_because:
        notes.append(f"Gradients were not compared: {subject.no_gradients_because}")
    if unusable := [name for name, x in subject.on_cpu.items() if not x.isfinite().all()]:
        notes.append(f"Not finite on the CPU: {'; '.join(unusable[:5])}.")
    return notes
