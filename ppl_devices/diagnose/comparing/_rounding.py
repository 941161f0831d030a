"""How far rounding can move a computation's results, found by making rounding errors on purpose.

This is Monte Carlo arithmetic (Parker, 1997). The computation runs several times in float64, and
each operation's result is disturbed by a few times what a kernel of the working precision could do
to it. Cancellation and ill conditioning then show in the spread of the results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import TorchDispatchMode

from ppl_devices.core._operations import converted, tensors_in

Key = TypeVar("Key", bound=Hashable)

_TRIALS = 8
_ROUNDINGS_PER_OPERATION = 4  # CUDA's elementary functions are documented to be within 2 to 4.
_MARGIN = 2


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They only move, choose or compare values, and ties must survive them.
_EXACT = _names(
    "abs neg sign sgn floor ceil round trunc clone cat stack index index_select gather take where "
    "masked_fill masked_select scatter index_copy embedding repeat roll flip tril triu diag_embed "
    "constant_pad_nd sort topk median max min amax amin aminmax maximum minimum clamp clamp_min "
    "clamp_max relu threshold_backward select_backward slice_backward diagonal_backward fill zero "
    "max_pool2d_with_indices _unsafe_view empty empty_like empty_strided new_empty "
    "new_empty_strided resize set eq ne lt le gt ge equal isnan isinf argmax argmin nonzero "
    "count_nonzero searchsorted bucketize _local_scalar_dense _unique2 any all"
)
# Correctly rounded, so an error in the result stands for all that they do.
_ARITHMETIC = _names("add sub rsub mul div sqrt reciprocal copy _to_copy")
_SUMS = _names(
    "sum nansum mean cumsum trace dot vdot mv mm bmm addmm addmv addbmm baddbmm _sparse_addmm "
    "convolution convolution_backward index_add scatter_add index_put _index_put_impl "
    "embedding_dense_backward"
)


def operation_name(operation: Any) -> str:
    return str(operation.overloadpacket.__name__).removesuffix("_")


def tolerances(
    run: Callable[[], Mapping[Key, Tensor]], reference: Mapping[Key, Tensor], dtype: torch.dtype
) -> dict[Key, Tensor]:
    """How far apart two sound runs in `dtype` may be. `run` gives `reference`, in float64."""
    spread = _spread(run, reference, dtype)
    if spread is None and dtype is not torch.float64:
        # Every trial failed, as a nearly singular Cholesky factorisation would. Extrapolate.
        scale = torch.finfo(dtype).eps / torch.finfo(torch.float64).eps
        fine = _spread(run, reference, torch.float64) or {}
        spread = {key: value * scale for key, value in fine.items()}
    info = torch.finfo(dtype)
    return {
        key: _MARGIN * (info.eps * _finite(value.double()).abs() + (spread or {}).get(key, 0))
        + info.tiny * (info.eps if dtype is torch.float16 else 1)  # Others may flush to zero.
        for key, value in reference.items()
        if value.is_floating_point()
    }


def _spread(
    run: Callable[[], Mapping[Key, Tensor]], reference: Mapping[Key, Tensor], dtype: torch.dtype
) -> dict[Key, Tensor] | None:
    spread: dict[Key, Tensor] | None = None
    for trial in range(_TRIALS):
        # The run has worked undisturbed, so a failure is the disturbance's doing.
        with contextlib.suppress(RuntimeError, ValueError, AssertionError):
            with _Disturbed(dtype, trial):
                found = run()
            spread = spread or {}
            for key, value in reference.items():
                if value.is_floating_point() and key in found and found[key].shape == value.shape:
                    error = _finite(found[key].double() - value).abs()
                    spread[key] = error.maximum(spread.get(key, error))
    return spread


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


class _Disturbed(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operation_name(operation)
        with DisableTorchFunction():
            if operation.is_view or name in _EXACT or torch.Tag.inplace_view in operation.tags:
                return operation(*args, **kwargs)
            inputs = [each for each in tensors_in(args) if each.is_floating_point()]
            if name in _SUMS:
                return self._sum(operation, args, kwargs, inputs)
            if name not in _ARITHMETIC and not operation._schema.is_mutable:
                args = converted(args, self._disturbed_input)
            result = operation(*args, **kwargs)
            for output in filter(_is_disturbable, tensors_in((result,))):
                terms = max((each.numel() for each in inputs), default=1) / output.numel()
                size = output.abs() * ~self._is_exact(output)
                self._disturb(output, size, size * (terms**0.5 / 4 if terms > 1 else 0))
            return result

    def _sum(self, operation: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """A sum's error grows with its terms' sizes, whatever they cancel to."""
        sizes, counts = (
            tensors_in((operation(*converted(args, each), **converted(kwargs, torch.clone)),))
            for each in (_magnitude, _presence)
        )
        is_whole = all(_is_whole(each) for each in inputs)
        result = operation(*args, **kwargs)
        for output, size, count in zip(tensors_in((result,)), sizes, counts, strict=True):
            if not _is_disturbable(output):
                continue
            if operation_name(operation) == "mean":
                count = count * inputs[0].numel() / output.numel()
            elif is_whole:
                size = size * (size * torch.finfo(self._dtype).eps > 1)
            size, root = size.abs(), count.abs().clamp(min=1).sqrt()
            # Rounding the terms; adding them as a tree in any order; adding them one by one.
            drift = 0.4 * root * output.abs() * (size > 0)
            self._disturb(output, size / root + output.abs() * (size > 0), 2 * size + drift)
        return result

    def _disturb(self, output: Tensor, stored: Tensor, accumulated: Tensor) -> None:
        """Kernels accumulate in at least float32, even where they store half precision."""
        eps = self._eps(output)
        scale = _ROUNDINGS_PER_OPERATION * eps * stored.double()
        scale += min(eps, torch.finfo(torch.float32).eps) * accumulated.double()
        output.copy_(output + _finite(scale) * self._noise(output))

    def _disturbed_input(self, tensor: Tensor) -> Tensor:
        """A sound compound operation is exact for slightly different inputs."""
        if not _is_disturbable(tensor):
            return tensor
        scale = self._eps(tensor) * _finite(tensor) * (tensor != tensor.round())
        return (tensor + scale * self._noise(tensor)).to(tensor.dtype)

    def _is_exact(self, output: Tensor) -> Tensor:
        """Results that need no rounding, such as counts, which later code may test for equality."""
        if output.dtype is not torch.float64:
            return (output == output.round()) & (output.abs() * self._eps(output) < 1e-2)
        return output == output.to(torch.float32 if self._dtype is torch.float64 else self._dtype)

    def _eps(self, tensor: Tensor) -> float:
        return max(torch.finfo(self._dtype).eps, torch.finfo(tensor.dtype).eps)

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float32, device="cpu")


def _is_disturbable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and tensor.is_cpu and tensor.numel() > 0
    return is_dense and tensor.is_floating_point()


def _is_whole(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and bool((tensor == tensor.round()).all())


def _magnitude(tensor: Tensor) -> Tensor:
    return tensor.abs() if tensor.is_floating_point() else tensor.clone()


def _presence(tensor: Tensor) -> Tensor:
    return tensor.abs().sign() if tensor.is_floating_point() else tensor.clone()
