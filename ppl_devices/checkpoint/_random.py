"""The global generators of torch, a device, NumPy and Python, as plain data and back."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ppl_devices.checkpoint._content import field, table
from ppl_devices.core._errors import warn
from ppl_devices.core._placement import CPU
from ppl_devices.core._random import random_states, set_random_states


def encode_random(devices: Iterable[torch.device]) -> dict[str, Any]:
    """torch's are kept by the type of device, since the next job may get another index."""
    version, words, spare = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    return {
        "torch": {each.type: state for each, state in random_states(devices).items()},
        "python": [version, torch.tensor(words, device=CPU), spare],
        "numpy": _with_lists(numpy),
    }


def restore_random(content: Any, device: torch.device) -> None:
    states = table(content, "torch")
    for each in {CPU, device}:
        try:
            set_random_states({each: states[each.type]} if each.type in states else {})
        except RuntimeError as error:  # Its form belongs to torch, which may change it.
            warn(f"The saved random state of {each} is not restored, so draws will differ: {error}")
    version, words, spare = field(content, "python", list)
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(field(content, "numpy", dict))


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
