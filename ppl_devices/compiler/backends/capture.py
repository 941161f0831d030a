"""Replaying a step as a CUDA graph, which launches all its kernels in one call."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ppl_devices.core.torch_private import end_graph_allocation, release_graph_pool

Step = Callable[[], None]

_ONE_AT_A_TIME = threading.Lock()
# After a capture that CUDA broke off, torch's allocator of pinned memory still points at the graph.
_BROKEN_GRAPHS: list[torch.cuda.CUDAGraph] = []


@dataclass(frozen=True)
class _Launch:
    graph: torch.cuda.CUDAGraph
    device: torch.device
    step: Step  # A graph holds only addresses. This keeps the tensors and kernels at them alive.

    def __call__(self) -> None:
        with torch.cuda.device(self.device):
            self.graph.replay()


def capture(step: Step, device: torch.device) -> Step | None:
    """`step` as a CUDA graph; `None` on other devices, or if CUDA refuses.

    `step` must read and write the same tensors at each call, and hold on to them. It runs a few
    times here.
    """
    if device.type != "cuda":
        return None
    with _ONE_AT_A_TIME, torch.cuda.device(device):
        side, current = _side_stream(device), torch.cuda.current_stream()
        side.wait_stream(current)
        try:
            # This context also restores the stream that a failed capture leaves switched.
            with torch.cuda.stream(side):
                step()  # Libraries set themselves up in their first calls.
                step()
                if _waits_for_the_device(step):
                    return None
                return _Launch(_recorded(step, side), device, step)
        except RuntimeError:
            return None
        finally:
            current.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps up to 32 MiB for every stream that it meets."""
    return torch.cuda.Stream(device)


def _waits_for_the_device(step: Step) -> bool:
    """A wait would break a capture off. torch can report its own waits, but not its libraries'."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("synchronizing CUDA operation" in str(each.message) for each in caught)


def _recorded(step: Step, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph, pool, collects = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), gc.isenabled()
    gc.disable()  # Freeing an older graph would break this capture off.
    try:
        # In torch 2.13, freeing any graph frees the cuBLAS workspace of its stream, which the
        # others would go on writing to. Freed now, it is made anew in this graph's own pool.
        _capture_and_free(stream)
        # A DataLoader's thread and NCCL's call CUDA meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            step()
    except BaseException:
        _clean_up(graph, pool, stream)
        raise
    finally:
        if collects:
            gc.enable()
    return graph


def _clean_up(
    graph: torch.cuda.CUDAGraph, pool: tuple[int, int], stream: torch.cuda.Stream
) -> None:
    """When CUDA breaks a capture off, torch 2.11 leaves its allocator and its generator capturing.

    The one would never give memory back, and the other would refuse every later draw.
    """
    with contextlib.suppress(RuntimeError):  # If torch has seen to it.
        end_graph_allocation(stream.device_index, pool)
        _BROKEN_GRAPHS.append(graph)
        release_graph_pool(stream.device_index, pool)
    _capture_and_free(stream)  # Only the end of a sound capture resets the generator.


def _capture_and_free(stream: torch.cuda.Stream) -> None:
    trivial = torch.cuda.CUDAGraph()
    with torch.cuda.graph(trivial, None, stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)
    trivial.reset()
