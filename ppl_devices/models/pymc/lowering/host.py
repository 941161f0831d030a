"""A piece of a graph that PyTensor runs on the CPU, as a differentiable torch function."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import torch
from pymc.pytensorf import compile as compile_function
from pytensor.gradient import NullTypeGradError
from pytensor.graph.utils import MethodNotDefined
from torch import Tensor

from ppl_devices.models.errors import ModelError


class HostFunction:
    """Derivatives are PyTensor's, built when first needed. `order` counts those taken so far."""

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Any], name: str, like: Tensor, order: int = 0
    ) -> None:
        self.inputs, self.outputs, self.name = list(inputs), list(outputs), name
        self._like, self._order = like, order

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _Call.apply(self, *tensors)

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        arrays = [
            np.array(tensor.detach().cpu().numpy(), dtype=variable.dtype)
            for tensor, variable in zip(tensors, self.inputs, strict=True)
        ]
        with np.errstate(all="ignore"):
            results = [np.array(result) for result in self._compiled(*arrays)]
        dtypes = {"f": self._like.dtype, "b": torch.bool}
        return tuple(
            torch.from_numpy(r).to(dtypes.get(r.dtype.kind, torch.int64)).to(self._like.device)
            for r in results
        )

    @cached_property
    def pullback(self) -> "HostFunction":
        """From the inputs and the real outputs' cotangents to the real inputs' cotangents."""
        # Identities keep an output that is repeated, or is an input, apart from its twin.
        reals = [pytensor.tensor.as_tensor(v).copy() for v in self.outputs if _is_real(v)]
        cotangents = [output.type() for output in reals]
        try:
            gradients = pytensor.grad(
                None,
                [variable for variable in self.inputs if _is_real(variable)],
                known_grads=dict(zip(reals, cotangents, strict=True)),
                disconnected_inputs="ignore",
                return_disconnected="zero",
            )
        except (NotImplementedError, MethodNotDefined, NullTypeGradError, AttributeError) as error:
            if self._order > 0:
                raise NotImplementedError(f"{self.name}: curvature is not implemented") from error
            raise ModelError(
                f"The Op {self.name} has no gradient, and the model's log density depends on its "
                f"variables through it. Give the Op one, or use pm.find_MAP(method='Powell')."
            ) from error
        inputs = self.inputs + cotangents
        return HostFunction(inputs, gradients, self.name, self._like, self._order + 1)

    @cached_property
    def _compiled(self) -> Any:
        return compile_function(self.inputs, self.outputs, on_unused_input="ignore", random_seed=0)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: HostFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return function.run(tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        function = ctx.function
        reals = [c for c, v in zip(cotangents, function.outputs, strict=True) if _is_real(v)]
        gradients = iter(function.pullback(*ctx.saved_tensors, *reals))
        return None, *(next(gradients) if _is_real(v) else None for v in function.inputs)


def _is_real(variable: Any) -> bool:
    return bool(variable.dtype.startswith("float"))
