"""Calling a function so that the backward pass recomputes its activations."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ppl_devices.core.placement import CPU
from ppl_devices.core.random import random_states, set_random_states
from ppl_devices.core.torch_private import (
    DisableTorchFunction,
    function_modes,
    pop_function_mode,
    push_function_mode,
)


def recomputed(call: Callable[[], Any], inputs: Sequence[Tensor], device: torch.device) -> Any:
    """`call()`, which reads `inputs`, and draws random numbers on their devices or on `device`."""
    with DisableTorchFunction():
        # `checkpoint` refuses to repeat the call if one of its own arguments has been written to.
        watched = [tensor.detach() for tensor in inputs if not tensor.is_inference()]
        devices = {CPU, device, *(tensor.device for tensor in inputs)} - {torch.device("meta")}
    repeatable = _Repeatable(call, devices)
    output = checkpoint(repeatable, *watched, use_reentrant=False, preserve_rng_state=False)
    if repeatable.errors:
        raise repeatable.errors.pop()
    return output


class _Repeatable:
    """Repeats a call with the first one's random numbers, under the same wrap or guard."""

    def __init__(self, call: Callable[[], Any], devices: Iterable[torch.device]) -> None:
        self._call, self._has_run = call, False
        self._modes = function_modes()
        self._random_states = random_states(devices)
        self.errors: list[BaseException] = []

    def __call__(self, *_: Tensor) -> Any:
        if self._has_run:
            return self._repeat()
        self._has_run = True
        try:
            return self._call()
        except BaseException as error:
            # An error that passes through torch 2.11's `checkpoint` leaves its hooks in force.
            self.errors.append(error)
            return None

    def _repeat(self) -> Any:
        with ExitStack() as undo:
            undo.callback(set_random_states, random_states(self._random_states))
            set_random_states(self._random_states)
            active = function_modes()
            for mode in self._modes:
                if mode not in active:
                    push_function_mode(mode)
                    undo.callback(pop_function_mode)
            return self._call()
