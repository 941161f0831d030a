"""Sparse matrices that stay sparse in PyTensor graphs and PyMC models."""

from ppl_devices.sparse._functions import shape, structured_dot
from ppl_devices.sparse._matrix import SparseMatrix

__all__ = ["SparseMatrix", "shape", "structured_dot"]
