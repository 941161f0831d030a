"""Recording the tensor operations of a function as a graph, and noticing what a graph would miss.

`make_fx` records the same graph, but it imports the compiler stack and takes a millisecond an
operation. A model is recorded afresh in every call, so that nothing stale can be served, and that
would cost more than sampling a small model does.
"""

import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.core.operations import DATA_SETTER, tensors_in
from ppl_devices.core.source import location, module_of, user_frames
from ppl_devices.core.torch_private import (
    DisableTorchFunction,
    DispatchMode,
    add_node,
    dispatch_modes_are_off,
    has_storage,
    schema_of,
)

aten = torch.ops.aten
Function = Callable[..., Sequence[Tensor]]

_ESCAPES = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "apply_"})
_FROM_LISTS = frozenset({"tensor", "as_tensor", "new_tensor", "asarray"})
_CONVERSIONS = frozenset({"__float__", "__int__", "__index__", "__bool__"})
_SHAPE_ONLY = frozenset(
    getattr(aten, name)
    for suffix in ("zeros", "ones", "full", "empty")
    for name in (f"{suffix}_like", f"new_{suffix}")
)
_READS = frozenset({aten._local_scalar_dense.default, aten.is_nonzero.default, aten.item.default})
# Operators that only raise errors, each with the comparison to zero under which it does.
CHECKS = {
    aten._linalg_check_errors.default: aten.ne.Scalar,
    aten._assert_async.default: aten.eq.Scalar,
}
_STRIDED = frozenset({aten.as_strided.default, aten.as_strided_scatter.default})
_INDEXING = frozenset({aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_})


