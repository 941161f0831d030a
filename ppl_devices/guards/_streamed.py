"""Least squares and the pseudoinverse of a batch, forward and backward, a block at a time.

The gradients are Golub and Pereyra's (1973) for a constant rank. They involve no differences of
singular values, so repeated ones do no harm. The backward pass factorises again, which costs time
and spares memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ppl_devices.core.autograd import without_autocast
from ppl_devices.core.available import room_on
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.guards._blocks import BlockPlan, plan_blocks
from ppl_devices.guards._factor import Cutoff, factorise
from ppl_devices.guards.precision import narrowed

T = TypeVar("T")


@dataclass(frozen=True)
class LinalgJob:
    """What one call asks for, beside its tensors."""

    name: str
    device: torch.device
    memory_limit: int | None
    dtype: torch.dtype
    cutoff: Cutoff

    def run(
        self, work: Callable[[LinalgJob, BlockPlan], T], a: Tensor, extra: int, result_size: int
    ) -> T:
        name = f"{self.name} of a {a.shape[1]:,} x {a.shape[2]:,} matrix"
        result_bytes = result_size * self.dtype.itemsize
        blocks = plan_blocks(name, a, extra, result_bytes, self.device, self.memory_limit)
        # A wrap around the call would move the blocks, or the result, to its own placement.
        with without_autocast(), DisableTorchFunction():
            return blocks.run(functools.partial(work, self), name)

    def new_result(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def new_gradient(self, tensor: Tensor) -> Tensor:
        """On the tensor's own device, as torch's would be. It does not count as working memory."""
        work, remedy = f"The gradient of {self.name}", "Free some memory, or detach the matrix."
        room_on(tensor.device).require(tensor.nbytes, work, remedy)
        return tensor.new_empty(tensor.shape)


class LeastSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, job: LinalgJob) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(a, b)
        extra = b.shape[-1]
        return job.run(functools.partial(_solution, a, b), a, extra, len(a) * a.shape[-1] * extra)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (a, b), job = ctx.saved_tensors, ctx.job
        if torch.is_grad_enabled():
            with without_autocast():
                wide, inverse = _whole(a, job)
                gradient = gradient.to(wide.dtype)
                of_inverse = gradient @ b.to(wide).mT
                of_wide = _gradient_of_whole(wide, inverse, of_inverse)
                return of_wide.to(a), (inverse.mT @ gradient).to(b), None
        needs = ctx.needs_input_grad
        of_a, of_b = (job.new_gradient(x) if needs[i] else None for i, x in enumerate((a, b)))
        work = functools.partial(_fill_solution_gradients, a, b, gradient, of_a, of_b)
        job.run(work, a, b.shape[-1], 0)
        return of_a, of_b, None


class Pseudoinverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, job: LinalgJob) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(a)
        return job.run(functools.partial(_inverse, a), a, 0, a.numel())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (a,), job = ctx.saved_tensors, ctx.job
        if torch.is_grad_enabled():
            with without_autocast():
                wide, inverse = _whole(a, job)
                return _gradient_of_whole(wide, inverse, gradient.to(wide.dtype)).to(a), None
        of_a = job.new_gradient(a)
        if job.memory_limit is not None:  # The result is still there.
            job = replace(job, memory_limit=job.memory_limit - gradient.nbytes)
        job.run(functools.partial(_fill_inverse_gradient, a, gradient.mT, of_a), a, 0, 0)
        return of_a, None


def _solution(a: Tensor, b: Tensor, job: LinalgJob, blocks: BlockPlan) -> Tensor:
    result = job.new_result(len(a), a.shape[-1], b.shape[-1])
    for group in blocks.groups(a):
        factors = factorise(a[group], b[group], job.cutoff, blocks)
        result[group] = narrowed(factors.expand @ factors.coordinates, job.dtype, job.name)
    return result


def _fill_solution_gradients(
    a: Tensor,
    b: Tensor,
    gradient: Tensor,
    of_a: Tensor | None,
    of_b: Tensor | None,
    job: LinalgJob,
    blocks: BlockPlan,
) -> None:
    for group in blocks.groups(a):
        factors = factorise(a[group], b[group], job.cutoff, blocks)
        expand, incoming = factors.expand, gradient[group].to(factors.dtype)
        solution, pulled = expand @ factors.coordinates, expand.mT @ incoming
        # Each term of a's gradient is a tall factor, made a block at a time, times a small one.
        unreachable = factors.outside_row_space(incoming)
        small = torch.cat([-solution, expand @ pulled, unreachable], -1).mT
        mixes = torch.cat([pulled, -factors.coordinates, expand.mT @ solution], -1)
        for rows, (block, targets) in blocks.read(factors.dtype, a[group], b[group]):
            tall = block @ factors.whiten @ mixes
            of_targets, residual, _ = tall.chunk(3, -1)
            residual += targets
            if of_a is not None:
                of_a[group, rows] = (tall @ small).to(of_a.dtype).to(of_a.device)
            if of_b is not None:
                of_b[group, rows] = of_targets.to(of_b.dtype).to(of_b.device)


def _inverse(a: Tensor, job: LinalgJob, blocks: BlockPlan) -> Tensor:
    result = job.new_result(len(a), a.shape[2], a.shape[1])
    for group in blocks.groups(a):
        factors = factorise(a[group], a[group, :, :0], job.cutoff, blocks)
        # Rounding leaves `a @ whiten` only nearly orthonormal. Left uncorrected, that would square
        # the condition number in the error of `pinv(a) @ b`.
        gram = torch.diag_embed(~factors.kept[:, 0]).to(factors.dtype)
        for _, (block,) in blocks.read(factors.dtype, a[group]):
            basis = block @ factors.whiten
            gram += basis.mT @ basis
        correction = torch.linalg.inv_ex(gram).inverse
        for rows, (block,) in blocks.read(factors.dtype, a[group]):
            columns = factors.expand @ (correction @ (block @ factors.whiten).mT)
            result[group, :, rows] = narrowed(columns, job.dtype, job.name)
    return result


def _fill_inverse_gradient(
    a: Tensor, incoming: Tensor, of_a: Tensor, job: LinalgJob, blocks: BlockPlan
) -> None:
    """`incoming` is the transposed gradient of the pseudoinverse, so it has the rows of `a`."""
    for group in blocks.groups(a):
        factors = factorise(a[group], a[group, :, :0], job.cutoff, blocks)
        expand, pulled = factors.expand, torch.zeros_like(factors.expand)
        for _, (block, given) in blocks.read(factors.dtype, a[group], incoming[group]):
            pulled += given.mT @ (block @ factors.whiten)
        core = expand.mT @ pulled
        mix = expand.mT @ expand @ factors.outside_row_space(pulled).mT
        mix -= (core + core.mT) @ expand.mT
        for rows, (block, given) in blocks.read(factors.dtype, a[group], incoming[group]):
            part = block @ factors.whiten @ mix + given @ expand @ expand.mT
            of_a[group, rows] = part.to(of_a.dtype).to(of_a.device)


def _whole(a: Tensor, job: LinalgJob) -> tuple[Tensor, Tensor]:
    """`a` promoted, and its pseudoinverse. Second derivatives need both in the graph."""
    dtype = job.cutoff.dtypes(job.device)[-1]
    room_on(job.device, job.memory_limit).require(
        8 * a.numel() * dtype.itemsize,
        f"A second derivative of {job.name}, which is not streamed,",
        "Use fewer rows, or call backward without create_graph.",
    )
    wide = a.to(job.device).to(dtype)
    return wide, Pseudoinverse.apply(wide, LinalgJob(job.name, job.device, None, dtype, job.cutoff))


def _gradient_of_whole(a: Tensor, inverse: Tensor, incoming: Tensor) -> Tensor:
    left = incoming.mT @ inverse @ inverse.mT
    right = inverse.mT @ (inverse @ incoming.mT)
    direct = inverse.mT @ (incoming @ inverse.mT)
    return left - a @ (inverse @ left) + right - right @ (inverse @ a) - direct
