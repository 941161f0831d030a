"""What a step changes, as a few flat tensors: parameters, the optimiser's moments, and buffers."""

import itertools
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor

from ppl_devices.checkpoint.optimizers import optimizer_in
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.core.placement import dtype_name
from ppl_devices.inference.fitting.step._updates import UPDATES, clipped, decayed_rates
from ppl_devices.transfer.pyro_private import clip_arguments

# Small parameters share their loops. Joining large ones would only cost a copy.
_LARGEST_JOINED = 4096


def optimizer_of(optim: PyroOptim, parameter: Tensor) -> torch.optim.Optimizer:
    """Pyro keeps a torch optimiser, or a scheduler around one, for each parameter."""
    return optimizer_in(optim.optim_objs[parameter])


def check_supported(optim: PyroOptim, parameters: Sequence[Tensor]) -> None:
    """Raises `UntraceableError` unless there is a rule for every update."""
    if type(optim).__call__ not in (PyroOptim.__call__, PyroLRScheduler.__call__):
        raise UntraceableError(f"the optimiser {type(optim).__name__} has no compiled form")
    for parameter in parameters:
        optimizer: Any = optimizer_of(optim, parameter)
        name = type(optimizer).__name__
        if type(optimizer) not in UPDATES:
            known = ", ".join(sorted(kind.__name__ for kind in UPDATES))
            raise UntraceableError(f"the optimiser {name} has no compiled form, as {known} do")
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise UntraceableError(f"the optimiser {name} has hooks")
        if not all(map(_is_plain, _options(optimizer).values())):
            raise UntraceableError(f"the optimiser {name} has an option that is not a number")
        if parameter.dtype not in (torch.float32, torch.float64):
            raise UntraceableError(f"a parameter is {dtype_name(parameter.dtype)}")


class _Group:
    """Parameters that one update serves."""

    def __init__(self, optim: PyroOptim, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.optimizers = [optimizer_of(optim, parameter) for parameter in parameters]
        self.clips = [clip_arguments(optim, parameter) for parameter in parameters]
        first = self.optimizers[0]
        self.update = UPDATES[type(first)](first.param_groups[0])
        state = first.state.get(parameters[0], {})
        self.moments = [key for key in state if key != "step" and isinstance(state[key], Tensor)]

    def states(self) -> list[dict[str, Any]]:
        pairs = zip(self.optimizers, self.parameters, strict=True)
        return [optimizer.state.get(parameter, {}) for optimizer, parameter in pairs]


class State:
    """The flat tensors are each group's values, then each group's moments, then the buffers.

    Args:
        trained: the parameters that get a gradient. The optimiser has stepped each.
        idle: those that do not.
        buffers: other tensors that a step changes in place.
    """

    def __init__(
        self,
        optim: PyroOptim,
        trained: Sequence[Tensor],
        idle: Sequence[Tensor],
        buffers: Sequence[Tensor],
    ) -> None:
        members: dict[Any, list[Tensor]] = {}
        for parameter in trained:
            alone = id(parameter) if parameter.numel() > _LARGEST_JOINED else None
            kind = _kind(optimizer_of(optim, parameter), parameter)
            members.setdefault((kind, alone), []).append(parameter)
        self._groups = [_Group(optim, parameters) for parameters in members.values()]
        self._optimizers = [optimizer_of(optim, parameter) for parameter in (*trained, *idle)]
        self.parameters = [each for group in self._groups for each in group.parameters]
        self.buffers = list(buffers)
        self.group_count = len(self._groups)

    def is_in_step(self) -> bool:
        """Whether the members of each group have still taken as many steps as each other."""
        return all(
            len(set(map(_kind, group.optimizers, group.parameters))) == 1 for group in self._groups
        )

    def read(self, into: Sequence[Tensor] = ()) -> list[Tensor]:
        """The flat tensors: new ones, or those given."""
        return [
            torch.cat([tensor.detach().reshape(-1) for tensor in home], out=flat)
            for home, flat in itertools.zip_longest(self._homes(), into)
        ]

    def write(self, flats: Sequence[Tensor], steps: int) -> None:
        """Leave everything as `steps` steps of the optimisers themselves would."""
        with torch.no_grad():
            for flat, home in zip(flats, self._homes(), strict=True):
                for tensor, value in zip(home, _pieces(flat, home), strict=True):
                    tensor.copy_(value)
        for state in (state for group in self._groups for state in group.states()):
            if "step" in state:
                state["step"] += steps
        for options in (optimizer.param_groups[0] for optimizer in self._optimizers):
            if options.get("lrd", 1) != 1:
                options["lr"] = float(decayed_rates(options, steps)[-1])

    def rates(self, count: int) -> list[Tensor]:
        """For each group, a row for each of the next `count` steps."""
        tables = []
        for group in self._groups:
            steps = float(group.states()[0].get("step", 0)) + np.arange(1, count + 1)
            table = np.stack(np.broadcast_arrays(steps, *group.update.rates(steps))[1:], axis=1)
            like = group.parameters[0]
            tables.append(torch.from_numpy(table).to(like.dtype).to(like.device))
        return tables

    def values(self, flats: Sequence[Tensor]) -> list[Tensor]:
        """Views shaped like `parameters`, from the first of the flat tensors."""
        pairs = zip(flats, self._groups, strict=False)
        return [piece for flat, group in pairs for piece in _pieces(flat, group.parameters)]

    def buffer_values(self, flats: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(flats[len(flats) - len(self.buffers) :], self.buffers, strict=True)
        return [flat.view(buffer.shape) for flat, buffer in pairs]

    def updated(
        self,
        flats: Sequence[Tensor],
        gradients: Sequence[Tensor],
        buffers: Sequence[Tensor],
        rates: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The flat tensors after a step, and for each group whether its gradient is finite."""
        moments, waiting = iter(flats[self.group_count :]), iter(gradients)
        new_values, finite = [], []
        new_moments: list[Tensor] = []
        for group, value, row in zip(self._groups, flats, rates, strict=False):
            pieces = [clipped(next(waiting), **clip).reshape(-1) for clip in group.clips]
            gradient = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            kept = {name: next(moments) for name in group.moments}
            new_values.append(group.update.apply(value, gradient, kept, row.unbind()))
            new_moments += kept.values()
            finite.append(gradient.sum() * 0 == 0)
        # Joined, so that none is a view of an old tensor that is about to be overwritten.
        copies = [torch.cat([buffer.reshape(-1)]) for buffer in buffers]
        return [*new_values, *new_moments, *copies], finite

    def _homes(self) -> list[list[Tensor]]:
        moments = [
            [state[name] for state in group.states()]
            for group in self._groups
            for name in group.moments
        ]
        values = [group.parameters for group in self._groups]
        return [*values, *moments, *([buffer] for buffer in self.buffers)]


def _pieces(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def _options(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {name: value for name, value in optimizer.param_groups[0].items() if name != "params"}


def _kind(optimizer: torch.optim.Optimizer, parameter: Tensor) -> tuple[Any, ...]:
    step = float(optimizer.state.get(parameter, {}).get("step", 0))
    return type(optimizer), repr(_options(optimizer)), step, parameter.dtype


def _is_plain(option: Any) -> bool:
    if isinstance(option, tuple | list):
        return all(map(_is_plain, option))
    return option is None or isinstance(option, Real | str)
