"""A straight-line torch program, and the builder that records one.

The builder runs each step once on example inputs. Whatever depends on data alone is computed
then, on the host, and shapes become constants.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ppl_devices.core.placement import Placement
from ppl_devices.models.products.kernels import Csr, Kernel, make_kernel
from ppl_devices.models.products.product import Tape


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
TAPE = Traced(0, None)


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    slot: int
    role: str


@dataclass(frozen=True)
class _Slot:
    index: int


class Builder:
    def __init__(self, placement: Placement) -> None:
        assert placement.dtype is not None
        self.placement, self.dtype = placement, placement.dtype
        self.kernels: dict[tuple[int, ...], tuple[Csr, Kernel]] = {}
        self._tensors: dict[Known, Tensor] = {}
        self._steps: list[_Step] = []
        self._slots = 1

    def input(self, example: Any, has_fixed_shape: bool = True) -> Traced:
        self._slots += 1
        return Traced(self._slots - 1, example, has_fixed_shape)

    def emit(self, function: Callable[..., Any], *arguments: Any, role: str = "") -> Any:
        """Record `function(*arguments)`, in which each `Value` arrives as a tensor.

        `role` is "guarded" for an elementwise step that may not be finite, "switch" for one that
        may discard such a value, or "host:<name of the Op>".
        """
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
        slots = tuple(_Slot(a.slot) if isinstance(a, Traced) else a for a in placed)
        self._steps.append(_Step(function, slots, output.slot, role))
        return output

    def emit_many(self, count: int, *call: Any, role: str = "") -> list[Value]:
        packed = self.emit(*call, role=role)
        if isinstance(packed, Known):
            return [Known(part.numpy()) for part in packed.value]
        return [self.emit(lambda parts, i: parts[i], packed, index) for index in range(count)]

    def kernel(self, matrix: Csr) -> Kernel:
        key = (*map(id, matrix[:3]), matrix.columns)
        if key not in self.kernels:
            self.kernels[key] = (matrix, make_kernel(matrix, self.placement))
        return self.kernels[key][1]

    def finish(self, inputs: Sequence[Traced], outputs: Sequence[Value]) -> LoweredGraph:
        """The program of the steps so far, which are then forgotten."""
        results = [self._place(v) if isinstance(v, Known) else _Slot(v.slot) for v in outputs]
        steps, self._steps, self._tensors = self._steps, [], {}
        return LoweredGraph(steps, [value.slot for value in inputs], results)

    def _place(self, known: Known) -> Tensor:
        if known not in self._tensors:
            self._tensors[known] = _to_tensor(known, self.dtype).to(self.placement.device)
        return self._tensors[known]


class LoweredGraph:
    """Call it with tensors. `host_ops` names the Ops that PyTensor runs for it."""

    def __init__(self, steps: list[_Step], inputs: list[int], results: list[Any]) -> None:
        self._inputs, self._results = inputs, results
        live, discardable = _slots_in(results), set()
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...], int, set[int]]] = []
        host_ops = []
        for function, arguments, slot, role in reversed(steps):
            if slot not in live:
                continue
            used = _slots_in(arguments)
            if role == "switch" or slot in discardable:
                discardable |= used
            if role == "guarded" and slot in discardable:
                function = _guarded(function)
            if role.startswith("host:"):
                host_ops.append(role.removeprefix("host:"))
            self._steps.append((function, arguments, slot, used - live))
            live |= used
        self._steps.reverse()
        self.host_ops = tuple(dict.fromkeys(host_ops))

    def __call__(self, inputs: Sequence[Tensor], tape: Tape | None = None) -> list[Tensor]:
        slots: dict[int, Any] = dict(zip(self._inputs, inputs, strict=True))
        slots[TAPE.slot] = tape or Tape()
        for function, arguments, slot, finished in self._steps:
            slots[slot] = function(*(slots[a.index] if type(a) is _Slot else a for a in arguments))
            for index in finished:
                del slots[index]
        return [slots[r.index] if type(r) is _Slot else r for r in self._results]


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


def _slots_in(arguments: Sequence[Any]) -> set[int]:
    return {argument.index for argument in arguments if type(argument) is _Slot}


def _to_tensor(known: Known, dtype: torch.dtype) -> Tensor:
    array = known.array
    if array.dtype.kind not in "biuf":
        raise NotLowered
    if array.dtype.kind in "iu":
        array = array.astype(np.int64, copy=False)
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _guarded(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let no derivative through entries that are not finite.

    A switch sends a zero back to the branch that it discards, and zero times infinity is NaN.
    """

    def run(*arguments: Any) -> Tensor:
        result = function(*arguments)
        if not result.requires_grad or (result.is_cpu and result.detach().sum().isfinite()):
            return result
        is_finite = result.isfinite()
        return function(
            *(
                torch.where(is_finite, a, a.detach())
                if isinstance(a, Tensor) and a.requires_grad
                else a
                for a in arguments
            )
        )

    return run
