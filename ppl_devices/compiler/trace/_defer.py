"""Putting off broadcasts, signs and powers of two until an operator needs them.

Elementwise work on a broadcast value is then done once, and most factors cancel. A power of two
changes no digits, so moving it is exact.
"""

import math
from typing import Any, NamedTuple

import numpy as np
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
)
from ppl_devices.compiler.trace.record import Trace
from ppl_devices.core.placement import CPU

aten = torch.ops.aten
Operand = fx.Node | float

_FACTORS = frozenset(sign * 2.0**power for sign in (1, -1) for power in range(-4, 5))
_LARGEST_SCALED_CONSTANT = 2**16  # in elements; a larger copy is not worth its memory
_FEWEST_LOGARITHMS = 64  # in elements; for fewer, the extra operations cost more than they save
_ARITHMETIC = frozenset({aten.add, aten.sub, aten.rsub, aten.mul, aten.div})
_TRANSPOSES = frozenset({aten.permute, aten.t, aten.transpose})


class _Term(NamedTuple):
    """Stands for `factor * base`, broadcast to the shape of the node that it replaces."""

    base: Operand
    factor: float = 1.0


def defer_factors_and_broadcasts(trace: Trace) -> None:
    """Leaves unused nodes, repeats and work on constants for `simplify`."""
    _Deferral(trace).run()


