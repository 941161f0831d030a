"""Fresh draws: from a guide, from the prior, and of the observations given the posterior."""

from collections.abc import Collection

from torch import Tensor

from ppl_devices.core._errors import InvalidValueError, warn
from ppl_devices.predictive._blocks import Draws, draw_at, map_draws
from ppl_devices.predictive._evaluate import enumerate_sites, undrawn
from ppl_devices.predictive._isolation import next_seed, torch_seeded
from ppl_devices.predictive._program import Program, name_of
from ppl_devices.predictive._site import quoted


def draw_forward(
    program: Program, draws: Draws, count: int, names: Collection[str]
) -> dict[str, Tensor]:
    """The sites in `names`, with every observed site and every site not in `draws` drawn afresh."""
    flat = [name for name in undrawn(program, draws) if program.sites[name].improper]
    if flat:
        raise InvalidValueError(
            f"{quoted(flat)} in {name_of(program.fn)} has a flat prior, which cannot be drawn "
            "from. Give it a proper prior, or do not ask for prior or predictive draws."
        )

    def one(draw: Draws) -> dict[str, Tensor]:
        nodes = program.run(draw, missing="draw", redraw_observed=True).nodes
        return {name: nodes[name]["value"] for name in names}

    # Seeded again for a device that was first used after the isolation began.
    with torch_seeded(next_seed()):
        return map_draws(one, draws, count, program.placement.device, random=True)


def draw_prior(program: Program, count: int) -> dict[str, Tensor]:
    names = [name for name, site in program.sites.items() if site.kind != "factor"]
    result = draw_forward(program, {}, count, names)
    if factors := program.names("factor"):
        warn(
            f"Prior draws follow the sample statements alone and ignore the factor "
            f"{quoted(factors)}. If it is part of the prior, draw the prior by MCMC without data."
        )
    return result


def draw_posterior_predictive(
    program: Program, draws: Draws, count: int, extra: Collection[str] = ()
) -> dict[str, Tensor]:
    """The observed sites, the latent sites that have no draws, and `extra`.

    A summed-out site that is local to an observation is drawn afresh with it. Any other has been
    learned from the data, so it is drawn from its posterior.
    """
    missing = undrawn(program, draws)
    summed, clusters = enumerate_sites(
        program, draw_at(draws, 0), [name for name in missing if program.sites[name].enumerable]
    )
    learned = [
        name
        for cluster in clusters
        if cluster.obstacle or not set(cluster.others) <= set(missing)
        for name in cluster.discrete
    ]
    if learned:

        def infer(draw: Draws) -> dict[str, Tensor]:
            nodes = program.infer_discrete(draw, summed).nodes
            return {k: nodes[k]["value"].reshape(program.sites[k].shape) for k in learned}

        device = program.placement.device
        draws = {**draws, **map_draws(infer, draws, count, device, random=True, batch=False)}
    hidden = {name for cluster in clusters if cluster.observed for name in cluster.discrete}
    names = [*program.names("observed"), *(name for name in missing if name not in hidden), *extra]
    return draw_forward(program, draws, count, names)
