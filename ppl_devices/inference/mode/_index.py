"""The entries of a variable that an `index` of positions or of coordinate labels chooses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.models.labels import Labels


def chosen_places(name: str, shape: torch.Size, index: Any, labels: Labels | None) -> np.ndarray:
    """Flat positions, in the shape of the selection. Integers are labels only in a dict."""
    places = np.arange(shape.numel()).reshape(shape)
    dims = list(labels.dims.get(name, ())) if labels else []

    def positions(axis: int, wanted: Any) -> np.ndarray:
        if labels is None or axis >= len(dims) or dims[axis] not in labels.coords:
            raise InvalidValueError(
                f'Cannot index "{name}", of shape {tuple(shape)}, with {wanted!r}: axis {axis} has '
                f"no coordinate labels. Give positions, or give a PyMC model dims and coords."
            )
        return _positions(dims[axis], labels.coords[dims[axis]], wanted)

    if isinstance(index, Mapping):
        if unknown := [str(dim) for dim in index if dim not in dims]:
            known = f"Its dimensions are {quoted(dims)}." if dims else "It has no named dimensions."
            raise InvalidValueError(f'"{name}" has no dimension {quoted(unknown)}. {known}')
        for axis in sorted(map(dims.index, index), reverse=True):
            places = np.asarray(places.take(positions(axis, index[dims[axis]]), axis))
        return places
    if index is None:
        return places
    parts = list(index) if isinstance(index, tuple) else [index]
    for place, part in enumerate(parts):
        if isinstance(part, Tensor):
            parts[place] = part.cpu().numpy()
        elif _is_labels(part):
            is_from_end = any(earlier is Ellipsis for earlier in parts[:place])
            parts[place] = positions(place + (len(shape) - len(parts)) * is_from_end, part)
    try:
        return np.asarray(places[tuple(parts)])
    except (IndexError, TypeError) as error:
        raise InvalidValueError(
            f'Cannot index "{name}", of shape {tuple(shape)}, with {index!r}: {error}.'
        ) from error


def _is_labels(part: Any) -> bool:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return False
    return np.size(part) > 0 and np.asarray(part).dtype.kind not in "iub"


def _positions(dim: str, known: np.ndarray, wanted: Any) -> np.ndarray:
    import pandas  # PyMC, which alone has labels, needs it too.

    labels, found = pandas.Index(known), []
    for label in np.asarray(wanted, dtype=None if hasattr(wanted, "dtype") else object).flat:
        place = labels.get_loc(label) if label in labels else None
        if not isinstance(place, int | np.integer):
            count = "no" if place is None else "more than one"
            raise InvalidValueError(
                f'The dimension "{dim}" has {count} label {label!r}. Its labels are '
                f"{quoted(map(str, known), limit=10)}."
            )
        found.append(place)
    return np.array(found, dtype=np.int64).reshape(np.shape(wanted))
