"""`audit`: names every tensor that is on the wrong device or has the wrong dtype."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ppl_devices.core.calls import checked_arguments
from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.placement import Placement
from ppl_devices.diagnose.report import AuditReport, Finding
from ppl_devices.transfer.move import check_supported
from ppl_devices.transfer.remembered import stale_settings
from ppl_devices.transfer.walk import Walk
from ppl_devices.transfer.wrap import placement_of, unwrap


def audit(
    obj: object, placement: Placement, args: Sequence[object], kwargs: Mapping[str, object] | None
) -> AuditReport:
    is_run = kwargs is not None or _is_function(obj)
    args, kwargs = checked_arguments(args, kwargs)
    if is_run or args:
        from ppl_devices.diagnose._watch import watch_run

        findings = watch_run(_runner(obj, args, kwargs), obj, placement, args, kwargs)
    else:
        findings = _inspect(obj, placement)
    return AuditReport(expected=str(placement), findings=tuple(findings))


def _inspect(obj: object, placement: Placement) -> list[Finding]:
    walk = Walk(obj)
    check_supported(walk)
    name = type(unwrap(obj)).__name__
    findings = [
        Finding(path=node.path(name), device=t.device, dtype=t.dtype, shape=_shape(t))
        for node in walk.tensors
        if not walk.placement_for(node, placement).holds(t := node.value)
    ]
    for node in walk.others:
        for key in stale_settings(node, placement):
            setting = node.parts[node.keys.index(key)]
            is_dtype = isinstance(setting, torch.dtype)
            device, dtype = (
                (placement.device, setting) if is_dtype else (torch.device(setting), None)
            )
            path = node.path(name) + node.adapter.label(key)
            findings.append(Finding(path=path, device=device, dtype=dtype, shape=None))
        if (other := placement_of(node.value)) is None:
            continue
        if other.device != placement.device or placement.dtype not in (None, other.dtype):
            path = f"{node.path(name)}, wrapped for {other}"
            findings.append(Finding(path=path, device=other.device, dtype=other.dtype, shape=None))
    return findings


def _shape(tensor: torch.Tensor) -> tuple[int, ...] | None:
    try:
        return tuple(tensor.shape)
    except RuntimeError:  # A lazy module's parameter.
        return None


def _is_function(obj: object) -> bool:
    return inspect.isroutine(unwrap(obj)) or isinstance(obj, functools.partial)


def _runner(
    obj: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> Callable[..., object]:
    if hasattr(obj, "loss_and_grads") and hasattr(obj, "guide"):
        return functools.partial(_run_guide_and_model, obj)
    if not callable(obj):
        raise UnsupportedTypeError(
            f"audit was given arguments, but a {type(obj).__name__} cannot be run with them. "
            "Leave them out to inspect it, or pass its model."
        )
    if inspect.isfunction(function := unwrap(obj)):
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise UnsupportedTypeError(
                f"audit runs {function.__name__} once, but the arguments do not fit it: {error}. "
                "Pass them as audit(model, args=(...), kwargs={...})."
            ) from None
    return obj


def _run_guide_and_model(svi: Any, /, *args: Any, **kwargs: Any) -> None:
    from pyro import poutine

    trace = poutine.trace(svi.guide).get_trace(*args, **kwargs)
    if not isinstance(poutine.unwrap(svi.guide), poutine.messenger.Messenger):
        poutine.replay(svi.model, trace=trace)(*args, **kwargs)
