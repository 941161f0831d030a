"""Runs every torch operation of one call of a wrapped model at the wrap's placement."""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.overrides import TorchFunctionMode

from ppl_devices.core import operations
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.core.operations import Operation
from ppl_devices.core.placement import (
    HALF_DTYPES,
    Placement,
    check_dtype_fits,
    dtype_name,
    has_float64,
)
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.core.tracers import is_being_transformed
from ppl_devices.transfer.captured import CapturedCopies, Copy, GradientBridge
from ppl_devices.transfer.copies import copy_data
from ppl_devices.transfer.mixed_dtypes import (
    common_dtype,
    retry_in_one_dtype,
    run_in_dtype,
    run_with_any_dtypes,
)

_DTYPE_GETTER = Tensor.dtype.__get__  # type: ignore[attr-defined]
_SPECIAL = frozenset(
    operations.FACTORIES
    | operations.NUMPY_READS
    | operations.SECOND_ARGUMENT_ON_HOST
    | operations.PRODUCTS
    | {binary_cross_entropy_with_logits}
)


class PlacingMode(TorchFunctionMode):
    """Makes new tensors on the device, and substitutes a copy for each tensor that is elsewhere."""

    def __init__(self, placement: Placement, copies: CapturedCopies) -> None:
        super().__init__()
        self.placement = placement
        self.copies = copies
        self._device, self._dtype = placement.device, placement.dtype
        self._is_half = placement.dtype in HALF_DTYPES
        # By the id of the original, which is held so that the id stays its own.
        self._stand_ins: dict[int, tuple[Tensor, Tensor, Copy | None]] = {}
        # What the model itself cast to another dtype, as `x.double()` does, and what came of it.
        self._cast_on_purpose: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This runs for every operation and attribute read, so the common case is kept short.
        if kwargs is None:
            kwargs = {}
        if self._is_half and _sums_floats(Operation(func, args, kwargs)):
            # As under CUDA's autocast. A model may sum log probabilities itself, for a factor.
            kwargs = {**kwargs, "dtype": torch.promote_types(args[0].dtype, torch.float32)}
        if (
            func in _SPECIAL
            or not self._are_placed(args)
            or (kwargs and ("generator" in kwargs or not self._are_placed(kwargs.values())))
        ):
            result = self._run_on_device(Operation(func, args, kwargs))
        else:
            try:
                result = func(*args, **kwargs)
            except RuntimeError as error:
                result = retry_in_one_dtype(Operation(func, args, kwargs), error)
        if self._dtype is not None and not (type(result) is Tensor and result.dtype is self._dtype):
            self._note_dtypes(result, args)
        return result

    def stand_in(self, tensor: Tensor) -> Tensor:
        """`tensor` at the placement: itself, or a copy through which gradients reach it."""
        if self.placement.holds(tensor):
            return tensor
        known = self._stand_ins.get(id(tensor))
        with DisableTorchFunction():
            if known is not None and _is_up_to_date(*known):
                return known[1]
            if known is not None and known[2] is not None and tensor.requires_grad:
                known[2].write_back()  # The model wrote to the copy before it needed a gradient.
            placed, copy = self._copy_or_explain(self._copy_captured, tensor)
        self._stand_ins[id(tensor)] = tensor, placed, copy
        return placed

    def wide_stand_in(self, tensor: Tensor) -> Tensor:
        """`tensor` on the device, in float32 if it holds floats."""
        tensor = self._operand(tensor)
        wide = Placement(self._device, torch.float32)
        return tensor if wide.holds(tensor) else copy_data(tensor, wide)

    def fresh_copy(self, tensor: Tensor) -> Tensor:
        """`tensor` at the placement, as it is now: for arguments, which are never cached."""
        if self.placement.holds(tensor):
            return tensor
        return self._copy_or_explain(lambda each: copy_data(each, self.placement), tensor)

    def write_back(self) -> None:
        """Carry the model's in-place writes, such as running statistics, to the originals."""
        with DisableTorchFunction():
            for _, _, copy in self._stand_ins.values():
                if copy is not None:
                    copy.write_back()

    def _are_placed(self, values: Iterable[object]) -> bool:
        for value in values:
            if isinstance(value, Tensor):
                if value.device != self._device:
                    return False
                dtype = self._dtype
                if dtype is not None and value.dtype is not dtype and value.is_floating_point():
                    return False
            elif (type(value) is tuple or type(value) is list) and not self._are_placed(value):
                return False
        return True

    def _run_on_device(self, op: Operation) -> object:
        function, args, kwargs = op
        if function in operations.HOST_READS:
            return self._read_on_host(op)
        if function == operations.DATA_SETTER:
            return function(args[0], args[1].to(args[0].device))
        if function == _DTYPE_GETTER and _is_checking_recurrent_input():
            return self.placement.dtype_for(args[0].dtype)
        if function is binary_cross_entropy_with_logits and not args[1].is_floating_point():
            op = Operation(function, (args[0], args[1].to(args[0].dtype), *args[2:]), kwargs)
        if operations.reads_no_values(function) or _is_contiguous_parameter(op):
            return op.run()
        placed = self._with_placed_arguments(op)
        if placed.draws_elsewhere(self._device):
            return placed.run_beside_generator(self.fresh_copy)
        if placed.is_factory():
            return self._make(placed)
        if function in operations.PRODUCTS and (dtype := common_dtype(placed)):
            return run_in_dtype(placed, dtype)
        result = run_with_any_dtypes(placed)
        is_in_place = operations.writes_first_argument(function) and bool(args)
        if is_in_place and isinstance(result, Tensor) and result is placed.args[0]:
            # `self.count += 1` assigns the result, and must not replace the user's tensor.
            has_new_history = result.requires_grad and not args[0].requires_grad
            return result if has_new_history else args[0]
        return result

    def _with_placed_arguments(self, op: Operation) -> Operation:
        placed = op.converted(self._operand)
        if op.function in operations.UNCOUNTED_WRITES:
            for tensor in op.tensors():
                if (known := self._stand_ins.get(id(tensor))) and known[2] is not None:
                    known[2].may_be_written = True
        if (host := op.host_argument()) is not None:
            return placed._replace(args=(placed.args[0], host.cpu(), *placed.args[2:]))
        return placed

    def _operand(self, tensor: Tensor) -> Tensor:
        return tensor if id(tensor) in self._cast_on_purpose else self.stand_in(tensor)

    def _make(self, op: Operation) -> object:
        if self._dtype is not None and self._overrides_dtype(op, self._dtype):
            op.kwargs["dtype"] = self._dtype
        is_placed = op.kwargs.get("device") is not None or op.kwargs.get("pin_memory")
        return op.run() if is_placed else op.run(device=self._device)

    def _overrides_dtype(self, op: Operation, dtype: torch.dtype) -> bool:
        """Whether a new tensor needs to be given `dtype`, and would not get it by default."""
        if (asked := op.kwargs.get("dtype")) is None:
            return op.takes_numpy_floats()
        if not getattr(asked, "is_floating_point", False):
            return False
        # A request for more digits is honoured, where the device has them.
        return not (asked.itemsize > dtype.itemsize and has_float64(self._device))

    def _read_on_host(self, op: Operation) -> object:
        function, (tensor, *rest), kwargs = op
        if known := self._stand_ins.get(id(tensor)):
            if known[2] is None:
                tensor = known[1]
            else:
                with DisableTorchFunction():
                    known[2].write_back()
        if function not in operations.NUMPY_READS or tensor.is_cpu:
            return function(tensor, *rest, **kwargs)
        array = function(tensor.cpu(), *rest, **kwargs)
        array.flags.writeable = False  # The model expects a view, and a write would be lost.
        return array

    def _note_dtypes(self, result: object, args: Sequence[object]) -> None:
        if not isinstance(result, Tensor | tuple | list) or type(result) is torch.Size:
            return
        for tensor in operations.tensors_in((result,)):
            is_cast = tensor.device == self._device and not self.placement.holds(tensor)
            if is_cast and not any(tensor is each for each in args):
                self._cast_on_purpose[id(tensor)] = tensor

    def _copy_captured(self, tensor: Tensor) -> tuple[Tensor, Copy | None]:
        with torch.enable_grad():  # The first use may be under no_grad, and a later one not.
            if not tensor.is_leaf or tensor.is_nested or is_being_transformed():
                return copy_data(tensor, self.placement), None
            copy = self.copies.current(tensor, self.placement)
            return GradientBridge.apply(tensor, copy) if tensor.requires_grad else copy.data, copy

    def _copy_or_explain(self, copier: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        what = f"A {dtype_name(tensor.dtype)} tensor of shape {tuple(tensor.shape)} in the model"
        check_dtype_fits(self.placement.dtype_for(tensor.dtype), self._device, what)
        with explaining_out_of_memory(
            f"{what} does not fit: {self._device} is out of memory. Free memory on the "
            "device, pass the data in minibatches, or use a policy with a smaller dtype."
        ):
            return copier(tensor)


def _is_checking_recurrent_input() -> bool:
    """A recurrent layer compares its input's dtype with its weights' before either is placed."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is torch.nn.RNNBase.check_input.__code__ for frame, _ in frames)


def _sums_floats(op: Operation) -> bool:
    """Whether it is a sum whose result would get the floating-point dtype of its input."""
    is_open = op.kwargs.get("dtype") is None and op.kwargs.get("out") is None
    is_sum = op.function in operations.SUMS and bool(op.args)
    return is_sum and is_open and op.args[0].is_floating_point()


def _is_up_to_date(source: Tensor, placed: Tensor, copy: Copy | None) -> bool:
    if source.requires_grad and not placed.requires_grad:
        return False
    return copy is None or copy.matches(source, thorough=False)


def _is_contiguous_parameter(op: Operation) -> bool:
    """The store calls `contiguous` on a new parameter, and must keep the module's own tensor."""
    if op.function is not Tensor.contiguous:
        return False
    return bool(op.args[0].requires_grad and op.args[0].is_leaf and op.args[0].is_contiguous())
