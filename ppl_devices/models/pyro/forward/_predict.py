"""Fresh draws: from a guide, from the prior, and of the observations given the posterior."""

from collections.abc import Collection

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.models.pyro.forward._evaluate import Enumeration, enumerate_sites, undrawn
from ppl_devices.models.pyro.forward.blocks import Blocks, Draws, draw_at, map_draws
from ppl_devices.models.pyro.forward.runner import Runner, name_of


def forward(runner: Runner, draws: Draws, count: int, names: Collection[str]) -> Blocks[str]:
    """The sites in `names`, with every observed site and every site not in `draws` drawn afresh."""

    def one(draw: Draws) -> dict[str, Tensor]:
        nodes = runner.run(draw, missing="draw", redraw_observed=True).nodes
        return {name: _as_tensor(name, nodes[name]["value"]) for name in names}

    return Blocks(one, draws, count, runner.placement.device, runner.memory_limit, random=True)


def draw_forward(
    runner: Runner, draws: Draws, count: int, names: Collection[str]
) -> dict[str, Tensor]:
    return forward(runner, draws, count, names).gather("Ask for fewer draws.")


def _as_tensor(name: str, value: object) -> Tensor:
    if isinstance(value, int | float):
        return torch.tensor(value)
    if not isinstance(value, Tensor):
        raise InvalidValueError(
            f'"{name}" is a {type(value).__name__}; expected a tensor. Record the tensors that '
            "you want with pyro.deterministic."
        )
    return value


def check_drawable(runner: Runner, draws: Draws) -> None:
    if flat := [name for name in undrawn(runner, draws) if runner.sites[name].improper]:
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


def warn_of_factors(runner: Runner) -> None:
    if factors := runner.names("factor"):
        warn(
            f"Prior draws follow the sample statements alone and ignore the factor "
            f"{quoted(factors)}. If it is part of the prior, draw the prior by MCMC without data."
        )


def draw_prior(runner: Runner, count: int) -> dict[str, Tensor]:
    check_drawable(runner, {})
    warn_of_factors(runner)
    names = [name for name, site in runner.sites.items() if site.kind != "factor"]
    return draw_forward(runner, {}, count, names)


def summed_out(runner: Runner, draws: Draws) -> Enumeration:
    discrete = [name for name in undrawn(runner, draws) if runner.sites[name].enumerable]
    return enumerate_sites(runner, draw_at(draws, 0), discrete)


def draw_learned(
    runner: Runner, draws: Draws, count: int, enumeration: Enumeration
) -> dict[str, Tensor]:
    """Posterior draws of the summed-out sites that the data has informed.

    That is all but those local to an observation, which are drawn afresh with it.
    """
    missing = set(undrawn(runner, draws))
    learned = [
        name
        for cluster in enumeration.clusters
        if cluster.obstacle or not set(cluster.others) <= missing
        for name in cluster.discrete
    ]

    def infer(draw: Draws) -> dict[str, Tensor]:
        nodes = runner.infer_discrete(draw, enumeration.summed).nodes
        return {k: nodes[k]["value"].reshape(runner.sites[k].shape) for k in learned}

    device = runner.placement.device
    return map_draws(infer, draws, count, device, random=True, batch=False) if learned else {}


def draw_posterior_predictive(
    runner: Runner, draws: Draws, count: int, extra: Collection[str] = ()
) -> dict[str, Tensor]:
    """The observed sites, the latent sites that have no draws and are not summed out, `extra`."""
    check_drawable(runner, draws)
    enumeration = summed_out(runner, draws)
    hidden = {name for each in enumeration.clusters if each.observed for name in each.discrete}
    fresh = [name for name in undrawn(runner, draws) if name not in hidden]
    draws = {**draws, **draw_learned(runner, draws, count, enumeration)}
    return draw_forward(runner, draws, count, [*runner.names("observed"), *fresh, *extra])
