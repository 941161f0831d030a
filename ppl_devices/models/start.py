"""Checks on the starting values that a user gives, for Pyro and PyMC alike."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.errors import quoted
from ppl_devices.models.errors import ModelError


def given_values(init: Any) -> Mapping[str, Any] | None:
    """The values by name in a dict or a `MapResult`; `None` for anything else."""
    if init is None:
        return {}
    values = init if isinstance(init, Mapping) else getattr(init, "values", None)
    return values if isinstance(values, Mapping) else None


def given_value(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """`value` as a tensor of `shape`."""
    try:
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(value, dtype=np.float64))
    except (TypeError, ValueError) as error:
        message = f'The starting value of "{name}" is not numeric: {value!r}.'
        raise ModelError(message, site=name, kind="start") from error
    try:
        return value.detach().expand(shape)
    except RuntimeError:
        raise ModelError(
            f'The starting value of "{name}" has shape {tuple(value.shape)}; expected {shape}, '
            f"or a shape that broadcasts to it.",
            site=name,
            kind="start",
        ) from None


def check_names(given: Collection[str], free: Collection[str], ignored: Collection[str]) -> None:
    unknown = [name for name in given if name not in free and name not in ignored]
    if unknown:
        raise ModelError(
            f"init names {quoted(unknown)}, but the model's free variables are {quoted(free)}.",
            site=unknown[0],
            kind="start",
        )
