"""A sparse product that can be differentiated twice, and that knows its curvature's diagonal.

With `eta = X @ v` and a likelihood whose curvature in `eta` is `D`, the Hessian in `v` is
`X.T @ D @ X`. If the likelihood is a sum over rows, `D` is diagonal and the Hessian's diagonal is
`(X * X).T @ diag(D)`: one pass. In a `Tape.sketch`, that diagonal stands in for the whole term.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from ppl_devices.core.autograd import nodes_behind
from ppl_devices.core.torch_private import FUNCTION_CLASS
from ppl_devices.models.errors import ModelError
from ppl_devices.models.products.kernels import Kernel

_MOST_COLUMNS_PROBED = 8


@dataclass(eq=False)
class _Link:
    """What the forward and backward nodes of one product share."""

    kernel: Kernel
    transposed: bool
    tape: weakref.ref[Tape]
    diagonal: Tensor | None = None
    is_cut: bool = False
    tangent: Tensor | None = None


class Tape:
    """The sparse products of one evaluation."""

    def __init__(self) -> None:
        # Held here rather than by the graph's nodes, which would then own themselves.
        self.outputs: dict[_Link, Tensor] = {}
        self.cotangents: dict[_Link, Tensor] = {}

    def multiply(self, kernel: Kernel, dense: Tensor, *, transposed: bool = False) -> Tensor:
        """`X @ dense` or `X.T @ dense`, for a dense vector or matrix."""
        shape = kernel.shape[::-1] if transposed else kernel.shape
        if dense.dim() not in (1, 2) or dense.shape[0] != shape[1]:
            raise ModelError(
                f"A sparse matrix of shape {shape} is multiplied by a dense operand of shape "
                f"{tuple(dense.shape)}; expected {shape[1]} rows."
            )
        link = _Link(kernel, transposed, weakref.ref(self))
        output = _Product.apply(dense, link)
        if output.requires_grad:
            self.outputs[link] = output
        return output

    @contextlib.contextmanager
    def sketch(self) -> Iterator[None]:
        """After the gradient has been taken: Hessian products that do not touch the matrices."""
        while self.cotangents:
            link, cotangent = self.cotangents.popitem()
            link.diagonal = _curvature_diagonal(link, self.outputs[link], cotangent)
        try:
            for link in self.outputs:
                link.is_cut = link.diagonal is not None
            yield
        finally:
            for link in self.outputs:
                link.is_cut, link.tangent = False, None


def _curvature_diagonal(link: _Link, output: Tensor, cotangent: Tensor) -> Tensor | None:
    if not cotangent.requires_grad or not output.numel():
        return None
    # Random signs give `diag(D)` exactly if `D` is diagonal, and without bias if not.
    generator = torch.Generator(output.device).manual_seed(0)
    signs = torch.empty_like(output, dtype=torch.int8).random_(0, 2, generator=generator)
    signs = signs.mul_(2).sub_(1).to(output.dtype)
    width = min(output.shape[1], _MOST_COLUMNS_PROBED) if output.dim() == 2 else 1
    rowwise = torch.zeros_like(output)
    for start in range(width):
        probe = signs
        if width > 1:  # The columns of one row do interact, as in a softmax.
            probe = torch.zeros_like(signs)
            probe[:, start::width] = signs[:, start::width]
        along = (cotangent * probe).sum()
        (image,) = torch.autograd.grad(along, output, retain_graph=True, allow_unused=True)
        if image is None:  # Such as `v @ (Q @ v)`, whose curvature is `Q` itself.
            return None
        rowwise.addcmul_(image, probe)
    return link.kernel.multiply(rowwise, transposed=not link.transposed, squared=True)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, link: _Link) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return link.kernel.multiply(dense, transposed=link.transposed)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None]:
        link = ctx.link
        if link.is_cut:
            return (None if link.tangent is None else link.diagonal * link.tangent), None
        if cotangent is None:
            return None, None
        if torch.is_grad_enabled() and (tape := link.tape()) is not None:
            tape.cotangents[link] = cotangent
        return _Pullback.apply(cotangent, link), None


class _Pullback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cotangent: Tensor, link: _Link) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return link.kernel.multiply(cotangent, transposed=not link.transposed)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Tensor | None, None]:
        link = ctx.link
        if link.is_cut:
            link.tangent = tangent
        if link.is_cut or tangent is None:
            return None, None
        return _Product.apply(tangent, link), None


def backward_matrix(node: Any, shape: torch.Size) -> scipy.sparse.csr_array | None:
    """If `node` is a product's, its matrix on flattened cotangents of the given shape."""
    link = getattr(node, "link", None)
    if not isinstance(link, _Link):
        return None
    matrix = link.kernel.on_host(transposed=link.transposed != (node._forward_cls is _Product))
    if len(shape) == 1:
        return matrix
    return scipy.sparse.kron(matrix, scipy.sparse.eye_array(shape[1], dtype=matrix.dtype), "csr")


def has_foreign_backward(output: Tensor) -> bool:
    """Whether a user's own `autograd.Function` lies on the way to `output`."""
    for node in nodes_behind([output]):
        function = getattr(node, FUNCTION_CLASS, None)
        if function is not None and (
            not function.__module__.startswith("ppl_devices.")
            or getattr(function, "is_hand_written", False)
        ):
            return True
    return False
