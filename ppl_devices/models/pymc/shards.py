"""Which variables of a PyMC model can be summed over ranks, and what the model is at a point."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.models.errors import ModelError
from ppl_devices.models.pymc._variables import observed_variables
from ppl_devices.models.pymc.lowering.graph import evaluate
from ppl_devices.models.shard_checks import Survey, check_site_names, local_latent

if TYPE_CHECKING:
    from ppl_devices.models.pymc.density import PyMCDensity


class PyMCSurveyor:
    def __init__(self, density: PyMCDensity, sharded: Collection[str]) -> None:
        self._density, model = density, density.model
        observed = [variable.name for variable in observed_variables(model) + model.potentials]
        check_site_names(sharded, observed, model.named_vars.keys() - observed)
        dims = {name: model.named_vars_to_dims.get(name, ()) for name in model.named_vars}
        latent_dims = {dim: rv.name for rv in model.free_RVs for dim in dims[rv.name] if dim}
        for name in sharded:
            if (rows := next(iter(dims[name]), None)) in latent_dims:
                raise local_latent(
                    latent_dims[rows],
                    f'has the dimension "{rows}", that of the rows of the sharded "{name}"',
                    "If the ranks do not divide that dimension, put the one that they do first.",
                )
            if type(getattr(model[name].owner, "op", None)).__name__ == "MinibatchRandomVariable":
                raise ModelError(
                    f'total_size scales this rank\'s rows of "{name}" up, so the sum over ranks '
                    f"would count the data several times. Remove total_size."
                )
        self.observations = {name: self._observations(model[name]) for name in sharded}
        self.labels = {
            f'the labels of "{dim}"': [str(label) for label in model.coords[dim]]
            for dim in latent_dims
            if model.coords.get(dim) is not None
        }

    def survey(self, flat: Tensor) -> Survey:
        density = self._density
        values = density.constrain(flat, deterministic=True)
        parameters = {name: values.pop(name) for name in density.layout.slices}
        return Survey(density.terms(flat), parameters, values)

    def pointwise(self, name: str, flat: Tensor) -> Tensor:
        return self._density.pointwise(self._density.model[name], flat)

    def _observations(self, variable: Any) -> Tensor:
        data = self._density.model.rvs_to_values.get(variable)
        if data is None:
            return self.pointwise(variable.name, self._density.start)
        return torch.from_numpy(np.array(evaluate([data])[0]))
