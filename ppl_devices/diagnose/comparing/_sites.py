"""Giving every run the same sampled values."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.models.pyro.scores import Term, masked_log_prob, scaled
from ppl_devices.models.pyro.wrappers import is_discrete
from ppl_devices.transfer.pyro_private import is_deterministic
from ppl_devices.transfer.walk import tensors_held


class SharedSites(Messenger):
    """Gives each latent site the value that it had in the first run, and records the sites.

    Unlike a trace, it lets a name recur, as it does where a loss runs a guide and a model.
    """

    def __init__(self, values: dict[str, Tensor], as_leaf: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._values, self._as_leaf = values, as_leaf
        self._sites: dict[str, dict[str, Any]] = {}
        self._visits: Counter[str] = Counter()
        self.parameters: dict[str, Tensor] = {}

    def results(self) -> Iterator[tuple[str, Tensor]]:
        for label, site in self._sites.items():
            if _is_computed(site["fn"]):
                yield f"{label}, value", site["value"]
            if not is_deterministic(site):
                log_prob = masked_log_prob(site, checks_support=False)
                yield f"{label}, log_prob", scaled(Term(log_prob, site, False))

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        distribution, label = msg["fn"], self._label(msg["name"])
        if msg["value"] is not None or not hasattr(distribution, "log_prob"):
            return
        if _is_computed(distribution):
            return
        if label not in self._values:
            with torch.random.fork_rng(devices=[]):  # Later runs will not make this draw.
                torch.default_generator.manual_seed(len(self._values))
                self._values[label] = _moderate_value(distribution).detach()
        with DisableTorchFunction():
            value = self._as_leaf(label, self._values[label])
        msg["value"] = value.detach() if is_discrete(distribution) else value

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if hasattr(msg["fn"], "log_prob") and not site_is_subsample(msg):
            self._sites[self._label(msg["name"])] = msg.copy()
        self._visits[msg["name"]] += 1

    def _pyro_post_param(self, msg: dict[str, Any]) -> None:
        if hasattr(msg["value"], "unconstrained"):
            self.parameters[f'param "{msg["name"]}"'] = msg["value"].unconstrained()

    def _label(self, name: str) -> str:
        earlier = self._visits[name]
        return f'site "{name}"' + (f" (visit {earlier + 1})" if earlier else "")


def _is_computed(distribution: object) -> bool:
    """Whether it is a point mass, at which another run's value may be off by a rounding."""
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return isinstance(distribution, Delta)


def _moderate_value(distribution: Any) -> Tensor:
    """A value well inside the support. A vague prior's draw may overflow; a flat one has none."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        transform = torch.distributions.biject_to(distribution.support)
        shape = transform.inverse_shape(distribution.batch_shape + distribution.event_shape)
        value = transform(2 * torch.rand(shape) - 1)
        dtypes = [tensor.dtype for tensor in tensors_held(distribution)]
        value = value.double() if torch.float64 in dtypes else value
        if distribution.log_prob(value).isfinite().all():
            return value
    return distribution()
