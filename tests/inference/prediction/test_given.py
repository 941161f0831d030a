"""What a prediction keeps: given data, conditioned parameters, and the draws of an estimate."""

import itertools

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.reparam import HaarReparam, LocScaleReparam, TransformReparam
from pyro.nn import PyroSample
from pyro.ops.indexing import Vindex

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from tests.export.support import assert_close, randn, regression, regression_data, regression_draws

pytestmark = pytest.mark.slow

HOST = DevicePolicy("cpu")
ENUMERATE = {"enumerate": "parallel"}
MANY = 4000
Y = torch.tensor([-1.0, 0.5, 1.0, 3.0])


def same(value, count=MANY):
    value = torch.as_tensor(value)
    return value.expand(count, *value.shape)


def mixture(y, infer=ENUMERATE, rows=4):
    weight = pyro.sample("weight", dist.Beta(2.0, 2.0))
    with pyro.plate("row", rows):
        z = pyro.sample("z", dist.Bernoulli(weight), infer=dict(infer))
        pyro.deterministic("centre", 2 * z)
        pyro.sample("y", dist.Normal(2 * z, 1.0), obs=y)


def responsibilities(weight, y):
    return torch.sigmoid(torch.logit(torch.as_tensor(weight)) + 2 * y - 2)


def covariate(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("row", len(x)):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
        pyro.sample("y", dist.Normal(slope * x, 1e-6), obs=y)


def test_a_given_covariate_is_kept_and_an_ignored_one_is_reported(policy):
    draws, x = {"slope": randn(5)}, randn(3)
    found = policy.predict(covariate, draws, (x, randn(9)), given="x")
    assert list(found) == ["y"]
    assert_close(found["y"][0], draws["slope"][:, None] * x, 1e-4)
    with pytest.warns(PplDevicesWarning, match='"x" bears on the result.*given='):
        policy.predict(covariate, draws, (x,), sites="y")
    policy.predict(covariate, draws, (x, x), sites=["slope", "x"])
    policy.predict(regression, regression_draws(5), regression_data(), sites="mean")
    exported = to_arviz(draws, model=covariate, args=(x, x), given="x", posterior_predictive=True)
    assert list(exported.posterior_predictive.data_vars) == ["y"]
    assert_close(exported.posterior_predictive["y"], found["y"], 1e-4)


@pytest.mark.parametrize("infer", [ENUMERATE, {}])
def test_labels_follow_their_posterior_and_are_drawn_in_blocks(infer, policy):
    calls = []

    def model():
        calls.append(1)
        mixture(Y, infer)

    weight = torch.tensor([0.2, 0.7], dtype=torch.float64).repeat(MANY)
    found = policy.predict(model, {"weight": weight}, given="y", seed=0)
    means = found["z"][0].unflatten(0, (MANY, 2)).mean(0)
    assert_close(means, responsibilities(weight[:2, None], Y), 0.025)
    assert torch.equal(found["centre"], 2 * found["z"])
    assert len(calls) < 50


def test_labels_from_the_prior_are_reported():
    with pytest.warns(PplDevicesWarning, match='"y" bears on the result.*given='):
        HOST.predict(mixture, {"weight": same(0.5, 3)}, (Y,), sites="z")
    HOST.predict(mixture, {"weight": same(0.5, 3)}, (Y,), sites="z", redraw="z")


def test_labels_do_not_depend_on_the_size_of_a_block():
    call = mixture, {"weight": torch.rand(600)}, (Y,)
    small = DevicePolicy("cpu", memory_limit=200_000).predict(*call, given="y", seed=0)
    assert torch.equal(small["z"], HOST.predict(*call, given="y", seed=0)["z"])


def chain(y, steps):
    stay = pyro.sample("stay", dist.Beta(2.0, 2.0))
    moves = stay * torch.eye(3) + (1 - stay) / 2 * (1 - torch.eye(3))
    state = torch.tensor(0)
    for t in pyro.markov(range(steps)):
        state = pyro.sample(f"s_{t}", dist.Categorical(moves[state]), infer=ENUMERATE)
        pyro.sample(f"y_{t}", dist.Normal(state.float(), 0.7), obs=y[t] if t < len(y) else None)


def exact(model, args, draw, shapes, states):
    """Every joint state of the discrete sites, with its posterior probability."""
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    grid = torch.tensor(list(itertools.product(range(states), repeat=sum(sizes))))

    def density(row):
        parts = zip(shapes.items(), row.split(sizes), strict=True)
        values = {name: part.reshape(shape) for (name, shape), part in parts}
        return (
            poutine.trace(poutine.condition(model, draw | values)).get_trace(*args).log_prob_sum()
        )

    return grid, torch.stack([density(row) for row in grid]).softmax(0)


def assert_has_frequencies(found, names, grid, probabilities):
    rows = torch.cat([found[name][0].reshape(MANY, -1) for name in names], 1)
    assert_close((rows[:, None] == grid).all(-1).float().mean(0), probabilities, 0.025)


@settings(max_examples=4)
@given(y=st.lists(st.floats(-0.5, 2.5), min_size=3, max_size=3), stay=st.floats(0.1, 0.9))
def test_hidden_states_have_their_joint_posterior_and_the_chain_goes_on_from_them(y, stay):
    y, names = torch.tensor(y), ["s_0", "s_1", "s_2"]
    found = HOST.predict(chain, {"stay": same(stay)}, (y, 4), given="y_*", seed=0)
    truth = exact(chain, (y, 3), {"stay": torch.tensor(stay)}, dict.fromkeys(names, ()), 3)
    assert_has_frequencies(found, names, *truth)
    assert_close((found["s_3"] == found["s_2"]).float().mean(), stay, 0.03)


def test_a_new_sequence_owes_nothing_to_the_fitted_one(policy):
    def model(y, steps=0):
        chain(y, steps or len(y))

    mode = HOST.find_map(model, (torch.full((4,), 2.0),), progress=False)
    found = policy.predict(model, mode, (torch.full((2,), -5.0), 4), given="y_*", draws=300, seed=0)
    assert not found["s_1"].any()
    assert_close((found["s_2"] == 0).double().mean(), mode.values["stay"], 0.1)
    long = torch.tensor([-20.0, 20.0, 20.0] * 20)
    found = HOST.predict(model, {"stay": same(0.5, 4)}, (long,), given="y_*", seed=0)
    assert [int(each.unique()) for each in found.values()] == [0, 2, 2] * 20


def test_sites_at_three_levels_of_plates_are_drawn_jointly(policy):
    def model(y):
        table = pyro.sample("table", dist.Uniform(torch.zeros(2), 1.0).to_event(1))
        table = torch.stack([table, 1 - table], -1)
        top = pyro.sample("top", dist.Categorical(torch.ones(2)), infer=ENUMERATE)
        with pyro.plate("group", 2, dim=-2):
            middle = pyro.sample("middle", dist.Categorical(Vindex(table)[top]), infer=ENUMERATE)
            with pyro.plate("row", 2, dim=-1), poutine.mask(mask=y < 3):
                low = pyro.sample("low", dist.Categorical(Vindex(table)[middle]), infer=ENUMERATE)
                pyro.sample("y", dist.Normal((low + top).float(), 0.5), obs=y)

    y, table = Y.reshape(2, 2), torch.tensor([0.8, 0.3])
    shapes = {"top": (), "middle": (2, 1), "low": (2, 2)}
    found = policy.predict(model, {"table": same(table)}, (y,), given="y", seed=0)
    assert_has_frequencies(found, shapes, *exact(model, (y,), {"table": table}, shapes, 2))


def test_one_measurement_predicts_another_through_their_label():
    def model(a, b):
        weight = pyro.sample("weight", dist.Beta(2.0, 2.0))
        with pyro.plate("row", 4):
            z = pyro.sample("z", dist.OneHotCategorical(torch.stack([1 - weight, weight])))[..., 1]
            pyro.sample("a", dist.Normal(2 * z, 1.0), obs=a)
            pyro.sample("b", dist.Normal(z, 0.01), obs=b)

    call = model, {"weight": same(0.3)}, (Y, torch.zeros(7))
    found = HOST.predict(*call, given="a", sites="b", reduce="mean", seed=0)
    assert_close(found["b"], responsibilities(0.3, Y), 0.025)


def test_what_cannot_be_inferred_is_refused():
    def through_a_latent():
        with pyro.plate("row", 4):
            z = pyro.sample("z", dist.Bernoulli(0.5), infer=ENUMERATE)
            pyro.sample("y", dist.Normal(pyro.sample("h", dist.Normal(z, 1.0)), 1.0), obs=Y)

    def combined():
        with pyro.plate("row", 4):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)).sum(), 1.0), obs=Y)

    draws = {"weight": same(0.5, 3)}
    for call, message in [
        ((through_a_latent, None), '"h" is drawn afresh'),
        ((mixture, None, (Y,)), '"weight" is drawn afresh'),
        ((combined, None), "combines its entries"),
        ((mixture, draws, (Y * torch.nan,)), "Mask missing values"),
        ((mixture, draws, (None,)), "observed sites are none"),
    ]:
        with pytest.raises(PplDevicesError, match=message):
            HOST.predict(*call, given="y")


