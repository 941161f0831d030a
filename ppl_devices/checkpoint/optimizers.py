"""One torch optimiser, or a scheduler around one, as plain data and back."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.checkpoint._content import field, require, require_same, require_same_shape
from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.torch_private import (
    HAS_STEPPED,
    INNER_SCHEDULERS,
    stored_indices,
    stored_values,
)
from ppl_devices.core.undo import remember


def is_torch_optimizer(obj: object) -> bool:
    """True for a scheduler around one too."""
    return isinstance(obj, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def encode_optimizer(held: Any) -> dict[str, Any]:
    """Copies no tensor."""
    optimizer = optimizer_in(held)
    state = optimizer.state_dict()
    if held is not optimizer:
        state = {"scheduler": held.state_dict(), "optimizer": state}
    return {
        "class": class_of(held),
        "shapes": [list(each.shape) for each in _parameters(optimizer)],
        "state": packed(state),
    }


def fill_optimizer(held: Any, content: object, undo: ExitStack | None = None) -> None:
    """Give `held` the saved state, which must then be moved. `undo` takes that back."""
    optimizer = optimizer_in(held)
    # Neither is known of state that a Pyro optimiser had been given and had not yet used.
    parameters, name = _parameters(optimizer), class_of(held)
    require_same("the optimiser", field(content, "class", str | None) or name, name)
    shapes = field(content, "shapes", list | None) or [each.shape for each in parameters]
    require_same("the optimiser's number of parameters", len(shapes), len(parameters))
    for index, (shape, parameter) in enumerate(zip(shapes, parameters, strict=True)):
        require_same_shape(f"parameter {index}", shape, parameter.shape)
    state = unpacked(field(content, "state", dict))
    own = state if held is optimizer else field(state, "optimizer", dict)
    groups = [field(group, "params", list) for group in field(own, "param_groups", list)]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    require_same("the size of each parameter group", list(map(len, groups)), sizes)

    if undo is not None:
        for each in (held, optimizer, *getattr(held, INNER_SCHEDULERS, ())):
            remember(undo, vars(each))
    if held is not optimizer:
        held.load_state_dict(field(state, "scheduler", dict))
        setattr(optimizer, HAS_STEPPED, True)  # Or the scheduler warns that it was stepped first.
    optimizer.load_state_dict({**own, "state": {}})
    # torch would cast all state to its parameter's dtype, and NAdam would then take other steps.
    by_index = dict(zip((index for group in groups for index in group), parameters, strict=True))
    optimizer.state = defaultdict(dict)
    for index, entry in field(own, "state", dict).items():
        require(index in by_index and isinstance(entry, dict), "a state belongs to no parameter")
        optimizer.state[by_index[index]] = entry


def class_of(held: object) -> str:
    optimizer = optimizer_in(held)
    name = type(optimizer).__name__
    return name if held is optimizer else f"{type(held).__name__}({name})"


def optimizer_in(held: object) -> Any:
    """`held` is a torch optimiser, or a scheduler around one."""
    return getattr(held, "optimizer", held)


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def packed(value: object) -> Any:
    """A state dict as plain data, which has neither keys that are numbers nor sparse tensors."""
    if isinstance(value, dict):
        if isinstance(value, Counter) or not all(isinstance(key, str) for key in value):
            tag = "@counter" if isinstance(value, Counter) else "@items"
            return {tag: [[packed(key), packed(item)] for key, item in value.items()]}
        return {key: packed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(packed, value))
    if isinstance(value, Tensor) and value.is_sparse:
        return {"@sparse": [stored_indices(value), stored_values(value), list(value.shape)]}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str | Tensor):
        return value
    raise UnsupportedTypeError(
        f"The optimiser's state_dict() holds a {type(value).__name__}, and only tensors, numbers, "
        "strings, lists and dicts can be saved. Leave it out of state_dict()."
    )


def unpacked(value: object) -> Any:
    match value:
        case {"@items": items}:
            return {key: unpacked(item) for key, item in items}
        case {"@counter": items}:
            return Counter(dict(items))
        case {"@sparse": [indices, values, shape]}:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case dict():
            return {key: unpacked(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(unpacked, value))
    return value
