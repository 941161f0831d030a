"""A PyTensor graph as a list of torch calls, and the builder that records one.

The builder runs each step once on example inputs. Whatever depends on data alone is computed
then, on the host, and shapes become constants.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ppl_devices.core.placement import Placement
from ppl_devices.core.staging import shared_tensor
from ppl_devices.models.products.kernels import Csr, Kernel, make_kernel
from ppl_devices.models.products.product import Tape
from ppl_devices.models.pymc.lowering._steps import (
    Role,
    Slot,
    Step,
    slots_in,
    with_shielded_branches,
)


class NotLowered(Exception):
    """An Op has no torch form, or none for these inputs."""


@dataclass(eq=False)
class Known:
    """A value that depends on data alone. A SciPy matrix may stand for its dense form."""

    value: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.value))

    @property
    def array(self) -> np.ndarray:
        value = self.value
        return value.toarray() if scipy.sparse.issparse(value) else np.asarray(value)


@dataclass(eq=False)
class Traced:
    """A value that depends on the inputs."""

    slot: int
    example: Any
    has_fixed_shape: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)


Value = Known | Traced
TAPE = Traced(0, None)  # Stands for the `Tape` on which a call records its sparse products.


class Builder:
    """Records steps, and runs each on the examples.

    Args:
        recordable: multiply by sparse matrices through an operator that the compiler knows, rather
            than through the kernels that `find_map` needs.

    Attributes:
        is_gradient: whether the graph is the gradient of an Op.
    """

    def __init__(self, placement: Placement, *, recordable: bool = False) -> None:
        assert placement.dtype is not None
        self.placement, self.dtype, self.is_gradient = placement, placement.dtype, False
        self.kernels: dict[tuple[int, ...], tuple[Csr, Kernel]] = {}
        self._recordable = recordable
        self._tensors: dict[Known, Tensor] = {}
        self._steps: list[Step] = []
        self._slots = 1

    def nested(self, *, is_gradient: bool = False) -> Builder:
        """A builder for a graph that one of this one's steps calls."""
        nested = Builder(self.placement, recordable=self._recordable)
        nested.kernels, nested.is_gradient = self.kernels, is_gradient or self.is_gradient
        return nested

    def input(self, example: Any, has_fixed_shape: bool = True) -> Traced:
        self._slots += 1
        return Traced(self._slots - 1, example, has_fixed_shape)

    def emit(self, function: Callable[..., Any], *arguments: Any, role: Role = "other") -> Any:
        """Record `function(*arguments)`, in which each `Value` arrives as a tensor."""
        traced = [a for a in arguments if isinstance(a, Traced)]
        if not traced:
            host = (_to_tensor(a, torch.float64) if isinstance(a, Known) else a for a in arguments)
            result = function(*host)
            return Known(result.numpy() if isinstance(result, Tensor) else result)
        placed = [self._place(a) if isinstance(a, Known) else a for a in arguments]
        examples = (
            Tape() if a is TAPE else a.example if isinstance(a, Traced) else a for a in placed
        )
        output = self.input(function(*examples), all(a.has_fixed_shape for a in traced))
        slots = tuple(Slot(a.slot) if isinstance(a, Traced) else a for a in placed)
        step = Step(function, slots, output.slot, role)
        if isinstance(output.example, Tensor):
            shape = output.shape if output.has_fixed_shape else None
            step = step._replace(shape=shape, is_real=output.example.is_floating_point())
        self._steps.append(step)
        return output

    def emit_many(self, count: int, *call: Any) -> list[Any]:
        """For a function that gives `count` tensors."""
        packed = self.emit(*call)
        if isinstance(packed, Known):
            return [Known(part.numpy()) for part in packed.value]
        return [self.emit(operator.getitem, packed, index) for index in range(count)]

    def kernel(self, matrix: Csr) -> Kernel:
        key = (*map(id, matrix[:3]), matrix.columns)
        if key not in self.kernels:
            kernel = make_kernel(matrix, self.placement, recordable=self._recordable)
            self.kernels[key] = (matrix, kernel)
        return self.kernels[key][1]

    def finish(self, inputs: Sequence[Traced], outputs: Sequence[Any]) -> LoweredGraph:
        """The graph of the steps so far, which are then forgotten."""
        if not all(isinstance(output, Value) for output in outputs):
            raise NotLowered
        results = [self._place(v) if isinstance(v, Known) else Slot(v.slot) for v in outputs]
        steps, self._steps, self._tensors = self._steps, [], {}
        return LoweredGraph(steps, [value.slot for value in inputs], results)

    def _place(self, known: Known) -> Tensor:
        if known not in self._tensors:
            self._tensors[known] = _to_tensor(known, self.dtype).to(self.placement.device)
        return self._tensors[known]


class LoweredGraph:
    """Call it with tensors. `host_ops` names the Ops that PyTensor runs for it."""

    def __init__(self, steps: list[Step], inputs: list[int], results: list[Any]) -> None:
        self._inputs, self._results = inputs, results
        live = slots_in(results)
        # Each step that is needed, with the slots that no later step reads.
        self._steps: list[tuple[Step, set[int]]] = []
        for step in reversed(with_shielded_branches(steps, frozenset(live))):
            if step.slot in live:
                self._steps.append((step, slots_in(step.arguments) - live))
                live |= slots_in(step.arguments)
        self._steps.reverse()
        names = (getattr(step.function, "host_ops", ()) for step, _ in self._steps)
        self.host_ops: tuple[str, ...] = tuple(dict.fromkeys(itertools.chain(*names)))

    def __call__(self, inputs: Sequence[Tensor], tape: Tape | None = None) -> list[Tensor]:
        slots: dict[int, Any] = dict(zip(self._inputs, inputs, strict=True))
        slots[TAPE.slot] = tape or Tape()
        for step, finished in self._steps:
            arguments = (slots[a.index] if type(a) is Slot else a for a in step.arguments)
            slots[step.slot] = step.function(*arguments)
            for index in finished:
                del slots[index]
        return [slots[r.index] if type(r) is Slot else r for r in self._results]


def static(value: Any) -> Any:
    """The NumPy value of an input that a torch function wants on the host."""
    if not isinstance(value, Known):
        raise NotLowered
    return value.value


def fixed_shape(value: Value) -> tuple[int, ...]:
    """For a rule that builds the shape into its steps. That of `x[x > 0]` changes between calls."""
    if isinstance(value, Traced) and not value.has_fixed_shape:
        raise NotLowered
    return value.shape


def _to_tensor(known: Known, dtype: torch.dtype) -> Tensor:
    array = known.array
    if array.dtype.kind not in "biuf":
        raise NotLowered
    if array.dtype.kind in "iu":
        array = array.astype(np.int64, copy=False)
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    tensor = shared_tensor(array)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
