"""A mask that the model updates in place, as capture-recapture models do."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from ppl_devices import to_arviz


@pytest.mark.parametrize("by_handler", [True, False])
def test_each_site_is_scored_under_the_mask_that_it_had(by_handler, policy):
    seen = (torch.rand(30, 4) < 0.4).double()

    def model():
        chance = pyro.sample("chance", dist.Uniform(0.0, 1.0))
        marked, animals = torch.zeros(30, dtype=torch.bool), pyro.plate("animal", 30)
        for time, column in enumerate(seen.T):
            fn = dist.Bernoulli(chance).expand([30])
            with animals, poutine.mask(mask=marked if by_handler else True):
                pyro.sample(f"y{time}", fn if by_handler else fn.mask(marked), obs=column)
            marked |= column.bool()

    recaptures = seen[seen.cumsum(1) - seen > 0]
    found = policy.find_map(model, progress=False)
    assert float(found.values["chance"]) == pytest.approx(float(recaptures.mean()))
    exported = to_arviz({"chance": torch.tensor([0.5, 0.5]).double()}, model=model)
    total = sum(float(each[0, 0].sum()) for each in exported.log_likelihood.values())
    assert total == pytest.approx(len(recaptures) * math.log(0.5))
