"""Latent sites without draws, which a prediction would take from the prior without a word."""

import math
from collections.abc import Collection, Iterator

from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.tolerances import same_when_batched
from ppl_devices.models.pyro.forward._evaluate import undrawn
from ppl_devices.models.pyro.forward._predict import draw_learned, summed_out
from ppl_devices.models.pyro.forward.blocks import Draws, draw_at
from ppl_devices.models.pyro.forward.runner import Runner
from ppl_devices.models.pyro.forward.traces import log_prob, sample_nodes

_SITES_TRIED = 8
_TRIALS = 12  # A discrete site may be filled with the same value again.


def upstream(runner: Runner, draws: Draws) -> list[str]:
    """The sites without draws that another might depend on."""
    last = _random_sites(runner)[-1:]
    return [name for name in undrawn(runner, draws) if name not in last]


def recover(fitted: Runner, draws: Draws, count: int, names: Collection[str]) -> dict[str, Tensor]:
    """Draws of those of `names` that the fit summed out, given the data that it was fitted to."""
    lost = [name for name in undrawn(fitted, draws) if name in names]
    if not lost:
        return {}
    enumeration = summed_out(fitted, draws)
    unknown = [name for name in lost if name not in enumeration.summed]
    if informed := [name for name, _ in _dependents(fitted, draws, unknown)]:
        warn(
            f"The posterior has no draws of {quoted(informed)}, which the fitted model depends "
            "on, so it is drawn from its prior. Keep its draws, or name it in redraw= if that is "
            "what you want."
        )
    learned = draw_learned(fitted, draws, count, enumeration)
    return {name: value for name, value in learned.items() if name in names}


def warn_of_shared(runner: Runner, draws: Draws, names: Collection[str]) -> None:
    """For want of the fitted data, a summed-out site that many points share cannot be inferred."""
    # What would inform a site: one that has draws, or one with more points than it has.
    weight = {
        name: math.inf if name in draws else math.prod(runner.sites[name].point_shape or ())
        for name in _random_sites(runner)
    }
    candidates, heaviest_later = [], 0.0
    for name in reversed(weight):
        if name in names and runner.sites[name].enumerable and weight[name] < heaviest_later:
            candidates.append(name)
        heaviest_later = max(heaviest_later, weight[name])
    shared = [
        name
        for name, others in _dependents(runner, draws, candidates[::-1])
        if any(weight[name] < weight[other] for other in others)
    ]
    if shared:
        warn(
            f"The discrete site {quoted(shared)} has no draws and the posterior does not hold "
            "the fitted data, so it is drawn from its prior. Pass the run itself, add draws of "
            "it from pyro.infer.infer_discrete, or name it in redraw= if the prior is meant."
        )


def warn_of_unused(
    runner: Runner, draws: Draws, names: Collection[str], unused: Collection[str]
) -> None:
    """Draws without a site beside a site without draws: a typo, or a lost reparameterisation."""
    continuous = [name for name in names if unused and not runner.sites[name].enumerable]
    if lacking := [name for name, _ in _dependents(runner, draws, continuous)]:
        warn(
            f"The model has no site for the draws of {quoted(unused)}, while {quoted(lacking)} "
            "has no draws and is drawn from its prior. Pass the model as it was fitted, with any "
            "reparameterisation, or name the site in redraw= if the prior is meant."
        )


def _random_sites(runner: Runner) -> list[str]:
    return [name for name, site in runner.sites.items() if site.kind in ("latent", "observed")]


def _dependents(runner: Runner, draws: Draws, names: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each of the first few `names` that changes the density of other sites, with those sites."""
    if not names:
        return
    scored = [k for k in _random_sites(runner) if runner.sites[k].point_shape is not None]
    nodes = sample_nodes(runner.run(draw_at(draws, 0), redraw_observed=True))
    values = {name: nodes[name]["value"] for name in runner.names("latent")}
    for name in names[:_SITES_TRIED]:
        rest = {other: value for other, value in values.items() if other != name}
        for _ in range(_TRIALS if runner.sites[name].enumerable else 1):
            moved = sample_nodes(runner.run(rest, redraw_observed=True))
            changed = [
                other
                for other in scored
                if other != name
                and not same_when_batched(
                    log_prob(nodes[other]),
                    log_prob({**moved[other], "value": nodes[other]["value"]}),
                )
            ]
            if changed:
                yield name, changed
                break
