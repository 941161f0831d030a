"""Where a model runs over its draws: as it is if that works, or else wrapped."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.placement import CPU, HALF_DTYPES, Placement, has_float64
from ppl_devices.models.pyro.forward.blocks import does_not_fit
from ppl_devices.transfer.copies import copy_data
from ppl_devices.transfer.rewrite import map_tensors
from ppl_devices.transfer.wrap import placement_of, unwrap, wrap


def placements(
    fn: Callable[..., Any],
    arguments: list[Any],
    draws: Mapping[str, Tensor],
    at: Placement | None = None,
) -> Iterator[tuple[Callable[..., Any], Placement]]:
    """The ways to run `fn`, best first: as it is, then wrapped."""
    own = placement_of(fn)
    if at is not None and (own is not None or at != Placement(CPU)):
        own = Placement(at.device, at.dtype or (own.dtype if own else None))
        fn = wrap(fn, own)
    plain = unwrap(fn)
    module = getattr(plain, "__self__", plain)
    tensors = [
        *(argument for argument in arguments if isinstance(argument, Tensor)),
        *(module.parameters() if isinstance(module, nn.Module) else ()),
        *draws.values(),
    ]
    device = own.device if own else at.device if at else _busiest_device(tensors)
    dtypes = {tensor.dtype for tensor in draws.values()} | {own and own.dtype}
    if dtypes.intersection(HALF_DTYPES) and not (at and at.dtype):
        # Half precision would leave a log likelihood two or three digits.
        double = any(tensor.dtype is torch.float64 for tensor in tensors)
        wide = Placement(device, torch.float64 if double else torch.float32)
        yield wrap(fn, wide), wide
    if own or at is None or _busiest_device(tensors) == CPU:
        yield fn, own or Placement(device)
    if own is None:
        stored = [value for _, value in pyro.get_param_store().named_parameters()]
        placement = at or Placement(_busiest_device(tensors or stored))
        yield wrap(fn, placement), placement


def _busiest_device(tensors: list[Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if tensor.device != CPU), CPU)


def placed_arguments(arguments: Any, at: Placement) -> Any:
    """Copied once here, since a wrap would copy them for every block."""

    def place(tensor: Tensor) -> Tensor:
        # A wrap narrows what the device cannot hold.
        stays = at.holds(tensor) or (tensor.dtype is torch.float64 and not has_float64(at.device))
        return tensor if stays else copy_data(tensor, at)

    try:
        return map_tensors(arguments, place)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise does_not_fit(at.device, error) from error.with_traceback(None)
