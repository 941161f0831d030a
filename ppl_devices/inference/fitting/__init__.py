"""`fit`: SVI in compiled blocks, with checkpoints and shards. Internal."""
