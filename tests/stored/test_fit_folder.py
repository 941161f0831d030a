"""A fit's folder of format 1 must keep continuing. Never write it again: add a new one.

It was made on the CPU by `fit(14, checkpoint=FOLDER)`.
"""

import shutil
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.checkpoint.folder import read_checkpoint

FOLDER = Path(__file__).with_name("v1") / "fit"
HOST = DevicePolicy("cpu", compile=False)


def fit(steps, prior_scale=1.0, **options):
    y = torch.tensor([1.0, 2.0, 6.0, 3.0, 0.0, 4.0])

    def model(rows):
        mean = pyro.sample("mean", dist.Normal(0.0, prior_scale))
        with pyro.plate("rows", len(y), subsample=rows):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    pyro.clear_param_store()
    options |= {"batches": DataLoader(torch.arange(len(y)), 2, shuffle=True), "progress": False}
    return HOST.fit(model, AutoNormal(model), steps=steps, seed=0, **options)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "fit")


def test_it_continues_as_if_never_stopped(copy):
    before = HOST.load(FOLDER).losses
    found, expected = fit(20, checkpoint=copy), fit(20)
    assert len(before) == 14 and torch.equal(found.losses[:14], before)
    torch.testing.assert_close(
        (found.losses, found.params), (expected.losses, expected.params), rtol=1e-4, atol=1e-5
    )


def test_a_new_folder_has_the_same_keys(tmp_path):
    def keys(content):
        if isinstance(content, dict):
            return {key: keys(part) for key, part in content.items()}
        is_nested = isinstance(content, list) and any(isinstance(x, dict) for x in content)
        return [keys(part) for part in content] if is_nested else None

    fit(14, checkpoint=tmp_path)
    new, old = (read_checkpoint(each).content["restart"] for each in (tmp_path, FOLDER))
    for each in (new, old):  # A form is a repr of torch's, and differs between its versions.
        tracer = each["ranks"][0]["loop"]["tracer"]
        tracer["lessons"] = list(tracer["lessons"].values())
    assert keys(new) == keys(old)


def test_it_still_tells_another_model(copy):
    with pytest.raises(PplDevicesError, match='site "mean" has other values'):
        fit(20, prior_scale=2.0, checkpoint=copy)
