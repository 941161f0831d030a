"""Real data sets and models that the examples, tests and benchmarks share."""
