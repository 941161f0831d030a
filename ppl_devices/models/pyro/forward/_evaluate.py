"""What a model says about each of many draws."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.errors import quoted
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.tolerances import same_when_batched
from ppl_devices.models.forward import LOG_JOINT, Draws, Evaluation, Quantity
from ppl_devices.models.pyro.forward.blocks import draw_at, map_draws, spread
from ppl_devices.models.pyro.forward.joint import log_joint
from ppl_devices.models.pyro.forward.likelihood import (
    Cluster,
    find_clusters,
    log_probs_at,
    pointwise,
)
from ppl_devices.models.pyro.forward.runner import Runner
from ppl_devices.models.pyro.forward.traces import (
    Node,
    has_density,
    log_prob,
    sample_nodes,
    term_of,
)
from ppl_devices.models.pyro.scores import scaled
from ppl_devices.models.sites import names_of

_UNSUMMED = ("deterministic", "prior")  # These come from a run that enumerates nothing.
_BROADCAST_TRIALS = 6
_MOST_STATES = 1024


class Enumeration(NamedTuple):
    summed: tuple[str, ...]
    clusters: list[Cluster]


def enumerate_sites(runner: Runner, draw: Draws, names: Collection[str]) -> Enumeration:
    """Enumerate `names`, or nothing if the model is not written to broadcast over them."""
    if names:
        try:
            nodes = sample_nodes(runner.run(draw, summed=names))
            clusters = find_clusters(nodes, runner.sites)
            for cluster in clusters:
                if cluster.observed and cluster.obstacle is None:
                    pointwise(cluster, nodes, runner.sites)
            return Enumeration(tuple(names), clusters)
        except Exception as error:
            if is_out_of_memory(error):
                raise
    return Enumeration((), find_clusters(sample_nodes(runner.run(draw)), runner.sites))


def evaluate(runner: Runner, draws: Draws, count: int, kinds: Collection[str]) -> Evaluation:
    """Deterministic sites that `draws` lacks, pointwise log densities and the log joint.

    Nothing is given that the draws do not determine. A site without draws is summed out if it
    can be; otherwise it is filled at random, and whatever then varies is left out.
    """
    sites, checked = runner.sites, [draw_at(draws, index) for index in spread(count)]
    first = checked[0]
    missing = runner.undrawn(draws)
    needed = enumerate_sites(runner, first, [name for name in missing if sites[name].enumerable])
    chosen = _with_drawn_local_sites(runner, checked, needed) if "likelihood" in kinds else needed
    clusters = {cluster.name: cluster for cluster in chosen.clusters if cluster.observed}
    unknown = [name for name in missing if name not in needed.summed]

    derived = runner.names("deterministic") if "deterministic" in kinds else []
    keys = [("deterministic", name) for name in derived if name not in draws]
    left_out: dict[Quantity, str] = {}
    for name, cluster in clusters.items() if "likelihood" in kinds else ():
        if cluster.obstacle is None:
            keys.append(("likelihood", name))
        else:
            left_out.update({("likelihood", site): cluster.obstacle for site in cluster.observed})
    for name in names_of(sites, "latent", "factor") if "prior" in kinds else ():
        if sites[name].kind == "factor":
            left_out["prior", name] = "a factor may as well be part of the likelihood"
        elif sites[name].point_shape is None:
            left_out["prior", name] = "its distribution has no log_prob"
        elif name in draws:
            keys.append(("prior", name))

    def compute(draw: Draws, wanted: Collection[Quantity]) -> dict[Quantity, Tensor]:
        @cache
        def run(summed: tuple[str, ...]) -> dict[str, Node]:
            return sample_nodes(runner.run(draw, summed=summed))

        def quantity(kind: str, name: str) -> Tensor:
            if kind == "deterministic":
                return run(())[name]["value"]
            if kind == "prior":
                return scaled(term_of(run(())[name]))
            if kind == "likelihood":
                return pointwise(clusters[name], run(chosen.summed), sites)
            return log_joint(run(needed.summed))

        return {key: quantity(*key) for key in wanted}

    if "joint" in kinds and not unknown and not runner.subsampled:
        try:
            compute(first, [LOG_JOINT])
            keys.append(LOG_JOINT)
        except (NotImplementedError, ValueError):
            pass  # a site has no log_prob, or Pyro cannot contract this enumeration

    def keep_equal(one: Mapping[Quantity, Tensor], other: Mapping[Quantity, Tensor]) -> None:
        for key in [key for key in keys if not same_when_batched(one[key], other[key])]:
            keys.remove(key)
            left_out[key] = _why_random(missing if key[0] in _UNSUMMED else unknown)

    def compute_all() -> dict[Quantity, Tensor]:
        device, limit = runner.placement.device, runner.memory_limit
        return map_draws(lambda draw: compute(draw, keys), draws, count, device, limit)

    for draw in checked:
        keep_equal(compute(draw, keys), compute(draw, keys))
    results = compute_all()
    if unknown or (missing and any(kind in _UNSUMMED for kind, _ in keys)):
        # A few draws can agree by chance, as when a missing site is only compared with zero.
        keep_equal(results, compute_all())

    summed = [name for each in needed.clusters if each.observed for name in each.discrete]
    values = {key: results[key] for key in keys}
    return Evaluation(values, left_out, _constant_observations(runner, checked), summed)


def _with_drawn_local_sites(
    runner: Runner, checked: Sequence[Draws], needed: Enumeration
) -> Enumeration:
    """Also sum out the local sites that have draws.

    Such a draw has either seen its observation, which `az.loo` cannot undo, or comes from the
    prior, as those of `Predictive` do.
    """
    draw = checked[0]
    drawn = _worth_enumerating(runner, draw)
    if not drawn:
        return needed
    everything = enumerate_sites(runner, draw, [*needed.summed, *drawn])
    local = [
        name
        for cluster in everything.clusters
        if cluster.observed and cluster.obstacle is None
        for name in cluster.discrete
        if name in drawn
    ]
    if not local or not broadcasts_over(runner, checked, local):
        return needed
    return enumerate_sites(runner, draw, [*needed.summed, *local])


def _worth_enumerating(runner: Runner, draw: Draws) -> list[str]:
    """The drawn discrete sites that lie in an observation's plates, if enumerating them is safe."""
    plates = {frozenset(runner.sites[name].plates) for name in runner.names("observed")}
    drawn = [
        name
        for name, site in runner.sites.items()
        if site.enumerable and name in draw and frozenset(site.plates) in plates
    ]
    marked = [name for name in drawn if runner.sites[name].marked_for_enumeration]
    if marked == drawn:
        return drawn
    # Nobody has promised that the others can be enumerated: their states may multiply.
    nodes = runner.run(draw).nodes
    try:
        states = math.prod(len(nodes[name]["fn"].enumerate_support(False)) for name in drawn)
    except NotImplementedError:
        return marked
    return drawn if states <= _MOST_STATES else marked


