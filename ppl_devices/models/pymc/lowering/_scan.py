"""`Scan`: a loop over time, with as little as possible left inside the loop.

Whatever does not depend on the loop's state is computed for all times at once. So is a state that
is linear in its own last value, as in GARCH, exponential smoothing and adstock. The rest is
unrolled.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
import torch
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.blockwise import Blockwise
from torch import Tensor
from torch.nn.functional import pad

from ppl_devices.models.pymc.lowering._linalg import is_linalg
from ppl_devices.models.pymc.lowering._opaque import Lower
from ppl_devices.models.pymc.lowering._scalar import cast, op_name
from ppl_devices.models.pymc.lowering._tensor import CHECKS, IDENTITIES, RULES, entry
from ppl_devices.models.pymc.lowering.builder import (
    Builder,
    Known,
    NotLowered,
    Traced,
    Value,
    fixed_shape,
    static,
)
from ppl_devices.models.pymc.lowering.rewrites import rewritten


class _State(NamedTuple):
    """A recurrent output."""

    taps: dict[Any, int]  # The inner inputs that hold its past, and their lags, which are negative.
    initial: Value  # Its values before the first step, along the first axis.
    update: Any


class _Line(NamedTuple):
    """`slope * state + offset`. `None` stands for zero."""

    slope: Value | None
    offset: Value | None


class _NotLinear(Exception):
    pass


def lower_scan(builder: Builder, node: Any, inputs: list[Value], lower: Lower) -> list[Value]:
    info, steps = node.op.info, int(static(inputs[0]))
    if info.as_while or info.mit_mot_in_slices or info.n_untraced_sit_sot or steps == 0:
        raise NotLowered
    for value in inputs:
        fixed_shape(value)
    graph = node.op.fgraph
    graph = graph.unfreeze() if hasattr(graph, "unfreeze") else graph  # PyTensor 3 freezes it.
    variables = [variable.type() for variable in graph.inputs]
    outputs, data = rewritten(
        clone_replace(list(graph.outputs), dict(zip(graph.inputs, variables, strict=True)))
    )

    inner, outer = iter(variables), iter(inputs[1:])
    loop = _Loop(builder, steps, lower)
    for _ in range(info.n_seqs):
        loop.series[next(inner)] = entry(builder, next(outer), slice(steps))
    states, kept = [], []
    all_lags = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    for lags, update in zip(all_lags, outputs, strict=False):
        buffer = next(outer)
        initial = entry(builder, buffer, slice(-min(lags)))
        states.append(_State({next(inner): lag for lag in lags}, initial, update))
        kept.append(buffer.shape[0])
    kept += [int(static(length)) for length in itertools.islice(outer, info.n_nit_sot)]
    loop.constants |= data | dict(zip(inner, outer, strict=True))

    results = loop.histories(states) + loop.over_time(outputs[len(states) :])
    if any(length > result.shape[0] for length, result in zip(kept, results, strict=True)):
        raise NotLowered
    return [
        entry(builder, x, slice(-length, None)) for length, x in zip(kept, results, strict=True)
    ]


class _Loop:
    """The inner variables that have been computed.

    Attributes:
        constants: those that are the same at every step.
        series: the others, with time as their first axis.
    """

    def __init__(self, builder: Builder, steps: int, lower: Lower) -> None:
        self._builder, self._steps, self._lower = builder, steps, lower
        self.constants: dict[Any, Any] = {}
        self.series: dict[Any, Value] = {}

    def histories(self, states: list[_State]) -> list[Value]:
        """Each state's initial values, followed by its value after each step."""
        found: dict[int, Value] = {}
        waiting = dict(enumerate(states))
        while waiting:
            self._hoist([state.update for state in waiting.values()])
            solved = {i: x for i, state in waiting.items() if (x := self._solve(state)) is not None}
            if not solved:
                updates = [state.update for state in waiting.values()]
                solved = dict(zip(waiting, self._unroll(updates, waiting.values()), strict=True))
            for index, series in solved.items():
                state = waiting.pop(index)
                found[index] = self._builder.emit(lambda *xs: torch.cat(xs), state.initial, series)
                for variable, lag in state.taps.items():
                    start = state.initial.shape[0] + lag
                    times = slice(start, start + self._steps)
                    self.series[variable] = entry(self._builder, found[index], times)
        return [found[index] for index in range(len(states))]

    def over_time(self, outputs: list[Any]) -> list[Value]:
        """Outputs that are not states, once all states are known."""
        self._hoist(outputs)
        rest = [v for v in outputs if v not in self.series and v not in self.constants]
        self.series |= zip(rest, self._unroll(rest, []) if rest else [], strict=True)
        return [self._as_series(output) for output in outputs]

    def _as_series(self, variable: Any) -> Value:
        if variable in self.series:
            return self.series[variable]
        value = self.constants[variable]
        return self._builder.emit(Tensor.expand, value, (self._steps, *value.shape))

    def _hoist(self, outputs: list[Any]) -> None:
        """Compute all that leads to `outputs` and needs no loop."""
        for variable in graph_inputs(outputs):
            if hasattr(variable, "data") or hasattr(variable, "get_value"):
                self.constants[variable] = self._lower(self._builder, [variable], self.constants)[0]
        for node in toposort(outputs, blockers=[*self.series, *self.constants]):
            if all(variable in self.constants for variable in node.inputs):
                given = {variable: self.constants[variable] for variable in node.inputs}
                results = self._lower(self._builder, node.outputs, given)
                self.constants |= zip(node.outputs, results, strict=True)
            elif all(v in self.constants or v in self.series for v in node.inputs):
                self._vectorise(node)

    def _vectorise(self, node: Any) -> None:
        """Apply `node` at all times at once, if that can be done."""
        builder, name = self._builder, op_name(node.op)
        if name in ("Shape", "Shape_i"):
            first = entry(builder, self.series[node.inputs[0]], 0)
            self.constants[node.outputs[0]] = RULES[name](builder, node, first)
            return
        if name in (*IDENTITIES, *CHECKS):
            rest = (self.series.get(v) or self.constants[v] for v in node.inputs[1:])
            first = self._as_series(node.inputs[0])
            self.series[node.outputs[0]] = RULES[name](builder, node, first, *rest)
            return
        varying = [variable for variable in node.inputs if variable in self.series]
        given = {v: self.constants[v] for v in node.inputs if v in self.constants}
        if not all(type(v.type) is pt.TensorType for v in (*varying, *node.outputs)):
            return
        stand_ins = {v: pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in varying}
        try:
            batched = vectorize_graph(node.outputs, stand_ins | {v: v for v in given})
        except (NotImplementedError, TypeError, ValueError):
            return
        given |= {stand_in: self.series[variable] for variable, stand_in in stand_ins.items()}
        # For an Op that it cannot vectorise, PyTensor gives a `Blockwise`, which is a loop too.
        if any(
            isinstance(each.op, Blockwise) and not is_linalg(each.op.core_op)
            for each in toposort(batched, blockers=list(given))
        ):
            return
        results = self._lower(builder, batched, given)
        if all(getattr(x, "shape", ())[:1] == (self._steps,) and _is_fixed(x) for x in results):
            self.series |= zip(node.outputs, results, strict=True)

    def _solve(self, state: _State) -> Value | None:
        """The state after each step, if that needs no loop."""
        builder, update = self._builder, state.update
        if update in self.series or update in self.constants:
            return self._as_series(update)
        if list(state.taps.values()) != [-1] or not update.dtype.startswith("float"):
            return None
        (last,) = state.taps
        # A standard deviation is often the state, where it is the variance that is linear.
        is_root = _scalar_name(update) == "Sqrt"

        def is_state(variable: Any) -> bool:
            if not is_root:
                return variable is last
            return _is_square(variable) and variable.owner.inputs[0] is last

        try:
            slope, offset = self._line(update.owner.inputs[0] if is_root else update, is_state)
        except _NotLinear:
            return None
        first = builder.emit(torch.square, state.initial) if is_root else state.initial
        parts = (Known(np.zeros(())) if part is None else part for part in (slope, offset))
        series = builder.emit(_linear_recurrence, first, *parts, self._steps)
        return builder.emit(torch.sqrt, series, role="steep") if is_root else series

    def _line(self, expression: Any, is_state: Callable[[Any], bool]) -> _Line:
        def apply(function: Any, *values: Value | None) -> Value | None:
            return None if None in values else self._builder.emit(function, *values)

        def add(first: Value | None, second: Value | None) -> Value | None:
            return apply(torch.add, first, second) if first and second else first or second

        @functools.cache
        def line(variable: Any) -> _Line:
            if is_state(variable):
                return _Line(Known(np.ones(())), None)
            if (value := self.series.get(variable) or self.constants.get(variable)) is not None:
                return _Line(None, cast(self._builder, value, "f"))
            if variable.owner is not None and op_name(variable.owner.op) in IDENTITIES:
                return line(variable.owner.inputs[0])
            name = _scalar_name(variable)
            if name not in ("Add", "Sub", "Neg", "Mul", "TrueDiv"):
                raise _NotLinear
            terms = [line(each) for each in variable.owner.inputs]
            if name in ("Sub", "Neg"):
                terms[-1] = _Line(*(apply(torch.neg, part) for part in terms[-1]))
            if name in ("Add", "Sub", "Neg"):
                return _Line(*(functools.reduce(add, parts) for parts in zip(*terms, strict=True)))
            if name == "Mul":
                terms.sort(key=lambda term: term.slope is None)
            result, *factors = terms
            for factor in factors:
                if factor.slope is not None:
                    raise _NotLinear
                scale = torch.mul if name == "Mul" else torch.div
                result = _Line(*(apply(scale, part, factor.offset) for part in result))
            return result

        return line(expression)

    def _unroll(self, outputs: list[Any], states: Collection[_State]) -> list[Value]:
        """`outputs` at each time. They begin with the updates of `states`."""
        builder = self._builder
        nodes = toposort(outputs, blockers=[*self.series, *self.constants])
        read = {*outputs, *(variable for node in nodes for variable in node.inputs)}
        constants = {v: value for v, value in self.constants.items() if v in read}
        entries = {v: self._entries(series) for v, series in self.series.items() if v in read}
        pasts = [self._entries(state.initial) for state in states]
        rows = []
        for step in range(self._steps):
            given = constants | {variable: column[step] for variable, column in entries.items()}
            for state, past in zip(states, pasts, strict=True):
                given |= {variable: past[lag] for variable, lag in state.taps.items()}
            rows.append(self._lower(builder, outputs, given))
            for past, result in zip(pasts, rows[-1], strict=False):
                past.append(result)
        columns = zip(*rows, strict=True)
        return [builder.emit(lambda *xs: torch.stack(xs), *column) for column in columns]

    def _entries(self, series: Value) -> list[Value]:
        if isinstance(series, Known):
            return [Known(row) for row in series.array]
        # The gradient of one `unbind` is one `stack`; that of each index is a whole series.
        return list(self._builder.emit_many(series.shape[0], torch.unbind, series))


