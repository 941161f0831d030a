"""Reading the sample sites of one Pyro trace."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.models.pyro.scores import Term, masked_log_prob
from ppl_devices.models.pyro.wrappers import base_distribution, is_discrete, layers
from ppl_devices.models.sites import Kind, Plate, Site
from ppl_devices.transfer.pyro_private import distribution_mask, enumeration_dim, is_deterministic

Node = dict[str, Any]


def sample_nodes(trace: Any) -> dict[str, Node]:
    """Copies of a trace's sample sites, plates left out, so that caching leaves it unchanged."""
    return {
        name: dict(node)
        for name, node in trace.nodes.items()
        if node["type"] == "sample" and not site_is_subsample(node)
    }


def kind_of(node: Node) -> Kind:
    base = base_distribution(node["fn"])
    if isinstance(base, dist.Unit):
        return "factor"
    # Reparameterisers leave a Delta too, without the mark that `pyro.deterministic` sets.
    if isinstance(base, dist.Delta):
        return "deterministic"
    return "observed" if node["is_observed"] else "latent"


def log_prob(node: Node) -> Tensor:
    """A site's log probability, masked and not scaled. It is computed once."""
    if "masked_log_prob" not in node:
        node["masked_log_prob"] = masked_log_prob(node)
    return node["masked_log_prob"]


def term_of(node: Node) -> Term:
    return Term(log_prob(node), node, enumeration_dim(node) is not None)


def has_density(node: Node) -> bool:
    """False for what `pyro.deterministic` makes, whose zeros can be as large as its plates."""
    return not is_deterministic(node)


def subsampled_plates(nodes: dict[str, Node]) -> dict[str, tuple[int, int]]:
    """The rows used and the rows in all, for each plate that leaves some out."""
    return {
        frame.name: (frame.size, frame.full_size)
        for node in nodes.values()
        for frame in node["cond_indep_stack"]
        if frame.full_size is not None and frame.size < frame.full_size
    }


def describe(node: Node, kind: Kind | None = None, **roles: Any) -> Site:
    fn, kind = node["fn"], kind or kind_of(node)
    masks = [node["mask"], *(distribution_mask(layer) for layer in layers(fn)[:-1])]
    try:
        point_shape = tuple(log_prob(node).shape) if has_density(node) else ()
    except NotImplementedError:
        point_shape = None
    return Site(
        kind=kind,
        shape=tuple(torch.as_tensor(node["value"]).shape),
        event_dim=len(getattr(fn, "event_shape", ())),
        plates=tuple(
            Plate(frame.name, frame.dim, int(frame.size), 0 if frame.vectorized else frame.counter)
            for frame in node["cond_indep_stack"]
        ),
        point_shape=point_shape,
        enumerable=kind == "latent" and getattr(fn, "has_enumerate_support", False),
        marked_for_enumeration=node["infer"].get("enumerate") is not None,
        improper=isinstance(base_distribution(fn), dist.ImproperUniform)
        or any(mask is False for mask in masks[1:]),
        reparameterised=kind == "deterministic" and has_density(node),
        masked=any(isinstance(mask, Tensor) for mask in masks),
        switched_off=any(mask is False for mask in masks),
        discrete=is_discrete(fn),
        auxiliary=bool(node["infer"].get("is_auxiliary")),
        **roles,
    )
