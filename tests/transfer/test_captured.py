"""A captured tensor is copied once, and again when it changes."""

import contextlib

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import ClippedAdam
from torch.fx.experimental.proxy_tensor import make_fx

from ppl_devices import DevicePolicy
from ppl_devices.transfer.captured import _sample_positions
from tests.support import CPU, HostNoise, assert_all_on, memory_in_use

LARGE = 2**19  # float32 elements: too many to compare in full


@pytest.mark.parametrize("users_mode", [contextlib.nullcontext, HostNoise])
def test_arguments_are_copied_at_every_call_and_captured_tensors_once(policy, sim, users_mode):
    matrix, weight = torch.ones(100, 100), torch.ones(100, requires_grad=True)
    model = policy.wrap(lambda x: matrix.T @ x + matrix[0] + matrix.to(x.device) @ weight)
    guide = policy.wrap(lambda: matrix.sum())
    x = torch.ones(100)
    sim.reset_stats()
    model(x)
    assert sim.stats().h2d_bytes == matrix.nbytes + weight.nbytes + x.nbytes
    sim.reset_stats()
    with users_mode():
        model(x), guide()
    assert (sim.stats().h2d_bytes, sim.stats().d2h_copies) == (x.nbytes, 0)


WRITES = {
    "in place": lambda t, i: t[i % len(t)].add_(1),
    "NumPy": lambda t, i: t.numpy().__setitem__(i % len(t), -i),
    "reversal": lambda t, i: t.numpy().__setitem__(..., t.numpy()[::-1].copy()),
    ".data": lambda t, i: t.data.mul_(-1),
    ".data =": lambda t, i: setattr(t, "data", torch.arange(i + 1.0)),
    "nothing": lambda t, i: None,
}


@given(
    st.sampled_from([3, 50_000]),
    st.lists(st.tuples(st.sampled_from(list(WRITES)), st.integers(0, 99))),
)
def test_no_write_to_a_tensor_of_up_to_a_mebibyte_is_missed(policy, size, writes):
    captured = torch.arange(float(size))
    model = policy.wrap(lambda: captured + 0)
    model()
    for name, position in writes:
        WRITES[name](captured, position)
        assert torch.equal(model().cpu(), captured)


