"""A model's log density at one draw, with scales and factors."""

from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import torch
from pyro.ops import packed
from pyro.ops.rings import LogRing
from torch import Tensor

from ppl_devices.models.pyro.forward.traces import Node, has_density, term_of
from ppl_devices.models.pyro.scores import sum_terms
from ppl_devices.transfer.pyro_private import PACKED_DIMS


def log_joint(nodes: Mapping[str, Node]) -> Tensor:
    """Enumerated sites are summed out as Pyro's kernels do it."""
    terms = {name: term_of(node) for name, node in nodes.items() if has_density(node)}
    totals = sum_terms(terms, scale_marginal=False, ring=_BatchableLogRing())
    return reduce(torch.add, totals.values()) if totals else torch.zeros(())


class _BatchableLogRing(LogRing):
    """Pyro's own ring works neither under `vmap` nor on mixed float32 and float64."""

    def sumproduct(self, terms: list[Any], dims: Collection[str]) -> Any:
        # Symbols are handed out in the model's order, which eliminates a chain from one end. The
        # first 26 are the small letters, and from the capitals on they sort by themselves.
        for dim in sorted(dims, key=lambda symbol: (not "a" <= symbol <= "z", symbol)):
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
