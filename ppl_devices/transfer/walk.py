"""The one traversal through which `move`, `to_cpu`, `wrap` and `audit` find tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ppl_devices.core.errors import NestingError
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.transfer._containers import WeakReference
from ppl_devices.transfer.adapters import TENSOR, Adapter, Exemption, adapter_for

MAX_DEPTH = 1000
_HOST = Placement(CPU)
_GENERATOR_STATE_NAME = re.compile("rng|generator|random", re.IGNORECASE)


class Node:
    """One distinct object, and the shortest way to it."""

    __slots__ = ("adapter", "key", "keys", "parent", "parts", "value")

    def __init__(self, value: Any, adapter: Adapter, parent: Node | None, key: Any) -> None:
        self.value = value
        self.adapter = adapter
        self.parent = parent
        self.key = key
        self.keys: Sequence[Any] = ()
        self.parts: Sequence[Any] = ()

    def path(self, root_name: str = "") -> str:
        """The expression that reaches this object from the root."""
        steps = []
        node = self
        while node.parent is not None:
            steps.append(node.parent.adapter.label(node.key))
            node = node.parent
        return root_name + "".join(reversed(steps))


class Walk:
    """Everything reachable from `root`, each object once, nearest first. Changes nothing.

    A `shallow` walk lists tensors and stateful objects, but does not look into them. It leaves out
    the tensors that must stay on the host, such as the batch sizes of a `PackedSequence`.
    """

    def __init__(self, root: object, *, shallow: bool = False) -> None:
        self.root = root
        self.nodes: dict[int, Node] = {}
        self.tensors: list[Node] = []
        self.others: list[Node] = []
        self.exemptions: dict[int, Exemption] = {}
        self._later_holders: dict[int, list[Node]] = {}
        self._visit(shallow)
        self._link_weak_references()
        if shallow and self.exemptions:
            self.tensors = [
                n for n in self.tensors if self.exemptions.get(id(n.value)) is not Exemption.HOST
            ]

    def is_shared(self, node: Node) -> bool:
        return id(node.value) in self._later_holders

    def holders(self, nodes: list[Node]) -> list[Node]:
        """The objects that have any of `nodes` as a part, each once."""
        found = dict.fromkeys([node.parent for node in nodes])
        if later := self._later_holders:
            found.update((each, None) for node in nodes for each in later.get(id(node.value), ()))
        return [each for each in found if each is not None]

    def reach(self, starts: Iterable[Node], through: Callable[[Adapter], bool]) -> set[Node]:
        """The parts of `starts`, and the parts of those whose adapters satisfy `through`."""
        found: set[Node] = set()
        pending = list(starts)
        while pending:
            for part in pending.pop().parts:
                node = self.nodes.get(id(part))
                if node is not None and node not in found:
                    found.add(node)
                    if through(node.adapter):
                        pending.append(node)
        return found

    def placement_for(self, node: Node, placement: Placement) -> Placement:
        """Where a tensor belongs: at `placement`, unless torch wants it otherwise."""
        exemption = self.exemptions.get(id(node.value))
        if exemption is Exemption.HOST:
            return _HOST
        return Placement(placement.device) if exemption is Exemption.DTYPE else placement

    def is_parameter(self, node: Node) -> bool:
        """Whether a tensor is known to be one, whatever holds it."""
        exemption = self.exemptions.get(id(node.value))
        return exemption is Exemption.TRAINABLE or isinstance(node.value, torch.nn.Parameter)

    def describe(self, node: Node) -> str:
        return node.path(type(self.root).__name__)

    def _visit(self, shallow: bool) -> None:
        root_type: type = type(self.root)
        root_adapter = adapter_for(root_type)
        if root_adapter is None:
            return
        level = [Node(self.root, root_adapter, None, None)]
        self.nodes[id(self.root)] = level[0]
        for _ in range(MAX_DEPTH + 1):
            tensors = [node for node in level if node.adapter is TENSOR]
            others = [node for node in level if node.adapter is not TENSOR]
            self.tensors += tensors
            self.others += others
            for node in others:
                if not (shallow and node.adapter.stateful):
                    node.keys, node.parts = node.adapter.parts(node.value)
                self.exemptions.update(
                    (id(each), exemption) for each, exemption in node.adapter.exemptions(node.value)
                )
            if not shallow:
                self._open_tensors(tensors)
            level = [child for node in level if node.parts for child in self._children(node)]
            if not level:
                return
        raise NestingError(
            f"This {root_type.__name__} is nested more than {MAX_DEPTH:,} levels deep, along "
            f"{self.describe(level[0])[:60]}... Flatten it, or pass its parts one at a time. "
            "Nothing was changed."
        )

    def _open_tensors(self, nodes: list[Node]) -> None:
        for node in nodes:
            tensor = node.value
            # Most have no parts, and a move of many small tensors is only as quick as this loop.
            if tensor.__dict__ or (tensor.is_leaf and tensor.grad is not None):
                node.keys, node.parts = TENSOR.parts(tensor)
            if tensor.dtype is torch.uint8 and _is_generator_state(node):
                self.exemptions[id(tensor)] = Exemption.HOST

    def _children(self, node: Node) -> list[Node]:
        """New nodes for those of its parts that have not been met before."""
        nodes, children = self.nodes, []
        for key, part in zip(node.keys, node.parts, strict=True):
            part_type: type = type(part)
            if (adapter := adapter_for(part_type)) is None:
                continue
            if (identity := id(part)) in nodes:
                self._later_holders.setdefault(identity, []).append(node)
            else:
                nodes[identity] = child = Node(part, adapter, node, key)
                children.append(child)
        return children

    def _link_weak_references(self) -> None:
        for node in self.others:
            if type(node.adapter) is WeakReference and id(target := node.value()) in self.nodes:
                node.keys, node.parts = ("target",), (target,)
                self._later_holders.setdefault(id(target), []).append(node)


def tensors_held(value: object) -> list[torch.Tensor]:
    """The tensors of a shallow walk, each once."""
    if isinstance(value, torch.Tensor):
        return [value]
    kind: type = type(value)
    return [node.value for node in Walk(value, shallow=True).tensors] if adapter_for(kind) else []


def _is_generator_state(node: Node) -> bool:
    """A generator's state is a plain byte tensor, known only by its name or by its content."""
    tensor = node.value
    if tensor.dim() != 1 or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    key = node.parent.key if type(node.key) is int and node.parent is not None else node.key
    if isinstance(key, str) and _GENERATOR_STATE_NAME.search(key):
        return True
    generator = torch.Generator(CPU)
    if len(tensor) != len(generator.get_state()):
        return False
    try:
        generator.set_state(tensor.contiguous().clone())
    except RuntimeError:
        return False
    return True
