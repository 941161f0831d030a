"""What a model may contain: it is compiled, or it is found out and run eagerly."""

import itertools
import math
import random
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.special
import torch
from pyro import poutine
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from torch import nn

from ppl_devices import DevicePolicy, PplDevicesWarning
from tests.inference.sampling.support import COMPILED, Y, assert_moments, sample, short_runs

pytestmark = [pytest.mark.slow, short_runs]
X = torch.arange(15, dtype=torch.float64).sin().view(5, 3)
PRIOR = dist.Gamma(torch.tensor([2.0], dtype=torch.float64), 1.0).expand([1]).to_event(1)
SPARSE = X.relu().to_sparse()


def constraints(y):
    factor = pyro.sample("factor", dist.LKJCholesky(3, 2.0))
    scales = pyro.sample("scales", dist.HalfCauchy(torch.ones(3)).to_event(1))
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    angle = pyro.sample("angle", dist.Uniform(-2.0, 3.0))
    tail = pyro.sample("tail", dist.Pareto(1.0, 3.0))
    with pyro.plate("row", 5):
        spread = dist.MultivariateNormal(weights * angle, scale_tril=scales[:, None] * factor)
        pyro.sample("x", spread, obs=X)
        pyro.sample("y", dist.StudentT(tail, angle, 1.0), obs=y)


def masks_and_scales(y):
    mu = pyro.sample("mu", dist.Laplace(0.0, 1.0))
    with pyro.plate("row", 5, dim=-2), pyro.plate("column", 3, dim=-1):
        cell = pyro.sample("cell", dist.Normal(mu, 1.0))
        with poutine.mask(mask=X > 0), poutine.scale(scale=2.5):
            pyro.sample("x", dist.Normal(cell, 1.0), obs=X)
    for t in pyro.plate("time", 3):
        pyro.sample(f"y{t}", dist.Gumbel(mu, 1.0), obs=y[t])
    pyro.factor("pull", -mu.abs())


def counts(y):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    shape = pyro.sample("shape", dist.Gamma(2.0, 1.0))
    cuts = torch.stack([-shape, shape])
    with pyro.plate("row", 5):
        eta, k = X @ beta, y.round()
        pyro.sample("a", dist.NegativeBinomial(shape, logits=eta), obs=k)
        pyro.sample("b", dist.Binomial(4, logits=eta), obs=k)
        pyro.sample("c", dist.ZeroInflatedPoisson(eta.exp(), gate_logits=beta[0]), obs=k)
        pyro.sample("d", dist.OrderedLogistic(eta, cuts), obs=k.long())
        pyro.sample("e", dist.Categorical(logits=X * beta), obs=k.long())
        pyro.sample("f", dist.BetaBinomial(shape, eta.exp(), 4), obs=k)
        pyro.sample("g", dist.Bernoulli(logits=eta), obs=(y > 1).double())
        pyro.sample("h", dist.Weibull(eta.exp(), shape), obs=y)


def enumerated_chain(y):
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    means = pyro.sample("means", dist.Normal(torch.tensor([0.0, 2.0]), 1.0).to_event(1))
    state = 0
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state{t}", dist.Categorical(moves[state]))
        pyro.sample(f"y{t}", dist.Normal(means[state], 1.0), obs=y[t])


def built_in_chains(y):
    logits = pyro.sample("logits", dist.Normal(0.0, 1.0).expand([2, 2]).to_event(2))
    pyro.sample("y", dist.DiscreteHMM(logits[0], logits, dist.Normal(logits[1], 1.0)), obs=y)


def gaussian_process(y):
    length = pyro.sample("length", dist.InverseGamma(5.0, 5.0))
    kernel = torch.exp(-torch.cdist(X, X) / length) + 0.1 * torch.eye(5)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(5), kernel), obs=y)
    pyro.sample("z", dist.MultivariateNormal(torch.zeros(5), precision_matrix=kernel), obs=y)
    pyro.sample("w", dist.LowRankMultivariateNormal(y, X * length, torch.ones(5)), obs=y * 2)


def filled_in_place(y):
    rate = pyro.sample("rate", dist.Beta(2.0, 2.0))
    level = torch.zeros(len(y))
    for t in range(1, len(y)):
        level[t] = rate * level[t - 1].clone() + y[t - 1].item()
    level[y > 2] += 1
    pyro.sample("y", dist.Normal(level, 1.0).to_event(1), obs=y)


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.first = PyroModule[nn.Linear](3, 4)
        self.first.weight = PyroSample(dist.Normal(0.0, 1.0).expand([4, 3]).to_event(2))
        self.rest = nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Dropout(), nn.Linear(4, 1)).eval()

    def forward(self, y):
        mean = self.rest(self.first(X).tanh()).squeeze(-1)
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)


def convolution(y):
    taps = pyro.sample("taps", dist.Normal(0.0, 1.0).expand([1, 1, 3]).to_event(3))
    mean = nn.functional.conv1d(X.T[:, None], taps, padding=1).sum((0, 1))
    pyro.sample("y", dist.Normal(mean.sort().values, 1.0).to_event(1), obs=y)


