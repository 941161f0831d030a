"""What a node of a graph becomes: a place in memory, or a formula that is yet to be computed.

A place is a tensor on the meta device, which has strides but no address, so torch works out every
view for us. Any other tensor is a constant.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.int64: "i64",
    torch.int32: "int",
    torch.bool: "flag",
}


class NoRule(Exception):
    """This use of an operator has no C++ form, so torch must run it."""


class Address(NamedTuple):
    """A tensor that a formula takes whole, as a pointer."""

    tensor: Tensor


class Formula:
    """An elementwise C++ expression, in which `{0}`, `{1}`... stand for operands of one shape."""

    __slots__ = ("dtype", "length", "operands", "shape", "template")

    def __init__(
        self, template: str, operands: "list[Tensor | Formula | Address]", dtype: torch.dtype
    ) -> None:
        self.template, self.operands, self.dtype = template, operands, dtype
        self.shape: torch.Size = next(x.shape for x in operands if not isinstance(x, Address))
        self.length: int = 1 + sum(x.length for x in operands if isinstance(x, Formula))


Value = Tensor | Formula


def viewed(value: Value, view: Callable[[Tensor], Tensor]) -> Value:
    """A view of a formula is the formula of its operands' views."""
    if isinstance(value, Tensor):
        return view(value)
    operands = [x if isinstance(x, Address) else viewed(x, view) for x in value.operands]
    return Formula(value.template, operands, value.dtype)


def leaves(value: Value | Address) -> Iterator[Tensor | Address]:
    if isinstance(value, Formula):
        for operand in value.operands:
            yield from leaves(operand)
    else:
        yield value


def places(value: Value) -> list[Tensor]:
    """The tensors that a value reads element by element."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def varying_axes(value: Value) -> list[bool]:
    """For each axis, false if every tensor that the value reads is broadcast along it."""
    return list(map(any, zip(*(place.stride() for place in places(value)), strict=True)))


def buffer_id(tensor: Tensor) -> int:
    """The same for all views of one buffer or constant, as long as one of them lives."""
    return id(tensor.untyped_storage())
