"""The tutorials run as printed, with no warning of ours, and what they say is true."""

import re

import numpy as np
import pytest

from scripts import tutorials

pytestmark = pytest.mark.slow


def run(name, folder):
    page = tutorials.ROOT / "docs" / "tutorials" / f"{name}.md"
    names, text = tutorials.run(page, folder)
    (plot,) = re.findall(r"!\[.*?\]\((.*?)\)", text)
    assert (folder / plot).stat().st_size > 5000
    return names, text


def test_the_script_fails_on_a_device_and_is_then_fitted_there(device, tmp_path):
    names, text = run("devices", tmp_path)
    assert "```text\nExpected all tensors to be on the same device" in text
    assert re.search(r'global "legendre" .* in `curve = ', text)
    assert names["mode"]["weights"].device == device

    design = np.polynomial.legendre.legvander(names["x"].numpy(), 3)
    least_squares = np.linalg.lstsq(design, names["y"].numpy())[0]
    assert names["mode"]["weights"].tolist() == pytest.approx(least_squares, abs=0.02)
    mean = names["result"].posterior["weights"].mean(["chain", "draw"]).values
    assert mean == pytest.approx(least_squares, abs=0.04)


def test_pyro_and_pymc_agree_on_the_hierarchical_model(tmp_path):
    names, _ = run("hierarchical", tmp_path)
    for each in ("run", "longer", "pymc_run", "pymc_longer"):
        assert names[each].samples["tau"].mean() == pytest.approx(0.32, abs=0.01)
    for each in ("longer", "pymc_longer"):
        assert names[each].samples["tau"].shape == (4, 1500)

    drawn = names["run"].samples
    mean = drawn["mu"].mean().item() + drawn["beta"].mean().item() * np.arange(2)
    half_width = 1.645 * float((drawn["tau"] ** 2 + drawn["sigma"] ** 2).mean().sqrt())
    for interval in (names["interval"], names["pymc_interval"]):
        np.testing.assert_allclose(interval[0.05], mean - half_width, atol=0.1)
        np.testing.assert_allclose(interval[0.95], mean + half_width, atol=0.1)


def test_the_sparse_regression_predicts_held_out_flights(device, tmp_path):
    names, _ = run("regression", tmp_path)
    assert names["best"].converged and names["best"].engine.device == device
    by_effect = list(names["labels"])
    assert "DL" in by_effect[:2] and "EV" in by_effect[-2:]
    assert names["error"] < 0.95 * names["actual"].std()
    assert 0.88 < names["covered"] < 0.96
