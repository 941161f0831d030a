"""The dispatch mode that adds each operator to a graph, and notices what a graph would miss."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, fx

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace._stack import calling_line, is_validating, may_catch_errors
from ppl_devices.core.operations import Operation, OperatorMode, converted, tensors_in
from ppl_devices.core.torch_private import (
    DisableTorchFunction,
    Operator,
    add_node,
    autograd_number,
    current_autograd_node,
    has_storage,
    next_autograd_number,
    schema_of,
)

aten = torch.ops.aten
Arguments = Sequence[Any]
Keywords = dict[str, Any]

BRANCHES = "it branches on a sampled value"
SHAPE_VARIES = "a tensor's shape depends on a sampled value"

_SHAPE_ONLY = frozenset(
    getattr(aten, name)
    for suffix in ("zeros", "ones", "full", "empty")
    for name in (f"{suffix}_like", f"new_{suffix}")
)
_READS = frozenset({aten._local_scalar_dense.default, aten.is_nonzero.default, aten.item.default})
_STRIDED = frozenset({aten.as_strided.default, aten.as_strided_scatter.default})
_TAKE_MASKS = frozenset({aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_})
_TAKE_INDICES = _TAKE_MASKS | {
    *(aten.gather, aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_, aten.take),
    *(aten.index_select, aten.index_add, aten.index_add_, aten.embedding),
}


class Guard(NamedTuple):
    """A boolean that Python read. The graph is the function only where it has the same outcome.

    Attributes:
        raises: whether the other outcome is known to raise an error, as a failed validation does.
    """

    line: str | None
    outcome: bool
    raises: bool = False

    @property
    def error(self) -> UntraceableError:
        return UntraceableError(BRANCHES, self.line)

    @property
    def reason(self) -> str:
        return str(self.error)


class Recorder(OperatorMode):
    """A tensor "varies" if it depends on the inputs. All others are the same in every run.

    Args:
        caller: the frame below which the function runs.
        line: tells the line of each operator, in place of the call stack.

    Attributes:
        refusal: why the graph is not faithful. Nothing more is recorded after it.
        varying: by storage, so that a write through one view is seen through all the others.
        stand_ins: copies that stand for another tensor's memory, to which a write would be lost.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        caller: FrameType,
        line: Callable[[], str | None] | None = None,
    ) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants: list[Tensor] = []
        self.guards: list[Guard] = []
        self.refusal: UntraceableError | None = None
        self.varying: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.stand_ins: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._caller, self._given_line = caller, line
        self._flags: list[Tensor] = []
        self._nodes: dict[int, tuple[weakref.ref[Tensor], fx.Node]] = {}
        # For each storage of constants that has not been written to, their positions and nodes.
        self._unwritten: dict[int, list[tuple[int, fx.Node]]] = {}
        self._forward_lines: dict[int, str | None] = {}
        self._branches_hold: Tensor | None = None
        self._last_placeholder: fx.Node | None = None
        for tensor in inputs:
            self._remember(tensor, self._placeholder(), varying=True)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        del self._caller  # The frame holds the recorder.

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """End the graph with `outputs`, and for each guard a flag that is true where it holds."""
        with DisableTorchFunction():
            self.graph.output([self.node_of(tensor) for tensor in (*outputs, *self._flags)])

    def line(self) -> str | None:
        """The user's line for this operator, or in a backward pass for the one differentiated."""
        if self._given_line is not None:
            return self._given_line()
        if (backward := current_autograd_node()) is not None:
            return self._forward_lines.get(autograd_number(backward))
        line = calling_line(self._caller)
        self._forward_lines.setdefault(next_autograd_number() - 1, line)
        return line

    def refuse(self, what: str, line: str | None = None) -> None:
        """Note why the graph is not faithful. If that were raised, the function could catch it."""
        self.refusal = self.refusal or UntraceableError(what, line or self.line())

    def varies(self, tensor: Tensor) -> bool:
        return (
            tensor.layout is torch.strided
            and has_storage(tensor)
            and tensor.untyped_storage() in self.varying
        )

    def known_node(self, tensor: Tensor) -> fx.Node | None:
        known = self._nodes.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def node_of(self, tensor: Tensor) -> fx.Node:
        if (node := self.known_node(tensor)) is not None:
            return node
        if self.varies(tensor):
            self.refuse("it reaches a sampled value's memory without a torch operation")
        return self._constant(tensor)

    def run(self, op: Operation) -> object:
        return self._dispatch(*op) if self.refusal is None else op.run()

    def _dispatch(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if op is aten.lift_fresh.default:
            # From torch.tensor or NumPy, whose memory may be rewritten behind torch's back.
            self._constant(args[0], args[0].clone())
            return args[0]
        if op is aten._is_all_true.default:  # `vmap` would answer for all rows at once.
            op = aten.all.default
        packet = op.overloadpacket
        if packet in _TAKE_MASKS:
            args = (args[0], self._without_fixed_masks(args[1]), *args[2:])
        varying = packet not in _SHAPE_ONLY and any(
            map(self.varies, tensors_in((*args, *kwargs.values())))
        )
        if is_random(op) and not _is_switched_off(op, args, kwargs):
            self.refuse("it draws random numbers outside its sample sites")
        if not varying:
            return self._add(op, *args, varying=False, **kwargs)

        if (flags := self._flags_read_by(op, args, kwargs)) is not None:
            return self._guard(flags)
        if op is aten._linalg_check_errors.default and may_catch_errors(self._caller):
            self._guard(self._add(aten.eq.Scalar, args[0], 0))
            return op(*args, **kwargs)
        if self._shape_varies(op, args):
            self.refuse(SHAPE_VARIES)
        if packet in _TAKE_INDICES and self._branches_hold is not None:
            args = (args[0], *converted(args[1:], self._safe_index))
        return self._add(op, *args, **kwargs)

    def _add(self, op: Operator, /, *args: Any, varying: bool = True, **kwargs: Any) -> Any:
        """Run an operator, and add it to the graph if it gives tensors or nothing."""
        node_args = self._as_nodes(args)
        node_kwargs = {name: self._as_nodes(value) for name, value in kwargs.items()}
        written = list(tensors_in(mutated_arguments(op, args, kwargs)))
        for tensor in written:
            self._before_write(tensor)
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor | list | tuple | None):
            if varying:
                self.refuse("it reads a sampled value with .item(), float() or int()")
            return result

        node = add_node(self.graph, op, node_args, node_kwargs)
        node.meta.update(shape_only=op.overloadpacket in _SHAPE_ONLY, line=self.line())
        if op in _STRIDED:
            length = args[0].untyped_storage().nbytes() // args[0].itemsize
            node.meta["source_layout"] = (length, args[0].stride(), args[0].storage_offset())
        if isinstance(result, Tensor):
            self._remember(result, node, varying)
        elif result is not None:
            # A packed sequence's batch sizes follow from its fixed lengths, so they are a constant.
            parts = result[:1] if op is aten._pack_padded_sequence.default else result
            for index, item in enumerate(parts):
                if isinstance(item, Tensor):
                    part = add_node(self.graph, operator.getitem, (node, index), {})
                    part.meta["line"] = node.meta["line"]
                    self._remember(item, part, varying)
        if varying:
            self.varying.update(t.untyped_storage() for t in written if t.layout is torch.strided)
        return result

    def _flags_read_by(self, op: Operator, args: Arguments, kwargs: Keywords) -> Tensor | None:
        """If `op` gives Python a boolean, a tensor that is all true exactly when that is true."""
        if op in _READS and args[0].dtype is torch.bool:
            return args[0]
        if op is aten.equal.default:
            is_alike = args[0].shape == args[1].shape
            return (
                self._add(aten.eq.Tensor, *args)
                if is_alike
                else args[0].new_zeros((), dtype=torch.bool)
            )
        if op is aten.allclose.default:
            return self._add(aten.isclose.default, *args, **kwargs)
        return None

    def _guard(self, flags: Tensor) -> bool:
        holds = self._add(aten.all.default, flags)
        if not (outcome := bool(holds)):
            holds = self._add(aten.logical_not.default, holds)
        raises = outcome and is_validating(self._caller) and not may_catch_errors(self._caller)
        self.guards.append(Guard(self.line(), outcome, raises))
        self._flags.append(holds)
        if not raises:
            earlier = holds if self._branches_hold is None else self._branches_hold
            self._branches_hold = self._add(aten.mul.Tensor, earlier, holds)
        return outcome

    def _safe_index(self, index: Tensor) -> Tensor:
        """The graph runs on where a guard fails, and the guard may have kept an index in range."""
        if index.dtype not in (torch.int64, torch.int32) or not self.varies(index):
            return index
        holds = self._add(aten._to_copy.default, self._branches_hold, device=index.device)
        return self._add(aten.mul.Tensor, index, holds)

    def _shape_varies(self, op: Operator, args: Arguments) -> bool:
        if op is aten._pack_padded_sequence.default:  # Torch has not tagged this one.
            return self.varies(args[1])
        if op is aten.index.Tensor:
            return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
        return _has_dynamic_shape(op)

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
        self._remember(tensor, node, varying=False)
        return node

    def _before_write(self, written: Tensor) -> None:
        """A constant keeps the value that it had, and the graph will write to a copy of it."""
        if written.layout is not torch.strided:
            return self.refuse("it changes a sparse tensor in place")
        if written.untyped_storage() in self.stand_ins:
            self.refuse("it writes through a copy, or through a sampled index")
        for index, node in self._unwritten.pop(id(written.untyped_storage()), []):
            self.constants[index] = self.constants[index].detach().clone()
            node.meta["written"] = True

    def _remember(self, tensor: Tensor, node: fx.Node, varying: bool) -> None:
        self._nodes[id(tensor)] = (weakref.ref(tensor), node)
        node.meta.update(shape=tuple(tensor.shape), dtype=tensor.dtype, device=tensor.device)
        if varying and tensor.layout is torch.strided:
            self.varying.add(tensor.untyped_storage())
        elif varying:
            self.refuse("it builds a sparse tensor from sampled values")


@functools.cache
def is_random(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@functools.cache
def _has_dynamic_shape(op: Operator) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags


def mutated_arguments(op: object, args: Sequence[Any], kwargs: Keywords) -> list[Any]:
    """The tensors, or nodes, that a call writes to."""
    found: list[Any] = []
    for index, name in _mutated_parameters(op):
        value = args[index] if index < len(args) else kwargs.get(name)
        found += value if isinstance(value, list | tuple) else [value]
    return found


@functools.cache
def _mutated_parameters(op: object) -> list[tuple[int, str]]:
    parameters = schema.arguments if (schema := schema_of(op)) else ()
    return [(i, x.name) for i, x in enumerate(parameters) if x.alias_info and x.alias_info.is_write]


def _is_switched_off(op: Operator, args: Arguments, kwargs: Keywords) -> bool:
    """Attention and recurrent layers count as random even when they have no dropout."""
    for index, argument in enumerate(schema_of(op).arguments):
        if argument.name in ("dropout_p", "dropout", "train", "training"):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            if not (argument.default_value if given is None else given):
                return True
    return False
