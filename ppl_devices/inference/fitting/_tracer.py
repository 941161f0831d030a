"""Recording the first steps of a fit, and running the later ones as their graph.

The recorded steps are stock SVI's own, and they count: the model is never run just to be recorded.
So a fit that cannot be traced is stock SVI from its first step to its last.

A restart is the one exception. It takes the recorded steps again with the noise that they had and
undoes them, which gives the graph that the first process had.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from pyro.infer.util import zero_grads
from torch import Tensor

from ppl_devices.checkpoint.generators import decode_states, encode_states
from ppl_devices.compiler.engine import Engine, with_reason
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.live import Recording, difference
from ppl_devices.core.errors import first_line
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.options import RunOptions
from ppl_devices.core.random import set_random_states
from ppl_devices.inference.fitting._bad_step import BadStep
from ppl_devices.inference.fitting._batches import Batch
from ppl_devices.inference.fitting._recording import (
    RecordedStep,
    as_refusal,
    record_step,
    require_faithful,
)
from ppl_devices.inference.fitting._state import FitState, Gradient
from ppl_devices.inference.fitting.step.compiled import CompiledStep
from ppl_devices.inference.fitting.step.graph import Example, pure_gradient
from ppl_devices.inference.fitting.step.noise import StepNoise
from ppl_devices.inference.fitting.step.shared import Sharing
from ppl_devices.inference.fitting.step.state import flat_state
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.transfer.python_state import PythonState
from ppl_devices.transfer.wrap import written_captures

_MOST_FORMS = 8
_MOST_RECORDINGS = 4
_FEWEST_STEPS = 10  # for the first form, below which compile="auto" does not record
_FEWEST_STEPS_OF_OTHERS = 60
_FREE_HALTS = 8
_STEPS_A_HALT = 20


class _Occasion(NamedTuple):
    """When a step was recorded: after `done` steps, as the `seen`th of its form."""

    done: int
    seen: int
    random: Mapping[str, Tensor]


@dataclass
class _Specialization:
    """What is known of the steps whose batches have one form."""

    parameters: list[Tensor]
    seen: int
    buffers: list[Tensor] = field(default_factory=list)
    occasions: list[_Occasion] = field(default_factory=list)
    has_changed: bool = False  # whether Python state changed in the first recording
    earlier: Recording | None = None
    compiled: CompiledStep | None = None


class Tracer:
    """The graphs of a fit, one for each form of batch.

    Attributes:
        refusal: why the rest of the fit is stock SVI's, if it is.
    """

    def __init__(self, state: FitState, options: RunOptions, steps: int, ranks: Ranks) -> None:
        self._state, self._options, self._steps, self._ranks = state, options, steps, ranks
        self.refusal: str | None = None
        self._forms: dict[Hashable, _Specialization] = {}
        self._stored: dict[str, Any] = {}  # the forms of a checkpoint that have yet to come up
        self._recorded: tuple[RecordedStep, _Occasion] | None = None
        self._halted: StepNoise | None = None  # that of a step that a graph halted at
        self._python: PythonState | None = None
        self._since = 0  # the step at which tracing began
        self._is_uniform = True  # whether one graph could have served every batch so far
        self._engines: Counter[Engine] = Counter()
        self._halts = 0

    def compiled_for(self, batch: Batch) -> CompiledStep | None:
        if batch.change is not None:
            line = self._python.at_line(batch.change) if self._python else ""
            self.refuse(f"`{batch.change}` changes between minibatches{line}")
        if self._stored and (stored := self._stored.pop(repr(batch.form), None)):
            self._record_again(batch, stored)
        known = self._forms.get(batch.form)
        if known and known.compiled and not known.compiled.state.is_in_step():
            self.refuse("minibatches of different shapes train different parameters")
        return known.compiled if known and self.refusal is None else None

    def run(self, compiled: CompiledStep, tensors: Sequence[Sequence[Tensor]]) -> int:
        """Take a step for each batch, and give how many were kept.

        A graph halts at a step that is not finite or fails a check. That one is left to stock SVI.
        """
        if losses := compiled.run(len(tensors), tensors):
            previous = zip(compiled.state.parameters, compiled.previous_values(), strict=True)
            values = losses if self._state.has_loss else [math.inf] * len(losses)
            self._state.add_steps(values, previous)
            self._engines[with_reason(compiled.engine, compiled.state.reason)] += len(losses)
        if len(losses) < len(tensors):
            self._halts, self._halted = self._halts + 1, compiled.take_noise()
        return len(losses)

    def gradient(self, batch: Batch) -> Gradient:
        """The first half of a stock step, recorded if that pays. Call `learn` after its update."""
        if self._halted is not None:
            noise = self._halted
            most = _FREE_HALTS + len(self._state.losses) // _STEPS_A_HALT
            if self._halts > most and self.refusal is None:
                with self._refusing():
                    self.refuse(self._halting_reason(self._forms[batch.form], batch, noise.values))
            self._python = self._state.python_state()
            return self._state.gradient(batch, noise.replaying)
        self._recorded = None
        known, done = self._forms.get(batch.form), len(self._state.losses)
        if known is not None and known.compiled is None:
            known.seen += 1
            occasion = _Occasion(done, known.seen, encode_states(self._state.random_states()))
            has_begun = known.occasions or known.has_changed
            is_wanted = has_begun or self._is_worth_recording(self._calls(occasion))
            if is_wanted and (gradient := self._try_recording(known, batch, occasion)):
                return gradient
        gradient = self._state.gradient(batch)
        self._is_uniform &= batch.form is not None and (known is not None or done == self._since)
        return gradient

    def learn(self, batch: Batch, gradient: Gradient) -> None:
        recorded, halted, self._recorded, self._halted = self._recorded, self._halted, None, None
        with self._refusing():
            if recorded is not None:
                self._compare(self._forms[batch.form], *recorded, gradient)
            elif halted is not None and self.refusal is None:
                self._check_branch(self._forms[batch.form], gradient)
            elif batch.form not in self._forms and self.refusal is None:
                self._add_form(batch.form, gradient.parameters)

    def refuse(self, why: str) -> None:
        self.refusal = self.refusal or why
        self._forms.clear()
        self._stored.clear()

    def watch(self) -> Callable[[], str | None] | None:
        """A test for changes, from now on, to what a graph has taken as fixed."""
        return self._python.watch() if self._python and (self._forms or self._stored) else None

    def engine(self) -> Engine:
        traced, taken = self._engines.total(), len(self._state.losses) - self._since
        if self.refusal is not None:
            reason = (f"after {traced} steps as a graph, " if traced else "") + self.refusal
        elif not self._is_uniform and 2 * traced < taken - _MOST_RECORDINGS:
            reason = "its minibatches differ in shape, or hold more than dense tensors"
        elif not traced:
            reason = "recording a graph would take longer than it would save in a fit so short"
        else:
            return self._engines.most_common(1)[0][0]
        return Engine(kind="eager", device=self._state.device, reason=reason)

    def encode(self) -> dict[str, Any]:
        """Plain data for `resume`, under the keys of format 1."""
        forms = {
            repr(form): {
                "parameters": self._state.names_of(known.parameters),
                "count": known.seen,
                "recordings": [
                    {"done": each.done, "count": each.seen, "random": each.random}
                    for each in known.occasions
                ],
                "noise": known.compiled and known.compiled.noise.position(),
            }
            for form, known in self._forms.items()
        }
        return {
            "engines": [(each.kind, each.reason, count) for each, count in self._engines.items()],
            "halts": self._halts,
            "tracer": {
                "refusal": self.refusal,
                "is_uniform": self._is_uniform,
                "since": self._since,
                "lessons": self._stored | forms,
            },
        }

    def resume(self, stored: Mapping[str, Any] | None) -> None:
        """Call once the guide is built. With nothing `stored`, tracing begins again."""
        self._since = len(self._state.losses)
        if stored is not None:
            own, self._halts = stored["tracer"], stored["halts"]
            self.refusal, self._is_uniform = own["refusal"], own["is_uniform"]
            self._since, self._stored = own["since"], dict(own["lessons"])
            for kind, reason, count in stored["engines"]:
                self._engines[Engine(kind=kind, device=self._state.device, reason=reason)] = count
        with self._refusing():
            self._finish_setup()

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UntraceableError as error:
            self.refuse(str(error))
        except (RuntimeError, MemoryError, TypeError, AssertionError) as error:
            self.refuse(
                "its graph does not fit in memory"
                if is_out_of_memory(error)
                else f"torch cannot replay it ({first_line(error)})"
            )

    def _finish_setup(self) -> None:
        self._python = self._state.finish_setup()
        self._python.require_visible()

    def _add_form(self, form: Hashable, parameters: list[Tensor]) -> None:
        svi, placement = self._state.svi, self._state.placement
        if len(self._state.losses) == self._since + 1:
            self._finish_setup()
        if form is None or len(self._forms) + len(self._stored) == _MOST_FORMS:
            return
        if not any(parameter.grad is not None for parameter in parameters):
            raise UntraceableError("no parameter has a gradient")
        if not all(map(placement.holds, parameters)):
            raise UntraceableError(f"a parameter could not be moved to {placement}")
        if written := [*written_captures(svi.model), *written_captures(svi.guide)]:
            python = self._state.python_state()
            line = python.at_line(python.path_of(written[0]))
            raise UntraceableError(
                f"it writes to a captured tensor that is not on {placement}{line}"
            )
        flat_state(svi.optim, parameters, ())  # It says now if no graph could serve them.
        self._forms[form] = _Specialization(parameters, seen=1)

    def _calls(self, occasion: _Occasion) -> int:
        """How many more steps a form is expected to have."""
        return (
            (self._steps - occasion.done - 1) * occasion.seen // (occasion.done - self._since + 1)
        )

    def _is_worth_recording(self, calls: int) -> bool:
        earlier = (stored["recordings"] for stored in self._stored.values())
        if any(known.occasions for known in self._forms.values()) or any(earlier):
            return calls >= _FEWEST_STEPS_OF_OTHERS or (self._options.compile is True and calls > 1)
        return calls >= (2 if self._options.compile is True else _FEWEST_STEPS)

    def _record_again(self, batch: Batch, stored: Mapping[str, Any]) -> None:
        """Build the graph that an earlier process had for batches like this."""
        state = self._state
        parameters = [state.parameters[name] for name in stored["parameters"]]
        known = self._forms[batch.form] = _Specialization(parameters, stored["count"])
        for each in stored["recordings"]:
            occasion = _Occasion(each["done"], each["count"], each["random"])
            with state.undoing():
                set_random_states(decode_states(occasion.random, state.device))
                try:
                    gradient = self._try_recording(known, batch, occasion)
                except BadStep:  # If this batch is to blame, its own step will say so.
                    del self._forms[batch.form]
                    return
                if gradient is not None and self._recorded is not None:
                    if self._recorded[0].flat.reason is None:
                        state.update(gradient)
                    else:  # An unknown optimiser's step could not be undone, and is not needed.
                        zero_grads(gradient.parameters)
                    self.learn(batch, gradient)
            if self.refusal is not None:
                return
        if known.compiled is not None and stored["noise"] is not None:
            known.compiled.noise.go_to(stored["noise"])

    def _try_recording(
        self, known: _Specialization, batch: Batch, occasion: _Occasion
    ) -> Gradient | None:
        try:
            gradient, step = record_step(self._state, known.parameters, known.buffers, batch)
        except Exception as error:
            if (refusal := as_refusal(error)) is None:
                raise
            self.refuse(str(refusal))
            return None
        self._recorded = step, occasion
        return gradient

    def _compare(
        self, known: _Specialization, step: RecordedStep, occasion: _Occasion, gradient: Gradient
    ) -> None:
        """Compile the recorded step if it is the second of two alike."""
        recording, self._python = step.recording, self._state.python_state()
        require_faithful(step)
        if path := step.python.difference(self._python, [*known.buffers, *recording.written]):
            if known.has_changed or known.occasions:
                line = self._python.at_line(path)
                raise UntraceableError(f"`{path}` changes from step to step{line}")
            known.has_changed = True  # A cache may need two steps to settle, so try once more.
            return
        self._require_same_parameters(step.flat.parameters, known, gradient)
        known.occasions.append(occasion)
        earlier, known.earlier = known.earlier, None
        if recording.written:
            self._add_buffers(known, recording)
        elif earlier is None:
            known.earlier = recording
        elif why := difference(earlier, recording):
            raise UntraceableError(why)
        else:
            self._compile(known, step, self._calls(occasion), gradient)
            self._python.warn_if_cut_short()

    def _require_same_parameters(
        self, trained: Sequence[Tensor], known: _Specialization, gradient: Gradient
    ) -> None:
        now = {each for each in known.parameters if each.grad is not None}
        if others := (set(gradient.parameters) ^ set(known.parameters)) | (now ^ set(trained)):
            name = min(self._state.names_of(others), default="")
            line = self._state.python_state().at_line(name)
            raise UntraceableError(f'only some of its steps train "{name}"{line}')

    def _check_branch(self, known: _Specialization, gradient: Gradient) -> None:
        """A step that the graph left to the model may have changed what the graph holds fixed."""
        assert known.compiled is not None and self._python is not None
        self._require_same_parameters(known.compiled.state.parameters, known, gradient)
        before, now = self._python, self._state.python_state()
        inputs = {*known.parameters, *known.buffers}
        written = [path for path in before.written(now) if now.tensors[path] not in inputs]
        if paths := before.reassigned(now) + written:
            raise UntraceableError(f"`{paths[0]}` changes in some steps{now.at_line(paths[0])}")

    def _halting_reason(self, known: _Specialization, batch: Batch, noise: list[Tensor]) -> str:
        """Why the graph has halted at this step, as at too many before it."""
        assert known.compiled is not None
        guard = known.compiled.failed_guard(batch.placed(), noise)
        return guard.reason if guard else "too many of its steps overflowed in the graph"

    def _add_buffers(self, known: _Specialization, recording: Recording) -> None:
        """What it wrote becomes an input of the graph, so the recording starts over."""
        known.buffers += recording.written
        storages = {id(each.untyped_storage()) for each in known.buffers}
        if (
            len(known.occasions) >= _MOST_RECORDINGS
            or len(storages) < len(known.buffers)
            or any(each.device != self._state.device for each in known.buffers)
        ):
            line = recording.write_lines.get(recording.written[-1].untyped_storage())
            raise UntraceableError("it writes to tensors that a graph cannot follow", line)
        self._state.add_buffers(recording.written)

    def _compile(
        self, known: _Specialization, step: RecordedStep, calls: int, gradient: Gradient
    ) -> None:
        recording, flat, before, rates, batch, gradients, _ = step
        options, loss, sharing = self._options, recording.outputs[0], None
        if self._ranks.size > 1:
            names = self._state.names_of(flat.parameters)
            order = sorted(range(len(names)), key=names.__getitem__)
            sharing = Sharing(self._ranks, order, [loss, *gradients])
            if gradient.mean is not None:
                loss = torch.full_like(loss, gradient.loss)
                gradients = [gradient.mean[name] for name in names]
        after, run = (
            flat.after_step(before, gradients),
            pure_gradient(recording, flat, before, batch),
        )
        example = Example(recording, before, rates, batch, loss, gradients, after, run)
        known.compiled = CompiledStep(
            example, flat, options.compile, calls, options.memory_limit, sharing
        )
