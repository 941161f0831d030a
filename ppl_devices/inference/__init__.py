"""Each module joins a model to an algorithm. Internal."""
