"""Sparse matrices that stay sparse in PyTensor graphs and PyMC models."""

from ppl_devices.sparse._functions import shape, structured_dot
from ppl_devices.sparse._matrix import SparseMatrix
from ppl_devices.sparse._store import Part as Part  # Internal; pickles fix where it lives.

__all__ = ["SparseMatrix", "shape", "structured_dot"]


def __dir__() -> list[str]:
    return list(__all__)
