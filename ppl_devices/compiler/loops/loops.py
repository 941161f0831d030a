"""The C++ text of one loop nest.

Shapes and strides are in the text and addresses are not, so the steps of a Python loop all give
the same text, which is compiled once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.loops.values import C_TYPES, Address, Formula, Value, places

_SHORTEST_VECTOR_LOOP = 8
_SHORTEST_UNROLLED_SUM = 256


class Reduction(NamedTuple):
    start: float
    step: str  # of the total so far, {0}, and a new term, {1}


SUM = Reduction(0, "{0} + {1}")
PRODUCT = Reduction(1, "{0} * {1}")
MAXIMUM = Reduction(-torch.inf, "{1} > {0} || {1} != {1} ? {1} : {0}")
MINIMUM = Reduction(torch.inf, "{1} < {0} || {1} != {1} ? {1} : {0}")
ANY = Reduction(0, "{0} || {1}")
ALL = Reduction(1, "{0} && {1}")


class Loop(NamedTuple):
    """The body of a function, and the tensors whose addresses it takes."""

    text: str
    tensors: list[Tensor]
    work: int


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each place


def ordered_loop(statement: Formula) -> Loop:
    """Run `statement` at each index in turn. It may read what it wrote at an earlier one."""
    tensors = list(places(statement))
    axes = _merged(_axes(tensors))
    text = _Text(tensors, axes, hoist=False)
    operands = [text.operand(operand) for operand in statement.operands]
    body = [*text.lines, statement.template.format(*operands) + ";"]
    return text.finish(_nest(axes, 0, body))


def assigning_loop(target: Tensor, value: Value) -> Loop:
    tensors = [target, *places(value)]
    axes = _arranged(_axes(tensors))
    text = _Text(tensors, axes, hoist=True)
    left, right = text.element(), text.operand(value)
    return text.finish(_nest(axes, 0, [*text.lines, f"{left} = {right};"], "#pragma omp simd"))


def reducing_loop(target: Tensor, value: Value, how: Reduction, start: Tensor) -> tuple[Loop, bool]:
    """Reduce along the axes on which `target` is broadcast.

    Also gives whether the loop adds to `target`, which must then hold `start` beforehand.
    """
    tensors = [target, *places(value)]
    axes = _arranged(_axes(tensors))
    in_place = bool(axes) and axes[-1].strides[0] != 0
    if not in_place:
        axes.sort(key=lambda axis: axis.strides[0] == 0)
    text = _Text(tensors, axes, hoist=True)
    left, term = text.element(), text.operand(value)
    if in_place:
        body = [*text.lines, f"{left} = {how.step.format(left, term)};"]
        return text.finish(_nest(axes, 0, body, "#pragma omp simd")), True

    kept = sum(axis.strides[0] != 0 for axis in axes)
    pragma = None
    if how is SUM:
        # Several running totals, so that each addition need not wait for the last.
        is_long = bool(axes) and axes[-1].size >= _SHORTEST_UNROLLED_SUM
        pragma = "#pragma omp simd reduction(+:total)" + " simdlen(16)" * is_long
    kind = "double" if target.is_floating_point() else C_TYPES[target.dtype]
    body = [
        f"{kind} total = *{text.pointer(start)};",
        *_nest(
            axes[kept:], kept, [*text.lines, f"total = {how.step.format('total', term)};"], pragma
        ),
        f"{left} = total;",
    ]
    return text.finish(_nest(axes[:kept], 0, body)), False


def _axes(tensors: Sequence[Tensor]) -> list[_Axis]:
    shape = tensors[0].shape
    if shape.numel() == 1:
        return []
    strides = zip(*(tensor.stride() for tensor in tensors), strict=True)
    return [_Axis(size, along) for size, along in zip(shape, strides, strict=True) if size != 1]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    merged: list[_Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


def _arranged(axes: list[_Axis]) -> list[_Axis]:
    """Innermost goes the axis that suits vector instructions: long, and without gaps."""

    def merit(axis: _Axis) -> tuple[int, int, int]:
        gaps = sum(stride > 1 for stride in axis.strides)
        return min(axis.size, _SHORTEST_VECTOR_LOOP), -gaps, axis.size

    axes = _merged(axes)
    if len(axes) > 1:
        axes.append(axes.pop(max(range(len(axes)), key=lambda index: merit(axes[index]))))
    return axes


def _nest(
    axes: Sequence[_Axis], first: int, body: list[str], pragma: str | None = None
) -> list[str]:
    heads = [
        f"for (i64 i{n} = 0; i{n} < {axis.size}; ++i{n}) {{" for n, axis in enumerate(axes, first)
    ]
    if pragma and axes and axes[-1].size >= _SHORTEST_VECTOR_LOOP:
        heads.insert(-1, pragma)
    return [*heads, *body, "}" * len(axes)]


class _Text:
    """Names the operands of a loop. They must be asked for in the order of `tensors`."""

    def __init__(self, tensors: Sequence[Tensor], axes: Sequence[_Axis], *, hoist: bool) -> None:
        self.lines: list[str] = []
        self._waiting, self._axes, self._hoist = enumerate(tensors), axes, hoist
        self._work = tensors[0].numel()
        self._head: list[str] = []
        self._pointers: list[Tensor] = []

    def pointer(self, tensor: Tensor) -> str:
        number = len(self._pointers)
        self._pointers.append(tensor)
        self._head.append(f"POINTER({C_TYPES[tensor.dtype]}, {number});")
        return f"p{number}"

    def element(self) -> str:
        column, tensor = next(self._waiting)
        strides = (axis.strides[column] for axis in self._axes)
        index = " + ".join(f"i{n} * {stride}" for n, stride in enumerate(strides) if stride)
        return f"{self.pointer(tensor)}[{index or 0}]"

    def operand(self, value: Value | Address) -> str:
        if isinstance(value, Address):
            return self.pointer(value.tensor)
        if isinstance(value, Formula):
            text = value.template.format(*[self.operand(operand) for operand in value.operands])
            name, lines = f"t{len(self.lines)}", self.lines
        else:
            text = self.element()
            if not self._hoist:
                return text
            is_fixed = text.endswith("[0]")
            name, lines = f"x{len(self._pointers)}", self._head if is_fixed else self.lines
        lines.append(f"const {C_TYPES[value.dtype]} {name} = {text};")
        return name

    def finish(self, nest: list[str]) -> Loop:
        ending = f"return operands + {2 * len(self._pointers)};"
        work = self._work * (1 + len(self.lines))
        return Loop("\n".join([*self._head, *nest, ending]), self._pointers, work)
