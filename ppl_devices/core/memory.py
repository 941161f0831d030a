"""Recognising and reporting work that is too large for a device's memory or for its indices.

Torch reports most such failures as a plain `RuntimeError`, so here its text has to be read.
"""

import ctypes
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ppl_devices.core.checks import is_number
from ppl_devices.core.errors import InvalidValueError, PplDevicesError

# From the CPU and MPS allocators, cuBLAS and cuDNN.
_NO_MEMORY = re.compile("out of memory|t allocate mem|status_alloc_failed", re.IGNORECASE)
_INDEX_OVERFLOW = re.compile(
    r"32[-_ ]?bit[-_ ]?index|\bINT_MAX\b|numeric_limits<int(32_t)?>::max|integer out of range"
    r"|invalid configuration argument|CUDNN_STATUS_NOT_SUPPORTED|unable to find an engine"
    r"|unable to find a valid cuDNN algorithm",
    re.IGNORECASE,
)


class OutOfMemoryError(PplDevicesError, torch.OutOfMemoryError, MemoryError):
    """Work does not fit. Handlers written for torch's own error catch this one too."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def is_index_overflow(error: BaseException) -> bool:
    """Whether a kernel has refused a tensor that is too large for its 32-bit indices."""
    return bool(_INDEX_OVERFLOW.search(str(error)))


@contextmanager
def explaining_out_of_memory(message: str) -> Iterator[None]:
    """Raise our error in place of torch's. Ours from an inner call says more, so it is kept."""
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


def return_freed_memory() -> None:
    """Give freed memory back to the system. glibc would keep all blocks of up to 32 MiB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
