"""An export for ArviZ: an `InferenceData`, a `DataTree`, or the `Dataset` of its posterior."""

from typing import Any

import numpy as np

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.posterior.samples import as_tensors, from_tensors
from ppl_devices.posterior.source import Posterior, Request

SITE_NAME = "site"  # the attribute that holds the name of a variable that had to be renamed
INFERRED = "drawn_given_data"  # the attribute that names the sites which `given=` added


def read(export: Any, request: Request) -> Posterior:
    group = getattr(export, "posterior", export)
    variables = dict(getattr(group, "data_vars", {}))
    if not variables:
        raise InvalidValueError(
            f"The {type(export).__name__} has no posterior group. To predict from the prior, pass "
            "None in its place."
        )
    if flat := [k for k, array in variables.items() if not {"chain", "draw"} <= set(array.dims)]:
        raise InvalidValueError(
            f"{quoted(flat)} lacks the dimensions chain and draw. Select with lists or slices, as "
            "in .sel(chain=[0]), which keep them."
        )
    arrays = {
        array.attrs.get(SITE_NAME, name): array.transpose("chain", "draw", ...).values
        for name, array in variables.items()
    }
    if request.prediction is not None and request.prediction.given:
        # They belong to the fitted data, so they are inferred again from what is given now.
        for name in np.atleast_1d(group.attrs.get(INFERRED, [])):  # netCDF unpacks a list of one.
            arrays.pop(name, None)
    return from_tensors(as_tensors(arrays, "The posterior group"), True, request)
