"""Taking factors and terms out of sums, and adding up constant terms once.

This changes a sum by the rounding of its largest parts, which can be much beside a sum near zero.
So it is done only where the result reaches the outputs through sums and products alone.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.compiler.trace._edit import (
    add_constants,
    elementwise,
    expanded,
    insert,
    is_real,
    reshaped,
    shape_of,
    sums_of_terms,
)
from ppl_devices.compiler.trace._simplify import drop_unused
from ppl_devices.compiler.trace.record import Trace
from ppl_devices.core.tolerances import is_negligible_in_log_density

aten = torch.ops.aten

_LINEAR = frozenset(
    getattr(aten, name)
    for name in """
        add sub rsub neg mul sum cumsum mv mm where masked_fill reshape expand permute t transpose
        cat stack select slice flip index index_put constant_pad_nd select_backward slice_backward
    """.split()  # noqa: SIM905
)
_LINEAR_IN_FIRST = frozenset({aten.div, aten.sigmoid_backward, aten.softplus_backward})
# Pyro tests every log density with these, to warn of NaN and infinity.
_TESTS = frozenset({aten.isnan, aten.isinf, aten.eq, aten.ne})
_ADDITIONS = frozenset({aten.add.Tensor, aten.sub.Tensor})
_FEWEST_TERMS = 4
_GREATEST_DEPTH = 12  # Without a limit, each sum would follow a recurrence back to its start.


def reorder_sums(trace: Trace) -> None:
    """Leaves unused nodes, repeats and work on constants for `simplify`."""
    constants, linear = trace.constants_by_node, _reaching_outputs_linearly(trace)
    for node in trace.operations:
        is_sum = node.target in (aten.sum.default, aten.sum.dim_IntList)
        if is_sum and node in linear and not node.kwargs and is_real(node):
            _reorder(node, constants)
    _gather_constants(trace)


def _reaching_outputs_linearly(trace: Trace) -> set[fx.Node]:
    """The nodes whose rounding errors reach the outputs only scaled, and whose infinities stay."""
    linear = {trace.graph.output_node()}

    def passes_on(user: fx.Node, source: fx.Node) -> bool:
        packet = getattr(user.target, "overloadpacket", None)
        if packet in _LINEAR_IN_FIRST:
            return user in linear and source not in user.args[1:] and not user.kwargs
        return packet in _TESTS or (user in linear and (packet in _LINEAR or user.op == "output"))

    for node in reversed(trace.operations):
        if all(passes_on(user, node) for user in node.users):
            linear.add(node)
    return linear


def _reorder(node: fx.Node, constants: Mapping[fx.Node, Tensor]) -> None:
    args: Any = node.args
    shape = shape_of(args[0])
    # Counted from the end, an axis has the same number in every operand that is broadcast.
    listed = args[1] if len(args) > 1 and args[1] else range(len(shape))
    axes = sorted(axis % len(shape) - len(shape) for axis in listed) if shape else []
    if math.prod(shape[axis] for axis in axes) >= _FEWEST_TERMS:
        with node.graph.inserting_before(node):
            total = _Summation(node, constants).total(args[0], shape, axes, True, 0)
            if math.prod(shape_of(total)) < math.prod(shape_of(node)):
                total = expanded(total, _reduced(shape, axes))
            node.replace_all_uses_with(reshaped(total, shape_of(node)))


class _Summation:
    """Builds the replacement of one sum. Its parts keep the summed axes, or have no axes at all."""

    def __init__(self, node: fx.Node, constants: Mapping[fx.Node, Tensor]) -> None:
        self._node, self._constants = node, constants

    def total(
        self, x: Any, shape: Sequence[int], axes: Sequence[int], is_private: bool, depth: int
    ) -> Any:
        """The sum of `x` broadcast to `shape`.

        `is_private` says that only this sum needs the operations between it and `x`. Otherwise they
        are computed anyway, and splitting them would add work.
        """
        own = _axes_of(x, axes)
        repeats = math.prod(shape[axis] for axis in axes if axis not in own)
        if not isinstance(x, fx.Node):
            return x * repeats
        if own:
            is_private = is_private and len(x.users) == 1
            x = self._from_operands(x, own, is_private, depth) or self._plain(x, own)
        elif math.prod(shape_of(x)) == 1:
            x = reshaped(x, ())
        return x if repeats == 1 else elementwise(self._node, aten.mul.Tensor, x, repeats)

    def _from_operands(
        self, x: fx.Node, axes: Sequence[int], is_private: bool, depth: int
    ) -> fx.Node | None:
        op: Any = x.target
        if depth == _GREATEST_DEPTH or x.op == "placeholder" or x.kwargs:
            return None
        total = functools.partial(
            self.total, shape=shape_of(x), axes=axes, is_private=is_private, depth=depth + 1
        )
        if op is aten.expand.default:
            return total(x.args[0])
        if op is aten.neg.default:
            return elementwise(self._node, op, total(x.args[0]))
        if op not in {aten.mul.Tensor, aten.div.Tensor, *_ADDITIONS} or not is_real(x):
            return None
        a, b = x.args
        if op in _ADDITIONS:
            splits = is_private and any(self._can_leave(term, x, axes) for term in x.args)
            return elementwise(self._node, op, total(a), total(b)) if splits else None
        if op is aten.mul.Tensor and not _axes_of(a, axes):
            a, b = b, a
        if _axes_of(b, axes):
            return None
        if isinstance(b, fx.Node) and math.prod(shape_of(b)) == 1:
            b = reshaped(b, ())
        return elementwise(self._node, op, total(a), b)

    def _can_leave(self, term: Any, addition: fx.Node, axes: Sequence[int]) -> bool:
        """Summed apart, a term saves work if it is constant or broadcast. But large totals that
        cancel, such as a Poisson's, lose more digits than their terms do one by one."""
        dtype = addition.meta["dtype"]
        if isinstance(term, fx.Node) and term not in self._constants:
            return not _axes_of(term, axes) and dtype is torch.float64
        size = self._constants[term].abs().mean().item() if term in self._constants else abs(term)
        return is_negligible_in_log_density(size * math.prod(shape_of(addition)), dtype)

    def _plain(self, x: fx.Node, axes: Sequence[int]) -> fx.Node:
        graph, shape = x.graph, _reduced(shape_of(x), axes)
        if math.prod(shape) == 1:
            return insert(graph, aten.sum.default, x, like=self._node, shape=())
        op = aten.sum.dim_IntList
        return insert(graph, op, x, list(axes), True, like=self._node, shape=shape)


