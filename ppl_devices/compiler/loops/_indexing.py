"""Operators that gather and scatter.

Each is reduced to positions in a flat tensor. Constant positions are sorted once, so that a scatter
becomes a gather or a sum by segment: it needs no atomic additions, and adds in a fixed order.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_devices.compiler.loops._rules import Result, Rule
from ppl_devices.compiler.loops.builder import Assignment, Builder
from ppl_devices.compiler.loops.kernel import SUM, Routine
from ppl_devices.compiler.loops.pointwise import formula, where
from ppl_devices.compiler.loops.values import Address, Formula, NoRule, Value
from ppl_devices.core.placement import CPU

aten = torch.ops.aten

_LONGEST_SEGMENT = 512  # Longer ones are summed in pieces, which many lanes can share.
_LARGEST_SERIAL_SCATTER = 4096
_OUT_OF_BOUNDS = -(2**56)


def _positions(build: Builder, value: Value, op: Any, options: Sequence[Any]) -> Value:
    """Where `op(value, *options)` reads; negative where a sampled index is out of bounds.

    Torch works out the constant part, with zeros for sampled indices, and checks its bounds.
    """

    def known(option: Any) -> Any:
        if isinstance(option, list):
            return [known(item) for item in option]
        if not isinstance(option, Value):
            return option
        if isinstance(option, Tensor) and build.is_constant(option):
            return option.to(CPU)
        if option.dtype not in (torch.int64, torch.int32):
            raise NoRule
        return torch.zeros(option.shape, dtype=torch.int64, device=CPU)

    numbered = torch.arange(value.shape.numel(), device=CPU).view(value.shape)
    positions: Value = op(numbered, *map(known, options)).contiguous()
    for dim, index, trailing in _indices(op, len(value.shape), options):
        if not build.is_constant(index):
            size, stride = value.shape[dim], numbered.stride(dim)
            least = -size if op is aten.index.Tensor else 0
            step = f"({{1}} < 0 ? {{1}} + {size} : {{1}}) * {stride}"
            template = f"{{0}} + (({{1}} >= {least}) & ({{1}} < {size}) ? {step} : {{2}})"
            index = build.reshape(index, (*index.shape, *[1] * trailing))
            positions = formula(build, template, [positions, index, _OUT_OF_BOUNDS], torch.int64)
    return positions


def _indices(op: Any, rank: int, options: Sequence[Any]) -> list[tuple[int, Value, int]]:
    """Each index, with the dimension that it picks from, and how many follow its own."""
    if op is aten.index.Tensor:
        given = {dim: index for dim, index in enumerate(options[0]) if index is not None}
        are_adjacent = max(given) - min(given) < len(given)
        trailing = rank - (max(given) + 1 if are_adjacent else len(given))
        return [(dim, index, trailing) for dim, index in given.items()]
    if op not in (aten.gather.default, aten.index_select.default) or rank == 0:
        return []
    dim = options[0] % rank
    return [(dim, options[1], 0 if op is aten.gather.default else rank - dim - 1)]


def _gather(build: Builder, result: Result, value: Value, *options: Any) -> Value:
    options = options[:2] if result.op is aten.gather.default else options
    positions, source = _positions(build, value, result.op, options), build.contiguous(value)
    if build.is_constant(positions):
        return build.apply("{0}[{1}]", [Address(source), positions], result.dtype)
    if not result.dtype.is_floating_point:
        raise NoRule  # It has no NaN for an index that is out of bounds.
    template = "either<decltype(+*{0})>({1} < 0, NOT_A_NUMBER, {0}[{1} < 0 ? 0 : {1}])"
    return build.apply(template, [Address(source), positions], result.dtype)


def _scatter(build: Builder, old: Value, positions: Value, value: Any, *, add: bool) -> Value:
    if add and old.dtype is torch.bool:
        raise NoRule
    count, size = positions.shape.numel(), old.shape.numel()
    if not count:
        return old
    value = build.cast(value, old.dtype)
    if len(value.shape) > len(positions.shape):
        value = build.reshape(value, value.shape[len(value.shape) - len(positions.shape) :])
    values = build.contiguous(build.expand(value, positions.shape)).view(-1)
    if not (isinstance(positions, Tensor) and build.is_constant(positions)):
        if count > _LARGEST_SERIAL_SCATTER or not old.dtype.is_floating_point:
            raise NoRule
        target = build.copy(old)
        operands = [x.view(-1)[0] for x in (target, build.contiguous(positions), values)]
        build.call("routine", Routine("scatter_in_order", (count, add), 1, 1, count), operands)
        return target

    positions = positions.view(-1)
    if add:
        ordered, order = positions.sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(size + 1, device=CPU))
        is_sorted = torch.equal(ordered, positions)
        sums = segment_sums(build, starts, None if is_sorted else order, None, values[:, None])
        return formula(build, "{0} + {1}", [old, sums.view(old.shape)], old.dtype)
    last = torch.full((size,), -1, device=CPU)  # As on the CPU, the last to write a place wins.
    last = last.scatter_reduce(0, positions, torch.arange(count, device=CPU), "amax").view(
        old.shape
    )
    new = build.apply("{0}[{1}]", [Address(values), last.clamp(min=0)], old.dtype)
    return where(build, old.dtype, last >= 0, new, old)


def segment_sums(
    build: Builder, starts: Tensor, columns: Tensor | None, weights: Tensor | None, dense: Tensor
) -> Tensor:
    """A CSR matrix times a contiguous `dense` one.

    Without `columns`, entry k is in column k. Without `weights`, the entries are ones.
    """
    starts, width = starts.to(CPU), dense.shape[1]
    pieces = (-(-starts.diff() // _LONGEST_SEGMENT)).clamp(min=1)
    if (count := int(pieces.sum())) > len(pieces):
        first_piece = torch.cat([pieces.new_zeros(1), pieces.cumsum(0)])
        numbers = torch.arange(count, device=CPU)
        offsets = (starts[:-1] - first_piece[:-1] * _LONGEST_SEGMENT).repeat_interleave(pieces)
        cuts = torch.cat([offsets + numbers * _LONGEST_SEGMENT, starts[-1:]])
        partial = segment_sums(build, cuts, columns, weights, dense)
        return segment_sums(build, first_piece, None, None, partial)

    target = build.buffer((count, width), dense.dtype)
    shape = (count, width, entries := int(starts[-1]))
    if not (target.numel() and entries):
        build.assign(target, 0)
        return target
    index = torch.int32 if max(entries, len(dense)) < 2**30 else torch.int64

    def along(dim: int, vector: Tensor) -> Tensor:
        return vector.contiguous().as_strided(shape, [int(axis == dim) for axis in range(3)])

    term: Value
    if columns is None:
        term = dense.as_strided(shape, (0, 1, width))
    elif width == 1:
        term = Formula("{0}[{1}]", [Address(dense), along(2, columns.to(index))], dense.dtype)
    else:
        places = [along(2, columns.to(index)), along(1, torch.arange(width, device=CPU))]
        term = Formula(f"{{0}}[{{1}} * {width}LL + {{2}}]", [Address(dense), *places], dense.dtype)
    if weights is not None:
        term = Formula("{0} * {1}", [along(2, weights), term], dense.dtype)
    totals = target.as_strided(shape, (width, 1, 0))
    build.statements.append(Assignment(totals, term, SUM, starts.to(index)))
    return target


def sparse_product(
    build: Builder, result: Result, starts: Tensor, columns: Tensor, weights: Tensor, dense: Value
) -> Value:
    """The rule for the operator `csr_product`."""
    if not all(map(build.is_constant, (starts, columns))):
        raise NoRule
    matrix = build.contiguous(dense).view(dense.shape[0], math.prod(dense.shape[1:]))
    return segment_sums(build, starts, columns, build.contiguous(weights), matrix).view(
        result.shape
    )


def _index_put(
    build: Builder, _: Result, old: Value, indices: Any, value: Value, add: bool
) -> Value:
    positions = _positions(build, old, aten.index.Tensor, [list(indices)])
    return _scatter(build, old, positions, value, add=add)


def _index_add(
    build: Builder, result: Result, old: Value, dim: int, index: Value, value: Value, alpha: float
) -> Value:
    positions = _positions(build, old, aten.index_select.default, [dim, index])
    if alpha != 1:
        value = formula(build, "{0} * {1}", [value, alpha], result.dtype)
    return _scatter(build, old, positions, value, add=True)


def _scatter_along(
    build: Builder, result: Result, old: Value, dim: int, index: Value, value: Any
) -> Value:
    if isinstance(value, Value) and value.shape != index.shape:
        raise NoRule
    add = result.op is aten.scatter_add.default
    positions = _positions(build, old, aten.gather.default, [dim, index])
    lines = tuple(1 if axis == dim % len(old.shape) else n for axis, n in enumerate(old.shape))
    if build.is_constant(positions) or index.shape != lines:
        return _scatter(build, old, positions, value, add=add)
    # One sampled index for each line, as in the gradients of `max` and `cumprod`.
    own = torch.arange(old.shape.numel(), device=CPU).view(old.shape)
    template = "{0} != {1} ? {2} : " + ("{2} + {3}" if add else "{3}")
    if old.dtype.is_floating_point:
        template = "{0} < 0 ? NOT_A_NUMBER : " + template
    return build.apply(template, [positions, own, old, build.cast(value, old.dtype)], old.dtype)


RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.index.Tensor, aten.index_select.default, aten.gather.default), _gather),
    **dict.fromkeys((aten.flip.default, aten.roll.default, aten.repeat.default), _gather),
    aten.index_put.default: _index_put,
    aten.index_add.default: _index_add,
    **dict.fromkeys(
        (aten.scatter_add.default, aten.scatter.src, aten.scatter.value), _scatter_along
    ),
}
