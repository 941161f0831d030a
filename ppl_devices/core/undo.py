"""Putting an object's tables back as they were."""

from contextlib import ExitStack
from typing import Any


def remember(undo: ExitStack, *tables: dict[Any, Any]) -> None:
    """When `undo` unwinds, each table gets back the entries that it has now."""
    for table in tables:
        undo.callback(table.update, dict(table))
        undo.callback(table.clear)


def remember_attributes(undo: ExitStack, *objects: object) -> None:
    """Likewise for the attributes of objects, and for the entries of those that are dicts."""
    for attributes in map(vars, objects):
        remember(undo, attributes, *(x for x in attributes.values() if isinstance(x, dict)))
