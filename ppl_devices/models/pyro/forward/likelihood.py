"""Pointwise log likelihoods, with discrete sites summed out."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from ppl_devices.core.errors import quoted
from ppl_devices.models.pyro.forward.traces import Node, has_density, log_prob, term_of
from ppl_devices.models.pyro.scores import enumerated_dims
from ppl_devices.models.sites import Site
from ppl_devices.transfer.pyro_private import enumeration_dim, enumeration_ids


class Cluster(NamedTuple):
    """Sites that enumerated discrete sites tie together, or one site that none touches."""

    observed: tuple[str, ...]
    others: tuple[str, ...] = ()  # the discrete sites, and latents and factors that use them
    discrete: tuple[str, ...] = ()
    dims: tuple[int, ...] = ()  # where the discrete sites are enumerated
    obstacle: str | None = None  # why there is no pointwise likelihood

    @property
    def name(self) -> str:
        """Observations that share a discrete site are independent only as a whole."""
        return "+".join(self.observed)


def find_clusters(nodes: Mapping[str, Node], sites: Mapping[str, Site]) -> list[Cluster]:
    """Split one run of a model, enumerated or not, into its independent parts."""
    owners = _owners(nodes)
    uses = {
        name: set() if sites[name].point_shape is None else _discrete_sites_used(node, owners)
        for name, node in nodes.items()
        if has_density(node) and not (sites[name].switched_off and name not in owners.values())
    }
    tied = {name: {name} for name in uses}
    for name, used in uses.items():
        for other in used:
            if tied[other] is not tied[name]:
                small, large = sorted((tied[name], tied[other]), key=len)
                large |= small
                tied.update(dict.fromkeys(small, large))
    groups: dict[int, list[str]] = {}
    for name in uses:
        groups.setdefault(id(tied[name]), []).append(name)

    clusters = []
    for members in groups.values():
        observed = tuple(name for name in members if sites[name].kind == "observed")
        discrete = tuple(name for name in members if enumeration_dim(nodes[name]))
        cluster = Cluster(
            observed,
            tuple(name for name in members if name not in observed),
            discrete,
            tuple(dim for name in discrete if (dim := enumeration_dim(nodes[name]))),
        )
        if observed or discrete:
            clusters.append(cluster._replace(obstacle=_obstacle(cluster, sites, uses)))
    return clusters


def _owners(nodes: Mapping[str, Node]) -> dict[int, str]:
    """The enumerated sites, under the numbers by which Pyro tells which of them a site uses."""
    return {
        enumeration_ids(node)[dim]: name
        for name, node in nodes.items()
        if (dim := enumeration_dim(node))
    }


def _discrete_sites_used(node: Node, owners: Mapping[int, str]) -> set[str]:
    return {owners[identity] for identity in enumerated_dims(term_of(node)).values()}


def _obstacle(
    cluster: Cluster, sites: Mapping[str, Site], uses: Mapping[str, set[str]]
) -> str | None:
    if not cluster.observed:
        return None
    first = sites[cluster.observed[0]]
    if first.point_shape is None:
        return "its distribution has no log_prob"
    if not cluster.discrete:
        return None
    chained = len({frozenset(uses[name]) for name in cluster.observed}) > 1
    if chained or len(set(cluster.dims)) < len(cluster.dims):
        return (
            f"the discrete sites {quoted(cluster.discrete)} link the observations, as in a Markov "
            "chain, so it is not pointwise"
        )
    members = [sites[name] for name in cluster.observed + cluster.others]
    declared = {plate.dim for plate in first.plates}
    local = (
        all(set(site.plates) == set(first.plates) for site in members)
        and all(
            size == 1 or dim in declared
            for site in members
            for dim, size in enumerate(site.point_shape or (), -len(site.point_shape or ()))
        )
        and (first.plates or (len(cluster.observed) == 1 and not first.shape))
    )
    if local:
        return None
    return (
        f"the observations share the discrete {quoted(cluster.discrete)}, which is not local to "
        "their plate, so it is not pointwise"
    )


def pointwise(cluster: Cluster, nodes: Mapping[str, Node], sites: Mapping[str, Site]) -> Tensor:
    """The log probability of each observation given the draw; scales are ignored."""
    first, *rest = (log_prob(nodes[name]) for name in cluster.observed)
    if not cluster.discrete:
        return first
    # The discrete sites are weighted by everything but the observations: their priors, and the
    # density of any drawn site that depends on them.
    weight, *more = (log_prob(nodes[name]) for name in cluster.others)
    weight = sum(more, weight)
    joint = sum(rest, first + weight)
    result = joint.logsumexp(cluster.dims, True) - weight.logsumexp(cluster.dims, True)
    return result.reshape(sites[cluster.observed[0]].point_shape or ())


def log_probs_at(
    names: Iterable[str], nodes: Mapping[str, Node], values: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Log probabilities of an enumerated run, read where its discrete sites take `values`."""
    owners = _owners(nodes)
    for name in names:
        result = log_prob(nodes[name])
        for used in _discrete_sites_used(nodes[name], owners):
            chosen = nodes[used]["value"] == values[used]
            for _ in nodes[used]["fn"].event_shape:
                chosen = chosen.all(-1)
            result = result.where(chosen, 0).sum(enumeration_dim(nodes[used]), True)
        yield name, result
