"""A `PackedSequence` goes to the device, except for its batch sizes."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ppl_devices import DevicePolicy

Y = torch.tensor([0.5, -1.0, 2.0])


@pytest.fixture
def rnn():
    return torch.nn.RNN(2, 3, dtype=torch.float64).requires_grad_(False)


@pytest.fixture
def packed():
    return pack_padded_sequence(torch.randn(4, 3, 2).double(), [2, 4, 3], enforce_sorted=False)


def features(rnn, packed):
    padded, lengths = pad_packed_sequence(rnn(packed)[0])
    return padded.sum((0, 2)) / lengths


def regression_on(rnn):
    def model(packed):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * features(rnn, packed), 1.0).to_event(1), obs=Y)

    return model


def test_a_wrap_takes_and_gives_one_and_audit_finds_no_fault(policy, device, rnn, packed):
    found, _ = policy.wrap(rnn)(packed)
    assert found.data.device == device and found.batch_sizes.is_cpu
    torch.testing.assert_close(found.data.cpu(), rnn(packed)[0].data)
    assert policy.audit(policy.move(rnn), policy.move((packed,))).ok


def test_the_mode_is_that_of_the_closed_form(policy, rnn, packed):
    x = features(rnn, packed)
    found = policy.find_map(regression_on(rnn), (packed,), progress=False)
    assert float(found.values["slope"]) == pytest.approx(float((x * Y).sum() / (1 + x @ x)))


@pytest.mark.parametrize("as_batch", [False, True])
def test_fit_follows_stock_svi(device, rnn, packed, as_batch):
    model = regression_on(rnn)

    def guide_and_optimizer():
        pyro.clear_param_store()
        start = pyro.infer.autoguide.init_to_feasible
        return AutoDelta(model, init_loc_fn=start), pyro.optim.Adam({"lr": 0.1})

    svi = SVI(model, *guide_and_optimizer(), Trace_ELBO())
    expected = [svi.step(packed) for _ in range(3)]
    guide, optim = guide_and_optimizer()
    data = {"batches": [packed]} if as_batch else {"args": (packed,)}
    policy = DevicePolicy(device, compile=False)
    found = policy.fit(model, guide, steps=3, optim=optim, progress=False, **data)
    assert found.losses.tolist() == pytest.approx(expected, rel=1e-5)
