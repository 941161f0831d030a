"""Reading a file's content without trusting its form, and the errors of a misfit."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from ppl_devices.checkpoint.errors import CheckpointError
from ppl_devices.core.errors import quoted


class Malformed(Exception):
    """The content is not what its kind prescribes. `decode` reports it."""


def field(content: object, key: str, kind: Any) -> Any:
    if not isinstance(content, dict) or key not in content:
        raise Malformed(f'"{key}" is missing')
    if not isinstance(content[key], kind):
        raise Malformed(f'"{key}" is a {type(content[key]).__name__}')
    return content[key]


def table(content: object, key: str, kind: object = Tensor) -> dict[str, Any]:
    """A field that is a dict with values of one kind."""
    found = field(content, key, dict)
    return {name: field(found, name, kind) for name in found}


def sequence(content: object, key: str, kind: Any) -> tuple[Any, ...]:
    """A field that is a list or tuple with items of one kind."""
    found = tuple(field(content, key, list | tuple))
    require(all(isinstance(item, kind) for item in found), f'"{key}" has an item of another type')
    return found


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Malformed(otherwise)


def misfit(what: str, remedy: str = "Build it as it was built when it was saved.") -> Exception:
    return CheckpointError(
        f"The checkpoint does not fit the object that it is loaded into: {what}. {remedy}"
    )


def require_same(what: str, saved: object, found: object) -> None:
    if saved != found:
        raise misfit(f"{what} is {saved} in the checkpoint, and {found} here")


def require_same_shape(name: str, saved: Iterable[int], found: Iterable[int]) -> None:
    require_same(f'the shape of "{name}"', tuple(saved), tuple(found))


def require_all(what: str, names: Collection[str], among: Collection[str], lacker: str) -> None:
    if lacking := [name for name in names if name not in among]:
        raise misfit(f"{lacker} lacks the {what} {quoted(lacking)}")
