"""What Pyro's objects need in order to move, beyond their attributes. Does not import Pyro."""

import functools
from typing import Any

from ppl_devices.core.errors import warn
from ppl_devices.core.placement import Placement
from ppl_devices.transfer.adapters import IMMUTABLE, RECORD, Attributes, adapt, qualified_name
from ppl_devices.transfer.pyro_private import (
    BASELINE_PREFIX,
    GUIDE_MODEL,
    JIT_LOSSES,
    JIT_POTENTIAL,
    PLATE_INDICES,
    POTENTIAL_MAKER,
    declared_params,
    global_store,
    has_local_parameters,
    module_context,
    module_name,
    pending_states,
    run_chains_in_turn,
    runs_in_this_process,
)
from ppl_devices.transfer.store import (
    BOUND_TO_STORE,
    StoreEntry,
    UsesStore,
    entries_named,
    entries_of,
)
from ppl_devices.transfer.torch_adapters import Module
from ppl_devices.transfer.wrap import rewrap


class _CallsModels(Attributes):
    """An object whose attributes named in `models` are wrapped when it moves."""

    stateful = True
    models: tuple[str, ...] = ("model", "guide")
    adopts = False  # Whether the wraps move each parameter that they meet.

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        for name in self.models:
            if parts.get(name) is not None and not _is_made_by_pyro(parts[name]):
                parts[name] = rewrap(parts[name], placement, adopts=self.adopts)


def _is_made_by_pyro(potential: object) -> bool:
    """Pyro's own potential function holds the model, which is wrapped there."""
    method = potential.func if type(potential) is functools.partial else potential
    return qualified_name(type(getattr(method, "__self__", None))) == POTENTIAL_MAKER


class _PyroModule(Module):
    def entries(self, obj: Any) -> list[StoreEntry]:
        # By name as well: at its next call the module takes whatever the store has under its names.
        prefix = f"{module_name(obj)}." if module_name(obj) else ""
        takes_from_store = module_context(obj).used and not has_local_parameters(obj)
        names = [prefix + name for name in declared_params(obj)] if takes_from_store else []
        return super().entries(obj) + entries_named(names)

    def copy_obstacle(self, obj: Any) -> str | None:
        return BOUND_TO_STORE if self.entries(obj) else None


class _AutoGuide(_PyroModule):
    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        # A guide that has not run yet takes its device from a run of the model.
        if parts.get(GUIDE_MODEL):
            (model,) = parts[GUIDE_MODEL]
            if (wrapped := rewrap(model, placement)) is not model:
                parts[GUIDE_MODEL] = (wrapped,)

    def copy_obstacle(self, obj: Any) -> str | None:
        return None if has_local_parameters(obj) else BOUND_TO_STORE


class _RunsModels(_CallsModels, Module):
    """`Predictive`, and the module that calling an ELBO gives."""


class _PyroOptim(UsesStore):
    uncopyable = BOUND_TO_STORE

    def entries(self, obj: Any) -> list[StoreEntry]:
        return entries_of(obj.optim_objs) + entries_named(pending_states(obj))


class _GraphElbo(UsesStore):
    def entries(self, obj: Any) -> list[StoreEntry]:
        # Its running baselines are in the store, but no optimiser knows of them.
        return [StoreEntry(name) for name in global_store() if name.startswith(BASELINE_PREFIX)]


class _MCMC(Attributes):
    stateful = always_finishes = True  # Its kernel may have been built with a wrapped model.

    def finish(self, obj: Any, placement: Placement) -> None:
        if placement.device.type == "cpu" or runs_in_this_process(obj):
            return
        if obj.sampler.ctx.get_start_method() != "fork":
            return
        warn(
            f"Forked processes cannot use {placement.device}, so this MCMC will run its chains one "
            'after another. For parallel chains, build it with mp_context="spawn".'
        )
        run_chains_in_turn(obj)


class _NamesDevice(Attributes):
    """A plate, or the distribution of its indices."""

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        if parts.get("device") not in (None, placement.device):
            parts["device"] = placement.device
        if parts.get("use_cuda") is not None:
            parts["use_cuda"] = None


adapt(_PyroModule(), "pyro.nn.module.PyroModule")
adapt(
    _AutoGuide(),
    "pyro.infer.autoguide.guides.AutoGuide",
    "pyro.infer.autoguide.effect.AutoMessenger",
    "pyro.contrib.easyguide.easyguide.EasyGuide",
)
adapt(_RunsModels(owns_parameters=False), "pyro.infer.predictive.Predictive")
adapt(_RunsModels(), "pyro.infer.elbo.ELBOModule")
adapt(_PyroOptim(), "pyro.optim.optim.PyroOptim")
_SVI = _CallsModels(owns_parameters=True, adopts=True, uncopyable=BOUND_TO_STORE)
adapt(_SVI, "pyro.infer.svi.SVI", "pyro.infer.svgd.SVGD")
adapt(_CallsModels(), "pyro.infer.importance.Importance")
adapt(UsesStore(caches=JIT_LOSSES), "pyro.infer.elbo.ELBO")
adapt(_GraphElbo(caches=JIT_LOSSES), "pyro.infer.tracegraph_elbo.TraceGraph_ELBO")
adapt(Attributes(stateful=True, caches=("compiled",)), "pyro.ops.jit.CompiledFunction")
adapt(_CallsModels(models=("model", "potential_fn")), "pyro.infer.mcmc.mcmc_kernel.MCMCKernel")
adapt(_CallsModels(models=("model",), caches=(JIT_POTENTIAL,)), POTENTIAL_MAKER)
adapt(_MCMC(), "pyro.infer.mcmc.api.AbstractMCMC")
adapt(_NamesDevice(stateful=True), "pyro.poutine.indep_messenger.IndepMessenger")
adapt(_NamesDevice(), PLATE_INDICES)
adapt(_CallsModels(models=("fn",)), "pyro.poutine.trace_messenger.TraceHandler")
adapt(RECORD, "pyro.poutine.trace_struct.Trace")
adapt(IMMUTABLE, "pyro.distributions.distribution.Distribution")
