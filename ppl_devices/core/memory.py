"""Recognising and reporting a lack of memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ppl_devices.core.checks import is_number
from ppl_devices.core.errors import InvalidValueError, PplDevicesError


class OutOfMemoryError(PplDevicesError, torch.OutOfMemoryError, MemoryError):
    """Work does not fit. Handlers written for torch's own error catch this one too."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU and MPS allocators, cuBLAS and cuDNN raise a plain RuntimeError.
    spellings = ("out of memory", "t allocate mem", "status_alloc_failed")
    return isinstance(error, RuntimeError) and any(each in str(error).lower() for each in spellings)


@contextmanager
def explaining_out_of_memory(message: str) -> Iterator[None]:
    """Raise our error in place of torch's. One of ours from further in says more, and passes."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(message) from error


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def checked_memory_limit(limit: object) -> int | None:
    if limit is None:
        return None
    if not (is_number(limit) and 1 <= limit < math.inf):
        raise InvalidValueError(
            f"memory_limit must be a positive number of bytes, such as 8 * 2**30, or None; "
            f"found {limit!r}."
        )
    return int(limit)
