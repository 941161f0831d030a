"""Run the README's Python as printed, and check what it computes against closed forms.

    python run_readme.py README.md

As a script it tries out an installation: `sample` must compile, and every module must import.
"""

import importlib
import pkgutil
import re
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit


def run(readme: Path) -> dict:
    """The names that the README's code defines."""
    torch.manual_seed(0)
    names: dict = {}
    for block in re.findall(r"```python\n(.*?)```", readme.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(block, readme.name, "exec"), names)
    return names


def check(names: dict) -> None:
    x, y = names["x"].double(), names["y"].double()
    precision = float(x @ x) + 10.0**-2
    mean, sd = float(x @ y) / precision, precision**-0.5
    for source, error in (("mcmc", 0.4), ("run", 0.1)):
        slope = names["to_arviz"](names[source])["posterior"]["slope"].values
        np.testing.assert_allclose([slope.mean(), slope.std()], [mean, sd], atol=error * sd)

    matrix, beta = names["matrix"], names["best"].values["beta"].numpy()
    gradient = matrix.T @ (names["clicked"] - expit(matrix @ beta)) - beta
    np.testing.assert_allclose(gradient, 0, atol=1e-4)
    assert names["best"].converged, names["best"].message

    scales = [float(names["crossed"].values[name]) for name in ("user_scale", "item_scale")]
    np.testing.assert_allclose(scales, [0.4, 0.8], rtol=0.15)  # those that made the data


if __name__ == "__main__":
    import ppl_devices

    if not Path(ppl_devices.__file__).is_relative_to(sys.prefix):
        sys.exit(f"ppl_devices came from {ppl_devices.__file__}, and not from {sys.prefix}.")
    defined = run(Path(sys.argv[1]))
    check(defined)
    if (engine := defined["run"].engine).kind != "compiled":
        sys.exit(f"sample was not compiled: it ran {engine}.")
    for module in pkgutil.walk_packages(ppl_devices.__path__, "ppl_devices."):
        if not module.name.endswith(("__main__", "_jax")):  # JAX is not a dependency.
            importlib.import_module(module.name)
    print(f"The README's code is right, with ppl_devices from {ppl_devices.__path__[0]}")
