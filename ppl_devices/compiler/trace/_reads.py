"""The function mode that finds reads of a sampled value which no operator shows to the recorder.

A few common ones are replaced by operations that read nothing. The others are refused.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.functional import one_hot

from ppl_devices.compiler.trace.recorder import SHAPE_VARIES, Arguments, Keywords, Recorder
from ppl_devices.core.operations import DATA_SETTER, FunctionMode, Operation, tensors_in
from ppl_devices.core.torch_private import (
    dispatch_modes_are_off,
    version_of,
    without_dispatch_modes,
)

aten = torch.ops.aten

_EXPORTS = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "apply_"})
_FROM_LISTS = frozenset({"tensor", "as_tensor", "new_tensor", "asarray", "new"})
_CONVERSIONS = frozenset({"__float__", "__int__", "__index__", "__bool__"})
_INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})
# These take a tensor only for its shape, dtype or device.
_BY_EXAMPLE = frozenset(
    {"to", "new", "new_tensor", "expand_as", "reshape_as", "type_as", "view_as"}
)
_COPIES = frozenset({aten._to_copy.default, aten.clone.default})
_PLACEMENT_QUERIES = frozenset(
    {getattr(Tensor, name).__get__ for name in ("device", "dtype", "layout")}
    | {Tensor.is_floating_point}
)


class _Selection(NamedTuple):
    """`source[mask]`, whose length varies. A graph can follow it only into `target[mask] = ...`."""

    result: Tensor
    source: Tensor
    mask: Tensor
    mask_version: int
    line: str | None


class ReadWatch(FunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._selections: dict[int, _Selection] = {}

    def run(self, op: Operation) -> object:
        (func, args, kwargs), name = op, getattr(op.function, "__name__", "")
        if self._recorder.refusal is not None or (name == "__get__" and not self._selections):
            return func(*args, **kwargs)
        if name == "__setitem__" and self._assign_selection(*args):
            return None
        self._refuse_reads(func, name, args, kwargs)
        if name == "__getitem__" and (result := self._index(*args)) is not None:
            return result
        if name == "__bool__" and args[0].dtype is not torch.bool and self._varies(args[0]):
            return bool(args[0] != 0)
        if func is one_hot and len(args) == 2 and args[1] > 0 and self._varies(args[0]):
            # Torch's `one_hot` reads the largest value to check it, which a graph cannot follow.
            return args[0].new_zeros(*args[0].shape, args[1]).scatter(-1, args[0][..., None], 1)
        if name in _BY_EXAMPLE:
            return func(*args, **kwargs)
        return self._call_following_integers(func, name, args, kwargs)

    def refuse_selections(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (selection := self._selections.get(id(tensor))) is not None:
                self._recorder.refuse(SHAPE_VARIES, selection.line)

    def _varies(self, value: object) -> bool:
        return isinstance(value, Tensor) and self._recorder.varies(value)

    def _refuse_reads(self, func: object, name: str, args: Arguments, kwargs: Keywords) -> None:
        recorder = self._recorder
        if self._selections and func not in _PLACEMENT_QUERIES:
            self.refuse_selections(tensors_in((*args, *kwargs.values())))
        if func == DATA_SETTER and any(map(self._varies, args)):
            recorder.refuse("it assigns to a tensor's .data")
        elif name == "__deepcopy__" and self._varies(args[0]):
            recorder.refuse("it copies a sampled value with deepcopy, in place of .clone()")
        elif any(map(self._varies, tensors_in(_exported(name, args, kwargs)))):
            recorder.refuse("it passes a sampled value to NumPy or to a Python list")

    def _call_following_integers(
        self, func: Callable[..., Any], name: str, args: Arguments, kwargs: Keywords
    ) -> Any:
        """Some of torch's functions read sizes and positions straight from a tensor's memory.

        No list of them is kept: they are known by taking integers that no operator then uses.
        """
        recorder = self._recorder
        integers = [
            (node, len(node.users))
            for tensor in tensors_in((*args, *kwargs.values()))
            if tensor.dtype in _INTEGERS and self._varies(tensor)
            if (node := recorder.known_node(tensor)) is not None
        ]
        result = func(*args, **kwargs)
        if integers and (returned := {recorder.known_node(x) for x in tensors_in([result])}):
            for node, earlier_users in integers:
                if not _is_used(node, list(node.users)[earlier_users:], returned):
                    recorder.refuse(
                        f"torch reads a sampled value in {name}, for a size or position"
                    )
        return result

    def _index(self, source: Tensor, index: Any) -> object:
        """`source[index]` without a read of the index, or `None` if it needs no special care."""
        recorder = self._recorder
        first, *rest = index if type(index) is tuple and index else (index,)
        if not (self._varies(first) and source.dim() and source.layout is torch.strided):
            return None
        if first.dtype is torch.int64 and not first.dim():
            row = source[first[None]][0]
            recorder.stand_ins.add(row.untyped_storage())
            return self.run(Operation(Tensor.__getitem__, (row, tuple(rest)), {})) if rest else row
        if first is index and index.dtype is torch.bool and index.dim():
            with without_dispatch_modes():
                result = source[index]
            recorder.varying.add(result.untyped_storage())
            self._selections[id(result)] = _Selection(
                result, source.clone(), index, version_of(index), recorder.line()
            )
            return result
        return None

    def _assign_selection(self, target: Tensor, index: Any, value: object) -> bool:
        """Do `target[mask] = source[mask]` with `where`, if that is what this assignment is."""
        selection = self._selections.get(id(value))
        if selection is None or index is not selection.mask:
            return False
        source = selection.source
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        if not is_alike or version_of(index) != selection.mask_version:
            return False
        aligned = index.reshape(*index.shape, *[1] * (target.dim() - index.dim()))
        target.copy_(torch.where(aligned.to(target.device), source, target))
        return True


def _is_used(node: fx.Node, users: Iterable[fx.Node], returned: Collection[fx.Node | None]) -> bool:
    """Whether `node`, or a copy that one of `users` made, was returned or went to an operator."""
    return node in returned or any(
        user.target not in _COPIES or _is_used(user, user.users, returned) for user in users
    )


def _exported(name: str, args: Arguments, kwargs: Keywords) -> Sequence[object]:
    """The arguments whose values a call takes out of torch, if only to make a tensor of a list."""
    if name in _EXPORTS:
        return args[:1]
    if name in _FROM_LISTS:
        return [data for data in (*args, *kwargs.values()) if isinstance(data, list | tuple)]
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
        return [index for index in args[1] if isinstance(index, list | tuple)]
    # `torch.Tensor([x])` shows itself only by converting x while the recorder is switched off.
    if name in _CONVERSIONS and dispatch_modes_are_off():
        return args[:1]
    return ()
