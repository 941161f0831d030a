"""Collecting the statements of a program: loops of our own, and calls back to torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_devices.compiler.loops.kernel import Reduction, Routine
from ppl_devices.compiler.loops.values import (
    C_TYPES,
    Address,
    Formula,
    NoRule,
    Value,
    buffer_id,
    leaves,
    varying_axes,
    viewed,
)
from ppl_devices.core.placement import CPU

_LONGEST_FORMULA = 24


class Assignment(NamedTuple):
    """`target` has the shape of `value`. It is broadcast along the axes that are reduced.

    Attributes:
        bounds: for a sum by segment; see `Kernel`.
    """

    target: Tensor
    value: Value
    reduction: Reduction | None = None
    bounds: Tensor | None = None

    @property
    def inputs(self) -> list[Tensor]:
        read = [x.tensor if isinstance(x, Address) else x for x in leaves(self.value)]
        return read if self.bounds is None else [*read, self.bounds]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.target]


class RoutineCall(NamedTuple):
    """One call for each element of `operands`, which all have one shape, with pointers to them."""

    kind: Literal["scan", "routine"]
    routine: Routine
    operands: list[Tensor]

    @property
    def inputs(self) -> list[Tensor]:
        return self.operands

    @property
    def outputs(self) -> list[Tensor]:
        return self.operands[: self.routine.written]


class TorchCall(NamedTuple):
    """A step that torch runs, for all rows at once.

    `function` maps one row's inputs to its outputs or, if `writes_rows`, takes the inputs and then
    the outputs of all rows. A constant then has a leading axis of length 1.
    """

    function: Callable[..., Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    writes_rows: bool = False


Statement = Assignment | RoutineCall | TorchCall


class Builder:
    """Buffers are written only while they are being made, so a formula may wait for its reader.

    Attributes:
        rows: how many rows the program will run for at once.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.statements: list[Statement] = []
        self.buffers: dict[int, Tensor] = {}  # by id
        self.copies: dict[Any, Tensor] = {}  # constants that rules have made, for reuse

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape)
        flat = torch.empty(max(1, size), dtype=dtype, device="meta")
        self.buffers[buffer_id(flat)] = flat
        return (flat if size else flat[:0]).view(tuple(shape))

    def is_constant(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not value.is_meta

    def cast(self, value: Value | float, dtype: torch.dtype) -> Value:
        """Python numbers become data too, so that other numbers need no other code."""
        if dtype not in C_TYPES:
            raise NoRule
        if not isinstance(value, Tensor | Formula):
            key = (repr(value), dtype)
            if key not in self.copies:
                wide = torch.float64 if isinstance(value, float) else None
                self.copies[key] = torch.tensor(value, dtype=wide, device=CPU).to(dtype)
            return self.copies[key]
        if value.dtype is dtype:
            return value
        if value.dtype is torch.bool:
            return self.apply(f"either<{C_TYPES[dtype]}>({{0}}, 1, 0)", [value], dtype)
        return self.apply("{0} != 0" if dtype is torch.bool else "{0}", [value], dtype)

    def apply(
        self, template: str, operands: Sequence[Value | Address], dtype: torch.dtype
    ) -> Value:
        """An elementwise operation, with broadcasting."""
        shapes = {x.shape for x in operands if not isinstance(x, Address)}
        shape = shapes.pop() if len(shapes) == 1 else torch.Size(np.broadcast_shapes(*shapes))
        spread = [x if isinstance(x, Address) else self.expand(x, shape) for x in operands]
        formula = Formula(template, spread, dtype)
        if shape.numel() > 1:
            # Distributions broadcast their parameters first: take log(scale) once, not n times.
            needed = tuple(slice(None if varies else 1) for varies in varying_axes(formula))
            if any(part.stop and size > 1 for part, size in zip(needed, shape, strict=True)):
                return self.stored(viewed(formula, lambda x: x[needed])).expand(shape)
        return self.stored(formula) if formula.length > _LONGEST_FORMULA else formula

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == shape:
            return value
        if math.prod(shape) > value.shape.numel():
            value = self.stored(value)
        return viewed(value, lambda x: x.expand(shape))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        try:
            return viewed(value, lambda x: x.view(shape))
        except RuntimeError:
            return self.contiguous(value).view(shape)

    def stored(self, value: Value) -> Tensor:
        return value if isinstance(value, Tensor) else self.copy(value)

    def contiguous(self, value: Value) -> Tensor:
        if isinstance(value, Tensor) and (value.is_contiguous() or self.is_constant(value)):
            return value.contiguous()
        return self.copy(value)

    def copy(self, value: Value) -> Tensor:
        target = self.buffer(value.shape, value.dtype)
        self.assign(target, value)
        return target

    def assign(self, target: Tensor, value: Value | float) -> None:
        if not target.numel():
            return
        if target.dtype in C_TYPES:
            value = self.expand(self.cast(value, target.dtype), target.shape)
            self.statements.append(Assignment(target, value))
        elif isinstance(value, Tensor) and not self.is_constant(value):
            self.statements.append(TorchCall(lambda x: [x], [value.expand(target.shape)], [target]))
        else:
            raise NoRule

    def call(
        self, kind: Literal["scan", "routine"], routine: Routine, operands: list[Tensor]
    ) -> None:
        if operands[0].numel():
            self.statements.append(RoutineCall(kind, routine, operands))

    def reduce(self, value: Value, dims: Sequence[int], how: Reduction) -> Tensor:
        """The reduced axes are kept, with length 1."""
        shape = [1 if dim in dims else size for dim, size in enumerate(value.shape)]
        target = self.buffer(shape, value.dtype)
        if value.shape.numel():
            self.statements.append(Assignment(target.expand(value.shape), value, how))
        else:
            self.assign(target, how.start)
        return target
