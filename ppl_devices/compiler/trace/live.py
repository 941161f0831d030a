"""Recording a real run, which draws noise and reads and writes the user's own tensors.

The function is called once and has its usual effects, whether or not a graph comes of it.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, fx

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace._reads import ReadWatch
from ppl_devices.compiler.trace.draws import PERMUTATION, Draw, Drawing
from ppl_devices.compiler.trace.record import Trace, failed_guard
from ppl_devices.compiler.trace.recorder import Arguments, Guard, Keywords, Recorder
from ppl_devices.compiler.trace.repeat import DRAWS_ON_HOST, first_difference
from ppl_devices.core.random import host_states, random_states
from ppl_devices.core.torch_private import Operator

aten = torch.ops.aten

# These update their running statistics although their schemas say that they write nothing.
_BATCH_NORMS = frozenset({aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm})
_BLANKS = frozenset({aten.empty, aten.empty_like, aten.new_empty})


class Recording(NamedTuple):
    """One run.

    Attributes:
        trace: takes the inputs and then the noise. Gives the outputs and then a flag for each of
            `guards`. The graph is the function only while all are true.
        outputs: what the function gave.
        draws: the law of each piece of noise.
        noise: the value that each piece had.
        written: the tensors, other than inputs, that outlive the run and were changed in place.
        written_inputs: the positions of the inputs that were.
        write_lines: by storage, the line of the first write.
        refusal: why the graph is not faithful, if it is not.
        made: the storages of all that depended on the inputs or the noise.
        generator_states: a hash of the generator's state before each draw, with the draw's line.
    """

    trace: Trace
    guards: list[Guard]
    outputs: Sequence[Tensor]
    draws: list[Draw]
    noise: list[Tensor]
    written: list[Tensor]
    written_inputs: list[int]
    write_lines: weakref.WeakKeyDictionary[UntypedStorage, str | None]
    refusal: UntraceableError | None
    made: weakref.WeakSet[UntypedStorage]
    generator_states: list[tuple[int, str | None]]


def record_live(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Run `function`, which finds `inputs` by itself. There must be at least one."""
    recorder = _LiveRecorder(inputs, sys._getframe())
    generators = host_states()
    with recorder, Drawing(recorder.draw), ReadWatch(recorder):
        outputs = function()
        recorder.finish(outputs)
    if generators != host_states():
        recorder.refusal = recorder.refusal or UntraceableError(DRAWS_ON_HOST)
    return recorder.recording(outputs)


def difference(earlier: Recording, later: Recording) -> str | None:
    """Why one graph cannot stand for both runs, if it cannot."""
    states = earlier.generator_states + later.generator_states
    counts = Counter(state for state, _ in states)
    if lines := [line for state, line in states if counts[state] > 1]:
        return str(UntraceableError("it sets the seed of torch's generator for a draw", lines[0]))
    for placeholder, constant in later.trace.constants_by_node.items():
        if constant.layout is torch.strided and constant.untyped_storage() in earlier.made:
            what = "it keeps a tensor from one step for the next"
            return str(UntraceableError(what, _line_of_use(placeholder)))
    if guard := failed_guard(earlier.guards, later.guards):
        return guard.reason
    node = first_difference(earlier.trace, later.trace)
    if node is not None or earlier.draws != later.draws:
        line = None if node is None else node.meta.get("line")
        return str(UntraceableError("it changes from step to step", line))
    return None


