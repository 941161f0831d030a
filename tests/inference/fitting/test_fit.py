"""`fit` against stock SVI, step for step, and against posteriors known in closed form."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import optim as optimisers
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer import (
    SVI,
    JitTrace_ELBO,
    Predictive,
    RenyiELBO,
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceMeanField_ELBO,
    autoguide,
    config_enumerate,
)
from pyro.infer.autoguide import init_to_feasible as feasible
from torch import nn

from ppl_devices import DevicePolicy
from tests.inference.fitting.support import (
    COMPILED,
    TRACED,
    X,
    Y,
    adam,
    assert_near,
    beside_stock,
    fit,
    no_guide,
    point,
    regression,
    stock_steps,
    stored,
)
from tests.support import assert_all_on

pytestmark = pytest.mark.slow


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDiagonalNormal(poutine.block(model, expose=["weights"])))
    guide.append(autoguide.AutoDelta(poutine.block(model, expose=["noise"])))
    return guide


def low_rank(model):
    # The default start is a median of random draws, and each device has its own stream.
    return autoguide.AutoLowRankMultivariateNormal(model, init_loc_fn=feasible)


def handwritten(_):
    def guide(x, y):
        loc = pyro.param("loc", torch.zeros(2))
        factor = pyro.param("factor", torch.eye(2), constraint=constraints.lower_cholesky)
        spread = pyro.param("spread", torch.tensor(0.2), constraint=constraints.interval(0.0, 2.0))
        pyro.sample("weights", dist.MultivariateNormal(loc, scale_tril=factor))
        pyro.sample("noise", dist.LogNormal(pyro.param("centre", torch.tensor(0.0)), spread))

    return guide


GUIDES = [
    point,
    autoguide.AutoNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
    autoguide.AutoNormalMessenger,
    guide_list,
    handwritten,
]


@pytest.mark.parametrize("guide", GUIDES)
def test_each_guide_compiles_to_stock_svi(guide):
    result = beside_stock(COMPILED, lambda: (regression, guide(regression)), (X, Y))
    assert (result.engine.kind, result.engine.reason) == ("compiled", None)


@pytest.mark.parametrize("guide", [point, low_rank, handwritten])
def test_a_fit_on_the_device_is_stock_svi_on_the_host(policy, device, guide):
    result = beside_stock(policy, lambda: (regression, guide(regression)), (X, Y))
    assert result.engine.kind != "eager" and result.engine.device == device
    assert_all_on((pyro.get_param_store(), result.optim), device, host_scalars=len(result.params))
    assert all(value.is_cpu and not value.requires_grad for value in result.params.values())


def by_hand(model, guide, *args):
    guide_trace = poutine.trace(guide).get_trace(*args)
    model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(*args)
    return guide_trace.log_prob_sum() - 0.5 * model_trace.log_prob_sum()


LOSSES = {
    "mean field": TraceMeanField_ELBO,
    "particles": lambda: Trace_ELBO(num_particles=3),
    "vectorised": lambda: Trace_ELBO(num_particles=3, vectorize_particles=True),
    "renyi": lambda: RenyiELBO(num_particles=2),
    "function": lambda: by_hand,
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_traced_to_stock_svi(name):
    pair = lambda: (regression, handwritten(regression))  # noqa: E731
    assert beside_stock(TRACED, pair, (X, Y), loss=LOSSES[name]).engine.kind == "traced"


def test_a_jit_loss_is_compiled_as_its_plain_twin():
    expected = stock_steps(regression, point(regression), [(X, Y)] * 15, adam())
    pyro.clear_param_store()
    loss = JitTrace_ELBO()
    result = fit(TRACED, regression, point(regression), (X, Y), steps=15, optim=adam(), loss=loss)
    assert_near(result.losses, expected)
    assert result.engine.kind == "traced" and type(loss) is JitTrace_ELBO


@config_enumerate
def mixture(y):
    weights = pyro.param("weights", torch.tensor([0.4, 0.6]), constraint=constraints.simplex)
    locs = pyro.sample("locs", dist.Normal(torch.tensor([-1.0, 1.0]), 3.0).to_event(1))
    with pyro.plate("row", len(y)):
        kind = pyro.sample("kind", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(locs[kind], 1.0), obs=y)


@pytest.mark.parametrize("enumerated_by", ["model", "guide"])
def test_enumeration_compiles_to_stock_svi(enumerated_by):
    @config_enumerate
    def guide(y):
        centres = pyro.param("centres", torch.tensor([-1.0, 1.0]))
        pyro.sample("locs", dist.Normal(centres, 0.1).to_event(1))
        if enumerated_by == "guide":
            # So sharp that some probabilities are zero, which Pyro treats apart.
            logits = -40 * (y[:, None] - centres) ** 2
            with pyro.plate("row", len(y)):
                pyro.sample("kind", dist.Categorical(logits=logits))

    loss = lambda: TraceEnum_ELBO(max_plate_nesting=1)  # noqa: E731
    result = beside_stock(COMPILED, lambda: (mixture, guide), (Y,), loss=loss)
    assert result.engine.kind == "compiled"


OPTIMISERS = {
    "ClippedAdam": lambda: optimisers.ClippedAdam({"lr": 0.1, "lrd": 0.9, "clip_norm": 2.0}),
    "centred": lambda: optimisers.ClippedAdam({"centered_variance": True, "weight_decay": 5.0}),
    "AdagradRMSProp": lambda: optimisers.AdagradRMSProp({"eta": 0.2, "t": 0.3}),
    "by name": lambda: optimisers.Adam(lambda name: {"lr": 0.1 if "noise" in name else 0.01}),
    "amsgrad": lambda: optimisers.Adam({"lr": 0.2, "amsgrad": True, "betas": (0.5, 0.6)}),
    "AdamW": lambda: optimisers.AdamW({"lr": 0.05, "weight_decay": 0.5}),
    "clip norm": lambda: optimisers.SGD({"lr": 0.02}, {"clip_norm": 3.0}),
    "clip value": lambda: optimisers.SGD(
        {"lr": 0.01, "momentum": 0.8, "nesterov": True}, {"clip_value": 2.0}
    ),
    "RMSprop": lambda: optimisers.RMSprop({"centered": True, "momentum": 0.5}),
    "Adagrad": lambda: optimisers.Adagrad({"lr": 0.2, "lr_decay": 0.1}),
    "scheduler": lambda: optimisers.ExponentialLR(
        {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, "gamma": 0.1}
    ),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_optimiser_is_left_as_stock_svi_leaves_it(name):
    policy = COMPILED if name in ("ClippedAdam", "AdagradRMSProp") else TRACED
    pair = lambda: (regression, point(regression))  # noqa: E731
    result = beside_stock(policy, pair, (X, Y), steps=45, optim=OPTIMISERS[name])
    assert result.engine.kind != "eager"


@pytest.mark.parametrize("name", ["DCTAdam", "Adamax", "NAdam"])
def test_an_optimiser_without_a_rule_gets_its_gradient_from_the_graph(name, policy):
    policy = {"DCTAdam": COMPILED, "Adamax": policy, "NAdam": TRACED}[name]
    clip = [{"clip_norm": 5.0}] if name == "NAdam" else []
    optim = lambda: getattr(optimisers, name)({"lr": 0.05}, *clip)  # noqa: E731
    pair = lambda: (regression, autoguide.AutoNormal(regression, init_loc_fn=feasible))  # noqa: E731
    result = beside_stock(policy, pair, batches=[(X, Y), (-X, 1 - Y)], optim=optim)
    assert result.engine.kind == ("compiled" if policy is COMPILED else "traced")
    assert f"the optimiser {name}" in result.engine.reason


def test_fits_and_stock_steps_on_any_device_make_one_run(policy):
    make = OPTIMISERS["ClippedAdam"]
    expected = stock_steps(regression, point(regression), [(X, Y)] * 50, make())
    params = stored()
    pyro.clear_param_store()
    guide, optim = point(regression), make()
    parts = [stock_steps(regression, guide, [(X, Y)] * 5, optim)]
    parts.append(fit(policy, regression, guide, (X, Y), steps=20, optim=optim).losses)
    svi = policy.move(SVI(regression, guide, optim, Trace_ELBO()))
    parts.append(torch.tensor([svi.step(X, Y) for _ in range(2)], dtype=torch.float64))
    parts.append(fit(TRACED, regression, guide, (X, Y), steps=20, optim=optim).losses)
    parts.append(stock_steps(regression, guide, [(X, Y)] * 3, optim))
    assert_near(torch.cat(parts), expected)
    assert_near(guide.median()["weights"], params["AutoDelta.weights"])
    assert Predictive(regression, guide=guide, num_samples=3)(X, Y)["y"].shape == (3, 30)


def test_a_parameter_without_a_gradient_is_left_alone():
    def model(x, y):
        pyro.param("unused", torch.ones(3))
        regression(x, y)

    optim = OPTIMISERS["ClippedAdam"]
    result = beside_stock(TRACED, lambda: (model, point(model)), (X, Y), optim=optim)
    assert result.engine.kind == "traced" and result.params["unused"].eq(1).all()


@pytest.mark.parametrize("where", ["host", "device"])
def test_running_statistics_are_kept_as_stock_svi_keeps_them(policy, where):
    nets = []

    def make():
        net = nn.Sequential(
            nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)
        )
        nets.append(net)

        def model(x, y):
            pyro.module("net", net)
            pyro.sample("y", dist.Normal(net(x)[:, 0], 1.0).to_event(1), obs=y)

        return model, no_guide

    result = beside_stock(COMPILED if where == "host" else policy, make, (X, Y))
    assert result.engine.kind != "eager"
    assert_near(nets[1].state_dict(), nets[0].state_dict())


def test_a_tensor_that_counts_steps_is_carried_along():
    def make():
        count = torch.zeros(())

        def model(x, y):
            count.add_(1)
            pyro.factor("late", torch.where(count > 12, -count, 0.0))
            regression(x, y)

        return model, point(regression)

    assert beside_stock(TRACED, make, (X, Y)).engine.kind == "traced"


def test_the_policy_sets_the_precision():
    policy = DevicePolicy("cpu", torch.float64, compile=False)
    result = fit(policy, regression, autoguide.AutoNormal(regression), (X, Y), steps=15)
    assert result.engine.kind == "traced"
    assert {value.dtype for value in result.params.values()} == {torch.float64}
    assert torch.get_default_dtype() is torch.float32


def converged(model, guide, steps, rate=0.05, **options):
    """Fails at once, and not after minutes, if the steps are stock SVI's."""
    assert fit(TRACED, model, guide, steps=12, seed=0, **options).engine.kind == "traced"
    result = fit(
        COMPILED, model, guide, steps=steps, optim=decaying(steps, rate), seed=0, **options
    )
    assert result.engine.kind == "compiled"
    return result


