"""Operators that reduce, gather, scatter or rearrange.

A rule takes the builder, a `Result`, and all the operator's arguments in the order of its schema.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.loops import loops
from ppl_devices.compiler.loops.builder import Builder
from ppl_devices.compiler.loops.pointwise import formula, pointwise, where
from ppl_devices.compiler.loops.values import Address, NoRule, Value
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


def _reduction(how: loops.Reduction) -> Rule:
    def rule(build: Builder, result: Result, value: Value, dims: Any = None, *_: Any) -> Value:
        if how in (loops.MAXIMUM, loops.MINIMUM) and not result.dtype.is_floating_point:
            raise NoRule
        if how in (loops.ANY, loops.ALL) and dims == []:
            raise NoRule  # To these two it means no axis, and to the others every axis.
        dims = _dims(value, None if isinstance(dims, torch.dtype) else dims)
        return build.reduce(build.cast(value, result.dtype), dims, how).view(result.shape)

    return rule


_sum = _reduction(loops.SUM)


def _mean(build: Builder, result: Result, value: Value, *options: Any) -> Value:
    total = _sum(build, result, value, *options)
    count = value.shape.numel() // max(1, total.shape.numel())
    return formula(build, "{0} / {1}", [total, count], result.dtype)


def _shifted(build: Builder, value: Value, dims: list[int]) -> tuple[Tensor, Tensor]:
    """`value`, stored, and a shift that keeps its exponentials from overflowing."""
    if not value.dtype.is_floating_point:
        raise NoRule
    value = build.stored(value)
    largest = build.reduce(value, dims, loops.MAXIMUM)
    return value, build.stored(
        formula(build, "fabs({0}) == INFINITE ? 0 : {0}", [largest], value.dtype)
    )


def _logsumexp(build: Builder, result: Result, value: Value, dims: Any, _: bool) -> Value:
    dims = _dims(value, dims)
    value, shift = _shifted(build, value, dims)
    terms = formula(build, "exp$({0} - {1})", [value, shift], result.dtype)
    total = build.reduce(terms, dims, loops.SUM)
    return build.reshape(
        formula(build, "log$({0}) + {1}", [total, shift], result.dtype), result.shape
    )


def _softmax(build: Builder, result: Result, value: Value, dim: int, _: bool) -> Value:
    dims, dtype = _dims(value, dim), result.dtype
    value = build.stored(value)
    shift = build.reduce(value, dims, loops.MAXIMUM)
    terms = build.stored(formula(build, "exp$({0} - {1})", [value, shift], dtype))
    total = build.reduce(terms, dims, loops.SUM)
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
    total = build.reduce(summed, _dims(output, dim), loops.SUM)
    return formula(build, template, [*operands, total], result.dtype)


def _running(sign: str) -> Rule:
    def rule(build: Builder, result: Result, value: Value, dim: int, _: Any) -> Value:
        target = build.copy(build.cast(value, result.dtype))
        if target.dim() and target.numel():
            along = target.movedim(dim, -1)
            build.in_order(f"{{0}} {sign}= {{1}}", [along[..., 1:], along[..., :-1]])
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


def _positions(build: Builder, value: Value, picks: Any, options: Sequence[Any]) -> Tensor:
    """Where the operator `picks` reads. Torch works it out, and checks the bounds as it does."""
    for option in options:
        for item in option if isinstance(option, list) else [option]:
            if isinstance(item, Value) and not build.is_constant(item):
                raise NoRule
    numbered = torch.arange(value.shape.numel(), device=CPU).view(value.shape)
    return picks(numbered, *options).contiguous()


def _gather(build: Builder, result: Result, value: Value, *options: Any) -> Value:
    if result.op is aten.gather.default:
        options = options[:2]
    positions = _positions(build, value, result.op, options)
    return build.apply("{0}[{1}]", [Address(build.contiguous(value)), positions], result.dtype)


def _scatter(build: Builder, old: Value, positions: Tensor, value: Any, *, add: bool) -> Value:
    if add and old.dtype is torch.bool:
        raise NoRule
    value = build.cast(value, old.dtype)
    if len(value.shape) > positions.dim():
        value = build.reshape(value, value.shape[len(value.shape) - positions.dim() :])
    value, target = build.expand(value, positions.shape), build.copy(old)
    build.in_order(
        "{0}[{1}] += {2}" if add else "{0}[{1}] = {2}", [Address(target), positions, value]
    )
    return target


def _index_put(
    build: Builder, _: Result, old: Value, indices: Any, value: Value, add: bool
) -> Value:
    positions = _positions(build, old, aten.index.Tensor, [list(indices)])
    return _scatter(build, old, positions, value, add=add)


def _index_add(
    build: Builder, result: Result, old: Value, dim: int, index: Value, value: Value, alpha: float
) -> Value:
    positions = _positions(build, old, aten.index_select.default, [dim, index])
    scaled = formula(build, "{0} * {1}", [value, alpha], result.dtype)
    return _scatter(build, old, positions, scaled, add=True)


def _scatter_along(
    build: Builder, result: Result, old: Value, dim: int, index: Value, value: Any
) -> Value:
    if isinstance(value, Value) and value.shape != index.shape:
        raise NoRule
    positions = _positions(build, old, aten.gather.default, [dim, index])
    return _scatter(build, old, positions, value, add=result.op is aten.scatter_add.default)


RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), _reduction(loops.PRODUCT)),
    **dict.fromkeys((aten.max.default, aten.amax.default), _reduction(loops.MAXIMUM)),
    **dict.fromkeys((aten.min.default, aten.amin.default), _reduction(loops.MINIMUM)),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _reduction(loops.ANY)),
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), _reduction(loops.ALL)),
    aten.logsumexp.default: _logsumexp,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _softmax_backward,
    aten.cumsum.default: _running("+"),
    aten.cumprod.default: _running("*"),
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
    **dict.fromkeys((aten.index.Tensor, aten.index_select.default, aten.gather.default), _gather),
    **dict.fromkeys((aten.flip.default, aten.roll.default, aten.repeat.default), _gather),
    aten.index_put.default: _index_put,
    aten.index_add.default: _index_add,
    **dict.fromkeys(
        (aten.scatter_add.default, aten.scatter.src, aten.scatter.value), _scatter_along
    ),
}
