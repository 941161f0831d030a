"""Learning a graph from the first steps of a fit.

Those steps are stock SVI's own, and they count: the model is never run just to be recorded. So a
fit that cannot be traced is stock SVI from its first step to its last.

A restart alone rehearses. It takes the recorded steps again with the noise that they had and undoes
them, which gives the graph that the first process had.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.live import Recording, difference, record_live
from ppl_devices.core.errors import first_line
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.options import RunOptions
from ppl_devices.core.random import set_random_states
from ppl_devices.inference.fitting._batches import Batch, Call
from ppl_devices.inference.fitting._memory import Memory
from ppl_devices.inference.fitting._random import states_from, stored_states
from ppl_devices.inference.fitting._state import BadStep, Gradient, StockSteps
from ppl_devices.inference.fitting.step.compiled import CompiledStep
from ppl_devices.inference.fitting.step.graph import Example
from ppl_devices.inference.fitting.step.losses import LossAsTensor, widened
from ppl_devices.inference.fitting.step.shared import Sharing
from ppl_devices.inference.fitting.step.state import State, check_supported, optimizer_of
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.transfer.move import move
from ppl_devices.transfer.python_state import PythonState
from ppl_devices.transfer.search import is_library
from ppl_devices.transfer.wrap import writes_to_copies

_MOST_FORMS = 8
_MOST_RECORDINGS = 4
_FEWEST_STEPS = 10  # for the first form, below which compile="auto" does not record
_FEWEST_STEPS_OF_OTHERS = 60


class Mean(NamedTuple):
    """A step's loss, and its gradients by name, over all ranks."""

    loss: float
    gradients: Mapping[str, Tensor]


