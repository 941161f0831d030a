"""Predicting from a messenger guide, which takes an omitted observation for a latent site."""

from collections.abc import Callable, Collection
from typing import Any

import pyro
from pyro.infer import SVI
from pyro.infer.autoguide import AutoMessenger

from ppl_devices.checkpoint.pyro_optim import trained_by
from ppl_devices.results.fit import FitResult
from ppl_devices.transfer.pyro_private import GUIDE_SITE_PARAMS, module_name, pending_states
from ppl_devices.transfer.search import joined
from ppl_devices.transfer.wrap import unwrap


class _Untrained(Exception):
    pass


def follows_the_model(guide: Callable[..., Any]) -> bool:
    """Whether `guide` gives its posterior only when it is run on the data that it was fitted to."""
    plain = unwrap(guide)
    is_pyros = isinstance(plain, AutoMessenger) and type(plain).__module__.startswith("pyro.")
    return is_pyros and not plain.amortized_plates


def trained_names(posterior: Any) -> Collection[str]:
    """The store may have more: a call without the observations makes parameters for them."""
    if isinstance(posterior, FitResult):
        return posterior.params.keys()
    if isinstance(posterior, SVI):
        optim = posterior.optim
        if names := {*trained_by(optim), *pending_states(optim)}:
            return names
    return set(pyro.get_param_store())


def keep_to_trained_sites(guide: Any, trained: Collection[str], others: set[str]) -> None:
    """Make `guide` leave all other sites to the model, and note them in `others`."""
    guide = unwrap(guide)
    if not isinstance(guide, AutoMessenger) or not hasattr(guide, GUIDE_SITE_PARAMS):
        return
    prefix = joined(module_name(guide), "locs.")
    if not any(name.startswith(prefix) for name in trained):
        return
    own_params, own_posterior = getattr(guide, GUIDE_SITE_PARAMS), guide.get_posterior

    def get_params(name: str, prior: Any) -> Any:
        if prefix + name not in trained:
            raise _Untrained
        return own_params(name, prior)

    def get_posterior(name: str, prior: Any) -> Any:
        try:
            return own_posterior(name, prior)
        except _Untrained:
            others.add(name)
            return prior

    vars(guide).update({GUIDE_SITE_PARAMS: get_params, "get_posterior": get_posterior})
