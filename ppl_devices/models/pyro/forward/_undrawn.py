"""Latent sites without draws, which a prediction would take from the prior without a word."""

import math
from collections.abc import Callable, Collection, Iterator

from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.tolerances import same_when_batched
from ppl_devices.models.forward import Draws
from ppl_devices.models.pyro.forward._evaluate import enumerate_sites
from ppl_devices.models.pyro.forward.blocks import draw_at, map_draws
from ppl_devices.models.pyro.forward.runner import Runner
from ppl_devices.models.pyro.forward.traces import log_prob, sample_nodes
from ppl_devices.models.sites import fixed_by

_SITES_TRIED = 8
_TRIALS = 12  # A discrete site may be filled with the same value again.


def recovered(
    runner: Runner, draws: Draws, count: int, seed: int, bind_fitted: Callable[[], Runner | None]
) -> dict[str, Tensor]:
    """Draws for the sites that have none because the fit summed them out. Warns of the others."""
    unused = [name for name in draws if name not in runner.sites]
    if ignored := [name for name in unused if name in runner.parameters]:
        warn(
            f"The draws of {quoted(ignored)} are not used: it is a pyro.param, which is read from "
            "the parameter store. Put its value there, or pass the result that it came from."
        )
    fixed = {name: draws[name] for name in fixed_by(draws, runner.sites)}
    last = _random_sites(runner)[-1:]
    names = [k for k in runner.undrawn(fixed) if k not in last and not runner.sites[k].redrawn]
    if not names:
        return {}
    _warn_of_unused(runner, fixed, names, unused)
    fitted = bind_fitted()
    if fitted is None or not (fitted.data or fitted.names("factor")):
        _warn_of_shared(runner, fixed, names)
        return {}
    known = {name: draws[name] for name in fixed_by(draws, fitted.sites)}
    return _inferred(fitted, known, count, names, seed)


def _inferred(
    fitted: Runner, draws: Draws, count: int, names: Collection[str], seed: int
) -> dict[str, Tensor]:
    """Draws of those of `names` that the fit summed out, given the data that it was fitted to."""
    missing = fitted.undrawn(draws)
    lost = [name for name in missing if name in names]
    if not lost:
        return {}
    discrete = [name for name in missing if fitted.sites[name].enumerable]
    summed, clusters = enumerate_sites(fitted, draw_at(draws, 0), discrete)
    unknown = [name for name in lost if name not in summed]
    if informed := [name for name, _ in _dependents(fitted, draws, unknown)]:
        warn(
            f"The posterior has no draws of {quoted(informed)}, which the fitted model depends "
            "on, so it is drawn from the prior. Keep its draws, or name it in the redraw= of "
            "policy.predict if that is what you want."
        )
    # A site that is local to an observation is drawn afresh with it.
    learned = [
        name
        for cluster in clusters
        if cluster.obstacle or not set(cluster.others) <= set(missing)
        for name in cluster.discrete
        if name in names
    ]

    def infer(draw: Draws) -> dict[str, Tensor]:
        nodes = fitted.infer_discrete(draw, summed).nodes
        return {k: nodes[k]["value"].reshape(fitted.sites[k].shape) for k in learned}

    return map_draws(infer, draws, count, fitted.placement.device, seed=seed) if learned else {}


def _warn_of_shared(runner: Runner, draws: Draws, names: Collection[str]) -> None:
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


def _warn_of_unused(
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
