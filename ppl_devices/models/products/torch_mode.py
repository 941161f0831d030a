"""Sending the products of torch's sparse tensors, in an unchanged model, to our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ppl_devices.core.operations import reads_no_values, writes_first_argument
from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.models.errors import ModelError
from ppl_devices.models.products.kernels import Csr, DeviceKernel, Kernel, make_kernel
from ppl_devices.models.products.product import Tape

_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "mv", "_sparse_mm", "spmm"})
_SUMS_OF_PRODUCTS = frozenset({"addmm", "addmv", "_sparse_addmm"})
_TRANSPOSES = frozenset({"t", "T", "mT", "transpose"})
_CONVERSIONS = frozenset(
    {"coalesce", "to_sparse", "to_sparse_csr", "to_sparse_coo", "to_sparse_csc", "detach"}
    | {"to", "double", "float", "type_as", "cpu", "cuda"}
)


class SparseProducts(TorchFunctionMode):
    """Inside, a product with a constant sparse matrix is recorded on `tape`.

    Each matrix is prepared once and, if need be, copied to the device once.
    """

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement
        self._kernels = WeakIdKeyDictionary()
        self._origins = WeakIdKeyDictionary()
        # What a kernel stands for, or will, and its values. A write to these would be lost.
        self._read_only = WeakIdKeyDictionary()
        self.tape: Tape | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return list(self._kernels.values())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        is_read_only = bool(args) and isinstance(args[0], Tensor) and args[0] in self._read_only
        if is_read_only and writes_first_argument(func) and not reads_no_values(func):
            raise ModelError(
                f"The model changes a sparse matrix in place (with {name}), and find_map reads "
                f"each matrix only once. Make a new one, as in `X = X * 2`."
            )
        result = None
        if name in _TRANSPOSES or name in _CONVERSIONS:
            result = self._view(func, name, args, kwargs)
        elif is_read_only and name in ("values", "_values"):
            result = func(*args, **kwargs)
            self._read_only[result] = True
        elif name in _PRODUCTS and len(args) == 2 and not kwargs:
            result = self._multiply(*args)
        elif name == "__rmatmul__":
            result = self._multiply(args[1], args[0])
        elif name in _SUMS_OF_PRODUCTS and len(args) == 3 and kwargs.keys() <= {"alpha", "beta"}:
            if (product := self._multiply(*args[1:])) is not None:
                result = kwargs.get("beta", 1) * args[0] + kwargs.get("alpha", 1) * product
        elif name == "linear" and args and _is_constant_matrix(args[0]):
            result = self._linear(*args, **kwargs)
        return func(*args, **kwargs) if result is None else result

    def _view(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Tensor | None:
        """A transpose or conversion made in each run stands for the matrix that it came from."""
        if not args or not _is_constant_matrix(source := args[0]):
            return None
        with DisableTorchFunction():
            if name in ("to", "double", "float", "type_as", "cpu", "cuda"):
                wanted = [a for a in (*args[1:], *kwargs.values()) if isinstance(a, torch.dtype)]
                if not (source.is_floating_point() and all(d.is_floating_point for d in wanted)):
                    return None
                self._read_only[source] = True
                return source
            result = func(*args, **kwargs)
        if result is not source:
            origin, transposed = self._origins.get(source, (source, False))
            flips = name in _TRANSPOSES and (name != "transpose" or _swaps(args[1:], kwargs))
            self._origins[result] = (origin, transposed != flips)
            self._read_only[source] = self._read_only[result] = True
        return result

    def _linear(self, matrix: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        product = self._multiply(matrix, weight.t())
        return product if bias is None or product is None else product + bias

    def _multiply(self, left: Any, right: Any) -> Tensor | None:
        if _is_constant_matrix(left) and _is_dense(right):
            return self._along(left, False, right, 0 if right.dim() == 1 else -2)
        if _is_constant_matrix(right) and _is_dense(left):
            return self._along(right, True, left, -1)
        return None

    def _along(self, matrix: Tensor, flip: bool, dense: Tensor, axis: int) -> Tensor:
        origin, transposed = self._origins.get(matrix, (matrix, False))
        front = dense.to(self._placement.device, self._placement.dtype).movedim(axis, 0)
        with DisableTorchFunction():
            if origin not in self._kernels:
                self._kernels[origin], self._read_only[origin] = self._prepare(origin), True
            flat = front.flatten(1) if front.dim() > 2 else front
            tape = self.tape or Tape()
            product = tape.multiply(self._kernels[origin], flat, transposed=transposed != flip)
            return product.reshape(len(product), *front.shape[1:]).movedim(0, axis)

    def _prepare(self, matrix: Tensor) -> Kernel:
        if matrix.layout is not torch.sparse_csr:
            matrix = matrix.to_sparse_coo().coalesce().to_sparse_csr()
        values, indices, indptr = matrix.values(), matrix.col_indices(), matrix.crow_indices()
        device, dtype, columns = self._placement.device, self._placement.dtype, matrix.shape[1]
        if matrix.device.type != "cpu" and device.type != "cpu":
            values = values.to(device, dtype)
            return DeviceKernel(values, indices.to(device), indptr.to(device), columns)
        arrays = (part.numpy() for part in (values.cpu().to(dtype), indices.cpu(), indptr.cpu()))
        return make_kernel(Csr(next(arrays), next(arrays), next(arrays), columns), self._placement)


def _is_constant_matrix(value: Any) -> bool:
    with DisableTorchFunction():
        return (
            isinstance(value, Tensor)
            and value.layout is not torch.strided
            and value.dim() == value.sparse_dim() == 2
            and not value.requires_grad
        )


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.dim() > 0


def _swaps(dims: Any, kwargs: Any) -> bool:
    return len({dim % 2 for dim in [*dims, *kwargs.values()]}) == 2