class _Deferral:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._constants = {
            node: x for node, x in trace.constants_by_node.items() if x.layout is torch.strided
        }
        self._terms: dict[fx.Node, _Term] = {}
        self._compacted: dict[fx.Node, tuple[fx.Node, float | None]] = {}

    def run(self) -> None:
        graph = self._trace.graph
        for node in [*self._trace.operations, graph.output_node()]:
            if not self._may_change(node):
                continue
            with graph.inserting_before(node):
                term = self._rewritten(node)
                if term is None:
                    for source in node.all_input_nodes:
                        if source in self._terms:
                            whole = expanded(self._tensor(source), shape_of(source))
                            node.replace_input_with(source, whole)
                    continue
                base: Any = term.base
                if term.factor not in _FACTORS:
                    base = _scaled(*term)
                    term = _Term(base)
            if term.factor == 1 and shape_of(base) == shape_of(node):
                node.replace_all_uses_with(base)
            else:
                self._terms[node] = term

    def _may_change(self, node: fx.Node) -> bool:
        """A quick test, since most nodes of a long loop have nothing to gain."""
        packet, sources = getattr(node.target, "overloadpacket", None), node.all_input_nodes
        return (
            any(source in self._terms or source in self._constants for source in sources)
            or packet in (aten.expand, aten.neg, aten.log, aten.xlogy)
            or (packet in _ARITHMETIC and len(sources) == 1)
        )

    def _rewritten(self, node: fx.Node) -> _Term | None:
        op: Any = node.target
        args: Any = node.args
        packet = getattr(op, "overloadpacket", None)
        if packet is None or 0 in node.meta.get("shape", (0,)):
            return None
        if packet is aten.expand:
            return self._terms.get(args[0], _Term(args[0]))
        if not node.kwargs and is_real(node):
            if packet in _ARITHMETIC and len(args) == 2:
                return self._arithmetic(node, packet, *map(self._term, args))
            if packet is aten.neg:
                return _negated(self._term(args[0]))
            if op is aten.pow.Tensor_Scalar and args[1] == 2:
                base, factor = self._term(args[0])
                return _Term(elementwise(node, op, base, 2), factor**2)
            if op in (aten.log.default, aten.xlogy.Tensor) and (log := self._logarithm(node)):
                return _Term(log)
        if torch.Tag.pointwise in op.tags or packet is aten._to_copy:
            return self._map(node)
        if args and isinstance(args[0], fx.Node) and args[0] in self._terms:
            return self._rearranged(node, packet, *self._terms[args[0]])
        return None

    def _term(self, operand: Operand) -> _Term:
        if not isinstance(operand, fx.Node):
            return _Term(1.0, operand) if operand in _FACTORS else _Term(float(operand))
        if operand not in self._constants:
            return self._terms.get(operand, _Term(operand))
        # Other numbers stay tensors, so that a graph with other data can reuse the compiled code.
        compact, number = self._compact(operand)
        return self._term(number) if number == 0 or number in _FACTORS else _Term(compact)

    def _tensor(self, source: fx.Node) -> fx.Node:
        """The value of `source` with its deferred factor applied, but not yet broadcast."""
        if source in self._constants:
            return self._compact(source)[0]
        return _scaled(*self._terms.get(source, _Term(source)))

    def _compact(self, node: fx.Node) -> tuple[fx.Node, float | None]:
        """A constant without the axes along which it repeats, and its value if it has only one."""
        if node not in self._compacted:
            whole = self._constants[node]
            tensor = _without_repeats(whole)
            compact = node if tensor is whole else add_constants(self._trace, [tensor.clone()])[0]
            self._compacted[node] = compact, tensor.item() if tensor.numel() == 1 else None
        return self._compacted[node]

    def _arithmetic(self, node: fx.Node, packet: object, a: _Term, b: _Term) -> _Term | None:
        if packet is aten.add:
            return _added(node, a, b)
        if packet is aten.sub:
            return _added(node, a, _negated(b))
        if packet is aten.rsub:
            return _added(node, b, _negated(a))

        is_product = packet is aten.mul
        op, power = (aten.mul.Tensor, 1) if is_product else (aten.div.Tensor, -1)
        x, y, factor = a.base, b.base, a.factor * b.factor**power
        if not isinstance(x, fx.Node):
            if not is_product:
                return _Term(elementwise(node, aten.reciprocal.default, y), factor) if x else None
            x, y = y, x
        if y == 1:
            return _Term(x, factor)
        # The factor is applied to an operand that is constant, or smaller than the result.
        size = math.prod(np.broadcast_shapes(shape_of(x), shape_of(y)))
        if self._is_cheap(y, size):
            return _Term(elementwise(node, op, x, _scaled(y, factor**power)))
        if self._is_cheap(x, size):
            return _Term(elementwise(node, op, _scaled(x, factor), y))
        return _Term(elementwise(node, op, x, y), factor)

    def _is_cheap(self, operand: Operand, size: int) -> bool:
        if not isinstance(operand, fx.Node):
            return True
        own = math.prod(shape_of(operand))
        return own < size or (operand in self._constants and own <= _LARGEST_SCALED_CONSTANT)

    def _logarithm(self, node: fx.Node) -> fx.Node | None:
        """`log(x)` or `xlogy(weight, x)`, if x is an exponential or is broadcast."""
        sources: Any = node.args
        *weights, x = map(self._tensor, sources)
        size = math.prod(np.broadcast_shapes(*map(shape_of, (*weights, x))))

        def flag(op: Any, *args: Operand) -> fx.Node:
            return elementwise(node, op, *args, dtype=torch.bool)

        if size < _FEWEST_LOGARITHMS:
            return None
        if x.target is aten.exp.default:
            # Where the exponential overflowed or underflowed, its logarithm is infinite.
            exponent = x.args[0]
            is_in_range = flag(
                aten.logical_and.default,
                flag(aten.gt.Scalar, x, 0),
                flag(aten.lt.Scalar, x, math.inf),
            )
            infinite = elementwise(node, aten.mul.Tensor, exponent, math.inf)
            log = elementwise(node, aten.where.self, is_in_range, exponent, infinite)
        elif math.prod(shape_of(x)) < size:
            log = elementwise(node, aten.log.default, x)
        else:
            return None
        for weight in weights:
            counts = flag(
                aten.logical_or.default, flag(aten.ne.Scalar, weight, 0), flag(aten.ne.Tensor, x, x)
            )
            zero = torch.zeros((), dtype=node.meta["dtype"], device=node.meta["device"])
            kept = elementwise(
                node, aten.where.self, counts, log, *add_constants(self._trace, [zero])
            )
            log = elementwise(node, aten.mul.Tensor, weight, kept)
        return log

    def _map(self, node: fx.Node) -> _Term | None:
        """An elementwise operator on operands that are not broadcast."""
        op: Any = node.target
        sources = node.all_input_nodes
        # With mixed dtypes or devices, the result's depend on which operands have axes.
        dtypes = {source.meta["dtype"] for source in sources} - {torch.bool}
        devices = {source.meta["device"] for source in sources}
        if len(dtypes) > 1 or len(devices) > 1 or op.overloadpacket is aten.masked_fill:
            return None
        compact = {source: self._tensor(source) for source in sources}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), compact.__getitem__)
        shape = np.broadcast_shapes(*map(shape_of, compact.values()))
        result = insert(node.graph, op, *args, like=node, shape=shape)
        result.kwargs = kwargs
        return _Term(result)

    def _rearranged(self, node: fx.Node, packet: Any, base: Any, factor: float) -> _Term | None:
        """An operator that moves or reduces axes, and so lets a factor or a broadcast through."""
        args: Any = node.args
        graph, op, before, after = node.graph, node.target, shape_of(args[0]), shape_of(node)
        compact = (1,) * (len(before) - len(shape_of(base))) + shape_of(base)
        if packet is aten.sum and not node.kwargs and is_real(node):
            return _Term(insert(graph, op, expanded(base, before), *args[1:], like=node), factor)
        if packet is aten.reshape and compact == before:
            return _Term(reshaped(base, after), factor)
        if packet is aten.reshape and [n for n in before if n > 1] == [n for n in after if n > 1]:
            lengths = (own for own, whole in zip(compact, before, strict=True) if whole > 1)
            return _Term(reshaped(base, [next(lengths) if n > 1 else 1 for n in after]), factor)
        if packet in _TRANSPOSES:
            shape = tuple(packet(torch.empty(compact, device=CPU), *args[1:]).shape)
        elif packet is aten.amax and len(before) == len(after) and factor > 0:
            shape = tuple(map(min, compact, after))
        else:
            return None
        moved = insert(graph, op, reshaped(base, compact), *args[1:], like=node, shape=shape)
        return _Term(moved, factor)


