"""Which sites of a Pyro model can be summed over ranks, and what the model is at a point."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import torch
from pyro.distributions import Delta
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.models.errors import ModelError
from ppl_devices.models.pyro._run import Site
from ppl_devices.models.pyro.scores import enumerated_dims, scaled
from ppl_devices.models.pyro.wrappers import base_distribution
from ppl_devices.models.shard_checks import Survey, check_site_names, local_latent

if TYPE_CHECKING:
    from ppl_devices.models.pyro.density import PyroDensity


def check_sharded_sites(sites: Mapping[str, Site], sharded: Collection[str]) -> None:
    """Refuse names that are not observed among a model's `sites`, and latents in their plates."""
    sites = {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and not site_is_subsample(site)
    }
    random = {k: v for k, v in sites.items() if not isinstance(base_distribution(v["fn"]), Delta)}
    observed = [name for name, site in random.items() if site["is_observed"]]
    check_site_names(sharded, observed, sites.keys() - observed)
    plates = {frame.name: name for name in sharded for frame in sites[name]["cond_indep_stack"]}
    for name, site in random.items():
        for frame in [] if site["is_observed"] else site["cond_indep_stack"]:
            if frame.name in plates:
                raise local_latent(
                    name,
                    f'is inside the plate "{frame.name}" of the sharded site '
                    f'"{plates[frame.name]}"',
                    "If the ranks do not divide that plate, give the latent a plate of its own.",
                )


def summed_by_each_rank(site: str, latent: str, remedy: str) -> ModelError:
    """The logarithm of a sum over a latent's values is not a sum over rows."""
    return ModelError(
        f'The sharded site "{site}" depends on {latent}, which each rank would sum out by itself, '
        f"as if it had its own. Fit each of the latent's values in turn, or {remedy}.",
        site=site,
    )


class PyroSurveyor:
    def __init__(self, density: PyroDensity, sharded: Collection[str]) -> None:
        self._density, self.labels = density, {"enumerated sites": list(density.enumerated)}
        run = density.run(density.start)
        check_sharded_sites(run.sites, sharded)
        self.observations: dict[str, Tensor] = {}
        for name in sharded:
            site, term = run.sites[name], run.terms.get(name)
            _refuse_subsample(site)
            if term is not None and enumerated_dims(term):
                raise summed_by_each_rank(name, "a discrete latent", "use shard_chains")
            has_data = isinstance(site["value"], Tensor) and site["value"].numel()
            empty = density.start[:0] if term is None else term.log_prob
            self.observations[name] = site["value"] if has_data else empty

    def survey(self, flat: Tensor) -> Survey:
        density = self._density
        run = density.run(flat)
        parameters = run.values | run.constant_params
        if isinstance(density.model, torch.nn.Module):
            for name, value in density.model.named_parameters():
                # A `PyroParam` has been seen under its own name.
                if id(value) not in run.module_params and not name.endswith("_unconstrained"):
                    parameters.setdefault(name, value)
        terms = {name: scaled(term) for name, term in run.terms.items()}
        return Survey(terms, parameters, run.deterministic)

    def pointwise(self, name: str, flat: Tensor) -> Tensor:
        site = self._density.run(flat).sites[name]
        return base_distribution(site["fn"]).log_prob(
            site["value"], *site["args"], **site["kwargs"]
        )


def _refuse_subsample(site: Site) -> None:
    for frame in site["cond_indep_stack"]:
        if frame.full_size not in (None, frame.size):
            raise ModelError(
                f'The plate "{frame.name}" scales this rank\'s {frame.size} rows of '
                f'"{site["name"]}" up to {frame.full_size}, so the sum over ranks would count the '
                f"data several times. Give the plate the rank's own number of rows as its size, "
                f"and no subsample."
            )