def _axes_of(x: Any, axes: Sequence[int]) -> list[int]:
    """Those of `axes` along which `x` is not broadcast."""
    shape = shape_of(x)
    return [axis for axis in axes if -axis <= len(shape) and shape[axis] > 1]


def _reduced(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape, -len(shape)))


def _gather_constants(trace: Trace) -> None:
    """Move the constants in a chain of scalar additions together, where `simplify` adds them up."""
    drop_unused(trace)
    linear, fixed = _reaching_outputs_linearly(trace), set(trace.constants_by_node)
    for node in trace.operations:
        if fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    for root, terms in sums_of_terms(trace):
        varying = [each for each in terms if isinstance(each[0], fx.Node) and each[0] not in fixed]
        has_several = varying and len(terms) - len(varying) > 1
        if not (has_several and root in linear and is_real(root)) or shape_of(root):
            continue
        zero = torch.zeros((), dtype=root.meta["dtype"], device=root.meta["device"])
        (total,) = add_constants(trace, [zero])
        with trace.graph.inserting_before(root):
            for term, is_added in sorted(terms, key=set(varying).__contains__):
                op = aten.add.Tensor if is_added else aten.sub.Tensor
                total = insert(trace.graph, op, total, term, like=root)
        root.replace_all_uses_with(total)
