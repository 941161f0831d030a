"""Parts of a graph whose gradient is PyTensor's, and not what autograd would make of their steps.

These are the Ops that bring a gradient of their own, and those that run on the host. PyTensor's
gradient is a graph like any other, so it is lowered in turn, when it is first needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
import torch
from pytensor import sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import ScalarType
from pytensor.tensor import TensorType
from torch import Tensor

from ppl_devices.models.errors import ModelError
from ppl_devices.models.pymc.lowering._scalar import cast, op_name
from ppl_devices.models.pymc.lowering._sparse import Matrix
from ppl_devices.models.pymc.lowering.builder import Builder, Known, LoweredGraph, Traced
from ppl_devices.models.pymc.lowering.host import HostFunction

# `lower_graph`, which imports this module.
Lower = Callable[[Builder, Sequence[Any], Mapping[Any, Any]], list[Any]]

_SIZED_BY_VALUES = ("Nonzero", "Unique", "ARange", "Alloc", "Eye", "Repeat", "Reshape", "Split")
_NO_GRADIENT = (NotImplementedError, MethodNotDefined, NullTypeGradError, AttributeError)


@dataclass(eq=False)
class Deferred:
    """A value that torch cannot hold, such as a complex one. It is left to its reader."""

    expression: Any
    sources: dict[Any, Traced]  # The expression's inputs.


def has_own_gradient(op: Any) -> bool:
    if not isinstance(op, OpFromGraph):
        return op_name(op) in ("GradClip", "GradScale", "UndefinedGrad")
    # PyTensor 2 and 3 name these differently.
    overrides = ("lop_overrides", "grad_overrides", "pullback_overrides")
    return any(getattr(op, name, None) is not None for name in overrides) or any(
        getattr(type(op), method, None) is not getattr(OpFromGraph, method, None)
        for method in ("L_op", "grad", "pullback")
    )


def lower_with_own_gradient(builder: Builder, node: Any, inputs: list[Any], lower: Lower) -> Any:
    """The Op's values come from its inner graph, or from its input if it only changes gradients."""
    op, inner = node.op, builder.nested()
    given = [
        inner.input(v.example, v.has_fixed_shape) if isinstance(v, Traced) else v for v in inputs
    ]
    results = given
    if isinstance(op, OpFromGraph):
        results = lower(inner, op.inner_outputs, dict(zip(op.inner_inputs, given, strict=True)))
    forward = inner.finish([value for value in given if isinstance(value, Traced)], results)
    outputs, sources = _twin(node, inputs)
    is_fixed = all(getattr(value, "has_fixed_shape", True) for value in (*inputs, *results))
    return _Opaque(builder, sources, outputs, forward, _name(op), lower, is_fixed).emit()


def lower_on_host(builder: Builder, node: Any, inputs: list[Any], lower: Lower) -> list[Any]:
    outputs, sources = _twin(node, inputs)
    results: dict[Any, Any] = {output: Deferred(output, sources) for output in outputs}
    if arrays := [output for output in outputs if is_real_array(output)]:
        ops = [each.op for each in toposort(arrays)]
        is_fixed = all(source.has_fixed_shape for source in sources.values()) and (
            not any(op_name(op) in _SIZED_BY_VALUES for op in ops)
            or all(None not in getattr(array.type, "shape", ()) for array in arrays)
        )
        names = tuple(map(_name, ops))
        forward = HostFunction(list(sources), arrays, names, builder.dtype, is_fixed)
        emitted = _Opaque(builder, sources, arrays, forward, names[-1], lower, is_fixed).emit()
        for array, value in zip(arrays, emitted, strict=True):
            is_shape = is_fixed and op_name(node.op) in ("Shape", "Shape_i")
            results[array] = Known(value.example.cpu().numpy()) if is_shape else value
    return list(results.values())


def is_real_array(variable: Any) -> bool:
    return type(variable.type) in (TensorType, ScalarType) and "complex" not in variable.dtype


def host_value(variable: Any, known: Known) -> Any:
    """`known` as the Python code of an Op expects it for `variable`."""
    if isinstance(variable.type, ScalarType):
        return known.array.astype(variable.dtype)[()]
    if type(variable.type) is not TensorType:
        return known.value
    return known.array.astype(variable.dtype, copy=False)


def _name(op: Any) -> str:
    op = getattr(op, "core_op", op)
    return type(op.scalar_op if op_name(op) == "Elemwise" else op).__name__


def _twin(node: Any, inputs: list[Any]) -> tuple[list[Any], dict[Any, Traced]]:
    """The outputs of a copy of `node` with constants for its data, and the copy's free inputs."""
    sources: dict[Any, Traced] = {}

    def twin(variable: Any, value: Any) -> Any:
        if isinstance(value, Known):
            return variable.type.make_constant(host_value(variable, value))
        if isinstance(value, Deferred):
            sources.update(value.sources)
            return value.expression
        if isinstance(value, Matrix):
            values = twin(TensorType(variable.dtype, (None,))(), value.values)
            pattern = (np.asarray(x, np.int32) for x in (value.indices, value.indptr, value.shape))
            return sparse.CSM("csc" if value.transposed else "csr")(values, *pattern)
        sources[free := variable.type()] = value
        return free

    # Not by cloning, which the frozen nodes of PyTensor 3's inner graphs do not allow.
    twins = [twin(variable, value) for variable, value in zip(node.inputs, inputs, strict=True)]
    return Apply(node.op, twins, [variable.type() for variable in node.outputs]).outputs, sources


