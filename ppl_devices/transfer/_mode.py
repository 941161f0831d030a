"""Runs every torch operation of one call of a wrapped model at the wrap's placement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.overrides import TorchFunctionMode

from ppl_devices.core import operations
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.core.operations import (
    Args,
    Function,
    Kwargs,
)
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
from ppl_devices.transfer.mixed_dtypes import call_in_dtype, call_with_any_dtypes, common_dtype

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

    def __torch_function__(
        self, function: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        # This runs for every operation and attribute read, so the common case is kept short.
        if kwargs is None:
            kwargs = {}
        if self._is_half and function in operations.SUMS and operations.is_of_floats(args, kwargs):
            # As under CUDA's autocast. A model may sum log probabilities itself, for a factor.
            kwargs = {**kwargs, "dtype": torch.promote_types(args[0].dtype, torch.float32)}
        if (
            function in _SPECIAL
            or not self._are_placed(args)
            or (kwargs and ("generator" in kwargs or not self._are_placed(kwargs.values())))
        ):
            result = self._call_placing_arguments(function, args, kwargs)
        else:
            result = call_with_any_dtypes(function, args, kwargs)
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

    def _are_placed(self, values: Any) -> bool:
        for value in values:
            if isinstance(value, Tensor):
                if value.device != self._device:
                    return False
                dtype = self._dtype
                if dtype is not None and value.dtype is not dtype and value.is_floating_point():
                    return False
            elif type(value) in (tuple, list) and not self._are_placed(value):
                return False
        return True

    def _call_placing_arguments(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if function in operations.HOST_READS:
            return self._read_on_host(function, args, kwargs)
        if function == operations.DATA_SETTER:
            return function(args[0], args[1].to(args[0].device))
        if function == _DTYPE_GETTER and isinstance(args[0], torch.nn.Parameter):
            # Recurrent layers refuse an input whose dtype is not that of their weights.
            return self.placement.dtype_for(args[0].dtype)
        if function is binary_cross_entropy_with_logits and not args[1].is_floating_point():
            args = (args[0], args[1].to(args[0].dtype), *args[2:])  # Bernoulli data.
        if operations.reads_no_values(function) or _is_contiguous_call_on_parameter(function, args):
            return function(*args, **kwargs)
        originals = args
        args, kwargs = self._placed_arguments(function, args, kwargs)
        if operations.draws_elsewhere(kwargs, self._device):
            return operations.call_beside_generator(function, args, kwargs, self.fresh_copy)
        if operations.is_factory(function, args, kwargs):
            return self._make(function, args, kwargs)
        if function in operations.PRODUCTS and (dtype := common_dtype(function, args, kwargs)):
            return call_in_dtype(function, args, kwargs, dtype)
        result = call_with_any_dtypes(function, args, kwargs)
        if operations.writes_first_argument(function) and _is_first(result, args):
            # `self.count += 1` assigns the result, and must not replace the user's tensor.
            has_new_history = result.requires_grad and not originals[0].requires_grad
            return result if has_new_history else originals[0]
        return result

    def _placed_arguments(
        self, function: Function, args: Args, kwargs: Kwargs
    ) -> tuple[Any, Kwargs]:
        placed = operations.converted(tuple(args), self._operand)
        placed_kwargs = operations.converted(kwargs, self._operand)
        if function in operations.UNCOUNTED_WRITES:
            for tensor in operations.tensors_in((*args, *kwargs.values())):
                if (known := self._stand_ins.get(id(tensor))) and known[2] is not None:
                    known[2].may_be_written = True
        if operations.wants_second_argument_on_host(function, args):
            placed = (placed[0], args[1].cpu(), *placed[2:])
        return placed, placed_kwargs

    def _operand(self, tensor: Tensor) -> Tensor:
        return tensor if id(tensor) in self._cast_on_purpose else self.stand_in(tensor)

    def _make(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if dtype := self._dtype_of_new(args, kwargs.get("dtype")):
            kwargs["dtype"] = dtype
        if kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return function(*args, **kwargs)
        return function(*args, **{**kwargs, "device": self._device})

    def _dtype_of_new(self, args: Args, asked: Any) -> torch.dtype | None:
        """The policy's dtype, where a new tensor would not get it as torch's default."""
        if self._dtype is None:
            return None
        if asked is None:
            return self._dtype if operations.takes_numpy_floats(args) else None
        if not getattr(asked, "is_floating_point", False):
            return None
        # A request for more digits is honoured, where the device has them.
        is_honoured = asked.itemsize > self._dtype.itemsize and has_float64(self._device)
        return None if is_honoured else self._dtype

    def _read_on_host(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        tensor = args[0]
        if known := self._stand_ins.get(id(tensor)):
            if known[2] is None:
                tensor = known[1]
            else:
                with DisableTorchFunction():
                    known[2].write_back()
        if function not in operations.NUMPY_READS or tensor.is_cpu:
            return function(tensor, *args[1:], **kwargs)
        array = function(tensor.cpu(), *args[1:], **kwargs)
        array.flags.writeable = False  # The model expects a view, and a write would be lost.
        return array

    def _note_dtypes(self, result: object, args: Args) -> None:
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


def _is_first(result: object, args: Args) -> bool:
    return isinstance(result, Tensor) and bool(args) and result is args[0]


def _is_up_to_date(source: Tensor, placed: Tensor, copy: Copy | None) -> bool:
    if source.requires_grad and not placed.requires_grad:
        return False
    return copy is None or copy.matches(source, thorough=False)


def _is_contiguous_call_on_parameter(function: Function, args: Args) -> bool:
    """The store calls `contiguous` on a new parameter, and must keep the module's own tensor."""
    if function is not Tensor.contiguous:
        return False
    return bool(args[0].requires_grad and args[0].is_leaf and args[0].is_contiguous())
