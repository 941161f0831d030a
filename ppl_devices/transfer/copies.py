"""Makes the new tensors for a move, and changes none of the old."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ppl_devices.core.errors import PlacementError
from ppl_devices.core.memory import OutOfMemoryError, format_bytes, is_out_of_memory
from ppl_devices.core.operations import without_broadcast
from ppl_devices.core.placement import Placement, check_dtype_fits, has_float64
from ppl_devices.core.staging import copy_to, has_link, packed_copies
from ppl_devices.core.torch_private import base_of, stored_count
from ppl_devices.transfer.adapters import as_leaf_like
from ppl_devices.transfer.walk import Node, Walk


def copy_data(
    tensor: torch.Tensor, placement: Placement, *, non_blocking: bool = False
) -> torch.Tensor:
    """A differentiable copy at `placement`, in which a broadcast is still a broadcast."""
    dtype = placement.dtype_for(tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.to(placement.device, dtype, copy=True)
    # Each element of a trainable leaf has a gradient of its own, even where they share memory.
    if 0 not in tensor.stride() or (tensor.requires_grad and tensor.is_leaf):
        return copy_to(tensor, placement.device, dtype, non_blocking=non_blocking)
    compact = without_broadcast(tensor)
    return copy_to(compact, placement.device, dtype, non_blocking=non_blocking).expand(tensor.shape)


class Copier:
    """Decides which tensors of a walk need a twin, and makes them all or none.

    Args:
        parameters: trainable leaves that a stateful object owns.
        copy: also duplicate the tensors that are already in place.
        detach: cut everything but parameters off from autograd.
    """

    def __init__(
        self, walk: Walk, placement: Placement, parameters: set[Node], *, copy: bool, detach: bool
    ) -> None:
        self._walk = walk
        self._placement = placement
        self._parameters = parameters
        self._copy = copy
        self._detach = detach
        # A non-blocking copy to the host lands in pinned memory, which is slow to get, never given
        # back and unreadable after a fork. On MPS it may outlive its source.
        self._non_blocking = has_link(placement.device)
        self._twins: dict[int, torch.Tensor] = {}
        self._bases: dict[Node, Node] = {}
        self._copied = False

    def run(self) -> dict[int, torch.Tensor]:
        """The twins, by the id of the original. Every copy has finished."""
        nodes = self._without_unwanted_gradients() if self._detach else self._walk.tensors
        self._check_dtypes(nodes)
        self._find_bases(nodes)
        # Bases go first, so that their views can be views again.
        views = list(self._bases)
        bases = [node for node in nodes if node not in self._bases] if views else nodes
        for group, make in ((self._pack(bases), self._twin), (views, self._view_twin)):
            for node in group:
                try:
                    if (twin := make(node)) is not None:
                        self._twins[id(node.value)] = twin
                except (RuntimeError, MemoryError, TypeError) as error:
                    twin = None  # The traceback would keep this frame's tensors on the device.
                    self._twins.clear()
                    raise self._failure(node, nodes, error) from error.with_traceback(None)
        if self._copied and self._non_blocking:
            torch.accelerator.synchronize(self._placement.device)
        return self._twins

    def _pack(self, nodes: list[Node]) -> list[Node]:
        """Copy the small tensors together. Gives the nodes whose twins are still to be finished."""
        tensors = [node.value for node in nodes]
        special = [each for each in tensors if each.requires_grad or type(each) is not torch.Tensor]
        left_out = {*self._walk.exemptions}
        if not self._detach:
            left_out.update(id(each) for each in special if not each.is_leaf)
        if left_out:
            tensors = [each for each in tensors if id(each) not in left_out]
        self._twins = packed_copies(tensors, self._placement)
        self._copied = bool(self._twins)
        if len(self._twins) == len(nodes) and not special:
            return []
        finished = self._twins.keys() - map(id, special)
        return [node for node in nodes if id(node.value) not in finished]

    def _twin(self, node: Node) -> torch.Tensor | None:
        tensor = node.value
        target = self._walk.placement_for(node, self._placement)
        detach = self._detach and self._loses_history(node)
        if (packed := self._twins.get(id(tensor))) is not None:
            return packed if detach else as_leaf_like(packed, tensor)
        if target.holds(tensor) and not self._copy:
            changes = detach and (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
            return tensor.detach().resolve_conj().resolve_neg() if changes else None
        if type(tensor) is not torch.Tensor and is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(tensor.requires_grad, target.device, target.dtype_for(tensor.dtype))
        self._copied = True
        non_blocking = self._non_blocking and target.device == self._placement.device
        if detach:
            return copy_data(tensor.detach(), target).resolve_conj().resolve_neg()
        if not tensor.is_leaf or (type(tensor) is torch.Tensor and not tensor.requires_grad):
            return copy_data(tensor, target, non_blocking=non_blocking)
        return as_leaf_like(copy_data(tensor.detach(), target, non_blocking=non_blocking), tensor)

    def _find_bases(self, nodes: list[Node]) -> None:
        """For each view, the tensor of this walk that spans all of its memory, if there is one."""
        families: dict[int, list[Node]] = {}
        for node in nodes:
            if (owner := base_of(node.value)) is not None:
                families.setdefault(id(owner), []).append(node)
        for key, views in families.items():
            base = self._walk.nodes.get(key) or next(
                (n for n in views if _spans_memory(n.value)), None
            )
            if base is not None:
                self._bases.update(
                    (n, base) for n in views if n is not base and n not in self._parameters
                )

    def _view_twin(self, node: Node) -> torch.Tensor | None:
        view, base = node.value, self._bases[node].value
        twin = self._twins.get(id(base))
        follows_parameter = self._bases[node] in self._parameters and not view.is_leaf
        if follows_parameter and twin is None:
            return None
        if twin is None or not _is_plain_view(view, base, twin):
            return self._twin(node)
        if not view.requires_grad or (self._detach and not follows_parameter):
            twin = twin.detach() if twin.requires_grad else twin
        offset = view.storage_offset() - base.storage_offset() + twin.storage_offset()
        return twin.as_strided(view.shape, view.stride(), offset)

    def _loses_history(self, node: Node) -> bool:
        return node not in self._parameters and not self._walk.is_parameter(node)

    def _without_unwanted_gradients(self) -> list[Node]:
        """A detached tensor has no gradient, so do not copy one only to drop it."""
        unwanted = set()
        for node in self._walk.tensors:
            if "grad" in node.keys and self._loses_history(node):
                gradient = self._walk.nodes[id(node.parts[-1])]
                node.keys, node.parts = node.keys[:-1], node.parts[:-1]
                if not self._walk.is_shared(gradient):
                    unwanted.add(gradient)
        return [node for node in self._walk.tensors if node not in unwanted]

    def _check_dtypes(self, nodes: list[Node]) -> None:
        if not has_float64(self._placement.device):
            for node in nodes:
                target = self._walk.placement_for(node, self._placement)
                dtype = target.dtype_for(node.value.dtype)
                check_dtype_fits(dtype, target.device, self._walk.describe(node))

    def _failure(self, failed: Node, nodes: list[Node], error: Exception) -> Exception:
        where, placement = self._walk.describe(failed), self._placement
        if not is_out_of_memory(error):
            return PlacementError(
                f"{where} could not be copied from {failed.value.device} to {placement}, so "
                f"nothing was moved. Remove or replace it. torch said: {error}"
            )
        needed = sum(
            _bytes_at(node.value, placement)
            for node in nodes
            if self._copy or not placement.holds(node.value)
        )
        return OutOfMemoryError(
            f"{placement.device} ran out of memory at {where}, so nothing was moved. The whole "
            f"move needs about {format_bytes(needed)}. Free memory on the device, move less at a "
            "time, or use a policy with a smaller dtype."
        )


def _is_plain_view(view: torch.Tensor, base: torch.Tensor, twin: torch.Tensor) -> bool:
    """Whether the same strides and offset pick the same elements out of `twin`."""
    return (
        type(view) is torch.Tensor
        and view.layout is base.layout is torch.strided
        and view.dtype is base.dtype
        and not (view.requires_grad and (view.is_leaf or not base.requires_grad))
        and not (view.is_conj() or view.is_neg() or base.is_conj() or base.is_neg())
        and base.stride() == twin.stride()
        and view.untyped_storage() is base.untyped_storage()
        and _spans_memory(base)
    )


def _spans_memory(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return (
        tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.permute(order).is_contiguous()
    )


def _bytes_at(tensor: torch.Tensor, placement: Placement) -> int:
    itemsize = placement.dtype_for(tensor.dtype).itemsize
    if tensor.layout is not torch.strided:
        return stored_count(tensor) * (itemsize + 8)
    stored = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(stored).numel() * itemsize
