"""Sites without draws, which a prediction would otherwise take from the prior in silence."""

import math
from collections.abc import Callable, Collection

from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.models.forward import Draws
from ppl_devices.models.pyro.forward._dependencies import ancestors, descendants
from ppl_devices.models.pyro.forward._discrete import draw_discrete
from ppl_devices.models.pyro.forward._evaluate import enumerate_sites
from ppl_devices.models.pyro.forward.blocks import draw_at, map_draws
from ppl_devices.models.pyro.forward.runner import Runner
from ppl_devices.models.sites import fixed_by, names_of


def recovered(
    runner: Runner,
    draws: Draws,
    count: int,
    inferred: Collection[str],
    seed: int,
    bind_fitted: Callable[[], Runner | None],
) -> dict[str, Tensor]:
    """Draws for the sites that have none because the fit summed them out. Warns of the others.

    Args:
        inferred: the sites that the given data decides, and with them those that follow.
    """
    unused = [name for name in draws if name not in runner.sites]
    # A variational GP of `pyro.contrib.gp` predicts from the parameter "f_loc" in place of "f".
    if ignored := [k for k in unused if not {k, f"{k}_loc"}.isdisjoint(runner.parameters)]:
        warn(
            f"The draws of {quoted(ignored)} are not used: the model reads a pyro.param in its "
            "place. Put a fitted value in the parameter store, or pass the result that it came "
            "from, or predict with a model that samples it."
        )
    fixed = set(fixed_by(draws, runner.sites))
    # No other site can depend on the last, which is most often an observation that was left out.
    settled = set(_random_sites(runner)[-1:])
    if inferred:
        settled |= descendants(runner.parents, inferred, stop=fixed)
    names = [k for k in runner.undrawn(fixed) if k not in settled and not runner.sites[k].redrawn]
    if not names:
        return {}
    _warn_of_unused(runner, names, unused)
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
    known = [*draws, *names_of(fitted.sites, "observed", "factor")]
    upstream = ancestors(fitted.parents, known) if unknown else set()
    if informed := [name for name in unknown if name in upstream]:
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
        values = draw_discrete(fitted, draw, summed)[0]
        return {name: values[name] for name in learned}

    return map_draws(infer, draws, count, fitted.placement.device, seed=seed) if learned else {}


def _warn_of_shared(runner: Runner, fixed: Collection[str], names: Collection[str]) -> None:
    """Without the fitted data, a summed-out site that many points share cannot be inferred."""
    discrete = {name for name in names if runner.sites[name].enumerable}
    if shared := _shared(runner, discrete, fixed):
        warn(
            f"The discrete site {quoted(shared)} has no draws and the posterior does not hold "
            "the fitted data, so it is drawn from its prior. Pass the run itself, or the data "
            "and its site in given=, or name it in redraw= if the prior is meant."
        )


def warn_of_conditioned_parameters(runner: Runner) -> None:
    """If a parameter and its data are both conditioned, only their sizes tell them apart."""
    conditioned = {name for name in runner.fresh if runner.sites[name].conditioned}
    if shared := _shared(runner, conditioned):
        warn(
            f"The conditioned site {quoted(shared)} is drawn afresh like data, since only "
            "conditioned sites depend on it. To keep its value, name it in given=, or pass the "
            "data by obs=."
        )


def _shared(runner: Runner, names: set[str], fixed: Collection[str] = ()) -> list[str]:
    """Those of `names` that are read by a site in `fixed`, or by one with more points."""
    points = {
        name: math.inf if name in fixed else math.prod(runner.sites[name].point_shape or ())
        for name in (_random_sites(runner) if names else ())
    }
    shared = {
        k for child in points for k in runner.parents[child] & names if points[k] < points[child]
    }
    return [name for name in points if name in shared]


def _warn_of_unused(runner: Runner, names: Collection[str], unused: Collection[str]) -> None:
    """Draws without a site beside a site without draws: a typo, or a lost reparameterisation."""
    continuous = [name for name in names if unused and not runner.sites[name].enumerable]
    upstream = ancestors(runner.parents, _random_sites(runner)) if continuous else set()
    if lacking := [name for name in continuous if name in upstream]:
        warn(
            f"The model has no site for the draws of {quoted(unused)}, while {quoted(lacking)} "
            "has no draws and is drawn from its prior. Pass the model as it was fitted, with any "
            "reparameterisation, or name the site in redraw= if the prior is meant."
        )


def _random_sites(runner: Runner) -> list[str]:
    return names_of(runner.sites, "latent", "observed")
