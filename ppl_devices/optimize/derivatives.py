"""A log density at one point, and the derivatives of its negative there."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ppl_devices.core.autograd import gradients, nodes_behind
from ppl_devices.core.memory import is_out_of_memory

Context = Callable[[], AbstractContextManager[object]]
Operator = Callable[[Tensor], Tensor]


class Evaluation(NamedTuple):
    """A differentiable log density at one point."""

    log_prob: Tensor
    # A context in which Hessian products are cheap stand-ins with nearly the same diagonal.
    sketch: Context | None = None
    # Reads part of the Hessian from a gradient's graph, given that gradient, its leaf and indices.
    read_submatrix: Callable[[Tensor, Tensor, Tensor], Operator | None] | None = None


class Derivatives(Protocol):
    """Products with the Hessian are `None` if the model has no second derivative."""

    log_prob: float
    has_sketch: bool

    def gradient(self) -> Tensor: ...

    def curvature(self, vector: Tensor) -> Tensor | None: ...

    def sketch(self, vector: Tensor) -> Tensor | None: ...

    def submatrix(self, indices: Tensor) -> Operator | None:
        """The Hessian's rows and columns at `indices`, if that is quicker than all of it."""


class Autograd:
    """Derivatives from the graph of one forward pass."""

    def __init__(self, evaluate: Callable[[Tensor], Evaluation], position: Tensor) -> None:
        self._leaf = position.detach().requires_grad_()
        with torch.enable_grad():
            self._evaluation = evaluate(self._leaf)
        self._slope: Tensor | None = None
        self.log_prob = self._evaluation.log_prob.item()
        self.has_sketch = self._evaluation.sketch is not None

    def gradient(self) -> Tensor:
        return self._differentiable_slope().detach()

    def curvature(self, vector: Tensor) -> Tensor | None:
        return self._second_backward(vector, nullcontext)

    def sketch(self, vector: Tensor) -> Tensor | None:
        return self._second_backward(vector, self._evaluation.sketch or nullcontext)

    def submatrix(self, indices: Tensor) -> Operator | None:
        read = self._evaluation.read_submatrix
        return read and read(self._differentiable_slope(), self._leaf, indices)

    def _differentiable_slope(self) -> Tensor:
        if self._slope is None:
            self._slope = self._backward(-self._evaluation.log_prob, create_graph=True)
            # The derivative of `sign` is a special zero, which torch adds in slow Python code.
            for node in nodes_behind([self._slope]):
                if node.name() == "SgnBackward0":
                    node.register_prehook(lambda cotangents: (None,))
        return self._slope

    def _second_backward(self, vector: Tensor, context: Context) -> Tensor | None:
        # Given a vector of weights instead, autograd would first spend half a second on SymPy.
        along = torch.dot(self._differentiable_slope(), vector)
        try:
            with context():
                return self._backward(along, create_graph=False)
        except RuntimeError as error:
            # Torch has no one class for a missing derivative, and differences always serve.
            if is_out_of_memory(error):
                raise
            return None

    def _backward(self, output: Tensor, *, create_graph: bool) -> Tensor:
        return gradients(output, [self._leaf], create_graph=create_graph, retain_graph=True)[0]
