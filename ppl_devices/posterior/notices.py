"""Warnings about what an export lacks."""

import math
from collections.abc import Mapping

from ppl_devices.core.errors import quoted, warn
from ppl_devices.models.sites import Site
from ppl_devices.posterior.source import Group


def warn_left_out(what: str, reasons: Mapping[str, str], remedy: str) -> None:
    """One warning for each reason, however many sites share it."""
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason]
        warn(f"{what} {quoted(names)} is left out: {reason}. {remedy}")


def warn_of_likelihood(
    found: Group, left_out: Mapping[str, str], sites: Mapping[str, Site]
) -> None:
    quiet = "Pass log_likelihood=False to export without it."
    warn_left_out("The log likelihood of", left_out, quiet)

    factors = {name: site for name, site in sites.items() if site.kind == "factor"}
    if found or left_out:
        # Beside observed sites, a single number is taken for part of the prior.
        factors = {k: site for k, site in factors.items() if math.prod(site.point_shape or ()) > 1}
    if factors:
        warn(
            f"The factor {quoted(factors)} is left out of the log likelihood: a factor has no "
            "observations, so it is not pointwise. If it is a likelihood, write it as "
            f"pyro.sample(..., obs=...). {quiet}"
        )
    for name in found:
        stem, _, suffix = name.rpartition("_")
        if suffix in ("base", "decentered") and stem in sites:
            warn(
                f'The observed site "{stem}" is reparameterised, so the log likelihood is that of '
                f'"{name}" and lacks the Jacobian. To compare models, leave "{stem}" as it is.'
            )
    if undefined := [name for name, value in found.items() if value.isnan().any()]:
        warn(
            f"The log likelihood of {quoted(undefined)} is NaN in places. Mask missing data, and "
            "check that the draws are the model's constrained values."
        )