class _LiveRecorder(Recorder):
    def __init__(self, inputs: Sequence[Tensor], caller: FrameType) -> None:
        super().__init__(inputs, caller)
        self._device = inputs[0].device
        self._last_input = self._last_placeholder
        self._draws: dict[fx.Node, tuple[Draw, Tensor]] = {}
        self._states: list[tuple[int, str | None]] = []
        self._written: list[Tensor] = []
        self._write_lines = weakref.WeakKeyDictionary[UntypedStorage, str | None]()
        self._inputs = inputs
        self._homes = [(x, x.untyped_storage(), self.node_of(x)) for x in inputs]

    def draw(self, draw: Draw, device: torch.device) -> Tensor:
        if device.type != self._device.type:
            self.refuse(f"it draws random numbers on {device}")
        state = _generator_state(device)
        noise = draw.make(device)
        if state != _generator_state(device):
            self._states.append((state, self.line()))
        with self.graph.inserting_after(self._last_input):
            node = self.graph.placeholder(f"noise_{len(self._draws)}")
        if self._last_placeholder is self._last_input:
            self._last_placeholder = node
        self._last_input = node
        self._draws[node] = draw, noise.clone()
        self._remember(noise, node, varying=True)
        return noise

    def recording(self, outputs: Sequence[Tensor]) -> Recording:
        for tensor, home, node in self._homes:
            if self.refusal is None and tensor.untyped_storage() is not home:
                self.refusal = UntraceableError(
                    "it assigns to a tensor's .data", _line_of_use(node)
                )
        homes = (tensor.untyped_storage() for tensor in self._inputs)
        drawn = [_shortened(node, *each) for node, each in self._draws.items()]
        return Recording(
            trace=Trace(self.graph, self.constants),
            guards=self.guards,
            outputs=outputs,
            draws=[draw for draw, _ in drawn],
            noise=[noise for _, noise in drawn],
            written=self._written,
            written_inputs=[i for i, home in enumerate(homes) if home in self._write_lines],
            write_lines=self._write_lines,
            refusal=self.refusal,
            made=self.varying,
            generator_states=self._states,
        )

    def _dispatch(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if op is aten.copy_.default and self._is_blank_for(*args[:2]):
            # This is how noise arrives. Without the write, the graph needs no second recording.
            self._remember(op(*args, **kwargs), self.node_of(args[1]), varying=True)
            return args[0]
        if op.overloadpacket in _BATCH_NORMS and args[5] and args[3] is not None:
            return self._batch_norm(op, *args)
        result = super()._dispatch(op, args, kwargs)
        is_fetched = op is aten._to_copy.default and result.device != args[0].device
        if is_fetched and result.layout is torch.strided and not self.varies(result):
            self.stand_ins.add(result.untyped_storage())
        return result

    def _is_blank_for(self, target: Tensor, source: Tensor) -> bool:
        node, noise = self.node_of(target), self.node_of(source)
        is_blank = getattr(node.target, "overloadpacket", None) in _BLANKS and not node.users
        is_alike = (target.shape, target.stride()) == (source.shape, source.stride())
        return is_blank and noise in self._draws and is_alike and target.dtype is source.dtype

    def _batch_norm(self, op: Operator, value: Tensor, *rest: Any) -> Any:
        weight, bias, mean, variance, training, momentum, epsilon = rest
        record, axes = super()._dispatch, [0, *range(2, value.dim())]
        for running, statistic in ((mean, aten.mean.dim), (variance, aten.var.correction)):
            record(aten.lerp_.Scalar, (running, record(statistic, (value, axes), {}), momentum), {})
        return record(op, (value, weight, bias, None, None, training, momentum, epsilon), {})

    def _constant(self, tensor: Tensor, snapshot: Tensor | None = None) -> fx.Node:
        node = super()._constant(tensor, snapshot)
        if tensor.layout is torch.strided and snapshot is None:
            self._homes.append((tensor, tensor.untyped_storage(), node))
        return node

    def _before_write(self, written: Tensor) -> None:
        if written.layout is torch.strided:
            storage = written.untyped_storage()
            self._write_lines.setdefault(storage, self.line())
            held = (self.constants[index] for index, _ in self._unwritten.get(id(storage), []))
            self._written += [each for each in held if each.untyped_storage() is storage]
        super()._before_write(written)


def _line_of_use(node: fx.Node) -> str | None:
    return next((user.meta.get("line") for user in node.users), None)


def _generator_state(device: torch.device) -> int:
    *_, state = random_states([device]).values()
    return hash(state.numpy().tobytes())


def _shortened(node: fx.Node, draw: Draw, noise: Tensor) -> tuple[Draw, Tensor]:
    """A plate keeps only the start of its permutation, so only that need be drawn."""
    if draw.method != PERMUTATION or len(node.users) != 1:
        return draw, noise
    user: Any = next(iter(node.users))
    if user.target is not aten.slice.Tensor or len(user.args) != 4 or user.args[2]:
        return draw, noise
    (length,) = user.meta["shape"]
    user.args, node.meta["shape"] = (node, 0, 0, length), (length,)
    return draw._replace(shape=(length,)), noise[:length].clone()
