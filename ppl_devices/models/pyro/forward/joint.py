"""A model's log density at one draw, with scales and factors."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import torch
from pyro.ops import packed
from pyro.ops.contract import contract_to_tensor
from pyro.ops.rings import LogRing
from torch import Tensor

from ppl_devices.models.pyro.forward.traces import Node, has_density, log_prob
from ppl_devices.transfer.pyro_private import PACKED_DIMS, dim_symbols


def log_joint(nodes: Mapping[str, Node]) -> Tensor:
    terms = [log_prob(node, scaled=True).sum() for node in nodes.values() if has_density(node)]
    return reduce(torch.add, terms) if terms else torch.zeros(())


def marginal_log_joint(trace: Any, nodes: Mapping[str, Node]) -> Tensor:
    """The same for an enumerated trace, summed over its discrete sites as Pyro's kernels do."""
    trace.symbolize_dims()
    by_plates: OrderedDict[frozenset[str], list[Any]] = OrderedDict()
    for node in filter(has_density, nodes.values()):
        term = packed.pack(log_prob(node, scaled=True), dim_symbols(node))
        frames = [frame for frame in node["cond_indep_stack"] if frame.vectorized]
        plates = frozenset(trace.plate_to_symbol[frame.name] for frame in frames)
        by_plates.setdefault(plates, []).append(term)
    discrete = set(trace.symbol_to_dim) - set(trace.plate_to_symbol.values())
    return contract_to_tensor(by_plates, discrete, ring=_BatchableLogRing())


class _BatchableLogRing(LogRing):
    """Pyro's own ring works neither under `vmap` nor on mixed float32 and float64."""

    def sumproduct(self, terms: list[Any], dims: Collection[str]) -> Any:
        # Symbols sort in the model's order, which eliminates a Markov chain from one end.
        for dim in sorted(dims):
            if using := [term for term in terms if dim in getattr(term, PACKED_DIMS)]:
                total = _added(using)
                summed = total.logsumexp(getattr(total, PACKED_DIMS).index(dim))
                setattr(summed, PACKED_DIMS, getattr(total, PACKED_DIMS).replace(dim, ""))
                terms = [*(term for term in terms if dim not in getattr(term, PACKED_DIMS)), summed]
        return _added(terms)


def _added(terms: list[Any]) -> Any:
    aligned = packed.broadcast_all(*terms)
    total: Any = reduce(torch.add, aligned)[...]  # a new object, to carry its own symbols
    setattr(total, PACKED_DIMS, getattr(aligned[0], PACKED_DIMS))
    return total
