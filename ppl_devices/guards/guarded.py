"""Putting a guard around a function, or around a module so that it stays a module."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ppl_devices.core.errors import UnsupportedTypeError


def guarded(fn: object, guard: Callable[..., Any], name: str) -> Any:
    """A callable that does `guard(fn, *args, **kwargs)`."""
    if not callable(fn):
        raise UnsupportedTypeError(
            f"{name} takes a function or a module, and found a {type(fn).__name__}. Write "
            f"policy.{name}(fn)(x), not policy.{name}(fn(x))."
        )
    if isinstance(fn, nn.Module):
        return GuardedModule(fn, guard)
    function = _GuardedFunction(guard, fn)
    function._guard_name = name
    return functools.update_wrapper(function, fn, updated=())


class _GuardedFunction(functools.partial[Any]):
    _guard_name = "a guard"

    def __repr__(self) -> str:
        name = getattr(self, "__name__", type(self.args[0]).__name__)
        return f"<{name} under {self._guard_name}>"

    def __get__(self, instance: object, owner: object = None) -> Any:
        """Bind as a function does, so that a guard can decorate a method."""
        return self if instance is None else functools.partial(self, instance)


class GuardedModule(nn.Module):
    """A guarded module. The original is `.module`."""

    def __init__(self, module: nn.Module, guard: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._guard = guard

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self._guard(self.module, *args, **kwargs)