def _is_fixed(value: Any) -> bool:
    return isinstance(value, Known) or (isinstance(value, Traced) and value.has_fixed_shape)


def _scalar_name(variable: Any) -> str:
    op: Any = getattr(variable.owner, "op", None)
    return op_name(op.scalar_op) if op_name(op) == "Elemwise" else ""


def _is_square(variable: Any) -> bool:
    if _scalar_name(variable) != "Pow":
        return _scalar_name(variable) == "Sqr"
    return bool(np.all(getattr(variable.owner.inputs[1], "data", None) == 2))


def _linear_recurrence(first: Tensor, slope: Tensor, offset: Tensor, steps: int) -> Tensor:
    """`x[t] = slope[t] * x[t - 1] + offset[t]`, in rounds that each double the lag spanned.

    `first` has a leading axis of length 1. `slope` and `offset` may lack the axis of time.
    """

    def delayed(x: Tensor, lag: int) -> Tensor:
        return pad(x, (*(0, 0) * (x.dim() - 1), lag, -lag))

    series, lag = torch.cat([first, offset.expand(steps, *first.shape[1:])]), 1
    if varies := slope.dim() == first.dim():
        slope = torch.cat([torch.zeros_like(slope[:1]), slope])
    while lag <= steps:
        series = series + slope * delayed(series, lag)
        slope = slope * (delayed(slope, lag) if varies else slope)
        lag *= 2
    return series[1:]
