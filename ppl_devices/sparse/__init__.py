"""Sparse matrices that stay sparse in PyTensor graphs and PyMC models."""

from typing import TYPE_CHECKING, Any

from ppl_devices.sparse._functions import shape, structured_dot
from ppl_devices.sparse._matrix import SparseMatrix
from ppl_devices.sparse._matrix import sparse_matrix as sparse_matrix  # For `DevicePolicy.sparse`.
from ppl_devices.sparse._store import Part as Part  # Internal; pickles fix where it lives.

if TYPE_CHECKING:
    from ppl_devices.sparse._icar import ICAR

__all__ = ["ICAR", "SparseMatrix", "shape", "structured_dot"]


def __getattr__(name: str) -> Any:
    if name != "ICAR":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ppl_devices.sparse._icar import ICAR  # The rest needs only PyTensor, and not PyMC.

    return ICAR


def __dir__() -> list[str]:
    return list(__all__)
