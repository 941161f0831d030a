"""Predictions: a model run forward at the draws of a posterior, or from its prior."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.random import derived_seed
from ppl_devices.models.forward import Draws
from ppl_devices.models.pyro.forward import _undrawn
from ppl_devices.models.pyro.forward.blocks import Blocks
from ppl_devices.models.pyro.forward.runner import Runner, name_of
from ppl_devices.models.sites import check_sizes, fixed_by


def predict(
    runner: Runner,
    draws: Draws,
    count: int,
    names: Collection[str],
    seed: int,
    fitted: Callable[[], Runner | None],
) -> Blocks[str]:
    """See `BoundModel.forward`. `fitted` binds the model with the data that it was fitted to."""
    fixed = _latent_draws(runner, draws)
    _check_drawable(runner, fixed)
    if draws:
        recovered = _undrawn.recovered(runner, draws, count, derived_seed(seed, "summed"), fitted)
        fixed |= _latent_draws(runner, recovered)
    elif factors := runner.names("factor"):
        warn(
            f"Prior draws follow the sample statements alone and ignore the factor "
            f"{quoted(factors)}. If it is part of the prior, draw the prior by MCMC without data."
        )
    return run_forward(runner, fixed, count, names, seed)


def run_forward(
    runner: Runner, draws: Draws, count: int, names: Collection[str], seed: int
) -> Blocks[str]:
    """The sites in `names`, with every observed site and every site not in `draws` drawn afresh."""

    def one(draw: Draws) -> dict[str, Tensor]:
        nodes = runner.run(draw, missing="draw", redraw_observed=True).nodes
        return {name: _as_tensor(name, nodes[name]["value"]) for name in names}

    return Blocks(one, draws, count, runner.placement.device, runner.memory_limit, seed=seed)


def _latent_draws(runner: Runner, draws: Draws) -> dict[str, Tensor]:
    """Those that the model is run at, in its shapes. Deterministic sites are computed anew."""
    check_sizes(draws, runner.sites, 1)
    return {
        name: draws[name]
        .reshape(len(draws[name]), *runner.sites[name].shape)
        .to(runner.placement.dtype_for(draws[name].dtype))
        for name in fixed_by(draws, runner.sites)
    }


def _as_tensor(name: str, value: object) -> Tensor:
    if isinstance(value, int | float):
        return torch.tensor(value)
    if not isinstance(value, Tensor):
        raise InvalidValueError(
            f'"{name}" is a {type(value).__name__}; expected a tensor. Record the tensors that '
            "you want with pyro.deterministic."
        )
    return value


def _check_drawable(runner: Runner, draws: Draws) -> None:
    if flat := [name for name in runner.undrawn(draws) if runner.sites[name].improper]:
        raise InvalidValueError(
            f"{quoted(flat)} in {name_of(runner.fn)} has a flat prior, which cannot be drawn "
            "from. Give it a proper prior, or pass draws of it."
        )
    # The base site is the observed one, and whatever it draws, Pyro goes on with the data.
    observed = runner.names("observed")
    for name, site in runner.sites.items():
        if site.reparameterised and any(base.startswith(f"{name}_") for base in observed):
            raise InvalidValueError(
                f'The observed site "{name}" is reparameterised, and Pyro would return its data '
                "in place of a draw. Call policy.predict with None for the data."
            )