def broadcasts_over(runner: Runner, checked: Sequence[Draws], names: Collection[str]) -> bool:
    """Whether enumerating `names` gives what plain runs do, unlike a model that takes `z.sum()`."""
    for draw in islice(cycle(checked), _BROADCAST_TRIALS):
        plain = sample_nodes(runner.run({k: v for k, v in draw.items() if k not in names}))
        values = {name: plain[name]["value"] for name in runner.names("latent")}
        enumerated = sample_nodes(runner.run(values, summed=names))
        scored = [
            name
            for name, node in plain.items()
            if has_density(node) and runner.sites[name].point_shape is not None
        ]
        for name, found in log_probs_at(scored, enumerated, values):
            # In float32, since a wrap widens the terms of an enumerated run.
            if not same_when_batched(
                found.flatten().float(), log_prob(plain[name]).flatten().float()
            ):
                return False
    return True


def _why_random(missing: list[str]) -> str:
    if missing:
        return f"it depends on a site that has no draws ({quoted(missing)})"
    return "it differs between two runs at the same draw, as with dropout in training mode"


def _constant_observations(runner: Runner, checked: Sequence[Draws]) -> dict[str, Tensor]:
    """The observed values, without those that the model computes from its latent sites."""
    data = dict(runner.data)
    for draw in checked if data else ():
        nodes = runner.run(draw).nodes
        data = {
            k: v
            for k, v in data.items()
            if same_when_batched(v, torch.as_tensor(nodes[k]["value"]))
        }
    return data
