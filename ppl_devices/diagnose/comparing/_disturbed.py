"""A mode that disturbs each result by what a kernel of a given precision could do to it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.operations import Operation, OperatorMode, converted, tensors_in
from ppl_devices.core.torch_private import schema_of
from ppl_devices.diagnose.comparing._operators import coarsest_dtype, is_random, operation_name

_Outcome = tuple[Any, dict[int, Tensor]]  # An operation's result, and its outputs' likely errors.

_ROUNDINGS_PER_OPERATION = 4  # CUDA's elementary functions are documented to be within 2 to 4.
_NO_DIGITS_LEFT = 0.1
_SLACK_IN_FLOAT64 = 8  # A disturbance of one epsilon would itself be rounded away.


def _operators(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They only move, choose or compare values, and ties must survive them.
_EXACT = _operators(
    "abs neg sign sgn floor ceil round trunc clone cat stack index index_select gather take where "
    "masked_fill masked_select scatter index_copy embedding repeat roll flip tril triu diag_embed "
    "constant_pad_nd sort topk median max min amax amin aminmax maximum minimum clamp clamp_min "
    "clamp_max relu threshold_backward select_backward slice_backward diagonal_backward fill zero "
    "max_pool2d_with_indices _unsafe_view empty empty_like empty_strided new_empty "
    "new_empty_strided resize set eq ne lt le gt ge equal isnan isinf argmax argmin nonzero "
    "count_nonzero searchsorted bucketize _local_scalar_dense _unique2 any all"
)
# Correctly rounded, so an error in the result stands for all that they do.
_ARITHMETIC = _operators("add sub rsub mul div sqrt reciprocal copy _to_copy")
_SUMS = _operators(
    "sum nansum mean cumsum trace dot vdot mv mm bmm addmm addmv addbmm baddbmm _sparse_addmm "
    "convolution convolution_backward index_add scatter_add index_put _index_put_impl "
    "embedding_dense_backward"
)


def eps_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (_SLACK_IN_FLOAT64 if dtype is torch.float64 else 1)


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


class Disturbed(OperatorMode):
    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def run(self, op: Operation) -> object:
        name = operation_name(op)
        if op.function.is_view or name in _EXACT or torch.Tag.inplace_view in op.function.tags:
            return op.run()
        inputs = [each for each in tensors_in(op.args) if _is_inexact(each)]
        other = self._run_in_other_dtype(op, inputs)
        result, errors = (self._sum if name in _SUMS else self._other)(op, inputs)
        for index, output in _disturbable(result):
            error = errors[index]
            if index in other and other[index].shape == output.shape:
                error = error.maximum(self._measured_error(output, other[index]))
            output.copy_(output + finite(error) * self._noise(output))
        return result

    def _sum(self, op: Operation, inputs: list[Tensor]) -> _Outcome:
        """A sum's error grows with its terms' sizes, whatever they cancel to."""
        sizes, counts = (dict(_disturbable(op.converted(f).run())) for f in (_magnitude, _presence))
        is_whole = all(_is_whole(each) for each in inputs)
        result, errors = op.run(), {}
        for index, output in _disturbable(result):
            size, count = sizes[index].abs(), counts[index].abs()
            if operation_name(op) == "mean":
                count = count * inputs[0].numel() / output.numel()
            elif is_whole:
                size = size * (size * torch.finfo(self._dtype).eps > 1)
            root, total = count.clamp(min=1).sqrt(), output.abs() * (size > 0)
            # Rounding the terms; adding them as a tree in any order; adding them one by one.
            errors[index] = self._error(output, size / root + total, 2 * size + 0.4 * root * total)
        return result, errors

    def _other(self, op: Operation, inputs: list[Tensor]) -> _Outcome:
        if operation_name(op) not in _ARITHMETIC and not schema_of(op.function).is_mutable:
            op = op._replace(args=converted(op.args, self._disturbed_input))
        result, errors = op.run(), {}
        for index, output in _disturbable(result):
            terms = max((each.numel() for each in inputs), default=1) / output.numel()
            size = output.abs() * ~self._is_exact(output)
            errors[index] = self._error(output, size, size * (terms**0.5 / 4 if terms > 1 else 0))
        return result, errors

    def _error(self, output: Tensor, stored: Tensor, accumulated: Tensor) -> Tensor:
        """Kernels accumulate in at least float32, even where they store half precision."""
        eps = self._eps(output)
        error = _ROUNDINGS_PER_OPERATION * eps * stored.double()
        return error + min(eps, torch.finfo(torch.float32).eps) * accumulated.double()

    def _run_in_other_dtype(self, op: Operation, inputs: list[Tensor]) -> dict[int, Tensor]:
        """The outputs of the CPU's kernel in the working dtype, or in float32 for float64.

        No formula covers what cancels inside every kernel, as in `gelu` or an interpolation.
        """
        is_plain = operation_name(op) in _ARITHMETIC or is_random(op)
        if is_plain or all(each.numel() == 1 for each in inputs):
            return {}
        real = torch.float32 if self._dtype is torch.float64 else self._dtype
        if any(torch.finfo(each.dtype).eps >= torch.finfo(real).eps for each in inputs):
            real = torch.float64  # The inputs are already coarse, so compare with a finer run.
        with_imaginary = torch.promote_types(real, torch.complex64)

        def cast(tensor: Tensor) -> Tensor:
            dtype = with_imaginary if tensor.is_complex() else real
            return tensor.to(dtype, copy=True) if _is_inexact(tensor) else tensor.clone()

        try:
            return dict(_disturbable(op.converted(cast).run()))
        except RuntimeError:  # The CPU has no such kernel.
            return {}

    def _measured_error(self, output: Tensor, other: Tensor) -> Tensor:
        """The kernel's worst error, absolute or relative, whichever is less for each entry."""
        info = torch.finfo(coarsest_dtype((output.dtype, other.dtype)))
        errors = finite((other - output).abs())
        errors *= errors > info.tiny
        # A kernel that gets one exact zero wrong shows how far off any small entry may be.
        sizes = finite(output.abs()) + errors.maximum((errors * (output == 0)).max())
        relative, scale = finite(errors / sizes).max(), min(1.0, self._eps(output) / info.eps)
        if scale < 1 and relative > _NO_DIGITS_LEFT:
            # The coarser run lost entries altogether, as in the tail of `1 + erf(x)`. A finer dtype
            # keeps some of their digits, but its error there is absolute, not relative.
            return scale * errors.max().expand(output.shape)
        return scale * (relative * sizes).minimum(errors.max())

    def _disturbed_input(self, tensor: Tensor) -> Tensor:
        """A sound compound operation is exact for slightly different inputs."""
        if not _is_disturbable(tensor):
            return tensor
        scale = self._eps(tensor) * finite(tensor.abs()) * ~_whole_entries(tensor)
        return (tensor + scale * self._noise(tensor)).to(tensor.dtype)

    def _is_exact(self, output: Tensor) -> Tensor:
        """Results that need no rounding, such as counts, which later code may test for equality."""
        if output.dtype is not torch.float64:
            return _whole_entries(output) & (output.abs() * self._eps(output) < 1e-2)
        return output == output.to(torch.float32 if self._dtype is torch.float64 else self._dtype)

    def _eps(self, tensor: Tensor) -> float:
        return max(eps_of(self._dtype), torch.finfo(tensor.dtype).eps)

    def _noise(self, like: Tensor) -> Tensor:
        dtype = torch.complex64 if like.is_complex() else torch.float32
        return torch.randn(like.shape, generator=self._generator, dtype=dtype, device="cpu")


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_disturbable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and tensor.is_cpu and tensor.numel() > 0
    return is_dense and _is_inexact(tensor)


def _disturbable(result: object) -> Iterator[tuple[int, Tensor]]:
    return ((index, x) for index, x in enumerate(tensors_in((result,))) if _is_disturbable(x))


def _whole_entries(tensor: Tensor) -> Tensor:
    return tensor == tensor.real.round()


def _is_whole(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and bool(_whole_entries(tensor).all())


def _magnitude(tensor: Tensor) -> Tensor:
    return tensor.abs().to(tensor.dtype) if _is_inexact(tensor) else tensor.clone()


def _presence(tensor: Tensor) -> Tensor:
    return tensor.abs().sign().to(tensor.dtype) if _is_inexact(tensor) else tensor.clone()
