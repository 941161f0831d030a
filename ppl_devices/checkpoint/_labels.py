"""A PyMC result's dims and coords, as plain data and back."""

import datetime
from typing import Any

import numpy as np

from ppl_devices.checkpoint._content import Malformed, field, sequence, table
from ppl_devices.models.labels import Labels

_PLAIN = str | int | float | bool | None


def encode_labels(labels: Labels | None) -> dict[str, Any]:
    """A field to add to a result's content. Pyro's results, and older files, lack it."""
    if labels is None:
        return {}
    coords = {dim: _encode_array(array) for dim, array in labels.coords.items()}
    return {"labels": {"dims": labels.dims, "coords": coords}}


def decode_labels(content: dict[str, Any]) -> Labels | None:
    if "labels" not in content:
        return None
    labels = field(content, "labels", dict)
    dims = field(labels, "dims", dict)
    return Labels(
        {name: list(sequence(dims, name, str)) for name in dims},
        {dim: _decode_array(array) for dim, array in table(labels, "coords", dict).items()},
    )


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    if array.dtype.kind == "O" and len(array):
        if all(isinstance(x, datetime.date) and not getattr(x, "tzinfo", None) for x in array):
            array = array.astype("datetime64[us]")
        elif all(isinstance(x, datetime.timedelta) for x in array):
            array = array.astype("timedelta64[us]")
    if array.dtype.kind not in "biufUmM":
        return {"dtype": "O", "values": [_plain(label) for label in array]}
    values = array.astype(np.int64) if array.dtype.kind in "mM" else array
    return {"dtype": array.dtype.str, "values": values.tolist()}


def _plain(label: object) -> object:
    """A label that is not plain data, such as a time with a zone, is kept as its text."""
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    label = label.item() if isinstance(label, np.number | np.str_ | np.bool_) else label
    return label if isinstance(label, _PLAIN) else str(label)


def _decode_array(content: dict[str, Any]) -> np.ndarray:
    try:
        return np.fromiter(field(content, "values", list), np.dtype(field(content, "dtype", str)))
    except (TypeError, ValueError, OverflowError) as error:
        raise Malformed("the labels of a dimension are not valid") from error
