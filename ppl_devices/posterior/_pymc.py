"""A result of a PyMC model, whose data can be replaced after the fit."""

import math
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, warn
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.tolerances import stored_allowance
from ppl_devices.models.labels import Labels
from ppl_devices.models.model import Model, as_model
from ppl_devices.posterior.source import Call, Posterior, Request


class Witness(NamedTuple):
    """A point of a result and its log density, which will differ now if the data has changed."""

    log_density: float
    is_float64: bool
    jacobian: bool
    position: Tensor | None = None  # unconstrained
    init: object = None  # in place of `position`


def is_of_pymc(labels: Labels | None, request: Request, held: Call) -> bool:
    model = request.call(held).model
    return labels is not None if model is None else as_model(model).library == "pymc"


def with_pymc_model(
    posterior: Posterior, labels: Labels | None, request: Request, held: Call, witness: Witness
) -> Posterior:
    """With the model, unless that would export data which the result was not fitted to."""
    library = {"inference_library": "pymc", "inference_library_version": version("pymc")}
    dims, coords = labels or ({}, {})
    posterior = replace(posterior, attrs=posterior.attrs | library, dims=dims, coords=coords)
    source = request.call(held).model
    if source is None or request.prediction is not None:
        return request.with_model(posterior, held)
    model = as_model(source, placement=Placement(CPU, torch.float64))
    found, recorded = _log_density(model, witness), witness.log_density
    now = model.labels.coords if model.labels else {}
    is_resized = any(len(now.get(dim, own)) != len(own) for dim, own in coords.items())
    if abs(found - recorded) <= stored_allowance(recorded, witness.is_float64) and not is_resized:
        return request.with_model(posterior, held)
    if source is not held.model:
        raise InvalidValueError(
            f"The model's log density at the result's values is {found:.10g}, but the result has "
            f"{recorded:.10g}. Pass the model with the data that it was fitted to, or none."
        )
    warn(
        "The model's data has changed since the fit, so only the posterior is exported. Export "
        "before calling set_data or set_value, or put the fitted data back."
    )
    return posterior


def _log_density(model: Model, witness: Witness) -> float:
    try:
        density = model.density(jacobian=witness.jacobian, init=witness.init)
        point = density.start if witness.position is None else witness.position.to(CPU).double()
        return float(density.log_prob(point))
    except (ValueError, RuntimeError, IndexError, AssertionError):  # Shapes no longer fit.
        return math.nan