def decaying(steps, rate=0.05):
    return optimisers.ClippedAdam({"lr": rate, "lrd": 0.005 ** (1 / steps), "clip_norm": 1e6})


def test_subsampling_reaches_the_posterior_of_all_the_data():
    # Sorted, so that any fixed or partial set of rows would give another mean.
    y = torch.linspace(-2, 4, 203)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(y), subsample_size=50) as rows:
            pyro.sample("y", dist.Normal(mean, 3.0), obs=y[rows])

    guide = autoguide.AutoNormal(model)
    result = converged(model, guide, 20_000)
    precision = 1 + len(y) / 9
    assert result.params["AutoNormal.locs.mean"].item() == pytest.approx(
        len(y) / 9 / precision, abs=0.02
    )
    assert result.params["AutoNormal.scales.mean"].item() == pytest.approx(
        precision**-0.5, rel=0.07
    )


def test_local_parameters_of_a_subsampled_plate_are_all_trained():
    y = torch.linspace(-3, 3, 12)

    def model():
        with pyro.plate("row", 12, subsample_size=5) as rows:
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y[rows])

    result = converged(model, point(model), 3000)
    torch.testing.assert_close(result.params["AutoDelta.z"], y / 2, atol=0.01, rtol=0)


def test_conjugate_guides_with_rejection_samplers_reach_their_posteriors():
    counts = torch.tensor([3.0, 1.0, 6.0])

    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        pyro.sample("counts", dist.Poisson(rate).expand([3]).to_event(1), obs=counts)
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("split", dist.Multinomial(10, shares), obs=counts)

    def guide():
        a = pyro.param("a", torch.ones(2), constraint=constraints.positive)
        b = pyro.param("b", torch.ones(3), constraint=constraints.positive)
        pyro.sample("rate", dist.Gamma(a[0], a[1]))
        pyro.sample("shares", dist.Dirichlet(b))

    result = converged(model, guide, 12_000)
    expected = {"a": torch.tensor([12.0, 4.0]), "b": counts + 1}
    torch.testing.assert_close(result.params, expected, rtol=0.12, atol=0)


