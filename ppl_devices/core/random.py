"""Reading, seeding and restoring the global generators."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.placement import CPU, accelerator_devices
from ppl_devices.core.torch_private import DisableTorchFunction, tree_map_only

RandomStates = dict[torch.device, Tensor]


def random_states(devices: Iterable[torch.device]) -> RandomStates:
    """The state of the CPU's generator, and of those of `devices`."""
    others = [each for each in devices if each.type not in ("cpu", "meta")]
    with DisableTorchFunction():  # A wrap would send a state to its device.
        own = {each: torch.get_device_module(each).get_rng_state(each) for each in others}
        return {CPU: torch.get_rng_state(), **own}


def set_random_states(states: RandomStates) -> None:
    with DisableTorchFunction():
        for device, state in states.items():
            if device == CPU:
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def started_devices() -> list[torch.device]:
    """Those whose generators can be read without starting a device that nothing has used."""
    return [
        each
        for each in accelerator_devices()
        if getattr(torch.get_device_module(each), "is_initialized", lambda: True)()
    ]


@contextmanager
def private_randomness(devices: Iterable[torch.device], seed: int) -> Iterator[Callable[[], bool]]:
    """Seed the generators and put them back after. Yields a test of whether they moved."""
    saved = random_states(devices)
    with DisableTorchFunction():
        seeded = {each: torch.Generator(each).manual_seed(seed).get_state() for each in saved}
    try:
        set_random_states(seeded)
        yield lambda: not all(map(torch.equal, seeded.values(), random_states(saved).values()))
    finally:
        set_random_states(saved)


def host_states() -> dict[str, Any]:
    """The states of Python's and NumPy's global generators, as plain data."""
    numpy = tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False))
    return {"python": random.getstate(), "numpy": numpy}


def set_host_states(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put them back afterwards."""
    with private_randomness(started_devices(), seed), ExitStack() as undo:
        undo.callback(set_host_states, host_states())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


def next_seed() -> int:
    """A seed drawn from torch's global generator."""
    return int(torch.randint(2**62, (), device=CPU))


def derived_seed(seed: int, purpose: str) -> int:
    """The seed of a stream that is independent of `seed`'s own, and of other purposes'."""
    return random.Random(f"{seed} {purpose}").getrandbits(62)
