"""The simulated device computes like the CPU and refuses what CUDA refuses."""

import copy
import io
import multiprocessing
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from torch.fx.experimental.proxy_tensor import make_fx

from tests import simdevice

SIM = simdevice.install()
CPU = torch.device("cpu")
MIXED = "Expected all tensors to be on the same device"


def assert_matches_cpu(compute):
    """Check that ``compute(device)`` stays on the device and equals the CPU result exactly."""
    results = []
    for device in (CPU, SIM):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        result = compute(device)
        results.append([result] if torch.is_tensor(result) else list(result))
    assert results[0]
    for expected, actual in zip(*results, strict=True):
        assert (expected.device, actual.device) == (CPU, SIM)
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def test_plain_tensors_with_their_own_memory():
    host = torch.ones(3)
    moved = host.to("sim")
    host.zero_()
    for t in (moved, torch.ones(3, device="sim")):
        assert (type(t), t.device, t.tolist()) == (torch.Tensor, SIM, [1, 1, 1])


@pytest.mark.parametrize(
    "mix",
    [
        lambda s, c: s + c,
        lambda s, c: c * s,
        lambda s, c: s @ c,
        lambda s, c: c.add_(s),
        lambda s, c: c[0].add_(s[0]),
        lambda s, c: s[0] + c,
        lambda s, c: c[s.long()],
        lambda s, c: s.gather(0, c.long()),
        lambda s, c: torch.cat([s, c]),
        lambda s, c: torch.stack([s[0], c[0]]),
        lambda s, c: torch.where(c > 0, s, s),
        lambda s, c: s + s.to("sim:1"),
        lambda s, c: dist.Normal(c, c).log_prob(s),
    ],
)
def test_mixing_devices_raises(mix):
    with pytest.raises(RuntimeError, match=MIXED):
        mix(torch.ones(3, device=SIM), torch.ones(3))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.tensor(2.0),
        lambda x: torch.tensor(2.0) / x,
        lambda x: x > torch.tensor(2.0),
        lambda x: x.mul_(torch.tensor(2.0)),
        lambda x: x.masked_fill(x > 1, torch.tensor(2.0)),
        lambda x: torch.where(x > 1, x, 0.0),
        lambda x: x[torch.tensor([2, 0])],
        lambda x: x[torch.tensor([True, False, True])],
        lambda x: x.index_put_((torch.tensor([0]),), torch.tensor(7.0)),
        lambda x: dist.Normal(0.0, 1.0).log_prob(x),
    ],
)
def test_cpu_scalars_and_indices_are_allowed(mix):
    assert_matches_cpu(lambda device: mix(torch.arange(1.0, 4.0, device=device)))


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray])
def test_numpy_conversion_raises(convert):
    with pytest.raises(TypeError, match="can't convert sim:0 device type tensor to numpy"):
        convert(torch.ones(3, device=SIM))


def test_views_in_place_and_out():
    def compute(device):
        base = torch.arange(12.0, device=device)
        base.view(3, 4).t()[1:].mul_(2)
        out = torch.empty(0, device=device)
        alias = torch.empty(0, device=device).set_(base)
        assert torch.add(base, 1, out=out) is out
        alias[0] = 5
        return base, out, base.clone().resize_(20)[:12], (base * 1j).conj(), base.nonzero()

    assert_matches_cpu(compute)


def test_autograd():
    def compute(device):
        x = torch.randn(4, device=device, requires_grad=True)
        (grad,) = torch.autograd.grad(x.sin().prod(), x, create_graph=True)
        grad.sum().backward()
        return grad, x.grad

    assert_matches_cpu(compute)
    leaf = torch.ones(2, requires_grad=True)
    (leaf.to(SIM) * 3).sum().backward()
    assert (leaf.grad.device, leaf.grad.tolist()) == (CPU, [3, 3])


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_module_and_adam(options):
    def compute(device):
        nn = torch.nn
        net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))
        x = torch.randn(5, 2, 4).to(device)
        optimizer = torch.optim.Adam(net.to(device).parameters(), **options)
        for _ in range(5):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
        return net.state_dict().values()

    assert_matches_cpu(compute)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: dist.Normal(p, p),
        lambda p: dist.Gamma(p, p),
        lambda p: dist.Beta(p, p),
        lambda p: dist.StudentT(p),
        lambda p: dist.Dirichlet(p),
        lambda p: dist.Poisson(p),
        lambda p: dist.Bernoulli(p),
        lambda p: dist.Binomial(10, p),
        lambda p: dist.Categorical(p),
        lambda p: dist.MultivariateNormal(p, p.diag()),
        lambda p: dist.LKJCholesky(3, p[0]),
    ],
)
def test_distributions(make):
    def compute(device):
        d = make(torch.tensor([0.2, 0.3, 0.5], device=device))
        value = d.sample((20,))
        return value, d.log_prob(value)

    assert_matches_cpu(compute)


