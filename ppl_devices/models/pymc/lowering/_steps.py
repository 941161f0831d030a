"""The steps of a lowered graph, and how derivatives are kept out of what a switch discards.

A switch sends a zero back to the branch that it discards. If a step in that branch has no finite
slope there, as a square root has none at zero, the chain rule turns the zero into NaN. So the
elementwise steps that feed a switch are put in groups, and where a group's result gets a zero, a
NaN that comes out of the group is dropped. No value is read, so this is the same on every device
and in a recording.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

# "steep" and "gentle" steps are elementwise, and only a steep one may lack a finite slope.
Role = Literal["steep", "gentle", "switch", "other"]


@dataclass(frozen=True)
class Slot:
    """Stands for the result of an earlier step, or for an input."""

    index: int


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    slot: int
    role: Role = "other"
    shape: tuple[int, ...] | None = None  # `None` if it can change between calls.
    is_real: bool = True


def slots_in(arguments: Sequence[Any]) -> set[int]:
    return {argument.index for argument in arguments if type(argument) is Slot}


def with_shielded_branches(steps: Sequence[Step], results: Collection[int]) -> list[Step]:
    groups, shielded = _groups(steps, results)
    spare = map(Slot, itertools.count(-1, -1))
    shields = {groups[slot]: next(spare) for slot in shielded}
    new_steps = [Step(_Shield, (), shield.index) for shield in shields.values()]
    for step in steps:
        group = groups.get(step.slot, -1)
        if step.slot in shielded:
            entering = [
                position
                for position, argument in enumerate(step.arguments)
                if type(argument) is Slot and groups.get(argument.index) != group
            ]
            function = functools.partial(_Shield.enter, step.function, entering)
            step = step._replace(function=function, arguments=(shields[group], *step.arguments))
        if step.slot in shields:
            function = functools.partial(_Shield.leave, step.function)
            step = step._replace(function=function, arguments=(shields[group], *step.arguments))
        new_steps.append(step)
    return new_steps


def _groups(steps: Sequence[Step], results: Collection[int]) -> tuple[dict[int, int], set[int]]:
    """The last step of each step's group, and the steps from which a steep one is reached in it."""
    readers: dict[int, list[Step]] = defaultdict(list)  # Only those that send a derivative back.
    discardable: set[int] = set()
    groups: dict[int, int] = {}
    shielded: set[int] = set()
    for step in reversed(steps):
        own = readers[step.slot]
        if not step.is_real or not (own or step.slot in results):
            continue
        for index in slots_in(step.arguments):
            readers[index].append(step)
        if step.slot in results or any(
            reader.role != "switch" and reader.slot not in discardable for reader in own
        ):
            continue
        discardable.add(step.slot)
        if step.role not in ("steep", "gentle"):
            continue
        theirs = {groups.get(r.slot) if r.shape == step.shape else None for r in own}
        joined = theirs.pop() if len(theirs) == 1 and step.shape is not None else None
        groups[step.slot] = step.slot if joined is None else joined
        if step.role == "steep" or (joined is not None and any(r.slot in shielded for r in own)):
            shielded.add(step.slot)
    return groups, shielded


class _Shield:
    """What the steps of one group share in one call."""

    def __init__(self) -> None:
        self._is_discarded: Tensor | None = None

    @staticmethod
    def enter(
        function: Callable[..., Tensor], entering: list[int], shield: "_Shield", *arguments: Any
    ) -> Tensor:
        given = list(arguments)
        for position in entering:
            if given[position].requires_grad:
                # Expanded, so that a NaN is dropped before it is summed with the other entries.
                shape = np.broadcast_shapes(*(a.shape for a in given if isinstance(a, Tensor)))
                given[position] = given[position].expand(shape)
                given[position].register_hook(shield._drop)
        return function(*given)

    @staticmethod
    def leave(function: Callable[..., Tensor], shield: "_Shield", *arguments: Any) -> Tensor:
        result = function(*arguments)
        if result.requires_grad:
            # A view, since a second derivative sends NaN to the result itself, through its slope.
            result = result.view_as(result)
            result.register_hook(shield._note)
        return result

    def _note(self, cotangent: Tensor | None) -> None:
        if cotangent is not None:
            self._is_discarded = cotangent == 0

    def _drop(self, cotangent: Tensor | None) -> Tensor | None:
        # A zero that arose by chance has second derivatives, so finite entries are left alone.
        if cotangent is None or self._is_discarded is None:
            return None
        return torch.where(self._is_discarded & cotangent.isnan(), 0.0, cotangent)
