"""The states of torch's global generators, as plain data."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.core.random import RandomStates, random_states


def stored_states(states: RandomStates) -> dict[str, Tensor]:
    return {device.type: state for device, state in states.items()}


def states_from(stored: Mapping[str, Tensor], device: torch.device) -> RandomStates:
    """A device of another kind gets a stream that none of the stored ones has used."""
    return {
        each: stored[each.type].clone() if each.type in stored else _derived(stored.values(), each)
        for each in dict.fromkeys([CPU, device])
    }


def derived_states(device: torch.device) -> RandomStates:
    """New streams that follow from the present ones, which do not move."""
    present = random_states([device])
    return {each: _derived(present.values(), each) for each in present}


def _derived(states: Any, device: torch.device) -> Tensor:
    digest = hashlib.sha256(b"".join(state.numpy().tobytes() for state in states)).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:8])).get_state()
