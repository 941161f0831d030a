"""Our errors. Each also derives from the built-in that a caller would think to catch."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_is_silent = ContextVar("is_silent", default=False)


class PplDevicesError(Exception):
    """The base of every error that ppl_devices raises."""


class PplDevicesWarning(UserWarning):
    """The category of every warning that ppl_devices gives."""


class InvalidValueError(PplDevicesError, ValueError):
    """An argument has the right type but a value that cannot be used."""


class UnsupportedTypeError(PplDevicesError, TypeError):
    """An object or an operation is of a kind that cannot be handled."""


class DeviceError(PplDevicesError, RuntimeError, ValueError):
    """A device is unknown, absent, or cannot do what is asked of it."""


class PlacementError(PplDevicesError, RuntimeError):
    """Tensors are not, or cannot be put, where they should be."""


class NestingError(PplDevicesError, RecursionError, ValueError):
    """An object is nested more deeply than the walk allows."""


class RankError(PplDevicesError, RuntimeError):
    """Another rank has failed, has died or cannot be reached."""


class DisagreementError(PplDevicesError, ValueError):
    """Ranks differ in something that must be the same on all of them."""


@contextmanager
def warnings_silenced(is_silent: bool) -> Iterator[None]:
    token = _is_silent.set(is_silent)
    try:
        yield
    finally:
        _is_silent.reset(token)


def warn(message: str) -> None:
    """Give a `PplDevicesWarning` that points at the first caller outside this package."""
    if _is_silent.get():
        return
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, PplDevicesWarning, stacklevel=level)


def quoted(names: Iterable[object], limit: int = 8) -> str:
    """Names for a message."""
    listed = [f'"{name}"' for name in names]
    rest = len(listed) - limit
    return ", ".join(listed[:limit]) + (f" and {rest} more" if rest > 0 else "")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]
