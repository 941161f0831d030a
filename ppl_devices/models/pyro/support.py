"""The supports of Pyro's distributions, where what they declare is not what an algorithm needs."""

from typing import Any

import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import (
    Independent,
    MixtureSameFamily,
    TransformedDistribution,
    biject_to,
    constraints,
)
from torch.distributions.constraints import Constraint

from ppl_devices.models.pyro.wrappers import layers
from ppl_devices.transfer.pyro_private import distribution_mask


def without_mixtures(support: Constraint) -> Constraint:
    """A mixture's support as that of its components together, for which torch has a bijection."""
    if isinstance(support, constraints.independent):
        base = without_mixtures(support.base_constraint)
        return constraints.independent(base, support.reinterpreted_batch_ndims)
    if not isinstance(support, constraints.MixtureSameFamilyConstraint):
        return support
    base = without_mixtures(support.base_constraint)
    lower, upper = _bounds(base)
    axis = -1 - base.event_dim
    has_components = [isinstance(x, Tensor) and x.dim() >= -axis for x in (lower, upper)]
    if not any(has_components):
        return base
    lower = lower.amin(axis) if has_components[0] else lower
    upper = upper.amax(axis) if has_components[1] else upper
    if lower is None:
        hull: Constraint = constraints.less_than(upper)
    elif upper is None:
        hull = constraints.greater_than(lower)
    else:
        hull = constraints.interval(lower, upper)
    return constraints.independent(hull, base.event_dim)


class BoundedMixture(MixtureSameFamily, TorchDistributionMixin):
    """A mixture in which a component counts only within its own support.

    Torch's refuses a value outside any one of them or, without validation, scores it there too.
    """

    @staticmethod
    def is_needed_for(fn: Any) -> bool:
        is_plain = getattr(type(fn), "log_prob", None) is MixtureSameFamily.log_prob
        return is_plain and _is_bounded(fn.component_distribution)

    def log_prob(self, x: Tensor) -> Tensor:
        components: Any = self.component_distribution
        event_axes = len(self.event_shape)
        x = x.unsqueeze(-1 - event_axes)
        inside = components.support.check(x)
        stand_in = biject_to(components.support)(torch.zeros_like(x)).detach()
        x = torch.where(inside[(..., *[None] * event_axes)], x, stand_in)
        log_prob = torch.where(inside, components.log_prob(x), -torch.inf)
        log_prob = within_support(components, x, log_prob, is_latent=True)
        return (log_prob + self.mixture_distribution.logits).logsumexp(-1)


def within_support(fn: Any, value: Any, log_prob: Tensor, *, is_latent: bool) -> Tensor:
    """`log_prob`, but minus infinity where a latent has moved `value` and its support apart.

    Without validation, Pareto and its like give a finite density outside their support.
    """
    *wrappers, base = layers(fn)
    inside = _inside(base, value, is_latent)
    if inside is None:
        return log_prob
    for wrapper in reversed(wrappers):
        if isinstance(wrapper, Independent):
            inside = _all_of_event(inside, wrapper.reinterpreted_batch_ndims)
        elif isinstance(wrapper, MaskedDistribution):
            mask = distribution_mask(wrapper)
            if mask is False:
                return log_prob
            inside = inside | ~mask if isinstance(mask, Tensor) else inside
    return torch.where(inside, log_prob, -torch.inf)


def _inside(fn: Any, value: Any, is_latent: bool) -> Tensor | None:
    """By batch entry; `None` if validating the data once is enough."""
    if _hides_its_support(fn):
        if not _is_bounded(fn.base_dist):
            return None
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        # Zeros stand for the base's log density, which may have more axes than the event leaves.
        zeros = value.new_zeros(value.shape[: value.dim() - len(fn.base_dist.event_shape)])
        inside = within_support(fn.base_dist, value, zeros, is_latent=False) == 0
        return _all_of_event(inside, len(fn.event_shape) - len(fn.base_dist.event_shape))
    if is_latent or not _is_bounded(fn):
        return None
    bounds = _bounds(fn.support)
    if any(isinstance(x, Tensor) for x in bounds) or getattr(value, "requires_grad", False):
        return fn.support.check(value)
    return None


def _hides_its_support(fn: Any) -> bool:
    """A shifted exponential declares the range of the shift, which is all real numbers."""
    return (
        isinstance(fn, TransformedDistribution)
        and type(fn).log_prob is TransformedDistribution.log_prob
        and type(fn).support is TransformedDistribution.support
    )


def _is_bounded(fn: Any) -> bool:
    fn = layers(fn)[-1]
    if _hides_its_support(fn):
        return _is_bounded(fn.base_dist)
    try:
        return any(x is not None for x in _bounds(fn.support)) and not fn.support.is_discrete
    except (NotImplementedError, AttributeError):
        return False


def _bounds(support: Constraint) -> tuple[Any, Any]:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def _all_of_event(inside: Tensor, axes: int) -> Tensor:
    return inside.flatten(-axes).all(-1) if axes > 0 else inside
