"""Predicting from a messenger guide, which takes an omitted observation for a latent site."""

from collections.abc import Callable, Collection
from typing import Any

from pyro.infer.autoguide import AutoMessenger

from ppl_devices.transfer.pyro_private import GUIDE_SITE_PARAMS, module_name
from ppl_devices.transfer.search import joined
from ppl_devices.transfer.wrap import unwrap


class _Untrained(Exception):
    pass


def follows_the_model(guide: Callable[..., Any]) -> bool:
    """Whether `guide` gives its posterior only when it is run on the data that it was fitted to."""
    plain = unwrap(guide)
    is_pyros = isinstance(plain, AutoMessenger) and type(plain).__module__.startswith("pyro.")
    return is_pyros and not plain.amortized_plates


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
