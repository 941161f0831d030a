"""A Pyro optimiser, which keeps one torch optimiser for each parameter, as plain data and back."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
from pyro.optim import PyroOptim
from torch import Tensor

from ppl_devices.checkpoint._content import field, misfit, require_same, require_same_shape, table
from ppl_devices.checkpoint.optimizers import (
    encode_optimizer,
    fill_optimizer,
    packed,
    unpacked,
)
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.undo import remember
from ppl_devices.transfer.pyro_private import (
    PENDING_STATES,
    pending_states,
    start_optimizer,
    stored_tensors,
)


class _UnusedStates(dict[str, Any]):
    """Saved optimiser states that Pyro has not used yet.

    Pyro ignores a missing name, so `pop` checks names and shapes.
    """

    optim: PyroOptim
    shapes: dict[str, Any]

    def pop(self, name: str, default: object = None) -> Any:
        store = pyro.get_param_store()
        try:
            if name in self and self.shapes.get(name) and name in store:
                require_same_shape(name, self.shapes[name][0], stored_tensors(store)[name].shape)
            if name not in self and len(self) and not any(each in store for each in self.shapes):
                raise misfit(f'the optimiser has state for {quoted(self)}, and met "{name}"')
        except BaseException:
            self.optim.optim_objs.popitem()  # Otherwise a second step would skip this check.
            raise
        if self.shapes and name not in self.shapes and name not in self:
            warn(f'The loaded optimiser has no state for "{name}", for which it starts afresh.')
        return super().pop(name, default)


_Waiting = _UnusedStates  # Its name in pickles of earlier releases.


def encode_pyro_optim(optim: PyroOptim, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """The state of those `parameters` that `optim` has met, and any state that still waits."""
    names = {id(each): name for name, each in parameters.items()}
    waiting = pending_states(optim)
    shapes = getattr(waiting, "shapes", {})
    states = {
        name: {"class": None, "shapes": shapes.get(name), "state": packed(state)}
        for name, state in waiting.items()
    }
    live = {names[id(k)]: held for k, held in optim.optim_objs.items() if id(k) in names}
    if optim.optim_objs and not live:
        raise InvalidValueError(
            "None of the optimiser's parameters is in Pyro's parameter store, so their names are "
            "lost. Save before the store is cleared, or save the result of policy.fit."
        )
    states |= {name: encode_optimizer(live[name]) for name in sorted(live)}
    return {"class": _class_of(optim), "states": states}


def fill_pyro_optim(
    optim: PyroOptim, content: object, settled: Mapping[str, Tensor], undo: ExitStack
) -> None:
    """The state of a parameter that is not `settled`, and may yet be replaced, waits by name."""
    require_same("the optimiser", field(content, "class", str), _class_of(optim))
    states, store = table(content, "states", dict), pyro.get_param_store()
    remember(undo, vars(optim))
    optim.optim_objs, optim.grad_clip = {}, {}
    waiting = _UnusedStates()
    setattr(optim, PENDING_STATES, waiting)
    waiting.optim = optim
    waiting.shapes = {name: field(state, "shapes", list | None) for name, state in states.items()}
    for name, state in states.items():
        parameter = settled.get(name, stored_tensors(store).get(name))
        if parameter is not None and waiting.shapes[name]:
            require_same_shape(name, waiting.shapes[name][0], parameter.shape)
        if name in settled:
            fill_optimizer(start_optimizer(optim, settled[name]), state)
        else:
            waiting[name] = unpacked(field(state, "state", dict))
            field(waiting[name].get("optimizer", waiting[name]), "param_groups", list)
    if not waiting:
        setattr(optim, PENDING_STATES, {})


def trained_by(optim: PyroOptim) -> dict[str, Tensor]:
    """The parameters in the store that `optim` has met."""
    named = pyro.get_param_store().named_parameters()
    return {name: each for name, each in named if each in optim.optim_objs}


def is_scheduler(optim: PyroOptim) -> bool:
    """A scheduler is filled at once: state that waited would miss the calls of its `step`."""
    return hasattr(optim, "pt_scheduler_constructor")


def _class_of(optim: PyroOptim) -> str:
    name = _name_of(optim.pt_optim_constructor)
    scheduler = getattr(optim, "pt_scheduler_constructor", None)
    return name if scheduler is None else f"{_name_of(scheduler)}({name})"


def _name_of(constructor: object) -> str:
    constructor = getattr(constructor, "func", constructor)
    return str(getattr(constructor, "__name__", type(constructor).__name__))
