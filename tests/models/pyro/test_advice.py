"""Untidy data gives the answer that tidy data would, or a message that says what to change."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from torch.nn.utils.rnn import pack_padded_sequence

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from tests.inference.mode.support import assert_close, fit

X = torch.linspace(-2, 2, 6)
Y = 2 * X
PRIOR = dist.Normal(0.0, 3.0)


def in_plate(x, y):
    slope = pyro.sample("slope", PRIOR)
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def bare(x, y):
    pyro.sample("y", dist.Normal(pyro.sample("slope", PRIOR) * x, 1.0), obs=y)


def as_event(x, y):
    pyro.sample("y", dist.Normal(pyro.sample("slope", PRIOR) * x, 1.0).to_event(1), obs=y)


def in_outer_plate(x, y):
    slope = pyro.sample("slope", PRIOR)
    with pyro.plate("row", len(y), dim=-2):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def as_factor(x, y):
    slope = pyro.sample("slope", PRIOR)
    with pyro.plate("row", len(y)):
        pyro.factor("y", -((slope * x - y) ** 2))


def with_labels(x, y):
    slope = pyro.sample("slope", PRIOR)
    with pyro.plate("row", len(y)):
        is_wild = pyro.sample("is_wild", dist.Bernoulli(0.1))
        pyro.sample("y", dist.Normal(slope * x, 1 + is_wild), obs=y)


@pytest.mark.parametrize("model", [in_plate, in_outer_plate, bare, as_event, as_factor])
def test_a_column_broadcast_against_a_row_is_warned_of(model):
    with pytest.warns(PplDevicesWarning, match=r'Site "y" .* shape .*squeeze'):
        fit(model, X, Y[:, None])


def test_sample_warns_of_it_too():
    with pytest.warns(PplDevicesWarning, match=r"log density of shape \(6, 6\)"):
        DevicePolicy("cpu", compile=False).sample(
            in_plate, args=(X[:, None], Y), draws=2, warmup=2, chains=1, progress=False
        )


@pytest.mark.parametrize(
    ("model", "y"), [(in_plate, Y), (bare, Y.expand(3, 6)), (as_factor, Y), (with_labels, Y)]
)
def test_shapes_that_fit_are_not_warned_of(model, y):
    with warnings.catch_warnings(action="error"):
        assert fit(model, X, y).converged


def test_numpy_is_named_in_a_prediction():
    def model(x):
        pyro.deterministic("mean", x @ pyro.sample("slope", PRIOR)[None])

    with pytest.raises(PplDevicesError, match='"x" of type ndarray'):
        DevicePolicy("cpu").predict(model, None, (np.ones((3, 1)),))


def logistic(x, y):
    slope = pyro.sample("slope", PRIOR)
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=slope * x), obs=y)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_bernoulli_data_of_any_dtype_gives_one_answer(dtype):
    def loss(y):
        pyro.clear_param_store()
        model = DevicePolicy("cpu").wrap(logistic)
        guide = AutoDelta(model, init_loc_fn=pyro.infer.autoguide.init_to_feasible)
        svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.1}), Trace_ELBO())
        return [svi.step(X, y) for _ in range(2)]

    y = X.roll(1) > 0
    assert fit(logistic, X, y.to(dtype)).logp == fit(logistic, X, y.float()).logp
    assert loss(y.to(dtype)) == loss(y.float())


ARRAY = X.numpy()


@pytest.mark.parametrize(
    ("mean", "told"),
    [
        (lambda slope, x: slope * x, '"x" of type ndarray'),
        (lambda slope, x: x * slope, '"x" of type ndarray'),
        (lambda slope, x: torch.mul(slope, ARRAY), '"ARRAY" of type ndarray'),
        (lambda slope, x: np.exp(slope), "a function of NumPy"),
    ],
)
@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_numpy_among_tensors_is_named(mean, told):
    def model(x):
        pyro.sample("y", dist.Normal(mean(pyro.sample("slope", PRIOR), x), 1.0), obs=Y)

    with pytest.raises(PplDevicesError, match=f"test_advice.py.*{told}.*policy.tensor"):
        fit(model, ARRAY)


@pytest.mark.parametrize("likelihood", [lambda x: dist.Normal(x, 1.0), dist.Bernoulli])
def test_a_matrix_for_pymc_is_named(likelihood):
    def model(x):
        pyro.sample("y", likelihood(x @ pyro.sample("b", PRIOR.expand([2]).to_event(1))), obs=Y)

    with pytest.raises(PplDevicesError, match=r"policy\.tensor\(matrix\)"):
        fit(model, DevicePolicy("cpu").sparse(scipy.sparse.eye_array(len(Y), 2)))


def test_neither_numpy_nor_pytensor_is_blamed_for_another_fault():
    def model(y, matrix):
        pyro.sample("y", dist.Normal(pyro.sample("slope", PRIOR) * X + X[1:], 1.0), obs=y)

    with pytest.raises(RuntimeError, match="must match") as raised:
        fit(model, ARRAY, DevicePolicy("cpu").sparse(scipy.sparse.eye_array(2)))
    assert not isinstance(raised.value, PplDevicesError)


@pytest.mark.parametrize("form", ["handler", "method", "obs_mask"])
@pytest.mark.parametrize("is_in_data", [True, False])
def test_nan_under_a_mask_is_named(form, is_in_data):
    def model(x, y, mask):
        fn = dist.Normal(pyro.sample("slope", PRIOR) * x, 1.0)
        with pyro.plate("row", len(y)), pyro.poutine.mask(mask=mask if form == "handler" else True):
            options = {"obs_mask": mask} if form == "obs_mask" else {}
            pyro.sample("y", fn.mask(mask) if form == "method" else fn, obs=y, **options)

    gaps = X.masked_fill(X > 1.5, torch.nan)
    with pytest.raises(PplDevicesError, match=r'Site "y.* under its mask'):
        fit(model, *((X, gaps) if is_in_data else (gaps, Y)), X < 1.5)


def test_a_model_with_only_discrete_latents_is_told_what_to_use():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("k", dist.Bernoulli(0.5)), 1.0), obs=Y[0])

    with pytest.raises(PplDevicesError, match=r'"k", are discrete.*infer_discrete'):
        fit(model)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_float32_recurrent_layer_runs_in_float64(layer):
    net, inputs = layer(2, 3), torch.randn(4, 1, 2)
    packed = pack_padded_sequence(inputs, [4])

    def model(passed, packed):
        outputs = [net(x)[0] for x in (passed, passed.float(), inputs)] + [net(packed)[0].data]
        mean = pyro.sample("x", dist.Normal(0.0, 1.0)) + sum(x.sum() for x in outputs) / 4
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(2.0))

    found = fit(model, inputs, packed).values["x"]
    assert_close(found, (2 - net(inputs)[0].sum().item()) / 2, 1e-5)
    assert net.weight_ih_l0.dtype is torch.float32
