"""What `X[key]` picks along one axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor import TensorVariable

from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.sparse._graph import Length, length_of, positions, require, sized
from ppl_devices.sparse.backends._checks import BAD_ROW, SparseIndexError

if TYPE_CHECKING:
    from ppl_devices.sparse._expression import Expression

# No vector is made as long as an axis above this size, unless the result is such a vector.
HUGE = 2**26

_BAD_MASK = "Shape mismatch: a boolean mask must be as long as the sparse matrix's axis."
_RESIZED = "X.set_value changed the number of rows that this slice was taken from; slice X again."


def is_huge(length: Length) -> bool:
    return isinstance(length, int) and length > HUGE


@dataclass(frozen=True, eq=False)
class Selection:
    """Positions along an axis.

    `index` is as the user gave it, for kernels that check it themselves. `checked` is never
    negative, and raises rather than leave the axis.
    """

    index: TensorVariable
    checked: TensorVariable
    sliced: tuple[Expression, int, slice] | None = None

    @property
    def count(self) -> Length:
        """The number of positions now."""
        if self.sliced is not None:
            source, axis, key = self.sliced
            if isinstance(length := source.shape[axis], int):
                return len(range(length)[key])
        return length_of(self.index)

    def then(self, other: Selection) -> Selection:
        index = self.checked[other.checked]
        return Selection(index, index, other.sliced)


def selection(source: Expression, axis: int, key: Any) -> Selection:
    if isinstance(key, slice):
        return _slice(source, axis, key)
    length, now = source.lengths[axis], source.shape[axis]
    index = _as_vector(key)
    if index.dtype == "bool":
        if isinstance(now, int) and index.type.shape[0] is not None:
            sized(index, now, _BAD_MASK)
        if isinstance(index, Constant):
            places = pt.constant(np.flatnonzero(index.data))
            if not isinstance(length, int):
                places = require(places, pt.eq(length, len(index.data)), _BAD_MASK)
        else:
            places = sized(index, length, _BAD_MASK).nonzero()[0]
        return Selection(places, places)
    if isinstance(index, Constant) and isinstance(now, int) and index.data.size:
        low, high = int(index.data.min()), int(index.data.max())
        if not -now <= low <= high < now:
            raise SparseIndexError(
                f"Index {low if low < -now else high} is out of range for a sparse matrix with "
                f"{now} {('rows', 'columns')[axis]}."
            )
    if isinstance(index, Constant) and isinstance(length, int):
        places = pt.constant(index.data.astype("int64") % max(length, 1))
        return Selection(places, places)
    index = index.astype("int64")
    inside = pt.all((index >= -length) & (index < length))
    guarded = require(index, inside, BAD_ROW, SparseIndexError)
    return Selection(index, pt.switch(guarded < 0, guarded + length, guarded))


def _as_vector(key: Any) -> TensorVariable:
    if isinstance(key, Variable) and not isinstance(key, Constant):
        index = pt.as_tensor_variable(key)
    else:
        index = np.asarray(key.data if isinstance(key, Constant) else key)
        index = index.astype("int64") if index.size == 0 else index
    kind = np.dtype(index.dtype).kind
    if kind not in "biu" or index.ndim > 1 or (kind == "b" and index.ndim == 0):
        raise UnsupportedTypeError(
            f"A SparseMatrix is indexed by an integer, a slice, or a vector of integers or "
            f"booleans; found {index.dtype} with {index.ndim} dimensions."
        )
    if isinstance(index, np.ndarray):
        return pt.constant(np.array(index, ndmin=1))
    return pt.atleast_1d(index)


def _slice(source: Expression, axis: int, key: slice) -> Selection:
    length, now = source.lengths[axis], source.shape[axis]
    is_symbolic = any(isinstance(bound, Variable) for bound in (key.start, key.stop, key.step))
    if not is_symbolic:
        try:
            key.indices(0)
        except (TypeError, ValueError) as error:
            raise UnsupportedTypeError(f"Cannot slice a SparseMatrix by {key}: {error}.") from None
    if not is_symbolic and isinstance(now, int) and (isinstance(length, int) or is_huge(now)):
        places = pt.constant(np.arange(*key.indices(now), dtype="int64"))
        if not isinstance(length, int):
            places = require(places, pt.eq(length, now), _RESIZED)
        return Selection(places, places)
    places = positions(length)[key]
    return Selection(places, places, None if is_symbolic else (source, axis, key))
