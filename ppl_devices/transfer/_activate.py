"""`activate`: torch's default device and dtype, for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ppl_devices.core._placement import Placement


@contextmanager
def activate(placement: Placement) -> Iterator[None]:
    with placement.device, default_dtype(placement.dtype):
        yield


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
