"""Checkpoints of format 1 must keep opening. Never write these files again: add new ones.

All were made on the CPU from the model below, the runs with three draws and the fits in two steps.
"""

from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal, AutoNormal
from pyro.params.param_store import ParamStoreDict

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.checkpoint.file import read_file, write_file

pytestmark = pytest.mark.filterwarnings("ignore:.*(divergence|R-hat|depth|sample size|transient)")
FOLDER = Path(__file__).with_name("v1")
HOST = DevicePolicy("cpu", compile=False)
Y = torch.tensor([1.0, 2.0, 6.0])


def model(y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    pyro.sample("share", dist.Beta(2.0, 2.0))
    pyro.sample("rate", dist.Gamma(3.0, 1.0))
    with pyro.plate("rows", 3):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def new_optim():
    inner = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}}
    return pyro.optim.MultiStepLR(inner | {"milestones": [1]})


def new_svi():
    return SVI(model, AutoIAFNormal(model, hidden_dim=[3]), new_optim(), Trace_ELBO())


def new_torch_optimiser():
    return torch.optim.Adam([torch.nn.Parameter(torch.zeros(2))], lr=0.5)


def load(name, into=None, policy=HOST):
    return policy.load(FOLDER / f"{name}.safetensors", into)


def test_samples(policy):
    samples = load("samples", policy=policy)
    assert samples["mean"].device == policy.device
    assert samples["mean"].tolist() == [[0.5, 1.5]]


@pytest.mark.parametrize("name", ["SampleResult", "MCMC"])
def test_a_run(name):
    run = load(name)
    longer = HOST.resume(run, extra_draws=1, model=model, args=(Y,), progress=False)
    assert torch.equal(longer.samples["mean"][:, :3], run.samples["mean"])
    assert HOST.predict(model, longer)["y"].shape[1:] == (4, 3)


def test_the_folder_of_a_run():
    run, same = HOST.load(FOLDER / "run"), load("SampleResult")
    assert torch.equal(run.samples["mean"], same.samples["mean"])
    longer = HOST.resume(run, extra_draws=1, model=model, args=(Y,), progress=False)
    assert longer.samples["mean"].shape == (2, 4)


def test_a_mode():
    values = load("MapResult").values
    assert (values["mean"].item(), values["rate"].item()) == pytest.approx((9 / 4, 2), abs=1e-5)


def test_a_store():
    store = load("ParamStore")
    assert store["share"].tolist() == pytest.approx([0.25, 0.75])
    assert store["bounded"].tolist() == pytest.approx([1.5, 2.5])
    assert store.get_state()["constraints"]["bounded"].upper_bound.tolist() == [2, 3]


def test_a_guide_and_its_fit(policy):
    guide, fit = load("guide", AutoNormal(model), policy), load("FitResult")
    assert guide.median()["mean"].item() == fit.params["AutoNormal.locs.mean"].item() != 0
    assert (len(fit.losses), fit.stopped_by) == (2, "steps")
    assert HOST.predict(model, fit, draws=2)["y"].shape == (1, 2, 3)


def test_an_svi():
    assert load("SVI", new_svi()).step(Y) == pytest.approx(62.06146, rel=1e-4)


def test_a_pyro_optimiser():
    svi = new_svi()
    load("PyroOptim", svi.optim)
    svi.step(Y)
    for state in (each["optimizer"] for each in svi.optim.get_state().values()):
        assert state["state"][0]["step"] == 3
        assert state["param_groups"][0]["lr"] == pytest.approx(0.01)


def test_a_torch_optimiser():
    (state,) = load("Optimizer", new_torch_optimiser()).state.values()
    assert state["exp_avg"].tolist() == pytest.approx([0.1, 0.2])


TARGETS = {
    **dict.fromkeys(["samples", "SampleResult", "MapResult", "FitResult"], lambda: None),
    "ParamStore": ParamStoreDict,
    "guide": lambda: AutoNormal(model),
    "SVI": new_svi,
    "PyroOptim": new_optim,
    "Optimizer": new_torch_optimiser,
}


@pytest.mark.filterwarnings("ignore:The saved random state")
@settings(max_examples=120)
@given(name=st.sampled_from(list(TARGETS)), data=st.data())
def test_content_of_the_wrong_form_opens_or_is_refused_cleanly(name, data, tmp_path):
    (kind, content), _ = read_file(FOLDER / f"{name}.safetensors")
    holder = content
    while True:
        key = data.draw(
            st.sampled_from(list(holder if type(holder) is dict else range(len(holder))))
        )
        if type(holder[key]) not in (dict, list) or not holder[key] or data.draw(st.booleans()):
            break
        holder = holder[key]
    holder[key] = data.draw(st.sampled_from([None, "os.system", -1, [], {}, torch.ones(5, 1)]))
    if data.draw(st.booleans()):
        del holder[key]
    assert_opens_or_changes_nothing(tmp_path / "file", kind, content, TARGETS[name]())


@pytest.mark.parametrize("name", ["guide", "SVI", "FitResult"])
@pytest.mark.parametrize("target", ["guide", "SVI"])
def test_a_null_for_any_main_part_opens_or_is_refused_cleanly(name, target, tmp_path):
    path = FOLDER / f"{name}.safetensors"
    for key in read_file(path)[0].content:
        into = SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO())
        into = new_svi() if name == "SVI" else into
        kind, content = read_file(path)[0]
        into = into.guide if target == "guide" else into
        assert_opens_or_changes_nothing(tmp_path / "file", kind, content | {key: None}, into)


def assert_opens_or_changes_nothing(path, kind, content, into):
    write_file(path, kind, content)
    pyro.clear_param_store()
    state = torch.get_rng_state()
    try:
        HOST.load(path, into)
    except PplDevicesError:
        assert not pyro.get_param_store()
        assert torch.equal(torch.get_rng_state(), state)
        assert getattr(getattr(into, "guide", into), "prototype_trace", None) is None
