"""The names that a PyMC model gives to axes, and the labels along them."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np


class Labels(NamedTuple):
    dims: dict[str, list[str]]  # by variable
    coords: dict[str, np.ndarray]  # by dimension

    def of(self, names: Collection[str]) -> "Labels":
        """Those that the variables in `names` use."""
        dims = {name: own for name, own in self.dims.items() if name in names}
        used = {dim for own in dims.values() for dim in own}
        return Labels(dims, {dim: labels for dim, labels in self.coords.items() if dim in used})
