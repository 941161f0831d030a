"""Where a matrix's data lives: shared variables, which PyMC models know as data."""

from __future__ import annotations

import sys
import zlib
from typing import Any

import numpy as np
from pytensor.link.basic import Container
from pytensor.tensor import TensorType
from pytensor.tensor.sharedvar import TensorSharedVariable

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.sparse._expression import Compressed, Expression, Shape, Spread
from ppl_devices.sparse._read import Arrays, read


class _SharedContainer(Container):
    def __deepcopy__(self, memo: dict[int, Any]) -> _SharedContainer:
        # PyMC deep-copies data whenever it transforms a model (`pm.do`, `pm.observe`, ...). The
        # copy would cost the matrix's size, and `set_value` would not reach it.
        return self


class Part(TensorSharedVariable):
    """One array of a matrix. It is swapped whole, with the others, and never written to."""

    @classmethod
    def holding(cls, array: np.ndarray, name: str) -> Part:
        kind = TensorType(array.dtype.name, shape=(None,))
        container = _SharedContainer(kind, [array], name=name)
        return cls(type=kind, value=None, strict=None, container=container, name=name)

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> np.ndarray:
        """Unless borrowed, a read-only view: PyMC puts one in every result."""
        if borrow:
            return self.container.value
        view = self.container.value.view()
        view.flags.writeable = False
        return view

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        raise UnsupportedTypeError(
            f"{self.name} is one array of a SparseMatrix, and cannot change alone. Call "
            f"X.set_value(matrix) on the SparseMatrix."
        )


class Store(Compressed):
    """The matrix that `policy.sparse` was given."""

    def __init__(self, arrays: Arrays) -> None:
        prefix = _name(arrays)
        self.parts = {
            role: Part.holding(array, f"{prefix}_{role}") for role, array in _roles(arrays).items()
        }
        values, indices, indptr = (self.parts[role] for role in ("values", "indices", "indptr"))
        self.arrays, self.fits = (values, indices, indptr), True
        self.dtype, self.lengths = values.dtype, (indptr.shape[0] - 1, arrays.shape[1])

    @property
    def shape(self) -> Shape:
        return len(self.parts["indptr"].container.value) - 1, self.lengths[1]

    def matrix(self) -> Expression:
        if "places" in self.parts:
            return Spread(self, self.parts["places"], self.parts["height"])
        return self

    def replace(self, matrix: Any) -> None:
        arrays = read(matrix, self.dtype, skip_empty_rows="places" in self.parts)
        if arrays.shape[1] != self.lengths[1]:
            raise InvalidValueError(
                f"set_value may change the rows of a sparse matrix, but not its columns: found "
                f"shape {arrays.shape}, expected {self.lengths[1]} columns. Encode the new rows "
                f"with the same features as the old."
            )
        if not np.can_cast(arrays.indices.dtype, self.parts["indices"].dtype):
            raise InvalidValueError(
                f"This sparse matrix has 32-bit indices, too small for {len(arrays.values)} "
                f"entries in {arrays.shape[0]} rows. Make a new one with policy.sparse(matrix)."
            )
        new = {
            role: array.astype(self.parts[role].dtype, copy=False)
            for role, array in _roles(arrays).items()
        }
        for role, array in new.items():
            self.parts[role].container.value = array

    def detach_copies(self, memo: dict[int, Any]) -> None:
        """Make the deep copy that uses `memo` independent of later calls to `replace`."""
        for part in self.parts.values():
            fresh = _SharedContainer(part.type, [part.container.value], name=part.name)
            memo.setdefault(id(part.container), fresh)

    def join_model(self) -> None:
        """Become data of the open PyMC model, if there is one.

        Posterior predictive sampling takes any other shared variable to have changed, and draws
        every variable that depends on it from the prior, ignoring the trace.
        """
        if "pymc" not in sys.modules:
            return
        model = sys.modules["pymc"].Model.get_context(False, allow_block_model_access=True)
        if not hasattr(model, "register_data_var") or not hasattr(model, "root"):
            return
        named = model.root.named_vars
        for part in self.parts.values():
            while part.name in named and not _same_data(named[part.name], part):
                part.name += "_"  # another matrix with the same contents
            if part.name not in named:
                model.register_data_var(part)


def _same_data(variable: Any, part: Part) -> bool:
    return getattr(variable, "container", None) is part.container


def _roles(arrays: Arrays) -> dict[str, np.ndarray]:
    roles = {"values": arrays.values, "indices": arrays.indices, "indptr": arrays.indptr}
    if arrays.places is not None:
        roles |= {"places": arrays.places, "height": np.array(arrays.shape[:1], np.int64)}
    return roles


def _name(arrays: Arrays) -> str:
    """The same in every process, so that a saved trace still matches its rebuilt model."""
    digest = zlib.crc32(repr((arrays.shape, len(arrays.values))).encode())
    for array in _roles(arrays).values():
        digest = zlib.crc32(array[:: len(array) // 4096 + 1].tobytes(), digest)
    return f"sparse_{digest:08x}"
