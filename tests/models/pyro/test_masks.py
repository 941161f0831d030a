"""A mask that the model updates in place, as capture-recapture models do."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine


def test_each_site_is_scored_under_the_mask_that_it_had(policy):
    seen = (torch.rand(30, 4) < 0.4).double()

    def model():
        chance = pyro.sample("chance", dist.Uniform(0.0, 1.0))
        marked, animals = torch.zeros(30, dtype=torch.bool), pyro.plate("animal", 30)
        for time, column in enumerate(seen.T):
            with animals, poutine.mask(mask=marked):
                pyro.sample(f"y{time}", dist.Bernoulli(chance), obs=column)
            marked |= column.bool()

    recaptures = seen[seen.cumsum(1) - seen > 0]
    found = policy.find_map(model, progress=False)
    assert float(found.values["chance"]) == pytest.approx(float(recaptures.mean()))
