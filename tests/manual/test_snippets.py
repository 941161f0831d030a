"""The code on the reference pages and in the docstrings runs, with no warning of ours."""

import inspect
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from ppl_devices import DevicePolicy

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
ABOUT_DEVICES = {"chunking", "comparing", "moving", "precision", "wrapping"}
METHODS = """move wrap audit sample resume fit find_map predict to_arviz save load sparse chunked
compare profile"""


def blocks(text):
    found = re.findall(r"(?ms)^ *```python\n(.*?)^ *```", text)
    return [textwrap.dedent(block) for block in found]


def page(name):
    return blocks((DOCS / f"{name}.md").read_text(encoding="utf-8"))


def run(code, device="cpu"):
    """The names that the blocks define. Sampling on the simulated device would take minutes."""
    names = {"__name__": "__main__"}
    for block in code:
        exec(block.replace('DevicePolicy("auto"', f'DevicePolicy("{device}"'), names)
    return names


def near(value, truth, margin):
    return bool((torch.as_tensor(value).cpu() - truth).abs().max() < margin)


def slope(x, y, **_):
    """The posterior mean in the pages' usual model. Its standard deviation is about 0.1."""
    return (x @ y / (x @ x + 0.01)).item()


HOLDS = {
    "arviz": lambda n: n["result"].log_likelihood["y"].dims == ("chain", "draw", "row"),
    "checkpoints": lambda n: (
        torch.equal(n["longer"].samples["slope"][:, :1000], n["run"].samples["slope"])
        and np.array_equal(run(page("checkpoint-format"))["slope"], n["run"].samples["slope"])
    ),
    "chunking": lambda n: n["padded"].shape == (4096, 32, 94, 282),
    "comparing": lambda n: n["report"].verdict != "mismatch",
    "distributed": lambda n: near(n["best"].values["mean"], 1000 / 1001, 1e-6),
    "engines": lambda n: n["run"].engine.kind == "compiled",
    "fitting": lambda n: all(
        near(n[fit].params["AutoNormal.locs.slope"], slope(**n), 0.15)
        for fit in ("result", "streamed")
    ),
    "map": lambda n: near(n["best"].values["user_sd"], 1, 0.2) and n["best"].converged,
    "moving": lambda n: n["svi"].guide.median()["slope"].is_cpu,
    "precision": lambda n: n["x"].dtype is torch.float16 and near(n["x"], 1, 0.01),
    "prediction": lambda n: near(n["upper"], slope(**n) * n["new"][0] + 1.66, 0.15),
    "profiling": lambda n: "Stay on the CPU" in n["report"].recommendation,
    "pymc": lambda n: n["predicted"].shape == (5,),
    "sampling": lambda n: near(n["run"].samples["slope"].mean(), slope(**n), 0.02),
    "sparse": lambda n: (
        n["predicted"].shape == (1, 100, 30) and near(n["areas"].values["tau"], 0.3, 0.1)
    ),
    "wrapping": lambda n: near(n["mcmc"].get_samples()["slope"].mean(), slope(**n), 0.1),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_no_page_has_code_that_is_not_run():
    with_code = {path.stem for path in DOCS.glob("*.md") if page(path.stem)}
    assert with_code == {*HOLDS, "checkpoint-format"}


@pytest.mark.parametrize("name", HOLDS)
def test_a_page_runs_as_printed_and_is_right(name, device):
    assert HOLDS[name](run(page(name), device if name in ABOUT_DEVICES else "cpu"))


@pytest.mark.parametrize("method", METHODS.split())
def test_a_method_has_an_example_that_follows_from_that_of_the_class(method):
    (example,) = blocks(inspect.getdoc(getattr(DevicePolicy, method)))
    assert f"policy.{method}(" in example
    run([*blocks(inspect.getdoc(DevicePolicy)), example])
