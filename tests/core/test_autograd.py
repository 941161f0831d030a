import pyro
import pyro.distributions as dist
import torch

from ppl_devices import DevicePolicy
from tests.inference.sampling.support import sample, short_runs

pytestmark = short_runs


def test_the_devices_autocast_does_not_reach_a_sampled_model(device):
    seen = set()

    def model():
        seen.add(torch.is_autocast_enabled(device.type))
        pyro.sample("x", dist.Normal(0.0, 1.0))

    with torch.autocast(device.type):
        sample(DevicePolicy(device, torch.float32), model, chains=1, warmup=0, draws=1)
        assert torch.is_autocast_enabled(device.type)
    assert seen == {False}
