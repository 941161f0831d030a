"""The state of a fit, and stock SVI's step on it, taken so that a bad one changes nothing."""

import contextlib
import functools
import math
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import pyro
import torch
from pyro.distributions import constraints
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.util import zero_grads
from pyro.optim.clipped_adam import ClippedAdam
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions.constraints import Constraint

from ppl_devices.checkpoint.optimizers import optimizer_in
from ppl_devices.core.checks import is_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.placement import Placement
from ppl_devices.core.random import (
    RandomStates,
    host_states,
    random_states,
    set_host_states,
    set_random_states,
)
from ppl_devices.core.undo import remember, remember_values
from ppl_devices.inference.fitting._autoguides import separate_from_priors, warning_of_other_rows
from ppl_devices.inference.fitting._bad_step import BadStep, Site, bad_site, site_with_bad_gradient
from ppl_devices.inference.fitting._batches import Arguments, Batch
from ppl_devices.inference.fitting._buffers import drawn_buffers, running_statistics, writable
from ppl_devices.inference.fitting.step.losses import without_value
from ppl_devices.models.errors import without_values
from ppl_devices.models.pyro.advice import explaining_arrays, masked_values
from ppl_devices.transfer.move import move
from ppl_devices.transfer.pyro_private import clip_arguments, stored_constraints, stored_tensors
from ppl_devices.transfer.python_state import PythonState

Handler = Callable[[], AbstractContextManager[object]]
Evaluation = tuple[float, list[Site]]


class Gradient(NamedTuple):
    """A step but for its update. The gradients are in the parameters.

    Attributes:
        mean: the gradients by name, if they and the loss are the mean over ranks.
    """

    loss: float
    parameters: list[Tensor]
    sites: Sequence[Site]
    mean: Mapping[str, Tensor] | None = None


