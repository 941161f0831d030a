"""Putting an object's tables back as they were."""

from contextlib import ExitStack
from typing import Any


def remember(undo: ExitStack, table: dict[Any, Any]) -> None:
    """When `undo` unwinds, `table` gets back the entries that it has now."""
    undo.callback(table.update, dict(table))
    undo.callback(table.clear)
