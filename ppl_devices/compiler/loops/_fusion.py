"""Choosing which statements share a loop.

Statements over the same axes share one if each reads only the elements that the others write at
the same index. Short axes beside a long one are unrolled first, so that a mixture's components or a
narrow matrix's columns do not keep a statement out of the loop over the rows.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ppl_devices.compiler.loops.builder import Assignment, Statement
from ppl_devices.compiler.loops.kernel import MOST_TOTALS
from ppl_devices.compiler.loops.pointwise import SCALAR_FUNCTIONS
from ppl_devices.compiler.loops.values import Address, Formula, Value, buffer_id, leaves, places

_MOST_SCALARS = 4  # A statement with no more elements is unrolled whole.
_SHORTEST_LONG_AXIS = 32
_MOST_COPIES = 32  # of a statement, made by unrolling its short axes
_MOST_COPIES_WITH_GAPS = 8  # if the long axis is not the contiguous one
_LONGEST_STATEMENT = 160  # in operations, once unrolled
_LONGEST_LOOP = 400
_FURTHEST_MOVE = 512  # how many groups back to look for one that a statement can join
_FEWEST_REPEATS = 16  # A statement that occurs this often is taken to come from a Python loop.


class Axes(NamedTuple):
    """The dimensions of a statement that its loop runs over, and those that are unrolled."""

    looped: list[int]
    unrolled: list[int]


class _Access(NamedTuple):
    offset: int
    strides: tuple[int, ...] | None  # `None` if the element does not follow from the index alone
    writes: bool


class Group:
    """Statements that become one step of the program.

    Attributes:
        sizes: of the axes of its loop, if it is a map.
        key: equal for groups that may be merged, and `None` for one that stays alone.
        forms: what its statements compute, apart from their buffers.
    """

    def __init__(self, statement: Statement) -> None:
        self.statements = [statement]
        self.reads = {buffer_id(x) for x in statement.inputs if x.is_meta}
        self.writes = {buffer_id(x) for x in statement.outputs}
        self.axes: list[Axes] = []
        self.sizes: tuple[int, ...] | None = None
        self.key: Hashable = None
        self.forms: set[Hashable] = set()
        self._accesses: dict[int, set[_Access]] = {}
        self._length = self._totals = 0
        if isinstance(statement, Assignment) and statement.bounds is None:
            self._describe(statement)

    def _describe(self, statement: Assignment) -> None:
        target, value, reduction, _ = statement
        axes = _axes_of(target, value)
        reduced = [dim for dim in axes.looped if target.stride(dim) == 0]
        if 0 < len(reduced) < len(axes.looped):
            return
        self.axes, self.sizes = [axes], tuple(target.shape[dim] for dim in axes.looped)
        templates = tuple(_templates(value))
        self.forms = {(templates, target.shape, reduction)}
        self._length = math.prod(target.shape[dim] for dim in axes.unrolled) * (1 + len(templates))
        if reduced:
            self._totals = len(_shifts(target, axes))
        # One operation without a vector form would make the whole of its loop scalar.
        is_scalar = bool(reduced and reduction and reduction.operator is None) or any(
            name in template for template in templates for name in SCALAR_FUNCTIONS
        )
        self.key = (self.sizes, is_scalar and bool(self.sizes))
        self._note(target, None if reduced else axes, writes=True)
        for operand in leaves(value):
            if isinstance(operand, Address):
                self._note(operand.tensor, None, writes=False)
            else:
                self._note(operand, axes, writes=False)

    def _note(self, tensor: Tensor, axes: Axes | None, *, writes: bool) -> None:
        if not tensor.is_meta:
            return
        accesses = self._accesses.setdefault(buffer_id(tensor), set())
        if axes is None:
            accesses.add(_Access(0, None, writes))
            return
        start, strides = int(tensor.storage_offset()), tuple(map(tensor.stride, axes.looped))
        accesses.update(_Access(start + shift, strides, writes) for shift in _shifts(tensor, axes))

    def can_take(self, later: "Group", repeated: set[Hashable]) -> bool:
        if self._length + later._length > _LONGEST_LOOP:
            return False
        if self._totals + later._totals > MOST_TOTALS:
            return False
        # Each step of a Python loop keeps its own kernels, so that all steps share their text.
        if self.forms & later.forms & repeated:
            return False
        return all(
            _can_share_a_loop(first, second, self.sizes or ())
            for key, accesses in later._accesses.items()
            for first, second in itertools.product(self._accesses.get(key, ()), accesses)
            if first.writes or second.writes
        )

    def take(self, later: "Group") -> None:
        self.statements += later.statements
        self.axes += later.axes
        self.reads |= later.reads
        self.writes |= later.writes
        self.forms |= later.forms
        self._length += later._length
        self._totals += later._totals
        for key, accesses in later._accesses.items():
            self._accesses.setdefault(key, set()).update(accesses)


def fuse(statements: Sequence[Statement]) -> list[Group]:
    """Groups in an order in which they can run."""
    groups = [Group(statement) for statement in statements]
    counts = Counter(form for group in groups for form in group.forms)
    repeated = {form for form, count in counts.items() if count >= _FEWEST_REPEATS}
    # Scalars come last: a group of them that both feeds and follows a loop would split that loop.
    for are_scalars in (False, True):
        merged: list[Group] = []
        for group in groups:
            is_due = group.key is not None and (group.sizes == ()) == are_scalars
            if not (is_due and _merge_into(merged, group, repeated)):
                merged.append(group)
        groups = merged
    return groups


def _merge_into(groups: list[Group], new: Group, repeated: set[Hashable]) -> bool:
    """Add `new` to the latest group with its key, if every dependence can be kept.

    The groups between the two that `new` depends on move to before the merged one.
    """
    nearby = range(len(groups) - 1, max(-1, len(groups) - _FURTHEST_MOVE), -1)
    place = next((index for index in nearby if groups[index].key == new.key), None)
    if place is None or not groups[place].can_take(new, repeated):
        return False
    host, needed, others = groups[place], [], []
    reads, writes = set(new.reads), set(new.writes)
    for group in reversed(groups[place + 1 :]):
        if not _conflicts(group, reads, writes):
            others.append(group)
        elif _conflicts(host, group.reads, group.writes):
            return False
        else:
            needed.append(group)
            reads |= group.reads
            writes |= group.writes
    host.take(new)
    groups[place:] = [*reversed(needed), host, *reversed(others)]
    return True


def _conflicts(group: Group, reads: set[int], writes: set[int]) -> bool:
    return bool(group.writes & reads or group.writes & writes or group.reads & writes)


def _can_share_a_loop(first: _Access, second: _Access, sizes: tuple[int, ...]) -> bool:
    """Whether two accesses meet only at the same index, if at all."""
    if first.strides is None or first.strides != second.strides:
        return False
    gap = abs(first.offset - second.offset)
    span = sum((size - 1) * stride for size, stride in zip(sizes, first.strides, strict=True))
    return gap == 0 or gap > span or gap % math.gcd(*first.strides) != 0


def _axes_of(target: Tensor, value: Value) -> Axes:
    shape = target.shape
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    if shape.numel() <= _MOST_SCALARS:
        return Axes([], dims)
    longest = max(dims, key=lambda dim: shape[dim])
    copies = shape.numel() // shape[longest]
    has_gaps = any(tensor.stride(longest) > 1 for tensor in (target, *places(value)))
    if (
        shape[longest] >= _SHORTEST_LONG_AXIS
        and copies <= (_MOST_COPIES_WITH_GAPS if has_gaps else _MOST_COPIES)
        and copies * (value.length if isinstance(value, Formula) else 1) <= _LONGEST_STATEMENT
    ):
        return Axes([longest], [dim for dim in dims if dim != longest])
    return Axes(dims, [])


def _shifts(tensor: Tensor, axes: Axes) -> set[int]:
    shifts = {0}
    for dim in axes.unrolled:
        steps = [index * tensor.stride(dim) for index in range(tensor.shape[dim])]
        shifts = {shift + step for shift in shifts for step in steps}
    return shifts


def _templates(value: Value | Address) -> Iterator[str]:
    if isinstance(value, Formula):
        yield value.template
        for operand in value.operands:
            yield from _templates(operand)
