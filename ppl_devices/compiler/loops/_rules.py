"""Operators that reduce, scan or rearrange.

A rule takes the builder, a `Result`, and all the operator's arguments in the order of its schema.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.loops.builder import Builder
from ppl_devices.compiler.loops.kernel import (
    ALL,
    ANY,
    MAXIMUM,
    MINIMUM,
    PRODUCT,
    SUM,
    Reduction,
    Routine,
)
from ppl_devices.compiler.loops.pointwise import formula, pointwise, where
from ppl_devices.compiler.loops.values import NoRule, Value
from ppl_devices.core.placement import CPU

aten = torch.ops.aten


class Result(NamedTuple):
    """What a rule must give, and the operator that it stands in for."""

    op: Any
    shape: tuple[int, ...]
    dtype: torch.dtype


Rule = Callable[..., Any]


def _dims(value: Value, dims: int | Sequence[int] | None) -> list[int]:
    rank = len(value.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % rank for dim in listed] if rank else []


def _reduction(how: Reduction) -> Rule:
    def rule(build: Builder, result: Result, value: Value, dims: Any = None, *_: Any) -> Value:
        if how in (MAXIMUM, MINIMUM) and not result.dtype.is_floating_point:
            raise NoRule
        if how in (ANY, ALL) and dims == []:
            raise NoRule  # To these two it means no axis, and to the others every axis.
        dims = _dims(value, None if isinstance(dims, torch.dtype) else dims)
        return build.reduce(build.cast(value, result.dtype), dims, how).view(result.shape)

    return rule


_sum = _reduction(SUM)


def _mean(build: Builder, result: Result, value: Value, *options: Any) -> Value:
    total = _sum(build, result, value, *options)
    count = value.shape.numel() // max(1, total.shape.numel())
    return formula(build, "{0} / {1}", [total, count], result.dtype)


def _shifted(build: Builder, value: Value, dims: list[int]) -> tuple[Tensor, Tensor]:
    """`value`, stored, and a shift that keeps its exponentials from overflowing."""
    if not value.dtype.is_floating_point:
        raise NoRule
    value = build.stored(value)
    largest = build.reduce(value, dims, MAXIMUM)
    return value, build.stored(
        formula(build, "fabs({0}) == INFINITE ? 0 : {0}", [largest], value.dtype)
    )


def _logsumexp(build: Builder, result: Result, value: Value, dims: Any, _: bool) -> Value:
    dims = _dims(value, dims)
    value, shift = _shifted(build, value, dims)
    terms = formula(build, "exp$({0} - {1})", [value, shift], result.dtype)
    total = build.reduce(terms, dims, SUM)
    return build.reshape(
        formula(build, "log$({0}) + {1}", [total, shift], result.dtype), result.shape
    )


def _softmax(build: Builder, result: Result, value: Value, dim: int, _: bool) -> Value:
    dims, dtype = _dims(value, dim), result.dtype
    value = build.stored(value)
    shift = build.reduce(value, dims, MAXIMUM)
    terms = build.stored(formula(build, "exp$({0} - {1})", [value, shift], dtype))
    total = build.reduce(terms, dims, SUM)
    if result.op is aten._softmax.default:
        return formula(build, "{0} / {1}", [terms, total], dtype)
    log_total = pointwise(build, "log", [total], dtype)
    return formula(build, "{0} - {1} - {2}", [value, shift, log_total], dtype)


def _softmax_backward(
    build: Builder, result: Result, gradient: Value, output: Value, dim: int, _: Any
) -> Value:
    operands: list[Value] = [build.stored(gradient), build.stored(output)]
    if result.op is aten._softmax_backward_data.default:
        summed, template = formula(build, "{0} * {1}", operands, result.dtype), "{1} * ({0} - {2})"
    else:
        summed, template = operands[0], "{0} - exp$({1}) * {2}"
    total = build.reduce(summed, _dims(output, dim), SUM)
    return formula(build, template, [*operands, total], result.dtype)


def _extreme_at(how: Reduction, *, with_values: bool) -> Rule:
    """`max.dim`, `argmax` and their opposites. The position is that of the first NaN, if any."""

    def rule(build: Builder, _: Result, value: Value, dim: int | None, keep: bool) -> Any:
        dtype, dims = value.dtype, _dims(value, dim)
        if dtype is torch.int64:
            raise NoRule  # A double does not hold every one of them.
        value = build.stored(value if dtype.is_floating_point else build.cast(value, torch.float64))
        sizes = [size if axis in dims else 1 for axis, size in enumerate(value.shape)]
        numbers = torch.arange(math.prod(sizes), dtype=torch.float64, device=CPU).view(sizes)
        extreme = build.reduce(value, dims, how)
        template = "({0} == {1}) | ({0} != {0}) ? {2} : INFINITE"
        found = build.apply(template, [value, extreme, numbers], torch.float64)
        shape = [size for axis, size in enumerate(extreme.shape) if keep or axis not in dims]
        position = build.cast(build.reduce(found, dims, MINIMUM).view(shape), torch.int64)
        return [build.cast(extreme.view(shape), dtype), position] if with_values else position

    return rule


def _variance(
    build: Builder, result: Result, value: Value, dims: Any, correction: float | None, _: bool
) -> Value:
    value, dims, dtype = build.stored(value), _dims(value, dims), result.dtype
    count = math.prod(value.shape[dim] for dim in dims)
    mean = formula(build, "{0} / {1}", [build.reduce(value, dims, SUM), count], dtype)
    squares = formula(build, "({0} - {1}) * ({0} - {1})", [value, mean], dtype)
    freedom = max(0, count - (1 if correction is None else correction))
    template = "sqrt$({0} / {1})" if result.op is aten.std.correction else "{0} / {1}"
    return formula(build, template, [_sum(build, result, squares, dims), freedom], dtype)


def _norm(build: Builder, result: Result, value: Value, order: float, dims: Any, *_: Any) -> Value:
    size = formula(build, "fabs$({0})", [value], result.dtype)
    if math.isinf(order):
        return _reduction(MAXIMUM if order > 0 else MINIMUM)(build, result, size, dims)
    if order == 0:
        raise NoRule
    total = _sum(build, result, pointwise(build, "pow", [size, order], result.dtype), dims)
    return pointwise(build, "pow", [total, 1 / order], result.dtype)


def _scan(combine: str) -> Rule:
    """`combine` names a function object of routines.hpp."""

    def rule(build: Builder, result: Result, value: Value, dim: int, *_: Any) -> Value:
        target = build.copy(build.cast(value, result.dtype))
        if target.dim() and (length := target.shape[dim]):
            routine = Routine("scan", (combine, length, target.stride(dim)), 1, length, length)
            build.call("scan", routine, [target.select(dim, 0)])
        return target

    return rule


def _join(build: Builder, result: Result, values: list[Value], dim: int) -> Value:
    target, start = build.buffer(result.shape, result.dtype), 0
    for value in values:
        if result.op is aten.stack.default:
            build.assign(target.select(dim, start), value)
            start += 1
        elif value.shape.numel():
            build.assign(target.narrow(dim, start, value.shape[dim]), value)
            start += value.shape[dim]
    return target


def _padding(view: Any) -> Rule:
    """The gradient of a view: zero outside it."""

    def rule(build: Builder, result: Result, value: Value, _: Any, *place: Any) -> Value:
        target = build.buffer(result.shape, result.dtype)
        build.assign(target, 0)
        build.assign(view(target, *place), value)
        return target

    return rule


def _replacing(view: Any) -> Rule:
    def rule(build: Builder, result: Result, old: Value, value: Value, *place: Any) -> Value:
        target = build.copy(old)
        build.assign(view(target, *place), value)
        return target

    return rule


def _diag_embed(build: Builder, result: Result, value: Value, *place: int) -> Value:
    return _padding(aten.diagonal.default)(build, result, value, None, *place)


def _constant_pad(
    build: Builder, result: Result, value: Value, pad: list[int], fill: float
) -> Value:
    target = inner = build.buffer(result.shape, result.dtype)
    value = build.stored(value)
    for dim, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        length = value.shape[-dim] + min(before, 0) + min(after, 0)
        if length < 0:
            raise NoRule
        value, inner = (
            value.narrow(-dim, max(-before, 0), length),
            inner.narrow(-dim, max(before, 0), length),
        )
    build.assign(target, fill)
    build.assign(inner, value)
    return target


def _triangle(build: Builder, result: Result, value: Value, diagonal: int) -> Value:
    mask = result.op(torch.ones(result.shape[-2:], dtype=torch.bool, device=CPU), diagonal)
    return where(build, result.dtype, mask, value, 0)


RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), _reduction(PRODUCT)),
    **dict.fromkeys((aten.max.default, aten.amax.default), _reduction(MAXIMUM)),
    **dict.fromkeys((aten.min.default, aten.amin.default), _reduction(MINIMUM)),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _reduction(ANY)),
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), _reduction(ALL)),
    aten.logsumexp.default: _logsumexp,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _softmax_backward,
    aten.max.dim: _extreme_at(MAXIMUM, with_values=True),
    aten.min.dim: _extreme_at(MINIMUM, with_values=True),
    aten.argmax.default: _extreme_at(MAXIMUM, with_values=False),
    aten.argmin.default: _extreme_at(MINIMUM, with_values=False),
    **dict.fromkeys((aten.var.correction, aten.std.correction), _variance),
    aten.linalg_vector_norm.default: _norm,
    aten.cumsum.default: _scan(SUM.name),
    aten.cumprod.default: _scan(PRODUCT.name),
    aten.logcumsumexp.default: _scan("LogSum"),
    aten.cat.default: _join,
    aten.stack.default: _join,
    aten.select_backward.default: _padding(aten.select.int),
    aten.slice_backward.default: _padding(aten.slice.Tensor),
    aten.diagonal_backward.default: _padding(aten.diagonal.default),
    aten.select_scatter.default: _replacing(aten.select.int),
    aten.slice_scatter.default: _replacing(aten.slice.Tensor),
    aten.diagonal_scatter.default: _replacing(aten.diagonal.default),
    aten.diag_embed.default: _diag_embed,
    aten.constant_pad_nd.default: _constant_pad,
    aten.tril.default: _triangle,
    aten.triu.default: _triangle,
}