class Trace(NamedTuple):
    """A graph whose placeholders are the function's inputs, then `constants`.

    Every tensor that the function found elsewhere (arguments, closures, globals, weights) is a
    constant, so the graph holds shapes and Python numbers but no data. Each node that gives a
    tensor has its shape and dtype in `meta`, and each has its `line` if that was asked for.
    """

    graph: fx.Graph
    constants: list[Tensor]

    @property
    def placeholders(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def operations(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    @property
    def constants_by_node(self) -> dict[fx.Node, Tensor]:
        nodes = self.placeholders
        return dict(zip(nodes[len(nodes) - len(self.constants) :], self.constants, strict=True))


def record(function: Function, inputs: Sequence[Tensor], *, lines: bool = False) -> Trace:
    """Run `function(*inputs)` once.

    Raises `UntraceableError` if Python sees a value that depends on the inputs, or if random
    numbers are drawn.
    """
    inputs = [tensor.detach().clone() for tensor in inputs]
    recorder = Recorder(inputs, lines, sys._getframe())
    try:
        # A device's backward pass would run in another thread, whose stack has no user's line.
        with torch.autograd.set_multithreading_enabled(False), recorder, EscapeWatch(recorder):
            outputs = function(*inputs)
    except Exception:
        recorder.raise_refusal()
        raise
    finally:
        recorder.caller = None  # The frame holds the recorder.
    recorder.raise_refusal()
    recorder.graph.output([recorder.node_of(tensor) for tensor in outputs])
    return Trace(recorder.graph, recorder.constants)


def mutated_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    schema = schema_of(op)
    if schema is not None and schema.is_mutable:
        for index, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                yield from value if isinstance(value, list | tuple) else [value]


def at_line(line: str | None) -> str:
    return "" if line is None else f", at {line}"


class Recorder(DispatchMode):
    def __init__(self, inputs: Sequence[Tensor], lines: bool, caller: FrameType) -> None:
        super().__init__()
        self.caller: FrameType | None = caller
        self.graph = fx.Graph()
        self.constants: list[Tensor] = []
        self._lines = lines
        self._refusal: str | None = None
        self._nodes: dict[int, tuple[weakref.ref[Tensor], fx.Node]] = {}
        # By storage, so that a write through one view is seen through all the others.
        self._varying: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unwritten: dict[int, list[tuple[int, fx.Node]]] = {}
        self._last_placeholder: fx.Node | None = None
        for tensor in inputs:
            self._remember(tensor, self._placeholder(), varying=True)

    def refuse(self, what: str) -> None:
        """Noted rather than raised, since the function could catch an error."""
        self._refusal = self._refusal or what + at_line(self._user_line())

    def _user_line(self) -> str | None:
        for frame in user_frames(self.caller):
            if module_of(frame).partition(".")[0] != "scipy":
                return location(frame)[0]
        return None

    def raise_refusal(self) -> None:
        if self._refusal is not None:
            raise UntraceableError(self._refusal) from None

    def varies(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._varying

    def node_of(self, tensor: Tensor) -> fx.Node:
        known = self._nodes.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if self.varies(tensor):
            self.refuse("it reaches a sampled value's memory without a torch operation")
        return self._constant(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The operations below are the recorder's own, and not for the function's modes to see.
        with DisableTorchFunction():
            if self._refusal is not None:
                return op(*args, **kwargs)
            return self._record(op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            # From torch.tensor or NumPy, whose memory may be rewritten behind torch's back.
            self._constant(args[0], args[0].clone())
            return args[0]
        if op.overloadpacket in _INDEXING:
            args = (args[0], self._without_fixed_masks(args[1]), *args[2:])
        varying = op.overloadpacket not in _SHAPE_ONLY and any(
            self.varies(tensor) for tensor in tensors_in((*args, *kwargs.values()))
        )
        self._check(op, args, kwargs, varying)
        node_args = self._as_nodes(args)
        node_kwargs = {name: self._as_nodes(value) for name, value in kwargs.items()}
        written = list(tensors_in(mutated_arguments(op, args, kwargs)))
        for tensor in written:
            self._protect_constants(tensor)
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor | list | tuple | None):
            if varying and result is True and op in _READS and _is_validating():
                self.graph.call_function(aten._assert_async.default, node_args)
            elif varying:
                self.refuse("it branches on a sampled value, or reads one with .item() or float()")
            return result

        node = add_node(self.graph, op, node_args, node_kwargs)
        node.meta["shape_only"] = op.overloadpacket in _SHAPE_ONLY
        if op in _STRIDED:
            length = args[0].untyped_storage().nbytes() // args[0].itemsize
            node.meta["source_layout"] = (length, args[0].stride(), args[0].storage_offset())
        if self._lines:
            node.meta["line"] = self._user_line()
        if isinstance(result, Tensor):
            self._remember(result, node, varying)
        elif result is not None:
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    part = self.graph.call_function(operator.getitem, (node, index))
                    part.meta["line"] = node.meta.get("line")
                    self._remember(item, part, varying)
        if varying:
            self._varying.update(t.untyped_storage() for t in written if t.layout is torch.strided)
        return result

    def _check(self, op: Any, args: Any, kwargs: Any, varying: bool) -> None:
        if torch.Tag.nondeterministic_seeded in op.tags and not _is_switched_off(op, args, kwargs):
            self.refuse("it draws random numbers outside its sample sites")
        elif varying and torch.Tag.dynamic_output_shape in op.tags:
            masks = [t for t in tensors_in(args[1:2]) if t.dtype in (torch.bool, torch.uint8)]
            if op.overloadpacket is not aten.index or masks:
                self.refuse("a tensor's shape depends on a sampled value")

    def _without_fixed_masks(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Masks made of data become positions, so that the result's shape is fixed."""
        plain: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype is not torch.bool or self.varies(index):
                plain.append(index)
            else:
                plain += index.nonzero().unbind(1)
        return plain

    def _as_nodes(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, list | tuple):
            items = [self._as_nodes(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    def _placeholder(self) -> fx.Node:
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            self._last_placeholder = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        return self._last_placeholder

    def _constant(self, tensor: Tensor, snapshot: Tensor | None = None) -> fx.Node:
        node = self._placeholder()
        if tensor.layout is torch.strided:
            readers = self._unwritten.setdefault(id(tensor.untyped_storage()), [])
            readers.append((len(self.constants), node))
        self.constants.append(tensor if snapshot is None else snapshot)
        if self._lines:
            node.meta["line"] = self._user_line()
        self._remember(tensor, node, varying=False)
        return node

    def _protect_constants(self, written: Tensor) -> None:
        """Before a write to a constant: keep its value, and let the graph write to a copy."""
        if written.layout is not torch.strided:
            self.refuse("it changes a sparse tensor in place")
            return
        for index, node in self._unwritten.pop(id(written.untyped_storage()), []):
            self.constants[index] = self.constants[index].detach().clone()
            node.meta["written"] = True

    def _remember(self, tensor: Tensor, node: fx.Node, varying: bool) -> None:
        self._nodes[id(tensor)] = (weakref.ref(tensor), node)
        node.meta.update(shape=tuple(tensor.shape), dtype=tensor.dtype, device=tensor.device)
        if varying and tensor.layout is torch.strided:
            self._varying.add(tensor.untyped_storage())
        elif varying:
            self.refuse("it builds a sparse tensor from sampled values")


class EscapeWatch(TorchFunctionMode):
    """Sees the ways out of torch that are not operators."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == DATA_SETTER:
            self._refuse_any(args, "it assigns to a tensor's .data")
        elif escaping := _escaping(getattr(func, "__name__", None), args, kwargs):
            self._refuse_any(escaping, "it passes a sampled value to NumPy or to a Python list")
        return func(*args, **kwargs)

    def _refuse_any(self, values: Any, what: str) -> None:
        if any(has_storage(t) and self._recorder.varies(t) for t in tensors_in(values)):
            self._recorder.refuse(what)


def _escaping(name: str | None, args: Any, kwargs: dict[str, Any]) -> Sequence[Any]:
    """The arguments whose values a call reads unseen, as torch does to make a list a tensor."""
    if name in _ESCAPES:
        return args[:1]
    if name in _FROM_LISTS:
        return [data for data in (*args, *kwargs.values()) if isinstance(data, list | tuple)]
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
        return [index for index in args[1] if isinstance(index, list | tuple)]
    # `torch.Tensor([x])` shows itself only by converting x while the recorder is switched off.
    if name in _CONVERSIONS and dispatch_modes_are_off():
        return args[:1]
    return ()


def _is_validating() -> bool:
    """A distribution that was made earlier may validate whatever the global switch says."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and module_of(frame).startswith(("ppl_devices.", "torch.")):
        if module_of(frame) == "torch.distributions.distribution":
            return frame.f_code.co_name in ("__init__", "_validate_sample")
        frame = frame.f_back
    return False


def _is_switched_off(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention and recurrent layers count as random even when they have no dropout."""
    for index, argument in enumerate(schema_of(op).arguments):
        if argument.name in ("dropout_p", "dropout", "train", "training"):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            if not (argument.default_value if given is None else given):
                return True
    return False
