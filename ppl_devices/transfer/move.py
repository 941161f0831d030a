"""`move` and `to_cpu`: plan everything first, then change the stateful objects in one step."""

import functools
import types
from collections.abc import Sequence
from numbers import Number
from typing import Any, TypeVar

import torch

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.transfer import _pyro_adapters  # noqa: F401  (registers them)
from ppl_devices.transfer.adapters import qualified_name
from ppl_devices.transfer.copies import Copier
from ppl_devices.transfer.rewrite import Rewrite, revised
from ppl_devices.transfer.torch_adapters import swap_contents
from ppl_devices.transfer.walk import Node, Walk
from ppl_devices.transfer.wrap import Wrapped, retarget, wrap

T = TypeVar("T")
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)


def to_cpu(obj: T, *, copy: bool = False) -> T:
    """Move `obj` to the CPU, as `DevicePolicy.move` does, ready for NumPy.

    Dtypes are kept. Tensors are detached from autograd so that `.numpy()` works, except for
    parameters, which stay trainable. Every copy has finished when the call returns.
    """
    if _is_host_data(obj):
        return obj
    return move(obj, Placement(CPU), copy=copy, detach=True)


def move(obj: Any, placement: Placement, *, copy: bool = False, detach: bool = False) -> Any:
    """`obj` at `placement`, by the rules that `DevicePolicy.move` states."""
    walk = Walk(obj)
    check_supported(walk)
    if copy:
        _check_copyable(walk)
    grad_enabled = torch.is_grad_enabled()
    # A parameter made in inference mode could never be trained again.
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        moved = _move_walk(walk, placement, copy, detach) if walk.nodes else obj
    if type(obj) is Wrapped and not copy and _is_stateful(walk, obj.__wrapped__):
        return retarget(obj, placement)
    return wrap(moved, placement) if issubclass(type(obj), _FUNCTIONS) else moved


def _is_stateful(walk: Walk, obj: object) -> bool:
    return id(obj) in walk.nodes and walk.nodes[id(obj)].adapter.stateful


def _move_walk(walk: Walk, placement: Placement, copy: bool, detach: bool) -> Any:
    parameters = _owned_parameters(walk)
    twins: dict[int, Any] = Copier(walk, placement, parameters, copy=copy, detach=detach).run()
    stale = [node for node in walk.others if _is_outdated(node, placement)]
    stateful = [node for node in walk.others if node.adapter.stateful]
    if copy:
        stale += stateful + [node for node in walk.others if node.adapter.mutable]
        for node in stateful:
            node.parts = _without_caches(node, node.parts)
        rewrite = Rewrite(walk, twins, stale, placement=placement)
        for node in stateful:
            node.adapter.finish(rewrite.twin(node.value), placement)
        return rewrite.twin(walk.root)

    moves_something = bool(twins or stale)
    swaps = [(n.value, twins.pop(id(n.value))) for n in parameters if id(n.value) in twins]
    in_place = [*stateful, *parameters]
    rewrite = Rewrite(walk, twins, stale + _exposed_containers(walk), set(in_place), placement)
    new_parts = {node: rewrite.new_parts(node) for node in in_place}
    if moves_something or any(_changes(node, parts) for node, parts in new_parts.items()):
        updates = {n: _changes(n, _without_caches(n, parts)) for n, parts in new_parts.items()}
        _commit(swaps, updates, placement)
    else:
        _commit([], {node: {} for node in stateful if node.adapter.always_finishes}, placement)
    return rewrite.twin(walk.root)


def _commit(
    swaps: list[tuple[torch.Tensor, torch.Tensor]],
    updates: dict[Node, dict[Any, Any]],
    placement: Placement,
) -> None:
    """The only step that changes the source. A user's adapter or Ctrl-C may yet interrupt it."""
    swapped, updated = [], []
    try:
        for pair in swaps:
            swap_contents(*pair)
            swapped.append(pair)
        for node, changes in updates.items():
            if changes:
                updated.append(node)
                node.adapter.update(node.value, changes)
        for node in updates:
            node.adapter.finish(node.value, placement)
    except BaseException:
        for pair in swapped:
            swap_contents(*pair)
        for node in updated:
            old = dict(zip(node.keys, node.parts, strict=True))
            node.adapter.update(node.value, {key: old[key] for key in updates[node]})
        raise


def _owned_parameters(walk: Walk) -> set[Node]:
    """The tensors that keep their identity, because optimisers and the store are keyed by it."""
    owners = [node for node in walk.others if node.adapter.owns_parameters]
    return {
        node
        for node in walk.reach(owners, through=lambda adapter: adapter.transparent)
        if isinstance(node.value, torch.nn.Parameter)
        or (
            isinstance(node.value, torch.Tensor) and node.value.requires_grad and node.value.is_leaf
        )
    }


def _exposed_containers(walk: Walk) -> list[Node]:
    """The containers that the caller can edit. They come back new even if nothing in them moves."""
    root = walk.nodes[id(walk.root)]
    if not (root.adapter.mutable or root.adapter.transparent):
        return []
    if len(walk.others) == 1:
        return [root] if root.adapter.mutable else []
    exposed = walk.reach([root], through=lambda adapter: adapter.mutable or adapter.transparent)
    return [node for node in (root, *exposed) if node.adapter.mutable]


def _is_outdated(node: Node, placement: Placement) -> bool:
    """Whether a value names a device, as a wrap does, and it is the wrong one."""
    if node.adapter.stateful:
        return False
    parts = revised(node, node.parts, placement)
    return parts is not node.parts and bool(_changes(node, parts))


def _changes(node: Node, parts: Sequence[object]) -> dict[Any, Any]:
    triples = zip(node.keys, node.parts, parts, strict=True)
    return {key: new for key, old, new in triples if new is not old}


def _without_caches(node: Node, parts: Sequence[object]) -> list[Any]:
    return [
        part if key not in node.adapter.caches else {} if isinstance(part, dict) else None
        for key, part in zip(node.keys, parts, strict=True)
    ]


def _check_copyable(walk: Walk) -> None:
    for node in walk.others:
        if obstacle := node.adapter.copy_obstacle(node.value):
            raise InvalidValueError(
                f"{walk.describe(node)} cannot be copied: {obstacle}. Move it in place, without "
                "copy=True, or copy the values that you need from it."
            )


def _is_host_data(obj: Any) -> bool:
    package = str(type(obj).__module__).partition(".")[0]
    return package in ("numpy", "pandas", "scipy") and not (
        type(obj).__name__ == "ndarray" and obj.dtype == object
    )


def check_supported(walk: Walk) -> None:
    """Refuse an object that the walk cannot see into, as doing nothing would look like success."""
    obj = walk.root
    if obj is None or isinstance(obj, (Number, str, bytes, torch.Size, *_FUNCTIONS)):
        return
    if walk.nodes and not _is_host_data(obj):
        return
    if _is_host_data(obj):
        remedy = "Make a tensor of it with policy.tensor(...)."
    elif qualified_name(type(obj)).startswith("pymc.model."):
        remedy = "A PyMC model needs no moving: policy.sample and policy.find_map place it."
    elif isinstance(obj, type):
        remedy = "Pass an instance, not the class."
    elif hasattr(obj, "__next__") or isinstance(obj, type({}.values()) | type({}.items())):
        remedy = "Move each item as it comes, or pass a list of them."
    else:
        remedy = "Describe the type with ppl_devices.register_type."
    raise UnsupportedTypeError(
        f"Cannot look for tensors in a {type(obj).__name__}: expected a tensor, a container, a "
        f"Pyro or torch object, a function, or an instance with attributes. {remedy}"
    )
