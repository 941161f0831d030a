"""The kernels of the sparse Ops, one module for each PyTensor back end."""
