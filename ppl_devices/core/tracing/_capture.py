"""Replaying a step as a CUDA graph, which launches all its kernels in one call."""

from collections.abc import Callable

import torch


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None] | None:
    """`step` as a CUDA graph; `None` on other devices, or if CUDA refuses.

    `step` must read and write the same tensors at each call. It runs a few times here.
    """
    if device.type != "cuda":
        return None
    try:
        with torch.cuda.device(device):
            # Libraries set themselves up in their first calls, which a capture cannot hold.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    step()
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            # The outer context restores the stream, which a failed capture leaves switched.
            with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side):
                step()
    except RuntimeError:
        return None

    def launch() -> None:
        with torch.cuda.device(device):
            graph.replay()

    return launch
