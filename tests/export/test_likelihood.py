import itertools
import math

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive
from pyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy.special import logsumexp
from scipy.stats import norm

from ppl_devices import PplDevicesWarning, to_arviz
from tests.export.support import assert_close, groups_of, randn

pytestmark = pytest.mark.slow

ENUMERATE = {"enumerate": "parallel"}
MU = torch.linspace(-1.0, 1.0, 5, dtype=torch.float64)
Y = torch.tensor([0.3, -1.2, 2.0, 0.7], dtype=torch.float64)
NORMAL = norm.logpdf(Y, MU[:, None])[None]
MIXED = np.log(0.75 * norm.pdf(Y) + 0.25 * norm.pdf(Y, MU[:, None]))[None]


def export(body, draws=(), **options):
    """Export `body(mu)`, where mu has a standard normal prior and the draws MU."""

    def model():
        body(pyro.sample("mu", dist.Normal(0.0, 1.0)))

    return to_arviz({"mu": MU, **dict(draws)}, model=model, **options)


def switch(name="k"):
    return pyro.sample(name, dist.Bernoulli(0.25), infer=ENUMERATE)


def test_deterministic_and_factor_sites_are_not_data():
    def body(mu):
        pyro.deterministic("twice", 2 * mu)
        pyro.factor("penalty", -mu.abs())
        with pyro.plate("row", 4):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=Y)

    result = export(body)

    assert list(result.observed_data.data_vars) == list(result.log_likelihood.data_vars) == ["y"]
    assert_close(result.posterior["twice"][0], 2 * MU)
    assert_close(result.sample_stats["lp"], NORMAL.sum(-1) + norm.logpdf(MU) - MU.abs().numpy())


@pytest.mark.parametrize("how", ["handler", "distribution"])
@given(keep=st.lists(st.booleans(), min_size=4, max_size=4).filter(any), scale=st.floats(0.1, 10.0))
def test_masks_count_and_scales_do_not(how, keep, scale):
    mask = torch.tensor(keep)

    def body(mu):
        outer, inner = (mask, True) if how == "handler" else (True, mask)
        with pyro.plate("row", 4), poutine.scale(scale=scale), poutine.mask(mask=outer):
            pyro.sample("y", dist.Normal(mu, 1.0).mask(inner), obs=Y.where(mask, torch.nan))

    likelihood = export(body).log_likelihood["y"]

    assert_close(likelihood, NORMAL[..., keep])
    assert likelihood["row"].values.tolist() == np.flatnonzero(keep).tolist()


def test_points_masked_in_a_grid_or_in_a_shared_plate_keep_their_labels():
    mask = torch.tensor([[True, False], [True, True]])

    def body(mu):
        with pyro.plate("row", 2, dim=-1):
            pyro.sample("all", dist.Normal(mu, 1.0), obs=Y[:2])
            pyro.sample("some", dist.Normal(mu, 1.0).mask(mask[0]), obs=Y[:2])
            pyro.sample("none", dist.Normal(mu, 1.0).mask(~mask[1]), obs=Y[:2])
            with pyro.plate("group", 2, dim=-2), poutine.mask(mask=mask):
                pyro.sample("y", dist.Normal(mu, 1.0), obs=Y.reshape(2, 2))

    likelihood = export(body, coords={"row": ["a", "b"]}).log_likelihood

    assert set(likelihood.data_vars) == {"all", "some", "y"}
    assert_close(likelihood["all"], NORMAL[..., :2])
    assert_close(likelihood["some"], NORMAL[..., :1])
    assert_close(likelihood["y"], NORMAL[..., [0, 2, 3]])
    assert likelihood["y_group"].values.tolist() == [0, 1, 1]
    assert likelihood["y_row"].values.tolist() == ["a", "a", "b"]


def test_a_site_masked_as_a_whole_has_no_likelihood():
    def body(mu):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=Y)
        pyro.sample("off", dist.Normal(mu, 1.0).mask(False), obs=Y)

    assert list(export(body).log_likelihood.data_vars) == ["y"]


