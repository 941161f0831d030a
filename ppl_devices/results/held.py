"""What a result refers to but does not own, such as its model."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class Held(Generic[T]):
    """A reference that copies share, that moves do not follow, and that pickles as empty."""

    def __init__(self, value: T | None = None) -> None:
        self._get = lambda: value  # The walk does not look into functions.

    def get(self) -> T | None:
        return self._get()

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, ()

    def __deepcopy__(self, memo: Any) -> Self:
        return self
