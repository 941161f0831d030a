"""Undoing the caller's autograd and autocast switches, taking gradients, and walking the graph."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.autograd.graph import Node


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    if not torch.is_inference_mode_enabled():
        yield
        return
    # Leaving inference mode also switches on autograd's worker threads, which some devices lack.
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def differentiating() -> Iterator[None]:
    """Turn autograd on, whatever the caller has turned off."""
    with outside_inference_mode(), torch.enable_grad():
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    """Turn autocast off on every device, as half-precision products would change the posterior."""
    with ExitStack() as stack:
        for kind in autocasting_device_types():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def autocasting_device_types() -> list[str]:
    return [kind for kind in _device_types() if torch.is_autocast_enabled(kind)]


@functools.cache
def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return [kind for kind in kinds if torch.amp.is_autocast_available(kind)]


def gradients(
    output: torch.Tensor,
    leaves: Sequence[torch.Tensor],
    *,
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> list[torch.Tensor]:
    """As `torch.autograd.grad`, but with zeros for the leaves that `output` does not depend on."""
    if not output.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    found = torch.autograd.grad(
        output, leaves, retain_graph=retain_graph, create_graph=create_graph, allow_unused=True
    )
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves, strict=True)]


def nodes_behind(
    outputs: Iterable[torch.Tensor], within: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """Each node of the outputs' autograd graph, up to those that are not `within`."""
    seen, waiting = set(), [each.grad_fn for each in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and within(node):
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node
