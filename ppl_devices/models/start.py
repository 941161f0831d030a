"""Reading and checking the starting values that a user gives, for Pyro and PyMC alike."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.errors import quoted
from ppl_devices.models.errors import ModelError


class ChainValue(NamedTuple):
    """A value whose first axis is as long as there are chains, as one chain reads it.

    Only its site can tell whether that axis is the chains' or its own.
    """

    whole: Any
    chain: int


def given_values(init: Any) -> Mapping[str, Any] | None:
    """The values by name in a dict or a `MapResult`; `None` for anything else."""
    if init is None:
        return {}
    values = init if isinstance(init, Mapping) else getattr(init, "values", None)
    return values if isinstance(values, Mapping) else None


def given_value(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    """`value` as a tensor of `shape`."""
    if isinstance(value, ChainValue):
        has_chain_axis = len(shape_of(value.whole)) > len(shape)
        value = value.whole[value.chain] if has_chain_axis else value.whole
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
            f"or a shape that broadcasts to it. To give each chain of `sample` its own value, add "
            f"a first axis with one entry a chain.",
            site=name,
            kind="start",
        ) from None


def shape_of(value: object) -> tuple[int, ...]:
    """Of a tensor, an array, or nested lists of them."""
    if isinstance(value, list | tuple):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def check_names(given: Collection[str], free: Collection[str], ignored: Collection[str]) -> None:
    unknown = [name for name in given if name not in free and name not in ignored]
    if unknown:
        raise ModelError(
            f"init names {quoted(unknown)}, but the model's free variables are {quoted(free)}.",
            site=unknown[0],
            kind="start",
        )


def outside_support(name: str, support: object = None) -> ModelError:
    which = "" if support is None else f", {support}"
    return ModelError(
        f'The starting value of "{name}" is not finite, or not strictly inside its support{which}. '
        f"Pass one that is, with init={{{name!r}: ...}}.",
        site=name,
        kind="start",
    )
