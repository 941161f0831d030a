"""The global generators of torch, a device, NumPy and Python, as plain data and back."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppl_devices.checkpoint._content import field, table
from ppl_devices.core.errors import warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.random import (
    RandomStates,
    host_states,
    random_states,
    set_host_states,
    set_random_states,
)


def encode_states(states: RandomStates) -> dict[str, Tensor]:
    """By the type of device, since the next job may get another index."""
    return {device.type: state for device, state in states.items()}


def decode_states(stored: Mapping[str, Tensor], device: torch.device) -> RandomStates:
    """A device of another kind gets a stream that none of the stored ones has used."""
    return {
        each: stored[each.type].clone() if each.type in stored else _derived(stored.values(), each)
        for each in dict.fromkeys([CPU, device])
    }


def derived_states(device: torch.device) -> RandomStates:
    """New streams that follow from the present ones, which do not move."""
    present = random_states([device])
    return {each: _derived(present.values(), each) for each in present}


def _derived(states: Iterable[Tensor], device: torch.device) -> Tensor:
    digest = hashlib.sha256(b"".join(state.numpy().tobytes() for state in states)).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:8])).get_state()


def encode_random(devices: Iterable[torch.device]) -> dict[str, Any]:
    host = host_states()
    version, words, spare = host["python"]
    return {
        "torch": encode_states(random_states(devices)),
        "python": [version, torch.tensor(words, device=CPU), spare],
        "numpy": host["numpy"],
    }


def restore_random(content: object, device: torch.device) -> None:
    states = table(content, "torch")
    for each in {CPU, device}:
        try:
            set_random_states({each: states[each.type]} if each.type in states else {})
        except RuntimeError as error:  # Its form belongs to torch, which may change it.
            warn(f"The saved random state of {each} is not restored, so draws will differ: {error}")
    version, words, spare = field(content, "python", list)
    python = version, tuple(words.tolist()), spare
    set_host_states({"python": python, "numpy": field(content, "numpy", dict)})
