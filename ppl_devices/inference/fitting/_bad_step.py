"""Finding the site to blame for a step that is not finite, and saying so."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_devices.models.pyro.scores import log_probs
from ppl_devices.results.fit import FitResult, NonFiniteLossError

Site = dict[str, Any]


class BadStep(Exception):
    """Says what is not finite, where, and whether the update before it was undone."""

    def __init__(
        self, what: str, site: str | None, stepped_back: bool = False, advice: str = ""
    ) -> None:
        super().__init__(what)
        self.what, self.site, self.stepped_back, self.advice = what, site, stepped_back, advice

    def for_caller(self, result: FitResult) -> NonFiniteLossError:
        step, site = len(result.losses), self.site
        where = "though no one site is to blame" if site is None else f'at the site "{site}"'
        kept = "The parameters are as they were before this step."
        if self.stepped_back:
            kept = f"The update of step {step - 1} led there, and has been undone."
            remedy = "Lower the learning rate, use ClippedAdam, or constrain the parameter"
        elif site is None:
            remedy = "Check what the loss itself computes: fit needs a finite number from it"
        else:
            remedy = (
                "Check that site's data, and that its distribution suits every value it may get"
            )
        error = NonFiniteLossError(
            f"{self.what} in step {step} (counting from 0), {where}. {kept} {remedy}."
            f"{self.advice} The fit so far is in the parameter store, and is this error's .result."
        )
        error.step, error.site, error.result = step, site, result
        return error


def bad_site(sites: Sequence[Site]) -> str | None:
    """NaN comes first, since under enumeration a log probability of minus infinity may be meant."""
    totals = [(name, float(log_prob.detach().sum())) for name, log_prob in log_probs(sites)]
    bad = [(not math.isnan(total), name) for name, total in totals if not math.isfinite(total)]
    return min(bad, key=lambda each: each[0])[1] if bad else None


def site_with_bad_gradient(sites: Sequence[Site], parameter: Tensor) -> str | None:
    for name, log_prob in log_probs(sites):
        if log_prob.requires_grad:
            total = log_prob.sum()
            (found,) = torch.autograd.grad(total, parameter, retain_graph=True, allow_unused=True)
            if found is not None and not found.to_dense().isfinite().all():
                return name
    return None
