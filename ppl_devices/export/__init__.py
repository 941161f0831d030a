"""From Pyro's results to ArviZ: a reader for each source, and one writer. Internal."""
