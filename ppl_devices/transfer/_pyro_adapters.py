"""What Pyro's objects need in order to move, beyond their attributes. Does not import Pyro."""

from __future__ import annotations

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


def _wrap_parts(parts: dict[Any, Any], placement: Placement, *names: str, **options: bool) -> None:
    for name in names:
        if parts.get(name) is not None:
            parts[name] = rewrap(parts[name], placement, **options)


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
    revises = True

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        # A guide that has not run yet takes its device from a run of the model.
        if parts.get(GUIDE_MODEL):
            (model,) = parts[GUIDE_MODEL]
            if (wrapped := rewrap(model, placement)) is not model:
                parts[GUIDE_MODEL] = (wrapped,)

    def copy_obstacle(self, obj: Any) -> str | None:
        return None if has_local_parameters(obj) else BOUND_TO_STORE


class _RunsModels(Module):
    """`Predictive`, and the module that calling an ELBO gives."""

    revises = True

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        _wrap_parts(parts, placement, "model", "guide")


class _PyroOptim(UsesStore):
    def entries(self, obj: Any) -> list[StoreEntry]:
        return entries_of(obj.optim_objs) + entries_named(pending_states(obj))

    def copy_obstacle(self, obj: Any) -> str:
        return BOUND_TO_STORE


class _SVI(UsesStore):
    revises = True

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        _wrap_parts(parts, placement, "model", "guide", adopts=True)

    def copy_obstacle(self, obj: Any) -> str:
        return BOUND_TO_STORE


class _Elbo(UsesStore):
    caches = JIT_LOSSES


class _GraphElbo(_Elbo):
    def entries(self, obj: Any) -> list[StoreEntry]:
        # Its running baselines are in the store, but no optimiser knows of them.
        return [StoreEntry(name) for name in global_store() if name.startswith(BASELINE_PREFIX)]


class _Kernel(Attributes):
    stateful = revises = True

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        _wrap_parts(parts, placement, "model")
        if not _is_made_by_pyro(parts.get("potential_fn")):
            _wrap_parts(parts, placement, "potential_fn")


def _is_made_by_pyro(potential: Any) -> bool:
    method = potential.func if type(potential) is functools.partial else potential
    return qualified_name(type(getattr(method, "__self__", None))) == POTENTIAL_MAKER


class _MCMC(Attributes):
    stateful = always_settles = True  # Its kernel may have been built with a wrapped model.

    def settle(self, obj: Any, placement: Placement) -> None:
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

    revises = True

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        if parts.get("device") not in (None, placement.device):
            parts["device"] = placement.device
        if parts.get("use_cuda") is not None:
            parts["use_cuda"] = None


class _CallsModel(Attributes):
    stateful = revises = True
    models: tuple[str, ...]

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        _wrap_parts(parts, placement, *self.models)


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
adapt(_SVI(), "pyro.infer.svi.SVI", "pyro.infer.svgd.SVGD")
adapt(_CallsModel(models=("model", "guide")), "pyro.infer.importance.Importance")
adapt(_Elbo(), "pyro.infer.elbo.ELBO")
adapt(_GraphElbo(), "pyro.infer.tracegraph_elbo.TraceGraph_ELBO")
adapt(Attributes(stateful=True, caches=("compiled",)), "pyro.ops.jit.CompiledFunction")
adapt(_Kernel(), "pyro.infer.mcmc.mcmc_kernel.MCMCKernel")
adapt(_CallsModel(models=("model",), caches=(JIT_POTENTIAL,)), POTENTIAL_MAKER)
adapt(_MCMC(), "pyro.infer.mcmc.api.AbstractMCMC")
adapt(_NamesDevice(stateful=True), "pyro.poutine.indep_messenger.IndepMessenger")
adapt(_NamesDevice(), PLATE_INDICES)
adapt(_CallsModel(models=("fn",)), "pyro.poutine.trace_messenger.TraceHandler")
adapt(RECORD, "pyro.poutine.trace_struct.Trace")
adapt(IMMUTABLE, "pyro.distributions.distribution.Distribution")