def test_an_export_gains_the_labels_and_can_be_passed_back():
    options = {"model": mixture, "args": (Y,), "posterior_predictive": True, "seed": 0}
    exported = to_arviz({"weight": same(0.3)}, given="y", **options)
    z = exported.posterior["z"]
    assert z.dims == ("chain", "draw", "row") and z.dtype.kind == "i"
    assert_close(z.mean(("chain", "draw")), responsibilities(0.3, Y), 0.025)
    assert_close(exported.posterior["centre"], 2 * z)
    assert_close(exported.posterior_predictive["y"].mean(), 0.6, 0.04)

    again = HOST.predict(mixture, exported, (None,), sites="centre")["centre"]
    assert_close(again, 2 * z)
    new = HOST.predict(mixture, exported, (Y[:2], ENUMERATE, 2), given="y", redraw="z", seed=0)
    assert_close(new["z"].mean((0, 1)), responsibilities(0.3, Y[:2]), 0.025)
    # As many rows as were fitted, so the exported labels would have the right shape.
    new = HOST.predict(mixture, exported, (-Y,), given="y", sites="z", seed=0)
    assert_close(new["z"].mean((0, 1)), responsibilities(0.3, -Y), 0.025)


def noisy(y=None, read=lambda noise: noise):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    noise = pyro.sample("noise", dist.HalfNormal(pyro.sample("top", dist.HalfNormal(9.0))))
    with pyro.plate("row", 500):
        pyro.sample("y", dist.Normal(mu, read(noise)), obs=y)


