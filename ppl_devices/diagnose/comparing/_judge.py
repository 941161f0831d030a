"""Judging two runs' results against what rounding explains."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ppl_devices.diagnose.comparing._rounding import Results, tolerances
from ppl_devices.diagnose.comparing.report import Difference


def are_identical(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        first[name].shape == second[name].shape and not _differs(first[name], second[name]).any()
        for name in first
    )


def judged(
    on_device: Results,
    on_cpu: Results,
    reference: Results,
    run_reference: Callable[[], Results],
    dtype: torch.dtype,
) -> list[Difference]:
    """The differences, after as many trials of rounding in `dtype` as it takes to explain them."""
    for allowed in tolerances(run_reference, reference, dtype):
        found = _differences(on_device, on_cpu, reference, allowed)
        if all(each.verdict == "rounding" for each in found):
            break
    return found


def _differences(
    on_device: Mapping[str, Tensor],
    on_cpu: Mapping[str, Tensor],
    reference: Mapping[str, Tensor],
    allowed: Mapping[str, Tensor],
) -> list[Difference]:
    found = []
    for name in {**on_cpu, **on_device}:
        if name not in on_device or name not in on_cpu:
            side = "the CPU" if name in on_cpu else "the device"
            found.append(Difference(name=name, verdict="mismatch", detail=f"only on {side}"))
        elif (shape := on_device[name].shape) != on_cpu[name].shape:
            detail = f"shape {tuple(shape)} on the device, {tuple(on_cpu[name].shape)} on the CPU"
            found.append(Difference(name=name, verdict="mismatch", detail=detail))
        elif _differs(on_device[name], on_cpu[name]).any():
            known = name in reference and reference[name].shape == shape
            truth = (reference[name], allowed.get(name)) if known else (None, None)
            found.append(_difference(name, on_device[name], on_cpu[name], *truth))
    return found


def _difference(
    name: str, on_device: Tensor, on_cpu: Tensor, reference: Tensor | None, tolerance: Tensor | None
) -> Difference:
    """Described by the entry that is furthest beyond its tolerance. Integers have none."""
    differs = _differs(on_device, on_cpu)
    gap = (on_device.double() - on_cpu.double()).abs().nan_to_num(torch.inf, torch.inf)
    excess = differs * 2.0 if tolerance is None else torch.where(differs, gap / tolerance, 0)
    worst = torch.unravel_index(excess.argmax(), excess.shape) if excess.dim() else ()
    values = {"on the device": on_device, "on the CPU": on_cpu, "in float64": reference}
    detail = ", ".join(
        f"{_text(value[worst])} {where}" for where, value in values.items() if value is not None
    )
    if worst:
        detail = f"at {list(map(int, worst))}, {detail}"
    if tolerance is not None:
        detail += f"; {gap[worst]:.2g} apart, where rounding explains {tolerance[worst]:.2g}"
    verdict = "rounding" if excess.max() <= 1 else "mismatch"
    return Difference(name=name, verdict=verdict, detail=detail)  # type: ignore[arg-type]


def _differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def _text(value: Tensor) -> str:
    digits = 17 if value.dtype is torch.float64 else 9
    return f"{value.item():.{digits}g}" if value.is_floating_point() else str(value.item())
