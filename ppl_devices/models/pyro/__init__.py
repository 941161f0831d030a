"""Pyro models: their log density, and running them forward. Internal."""
