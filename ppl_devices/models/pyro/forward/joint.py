"""A model's log density at one draw, and draws of the enumerated sites that it sums over."""

from collections.abc import Collection, Hashable, Mapping
from functools import reduce

import torch
from pyro.ops import packed
from pyro.ops.rings import LogRing
from torch import Tensor

from ppl_devices.models.pyro.forward.traces import Node, has_density, term_of
from ppl_devices.models.pyro.scores import Term, enumerated_dims, marginal, sum_terms
from ppl_devices.transfer.pyro_private import PACKED_DIMS, enumeration_dim


def log_joint(nodes: Mapping[str, Node]) -> Tensor:
    """Enumerated sites are summed out as Pyro's kernels do it."""
    terms = {name: term_of(node) for name, node in nodes.items() if has_density(node)}
    totals = sum_terms(terms, scale_marginal=False, ring=_BatchableLogRing())
    return reduce(torch.add, totals.values()) if totals else torch.zeros(())


def sample_states(terms: Mapping[str, Term]) -> tuple[dict[str, Tensor], Tensor]:
    """The index of a drawn state for each entry of each enumerated site, and the marginal density.

    This is forward filtering and backward sampling, over plates as well as chains. Like Pyro's
    `infer_discrete`, it ignores scales.
    """
    coupled = {name: term for name, term in terms.items() if enumerated_dims(term)}
    if not coupled:
        return {}, torch.zeros(())
    ring = _BatchableLogRing(eliminated=[])
    symbols: dict[Hashable, str] = {}
    total = marginal(coupled, {k: term.log_prob for k, term in coupled.items()}, ring, symbols)
    drawn: dict[str, Tensor] = {}
    # A site's weights involve only sites that were eliminated after it, and so are drawn by now.
    for symbol, weights in reversed(ring.eliminated or ()):
        for other in [each for each in _symbols(weights) if each in drawn]:
            weights, index = packed.broadcast_all(weights, drawn[other])
            axis = _symbols(weights).index(other)
            chosen = weights.gather(axis, index.narrow(axis, 0, 1)).squeeze(axis)
            weights = _labelled(chosen, _symbols(weights).replace(other, ""))
        uniform = torch.empty(weights.shape, dtype=weights.dtype, device=weights.device).uniform_()
        gumbel = -uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log().neg().log()
        states = (weights + gumbel).argmax(_symbols(weights).index(symbol))
        drawn[symbol] = _labelled(states, _symbols(weights).replace(symbol, ""))
    indices = {}
    for name, term in coupled.items():
        if (key := enumerated_dims(term).get(enumeration_dim(term.site) or 0)) is not None:
            frames = [frame for frame in term.site["cond_indep_stack"] if frame.vectorized]
            dims = {symbols[frame.name]: frame.dim for frame in frames}
            indices[name] = packed.unpack(drawn[symbols[key]], dims)
    return indices, total


class _BatchableLogRing(LogRing):
    """Pyro's own ring works neither under `vmap` nor on mixed float32 and float64.

    Args:
        eliminated: a list to which to add each symbol, with the log weights that were summed.
    """

    def __init__(self, eliminated: list[tuple[str, Tensor]] | None = None) -> None:
        super().__init__()
        self.eliminated = eliminated

    def sumproduct(self, terms: list[Tensor], dims: Collection[str]) -> Tensor:
        # Symbols are handed out in the model's order, which eliminates a chain from one end. The
        # first 26 are the small letters, and from the capitals on they sort by themselves.
        order = sorted(dims, key=lambda symbol: (not "a" <= symbol <= "z", symbol))
        turns = {symbol: turn for turn, symbol in enumerate(order)}
        waiting: list[list[Tensor]] = [[] for _ in range(len(order) + 1)]

        def file(term: Tensor) -> None:
            waiting[min((turns[s] for s in _symbols(term) if s in turns), default=-1)].append(term)

        for term in terms:
            file(term)
        for turn, symbol in enumerate(order):
            total, waiting[turn] = _added(waiting[turn]), []
            if self.eliminated is not None:
                self.eliminated.append((symbol, total))
            summed = total.logsumexp(_symbols(total).index(symbol))
            file(_labelled(summed, _symbols(total).replace(symbol, "")))
        return _added(waiting[-1])


def _added(terms: list[Tensor]) -> Tensor:
    aligned = packed.broadcast_all(*terms)
    return _labelled(reduce(torch.add, aligned)[...], _symbols(aligned[0]))  # a new object


def _symbols(tensor: Tensor) -> str:
    return getattr(tensor, PACKED_DIMS)


def _labelled(tensor: Tensor, symbols: str) -> Tensor:
    setattr(tensor, PACKED_DIMS, symbols)
    return tensor
