"""A trace, a list of traces (draws), or a list of such lists (chains)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, quoted, warn
from ppl_devices.core.tolerances import same_when_batched
from ppl_devices.models.pyro.forward.joint import log_joint
from ppl_devices.models.pyro.forward.likelihood import find_clusters, pointwise
from ppl_devices.models.pyro.forward.traces import Node, describe, kind_of, sample_nodes
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.models.sites import fixed_by
from ppl_devices.posterior.notices import warn_of_likelihood
from ppl_devices.posterior.samples import with_chain_axis
from ppl_devices.posterior.source import Call, Group, Posterior, Request
from ppl_devices.transfer.pyro_private import PREDICTIVE_PLATE, enumeration_dim


def read(obj: Any, request: Request) -> Posterior:
    traces, shape = _flattened(obj)
    request.scope.enter_context(sandbox())  # It turns gradients and validation off.
    runs = [sample_nodes(trace) for trace in traces]
    _check_alike(traces, runs)
    first = runs[0]

    def stacked(name: str, values: Sequence[Any]) -> Tensor:
        tensors = [torch.as_tensor(value).detach().cpu() for value in values]
        if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
            raise InvalidValueError(
                f'"{name}" has the shapes {sorted(shapes)} in different traces; expected one. '
                "Pass traces of one model with the same arguments."
            )
        return torch.stack(tensors).unflatten(0, shape)

    def values_of(names: Sequence[str]) -> Group:
        return {name: stacked(name, [run[name]["value"] for run in runs]) for name in names}

    enumerated = [name for name, node in first.items() if enumeration_dim(node)]
    names = [
        name
        for name, node in first.items()
        if kind_of(node) != "factor"
        and (node["is_observed"] or not node["infer"].get("is_auxiliary"))
        and name not in enumerated
    ]
    inputs = traces[0].nodes.get("_INPUT", {})
    args, kwargs = inputs.get("args", ()), inputs.get("kwargs", {})
    if request.model is not None:
        found = request.with_model(Posterior(draws=values_of(names)), Call(None, args, kwargs))
        latent = {name: found.draws[name] for name in fixed_by(names, found.sites)}
        if not latent:
            raise InvalidValueError(
                f"The traces have the sites {quoted(names)}, and none is latent in the model. "
                "Pass the model that they were made from, without conditioning on the draws."
            )
        return replace(found, draws=with_chain_axis(latent, found.sites, True, {}))
    if enumerated:
        raise InvalidValueError(
            f"{quoted(enumerated)} is enumerated in the trace, which holds all its values and no "
            "draw. Pass model= as well, and it is summed out."
        )

    sites = {name: describe(node) for name, node in first.items()}
    observed = [name for name in names if sites[name].kind == "observed"]
    varying = [name for name in observed if _varies(name, runs)]
    if varying:
        warn(
            f"{quoted(varying)} is observed with different values in different traces, so it is "
            "taken for a latent site set by poutine.condition. Pass model= to settle which it is."
        )
        sites.update({name: replace(sites[name], kind="latent") for name in varying})
    data = {name: torch.as_tensor(first[name]["value"]) for name in observed if name not in varying}
    groups = {"observed_data": data}
    if request.log_likelihood:
        clusters = find_clusters(first, sites)
        groups["log_likelihood"] = {
            cluster.name: stacked(cluster.name, [pointwise(cluster, run, sites) for run in runs])
            for cluster in clusters
            if cluster.obstacle is None
        }
        left_out = {cluster.name: cluster.obstacle for cluster in clusters if cluster.obstacle}
        warn_of_likelihood(groups["log_likelihood"], left_out, sites)
    stats = {}
    if all(site.point_shape is not None for site in sites.values()):
        stats["lp"] = stacked("lp", [log_joint(run) for run in runs])
    return Posterior(
        draws=values_of([name for name in names if name not in data]),
        stats=stats,
        groups=groups,
        sites=sites,
        arguments={**{f"arg_{index}": value for index, value in enumerate(args)}, **kwargs},
    )


def _flattened(obj: Any) -> tuple[list[Any], tuple[int, int]]:
    chains = [obj] if isinstance(obj, Trace) else obj
    if not all(isinstance(chain, list | tuple) for chain in chains):
        chains = [chains]
    traces = [trace for chain in chains for trace in chain]
    if strangers := {type(trace).__name__ for trace in traces if not isinstance(trace, Trace)}:
        raise UnsupportedTypeError(
            f"The list holds {', '.join(sorted(strangers))}; expected traces, or a list of traces "
            "for each chain. Get one with poutine.trace(model).get_trace(...)."
        )
    lengths = [len(chain) for chain in chains]
    if not traces or len(set(lengths)) > 1:
        raise InvalidValueError(
            f"Found {lengths or 'no'} traces; expected the same number, at least one, in every "
            "chain. Cut the chains to one length."
        )
    return traces, (len(chains), lengths[0])


def _check_alike(traces: list[Any], runs: list[dict[str, Node]]) -> None:
    if not runs[0]:
        raise InvalidValueError("The trace has no sample sites. Pass a trace of a Pyro model.")
    plates = [name for name, node in traces[0].nodes.items() if site_is_subsample(node)]
    if PREDICTIVE_PLATE in {
        frame.name for node in runs[0].values() for frame in node["cond_indep_stack"]
    }:
        raise InvalidValueError(
            "The trace is a Predictive's vectorized trace, in which draws look like data and every "
            "site is masked. Export the Predictive itself."
        )
    for index, (trace, run) in enumerate(zip(traces, runs, strict=True)):
        if run.keys() != runs[0].keys():
            raise InvalidValueError(
                f"Traces 0 and {index} differ in the sites "
                f"{quoted(sorted(run.keys() ^ runs[0].keys()))}; every draw must have the same "
                "sites. Export traces of one structure at a time."
            )
        for name in plates:
            rows = [torch.as_tensor(t.nodes[name]["value"]) for t in (traces[0], trace)]
            if not same_when_batched(*rows):
                raise InvalidValueError(
                    f'The plate "{name}" has other rows in trace {index} than in trace 0, so '
                    "their values do not line up. Trace without subsampling, or export the SVI."
                )


def _varies(name: str, runs: list[dict[str, Node]]) -> bool:
    first = runs[0][name]["value"]
    return any(
        value is not first and not same_when_batched(torch.as_tensor(first), torch.as_tensor(value))
        for value in (run[name]["value"] for run in runs)
    )