class _SampleRecorder(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.samples: list[Site] = []

    def _pyro_post_sample(self, msg: Site) -> None:
        self.samples.append(msg)


class _ParameterRecorder(Messenger):
    """Those that a run uses. Under `module_local_params` some come bare, and names may clash."""

    def __init__(self) -> None:
        super().__init__()
        self.used: dict[str, Tensor] = {}
        self.constraints: dict[str, Constraint] = {}
        self._is_local = pyro.settings.get("module_local_params")

    def _pyro_post_param(self, msg: Site) -> None:
        name, value = msg["name"], msg["value"]
        if self._is_local and not hasattr(value, "unconstrained"):
            if not isinstance(value, nn.Parameter):
                return  # The initial value of a `PyroParam` that is being made.
            tensor: Tensor = value
        else:
            tensor = value.unconstrained()
        if self._is_local and self.used.get(name, tensor) is not tensor:
            raise InvalidValueError(
                f'Two modules have a parameter named "{name}", and only one would be trained. '
                "Rename one, or make both modules attributes of one PyroModule."
            )
        self.used[name] = tensor
        self.constraints[name] = msg["kwargs"].get("constraint", constraints.real)


class FitState:
    """All that the steps of a fit change. Others read its attributes, and only it writes them.

    Args:
        arguments: those that every step has, on the device.
        handler: makes a handler to go around every run of the loss.

    Attributes:
        has_loss: false for a loss that gives only a gradient. Each of `losses` is then infinity.
        losses: those of the steps taken. Whatever is raised, the parameters match them.
        parameters: by name, all that a step has used.
        constraints: by name.
        buffers: tensors that steps write in place, such as running statistics.
        first_parameters: the names of those that the first step used.
        first_python: the Python state after the first step, which has built the guide.
    """

    def __init__(
        self, svi: SVI, arguments: Arguments, placement: Placement, handler: Handler
    ) -> None:
        self.svi, self.placement, self.device = svi, placement, placement.device
        self._arguments, self._handler = arguments, handler
        elbo = without_value(svi.loss)
        self.has_loss = elbo is None
        self._evaluate = svi.loss if elbo is None else functools.partial(Trace_ELBO.loss, elbo)
        self.losses = array("d")
        self.parameters: dict[str, Tensor] = {}
        self.constraints: dict[str, Constraint] = {}
        self.buffers = running_statistics(self.python_state())
        self.first_parameters: list[str] = []
        self.first_python: PythonState | None = None
        self._written_paths: Collection[str] = ()
        # Each parameter of the last update, with its value before it.
        self._previous: Sequence[tuple[Tensor, Tensor]] = ()
        # Each buffer with its value before the present step, until that step's update is made.
        self._old_buffers: Sequence[tuple[Tensor, Tensor]] = ()

    def call(self, batch: Batch, tensors: Sequence[Tensor] | None = None) -> Arguments:
        return batch.call(batch.placed() if tensors is None else tensors, self._arguments)

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """A parameter with several names goes by the last in the alphabet."""
        names = {id(self.parameters[name]): name for name in sorted(self.parameters)}
        return [names[id(each)] for each in parameters if id(each) in names]

    def random_states(self) -> RandomStates:
        return random_states([self.device])

    def python_state(self) -> PythonState:
        svi, (args, kwargs) = self.svi, self._arguments
        roots = {"model": svi.model, "guide": svi.guide, "loss": svi.loss_and_grads}
        python = PythonState({**roots, "args": args, "kwargs": kwargs})
        for parameter, optimizer in self._optimizers():
            python.also_watch("optim", optimizer.param_groups[0], parameter)
        return python

    def changing_tensors(self) -> dict[str, Tensor]:
        """By path, those that steps write, and those that a guide drew when it was built."""
        now, first = self.python_state(), self.first_python
        paths = {*self._written_paths, *(first.written(now) if first else ())}
        return writable(now, [*self.buffers, *drawn_buffers(self.svi)], paths)

    def frozen_parameters(self) -> dict[str, Tensor]:
        """Those of modules that take no gradient, or take one that Pyro does not hear of."""
        trained = set(self.parameters.values())
        return {
            path: x.detach()
            for path, x in self.python_state().tensors.items()
            if isinstance(x, nn.Parameter)
            if not x.requires_grad or (x.grad is not None and x not in trained)
        }

    def loss_and_grads(self, call: Arguments) -> tuple[float | Tensor, list[Tensor]]:
        """The first half of `SVI.step`. Gives the loss, and the parameters that it used."""
        svi, seen = self.svi, _ParameterRecorder()
        try:
            with seen, self._handler(), explaining_arrays():
                loss = svi.loss_and_grads(svi.model, svi.guide, *call.args, **call.kwargs)
        finally:
            for name, constraint in seen.constraints.items():
                self.constraints.setdefault(name, constraint)
            self.parameters.update(seen.used)
        if not (isinstance(loss, Tensor) or is_number(loss)):
            raise UnsupportedTypeError(f"loss must give one number; found a {type(loss).__name__}.")
        return loss, list({id(each): each for each in seen.used.values()}.values())

    def gradient(
        self,
        batch: Batch,
        noise: Handler = contextlib.nullcontext,
        run: Callable[[], tuple[float | Tensor, list[Tensor]]] | None = None,
    ) -> Gradient:
        """The first half of a step. Raises `BadStep` if the loss or a gradient is not finite.

        Args:
            run: is called in place of `loss_and_grads`, as when the step is recorded.
        """
        self._old_buffers = [(buffer, buffer.clone()) for buffer in self.buffers]
        generators, sites, known = self.random_states(), _SampleRecorder(), len(self.parameters)
        rows = contextlib.nullcontext() if known else warning_of_other_rows(self.python_state)

        def again() -> Evaluation:
            set_random_states(generators)
            return self.evaluate(self.call(batch), noise)

        try:
            try:
                with noise(), sites, rows:
                    loss, parameters = run() if run else self.loss_and_grads(self.call(batch))
            except ValueError as error:
                # With validation on, Pyro raises this for a NaN that would have reached the loss.
                if bad_site(sites.samples) is None and bad_site(found := again()[1]) is None:
                    if advice := masked_values(found):
                        raise InvalidValueError(f"{without_values(error)}.{advice}") from error
                    raise
                raise self._bad_loss("The loss is not finite", sites.samples, again) from error
            if not math.isfinite(loss := _number(loss)) and self.has_loss:
                raise self._bad_loss(f"The loss is {loss}", sites.samples, again)
            self._check_gradients(parameters, again)
        except BaseException:
            self.discard_gradient()
            raise
        if len(self.parameters) > known:
            separate_from_priors(parameters, self.python_state())
        return Gradient(loss, parameters, sites.samples)

    def discard_gradient(self) -> None:
        zero_grads(self.parameters.values())
        assign(self._old_buffers)

    def update(self, gradient: Gradient) -> None:
        """The second half of `SVI.step`."""
        previous = [(each, each.detach().clone()) for each in gradient.parameters]
        self.svi.optim(gradient.parameters)
        zero_grads(gradient.parameters)
        self.add_steps([gradient.loss], previous)

    def evaluate(self, call: Arguments, noise: Handler) -> Evaluation:
        """The loss and the sites, with no gradient. An error gives NaN."""
        svi, sites = self.svi, _SampleRecorder()
        try:
            with pyro.validation_enabled(False), noise(), sites, self._handler():
                loss = self._evaluate(svi.model, svi.guide, *call.args, **call.kwargs)
        except Exception:  # The error that led here says more than this one would.
            return math.nan, sites.samples
        return _number(loss), sites.samples

    def add_steps(self, losses: Iterable[float], previous: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`previous` has each parameter of the last step, with its value before that."""
        self.losses.extend(losses)
        self._previous, self._old_buffers = list(previous), ()

    def add_parameter(self, name: str, parameter: Tensor, constraint: Constraint) -> None:
        """It goes last, even if it is known already."""
        self.parameters.pop(name, None)
        self.parameters[name] = parameter
        self.constraints.setdefault(name, constraint)

    def add_buffers(self, tensors: Iterable[Tensor]) -> None:
        self.buffers = list({id(each): each for each in (*self.buffers, *tensors)}.values())

    def expect_writes(self, paths: Collection[str]) -> None:
        """The steps of an earlier process wrote the tensors at `paths`."""
        self._written_paths = paths

    def finish_setup(self) -> PythonState:
        """After the first step, which has made the parameters and brought them to the device."""
        python, trained = self.python_state(), set(map(id, self.parameters.values()))
        for module in python.modules:
            is_split = not all(map(self.placement.holds, module.buffers()))
            if is_split and any(id(each) in trained for each in module.parameters()):
                move(module, self.placement)
                python = self.python_state()
        self.buffers = running_statistics(python)
        self.first_python = self.first_python or python
        self.first_parameters = self.first_parameters or list(self.parameters)
        return python

    @contextlib.contextmanager
    def undoing(self) -> Iterator[ExitStack]:
        """Puts back tensors, store, optimiser and generators, all in place.

        Graphs hold those very tensors, so none may be replaced. Unlike in a `sandbox`, the code
        inside may be a real step, with the fit's own noise and handlers. `pop_all()` keeps it.
        """
        store, optimizers = pyro.get_param_store(), [each for _, each in self._optimizers()]
        tables = [each.param_groups[0] for each in optimizers]
        tables += [state for each in optimizers for state in each.state.values()]
        tensors = [*self.parameters.values(), *self.buffers, *self.changing_tensors().values()]
        tensors += [x for table in tables for x in table.values() if isinstance(x, Tensor)]
        tables += [self.parameters, self.constraints]
        with ExitStack() as undo:
            remember(undo, *tables, stored_tensors(store), stored_constraints(store))
            for parameter in self.parameters.values():
                if parameter.grad is None:
                    undo.callback(setattr, parameter, "grad", None)
            remember_values(undo, *set(tensors))
            undo.callback(self.losses.__delitem__, slice(len(self.losses), None))
            undo.callback(self.add_steps, (), self._previous)
            undo.callback(set_random_states, self.random_states())
            undo.callback(set_host_states, host_states())
            yield undo

    def _optimizers(self) -> list[tuple[Tensor, torch.optim.Optimizer]]:
        held = self.svi.optim.optim_objs
        return [(x, optimizer_in(held[x])) for x in self.parameters.values() if x in held]

    def _bad_loss(self, what: str, sites: list[Site], again: Callable[[], Evaluation]) -> BadStep:
        """Undoes the last update if that, and not this step's data or noise, is to blame."""
        site = bad_site(sites)
        loss, sites = again()
        site = site or bad_site(sites)
        if math.isfinite(loss) or not self._previous:
            return BadStep(what, site)
        present = [(each, each.detach().clone()) for each, _ in self._previous]
        assign(self._previous)
        if math.isfinite(again()[0]):
            return BadStep(what, site, stepped_back=True)
        assign(present)
        return BadStep(what, site)

    def _check_gradients(
        self, parameters: Sequence[Tensor], again: Callable[[], Evaluation]
    ) -> None:
        gradients = [each.grad for each in parameters if each.grad is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        totals = [each.sum().to(self.device) for each in dense]
        if not totals or torch.stack(totals).isfinite().all():
            return
        optim = self.svi.optim
        for name, parameter in self.parameters.items():
            if parameter.grad is None or (gradient := parameter.grad.to_dense()).isfinite().all():
                continue
            clips = clip_arguments(optim, parameter)
            clamps = optim.pt_optim_constructor is ClippedAdam or "clip_value" in clips
            if gradient.isnan().any() or not clamps or "clip_norm" in clips:
                what, sites = f'The gradient of "{name}" is not finite', again()[1]
                site = site_with_bad_gradient(sites, parameter)
                raise BadStep(what, site, advice=masked_values(sites))


def assign(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    with torch.no_grad():
        for tensor, value in pairs:
            tensor.copy_(value)


def _number(loss: float | Tensor) -> float:
    return float(loss.detach() if isinstance(loss, Tensor) else loss)
