"""`activate`: torch's default device and dtype, for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ppl_devices.core.operations import Operation
from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import DeviceContext


@contextmanager
def activate(placement: Placement) -> Iterator[None]:
    with _Defaults(placement), default_dtype(placement.dtype):
        yield


class _Defaults(DeviceContext):
    """What `with device:` enters, with the policy's dtype for arrays and room for generators."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement.device)
        self._dtype = placement.dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = Operation(func, args, kwargs := kwargs or {})
        if op.is_factory() and kwargs.get("dtype") is None and op.takes_numpy_floats():
            kwargs["dtype"] = self._dtype
        is_placed_here = op.is_factory() and kwargs.get("device") is None
        # A DataLoader shuffles with a generator on the CPU, and draws its seed with `random_`.
        if op.draws_elsewhere(self.device) and (is_placed_here or func is torch.Tensor.random_):
            return op.run_beside_generator(lambda drawn: drawn.to(self.device))
        return op.run(device=self.device) if is_placed_here else op.run()


@contextmanager
def default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    """Torch has one default dtype for the whole process, so other threads see this too."""
    previous = torch.get_default_dtype()
    if dtype is None or dtype is previous:
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
