"""Swapping tensors by identity in every torch call."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_devices.core.torch_private import tree_map_only


class SubstituteTensors(TorchFunctionMode):
    """Inside, each tensor whose `id` is a key of `replacements` acts as the value there."""

    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Attribute reads stay: `pyro.module` asks each parameter whether it requires a gradient.
        if self._replacements and getattr(func, "__self__", None) is not Tensor.requires_grad:
            args, kwargs = tree_map_only(
                Tensor, lambda tensor: self._replacements.get(id(tensor), tensor), (args, kwargs)
            )
        return func(*args, **(kwargs or {}))
