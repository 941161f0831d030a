"""Several processes that share one call. Internal."""
