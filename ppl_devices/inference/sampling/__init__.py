"""`sample` and `resume`: NUTS on a Pyro model, with checkpoints and shards. Internal."""
