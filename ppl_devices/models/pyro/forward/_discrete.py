"""Posterior draws of discrete sites that were summed out, in a form that `vmap` can batch."""

from collections.abc import Collection, Container

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, PplDevicesError, first_line, quoted
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.models.forward import Draws
from ppl_devices.models.pyro.forward._dependencies import ancestors
from ppl_devices.models.pyro.forward._evaluate import broadcasts_over
from ppl_devices.models.pyro.forward.joint import sample_states
from ppl_devices.models.pyro.forward.runner import Runner
from ppl_devices.models.pyro.forward.traces import has_density, sample_nodes, term_of


def draw_discrete(
    runner: Runner, draw: Draws, summed: Collection[str], ignored: Container[str] = ()
) -> tuple[dict[str, Tensor], Tensor]:
    """The sites in `summed` given all but the `ignored`, and the log density summed over them."""
    nodes = sample_nodes(runner.run(draw, summed=summed))
    terms = {
        name: term_of(node)
        for name, node in nodes.items()
        if has_density(node) and name not in ignored and runner.sites[name].point_shape is not None
    }
    indices, total = sample_states(terms)
    values = {}
    for name in summed:
        site = runner.sites[name]
        states = nodes[name]["value"].reshape(-1, *nodes[name]["fn"].event_shape)
        if name in indices:
            values[name] = states.index_select(0, indices[name].flatten()).reshape(site.shape)
        else:  # It has only one state.
            values[name] = states[0].expand(site.shape)
    return values, total


def informed_by_given(runner: Runner, fixed: Collection[str]) -> list[str]:
    """The discrete sites without draws that are to be inferred from the given data."""
    given = [name for name, site in runner.sites.items() if site.given]
    discrete = [name for name in runner.undrawn(fixed) if runner.sites[name].enumerable]
    if not (given and discrete):
        return []
    parents, upstream = runner.parents, ancestors(runner.parents, given)
    unknown = {*runner.undrawn(fixed), *runner.fresh}
    summed: set[str] = set()
    needed = upstream.intersection(discrete)
    while needed - summed and needed <= set(discrete):
        summed |= needed
        children = {name for name in runner.sites if parents[name] & summed}
        scored = {k for k in children - unknown if runner.sites[k].kind != "deterministic"}
        needed = unknown & (children & upstream).union(*(parents[k] for k in summed | scored))
    if lacking := [name for name in runner.sites if name in needed and name not in discrete]:
        raise InvalidValueError(
            f"{quoted(k for k in discrete if k in summed)} cannot be inferred from the given data "
            f"while {quoted(lacking)} is drawn afresh. Name an observed site in given= too; for a "
            "latent one, pass its draws and leave it out of redraw=."
        )
    return [name for name in discrete if name in summed]


def check_inferable(
    runner: Runner, draw: Draws, summed: Collection[str], ignored: set[str]
) -> None:
    """Try it at one draw, since a block would give arbitrary states in place of an error."""
    problem = f"{quoted(summed)} cannot be inferred from the given data"
    remedy = "Write the model so that Pyro can enumerate it, with plates and pyro.markov."
    is_marked = all(runner.sites[name].marked_for_enumeration for name in summed)
    try:
        total = draw_discrete(runner, draw, summed, ignored)[1]
        broadcasts = is_marked or broadcasts_over(runner, [draw], summed)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, PplDevicesError):
            raise
        raise InvalidValueError(f"{problem}: {first_line(error)}. {remedy}") from error
    if not broadcasts:
        raise InvalidValueError(f"{problem}: the model combines its entries. {remedy}")
    if not torch.isfinite(total):
        raise InvalidValueError(
            f"{problem}, whose log density is {float(total)}. Mask missing values with "
            "poutine.mask, and check the rest against the support."
        )
