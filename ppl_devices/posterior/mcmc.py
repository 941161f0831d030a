"""Pyro's `MCMC` and `StreamingMCMC`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pyro.infer import HMC, NUTS
from torch import Tensor

from ppl_devices.core.autograd import without_autocast
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.models.forward import Draws
from ppl_devices.models.pyro.forward.blocks import map_draws
from ppl_devices.models.pyro.forward.placing import placements
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.posterior._save_params import in_packing_order, unswapped
from ppl_devices.posterior.source import Call, Group, Posterior, Request
from ppl_devices.transfer.pyro_private import (
    mcmc_args,
    mcmc_diagnostics,
    mcmc_kwargs,
    mcmc_samples,
    runs_in_this_process,
)
from ppl_devices.transfer.wrap import unwrap


def read(mcmc: Any, request: Request) -> Posterior:
    _check_finished(mcmc, mcmc_samples(mcmc) is not None)
    return _source(mcmc, named_draws(mcmc), {}, request)


def named_draws(mcmc: Any) -> Group:
    draws = mcmc.get_samples(group_by_chain=True)
    return unswapped(draws, mcmc.transforms) if hasattr(mcmc.kernel, "save_params") else draws


def read_streaming(mcmc: Any, request: Request) -> Posterior:
    _check_finished(mcmc, all(chain is not None for chain in mcmc_diagnostics(mcmc)))
    statistics = mcmc.get_statistics()
    if not all(isinstance(key, tuple) and isinstance(v, Mapping) for key, v in statistics.items()):
        raise InvalidValueError(
            f"The StreamingMCMC's statistics have the keys {quoted(statistics)}; expected "
            "(chain, site). Make it with statistics=StatsOfDict(default=StackStats)."
        )

    def kept(statistic: str) -> Group:
        chains = range(mcmc.num_chains)
        return {
            name: torch.stack([statistics[chain, name][statistic] for chain in chains])
            for name in dict.fromkeys(name for _, name in statistics)
            if all(statistic in statistics.get((chain, name), ()) for chain in chains)
        }

    # A second run adds to the statistics, but replaces the arguments and the diagnostics.
    draws = {name: value[:, -mcmc.num_samples :] for name, value in kept("samples").items()}
    if hasattr(mcmc.kernel, "save_params"):
        draws = unswapped(in_packing_order(draws, mcmc.kernel.save_params), mcmc.transforms)
    if not draws:
        warn(
            "The StreamingMCMC kept no draws, so there is no posterior group; the means and "
            "variances it kept are in posterior_mean and posterior_variance. To keep draws, make "
            "it with statistics=StatsOfDict(default=StackStats)."
        )
    summaries = {
        f"posterior_{statistic}": {k: v for k, v in kept(statistic).items() if k not in draws}
        for statistic in ("mean", "variance")
    }
    return _source(mcmc, draws, summaries, request)


def _check_finished(mcmc: Any, finished: bool) -> None:
    if not finished:
        raise InvalidValueError(
            f"The {type(mcmc).__name__} has no results. Call its run(...) before exporting it."
        )


def _source(mcmc: Any, draws: Group, groups: dict[str, Group], request: Request) -> Posterior:
    kernel, transforms = mcmc.kernel, mcmc.transforms or {}
    model = getattr(kernel, "model", None)
    stats = recorded_stats(mcmc)
    lp_offset = None
    momenta = _unconstrained_size(draws, transforms) if isinstance(kernel, HMC) else 0
    if model is None:
        if request.prediction is None:
            with sandbox(getattr(kernel, "potential_fn", None)), without_autocast():
                stats.update(_minus_potential(kernel, draws, transforms, request))
        if request.model is not None:
            draws = _constrained(kernel, draws, transforms)
    elif _is_own_model(mcmc, request):
        lp_offset = _log_jacobian(draws, transforms)
    posterior = Posterior(
        draws=draws,
        stats=stats,
        lp_offset=lp_offset,
        momenta=momenta,
        attrs={"sampler": type(kernel).__name__, "tuning_steps": mcmc.warmup_steps},
        groups=groups,
    )
    return request.with_model(posterior, Call(model, mcmc_args(mcmc), mcmc_kwargs(mcmc)))


def recorded_stats(mcmc: Any) -> Group:
    shape, kernel = (mcmc.num_chains, mcmc.num_samples), mcmc.kernel
    stats = {}
    if all(chain and "divergences" in chain for chain in mcmc_diagnostics(mcmc)):
        stats["diverging"] = torch.zeros(shape, dtype=torch.bool, device="cpu")
        for chain, diagnostics in enumerate(mcmc_diagnostics(mcmc)):
            stats["diverging"][chain, diagnostics["divergences"]] = True
    # The kernel keeps the step size of the last chain that ran in this process, and of no other.
    if isinstance(kernel, HMC) and runs_in_this_process(mcmc) and shape[0] == 1:
        step_size = float(kernel.step_size)
        stats["step_size"] = torch.full(shape, step_size, dtype=torch.float64, device="cpu")
        if not isinstance(kernel, NUTS):
            stats["n_steps"] = torch.full(shape, kernel.num_steps, device="cpu")
    return stats


def _unconstrained_size(draws: Group, transforms: Mapping[str, Any]) -> int:
    shapes = (
        transforms[name].forward_shape(value.shape[2:]) if name in transforms else value.shape[2:]
        for name, value in draws.items()
    )
    return sum(math.prod(shape) for shape in shapes)


def _is_own_model(mcmc: Any, request: Request) -> bool:
    """Whether the model's density is still the one that was sampled."""

    def same(given: Mapping[Any, Any], held: Mapping[Any, Any]) -> bool:
        return given.keys() == held.keys() and all(given[key] is held[key] for key in held)

    return (
        (request.model is None or unwrap(request.model) == unwrap(mcmc.kernel.model))
        and (
            request.args is None
            or same(dict(enumerate(request.args)), dict(enumerate(mcmc_args(mcmc))))
        )
        and (request.kwargs is None or same(request.kwargs, mcmc_kwargs(mcmc)))
    )