def written(noise):
    buffer = torch.zeros(2)
    buffer[1:].add_(noise)
    return buffer.sum()


@pytest.mark.parametrize("read", [lambda noise: noise, float, written])
def test_a_conditioned_parameter_keeps_its_value(read, policy):
    model = poutine.condition(policy.wrap(noisy), {"noise": torch.tensor(0.3), "top": 2.0})
    draws = {"mu": torch.zeros(6)}
    found = policy.predict(model, draws, (None, read), seed=0)
    exported = to_arviz(
        draws, model=model, args=(randn(500), read), posterior_predictive=True, prior=2
    )
    for y in (found["y"], exported.posterior_predictive["y"], exported.prior_predictive["y"][0, 0]):
        assert_close(y.std(), 0.3, 0.03)
    assert (found["top"] == 2).all()


def test_a_conditioned_site_with_draws_is_an_intervention():
    model = poutine.condition(noisy, {"noise": torch.tensor(0.3), "y": torch.zeros(500)})
    draws = {"mu": torch.zeros(6), "noise": torch.full((6,), 7.0), "top": torch.ones(6)}
    assert_close(HOST.predict(model, draws, seed=0)["y"].std(), 0.3, 0.03)


def test_a_conditioned_parameter_is_kept_for_a_factor_or_a_slice_that_reads_it():
    def model():
        mu, shift = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("mu", "shift"))
        start = pyro.sample("start", dist.Categorical(torch.ones(4)))
        pyro.factor("fit", -((mu - shift - Y[start:].sum()) ** 2))

    known = {"shift": torch.tensor(0.5), "start": torch.tensor(2)}
    found = HOST.predict(poutine.condition(model, known), {"mu": torch.zeros(20)}, seed=0)
    assert (found["shift"] == 0.5).all() and (found["start"] == 2).all()


def test_a_parameter_that_is_conditioned_along_with_its_data_is_reported():
    model = poutine.condition(noisy, {"noise": torch.tensor(0.3), "y": torch.zeros(500)})
    draws = {"mu": torch.zeros(6), "top": torch.ones(6)}
    with pytest.warns(PplDevicesWarning, match='conditioned site "noise" .*given='):
        HOST.predict(model, draws, seed=0)
    assert_close(HOST.predict(model, draws, given="noise", seed=0)["y"].std(), 0.3, 0.03)