class _Lesson:
    """What is known of the steps whose batches have one form."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.buffers: list[Tensor] = []
        self.recordings: list[dict[str, Any]] = []  # when each was made, and with what noise
        self.earlier: Recording | None = None
        self.compiled: CompiledStep | None = None


class Tracer:
    """Takes stock steps, and learns from them.

    Attributes:
        refusal: why the rest of the fit is stock SVI's, if it is.
        is_uniform: whether one graph could have served every batch so far.
        since: the step at which learning began.
    """

    def __init__(
        self, stock: StockSteps, rest: Call, options: RunOptions, steps: int, ranks: Ranks
    ) -> None:
        self.memory = Memory(stock, self._python_state)
        self._ranks = ranks
        self.since = 0
        self._unrehearsed: dict[str, Any] = {}
        self.refusal: str | None = None
        self.is_uniform = True
        self._stock, self._rest, self._options, self._steps = stock, rest, options, steps
        self._lessons: dict[Hashable, _Lesson] = {}
        self._counts: Counter[Hashable] = Counter()
        self._python = self._python_state()
        stock.buffers = _running_statistics(self._python)
        self._pending: Callable[[Mean | None], None] | None = None

    def rehearse(self, batch: Batch) -> bool:
        """Learn again what an earlier process knew of batches like this, if it knew anything."""
        stored = self._unrehearsed and self._unrehearsed.pop(repr(batch.form), None)
        if stored:
            self._rehearse(batch, stored)
        return bool(stored)

    def compiled_for(self, batch: Batch) -> CompiledStep | None:
        lesson = self._lessons.get(batch.form)
        return None if lesson is None else lesson.compiled

    def refuse(self, why: str) -> None:
        self.refusal = self.refusal or why
        self._lessons.clear()
        self._unrehearsed.clear()

    def knowledge(self) -> dict[str, Any]:
        """Plain data from which `resume` learns the same again."""
        names = self._stock.names()
        lessons = {
            repr(form): {
                "parameters": [names[id(each)] for each in lesson.parameters if id(each) in names],
                "count": self._counts[form],
                "recordings": lesson.recordings,
                "noise": lesson.compiled and lesson.compiled.noise.position(),
            }
            for form, lesson in self._lessons.items()
        }
        return {
            "refusal": self.refusal,
            "is_uniform": self.is_uniform,
            "since": self.since,
            "lessons": self._unrehearsed | lessons,
        }

    def resume(self, knowledge: Mapping[str, Any] | None, done: int) -> None:
        """The guide is built. With no `knowledge`, learning begins again at step `done`."""
        self.since = done
        if knowledge is not None:
            self.refusal, self.is_uniform = knowledge["refusal"], knowledge["is_uniform"]
            self.since, self._unrehearsed = knowledge["since"], dict(knowledge["lessons"])
        self._pending = lambda _: self._settle(list(self._stock.parameters.values()))
        self.learn()

    def watch(self) -> Callable[[], str | None] | None:
        """A test for changes, between steps, to what a graph has taken as fixed."""
        return self._python.watch() if self._lessons or self._unrehearsed else None

    def call(self, batch: Batch) -> Call:
        return batch.call(batch.placed(), self._rest)

    def gradient(self, batch: Batch, done: int) -> Gradient:
        """The first half of step `done`. Update the parameters, and then call `learn`."""
        self._pending = None
        lesson, is_first = self._lessons.get(batch.form), done == self.since
        if lesson is not None and lesson.compiled is None:
            self._counts[batch.form] += 1
            moment = {"done": done, "count": self._counts[batch.form]}
            is_wanted = lesson.recordings or self._is_worth_recording(self._calls(moment))
            if is_wanted and (gradient := self._try_recording(lesson, batch, moment)):
                return gradient
        gradient = self._stock.gradient(lambda: self.call(batch))
        self.is_uniform &= batch.form is not None and (lesson is not None or is_first)
        if lesson is None and self.refusal is None:
            self._pending = lambda _: self._begin(batch.form, gradient.parameters, first=is_first)
        return gradient

    def learn(self, mean: Mean | None = None) -> None:
        """`mean` is what the update used, if that was not this rank's own gradient."""
        pending, self._pending = self._pending, None
        try:
            if pending is not None:
                pending(mean)
        except UntraceableError as error:
            self.refuse(str(error))
        except (RuntimeError, MemoryError, TypeError, AssertionError) as error:
            lacks_memory = is_out_of_memory(error)
            self.refuse(
                "its graph does not fit in memory"
                if lacks_memory
                else f"torch cannot replay it ({first_line(error)})"
            )
        self.memory.begin()

    def _rehearse(self, batch: Batch, stored: Mapping[str, Any]) -> None:
        stock = self._stock
        lesson = _Lesson([stock.parameters[name] for name in stored["parameters"]])
        self._lessons[batch.form], self._counts[batch.form] = lesson, stored["count"]
        for moment in stored["recordings"]:
            with self.memory.unmarked():
                set_random_states(states_from(moment["random"], stock.device))
                try:
                    gradient = self._try_recording(lesson, batch, moment)
                except BadStep:  # If this batch is to blame, its own step will say so.
                    del self._lessons[batch.form]
                    return
                if gradient is not None:
                    stock.update(gradient.parameters)
                    self.learn()
            if self.refusal is not None:
                return
        if lesson.compiled is not None and stored["noise"] is not None:
            lesson.compiled.noise.go_to(stored["noise"])

    def _try_recording(
        self, lesson: _Lesson, batch: Batch, moment: Mapping[str, Any]
    ) -> Gradient | None:
        noise = stored_states(self._stock.random_states())
        try:
            return self._recorded(lesson, batch, {**moment, "random": noise})
        except Exception as error:
            if not _may_be_ours(error):
                raise
            self.refuse(f"recording it failed ({first_line(error)})")
            return None

    def _calls(self, moment: Mapping[str, Any]) -> int:
        """How many more steps a form is expected to have."""
        done = moment["done"]
        return int((self._steps - done - 1) * moment["count"] // (done - self.since + 1))

    def _is_worth_recording(self, calls: int) -> bool:
        earlier = (stored["recordings"] for stored in self._unrehearsed.values())
        if any(lesson.recordings for lesson in self._lessons.values()) or any(earlier):
            return calls >= _FEWEST_STEPS_OF_OTHERS or (self._options.compile is True and calls > 1)
        return calls >= (2 if self._options.compile is True else _FEWEST_STEPS)

    def _begin(self, form: Hashable, parameters: list[Tensor], *, first: bool) -> None:
        if first:
            self._settle(parameters)
        if form is None or len(self._lessons) + len(self._unrehearsed) == _MOST_FORMS:
            return
        placement = self._options.placement
        if not any(parameter.grad is not None for parameter in parameters):
            raise UntraceableError("no parameter has a gradient")
        if not all(map(placement.holds, parameters)):
            raise UntraceableError(f"a parameter could not be moved to {placement}")
        if any(map(writes_to_copies, (self._stock.svi.model, self._stock.svi.guide))):
            raise UntraceableError(f"it writes to a captured tensor that is not on {placement}")
        check_supported(self._stock.svi.optim, parameters)
        self._lessons[form] = _Lesson(parameters)
        self._counts[form] = 1

    def _settle(self, parameters: Sequence[Tensor]) -> None:
        """After the first step, which has made the parameters and brought them to the device."""
        placement, trained = self._options.placement, set(map(id, parameters))
        self._python = self._python_state()
        for module in self._python.modules:
            is_split = not all(map(placement.holds, module.buffers()))
            if is_split and any(id(each) in trained for each in module.parameters()):
                move(module, placement)
                self._python = self._python_state()
        self._stock.buffers = _running_statistics(self._python)
        if (path := self._python.hidden) is not None:
            raise UntraceableError(f"it may read `{path}`, an iterator or the like")

    def _recorded(self, lesson: _Lesson, batch: Batch, moment: dict[str, Any]) -> Gradient:
        stock, optim = self._stock, self._stock.svi.optim
        trained = [each for each in lesson.parameters if each.grad is not None]
        idle = [each for each in lesson.parameters if each.grad is None]
        state = State(optim, trained, idle, lesson.buffers)
        before, rates, tensors = state.read(), state.rates(1), batch.placed()
        example_batch = [tensor.clone() for tensor in tensors]
        call, recordings = batch.call(tensors, self._rest), []

        def run() -> Gradient:
            gradient, recording = _record_gradient(stock, state, call, tensors)
            recordings.append(recording)
            return gradient

        python = self._python_state()
        gradient = stock.gradient(lambda: self.call(batch), run=run)
        (recording,) = recordings
        loss, *rest = recording.outputs
        gradients = [each.clone() for each in rest[: len(trained)]]  # The optimiser may clip them.

        def learn(mean: Mean | None) -> None:
            self._python = self._python_state()
            if recording.refusal is not None:
                raise UntraceableError(recording.refusal)
            if path := python.difference(self._python, but=[*state.buffers, *recording.written]):
                raise UntraceableError(f"`{path}` changes from step to step")
            is_same = set(map(id, gradient.parameters)) == set(map(id, lesson.parameters))
            if not is_same or any(each.grad is not None for each in idle):
                raise UntraceableError("its parameters differ from step to step")
            if any(index < len(trained) for index in recording.written_inputs):
                raise UntraceableError("it writes to a parameter in place")
            lesson.recordings.append(moment)
            if self._agrees(lesson, recording):
                example = Example(
                    recording, before, rates, example_batch, loss, gradients, state.read()
                )
                lesson.compiled = self._compiled(example, state, self._calls(moment), mean)
                self._python.warn_if_cut_short()

        self._pending = learn
        return gradient

    def _compiled(
        self, example: Example, state: State, calls: int, mean: Mean | None
    ) -> CompiledStep:
        options, sharing = self._options, None
        if self._ranks.size > 1:
            names = list(map(self._stock.names().__getitem__, map(id, state.parameters)))
            order = sorted(range(len(names)), key=names.__getitem__)
            sharing = Sharing(self._ranks, order, [example.loss, *example.gradients])
            if mean is not None:
                example = example._replace(
                    loss=torch.full_like(example.loss, mean.loss),
                    gradients=[mean.gradients[name] for name in names],
                )
        return CompiledStep(example, state, options.compile, calls, options.memory_limit, sharing)

    def _agrees(self, lesson: _Lesson, recording: Recording) -> bool:
        """Whether `recording` is the second of two alike. Buffers that it reveals become inputs."""
        earlier, lesson.earlier = lesson.earlier, None
        if recording.written:
            lesson.buffers += recording.written
            storages = {id(each.untyped_storage()) for each in lesson.buffers}
            is_placed = all(
                each.device == self._options.placement.device for each in lesson.buffers
            )
            if (
                len(lesson.recordings) >= _MOST_RECORDINGS
                or len(storages) < len(lesson.buffers)
                or not is_placed
            ):
                raise UntraceableError("it writes to tensors that a graph cannot follow")
            known = set(map(id, self._stock.buffers))
            self._stock.buffers += [each for each in recording.written if id(each) not in known]
        elif earlier is None:
            lesson.earlier = recording
        elif why := difference(earlier, recording):
            raise UntraceableError(why)
        return earlier is not None and not recording.written

    def _python_state(self) -> PythonState:
        svi, rest = self._stock.svi, self._rest
        roots = {"model": svi.model, "guide": svi.guide, "loss": svi.loss_and_grads}
        state = PythonState({**roots, "args": rest.args, "kwargs": rest.kwargs})
        for parameter in self._stock.parameters.values():
            if parameter in svi.optim.optim_objs:
                state.also_watch(
                    "optim", optimizer_of(svi.optim, parameter).param_groups[0], parameter
                )
        return state


def _record_gradient(
    stock: StockSteps, state: State, call: Call, batch: Sequence[Tensor]
) -> tuple[Gradient, Recording]:
    """Stock SVI's loss and gradient, and a recording of them as `Example` describes."""
    found: list[Gradient] = []

    def gradients() -> list[Tensor]:
        for parameter in state.parameters:
            if parameter.grad is None:  # The optimiser would have found its old zeros.
                parameter.grad = torch.zeros_like(parameter)
        return [each.grad for each in state.parameters if each.grad is not None]

    def differentiate() -> list[Tensor]:
        with LossAsTensor():
            found.append(stock.loss_and_grads(call))
        loss = torch.as_tensor(found[0].loss, device=state.parameters[0].device)
        return [widened(loss.detach().reshape(())), *gradients(), *state.buffers]

    try:
        for parameter in state.parameters:
            parameter.grad = None  # Or the graph would add to it.
        with torch.autograd.set_multithreading_enabled(False):
            recording = record_live(differentiate, [*state.parameters, *state.buffers, *batch])
    finally:
        gradients()
    return found[0], recording


def _running_statistics(python: PythonState) -> list[Tensor]:
    tracking = [each for each in python.modules if vars(each).get("track_running_stats")]
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


def _may_be_ours(error: Exception) -> bool:
    """Whether recording may have caused `error`. If not, stock SVI would have raised it too."""
    traceback: Any = error.__traceback__
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    is_users = not is_library(str(traceback.tb_frame.f_globals.get("__name__")))
    return not (isinstance(error, BadStep | ValueError) or is_users)
