"""Finding the user's own code on the call stack."""

import functools
import linecache
import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "pyro", "ppl_devices", "numpy", "scipy", "pandas", "sklearn", "opt_einsum", "tqdm")
}


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def calling_frames(outermost: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack, innermost first, up to but without `outermost`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        yield frame
        frame = frame.f_back


def user_frames(outermost: FrameType | None = None) -> Iterator[FrameType]:
    """Those of `calling_frames` that are outside the libraries and this package."""
    return (frame for frame in calling_frames(outermost) if not is_library(module_of(frame)))


def location(frame: FrameType) -> tuple[str, str]:
    """The frame's `file:line`, and the text of that line."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line}", linecache.getline(file, line, frame.f_globals).strip()


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in _LIBRARIES