def _negated(term: _Term) -> _Term:
    return _Term(term.base, -term.factor)


def _scaled(base: Any, factor: float) -> Any:
    if not isinstance(base, fx.Node):
        return base * factor
    if factor == -1:
        return elementwise(base, aten.neg.default, base)
    return base if factor == 1 else elementwise(base, aten.mul.Tensor, base, factor)


def _added(node: fx.Node, a: _Term, b: _Term) -> _Term:
    if a.base == 0 or b.base == 0:
        return b if a.base == 0 else a
    common = abs(a.factor) if abs(a.factor) == abs(b.factor) else 1.0
    x, y = (_scaled(term.base, abs(term.factor) / common) for term in (a, b))
    if (a.factor > 0) == (b.factor > 0):
        operands = (x, y) if isinstance(x, fx.Node) else (y, x)
        return _Term(elementwise(node, aten.add.Tensor, *operands), math.copysign(common, a.factor))
    # The sign stays inside, since -(p - 1) is a negative zero where 1 - p is a positive one.
    x, y = (x, y) if a.factor > 0 else (y, x)
    if isinstance(x, fx.Node):
        return _Term(elementwise(node, aten.sub.Tensor, x, y), common)
    return _Term(elementwise(node, aten.rsub.Scalar, y, x), common)


def _without_repeats(tensor: Tensor) -> Tensor:
    for axis, length in enumerate(tensor.shape):
        if length > 1:
            first, last = tensor.narrow(axis, 0, 1), tensor.narrow(axis, -1, 1)
            if torch.equal(first, last) and torch.equal(first.expand_as(tensor), tensor):
                tensor = first
    return tensor
