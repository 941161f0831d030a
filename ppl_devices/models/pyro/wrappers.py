"""Seeing through `.mask`, `.to_event` and `.expand` to the distribution beneath."""

from typing import Any

from pyro.distributions import Delta, MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch.distributions import Independent

_WRAPPERS = (MaskedDistribution, Independent, ExpandedDistribution)


def layers(fn: Any) -> list[Any]:
    """`fn`, and each distribution that it wraps in turn."""
    return [fn, *layers(fn.base_dist)] if isinstance(fn, _WRAPPERS) else [fn]


def base_distribution(fn: Any) -> Any:
    return layers(fn)[-1]


def is_delta(fn: Any) -> bool:
    return isinstance(base_distribution(fn), Delta)


def is_discrete(fn: Any) -> bool:
    """False too for a distribution that declares no support."""
    try:
        return bool(fn.support.is_discrete)
    except (NotImplementedError, AttributeError):
        return False
