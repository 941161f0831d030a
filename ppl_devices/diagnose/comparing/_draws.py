"""Giving every run the same random numbers."""

import contextlib

import torch

from ppl_devices.compiler.trace.recorder import mutated_arguments
from ppl_devices.core.operations import Operation, OperatorMode, converted, tensors_in
from ppl_devices.core.placement import CPU
from ppl_devices.diagnose.comparing._layouts import in_float64
from ppl_devices.diagnose.comparing._operators import is_random, operation_name, run_on_host


class SharedDraws(OperatorMode):
    """Draws on the CPU in float64, as each device and dtype has a random stream of its own.

    As it sees every operation, it also notes the dtypes in which the run computes.
    """

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self.dtypes: set[torch.dtype] = set()

    def run(self, op: Operation) -> object:
        if is_random(op):
            kwargs = {key: self._on_host(each) for key, each in op.kwargs.items()}
            return _draw_on_host(Operation(op.function, [*map(self._on_host, op.args)], kwargs))
        result = op.run()
        if not op.function.is_view:
            self.dtypes.update(each.dtype for each in tensors_in((result,)))
        return result

    def _on_host(self, argument: object) -> object:
        """A CPU generator is restored after the run. A device's is replaced by the default one."""
        if not isinstance(argument, torch.Generator):
            return argument
        if argument.device != CPU:
            return None
        self._undo.callback(argument.set_state, argument.get_state())
        return argument


def _draw_on_host(op: Operation) -> object:
    given, wide = op.tensors(), op.converted(in_float64)
    device = op.kwargs.get("device") or (given[0].device if given else CPU)
    dtype = op.kwargs.get("dtype") or (given[0].dtype if given else torch.get_default_dtype())
    if not given and dtype.is_floating_point and operation_name(op) != "randperm":
        wide.kwargs["dtype"] = torch.float64
    result = run_on_host(wide)
    originals = {id(twin): tensor for twin, tensor in zip(wide.tensors(), given, strict=True)}
    for twin in tensors_in(mutated_arguments(*wide)):
        originals[id(twin)].copy_(twin)
    if id(result) in originals:
        return originals[id(result)]
    return converted(result, lambda x: x.to(device, dtype if x.is_floating_point() else None))
