import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam

from ppl_devices import DevicePolicy, PplDevicesError
from problems import posteriors
from tests.rounds import changed, global_state
from tests.support import CPU, reachable_tensors

SETTINGS = {"offset": torch.ones(2)}


def test_an_objects_findings_are_the_paths_that_lead_to_them(device):
    net = torch.nn.Sequential(torch.nn.Linear(1, 2)).to(device)
    net[0].extra = [torch.ones(1, dtype=torch.float64, device=device), torch.ones(1).long()]
    report = DevicePolicy(device, torch.float32).audit({"net": net})
    assert not report.ok
    assert [(each.path, each.device, each.dtype) for each in report.findings] == [
        ('dict["net"].0.extra[0]', device, torch.float64),
        ('dict["net"].0.extra[1]', CPU, torch.int64),
    ]
    assert "2 tensors are not on" in str(report)


def test_an_svi_is_clean_once_moved_though_step_counts_stay_behind(policy):
    model, args, _ = posteriors.load("eight_schools")
    svi = SVI(model, AutoNormal(model), Adam({}), Trace_ELBO())
    svi.step(*args)
    assert len(policy.audit(svi).findings) == len(reachable_tensors(svi)) - len(
        svi.optim.optim_objs
    )
    assert not policy.audit(svi, args).ok
    policy.move(svi)
    assert policy.audit(svi).ok
    assert policy.audit(svi, args).ok
    assert any("SVI.model, wrapped for" in f.path for f in DevicePolicy("cpu").audit(svi).findings)


def test_one_run_names_every_stray_with_the_users_line(policy, device):
    rotation = torch.eye(2)

    def model(coords, y):
        scale = pyro.sample("scale", dist.HalfNormal(coords.new_ones(())))
        mean = coords @ rotation
        mean = mean + SETTINGS["offset"]
        jitter = torch.full((2,), 0.1)
        shift = pyro.param("shift", torch.zeros(2))
        with pyro.plate("n", 2):
            pyro.sample("y", dist.Normal(mean + jitter + shift, scale), obs=y)

    report = policy.audit(model, (torch.ones(2, device=device), torch.ones(2)))
    assert [(each.path, each.code) for each in report.findings] == [
        ('closure "rotation"', "mean = coords @ rotation"),
        ('global "SETTINGS"["offset"]', 'mean = mean + SETTINGS["offset"]'),
        ('site "shift", param', 'shift = pyro.param("shift", torch.zeros(2))'),
        ("new tensor", "jitter = torch.full((2,), 0.1)"),
        (
            'site "y", obs (args[1])',
            'pyro.sample("y", dist.Normal(mean + jitter + shift, scale), obs=y)',
        ),
    ]
    assert report.findings[0].source == f"{__file__}:{model.__code__.co_firstlineno + 2}"
    assert {each.device for each in report.findings} == {CPU}


@pytest.mark.slow
@pytest.mark.parametrize("name", posteriors.NAMES)
def test_moving_the_data_is_not_enough_but_a_wrap_is(device, name):
    policy = DevicePolicy(device, torch.float64)
    model, args, _ = posteriors.load(name)
    findings = policy.audit(model, policy.move(args)).findings
    assert any(each.path.startswith("site") for each in findings)
    assert all(each.source.startswith(posteriors.__file__) for each in findings)
    assert policy.audit(policy.wrap(model), args).findings == ()


def test_a_model_placed_by_hand_is_clean(policy, device):
    def model(y):
        loc = pyro.sample("loc", dist.Normal(torch.zeros(()).to(device), 1.0))
        with pyro.plate("n", 4, subsample_size=2) as rows:
            pyro.sample("y", dist.Normal(pyro.deterministic("m", loc), 1.0), obs=y[rows])
        pyro.factor("f", loc)

    assert policy.audit(model, (torch.ones(4, device=device),)).findings == ()


def test_an_audit_changes_neither_the_store_nor_the_generator(policy):
    state = torch.get_rng_state()
    assert not policy.audit(lambda: pyro.param("w", torch.randn(2))).ok
    assert "w" not in pyro.get_param_store()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("obj", "args", "message"),
    [
        (posteriors.radon, (), "missing a required argument: 'county'"),
        (posteriors.ar5, torch.ones(9), r"args=\(x,\)"),
        ({}, (1,), "cannot be run"),
        (iter([]), (), "Cannot look for tensors"),
    ],
)
def test_a_call_that_cannot_be_audited_says_why(policy, obj, args, message):
    with pytest.raises(PplDevicesError, match=message):
        policy.audit(obj, args)


def test_an_audit_leaves_the_generators_of_numpy_and_python_alone(policy):
    before = global_state(policy.device)
    policy.audit(lambda: torch.tensor([random.random(), np.random.rand()]))
    assert changed(before, global_state(policy.device)) == []


def test_a_wrapped_modules_findings_bear_its_own_name(policy):
    report = policy.audit(policy.wrap(_Registering()), args=(torch.ones(1),))
    assert [each.path for each in report.findings] == [
        'site "w", param (_Registering.weight)',
    ]


class _Registering(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)

    def forward(self, x):
        return x @ pyro.param("w", self.weight)
