"""Checks on a user's model and its arguments, which every call that runs a model makes."""

from collections.abc import Mapping
from typing import Any

import torch

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError


def checked_arguments(args: object, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A model's arguments as a tuple and a dict. `None` stands for no arguments."""
    if not isinstance(args, tuple | list | None):
        raise UnsupportedTypeError(
            f"args must be a tuple of the model's arguments; found {type(args).__name__}. "
            f"For one argument, write args=(x,)."
        )
    if not isinstance(kwargs, Mapping | None):
        raise UnsupportedTypeError(f"kwargs must be a dict; found {type(kwargs).__name__}.")
    return tuple(args or ()), dict(kwargs or {})


def is_packed_sequence(value: object) -> bool:
    """It is a tuple, but must be moved as a whole, since its batch sizes stay on the host."""
    return isinstance(value, torch.nn.utils.rnn.PackedSequence)


def require_values(device: torch.device, task: str) -> None:
    if device.type == "meta":
        raise InvalidValueError(f'{task} needs values, and "meta" holds none. Use a real device.')
