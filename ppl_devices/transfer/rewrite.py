"""Rebuilds the objects that hold replaced tensors. An object's replacement is called its twin."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

import torch

from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.placement import Placement
from ppl_devices.transfer.adapters import Adapter
from ppl_devices.transfer.remembered import stale_settings
from ppl_devices.transfer.walk import Node, Walk


class Rewrite:
    """Builds a twin of every value that holds, however deeply, something that was replaced.

    Args:
        walk: the objects.
        twins: the new tensors, by the id of the old. The twins of other objects are added.
        stale: other nodes that need a twin, whatever they hold.
        in_place: nodes that keep their identity, so that a change stops at them.
        placement: if given, adapters may revise the parts for it.
    """

    def __init__(
        self,
        walk: Walk,
        twins: dict[int, Any],
        stale: Iterable[Node] = (),
        in_place: Set[Node] = frozenset(),
        placement: Placement | None = None,
    ) -> None:
        self._walk = walk
        self._twins = twins
        self._placement = placement
        self._build(self._affected(stale, in_place))

    def twin(self, obj: object) -> Any:
        return self._twins.get(id(obj), obj)

    def new_parts(self, node: Node) -> Sequence[Any]:
        parts = list(map(self._twins.get, map(id, node.parts), node.parts))
        return parts if self._placement is None else revised(node, parts, self._placement)

    def _affected(self, stale: Iterable[Node], in_place: Set[Node]) -> dict[Node, None]:
        """The nodes to rebuild. A replaced tensor is among them only if it has parts of its own."""
        walk = self._walk
        affected = dict.fromkeys(stale)
        level = [*affected, *map(walk.nodes.__getitem__, self._twins)]
        affected.update((node, None) for node in level if node.parts)
        while level:
            level = [n for n in walk.holders(level) if n not in affected and n not in in_place]
            affected.update(dict.fromkeys(level))
        return affected

    def _build(self, affected: dict[Node, None]) -> None:
        twins = self._twins
        missing = set()
        for node in affected:
            if id(node.value) not in twins:
                if (blank := self._blank(node)) is None:
                    missing.add(id(node.value))
                else:
                    twins[id(node.value)] = blank
        pending = list(self._parts_first(affected))
        while pending:
            # Only in a cycle does a node have to wait, for an immutable one above it.
            waiting = []
            for node in pending:
                if missing and not missing.isdisjoint(map(id, node.parts)):
                    waiting.append(node)
                    continue
                key = id(node.value)
                parts = self.new_parts(node)
                twins[key] = node.adapter.build(node.value, twins.get(key), node.keys, parts)
                missing.discard(key)
            if len(waiting) == len(pending):
                raise UnsupportedTypeError(
                    f"{self._walk.describe(waiting[0])} is part of a cycle of objects that can "
                    "only be rebuilt from finished parts. Register one of their types with "
                    "`update=` in place of `rebuild=`."
                )
            pending = waiting

    def _blank(self, node: Node) -> Any:
        try:
            return node.adapter.blank(node.value)
        except TypeError as error:
            raise UnsupportedTypeError(
                f"{self._walk.describe(node)} is a {type(node.value).__name__}, of which no second "
                "one can be made. Say how with ppl_devices.register_type."
            ) from error

    def _parts_first(self, affected: dict[Node, None]) -> Iterator[Node]:
        nodes = self._walk.nodes
        unseen = {id(node.value) for node in affected}
        for start in affected:
            if id(start.value) not in unseen:
                continue
            unseen.remove(id(start.value))
            stack = [(start, filter(unseen.__contains__, map(id, start.parts)))]
            while stack:
                if (key := next(stack[-1][1], None)) is None:
                    yield stack.pop()[0]
                else:
                    unseen.remove(key)
                    part = nodes[key]
                    stack.append((part, filter(unseen.__contains__, map(id, part.parts))))


def revised(node: Node, parts: Sequence[object], placement: Placement) -> Sequence[Any]:
    """An object's `parts`, with those changed that would keep it from working at `placement`."""
    settings = stale_settings(node, placement)
    if not settings and type(node.adapter).revise is Adapter.revise:
        return parts
    named = dict(zip(node.keys, parts, strict=True)) | settings
    node.adapter.revise(node.value, named, placement)
    return list(named.values())


def replace_tensors(walk: Walk, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The root of a shallow walk with each tensor converted. Rebuilds only what it must."""
    twins = {
        id(node.value): twin
        for node in walk.tensors
        if (twin := convert(node.value)) is not node.value
    }
    return Rewrite(walk, twins).twin(walk.root) if twins else walk.root


def map_tensors(value: object, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` with each tensor converted. Modules and other stateful objects are left alone."""
    return replace_tensors(Walk(value, shallow=True), convert)
