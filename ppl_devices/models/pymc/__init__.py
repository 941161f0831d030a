"""PyMC models: their log density, as a torch program. Internal."""
