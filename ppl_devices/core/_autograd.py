"""Undoing the caller's autograd switches."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    if not torch.is_inference_mode_enabled():
        yield
        return
    # Leaving it also starts autograd's threads, which not every device has.
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def differentiating() -> Iterator[None]:
    """Turn autograd on, whatever the caller has turned off."""
    with outside_inference_mode(), torch.enable_grad():
        yield
