"""Reading a PyMC model's dims and coords."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_devices.models.labels import Labels


def labels_of(model: Any) -> Labels:
    dims = {
        name: [f"{name}_dim_{axis}" if dim is None else dim for axis, dim in enumerate(own)]
        for name, own in model.named_vars_to_dims.items()
    }
    return Labels(dims, {dim: _as_array(x) for dim, x in model.coords.items() if x is not None})


def _as_array(labels: Sequence[Any]) -> np.ndarray:
    if any(isinstance(label, tuple) for label in labels):  # NumPy would give these a second axis.
        return np.fromiter(labels, dtype=object)
    return np.array(labels)
