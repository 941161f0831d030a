"""The MAP optimiser, over plain tensors. Internal."""
