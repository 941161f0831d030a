"""Stock SVI's step, taken so that a bad one leaves no mark and can be explained."""

import contextlib
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import constraints
from pyro.infer import SVI
from pyro.infer.util import zero_grads
from pyro.optim.clipped_adam import ClippedAdam
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.random import RandomStates, random_states, set_random_states
from ppl_devices.inference.fitting._batches import Call
from ppl_devices.models.pyro.scores import log_probs
from ppl_devices.transfer.pyro_private import clip_arguments

Noise = Callable[[], AbstractContextManager[Any]]
Site = dict[str, Any]


class BadStep(Exception):
    """Says what is not finite, where, and whether the update before it was undone."""

    def __init__(self, what: str, site: str | None, stepped_back: bool = False) -> None:
        super().__init__(what)
        self.what, self.site, self.stepped_back = what, site, stepped_back


class Gradient(NamedTuple):
    """A step but for its update. The gradients are in the parameters."""

    loss: Any
    parameters: list[Tensor]
    sites: Sequence[Site] = ()


class _Sites(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.samples: list[Site] = []

    def _pyro_post_sample(self, msg: Site) -> None:
        self.samples.append(msg)


class _Parameters(Messenger):
    """Those that a run uses. Under `module_local_params` some come bare, and names may clash."""

    def __init__(self) -> None:
        super().__init__()
        self.used: dict[str, Tensor] = {}
        self.constraints: dict[str, Any] = {}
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


class StockSteps:
    """`SVI.step` in two halves, with a check between them.

    Attributes:
        parameters: by name, all that a step has used.
        constraints: by name.
        buffers: tensors that a bad step must not change, such as running statistics.
        previous: parameters, each with its value before the last update.
        handler: makes a handler to go around every run of the loss.
    """

    def __init__(self, svi: SVI, device: torch.device) -> None:
        self.svi = svi
        self.handler: Noise = contextlib.nullcontext
        self.parameters: dict[str, Tensor] = {}
        self.constraints: dict[str, Any] = {}
        self.buffers: list[Tensor] = []
        self.previous: Sequence[tuple[Tensor, Tensor]] = ()
        self.device = device

    def names(self) -> dict[int, str]:
        """By identity. A parameter with several names goes by the last in the alphabet."""
        return {id(self.parameters[name]): name for name in sorted(self.parameters)}

    def random_states(self) -> RandomStates:
        return random_states([self.device])

    def loss_and_grads(self, call: Call) -> Gradient:
        """The first half of `SVI.step`."""
        svi, capture = self.svi, _Parameters()
        used = capture.used
        try:
            with capture, self.handler():
                loss = svi.loss_and_grads(svi.model, svi.guide, *call.args, **call.kwargs)
        finally:
            for name, constraint in capture.constraints.items():
                self.constraints.setdefault(name, constraint)
            self.parameters.update(used)
        if isinstance(loss, tuple | list):
            raise UnsupportedTypeError(f"loss must give one number; found a {type(loss).__name__}.")
        return Gradient(loss, list({id(each): each for each in used.values()}.values()))

    def gradient(
        self,
        call: Callable[[], Call],
        noise: Noise = contextlib.nullcontext,
        run: Callable[[], Gradient] | None = None,
    ) -> Gradient:
        """`run`, which is `loss_and_grads` by default. Raises `BadStep` if that is not finite."""
        buffers = [(buffer, buffer.clone()) for buffer in self.buffers]
        generators, sites = self.random_states(), _Sites()

        def again() -> tuple[float, list[Site]]:
            set_random_states(generators)
            return self.evaluate(call(), noise)

        try:
            try:
                with noise(), sites:
                    loss, parameters, _ = run() if run else self.loss_and_grads(call())
            except ValueError as error:
                # Validation meets a NaN before the loss does.
                if _culprit(sites.samples) is None and _culprit(again()[1]) is None:
                    raise
                raise self._bad_loss("The loss is not finite", sites.samples, again) from error
            loss = float(loss.detach() if isinstance(loss, Tensor) else loss)
            if not math.isfinite(loss):
                raise self._bad_loss(f"The loss is {loss}", sites.samples, again)
            self._check_gradients(parameters, again)
        except BaseException:
            zero_grads(self.parameters.values())
            assign(buffers)
            raise
        return Gradient(loss, parameters, sites.samples)

    def update(self, parameters: Sequence[Tensor]) -> None:
        """The second half of `SVI.step`."""
        self.previous = [(each, each.detach().clone()) for each in parameters]
        self.svi.optim(parameters)
        zero_grads(parameters)

    def evaluate(self, call: Call, noise: Noise) -> tuple[float, list[Site]]:
        """The loss and the sites, with no gradient. An error gives NaN."""
        svi, sites = self.svi, _Sites()
        try:
            with pyro.validation_enabled(False), noise(), sites, self.handler():
                loss = svi.loss(svi.model, svi.guide, *call.args, **call.kwargs)
        except Exception:  # The error that led here says more than this one would.
            return math.nan, sites.samples
        return float(loss.detach() if isinstance(loss, Tensor) else loss), sites.samples

    def _bad_loss(
        self, what: str, sites: list[Site], again: Callable[[], tuple[float, list[Site]]]
    ) -> BadStep:
        """Undoes the last update if that, and not this step's data or noise, is to blame."""
        site = _culprit(sites)
        loss, sites = again()
        site = site or _culprit(sites)
        if math.isfinite(loss) or not self.previous:
            return BadStep(what, site)
        present = [(each, each.detach().clone()) for each, _ in self.previous]
        assign(self.previous)
        if math.isfinite(again()[0]):
            return BadStep(what, site, stepped_back=True)
        assign(present)
        return BadStep(what, site)

    def _check_gradients(
        self, parameters: Sequence[Tensor], again: Callable[[], tuple[float, list[Site]]]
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
                site = _gradient_culprit(again()[1], parameter)
                raise BadStep(f'The gradient of "{name}" is not finite', site)


def assign(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    with torch.no_grad():
        for tensor, value in pairs:
            tensor.copy_(value)


def _culprit(sites: Sequence[Site]) -> str | None:
    """NaN comes first, since under enumeration a log probability of minus infinity may be meant."""
    totals = [(name, float(log_prob.detach().sum())) for name, log_prob in log_probs(sites)]
    bad = [(not math.isnan(total), name) for name, total in totals if not math.isfinite(total)]
    return min(bad, key=lambda each: each[0])[1] if bad else None


def _gradient_culprit(sites: Sequence[Site], parameter: Tensor) -> str | None:
    for name, log_prob in log_probs(sites):
        if log_prob.requires_grad:
            total = log_prob.sum()
            (found,) = torch.autograd.grad(total, parameter, retain_graph=True, allow_unused=True)
            if found is not None and not found.to_dense().isfinite().all():
                return name
    return None
