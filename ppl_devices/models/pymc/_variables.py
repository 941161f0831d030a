"""Listing a PyMC model's variables."""

from typing import Any


def observed_variables(model: Any) -> list[Any]:
    """Each once: PyMC 5's `sample_posterior_predictive` adds them to the model's list again."""
    return list(dict.fromkeys(model.observed_RVs))