def test_rng_state_is_separate_from_the_cpu():
    cpu_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first = torch.randn(5, device=SIM)
    torch.nn.functional.dropout(first)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(torch.randn(5, device=SIM), first)
    torch.sim.set_rng_state(state)
    with torch.random.fork_rng(devices=[0], device_type="sim"):
        torch.randn(5, device=SIM)
    assert torch.equal(torch.randn(5, device=SIM), first)
    with pytest.raises(RuntimeError, match="wrong size"):
        torch.sim.set_rng_state(cpu_state)


def test_generators():
    assert_matches_cpu(
        lambda d: torch.randn(5, device=d, generator=torch.Generator(d).manual_seed(3))
    )
    for device, other in [(SIM, CPU), (CPU, SIM)]:
        with pytest.raises(RuntimeError, match="device type for generator"):
            torch.randn(5, device=device, generator=torch.Generator(other))


def test_default_device_and_second_index():
    with torch.device("sim"):
        assert torch.nn.Linear(2, 2).weight.device == torch.tensor(1.0).device == SIM
    with torch.sim.device(1):
        x = torch.ones(2, device="sim", requires_grad=True)
    x.to(SIM).sum().backward()
    assert (x + 1).device == x.grad.device == torch.device("sim:1")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2, device="sim:2")


def test_linalg():
    def compute(device):
        a, b = torch.randn(4, 4, device=device), torch.randn(4, 2, device=device)
        spd = a @ a.T + torch.eye(4, device=device)
        fit = torch.linalg.lstsq(a[:, :3], b, driver="gels").solution
        return torch.linalg.cholesky(spd), torch.linalg.solve(a, b), fit, *torch.linalg.eigh(spd)

    assert_matches_cpu(compute)


@pytest.mark.parametrize("location", [None, "cpu", "sim:1"])
def test_save_and_load(location):
    base, buffer = torch.arange(4.0, device=SIM), io.BytesIO()
    torch.save((base, base[2:]), buffer)
    buffer.seek(0)
    loaded, view = torch.load(buffer, map_location=location)
    view.zero_()
    assert (loaded.device, loaded.tolist()) == (torch.device(location or SIM), [0, 1, 0, 0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deepcopy_and_pickle(duplicate):
    original = torch.ones(2, device=SIM)
    twin = duplicate(original)
    original.zero_()
    assert (twin.device, twin.tolist()) == (SIM, [1, 1])


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse(layout):
    def compute(device):
        a = torch.randn(4, 3).relu().to_sparse(layout=layout).to(device)
        x = torch.randn(3, 2).to(device).requires_grad_()
        y = a @ x
        y.sum().backward()
        return a, y, x.grad, a.to_dense(), y.detach().to_sparse(layout=layout), a * 2

    assert_matches_cpu(compute)
    with pytest.raises(RuntimeError, match=MIXED):
        torch.eye(2).to_sparse(layout=layout).to(SIM) @ torch.eye(2)


def test_kernels_see_requires_grad():
    def compute(device):
        x = torch.randn(3, 2, device=device, requires_grad=True)
        torch.sparse.mm(torch.eye(3, device=device).to_sparse_csr(), x, "amax").sum().backward()
        return x.grad

    assert_matches_cpu(compute)


def smooth(x):
    return (x.sin() * x).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: torch.vmap(torch.func.grad(smooth)),
        lambda x: torch.func.jacfwd(smooth),
        lambda x: make_fx(torch.func.grad(smooth))(x),
        lambda x: make_fx(smooth, tracing_mode="fake")(x),
        lambda x: torch.jit.trace(smooth, x),
        lambda x: torch.compile(smooth, backend="aot_eager", fullgraph=True),
    ],
    ids=["vmap", "jacfwd", "make_fx", "make_fx_fake", "jit_trace", "aot_eager"],
)
def test_transforms(transform):
    def compute(device):
        x = torch.randn(3, 2, device=device)
        return transform(x)(x + 1)

    assert_matches_cpu(compute)