def test_score_function_terms_reach_a_discrete_posterior():
    prior, locs = torch.tensor([0.2, 0.3, 0.5]), torch.tensor([0.0, 1.0, 2.0])

    def model():
        kind = pyro.sample("kind", dist.Categorical(prior))
        pyro.sample("a", dist.Normal(locs[kind], 1.0), obs=torch.tensor(0.2))
        flag = pyro.sample("flag", dist.Bernoulli(0.5))
        pyro.sample("b", dist.Normal(flag, 1.0), obs=torch.tensor(1.5))

    def guide():
        kinds = pyro.param("kinds", torch.ones(3) / 3, constraint=constraints.simplex)
        pyro.sample("kind", dist.Categorical(kinds))
        chance = pyro.param("chance", torch.tensor(0.5), constraint=constraints.unit_interval)
        pyro.sample("flag", dist.Bernoulli(chance))

    result = converged(model, guide, 20_000, 0.02)
    kinds = (prior.log() - (locs - 0.2) ** 2 / 2).softmax(0)
    expected = {"kinds": kinds, "chance": torch.tensor(1.0).sigmoid()}
    torch.testing.assert_close(result.params, expected, atol=0.04, rtol=0)


def test_an_amortised_guide_learns_the_exact_posterior_from_a_stream():
    encoder = nn.Linear(1, 2)

    def model(x):
        with pyro.plate("row", len(x)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(z, 1.0), obs=x)

    def guide(x):
        pyro.module("encoder", encoder)
        loc, log_scale = encoder(x[:, None]).unbind(1)
        with pyro.plate("row", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()))

    loader = torch.utils.data.DataLoader(1.4 * torch.randn(64), batch_size=32, shuffle=True)
    converged(model, guide, 1500, batches=loader)
    torch.testing.assert_close(encoder.weight[:, 0], torch.tensor([0.5, 0.0]), atol=0.03, rtol=0)
    assert encoder.bias[1].exp().item() == pytest.approx(0.5**0.5, abs=0.03)


