"""An object that remembers its device or dtype still works after a move."""

import dataclasses
import types

import pytest
import torch

from ppl_devices import DevicePolicy, register_type, to_cpu
from tests.support import CPU


class Scorer:
    def __init__(self, device):
        self.device, self.dtype = device, torch.float32
        self.net = torch.nn.Linear(2, 1, device=device)
        self.options = {"device": torch.device(device), "dtype": torch.float32}

    def __call__(self, x):
        return self.net(x.to(self.device, self.dtype) + torch.ones(2, **self.options))


@dataclasses.dataclass(frozen=True)
class Config:
    compute_device: torch.device


@pytest.mark.parametrize("spell", [torch.device, str, lambda device: device.type])
def test_it_works_wherever_it_is_moved_and_audit_agrees(device, spell):
    scorer, x = Scorer(spell(device)), torch.randn(3, 2)
    expected, before = scorer(x).cpu(), type(scorer.device)
    assert DevicePolicy(device).audit(scorer).ok
    paths = {finding.path for finding in DevicePolicy("cpu").audit(scorer).findings}
    assert {"Scorer.device", 'Scorer.options["device"]'} < paths
    torch.testing.assert_close(to_cpu(scorer)(x), expected)
    wide = DevicePolicy(device, torch.float64)
    found = wide.move(scorer)(x)
    assert (found.device, found.dtype, type(scorer.device)) == (device, torch.float64, before)
    torch.testing.assert_close(found.cpu().float(), expected)
    assert wide.audit(scorer).ok


def test_a_value_or_a_copy_leaves_its_source_alone(policy, device):
    config, scorer = Config(CPU), Scorer(CPU)
    assert not policy.audit(config).ok
    assert policy.move(config) == Config(device) and config == Config(CPU)
    twin = policy.move(scorer, copy=True)
    assert (twin.device, twin.options["device"]) == (device, device)
    assert (scorer.device, scorer.options["device"]) == (CPU, CPU)


def test_a_move_that_fails_keeps_the_device(policy):
    class Refusing:
        x = torch.ones(1)

    register_type(
        Refusing, lambda it: {"x": it.x}, update=lambda it, parts: parts["x"].is_cpu or 1 / 0
    )
    scorer = Scorer(CPU)
    with pytest.raises(ZeroDivisionError):
        policy.move([scorer, Refusing()])
    assert scorer.device == scorer.options["device"] == scorer(torch.ones(2)).device == CPU


def test_what_only_mentions_a_device_is_left_alone(policy):
    def fields():
        return {"device": "tv", "offload_to": CPU, "devices": [CPU], "policy": DevicePolicy("cpu")}

    assert vars(policy.move(types.SimpleNamespace(**fields()))) == fields()
    assert policy.move({"device": CPU}) == {"device": CPU}
