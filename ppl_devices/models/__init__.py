"""A Pyro model or a PyMC model as a log density of one flat tensor. Internal."""
