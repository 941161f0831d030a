"""Finding the first operation at which a device and the CPU part ways."""

import contextlib
import itertools
import math
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.operations import (
    Convert,
    FunctionMode,
    Operation,
    OperatorMode,
    reads_no_values,
    tensors_in,
)
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.source import location, user_frames
from ppl_devices.core.torch_private import DisableTorchFunction, current_autograd_node
from ppl_devices.diagnose.comparing._judge import are_identical, judged
from ppl_devices.diagnose.comparing._layouts import in_float64, on_host, with_same_layout
from ppl_devices.diagnose.comparing._operators import (
    coarsest_dtype,
    is_random,
    operation_name,
    run_on_host,
)
from ppl_devices.diagnose.comparing._rounding import Results
from ppl_devices.diagnose.comparing._subject import Subject


def first_disagreement(subject: Subject, placement: Placement) -> str | None:
    """A kernel that is wrong for the inputs it got, or else the line at which the runs part."""
    kernels = _KernelCheck(sys._getframe())
    subject.run(placement, watcher=kernels)
    if kernels.fault is None and placement.dtype is not torch.float64:
        # A fault at the edge of what rounding explains is plain in float64, if the device has it.
        with contextlib.suppress(RuntimeError, MemoryError, TypeError):
            subject.run(Placement(placement.device, torch.float64), watcher=kernels)
    if kernels.fault is not None:
        return kernels.fault
    there, here = _Steps(sys._getframe()), _Steps(sys._getframe())
    subject.run(placement, watcher=there)
    subject.run(Placement(CPU, placement.dtype), watcher=here)
    for on_device, on_cpu in itertools.zip_longest(there.steps, here.steps):
        if on_device != on_cpu:
            return (
                f"{on_device or 'nothing'} on the device, where the CPU runs {on_cpu or 'nothing'}"
            )
    # The fault lies above the kernels, as in a patched function. This is only a rough pointer.
    for step, first, second in zip(there.steps, there.digests, here.digests, strict=True):
        if not math.isclose(first.size, second.size, rel_tol=first.slack):
            return step
    return None


def _users_line(outermost: FrameType) -> str:
    if (frame := next(user_frames(outermost), None)) is None:
        return ""
    source, code = location(frame)
    return f" at {os.path.basename(source)}" + (f", in `{code}`" if code else "")


class _KernelCheck(OperatorMode):
    """Repeats each of the device's operations on the CPU, so that no error is inherited."""

    def __init__(self, outermost: FrameType) -> None:
        super().__init__()
        self._outermost = outermost
        self.fault: str | None = None

    def run(self, op: Operation) -> object:
        inputs = op.tensors()
        if self.fault or all(x.is_cpu for x in inputs) or not _has_values_to_check(op):
            return op.run()
        before = op.converted(_host_copy)
        result = op.run()
        if detail := _fault_in(_named(result), before):
            step = current_autograd_node()
            where = f" in {step.name()}" if step else _users_line(self._outermost)
            self.fault = f"{operation_name(op)} of {_shapes(inputs)}{where} ({detail})"
        return result


def _fault_in(on_device: Results, op: Operation) -> str | None:
    """How the device's results differ from those of `op` on the CPU, beyond rounding."""

    def run(copy: Convert = in_float64) -> Results:
        return _named(run_on_host(op.converted(copy)))

    try:
        if are_identical(on_device, on_cpu := run(_host_copy)):
            return None
        reference = run()
    except RuntimeError:  # A vendor's operation, which the CPU does not have.
        return None
    dtype = coarsest_dtype(each.dtype for each in tensors_in((*op.args, *on_cpu.values())))
    found = judged(on_device, on_cpu, reference, run, dtype)
    return next((each.detail for each in found if each.verdict == "mismatch"), None)


def _has_values_to_check(op: Operation) -> bool:
    name = operation_name(op)
    is_blank = "empty" in name or name in ("resize", "set")
    return not (op.function.is_view or is_blank or is_random(op))


def _host_copy(tensor: Tensor) -> Tensor:
    return with_same_layout(tensor, Placement(CPU))


def _named(result: object) -> Results:
    dense = [each for each in tensors_in((result,)) if each.layout is torch.strided]
    return {str(index): on_host(tensor) for index, tensor in enumerate(dense)}


def _shapes(tensors: list[Tensor]) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors)


class _Digest(NamedTuple):
    """The size of a step's result, and the share of it beyond which a change is no rounding."""

    size: float
    slack: float


def _digest(result: object) -> _Digest:
    with DisableTorchFunction():
        outputs = list(_named(result).values())
        size = sum(float(each.double().nan_to_num(0.0, 0.0, 0.0).abs().sum()) for each in outputs)
        return _Digest(size, torch.finfo(coarsest_dtype(each.dtype for each in outputs)).eps ** 0.5)


class _Steps(FunctionMode):
    """Lists the torch functions that a run calls, without those that only place a tensor."""

    def __init__(self, outermost: FrameType) -> None:
        super().__init__()
        self._outermost = outermost
        self.steps: list[str] = []
        self.digests: list[_Digest] = []

    def run(self, op: Operation) -> object:
        name = getattr(op.function, "__name__", "").strip("_")
        result = op.run()
        if not reads_no_values(op.function) and name not in ("to", "cpu"):
            shapes = _shapes(list(tensors_in(op.args)))
            numbers = [str(each) for each in op.args if isinstance(each, int | float | slice)]
            operands = ", ".join(filter(None, [shapes, *numbers]))
            self.steps.append(f"{name} of {operands}{_users_line(self._outermost)}")
            self.digests.append(_digest(None if "empty" in name else result))
        return result
