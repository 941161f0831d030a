"""Taking over the chains of a stock Pyro `MCMC`."""

import hashlib
from typing import Any

import torch
from pyro.infer import HMC, NUTS
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.placement import CPU
from ppl_devices.inference.sampling._buffer import Draws, Group, Segment, statistics
from ppl_devices.inference.sampling._fingerprint import (
    CHECKED_CHAINS,
    difference_at_last_draws,
    extended,
)
from ppl_devices.inference.sampling.identity import density_for_draws, require_same
from ppl_devices.inference.sampling.runner import Runner, planned_iterations
from ppl_devices.models.batched import BatchedModel, Evaluator
from ppl_devices.models.layout import Layout
from ppl_devices.models.model import as_model
from ppl_devices.nuts.metric import Metric, diagonal_metric, rank_for, strongest_directions
from ppl_devices.nuts.random import chain_keys
from ppl_devices.nuts.schedule import GREATEST_DEPTH, Settings
from ppl_devices.nuts.state import on_host, start_chains, step_acceptance
from ppl_devices.nuts.tick import Summary
from ppl_devices.nuts.window import empty_window, extend_window, fit_metric
from ppl_devices.results.sample import ModelCall, SampleState
from ppl_devices.transfer.pyro_private import (
    kernel_adapter,
    max_tree_depth,
    mcmc_args,
    mcmc_diagnostics,
    mcmc_kwargs,
    mcmc_samples,
    runs_in_this_process,
)

_STEP_SIZE_TUNING = 100
_LEAST_ACCEPTANCE = 0.3
_DEFAULTS = Settings(warmup=0, target_accept=0.8, max_depth=10, fits_metric=False)


def draws_of(mcmc: Any) -> Group:
    if not mcmc_samples(mcmc) or not mcmc.num_samples:
        raise InvalidValueError("The MCMC has no draws. Call its run(...) before resuming it.")
    if getattr(mcmc.kernel, "save_params", None) is not None:
        raise InvalidValueError(
            "The MCMC was made with save_params, so it may not have kept every latent site. "
            "Run it without save_params, or start afresh with policy.sample."
        )
    if getattr(mcmc.kernel, "model", None) is None:
        raise InvalidValueError(
            "The MCMC's kernel was made from a potential_fn, and resume needs one made from a "
            "model. Start afresh with policy.sample."
        )
    return {k: v.detach().to(CPU) for k, v in mcmc.get_samples(group_by_chain=True).items()}


def call_of(mcmc: Any) -> ModelCall:
    return ModelCall(mcmc.kernel.model, tuple(mcmc_args(mcmc) or ()), mcmc_kwargs(mcmc) or {})


def prepared_segment(
    runner: Runner, mcmc: Any, samples: Group, replaced: ModelCall | None, draws: int
) -> Segment:
    """`replaced` is the MCMC's own model and arguments, if the runner has others."""
    model = runner.model
    positions = _unconstrained_draws(samples, model)
    if replaced is not None:
        original = as_model(*replaced, model.density.placement)
        theirs = BatchedModel(density_for_draws(original, samples))
        last = positions[:CHECKED_CHAINS, -1]
        require_same(difference_at_last_draws(runner, last, theirs(last.to(runner.device))[0]))
    runner.prepare(positions[0, -1], planned_iterations(0, draws))
    return _adopted(runner, mcmc, samples, positions, draws)