def sparse_design(y):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    mean = SPARSE.to_sparse_csr() @ beta + torch.sparse.mm(SPARSE, beta[:, None] ** 2)[:, 0]
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)


def interpolated(y):
    """Both its index and its cross-entropy raise an error on NaN."""
    place = pyro.sample("place", dist.Uniform(0.0, 3.9))
    below = place.floor().long()[None]
    chance = torch.lerp(y[below], y[below + 1], place - below).sigmoid()
    pyro.factor("seen", -nn.functional.binary_cross_entropy(chance, torch.ones(1)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def hierarchy(y):
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("row", 5):
        theta = pyro.sample("theta", dist.Normal(1.0, tau))
        pyro.sample("y", dist.Normal(Cube.apply(theta), pyro.param("noise", torch.tensor(2.0))))


def validated(y):
    mu = pyro.sample("mu", PRIOR)
    pyro.sample("y", dist.Normal(mu, mu.exp(), validate_args=True).expand([5]).to_event(1), obs=y)


MODELS = {
    **{
        model.__name__: lambda model=model: model
        for model in (
            *(constraints, masks_and_scales, counts, enumerated_chain, built_in_chains),
            *(gaussian_process, filled_in_place, convolution, sparse_design, validated),
            interpolated,
        )
    },
    "network": lambda: Network().double(),
    "handlers": lambda: poutine.reparam(
        poutine.condition(hierarchy, {"y": Y}), {"theta": LocScaleReparam(0.0)}
    ),
}


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_log_density_that_pyro_gives_it(name, device, float64):
    model = MODELS[name]()
    _, potential, transforms, _ = initialize_model(model, (Y,))
    for policy in (COMPILED, DevicePolicy(device, compile=False)):
        run = sample(policy, model, Y, chains=2, warmup=3, draws=2, max_depth=2)
        assert run.engine.kind == ("compiled" if policy.compile else "traced")
        for chain in range(2):
            free = {site: to(run.samples[site][chain, -1]) for site, to in transforms.items()}
            assert run.stats["lp"][chain, -1] == pytest.approx(-potential(free).item(), rel=1e-8)


def shifted_by(shift):
    """Its posterior is normal about whatever `shift` gives."""

    def model():
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.factor("density", -0.5 * (x - shift(x)) ** 2)

    return model


UNTRACEABLE = {
    "item": lambda x: 0 * x.item(),
    "math": lambda x: 0 * math.sin(x.detach()),
    "numpy": lambda x: 0 * torch.tensor(np.sin(x.detach().cpu().numpy())),
    "scipy": lambda x: 0 * float(scipy.special.expit(x.detach().cpu())),
    "range": lambda x: sum(0 for _ in range(x.abs().clamp(max=3).long())),
    "mask": lambda x: 0 * x[x > 0].sum(),
    "torch noise": lambda x: 1e-9 * torch.randn(()),
    "dropout": lambda x: 1e-9 * nn.functional.dropout(x),
    "numpy noise": lambda x: 1e-9 * np.random.randn(),
    "python noise": lambda x: 1e-9 * random.random(),
    "own generator": lambda x, own=np.random.default_rng(0): 1e-9 * own.random(),  # noqa: B008
    "counter": lambda x, calls=itertools.count(): 1e-12 * next(calls),  # noqa: B008
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_an_untraceable_model_runs_eagerly_with_one_warning_that_names_a_line(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PplDevicesWarning)
        run = sample(COMPILED, shifted_by(UNTRACEABLE[name]), chains=1, warmup=0, draws=2)
    (message,) = [str(w.message) for w in caught if w.category is PplDevicesWarning]
    assert run.engine.kind == "eager" and "cannot be traced" in run.engine.reason
    assert "test_models.py:" in message
    if name not in ("numpy noise", "python noise", "own generator", "counter"):
        assert f":{UNTRACEABLE[name].__code__.co_firstlineno}." in message


def test_a_branching_model_has_the_right_posterior(policy):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        if x > 0:
            pyro.factor("narrower", -4 * x**2)

    with pytest.warns(PplDevicesWarning, match="branches on a sampled value"):
        run = sample(policy, model, warmup=50, draws=150)
    # Halves of normals with deviations 1 and 1/3, in the ratio 3 to 1.
    mean = math.sqrt(2 / math.pi) * (1 / 12 - 3 / 4)
    assert_moments(run.samples["x"], mean, math.sqrt(3 / 4 + 1 / 36 - mean**2))


def test_a_graph_that_proves_wrong_at_the_last_draw_is_thrown_away(monkeypatch):
    from ppl_devices.inference.sampling import sample as _sample

    centre, search = [0.0], _sample.starting_points

    def move_once_traced(*args):
        centre[0] = 20.0
        return search(*args)

    monkeypatch.setattr(_sample, "starting_points", move_once_traced)
    with pytest.warns(PplDevicesWarning, match="other values"):
        run = sample(COMPILED, shifted_by(lambda x: centre[0]), chains=1, warmup=40, draws=20)
    assert run.engine.kind == "eager"
    assert run.samples["x"].mean() == pytest.approx(20, abs=1.5)
