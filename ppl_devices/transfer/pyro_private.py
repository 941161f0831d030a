"""Every private name of Pyro that the package uses, so that an upgrade breaks one file.

It lies in `transfer` as the lowest layer that needs it, and imports Pyro only when asked for one of
its objects: `move` must work in a process that has no Pyro.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from pyro.infer import HMC, MCMC
    from pyro.infer.autoguide import AutoGuide
    from pyro.nn import PyroModule
    from pyro.optim import PyroOptim
    from pyro.params.param_store import ParamStoreDict
    from pyro.poutine.messenger import Messenger
    from torch.distributions.constraints import Constraint

# The parameter store
STORE_TABLES = ("_params", "_constraints")
STORE_NAMES = "_param_to_name"
stored_tensors: Callable[[ParamStoreDict], dict[str, Tensor]] = attrgetter(STORE_TABLES[0])
stored_constraints: Callable[[ParamStoreDict], dict[str, Constraint]] = attrgetter(STORE_TABLES[1])
stored_names: Callable[[ParamStoreDict], dict[Tensor, str]] = attrgetter(STORE_NAMES)
BASELINE_PREFIX = "__baseline_avg_downstream_cost_"  # of the names of `TraceGraph_ELBO`'s baselines


def global_store() -> Any:
    """The store, or None in a process that has not imported Pyro."""
    runtime = sys.modules.get("pyro.poutine.runtime")
    return None if runtime is None else runtime._PYRO_PARAM_STORE


# Handlers and sites
PLATE_INDICES = "pyro.poutine.subsample_messenger._Subsample"  # the distribution of a plate's rows
CHOOSE_ROWS = "_subsample"  # a static method of `SubsampleMessenger`
PACKED_DIMS = "_pyro_dims"  # of a tensor in `pyro.ops.packed`: a symbol for each axis
SUBSAMPLED_ROWS = "_pyro_subsample"  # of a parameter: by axis, the rows that its last use took
PREDICTIVE_PLATE = "_num_predictive_samples"


def handler_stack() -> list[Messenger]:
    """The active handlers, outermost first."""
    return sys.modules["pyro.poutine.runtime"]._PYRO_STACK


def process(handler: Messenger, site: dict[str, Any]) -> None:
    handler._process_message(site)


def postprocess(handler: Messenger, site: dict[str, Any]) -> None:
    handler._postprocess_message(site)


def being_reparameterised() -> list[str]:
    """The sites whose reparameterisers are at work, which Pyro tells no auxiliary site."""
    code = sys.modules["pyro.poutine.reparam_messenger"].ReparamMessenger._pyro_sample.__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame.f_locals["msg"]["name"] for frame in frames if frame.f_code is code]


def is_deterministic(site: Mapping[str, Any]) -> bool:
    """Whether `pyro.deterministic` made the site."""
    return bool(site["infer"].get("_deterministic"))


def enumeration_dim(site: Mapping[str, Any]) -> int | None:
    """The axis along which the site's own states lie, if it is enumerated."""
    return site["infer"].get("_enumerate_dim")


def enumeration_ids(site: Mapping[str, Any]) -> dict[int, int]:
    """For each axis in use, the number of the enumerated site whose states lie there."""
    return site["infer"].get("_dim_to_id", {})


def distribution_mask(distribution: object) -> Tensor | bool | None:
    return getattr(distribution, "_mask", None)


# Modules and guides
module_name: Callable[[PyroModule], str] = attrgetter("_pyro_name")
declared_params: Callable[[PyroModule], dict[str, Any]] = attrgetter("_pyro_params")
module_context: Callable[[PyroModule], Any] = attrgetter("_pyro_context")
MODULE_PRIORS = "_pyro_samples"
GUIDE_MODEL = "_model"  # a tuple of one, which hides the model from `nn.Module`
GUIDE_SITE_PARAMS = "_get_params"  # a method of the messenger guides
set_up_prototype: Callable[[AutoGuide], None] = methodcaller("_setup_prototype")
create_plates: Callable[[AutoGuide], object] = methodcaller("_create_plates")
GUIDE_SETUP_METHODS = (
    *("_setup_prototype", "forward", "get_posterior", "get_transform", "sample_latent"),
)
# What Pyro keeps in a module or a guide for itself.
BOOKKEEPING = (
    *("_pyro_context", "_pyro_params", "_factors", "_sorted_sites", "_discrete_sites"),
    *("_original_model", "plates", "args_kwargs"),
)


def has_local_parameters(module: PyroModule) -> bool:
    """Whether it was made with `module_local_params`, and so keeps them out of the store."""
    return "param_state" in vars(module_context(module))


def guide_sites(guide: AutoGuide) -> dict[str, Any]:
    """An autoguide's latent sites. Two guides empty their prototype, and keep less elsewhere."""
    if "_factors" in vars(guide):
        return {name: site for name, site in guide._factors.items() if not site["is_observed"]}
    if "_sorted_sites" in vars(guide):
        return dict(guide._sorted_sites)
    return dict(guide.prototype_trace.iter_stochastic_nodes())


# Optimisers and losses
PENDING_STATES = "_state_waiting_to_be_consumed"  # loaded states, by the name of their parameter
pending_states: Callable[[PyroOptim], dict[str, Any]] = attrgetter(PENDING_STATES)
JIT_LOSSES = ("_loss_and_surrogate_loss", "_differentiable_loss", "_jit_loss_and_surrogate_loss")


def optimizer_arguments(optim: PyroOptim, parameter: Tensor) -> dict[str, Any]:
    return optim._get_optim_args(parameter)


def clip_arguments(optim: PyroOptim, parameter: Tensor) -> dict[str, Any]:
    return optim._get_grad_clip_args(parameter) or {}


def start_optimizer(optim: PyroOptim, parameter: Tensor) -> Any:
    """The torch optimiser of `parameter`, made as Pyro does at its first step."""
    optim.optim_objs[parameter] = optim._get_optim(parameter)
    optim.grad_clip[parameter] = optim._get_grad_clip(parameter)
    return optim.optim_objs[parameter]


# MCMC
mcmc_samples: Callable[[MCMC], Any] = attrgetter("_samples")
mcmc_diagnostics: Callable[[MCMC], list[Any]] = attrgetter("_diagnostics")
mcmc_args: Callable[[MCMC], Any] = attrgetter("_args")
mcmc_kwargs: Callable[[MCMC], Any] = attrgetter("_kwargs")
kernel_adapter: Callable[[HMC], Any] = attrgetter("_adapter")
max_tree_depth: Callable[[HMC], int] = attrgetter("_max_tree_depth")
POTENTIAL_MAKER = "pyro.infer.mcmc.util._PEMaker"
JIT_POTENTIAL = "_compiled_fn"


def runs_in_this_process(mcmc: MCMC) -> bool:
    """False where each chain has a process, and the kernel here never sees their adaptation."""
    return isinstance(mcmc.sampler, sys.modules["pyro.infer.mcmc.api"]._UnarySampler)


def run_chains_in_turn(mcmc: MCMC) -> None:
    """Replace an MCMC's processes with a loop."""
    parallel = mcmc.sampler
    # Only the thread that draws the progress bars was told whether to, and a run ends it.
    disable_progbar = getattr(parallel.log_thread, "_args", [False])[-1]
    sizes = mcmc.num_samples, mcmc.warmup_steps, mcmc.num_chains
    mcmc.sampler = sys.modules["pyro.infer.mcmc.api"]._UnarySampler(
        mcmc.kernel, *sizes, disable_progbar, parallel.initial_params, parallel.hook
    )
