"""These tests are of what only CUDA has. `make gpu-check` runs them."""

import contextlib
import gc
import os

import pytest
import torch

from ppl_devices import DevicePolicy


@pytest.fixture(scope="session", autouse=True)
def needs_cuda(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def compiled(device):
    return DevicePolicy(device, compile=True)


@pytest.fixture
def keep_busy():
    """Queues about a fifth of a second of work, so that what follows it has to wait its turn."""
    yield lambda: torch.cuda._sleep(400_000_000)
    torch.cuda.synchronize()


@pytest.fixture
def whole_card(device):
    """Its free bytes."""
    if int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1")) > 1:
        pytest.skip("would take the memory of the other workers; run it without -n")
    _release()
    yield torch.cuda.mem_get_info(device)[0]
    _release()


@pytest.fixture
def only_room_for(device, whole_card):
    """A context in which the card itself is full, but for so many bytes."""

    @contextlib.contextmanager
    def filled(nbytes):
        _release()
        free, _ = torch.cuda.mem_get_info(device)
        ballast = [torch.empty(free - nbytes, dtype=torch.uint8, device=device)]
        try:
            yield
        finally:
            ballast.clear()

    return filled


def _release():
    gc.collect()
    torch.cuda.empty_cache()
