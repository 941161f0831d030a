"""Keeping what one call changes for the whole process away from other threads."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_turn = threading.RLock()


def one_at_a_time(call: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make threads take turns at the calls that run a model.

    A process has only one handler stack, parameter store, validation switch, default dtype and set
    of generators. Two calls that overlapped would each put back what the other had set.
    """

    @functools.wraps(call)
    def in_turn(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with _turn:
            return call(*args, **kwargs)

    return in_turn


def _free_turn() -> None:
    """A forked process lacks the thread whose turn it was."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_turn)


@contextmanager
def replaced_in_this_thread(
    owner: type, name: str, replacement: Callable[..., Any]
) -> Iterator[None]:
    """Replace a static or class method. Calls from other threads still reach the original."""
    original, declared = getattr(owner, name), vars(owner).get(name)
    thread = threading.get_ident()

    def dispatch(*args: object, **kwargs: object) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, staticmethod(dispatch))
    try:
        yield
    finally:
        if declared is None:
            delattr(owner, name)
        else:
            setattr(owner, name, declared)
