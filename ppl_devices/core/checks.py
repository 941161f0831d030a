"""Checks of the arguments that several calls share."""

from numbers import Integral, Real
from typing import Any, TypeGuard

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError


def is_number(value: object) -> TypeGuard[float]:
    """Whether it is a real number, Python's or NumPy's, and not a boolean."""
    return isinstance(value, Real) and not isinstance(value, bool)


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise UnsupportedTypeError(f"{name} must be a whole number; found {value!r}.")
    if int(value) < least or (most is not None and int(value) > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise InvalidValueError(f"{name} must be {bounds}; found {value}.")
    return int(value)


def checked_seed(seed: object) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, 2**64 - 1)


def check_type(option: str, value: object, kind: Any, description: str) -> None:
    """For an option that may be `None`."""
    if value is not None and not isinstance(value, kind):
        raise UnsupportedTypeError(
            f"{option} must be {description}; found a {type(value).__name__}."
        )