def test_obs_mask_counts_the_observed_part_and_loo_works():
    mask = torch.tensor([True, False, True, True])

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 4):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=Y, obs_mask=mask)

    mu, imputed = 0.3 * randn(2, 100), randn(2, 100, 4)
    result = to_arviz({"mu": mu, "y_unobserved": imputed}, model=model)

    expected = norm.logpdf(Y[mask], mu[..., None])
    assert_close(result.log_likelihood["y_observed"], expected)
    assert_close(result.posterior["y"], Y.where(mask, imputed))
    loo = az.loo(result)
    importance = np.log(200) - logsumexp(-expected, (0, 1))
    assert_close(loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo, importance.sum(), 0.02)


def test_a_reparameterised_site_is_deterministic():
    def body(mu):
        with pyro.plate("row", 4), poutine.reparam(config={"z": LocScaleReparam(0.0)}):
            z = pyro.sample("z", dist.Normal(mu, 2.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=Y)

    raw = randn(5, 4)
    result = export(body, {"z_decentered": raw})

    assert_close(result.posterior["z"][0], MU[:, None] + 2 * raw)
    assert list(result.log_likelihood.data_vars) == ["y"]


@pytest.mark.parametrize("drawn", [False, True])
def test_a_local_discrete_site_is_summed_out(drawn):
    def body(mu):
        with pyro.plate("row", 4), poutine.scale(scale=3.0):
            pyro.sample("y", dist.Normal(mu * switch(), 1.0), obs=Y)

    result = export(body, {"k": torch.ones(5, 4)} if drawn else {})

    assert_close(result.log_likelihood["y"], MIXED)


@pytest.mark.parametrize("one_hot", [False, True])
def test_an_unmarked_local_site_that_predictive_drew_from_its_prior_is_summed_out(one_hot, policy):
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 4):
            if one_hot:
                k = pyro.sample("k", dist.OneHotCategorical(torch.tensor([0.75, 0.25])))[..., 1]
            else:
                k = pyro.sample("k", dist.Bernoulli(0.25))
            pyro.sample("y", dist.Normal(mu * k, 1.0), obs=Y)

    draws = Predictive(model, {"mu": MU}, return_sites=["mu", "k"])()
    assert_close(to_arviz(draws, model=policy.wrap(model)).log_likelihood["y"], MIXED)


@pytest.mark.parametrize("coupled", [lambda k: k.sum(), lambda k: k.cumsum(0), lambda k: k - k[0]])
def test_drawn_discrete_sites_that_the_model_combines_are_conditioned_on(coupled):
    def body(mu):
        with pyro.plate("row", 4):
            k = pyro.sample("k", dist.Bernoulli(0.25))
            pyro.sample("y", dist.Normal(mu + coupled(k), 1.0), obs=Y)

    k = torch.rand(5, 4).round()
    expected = [norm.logpdf(Y, mu + coupled(row)) for mu, row in zip(MU, k, strict=True)]
    assert_close(export(body, {"k": k}).log_likelihood["y"][0], expected)


def test_drawn_discrete_sites_whose_states_multiply_are_conditioned_on():
    def body(mu):
        total = sum(pyro.sample(f"k{i}", dist.Bernoulli(0.25)) for i in range(50))
        pyro.sample("y", dist.Normal(mu + total, 1.0), obs=Y[0] + 50)

    result = export(body, {f"k{i}": torch.ones(5) for i in range(50)})
    assert_close(result.log_likelihood["y"], NORMAL[..., 0])


def test_a_partly_observed_discrete_site_is_summed_out_where_it_is_missing():
    known = torch.tensor([True, True, False, False])

    def body(mu):
        with pyro.plate("row", 4):
            k = pyro.sample("k", dist.Bernoulli(0.25), obs=torch.ones(4), obs_mask=known)
            pyro.sample("y", dist.Normal(mu * k, 1.0), obs=Y)

    with pytest.warns(PplDevicesWarning, match='deterministic site "k"'):
        assert_close(export(body).log_likelihood["y"], np.where(known, NORMAL, MIXED))