def test_noise_is_fresh_in_each_step_and_each_particle(policy):
    def model():
        loc = pyro.param("loc", torch.zeros(()))
        kept = nn.functional.dropout(torch.ones(4), 0.5)
        pyro.factor("noise", loc * 0 + torch.randn(()) + kept.sum() - 4)

    loss = Trace_ELBO(num_particles=2)
    result = fit(policy, model, no_guide, steps=1200, loss=loss, seed=0)
    assert result.engine.kind != "eager" and len(result.losses.unique()) > 1190
    assert result.losses.var() == pytest.approx((1 + 4) / 2, rel=0.12)


def test_the_host_reads_the_device_once_a_block(policy, sim):
    reads = []
    for steps in (50, 350):
        pyro.clear_param_store()
        before = sim.stats()
        fit(policy, regression, autoguide.AutoNormal(regression), (X, Y), steps=steps)
        after = sim.stats()
        reads.append(
            after.d2h_copies + after.scalar_reads - before.d2h_copies - before.scalar_reads
        )
    assert reads[1] - reads[0] < 60


def test_a_seed_repeats_a_fit_and_leaves_the_global_state_alone():
    def losses(steps=14, **options):
        pyro.clear_param_store()
        return fit(TRACED, regression, handwritten(None), (X, Y), steps=steps, **options).losses

    state = torch.get_rng_state()
    first = losses(seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, losses(60, seed=3)[:14]) and not torch.equal(first, losses(seed=4))
    torch.manual_seed(3)
    assert torch.equal(first, losses())
