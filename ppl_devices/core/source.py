"""Finding the user's own code on the call stack."""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {"ppl_devices", "torch", "pyro", "opt_einsum", "numpy"}


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def user_frames(outermost: FrameType | None = None) -> Iterator[FrameType]:
    """The frames outside torch, Pyro and this package, innermost first, up to `outermost`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        if not is_library(module_of(frame)):
            yield frame
        frame = frame.f_back


def location(frame: FrameType) -> tuple[str, str]:
    """The frame's `file:line`, and the text of that line."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line}", linecache.getline(file, line, frame.f_globals).strip()


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
