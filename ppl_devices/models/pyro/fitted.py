"""A Pyro model that runs with the parameters that `find_map` found, rather than the store's."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_devices.core.placement import Placement
from ppl_devices.models.pyro._run import Site, declared_param
from ppl_devices.models.pyro._substitute import SubstituteTensors
from ppl_devices.transfer.wrap import unwrap, wrap


class _Parameters(Messenger):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._values = values
        self.by_identity: dict[int, Tensor] = {}

    def _pyro_param(self, site: Site) -> None:
        if site["name"] in self._values:
            site["value"], site["stop"] = self._values[site["name"]], True
            if isinstance(declared := declared_param(site)[1], torch.nn.Parameter):
                self.by_identity[id(declared)] = site["value"]


def with_parameters(
    model: Callable[..., Any],
    values: Mapping[str, Tensor],
    placement: Placement,
    *,
    as_sites: bool = False,
) -> Callable[..., Any]:
    """`model`, wrapped for `placement`, in which each named `pyro.param` has the value given.

    Args:
        as_sites: make each a latent site with no density instead, so that draws can set it.
    """
    model = unwrap(model)
    if not values:
        return wrap(model, placement)
    placed = {name: value.to(placement.device, placement.dtype) for name, value in values.items()}

    def fitted(*args: Any, **kwargs: Any) -> Any:
        parameters = _Parameters(
            {k: _site(k, v) for k, v in placed.items()} if as_sites else placed
        )
        with parameters, SubstituteTensors(parameters.by_identity):
            return model(*args, **kwargs)

    fitted.__name__ = getattr(model, "__name__", type(model).__name__)
    fitted.__signature__ = inspect.signature(getattr(model, "forward", model))  # type: ignore[attr-defined]
    return wrap(fitted, placement)


def _site(name: str, like: Tensor) -> Tensor:
    return pyro.sample(name, dist.Normal(like, 1.0).to_event(like.dim()).mask(False))
