"""Models and guides with state in awkward places. Each builder draws its own initial values."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions import constraints, transforms
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

X = torch.linspace(-1, 1, 12).reshape(6, 2)
Y = torch.tensor([-1.2, -0.9, 0.1, 0.2, 1.1, 1.5])


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal((x * weights).sum(-1), noise), obs=y)


def with_random_support(x, y=None):
    top = pyro.sample("top", dist.LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", dist.Uniform(0.0, top))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(0.0, noise), obs=y)


def subsampled(x, y=None):
    shift = pyro.param("shift", lambda: torch.randn(()))
    with pyro.plate("rows", len(x), subsample_size=3) as rows:
        local = pyro.sample("local", dist.Normal(shift, 1.0))
        pyro.sample("y", dist.Normal(local, 1.0), obs=None if y is None else y[rows])


def auto(name, model=regression, **options):
    return lambda: (model, getattr(autoguide, name)(model, **options))


def listed():
    guide = autoguide.AutoGuideList(regression)
    guide.append(autoguide.AutoDelta(poutine.block(regression, expose=["noise"])))
    guide.append(autoguide.AutoMultivariateNormal(poutine.block(regression, hide=["noise"])))
    return regression, guide


def listed_with_flow_and_function():
    def noise(x, y=None):
        pyro.sample("noise", dist.LogNormal(pyro.param("log_noise", torch.randn(())), 0.1))

    guide = autoguide.AutoGuideList(regression)
    guide.append(noise)
    guide.append(autoguide.AutoIAFNormal(poutine.block(regression, hide=["noise"])))
    return regression, guide


def permuted_flow():
    def flow(size):
        parts = [transforms.affine_autoregressive(size), transforms.permute(size)]
        return transforms.ComposeTransformModule([*parts, transforms.planar(size)])

    return regression, autoguide.AutoNormalizingFlow(regression, flow)


def function_guide(size=2, name="loc"):
    def guide(x, y=None):
        loc = pyro.param(name, lambda: torch.randn(size))
        scale = pyro.param("scale", torch.rand(()), constraint=constraints.interval(0.0, 2.0))
        pyro.sample("weights", dist.Normal(loc, scale).to_event(1))
        with poutine.block(hide=["frozen_0"]):
            frozen = pyro.param(f"frozen_{size - 2}", lambda: torch.randn(()))
        pyro.sample("noise", dist.LogNormal(frozen, 0.1))

    return regression, guide


def modules_in_a_closure():
    net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    flow = transforms.affine_autoregressive(2)

    def model(x, y=None):
        mean = pyro.module("net", net)(x).squeeze(-1) + net[1].running_mean.sum().item()
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean + x @ weights, 1.0), obs=y)

    def guide(x, y=None):
        base = dist.Normal(torch.zeros(2), 1.0).to_event(1)
        pyro.sample("weights", dist.TransformedDistribution(base, [pyro.module("flow", flow)]))

    return model, guide


class Autoencoder(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(2, width), nn.Linear(width, 1)

    def model(self, x, y=None):
        pyro.module("decoder", self.decoder)
        with pyro.plate("rows", len(x)):
            prior = dist.Normal(torch.zeros(self.decoder.in_features), 1.0).to_event(1)
            mean = self.decoder(pyro.sample("code", prior)).squeeze(-1)
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    def guide(self, x, y=None):
        pyro.module("encoder", self.encoder)
        with pyro.plate("rows", len(x)):
            pyro.sample("code", dist.Normal(self.encoder(x), 0.3).to_event(1))


def autoencoder(width=2):
    both = Autoencoder(width)
    return both.model, both.guide


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.first = nn.LazyLinear(2)
        self.last = PyroModule[nn.Linear](2, 1)
        self.last.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
        self.noise = PyroParam(torch.rand(()) + 0.5, constraints.positive)
        self.register_buffer("offset", torch.randn(()))
        self.first(X)

    def forward(self, x, y=None):
        mean = self.last(self.first(x)).squeeze(-1) + self.offset
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


def network(guide="AutoNormal"):
    model = Network()
    return model, getattr(autoguide, guide)(model)


SUBJECTS = {
    **{
        name: auto(name)
        for name in (
            *("AutoNormal", "AutoDelta", "AutoMultivariateNormal", "AutoLaplaceApproximation"),
            *("AutoLowRankMultivariateNormal", "AutoIAFNormal", "AutoStructured", "AutoGaussian"),
            *("AutoNormalMessenger", "AutoHierarchicalNormalMessenger", "AutoRegressiveMessenger"),
        )
    },
    "random support": auto("AutoDiagonalNormal", with_random_support),
    "random support, set up late": auto(
        "AutoStructured", with_random_support, init_loc_fn=autoguide.init_to_sample
    ),
    "subsampled": auto("AutoNormal", subsampled),
    "list": listed,
    "list with a flow and a function": listed_with_flow_and_function,
    "permuted flow": permuted_flow,
    "function": function_guide,
    "modules in a closure": modules_in_a_closure,
    "autoencoder": autoencoder,
    "network": network,
    "network with a messenger": lambda: network("AutoNormalMessenger"),
}


def new_svi(build, seed, optim=None, loss=None):
    """As a new process would make it: with an empty store, and other random numbers."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    return SVI(*build(), optim or pyro.optim.Adam({"lr": 0.05}), loss or Trace_ELBO())


def steps(svi, count=2, args=(X, Y)):
    return [svi.step(*args) for _ in range(count)]


def store_values():
    named = pyro.get_param_store().named_parameters()
    return {name: value.detach().cpu().clone() for name, value in named}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False, equal_nan=True)
