"""Constraints as plain data. They are rebuilt from fixed tables, never by importing a name."""

from typing import Any, NoReturn

from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import transform_to
from torch.distributions.constraints import Constraint

from ppl_devices.checkpoint._content import field, require, require_same
from ppl_devices.checkpoint.errors import CheckpointError

_CONSTANTS = {
    name: getattr(constraints, name)
    for name in (
        *("real", "simplex", "sphere", "boolean", "integer", "one_hot", "square", "symmetric"),
        *("corr_cholesky", "corr_matrix", "lower_cholesky", "lower_triangular"),
        *("unit_lower_cholesky", "softplus_lower_cholesky", "softplus_positive"),
        *("positive_definite", "positive_semidefinite"),
        *("ordered_vector", "positive_ordered_vector"),
    )
}
_BOUNDS = ("lower_bound", "upper_bound")
# The class, and the attributes that are its arguments.
_FAMILIES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "greater_than": (constraints.greater_than, _BOUNDS[:1]),
    "greater_than_eq": (constraints.greater_than_eq, _BOUNDS[:1]),
    "less_than": (constraints.less_than, _BOUNDS[1:]),
    "interval": (constraints.interval, _BOUNDS),
    "half_open_interval": (constraints.half_open_interval, _BOUNDS),
    "integer_interval": (constraints.integer_interval, _BOUNDS),
    "integer_greater_than": (type(constraints.positive_integer), _BOUNDS[:1]),
    "multinomial": (constraints.multinomial, _BOUNDS[1:]),
    "independent": (constraints.independent, ("base_constraint", "reinterpreted_batch_ndims")),
    "cat": (constraints.cat, ("cseq", "dim", "lengths")),
    "stack": (constraints.stack, ("cseq", "dim")),
}
_NAMES = {type(each): name for name, each in _CONSTANTS.items()} | {
    cls: name for name, (cls, _) in _FAMILIES.items()
}
_WELL_KNOWN = (
    *(constraints.positive, constraints.nonnegative),
    *(constraints.unit_interval, constraints.real_vector),
)


class UsersConstraint(Constraint):
    """Holds the place of a constraint whose class is the user's, until their code supplies it."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description

    def __repr__(self) -> str:
        return outline(self)


@transform_to.register(UsersConstraint)
def _refuse(constraint: UsersConstraint) -> NoReturn:
    raise CheckpointError(
        f"A loaded parameter has the constraint {constraint}, and a checkpoint stores no code. "
        "Declare it once, as pyro.param(name, initial, constraint=...), or load into= the guide."
    )


def encode_constraint(constraint: Constraint) -> dict[str, Any]:
    if isinstance(constraint, UsersConstraint):
        return constraint.description
    name = _NAMES.get(type(constraint))
    if name is None:
        return {"name": "custom", "class": type(constraint).__name__}
    arguments = _FAMILIES[name][1] if name in _FAMILIES else ()
    return {"name": name} | {key: _encode_argument(getattr(constraint, key)) for key in arguments}


def decode_constraint(content: dict[str, Any]) -> Constraint:
    name = field(content, "name", str)
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    if name == "custom":
        field(content, "class", str)
        return UsersConstraint(content)
    require(name in _FAMILIES, f'the constraint "{name}" is unknown')
    cls, keys = _FAMILIES[name]
    kinds = Tensor | float | int | dict | list
    constraint = cls(*(_decode_argument(field(content, key, kinds)) for key in keys))
    parts = _parts(constraint)
    if any(isinstance(part, UsersConstraint) for part in parts):
        return UsersConstraint(content)
    if has_tensors(content):
        return constraint
    return next((each for each in _WELL_KNOWN if encode_constraint(each) == content), constraint)


def reconciled(name: str, saved: Constraint, declared: Constraint) -> Constraint:
    """The constraint of a loaded parameter. Bounds are the saved ones, which it was fitted in."""
    require_same(f'the constraint of "{name}"', outline(saved), outline(declared))
    return declared if isinstance(saved, UsersConstraint) else saved


def outline(constraint: Constraint) -> str:
    """The kind of a constraint, without its numbers."""
    return _outline(encode_constraint(constraint))


def has_tensors(content: object) -> bool:
    if isinstance(content, dict | list):
        return any(map(has_tensors, content.values() if isinstance(content, dict) else content))
    return isinstance(content, Tensor)


def _outline(content: dict[str, Any]) -> str:
    if content["name"] == "independent":
        return _outline(content["base_constraint"])
    parts = ", ".join(map(_outline, content.get("cseq", ())))
    return str(content.get("class", content["name"])) + (parts and f"({parts})")


def _parts(constraint: Constraint) -> list[Any]:
    return getattr(constraint, "cseq", None) or [getattr(constraint, "base_constraint", None)]


def _encode_argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encode_argument(item) for item in value]
    if isinstance(value, Constraint):
        return encode_constraint(value)
    return value.item() if type(value).__module__ == "numpy" else value


def _decode_argument(value: object) -> Any:
    if isinstance(value, list):
        return [_decode_argument(item) for item in value]
    return decode_constraint(value) if isinstance(value, dict) else value
