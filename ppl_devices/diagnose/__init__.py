"""Reports about a model on a device. Internal."""