def _log_jacobian(draws: Group, transforms: Mapping[str, Any]) -> Tensor | float:
    """What the kernel adds to the log joint by working on unconstrained values."""
    total: Tensor | float = 0.0
    for name in sorted(draws.keys() & transforms.keys()):
        value, transform = draws[name], transforms[name]
        if value.element_size() < 4:
            value = value.float()
        term = transform.log_abs_det_jacobian(value, transform(value)).detach().cpu()
        total = total - (term.reshape(*value.shape[:2], -1).sum(-1) if term.dim() else term)
    return total


def _minus_potential(
    kernel: Any, draws: Group, transforms: Mapping[str, Any], request: Request
) -> Group:
    potential = getattr(kernel, "potential_fn", None)
    if potential is None or not draws:
        return {}
    shape = next(iter(draws.values())).shape[:2]
    flat = {
        name: (transforms[name](value) if name in transforms else value).flatten(0, 1)
        for name, value in draws.items()
    }
    for fn, placement in placements(potential, [], flat):

        def lp(draw: Draws, fn: Any = fn) -> Group:
            return {"lp": -fn(dict(draw)).reshape(())}

        try:
            found = map_draws(lp, flat, shape.numel(), placement.device, request.memory_limit)
            return {"lp": found["lp"].reshape(shape)}
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failure = error
    # With `save_params` the function is expected to miss some of its inputs.
    if not hasattr(kernel, "save_params"):
        warn(f"lp is left out: the kernel's potential_fn raised {failure!r} at the draws.")
    return {}


def _constrained(kernel: Any, draws: Group, applied: Mapping[str, Any]) -> Group:
    """A potential from `initialize_model` gives unconstrained draws, unless MCMC has transforms."""
    potential = unwrap(getattr(kernel, "potential_fn", None))
    maker = getattr(getattr(potential, "func", potential), "__self__", None)
    pending = {k: t for k, t in getattr(maker, "transforms", {}).items() if k not in applied}
    return {k: pending[k].inv(value) if k in pending else value for k, value in draws.items()}