class _Opaque:
    """A torch function with the values of `forward`, and PyTensor's gradient of `outputs`."""

    def __init__(
        self,
        builder: Builder,
        sources: dict[Any, Traced],
        outputs: list[Any],
        forward: HostFunction | LoweredGraph,
        name: str,
        lower: Lower,
        has_fixed_shapes: bool,
    ) -> None:
        self.forward, self.host_ops = forward, forward.host_ops
        self._builder, self._sources, self._outputs = builder, sources, outputs
        self._name, self._lower, self._has_fixed_shapes = name, lower, has_fixed_shapes
        self._inputs = list(sources)
        self._pullbacks: dict[tuple[tuple[bool, ...], ...], LoweredGraph] = {}

    def emit(self) -> list[Traced]:
        results = self._builder.emit_many(len(self._outputs), self, *self._sources.values())
        self._sources = {}  # Their examples are as large as the data.
        for result in results:
            result.has_fixed_shape = self._has_fixed_shapes
        return results

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _Call.apply(self, *tensors)

    def pull_back(
        self, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None], wanted: tuple[bool, ...]
    ) -> list[Tensor | None]:
        """The cotangents of the `wanted` inputs. `saved` has the inputs and then the outputs."""
        reached = tuple(cotangent is not None for cotangent in cotangents)
        if not any(reached):
            return [None] * len(wanted)
        tensors = [*saved, *(cotangent for cotangent in cotangents if cotangent is not None)]
        if (wanted, reached) not in self._pullbacks:
            with torch.no_grad():
                self._pullbacks[wanted, reached] = self._lowered_pullback(tensors, wanted, reached)
        gradients = iter(self._pullbacks[wanted, reached](tensors))
        return [next(gradients) if is_wanted else None for is_wanted in wanted]

    def _lowered_pullback(
        self, tensors: list[Tensor], wanted: tuple[bool, ...], reached: tuple[bool, ...]
    ) -> LoweredGraph:
        cotangents = {v: v.type() for v, has in zip(self._outputs, reached, strict=True) if has}
        free = [v for v, is_wanted in zip(self._inputs, wanted, strict=True) if is_wanted]
        gradients = self._gradients(cotangents, free)
        builder = self._builder.nested(is_gradient=True)
        inputs = [builder.input(tensor.detach(), self._has_fixed_shapes) for tensor in tensors]
        variables = [*self._inputs, *self._outputs, *cotangents.values()]
        given = dict(zip(variables, inputs, strict=True))
        # A gradient may apply the Op again, as that of `pm.ode` does, for a result that we have.
        node = self._outputs[0].owner
        for other in toposort(gradients, blockers=variables):
            if other.op is node.op and other.inputs == node.inputs:
                pairs = zip(other.outputs, node.outputs, strict=True)
                given |= {again: given[first] for again, first in pairs if first in given}
        results = self._lower(builder, gradients, given)
        return builder.finish(inputs, [cast(builder, result, "f") for result in results])

    def _gradients(self, cotangents: dict[Any, Any], free: list[Any]) -> list[Any]:
        # Second derivatives are optional: on `NotImplementedError`, callers take differences.
        is_second = self._builder.is_gradient or bool(self._pullbacks)
        try:
            gradients = pytensor.grad(
                None,
                free,
                known_grads=dict(cotangents),
                disconnected_inputs="ignore",
                return_disconnected="zero",
            )
        except Exception as error:
            if is_second:
                raise NotImplementedError(f"{self._name} has no second derivative") from error
            if not isinstance(error, _NO_GRADIENT):
                raise
            raise ModelError(
                f"The Op {self._name} has no gradient, and the model's log density depends on its "
                f"variables through it. Give the Op one, or use a method that needs none, such as "
                f"pm.sample(step=pm.Slice()) or pm.find_MAP(method='Powell')."
            ) from error
        # Such as `pm.ode`, whose gradient reads a second output and ignores that one's cotangent.
        if self._pullbacks and not set(cotangents.values()) <= set(graph_inputs(gradients)):
            raise NotImplementedError(f"{self._name} has no second derivative")
        return list(gradients)


class _Call(torch.autograd.Function):
    # A hand-written gradient need not be differentiable, so `find_map` checks its derivative.
    is_hand_written = True

    @staticmethod
    def forward(ctx: Any, function: _Opaque, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = tuple(result.clone() for result in function.forward(tensors))
        ctx.function = function
        ctx.save_for_backward(*tensors, *results)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        return None, *ctx.function.pull_back(ctx.saved_tensors, cotangents, wanted)