def test_a_large_tensor_is_sampled_and_refresh_covers_the_rest(policy):
    captured = torch.zeros(LARGE // 64, 64)
    model = policy.wrap(lambda: captured.sum())
    assert model().item() == 0
    captured.numpy()[:, 5] = 1
    assert model().item() == len(captured)
    unseen = min(
        set(range(1000)) - set(_sample_positions(LARGE).tolist()) - set(range(5, 1000, 64))
    )
    captured.numpy().flat[unseen] = 1
    model.refresh()
    assert model().item() == len(captured) + 1


def test_a_sparse_tensor_is_watched_too(policy):
    captured = torch.eye(2).to_sparse_csr()
    model = policy.wrap(lambda: captured @ torch.ones(2, dtype=torch.float64))
    assert model().tolist() == [1, 1]
    captured.values().numpy()[0] = 5
    assert model().tolist() == [5, 1]


@pytest.mark.parametrize("size", [2, LARGE])
def test_a_captured_module_learns_where_it_is(policy, size):
    def fit(wrap):
        pyro.clear_param_store()
        torch.manual_seed(0)
        table = torch.nn.Embedding(size, 1)

        def model():
            loc = pyro.module("table", table)(torch.tensor(1))[0]
            pyro.sample("y", dist.Normal(loc, 1.0), obs=torch.tensor(3.0))

        svi = SVI(wrap(model), lambda: None, ClippedAdam({"lr": 0.1}), Trace_ELBO())
        losses = [svi.step() for _ in range(3)]
        assert_all_on(table, CPU)
        return [*losses, table.weight[1].item()]

    assert fit(policy.wrap) == pytest.approx(fit(lambda model: model))


def test_gradients_reach_a_tensor_first_used_without_them(device):
    weight = torch.ones(2, requires_grad=True)
    derived = 3 * weight

    def model():
        with torch.no_grad():
            scale = weight.sum()
        return (scale * weight + derived).sum()

    DevicePolicy(device, torch.float64).wrap(model)().backward()
    assert weight.grad.tolist() == [5, 5]


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_models_writes_reach_the_original(device, dtype):
    def run(wrap):
        norm, state = torch.nn.BatchNorm1d(1), {"count": torch.zeros(3)}

        def model(x):
            state["count"] += 1
            state["count"][:1].mul_(2)
            state["count"].data[1] = 7
            norm(x)
            return state["count"].tolist()

        model = wrap(model)
        seen = [model(torch.tensor([[1.0], [3.0]])) for _ in range(2)]
        assert_all_on((state, norm), CPU, torch.float32)
        return [
            *seen[1],
            *state["count"].tolist(),
            norm.running_mean.item(),
            int(norm.num_batches_tracked),
        ]

    assert run(DevicePolicy(device, dtype).wrap) == pytest.approx(run(lambda model: model))


def test_a_written_value_with_a_history_is_read_back_and_keeps_its_gradient(policy):
    record, weight = torch.zeros(2), torch.tensor(2.0, requires_grad=True)

    def model():
        record[0] = 3 * weight
        return record.tolist(), record.sum()

    seen, total = policy.wrap(model)()
    total.backward()
    assert (seen, record.tolist(), weight.grad.item()) == ([6, 0], [6, 0], 3)


def test_a_tracer_records_the_copy_and_not_its_present_value(policy):
    graph = make_fx(lambda x: policy.wrap(lambda: 2 * x)())(torch.ones(2))
    assert graph(torch.full((2,), 3.0)).tolist() == [6, 6]


def test_moving_a_wrapped_svi_to_where_it_is_keeps_its_copies(policy, sim):
    y = torch.ones(100)
    model = policy.wrap(lambda: pyro.sample("y", dist.Normal(y, y).to_event(1), obs=y))
    svi = SVI(model, lambda: None, ClippedAdam({}), Trace_ELBO())
    del model
    svi.evaluate_loss()
    sim.reset_stats()
    policy.move(svi).evaluate_loss()
    assert sim.stats().h2d_bytes == 0


def test_a_narrower_copy_does_not_round_the_original(device):
    captured = torch.full((2,), 0.1, dtype=torch.float64)
    DevicePolicy(device, torch.float32).wrap(lambda: captured[0].fill_(1.0))()
    assert captured.tolist() == [1.0, 0.1]


def test_a_copy_is_freed_with_its_original_or_its_wrap(policy):
    held = [torch.ones(1000), torch.ones(1000)]
    model = policy.wrap(lambda: sum(each.sum() for each in held))
    before = memory_in_use()
    model()
    both = torch.accelerator.memory_allocated() - before
    held.pop()
    assert torch.accelerator.memory_allocated() - before == both // 2 > 0
    del model
    assert torch.accelerator.memory_allocated() == before


def test_a_host_tensor_that_is_filled_and_then_joins_a_graph_keeps_its_values(policy):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = torch.zeros(2, device="cpu")
            result[:] = 2 * x
            return result

    def model(x):
        return Doubled.apply(x) + 1

    assert policy.wrap(model)(torch.ones(2, requires_grad=True)).tolist() == [3, 3]


def test_a_captured_mask_or_out_argument_gets_what_the_model_writes(policy):
    seen, out = torch.tensor([False, False]), torch.empty(2)

    def model(x):
        mask = seen
        mask |= x > 0
        return torch.mul(x, mask, out=out) + out

    assert policy.wrap(model)(torch.tensor([3.0, -1.0])).tolist() == [6, 0]
    assert (seen.tolist(), out.tolist()) == ([True, False], [3, 0])