def test_two_local_discrete_sites_in_nested_plates_are_summed_out():
    def body(mu):
        with pyro.plate("column", 2), pyro.plate("row", 2):
            pyro.sample("y", dist.Normal(mu * switch("a") * switch("b"), 1.0), obs=Y.reshape(2, 2))

    expected = np.log(15 / 16 * norm.pdf(Y) + norm.pdf(Y, MU[:, None]) / 16)
    assert_close(export(body).log_likelihood["y"], expected.reshape(1, 5, 2, 2))


def test_a_discrete_site_local_to_a_sequential_plate_is_summed_out():
    def body(mu):
        for i in pyro.plate("row", 4):
            pyro.sample(f"y{i}", dist.Normal(mu * switch(f"k{i}"), 1.0), obs=Y[i])

    assert_close(export(body).log_likelihood["y"], MIXED)


def test_a_drawn_site_below_a_discrete_one_weights_the_sum():
    def body(mu):
        with pyro.plate("row", 4):
            k = switch()
            z = pyro.sample("z", dist.Normal(3 * k, 1.0))
            pyro.sample("y", dist.Normal(z + mu * k, 1.0), obs=Y)

    z = randn(5, 4)
    off, on = 0.75 * norm.pdf(z), 0.25 * norm.pdf(z, 3)
    expected = (off * norm.pdf(Y, z) + on * norm.pdf(Y, z + MU[:, None])) / (off + on)
    assert_close(export(body, {"z": z}).log_likelihood["y"][0], np.log(expected))


def test_observations_that_share_a_local_discrete_site_are_joint():
    def body(mu):
        with pyro.plate("row", 4):
            mean = mu * switch()
            pyro.sample("a", dist.Normal(mean, 1.0), obs=Y)
            pyro.sample("b", dist.Normal(mean, 1.0), obs=Y)

    likelihood = export(body).log_likelihood["a+b"]

    assert likelihood.dims == ("chain", "draw", "row")
    expected = 0.75 * norm.pdf(Y) ** 2 + 0.25 * norm.pdf(Y, MU[:, None]) ** 2
    assert_close(likelihood[0], np.log(expected))


def global_discrete(mu):
    k = switch()
    with pyro.plate("row", 4):
        pyro.sample("y", dist.Normal(mu * k, 1.0), obs=Y)


def group_discrete(mu):
    with pyro.plate("group", 2):
        k = switch()
        with pyro.plate("row", 2):
            pyro.sample("y", dist.Normal(mu * k, 1.0), obs=Y.reshape(2, 2))


def markov(mu):
    k = 0.0
    for t in pyro.markov(range(4)):
        k = pyro.sample(f"k{t}", dist.Bernoulli(0.25 + 0.5 * k), infer=ENUMERATE)
        pyro.sample(f"y{t}", dist.Normal(mu * k, 1.0), obs=Y[t])


def markov_in_a_plate(mu):
    with pyro.plate("sequence", 2):
        markov(mu)


def factor_only(mu):
    pyro.factor("y", dist.Normal(mu, 1.0).log_prob(Y).sum())


@pytest.mark.parametrize(
    "body", [global_discrete, group_discrete, markov, markov_in_a_plate, factor_only]
)
def test_a_likelihood_that_is_not_pointwise_is_left_out(body):
    with pytest.warns(PplDevicesWarning, match="not pointwise"):
        result = export(body)

    assert "log_likelihood" not in groups_of(result)
    assert "lp" in export(body, log_likelihood=False).sample_stats


@pytest.mark.parametrize(
    ("body", "names", "shape"),
    [
        (global_discrete, ["k"], ()),
        (group_discrete, ["k"], (2,)),
        (markov, ["k0", "k1", "k2", "k3"], ()),
    ],
)
def test_lp_is_the_sum_over_every_discrete_state(body, names, shape):
    def density(mu, state):
        values = dict(zip(names, torch.tensor(state).reshape(-1, *shape), strict=True))
        return poutine.trace(poutine.condition(body, values)).get_trace(mu).log_prob_sum()

    states = list(itertools.product([0.0, 1.0], repeat=len(names) * math.prod(shape)))
    expected = logsumexp([[density(mu, state) for state in states] for mu in MU], 1)
    lp = export(body, log_likelihood=False).sample_stats["lp"]
    assert_close(lp[0], expected + norm.logpdf(MU))


