"""Swapping tensors by identity in every torch call."""

from collections.abc import Mapping

from torch import Tensor

from ppl_devices.core.operations import FunctionMode, Operation


class SubstituteTensors(FunctionMode):
    """Inside, each tensor whose `id` is a key of `replacements` acts as the value there."""

    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def run(self, op: Operation) -> object:
        # Attribute reads stay: `pyro.module` asks each parameter whether it requires a gradient.
        if (
            self._replacements
            and getattr(op.function, "__self__", None) is not Tensor.requires_grad
        ):
            op = op.converted(lambda tensor: self._replacements.get(id(tensor), tensor))
        return op.run()
