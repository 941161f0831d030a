"""Keeping what one call changes for the whole process away from other threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced_in_this_thread(
    owner: type, name: str, replacement: Callable[..., Any]
) -> Iterator[None]:
    """Replace a static or class method. Calls from other threads still reach the original."""
    original, declared = getattr(owner, name), vars(owner).get(name)
    thread = threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, staticmethod(dispatch))
    try:
        yield
    finally:
        if declared is None:
            delattr(owner, name)
        else:
            setattr(owner, name, declared)
