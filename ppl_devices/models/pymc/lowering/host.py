"""Ops without a torch form, which PyTensor runs on the CPU between the steps on the device.

They are called through one opaque operator, so a graph that has them can still be recorded, batched
and compiled.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import torch
from pymc.pytensorf import compile as compile_function
from pytensor.compile import Mode
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.link.c.op import COp
from pytensor.scalar import ScalarType
from torch import Tensor

from ppl_devices.models.errors import ModelError

_FUNCTIONS: "weakref.WeakValueDictionary[int, HostFunction]" = weakref.WeakValueDictionary()


class HostFunction:
    """Call it with tensors on any device. It has no derivative of its own.

    Args:
        dtype: that of the real results.
        has_fixed_shapes: whether the results must keep the shapes of the first call.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        names: tuple[str, ...],
        dtype: torch.dtype,
        has_fixed_shapes: bool,
    ) -> None:
        self.host_ops, self._has_fixed_shapes = names, has_fixed_shapes
        self._inputs, self._function = list(inputs), _compiled(list(inputs), list(outputs))
        kinds = {"f": dtype, "b": torch.bool}
        self._dtypes = [kinds.get(np.dtype(v.dtype).kind, torch.int64) for v in outputs]
        self._shapes: list[tuple[int, ...]] | None = None
        _FUNCTIONS[id(self)] = self

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._has_fixed_shapes:  # A recorder sees the call of NumPy, and refuses.
            return self.run(tensors)
        _library()
        return torch.ops.ppl_devices.on_host(id(self), [tensor.detach() for tensor in tensors])

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        arrays = [
            np.array(tensor.detach().cpu().numpy(), dtype=variable.dtype)
            for tensor, variable in zip(tensors, self._inputs, strict=True)
        ]
        arguments = [
            array[()] if isinstance(variable.type, ScalarType) else array
            for array, variable in zip(arrays, self._inputs, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                results = [np.array(result) for result in self._function(*arguments)]
        except Exception as error:
            # Samplers and line searches try wild points, at which the model has no density.
            is_wild = not all(np.isfinite(array).all() for array in arrays)
            if self._shapes is None or not (
                is_wild or isinstance(error, np.linalg.LinAlgError | ArithmeticError)
            ):
                raise
            return self.failed_results(tensors[0])
        self._check_shapes([result.shape for result in results])
        return [
            torch.from_numpy(result).to(dtype).to(tensors[0].device)
            for result, dtype in zip(results, self._dtypes, strict=True)
        ]

    def failed_results(self, like: Tensor) -> list[Tensor]:
        assert self._shapes is not None
        return [
            like.new_full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype)
            for shape, dtype in zip(self._shapes, self._dtypes, strict=True)
        ]

    def _check_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        self._shapes = self._shapes or shapes
        for first, now in zip(self._shapes, shapes, strict=True):
            if self._has_fixed_shapes and now != first:
                raise ModelError(
                    f"The Op {self.host_ops[-1]} gave the shape {first} at the start, and now "
                    f"{now}. Its shape must not depend on the model's variables: pad its result."
                )


def _compiled(inputs: list[Any], outputs: list[Any]) -> Any:
    """PyTensor's compilers take seconds, so they get only the Ops that need them."""
    if any(_is_slow_in_python(node.op) for node in toposort(outputs)):
        return compile_function(inputs, outputs, on_unused_input="ignore", random_seed=0)
    return pytensor.function(inputs, outputs, mode=Mode("py", None), on_unused_input="ignore")


def _is_slow_in_python(op: Any) -> bool:
    op = getattr(op, "core_op", op)
    if hasattr(op, "scalar_op"):  # With `nfunc_spec`, it is a ufunc of NumPy's or SciPy's.
        return getattr(op.scalar_op, "nfunc_spec", None) is None
    is_users = not type(op).__module__.startswith("pytensor.")
    return isinstance(op, HasInnerGraph) or (is_users and isinstance(op, COp))


def _run_rows(
    info: Any, dims: Any, key: int, tensors: Sequence[Tensor]
) -> tuple[list[Tensor], list[int]]:
    rows = [
        torch.ops.ppl_devices.on_host(
            key,
            [
                x if dim is None else x.select(dim, row)
                for x, dim in zip(tensors, dims[1], strict=True)
            ],
        )
        for row in range(info.batch_size)
    ]
    results = [torch.stack(column) for column in zip(*rows, strict=True)]
    return results, [0] * len(results)


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("ppl_devices", "FRAGMENT")
    library.define("on_host(int key, Tensor[] inputs) -> Tensor[]")
    library.impl("on_host", lambda key, x: _FUNCTIONS[key].run(x), "CompositeExplicitAutograd")
    library.impl("on_host", lambda key, x: _FUNCTIONS[key].failed_results(x[0]), "Meta")
    torch.library.register_vmap("ppl_devices::on_host", _run_rows, lib=library)
    return library