def test_a_conditioned_series_is_drawn_afresh():
    def series():
        rho, y = pyro.sample("rho", dist.Normal(0.0, 1.0)), torch.zeros(())
        for t in range(3):
            y = pyro.sample(f"y_{t}", dist.Normal(rho * y, 1.0))
        pyro.sample("unrelated", dist.Normal(torch.zeros_like(y), 1.0))

    model = poutine.condition(series, {f"y_{t}": torch.tensor(50.0) for t in range(3)})
    found = HOST.predict(model, {"rho": same(1.0)}, seed=0)
    assert_close([found[f"y_{t}"].var() for t in range(3)], [1.0, 2.0, 3.0], 0.06)


@pytest.mark.parametrize("guide", [dist.Delta, dist.Normal])
def test_a_gaussian_process_uses_the_draws_of_its_hyperparameters(guide, policy):
    x, new = torch.linspace(0, 3, 8), torch.tensor([0.3, 1.0])
    process = gp.models.GPRegression(x, x.sin(), gp.kernels.RBF(1), noise=torch.tensor(0.1))
    process.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    process.kernel.autoguide("lengthscale", guide)
    draws = {"kernel.lengthscale": torch.tensor([0.2, 0.5, 2.0])}

    def curve(t):
        return pyro.deterministic("mean", process(t)[0])

    found = policy.predict(curve, draws, (new,), sites="_RETURN")["_RETURN"][0]
    assert process.mode == "model"
    assert_close(found, Predictive(curve, draws, return_sites=["_RETURN"])(new)["_RETURN"], 1e-4)
    assert_close(to_arviz(draws, model=curve, args=(new,)).posterior["mean"][0], found, 1e-4)


def test_a_variational_process_is_reported_to_ignore_the_draws_of_its_values():
    x = torch.linspace(0, 3, 4)
    process = gp.models.VariationalGP(x, x.sin(), gp.kernels.RBF(1), gp.likelihoods.Gaussian())
    process.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    draws = {"kernel.lengthscale": torch.ones(3), "f": torch.ones(3, 4)}
    with pytest.warns(PplDevicesWarning, match='draws of "f" are not used'):
        HOST.predict(lambda t: process(t)[0], draws, (x,), sites="_RETURN")


def test_a_gaussian_process_predicts_from_a_guide_that_takes_no_arguments():
    x = torch.linspace(0, 3, 8)
    process = gp.models.GPRegression(x, x.sin(), gp.kernels.RBF(1))
    process.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    process.kernel.autoguide("lengthscale", dist.Normal)
    svi = SVI(process.model, process.guide, pyro.optim.Adam({}), Trace_ELBO())
    svi.step()

    def curve(t):
        pyro.deterministic("mean", process(t)[0])

    found = HOST.predict(curve, svi, (x[:2],), sites=["kernel.lengthscale", "mean"], draws=3)
    draws = {"kernel.lengthscale": found["kernel.lengthscale"][0]}
    assert len(draws["kernel.lengthscale"].unique()) == 3
    assert_close(found["mean"][0], Predictive(curve, draws)(x[:2])["mean"], 1e-4)


def test_a_delta_of_the_arguments_or_of_a_latent_is_computed_again():
    def model(x):
        slope, scale = pyro.sample("slope", dist.Normal(0.0, 1.0)), pyro.param("scale")
        pyro.sample("a", dist.Delta(scale * x))
        pyro.sample("b", dist.Delta(scale * slope))

    pyro.param("scale", torch.tensor(2.0))
    draws = {name: randn(5) for name in ("slope", "a", "b")}
    found = HOST.predict(model, draws, (torch.tensor(3.0),))
    assert (found["a"] == 6).all()
    assert_close(found["b"][0], 2 * draws["slope"])


@pytest.mark.parametrize(
    ("config", "latent"),
    [
        ({"effect": TransformReparam()}, "effect_base"),
        (
            {"effect": TransformReparam(), "effect_base": LocScaleReparam(0.0)},
            "effect_base_decentered",
        ),
        ({"effect": HaarReparam()}, "effect_haar"),
    ],
)
def test_redraw_takes_a_reparameterised_sites_own_name(config, latent):
    @poutine.reparam(config=config)
    def model(groups):
        scale = pyro.sample("effect_scale", dist.HalfNormal(1.0))
        normal = dist.Normal(torch.zeros(groups), scale).to_event(1)
        pyro.sample("effect", dist.TransformedDistribution(normal, dist.transforms.ExpTransform()))

    draws = {"effect_scale": same(0.1, 2), latent: torch.zeros(2, 2)}
    found = HOST.predict(model, draws, (512,), redraw="effect", seed=0)
    assert_close(found["effect"].log().std(), 0.1, 0.01)
