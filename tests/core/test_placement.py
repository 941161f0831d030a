import dataclasses
import pickle

import pytest
import torch

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.core import placement


def test_auto_is_the_accelerator(device):
    assert DevicePolicy().device == DevicePolicy("auto").device == device


def test_auto_is_the_cpu_without_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)
    assert DevicePolicy().device == torch.device("cpu")


def test_every_spelling_of_a_device_gives_an_equal_policy(device):
    spellings = (device, str(device), device.type, 0)
    assert len({DevicePolicy(each) for each in spellings}) == 1
    assert DevicePolicy("cpu:0").device == torch.zeros(1).device
    assert DevicePolicy(device) != DevicePolicy(device, torch.float64)


def test_a_policy_is_frozen_and_pickles(device):
    policy = DevicePolicy(device, torch.float64, memory_limit=1e9, compile=False)
    assert pickle.loads(pickle.dumps(policy)) == policy
    assert dataclasses.replace(policy, device="cpu").memory_limit == 10**9
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.dtype = None


@pytest.mark.parametrize("name", ["gpu", "", "cuda:99", "xla", "{type}:99"])
def test_an_unknown_or_absent_device_lists_those_present(device, name):
    with pytest.raises(PplDevicesError, match=f'Available: "cpu", "{device}"') as caught:
        DevicePolicy(name.format(type=device.type))
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(
    ("options", "built_in", "named"),
    [
        ({"device": None}, TypeError, "device must be"),
        ({"dtype": "float32"}, TypeError, "dtype must be"),
        ({"dtype": torch.int64}, ValueError, "floating-point"),
        ({"memory_limit": 0}, ValueError, "memory_limit"),
        ({"memory_limit": "8GB"}, ValueError, "memory_limit"),
        ({"compile": "yes"}, ValueError, "compile"),
    ],
)
def test_a_bad_option_is_named(options, built_in, named):
    with pytest.raises(built_in, match=named) as caught:
        DevicePolicy(**options)
    assert isinstance(caught.value, PplDevicesError)


def test_float64_on_a_device_without_it_is_refused_with_the_remedy(device, monkeypatch):
    monkeypatch.setattr(placement, "_DEVICE_TYPES_WITHOUT_FLOAT64", {device.type})
    policy, double = DevicePolicy(device), torch.ones(2, dtype=torch.float64)
    module = torch.nn.Linear(2, 2)
    module.register_buffer("scale", double)
    attempts = [
        lambda: DevicePolicy(device, torch.float64),
        lambda: policy.move(module),
        lambda: policy.tensor(double.numpy()),
        lambda: policy.wrap(lambda x: x)(double),
        lambda: policy.wrap(lambda: double + 1)(),
    ]
    for attempt in attempts:
        with pytest.raises(PplDevicesError, match=r"is float64.*dtype=torch\.float32"):
            attempt()
    assert module.weight.is_cpu
    assert DevicePolicy(device, torch.float32).move(module).scale.device == device
