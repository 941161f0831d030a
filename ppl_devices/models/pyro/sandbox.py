"""Running a user's model without leaving a mark on it, on Pyro or on the random state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.nn import PyroModule
from torch import nn

from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.random import next_seed, seeded
from ppl_devices.core.undo import remember
from ppl_devices.transfer.pyro_private import module_name
from ppl_devices.transfer.wrap import unwrap


class Isolation:
    """Remembers the modules that a run touches, so that they can be put back."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._seen: dict[int, nn.Module] = {}

    def protect(self, fn: Any) -> None:
        """Cover `fn` if it is a module or a method of one."""
        fn = unwrap(fn)
        root = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
        if not isinstance(root, nn.Module) or id(root) in self._seen:
            return
        displaced = []
        for module in root.modules():
            if id(module) in self._seen or isinstance(module, nn.modules.lazy.LazyModuleMixin):
                continue
            self._seen[id(module)] = module
            self._remember(module)
            if isinstance(module, PyroModule):
                displaced += _prefer_own_parameters(module)
        if displaced:
            warn(
                f"The parameter store holds other values for {quoted(displaced)} than this "
                f"{type(root).__name__} does, as after fitting a second one of its class. Its own "
                "values are used. To use the store's, call it once with the model's arguments."
            )

    def _remember(self, module: nn.Module) -> None:
        tables = [vars(module), *(v for v in vars(module).values() if isinstance(v, dict))]
        for table in tables:
            remember(self._undo, table)
        if module.training and getattr(module, "track_running_stats", False):
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.clone())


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
    with store.scope(store.get_state()) as after:
        yield
    # A moved SVI finishes moving a parameter, and its constraint's bounds, when it first uses it.
    kept = [name for name in before if after["params"].get(name) is before[name]]
    store.set_state({"params": {}, "constraints": {k: after["constraints"][k] for k in kept}})


@contextmanager
def isolated(seed: int | None) -> Iterator[Isolation]:
    """A context to run models in. Without a seed, one is derived from torch's present state."""
    if seed is None:
        with torch.random.fork_rng(devices=[]):
            seed = next_seed()
    with ExitStack() as undo:
        undo.enter_context(seeded(seed))
        undo.enter_context(_scratch_store())
        undo.enter_context(poutine.block())
        # As in Pyro's MCMC: masked data may be NaN. Checks also stop `vmap`.
        undo.enter_context(pyro.validation_enabled(False))
        undo.enter_context(torch.no_grad())
        isolation = Isolation(undo)
        undo.enter_context(
            nn.modules.module.register_module_forward_pre_hook(
                lambda module, _: isolation.protect(module)
            )
        )
        yield isolation