def model(x, y=None):
    slope = pyro.sample("slope", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(x.new_ones(())))
    with pyro.plate("data", len(x), device=x.device):
        pyro.sample("y", dist.Normal(x @ slope, noise), obs=y)


def dataset(device):
    x = torch.randn(20, 2, device=device)
    return x, x.sum(-1) + torch.randn(20, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("autoguide", [AutoNormal, AutoDelta, AutoMultivariateNormal])
def test_svi(autoguide):
    def compute(device):
        x, y = dataset(device)
        guide = autoguide(model)
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
        for _ in range(30):
            svi.step(x, y)
        return *guide.parameters(), Predictive(model, guide=guide, num_samples=3)(x)["y"]

    assert_matches_cpu(compute)


def run_nuts(device, **options):
    kernel = NUTS(model, max_tree_depth=4, **options)
    mcmc = MCMC(kernel, num_samples=20, warmup_steps=25, disable_progbar=True)
    mcmc.run(*dataset(device))
    return mcmc


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"full_mass": True}, {"jit_compile": True}])
def test_nuts(options):
    assert_matches_cpu(lambda device: run_nuts(device, **options).get_samples().values())


def test_arviz_needs_samples_on_the_cpu():
    az = pytest.importorskip("arviz")
    samples = run_nuts(SIM).get_samples(group_by_chain=True)

    def convert(draws):
        if az.__version__.startswith("0."):
            return az.from_dict(posterior=draws)
        return az.from_dict({"posterior": draws})

    with pytest.raises(TypeError, match="can't convert sim:0"):
        convert(samples)
    convert({name: value.cpu().numpy() for name, value in samples.items()})


def test_model_with_a_cpu_prior_fails():
    def careless(x):
        return x @ pyro.sample("slope", dist.Normal(torch.zeros(2), 1.0))

    with pytest.raises(RuntimeError, match=MIXED):
        careless(torch.ones(3, 2, device=SIM))


def test_stats():
    simdevice.reset_stats()
    x = torch.ones(10).to(SIM)
    (x * 2).exp().clone().sum().item()
    x[:3].cpu()
    x[:2].to("sim:1")
    assert simdevice.stats() == (1, 40, 1, 12, 1, 8, 1)


def test_memory_limit():
    before = torch.accelerator.memory_allocated()
    with simdevice.memory_limit(before + 6000):
        x = torch.zeros(1000, device=SIM)
        for allocate in (x.exp, x.clone, lambda: torch.zeros(1000).to(SIM)):
            with pytest.raises(torch.OutOfMemoryError):
                allocate()
        del x, allocate
        torch.zeros(1000, device=SIM)
    torch.zeros(10_000, device=SIM)


def test_pinned_memory_and_non_blocking():
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 3), batch_size=2, pin_memory=True)
    assert batch.is_pinned() and batch.is_cpu and not torch.ones(2).is_pinned()
    back = batch.to(SIM, non_blocking=True).to(CPU, non_blocking=True)
    torch.accelerator.synchronize()
    assert torch.equal(back, batch)


def test_a_late_copy_runs_when_its_event_is_awaited_and_no_sooner():
    source, targets = torch.ones(2, device=SIM), torch.zeros(2, 2).pin_memory()
    with simdevice.late_copies():
        targets[0].copy_(source, non_blocking=True)
        first = torch.accelerator.current_stream().record_event()
        targets[1].copy_(source, non_blocking=True)
        assert not targets.any() and not first.query()
        first.synchronize()
        assert targets.tolist() == [[1, 1], [0, 0]]
        torch.accelerator.synchronize()
        assert targets.all()


def test_accelerator_queries():
    assert torch.accelerator.current_accelerator().type == "sim"
    assert torch.accelerator.device_count() == 2
    with torch.random.fork_rng():
        torch.rand(1)


def test_backward_still_works_after_a_fork():
    def backward():
        for device in (CPU, SIM):
            torch.ones(2, device=device, requires_grad=True).sum().backward()

    backward()
    child = multiprocessing.get_context("fork").Process(target=backward, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
