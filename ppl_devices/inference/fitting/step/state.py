"""What a step changes, as a few flat tensors: parameters, the optimiser's moments, and buffers."""

import itertools
import sys
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from pyro.infer.util import zero_grads
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor

from ppl_devices.checkpoint.optimizers import optimizer_in
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.core.placement import dtype_name
from ppl_devices.core.torch_private import OPTIMIZER_HOOKS
from ppl_devices.inference.fitting.step._updates import (
    UPDATES,
    KeepGradient,
    Update,
    clipped,
    decayed_rates,
)
from ppl_devices.transfer.pyro_private import SUBSAMPLED_ROWS, clip_arguments

# Small parameters share their loops. Joining large ones would only cost a copy.
_LARGEST_JOINED = 4096


def flat_state(
    optim: PyroOptim, parameters: Sequence[Tensor], buffers: Sequence[Tensor]
) -> "FlatState":
    """The optimiser has stepped each parameter. Raises `UntraceableError` if no graph can serve."""
    for parameter in parameters:
        if parameter.dtype not in (torch.float32, torch.float64):
            raise UntraceableError(f"a parameter is {dtype_name(parameter.dtype)}")
        if parameter.grad is not None and parameter.grad.layout is not torch.strided:
            raise UntraceableError("a gradient is sparse")
    if type(optim).__call__ not in (PyroOptim.__call__, PyroLRScheduler.__call__):
        return GradientState(optim, parameters, buffers, type(optim).__name__)
    without_rule = None
    for parameter in parameters:
        optimizer: Any = optimizer_in(optim.optim_objs[parameter])
        name, options = type(optimizer).__name__, _options(optimizer)
        if any(getattr(optimizer, hooks) for hooks in OPTIMIZER_HOOKS):
            raise UntraceableError(f"the optimiser {name} has hooks")
        if type(optimizer) not in UPDATES or not all(map(_is_plain, options.values())):
            without_rule = name
    if without_rule is None:
        return FlatState(optim, parameters, buffers)
    return GradientState(optim, parameters, buffers, without_rule)


class _UpdateGroup:
    """Parameters that one update serves."""

    def __init__(self, optim: PyroOptim, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.optimizers = [optimizer_in(optim.optim_objs[each]) for each in parameters]
        self.clips = [clip_arguments(optim, parameter) for parameter in parameters]
        first = self.optimizers[0]
        self.update: Update = UPDATES[type(first)](first.param_groups[0])
        state = first.state.get(parameters[0], {})
        self.moments = [key for key in state if key != "step" and isinstance(state[key], Tensor)]

    @staticmethod
    def kind(optim: PyroOptim, parameter: Tensor) -> Hashable:
        """Equal for parameters that may share a group."""
        optimizer = optimizer_in(optim.optim_objs[parameter])
        step = float(optimizer.state.get(parameter, {}).get("step", 0))
        return id(type(optimizer)), repr(_options(optimizer)), step, parameter.dtype

    def states(self) -> list[dict[str, Any]]:
        pairs = zip(self.optimizers, self.parameters, strict=True)
        return [optimizer.state.get(parameter, {}) for optimizer, parameter in pairs]


class _GradientGroup(_UpdateGroup):
    def __init__(self, optim: PyroOptim, parameters: list[Tensor]) -> None:
        self.parameters, self.clips = parameters, [{} for _ in parameters]
        self.update, self.moments = KeepGradient({}), ["gradient"]

    @staticmethod
    def kind(optim: PyroOptim, parameter: Tensor) -> Hashable:
        return parameter.dtype

    def states(self) -> list[dict[str, Any]]:
        return [{"gradient": parameter.grad} for parameter in self.parameters]


class FlatState:
    """The flat tensors are each group's values, then each group's moments, then the buffers.

    Args:
        parameters: those that a step uses. Any without a gradient stay out of the flat tensors.
        buffers: other tensors that a step changes in place.

    Attributes:
        most_steps: how many a block may have.
        reason: why the update is no part of the graph, if it is not.
    """

    most_steps, _group_type = sys.maxsize, _UpdateGroup
    reason: str | None = None

    def __init__(
        self, optim: PyroOptim, parameters: Sequence[Tensor], buffers: Sequence[Tensor]
    ) -> None:
        self._optim, self._used = optim, list(parameters)
        members: dict[Hashable, list[Tensor]] = {}
        for parameter in (each for each in parameters if each.grad is not None):
            alone = id(parameter) if parameter.numel() > _LARGEST_JOINED else None
            kind = self._group_type.kind(optim, parameter)
            members.setdefault((kind, alone), []).append(parameter)
        self._groups = [self._group_type(optim, each) for each in members.values()]
        self.parameters = [each for group in self._groups for each in group.parameters]
        self.buffers = list(buffers)
        self.group_count = len(self._groups)

    def is_in_step(self) -> bool:
        """Whether the members of each group have still taken as many steps as each other."""
        kinds = ({group.kind(self._optim, x) for x in group.parameters} for group in self._groups)
        return all(len(each) == 1 for each in kinds)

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
        self._finish_steps(steps)

    def after_step(self, before: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        """What a graph must give for the step that stock SVI has just taken."""
        return self.read()

    def _finish_steps(self, steps: int) -> None:
        for state in (state for group in self._groups for state in group.states()):
            if "step" in state:
                state["step"] += steps
        for parameter in self._used:
            options = optimizer_in(self._optim.optim_objs[parameter]).param_groups[0]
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

    def arguments(self, flats: Sequence[Tensor]) -> list[Tensor]:
        """The first inputs of a recorded step."""
        return [*self.values(flats), *self.buffer_values(flats)]

    def results(self, outputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """A recorded step's loss, gradients, buffers and guards."""
        return parts(outputs, (1, len(self.parameters), len(self.buffers)))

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


class GradientState(FlatState):
    """For an optimiser that has no rule. The gradients take the place of its moments.

    A block has one step, which leaves the values as they were. The optimiser itself then steps.
    """

    most_steps, _group_type = 1, _GradientGroup

    def __init__(
        self, optim: PyroOptim, parameters: Sequence[Tensor], buffers: Sequence[Tensor], name: str
    ) -> None:
        super().__init__(optim, parameters, buffers)
        self.reason = f"the optimiser {name} has no compiled form, and makes each update itself"
        # Pyro notes each step's subsample on a parameter, for optimisers, and a graph would not.
        for parameter in (each for each in parameters if hasattr(each, SUBSAMPLED_ROWS)):
            optimizer = optimizer_in(optim.optim_objs.get(parameter))
            is_torchs = type(optimizer).__module__.startswith("torch.")
            if not is_torchs and getattr(optimizer, "defaults", {}).get("subsample_aware", True):
                raise UntraceableError(f"the optimiser {name} may read each step's subsample")

    def after_step(self, before: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        return self.updated(before, gradients, self.buffers, [x[0] for x in self.rates(1)])[0]

    def _finish_steps(self, steps: int) -> None:
        if steps:
            self._optim(self._used)
            zero_grads(self._used)


def parts(items: Sequence[Tensor], counts: Sequence[int]) -> list[Sequence[Tensor]]:
    """Consecutive parts of these lengths, and the rest."""
    edges = [0, *itertools.accumulate(counts), len(items)]
    return [items[start:end] for start, end in itertools.pairwise(edges)]


def _pieces(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def _options(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {name: value for name, value in optimizer.param_groups[0].items() if name != "params"}


def _is_plain(option: object) -> bool:
    if isinstance(option, tuple | list):
        return all(map(_is_plain, option))
    return option is None or isinstance(option, Real | str)
