"""Plain data as JSON and named tensors, the form in which it is stored and sent without pickle.

Plain data is any nesting of dicts with string keys, lists, tuples, `None`, booleans, numbers,
strings and dense tensors.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.errors import UnsupportedTypeError

_RESERVED_NAME = "__metadata__"  # by safetensors


def split(data: object) -> tuple[Any, dict[str, Tensor]]:
    """`data` as strict JSON, and the tensors that it names. None of them is copied."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, tuple[str, Tensor]] = {}  # The tensor is held, so that its id stays its own.

    def name_of(tensor: Tensor, path: str) -> str:
        if id(tensor) not in names:
            name = path.encode(errors="replace").decode() or "tensor"
            while name in tensors or name == _RESERVED_NAME:
                name += "'"
            names[id(tensor)], plain = (name, tensor), tensor.detach()
            is_complex = plain.is_complex()
            tensors[name] = torch.view_as_real(plain.resolve_conj()) if is_complex else plain
        return names[id(tensor)][0]

    def visit(value: object, path: str) -> Any:
        prefix = path and path + "/"
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"$float": str(float(value))}
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, Tensor) and _is_dense(value):
            return {"$complex" if value.is_complex() else "$tensor": name_of(value, path)}
        if isinstance(value, list | tuple):
            items = [visit(item, f"{prefix}{index}") for index, item in enumerate(value)]
            return {"$tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            fields = {key: visit(item, prefix + key) for key, item in value.items()}
            return {"$dict": fields} if _tag_of(fields) else fields
        raise UnsupportedTypeError(
            f"{path or 'The object'} is {_describe(value)}, and only dense tensors, numbers, "
            f"strings, lists and dicts with string keys can be stored or sent. Convert it to those."
        )

    return visit(data, ""), tensors


def join(document: object, tensors: Mapping[str, Tensor]) -> Any:
    """Undo `split`. A malformed `document` raises `KeyError`, `TypeError` or `ValueError`."""
    complex_tensors: dict[str, Tensor] = {}

    def visit(value: object) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if not isinstance(value, dict):
            return value
        tag = _tag_of(value)
        body: Any = value if tag is None else value[tag]
        match tag:
            case None | "$dict":
                return {key: visit(item) for key, item in dict(body).items()}
            case "$tuple":
                return tuple(visit(item) for item in body)
            case "$float":
                return float(body)
            case "$tensor":
                return tensors[body]
            case "$complex":
                return complex_tensors.setdefault(body, torch.complex(*tensors[body].unbind(-1)))
        raise ValueError(f"unknown tag {tag}")

    return visit(document)


def _tag_of(fields: Mapping[str, object]) -> str | None:
    return next(iter(fields)) if len(fields) == 1 and next(iter(fields)).startswith("$") else None


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not is_special


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return "a meta tensor" if value.is_meta else "a sparse, nested or quantised tensor"
    if isinstance(value, Mapping):
        return "a dict with keys that are not strings"
    return f"a {type(value).__name__}"
