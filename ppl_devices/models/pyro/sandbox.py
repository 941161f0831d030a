"""Running a user's model without leaving a mark on it, on Pyro or on the random state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import pyro
import torch
from pyro import poutine
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ppl_devices.core.autograd import differentiating
from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.random import private_randomness, seeded
from ppl_devices.core.torch_private import DisableTorchFunction, own_buffers, without_dispatch_modes
from ppl_devices.core.undo import remember_attributes, remember_values
from ppl_devices.transfer.pyro_private import module_name, stored_names, stored_tensors
from ppl_devices.transfer.wrap import unwrap

_innermost: ContextVar[ExitStack | None] = ContextVar("sandbox", default=None)


@contextmanager
def sandbox(
    *models: object,
    seed: int = 0,
    grad: bool = False,
    validate: bool | None = False,
    device: torch.device = CPU,
    keeps_setup: bool = False,
) -> Iterator[None]:
    """Hide runs from the caller's handlers, and put back generators, store, modules and gradients.

    Args:
        models: modules, or methods of modules, to protect. Any module that is called is too.
        validate: whether Pyro validates; `None` leaves that as it is. It is off by default, as in
            Pyro's MCMC: masked data may be NaN, and the checks stop `vmap`.
        device: one whose generator must be covered even if nothing has used it yet.
        keeps_setup: keep the parameters and attributes that a first call creates.
    """
    seen: dict[int, nn.Module] = {}

    def protect(model: object, _: object = None) -> None:
        # torch calls this hook in every thread, and also while an inner sandbox is in charge.
        if _innermost.get() is undo:
            with DisableTorchFunction(), without_dispatch_modes():
                _protect(model, seen, undo, keeps_setup)

    with ExitStack() as undo:
        undo.callback(_innermost.reset, _innermost.set(undo))
        undo.enter_context(private_randomness([device], seed))
        undo.enter_context(seeded(seed))
        undo.enter_context(poutine.block())
        undo.enter_context(differentiating() if grad else torch.no_grad())
        if validate is not None:
            undo.enter_context(pyro.validation_enabled(validate))
        undo.enter_context(_growing_store() if keeps_setup else _scratch_store())
        for model in models:
            protect(model)
        undo.enter_context(nn.modules.module.register_module_forward_pre_hook(protect))
        yield


def _protect(model: object, seen: dict[int, nn.Module], undo: ExitStack, keeps_setup: bool) -> None:
    model = unwrap(model)
    root = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    if not isinstance(root, nn.Module) or id(root) in seen:
        return
    displaced = []
    for module in root.modules():
        if id(module) in seen or isinstance(module, nn.modules.lazy.LazyModuleMixin):
            continue
        seen[id(module)] = module
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.layout is torch.strided and not buffer.is_meta:
                remember_values(undo, buffer)
                undo.callback(own_buffers(module).__setitem__, name, buffer)
        for parameter in module.parameters(recurse=False):
            _set_gradient_aside(parameter, undo)
        if keeps_setup:
            continue
        remember_attributes(undo, module)
        if isinstance(module, PyroModule):
            displaced += _prefer_own_parameters(module)
    if displaced:
        warn(
            f"The parameter store holds other values for {quoted(displaced)} than this "
            f"{type(root).__name__} does, as after fitting a second one of its class. Its own "
            "values are used. To use the store's, call it once with the model's arguments."
        )


def _set_gradient_aside(parameter: Tensor, undo: ExitStack) -> None:
    if not is_lazy(parameter) and parameter.is_leaf:
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None


def _prefer_own_parameters(module: PyroModule) -> list[str]:
    """Drop the store's namesakes, which Pyro would put in place of the module's parameters."""
    store = pyro.get_param_store()
    stored = dict(store.named_parameters())
    differing = []
    for local, own in module.named_parameters(module_name(module), recurse=False):
        name = local.removesuffix("_unconstrained")
        if name != local and stored.get(name, own) is not own:
            del store[name]
            if not torch.equal(stored[name].cpu(), own.cpu()):
                differing.append(name)
    return differing


@contextmanager
def _scratch_store() -> Iterator[None]:
    """Undo additions to the parameter store, and removals from it."""
    store = pyro.get_param_store()
    before = dict(store.named_parameters())
    with store.scope(store.get_state()) as after, ExitStack() as undo:
        for parameter in before.values():
            _set_gradient_aside(parameter, undo)
        yield
    # A moved SVI finishes moving a parameter, and its constraint's bounds, when it first uses it.
    kept = [name for name in before if after["params"].get(name) is before[name]]
    store.set_state({"params": {}, "constraints": {k: after["constraints"][k] for k in kept}})


@contextmanager
def _growing_store() -> Iterator[None]:
    """Keep new parameters, without a gradient, and put back the old ones and their gradients."""
    store = pyro.get_param_store()
    before = {name: (x, x.grad) for name, x in stored_tensors(store).items() if not is_lazy(x)}
    for tensor, _ in before.values():
        tensor.grad = None
    try:
        yield
    finally:
        for name, now in stored_tensors(store).items():
            now.grad = before[name][1] if name in before and now is not before[name][0] else None
        for name, (tensor, gradient) in before.items():
            tensor.grad = gradient
            # A module's parameter has taken a loaded one's place for good. A running baseline
            # is replaced at every call.
            if not isinstance(stored_tensors(store).get(name), nn.Parameter):
                stored_tensors(store)[name], stored_names(store)[tensor] = tensor, name
