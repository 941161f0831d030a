"""The global generators of torch, a device, NumPy and Python, as plain data and back."""

from collections.abc import Iterable
from typing import Any

import torch

from ppl_devices.checkpoint._content import field, table
from ppl_devices.core.errors import warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.random import host_states, random_states, set_host_states, set_random_states


def encode_random(devices: Iterable[torch.device]) -> dict[str, Any]:
    """torch's are kept by the type of device, since the next job may get another index."""
    host = host_states()
    version, words, spare = host["python"]
    return {
        "torch": {each.type: state for each, state in random_states(devices).items()},
        "python": [version, torch.tensor(words, device=CPU), spare],
        "numpy": host["numpy"],
    }


def restore_random(content: Any, device: torch.device) -> None:
    states = table(content, "torch")
    for each in {CPU, device}:
        try:
            set_random_states({each: states[each.type]} if each.type in states else {})
        except RuntimeError as error:  # Its form belongs to torch, which may change it.
            warn(f"The saved random state of {each} is not restored, so draws will differ: {error}")
    version, words, spare = field(content, "python", list)
    python = version, tuple(words.tolist()), spare
    set_host_states({"python": python, "numpy": field(content, "numpy", dict)})
