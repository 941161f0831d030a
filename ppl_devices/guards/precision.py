"""Keeping work out of half precision, in the backward pass too."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ppl_devices.core import operations
from ppl_devices.core.autograd import (
    autocasting_device_types,
    nodes_behind,
    outside_inference_mode,
    without_autocast,
)
from ppl_devices.core.errors import PplDevicesError
from ppl_devices.core.operations import FunctionMode, Operation
from ppl_devices.core.placement import HALF_DTYPES, dtype_name
from ppl_devices.core.torch_private import autograd_number, next_autograd_number, version_of
from ppl_devices.guards.guarded import guarded
from ppl_devices.transfer.mixed_dtypes import run_in_dtype
from ppl_devices.transfer.rewrite import map_tensors
from ppl_devices.transfer.walk import tensors_held

T = TypeVar("T")

# A write through a view must reach the original, so it is widened only when it is computed with.
_VIEWS = frozenset({"__get__", "__getitem__", "detach", "narrow", "select", "view"})


class ResultOverflowError(PplDevicesError, OverflowError, ValueError):
    """A result is too large for the dtype in which it is to be returned."""


def full_precision(fn: Callable[..., T]) -> Callable[..., T]:
    return guarded(fn, _call_in_full_precision, "full_precision")


def narrowed(result: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    narrow = result.to(dtype)
    if not narrow.isfinite().all():
        largest = float(result.detach().abs().nan_to_num(torch.inf, torch.inf).max())
        raise ResultOverflowError(
            f"The result of {name} reaches {largest:.3g}, which overflows {dtype_name(dtype)} "
            f"(at most {torch.finfo(dtype).max:.5g}). Rescale the data, or use a wider dtype."
        )
    return narrow


def call_without_autocast(fn: Callable[..., T], *args: object) -> T:
    """Call `fn` with autocast off, now and in a backward pass that starts under autocast."""
    first = next_autograd_number()
    with without_autocast():
        result = fn(*args)
    made = range(first, next_autograd_number())
    outputs = tensors_held(result)
    for step in nodes_behind(outputs, within=lambda node: autograd_number(node) in made):
        step.register_prehook(_stop_autocast)
    return result


def _stop_autocast(_: object) -> None:
    # Autograd puts the thread's state back after each step.
    for kind in autocasting_device_types():
        torch.set_autocast_enabled(kind, False)


def _call_in_full_precision(fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    twins: list[tuple[Tensor, Tensor]] = []

    def widened(tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALF_DTYPES:
            return tensor
        twins.append((tensor, tensor.float()))
        return twins[-1][1]

    with outside_inference_mode():
        # An inference tensor would not count the writes to it.
        args, kwargs = map_tensors((args, kwargs), widened)
    versions = [version_of(twin) for _, twin in twins]

    def call_widening() -> T:
        with _Widening():
            return fn(*args, **kwargs)

    result = call_without_autocast(call_widening)
    for (original, twin), version in zip(twins, versions, strict=True):
        if version_of(twin) != version:
            original.copy_(twin)
    return result


class _Widening(FunctionMode):
    """Widens what the arguments do not cover: a module's weights, and captured tensors."""

    def run(self, op: Operation) -> object:
        tensors = op.tensors()
        if (
            all(tensor.dtype not in HALF_DTYPES for tensor in tensors)
            or operations.reads_no_values(op.function)
            or getattr(op.function, "__name__", "") in _VIEWS
            or op.kwargs.get("out") is not None
            or (operations.writes_first_argument(op.function) and tensors[0].dtype in HALF_DTYPES)
        ):
            return op.run()
        dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        return run_in_dtype(op, functools.reduce(torch.promote_types, dtypes, torch.float32))
