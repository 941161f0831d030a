"""Lowering a graph to kernels over buffers, and planning their memory. Internal."""
