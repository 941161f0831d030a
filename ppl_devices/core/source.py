"""Finding the user's own code on the call stack."""

import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "pyro", "ppl_devices", "numpy", "scipy", "pandas", "sklearn", "opt_einsum", "tqdm")
}


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def calling_frames() -> Iterator[FrameType]:
    """The call stack, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def user_frames(outermost: FrameType | None = None) -> Iterator[FrameType]:
    """The frames outside the libraries and this package, innermost first, up to `outermost`."""
    inside = itertools.takewhile(lambda frame: frame is not outermost, calling_frames())
    return (frame for frame in inside if not is_library(module_of(frame)))


def location(frame: FrameType) -> tuple[str, str]:
    """The frame's `file:line`, and the text of that line."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line}", linecache.getline(file, line, frame.f_globals).strip()


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in _LIBRARIES