def _adopted(runner: Runner, mcmc: Any, samples: Group, positions: Tensor, draws: int) -> Segment:
    """Chains at the last draws, with the kernel's adaptation.

    Where the kernel's adaptation is lost (with chains in other processes) or does not carry over,
    the metric is fitted to the draws, and the step size is tuned in a few discarded iterations.
    """
    density, kernel = runner.model.density, mcmc.kernel
    chains, evaluate = len(positions), on_host(runner.model, runner.device)
    evaluations = [evaluate(points) for points in positions.unbind(1)]
    log_density, gradients = (torch.stack(parts, dim=1) for parts in zip(*evaluations, strict=True))

    settings, metric, step = _DEFAULTS, None, None
    if isinstance(kernel, HMC):
        settings = settings._replace(target_accept=float(kernel_adapter(kernel).target_accept_prob))
        if runs_in_this_process(mcmc):
            metric = _kernel_metric(kernel, density.layout, positions[:, -1])
    if isinstance(kernel, NUTS):
        settings = settings._replace(max_depth=min(max_tree_depth(kernel), GREATEST_DEPTH))
    if metric is None:
        window = extend_window(empty_window(positions[:, -1]), positions, gradients)
        metric = fit_metric(window, diagonal_metric(torch.ones_like(positions[:, -1])))
        settings = settings._replace(warmup=_STEP_SIZE_TUNING)
    else:
        step = float(kernel.step_size)

    # The same MCMC always continues in the same way, and another one differently.
    digest = hashlib.sha256(repr([v[:, -1].tolist() for v in samples.values()]).encode()).digest()
    keys = chain_keys(int.from_bytes(digest[:8]), chains, CPU)
    state = start_chains(evaluate, positions[:, -1].clone(), keys, metric, step)
    if step is not None and step_acceptance(state, evaluate) < _LEAST_ACCEPTANCE:
        # After a short warm-up Pyro's step can be so long that a chain hardly ever moves.
        state = start_chains(evaluate, state.position, keys, metric)
        settings = settings._replace(warmup=_STEP_SIZE_TUNING)
    values = runner.site_values(positions, 0) | samples
    earlier = Draws(values, _earlier_statistics(mcmc, log_density))
    fingerprint = extended(None, positions[0, -1:].unbind(), runner)
    whole = SampleState(state, settings, density.layout.shapes, fingerprint=fingerprint)
    return Segment(whole, draws, earlier)


def _unconstrained_draws(samples: Group, model: Evaluator) -> Tensor:
    """Through the model, draw by draw, since a support may depend on other sites."""
    density = model.density
    if differing := samples.keys() ^ density.layout.slices.keys():
        raise InvalidValueError(
            f"Only one of the model and the MCMC has the latent sites {quoted(sorted(differing))}. "
            f"Resume with the model that was sampled."
        )
    chains, draws = next(iter(samples.values())).shape[:2]
    points = [
        density.initial_point({name: value[chain, draw] for name, value in samples.items()})
        for chain in range(chains)
        for draw in range(draws)
    ]
    model.check(points[-1], "the last draw")
    return torch.stack(points).to(CPU).unflatten(0, (chains, draws))


def _kernel_metric(kernel: Any, layout: Layout, like: Tensor) -> Metric | None:
    """The kernel's inverse mass matrix, if ours can hold it exactly."""
    chains, dimension = like.shape
    blocks = {}
    for names, block in kernel.inverse_mass_matrix.items():
        if not isinstance(block, Tensor) or not set(names) <= layout.slices.keys():
            return None
        places = torch.cat([torch.arange(dimension, device=CPU)[layout.slices[n]] for n in names])
        blocks[places] = block.detach().to(CPU).to(like.dtype)
    if sum(len(block) for block in blocks.values()) != dimension or kernel_adapter(kernel) is None:
        return None
    if sum(len(block) for block in blocks.values() if block.dim() == 2) > rank_for(dimension):
        return None

    scale, directions, stretch = like.new_empty(dimension), [], []
    for places, block in blocks.items():
        scale[places] = deviation = (block if block.dim() == 1 else block.diagonal()).sqrt()
        if block.dim() == 2:
            values, vectors = torch.linalg.eigh(block / deviation / deviation[:, None])
            directions.append(
                like.new_zeros(len(places), dimension).index_copy(1, places, vectors.T)
            )
            stretch.append(values.sqrt())
    scale = scale.repeat(chains, 1)
    if not directions:
        return diagonal_metric(scale)
    return strongest_directions(
        scale, torch.cat(directions).repeat(chains, 1, 1), torch.cat(stretch).repeat(chains, 1)
    )


def _earlier_statistics(mcmc: Any, log_density: Tensor) -> Group:
    """Pyro records only divergences. What it does not is NaN, or zero for a count."""
    diverging, unknown = torch.zeros_like(log_density), torch.full_like(log_density, torch.nan)
    for chain, diagnostics in enumerate(mcmc_diagnostics(mcmc)):
        diverging[chain, (diagnostics or {}).get("divergences", [])] = 1
    none = torch.zeros_like(log_density)
    return statistics(Summary(log_density, unknown, unknown, none, unknown, diverging, none))