def test_a_global_discrete_site_with_draws_is_conditioned_on():
    assert_close(export(global_discrete, {"k": torch.ones(5)}).log_likelihood["y"], NORMAL)


def test_predictions_take_a_global_discrete_site_from_its_posterior():
    def body(mu):
        k = pyro.sample("k", dist.Bernoulli(0.001))
        with pyro.plate("row", 4):
            pyro.sample("y", dist.Normal(mu + 50 * k, 1.0), obs=Y + 50)

    result = export(body, posterior_predictive=True, log_likelihood=False)

    assert (result.posterior_predictive["y"] > 40).all()


def test_a_deterministic_site_of_a_summed_out_one_is_left_out():
    def body(mu):
        with pyro.plate("row", 4):
            k = switch()
            pyro.sample("y", dist.Normal(mu * k, 1.0), obs=Y)
        pyro.deterministic("count", k.sum())
        pyro.deterministic("twice", 2 * mu)

    with pytest.warns(PplDevicesWarning, match='deterministic site "count"'):
        result = export(body)

    assert set(result.posterior.data_vars) == {"mu", "twice"}
    assert_close(result.log_likelihood["y"], MIXED)


def test_a_random_likelihood_is_left_out():
    def body(mu):
        pyro.sample("y", dist.Normal(mu + torch.rand(4), 1.0), obs=Y)

    with pytest.warns(PplDevicesWarning, match="differs between two runs"):
        assert "log_likelihood" not in groups_of(export(body))


def test_a_value_observed_as_a_function_of_the_draw_is_not_data():
    with pytest.warns(PplDevicesWarning, match="changes from draw to draw"):
        result = export(lambda mu: pyro.sample("y", dist.Normal(0.0, 1.0), obs=Y - mu))

    assert "observed_data" not in groups_of(result)
    assert_close(result.log_likelihood["y"], NORMAL)


def test_a_model_that_branches_on_a_draw_is_followed():
    def body(mu):
        pyro.sample("y", dist.Normal(mu if mu > 0 else -mu, 1.0), obs=Y)

    assert_close(export(body).log_likelihood["y"][0], norm.logpdf(Y, MU.abs()[:, None]))


def test_a_site_that_exists_at_some_draws_only_is_refused():
    def body(mu):
        if mu > 0:
            pyro.sample("y", dist.Normal(mu, 1.0), obs=Y)

    with pytest.raises(ValueError, match='"y" exist in some runs'):
        export(body)


def test_each_broadcast_observation_gets_its_own_prediction():
    result = export(
        lambda mu: pyro.sample("y", dist.Normal(mu, 1.0), obs=Y), posterior_predictive=True
    )
    assert len(np.unique(result.posterior_predictive["y"])) == 5 * 4


def test_a_python_number_can_be_observed_and_predicted():
    def body(mu):
        pyro.sample("y", dist.Normal(mu, 1e-3), obs=0.5)

    result = export(body, posterior_predictive=True)

    assert_close(result.log_likelihood["y"][0], norm.logpdf(0.5, MU, 1e-3))
    assert_close(result.posterior_predictive["y"][0], MU, 0.01)


def test_a_model_that_writes_to_a_draw_leaves_the_source_alone():
    def body(mu):
        mu += 1
        pyro.sample("y", dist.Normal(mu - 1, 1.0), obs=Y)

    draws = MU.clone()
    assert_close(export(body, {"mu": draws}).log_likelihood["y"], NORMAL)
    assert torch.equal(draws, MU)


def test_a_reparameterised_observation_is_reported():
    def body(mu):
        with poutine.reparam(config={"y": TransformReparam()}):
            pyro.sample("y", dist.LogNormal(mu, 1.0), obs=Y.exp())

    with pytest.warns(PplDevicesWarning, match="lacks the Jacobian"):
        assert_close(export(body).log_likelihood["y_base"], NORMAL)
