"""Guides, losses and data as people write them: the right fit, or a message that fits."""

import contextlib
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceTailAdaptive_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal, AutoNormalMessenger, init_to_mean
from pyro.nn import PyroModule, PyroSample

from ppl_devices import NonFiniteLossError, PplDevicesError, PplDevicesWarning
from tests.inference.fitting.support import TRACED, X, Y, beside_stock, fit, point, regression

pytestmark = pytest.mark.filterwarnings("error::ppl_devices.PplDevicesWarning")


class Level(PyroModule):
    def __init__(self):
        super().__init__()
        self.prior = dist.Normal(0.0, 1.0).expand([1]).to_event(1)
        self.mean = PyroSample(self.prior)

    def forward(self):
        pyro.sample("y", dist.Normal(self.mean, 1.0).to_event(1), obs=torch.tensor([4.0]))


@pytest.mark.slow
@pytest.mark.parametrize("guide", [AutoNormalMessenger, AutoNormal, AutoDelta])
def test_a_guide_that_starts_at_the_priors_mean_is_traced_and_leaves_the_prior(guide):
    model = Level()
    guide = guide(model, init_loc_fn=init_to_mean)
    optim = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.99})
    result = fit(TRACED, model, guide, steps=400, optim=optim, seed=0)
    assert result.engine.kind == "traced" and model.prior.mean == 0
    assert guide.median()["mean"].item() == pytest.approx(2.0, abs=0.25)


def test_a_captured_prior_is_left_alone_on_the_device(policy):
    centre = torch.zeros(2)

    def model():
        mean = pyro.sample("mean", dist.Normal(centre, 1.0).to_event(1))
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=centre + 4)

    guide = AutoDelta(model, init_loc_fn=init_to_mean)
    result = fit(policy, model, guide, steps=30, optim=pyro.optim.SGD({"lr": 0.25}))
    assert result.engine.kind != "eager" and not centre.any()
    assert result.params["AutoDelta.mean"].tolist() == pytest.approx([2.0, 2.0])


def local(rows, y):
    with pyro.plate("row", 6, subsample=rows):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


@pytest.mark.parametrize(
    ("rows", "is_told", "is_wrong"),
    [
        ([4, 1, 2], False, True),
        ([4, 1, 2], True, False),
        ([5, 4, 3, 2, 1, 0], False, True),
        ([0, 1, 2, 3, 4, 5], False, False),
        ([0.5, 0.2, 0.1, 0.3, 0.9, 0.7], False, False),
    ],
)
def test_a_guide_that_chooses_other_rows_than_the_model_was_told_warns(rows, is_told, is_wrong):
    def plates(rows, y):
        return pyro.plate("row", 6, subsample=rows.clone())

    guide = AutoNormal(local, create_plates=plates if is_told else None)
    warning = pytest.warns(PplDevicesWarning, match='"row".*create_plates')
    with warning if is_wrong else contextlib.nullcontext():
        fit(TRACED, local, guide, (torch.tensor(rows), Y[: len(rows)]), steps=3, seed=0)


def tail_adaptive():
    return TraceTailAdaptive_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1)


def slope(x, y, likelihood=lambda mean: dist.Normal(mean, 1.0)):
    weight = pyro.sample("weight", dist.Normal(0.0, 2.0))
    with pyro.plate("row", len(y)):
        pyro.sample("y", likelihood(weight * x), obs=y)


@pytest.mark.parametrize("loss", [tail_adaptive, lambda: tail_adaptive().differentiable_loss])
def test_a_loss_that_gives_only_a_gradient_is_stock_svi(loss):
    result = beside_stock(TRACED, lambda: (slope, AutoNormal(slope)), (X[:, 0], Y), loss=loss)
    assert result.engine.kind == "traced" and result.losses.isinf().all()


def test_a_loss_that_gives_only_a_gradient_is_still_checked(tmp_path):
    def run(y=Y, model=slope, **options):
        pyro.clear_param_store()
        options = {"steps": 3, "loss": tail_adaptive(), **options}
        return fit(TRACED, model, AutoNormal(model), (X[:, 0], y), **options)

    with pytest.raises(PplDevicesError, match="patience compares"):
        run(patience=2)
    with pytest.raises(NonFiniteLossError, match='site "y"'):
        run(Y / 0)
    run(checkpoint=tmp_path)
    with pytest.raises(PplDevicesError, match="another model"):
        run(model=poutine.scale(slope, scale=2.0), checkpoint=tmp_path)


def test_a_loss_that_is_infinite_by_itself_does_not_blame_the_data():
    def loss(*call):
        return Trace_ELBO().differentiable_loss(*call) + math.inf

    with pytest.raises(NonFiniteLossError, match="the loss itself") as raised:
        fit(TRACED, regression, point(regression), (X, Y), steps=3, loss=loss)
    assert "data" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_bernoulli_data_need_not_be_floating_point(dtype, is_streamed):
    def model(x, y):
        slope(x, y, lambda logits: dist.Bernoulli(logits=logits))

    def run(y):
        pyro.clear_param_store()
        data = {"batches": [(X[:, 0], y)]} if is_streamed else {"args": (X[:, 0], y)}
        return fit(TRACED, model, point(model), steps=14, **data)

    found, expected = run((Y > 0).to(dtype)), run((Y > 0).float())
    assert found.engine == expected.engine and torch.equal(found.losses, expected.losses)


def test_a_numpy_argument_works_or_is_named():
    def run(*args):
        pyro.clear_param_store()
        return fit(TRACED, slope, AutoNormal(slope), args, steps=14, seed=0).losses

    assert torch.equal(run(X[:, 0], Y.numpy()), run(X[:, 0], Y))
    with pytest.raises(PplDevicesError, match=r"ndarray.*policy\.tensor"):
        run(X[:, 0].numpy(), Y)


@pytest.mark.parametrize("validates", [False, True])
def test_nan_under_a_mask_is_explained(validates):
    y = torch.where(Y > 0, Y, torch.nan)

    def model():
        weight = pyro.sample("weight", dist.Normal(0.0, 2.0))
        with pyro.plate("row", len(y)), poutine.mask(mask=~y.isnan()):
            pyro.sample("y", dist.Normal(weight, 1.0), obs=y)

    with pyro.validation_enabled(validates), pytest.raises(PplDevicesError, match="its mask"):
        fit(TRACED, model, AutoNormal(model), steps=3)
