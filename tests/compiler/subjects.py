"""The models and fits on which the CUDA back end is held to the CPU's results."""

import functools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoNormal, init_to_feasible
from torch import nn

from ppl_devices.compiler.backends.cpp.backend import CppBackend
from ppl_devices.compiler.build import preferring
from problems import posteriors
from tests.inference.fitting.support import X, Y, adam, fit, fixed_noise, regression
from tests.inference.sampling.support import COMPILED, sample

MODELS = (*posteriors.NAMES, "sparse")
FITS = ("hierarchy", "low rank", "autoencoder")


def sparse_regression(x, y):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    pyro.sample("y", dist.Bernoulli(logits=x @ beta).to_event(1), obs=y)


def problem(name):
    if name != "sparse":
        return posteriors.load(name)[:2]
    x = (torch.arange(700 * 12, dtype=torch.float64).sin() - 0.6).relu().view(700, 12)
    x[:, 0] = 1
    return sparse_regression, (x.to_sparse(), (x[:, 1] > 0).double())


def autoencoder():
    """Its widest products are left to torch."""
    encoder = nn.Sequential(nn.Linear(60, 40), nn.Softplus(), nn.Linear(40, 6))
    decoder = nn.Sequential(nn.Linear(3, 40), nn.GELU(), nn.Linear(40, 60))

    def model(x):
        with pyro.plate("row", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(3), 1.0).to_event(1))
            logits = pyro.module("decoder", decoder)(z)
            pyro.sample("x", dist.Bernoulli(logits=logits).to_event(1), obs=x)

    def guide(x):
        mean, log_scale = pyro.module("encoder", encoder)(x).chunk(2, dim=1)
        with pyro.plate("row", len(x)):
            pyro.sample("z", dist.Normal(mean, log_scale.exp()).to_event(1))

    return model, guide


def fitted(policy, name, steps=12):
    """With fixed noise, as each device has its own stream."""
    pyro.clear_param_store()
    torch.manual_seed(0)
    args, batches = (X, Y), None
    if name == "hierarchy":
        model, args = problem("radon")
        guide = AutoNormal(model, init_loc_fn=init_to_feasible)
    elif name == "low rank":
        model = regression
        guide = AutoLowRankMultivariateNormal(model, init_loc_fn=init_to_feasible, rank=2)
    else:
        (model, guide), args = autoencoder(), ()
        batches = [(x,) for x in torch.rand(3, 32, 60).round()]
    with fixed_noise():
        return fit(policy, model, guide, args, steps=steps, optim=adam(), batches=batches)


class _Caught(BaseException):
    pass


@functools.cache
def job_of(name):
    """What `sample` or `fit` asks a back end to compile."""

    class Catching(CppBackend):
        def compile(self, job):
            raise _Caught(job)

    with preferring(Catching()), pytest.raises(_Caught) as caught:
        if name in FITS:
            fitted(COMPILED, name)
        else:
            model, args = problem(name)
            sample(COMPILED, model, *args)
    return caught.value.args[0]
