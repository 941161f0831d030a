"""Seeing through `.mask`, `.to_event` and `.expand` to the distribution beneath."""

from typing import Any

from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch.distributions import Independent

_WRAPPERS = (MaskedDistribution, Independent, ExpandedDistribution)


def layers(fn: Any) -> list[Any]:
    """`fn`, and each distribution that it wraps in turn."""
    return [fn, *layers(fn.base_dist)] if isinstance(fn, _WRAPPERS) else [fn]


def base_distribution(fn: Any) -> Any:
    return layers(fn)[-1]
