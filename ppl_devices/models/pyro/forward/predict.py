"""Predictions: a model run forward at the draws of a posterior, or from its prior."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.random import derived_seed
from ppl_devices.models.forward import Draws
from ppl_devices.models.pyro.forward import _undrawn
from ppl_devices.models.pyro.forward._dependencies import ancestors, descendants
from ppl_devices.models.pyro.forward._discrete import (
    check_inferable,
    draw_discrete,
    informed_by_given,
)
from ppl_devices.models.pyro.forward.blocks import Blocks, draw_at
from ppl_devices.models.pyro.forward.runner import Runner, name_of
from ppl_devices.models.sites import fixed_draws, warn_of_ignored_data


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
    inferred = informed_by_given(runner, fixed)
    if draws:
        _undrawn.warn_of_conditioned_parameters(runner)
        own_seed = derived_seed(seed, "summed")
        recovered = _undrawn.recovered(runner, draws, count, inferred, own_seed, fitted)
        fixed |= _latent_draws(runner, recovered)
    elif factors := runner.names("factor"):
        warn(
            f"Prior draws follow the sample statements alone and ignore the factor "
            f"{quoted(factors)}. If it is part of the prior, draw the prior by MCMC without data."
        )
    _check_data_is_used(runner, fixed, names)
    return run_forward(runner, fixed, count, names, seed, inferred)


def run_forward(
    runner: Runner,
    draws: Draws,
    count: int,
    names: Collection[str],
    seed: int,
    inferred: Collection[str] = (),
) -> Blocks[str]:
    """The sites in `names`. Those in `inferred` are first drawn from their posterior."""
    # The sites that are drawn afresh have no say in that, so any value will do for them.
    ignored = {*runner.undrawn(draws), *runner.fresh}.difference(inferred)
    stand_ins = {name: runner.explored[name] for name in ignored - runner.fresh}
    if inferred:
        check_inferable(runner, stand_ins | draw_at(draws, 0), inferred, ignored)

    def one(draw: Draws) -> dict[str, Tensor]:
        if inferred:
            draw = {**draw, **draw_discrete(runner, {**stand_ins, **draw}, inferred, ignored)[0]}
        nodes = runner.run(draw, missing="draw").nodes
        return {name: _as_tensor(name, nodes[name]["value"]) for name in names}

    return Blocks(one, draws, count, runner.placement.device, runner.memory_limit, seed=seed)


def _check_data_is_used(runner: Runner, fixed: Collection[str], names: Collection[str]) -> None:
    """The caller cannot see that an observed site was drawn afresh, if it is not returned."""
    unseen = runner.fresh.difference(names)
    if not unseen:
        return
    settled = {*fixed, *runner.names("observed")} - runner.fresh
    asked = {name for name in names if name not in settled}
    bearing = ancestors(runner.parents, asked, stop=settled)
    if not any(site.given for site in runner.sites.values()):
        # The data would also tell about the discrete sites that it depends on.
        sites = {k: runner.sites[k] for k in runner.undrawn(fixed) if k in bearing or k in asked}
        discrete = [name for name, site in sites.items() if site.enumerable and not site.redrawn]
        bearing |= descendants(runner.parents, discrete, stop=settled)
    ignored = [name for name in runner.sites if name in unseen and name in bearing]
    warn_of_ignored_data(ignored, ", or pass None for its data")


def _latent_draws(runner: Runner, draws: Draws) -> dict[str, Tensor]:
    fixed = fixed_draws(draws, runner.sites)
    return {name: x.to(runner.placement.dtype_for(x.dtype)) for name, x in fixed.items()}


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
    for name in sorted(alias for base in runner.fresh for alias in runner.sites[base].aliases):
        if name in runner.sites and runner.sites[name].reparameterised:
            raise InvalidValueError(
                f'The observed site "{name}" is reparameterised, and Pyro would return its data '
                "in place of a draw. Call policy.predict with None for the data."
            )
