"""Us, stock Pyro and NumPyro on one GPU; and a sparse mode there against our own CPU time.

    python benchmarks/gpu.py [eight_schools radon logistic fit clicks]
    python benchmarks/gpu.py --device cpu --size 0.01    # to try the script itself

- eight_schools: NUTS with 4 chains of 1,000 + 1,000 draws, which is nearly all set-up.
- radon: NUTS with 1,024 chains of 500 + 500.
- logistic: NUTS on a generated logistic regression of 581,012 x 55, with 4 chains of 500 + 500.
- fit: 10,000 steps of `AutoNormal` on `radon`.
- clicks: `find_map` on a sparse logistic regression of 1,000,000 x 100,000.

Each figure is from a new process, in float64, from call to result with compiling included. A peer
is stopped at its cap. Pyro, which runs one chain after another, then gives the time of a gradient.
It adapts as NumPyro does, so it is credited with NumPyro's ESS per gradient, and marked with ~.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import harness
import nuts_runs
from harness import Row

PROBLEMS = ("eight_schools", "radon", "logistic", "fit", "clicks")
ROWS, COLUMNS, CHAINS, STEPS = 581_012, 55, 1024, 10_000
OUR_CAP, SECONDS_TO_START = 150, 30
LARGEST_SHIFT = 0.5  # of a posterior mean from NumPyro's, in standard deviations


def logistic(x, y):
    import pyro
    import pyro.distributions as dist

    beta = pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def request_for(name, size, device, cap=0.0):
    chains = max(2, round(CHAINS * size)) if name == "radon" else 4
    length = 1000 if name == "eight_schools" else 500
    return nuts_runs.Request(name, chains, length, length, device=device, cap=cap)


def problem(name, size):
    import torch

    from problems.posteriors import load

    if name != "logistic":
        return load(name)[:2]
    rows = round(ROWS * size)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, COLUMNS)) + 0.5 * rng.normal(size=(rows, 1))
    x[:, 0] = 1
    y = rng.logistic(size=rows) < x @ rng.normal(scale=0.2, size=COLUMNS)
    return logistic, (torch.from_numpy(x), torch.from_numpy(y).double())


def why_not_numpyro(device):
    """Also starts JAX's device."""
    if not (find_spec("numpyro") and find_spec("jax")):
        return "not installed"
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    try:
        on_gpu = jax.default_backend() == "gpu"
    except RuntimeError:
        on_gpu = False
    if on_gpu != (device != "cpu"):
        return "JAX has no CUDA here"
    if on_gpu:
        jax.config.update("jax_default_device", jax.devices()[int(device.partition(":")[2] or 0)])
    jax.numpy.zeros(1).block_until_ready()
    return None


def fit(device, steps):
    from pyro.infer.autoguide import AutoNormal

    from ppl_devices import DevicePolicy

    (model, args), start = problem("radon", 1), time.perf_counter()
    result = DevicePolicy(device).fit(model, AutoNormal(model), args, steps=steps, progress=False)
    return {"seconds": time.perf_counter() - start, "engine": str(result.engine)}


def seconds_for_products(x, chains, repeats=200):
    beta = x[:chains].clone()

    def products():
        for _ in range(repeats):
            gradient = (beta @ x.T) @ x
        gradient.cpu()

    return harness.best_of(2, products)[0] / repeats


def work(sampler, name, device, size, cap):
    import pyro  # noqa: F401  (before the clock starts)
    import torch

    if sampler != "numpyro":
        torch.zeros(1, device=device)
    elif missing := why_not_numpyro(device):
        return {"missing": missing}
    if name == "fit":
        return fit(device, round(STEPS * float(size)))
    model, args = problem(name, float(size))
    request = request_for(name, float(size), device, float(cap))
    with harness.timing_ticks() as ticks:
        found = getattr(nuts_runs, sampler)(request, model, args)
    if (sampler, name) == ("ours", "logistic"):
        found["tick"] = sum(s for s, _ in ticks) / sum(count for _, count in ticks)
        found["products"] = seconds_for_products(args[0].to(device), request.chains)
    if "samples" in found:
        columns = nuts_runs.columns_of(found.pop("samples"))
        found["ess"] = min(map(nuts_runs.plain_ess, columns))
        found["mean"], found["sd"] = columns.mean((1, 2)).tolist(), columns.std((1, 2)).tolist()
    return found


def in_own_process(sampler, name, options, cap, cache):
    """Figures, or why there are none."""
    command = [sys.executable, __file__, "--work", sampler, name, options.device, options.size, cap]
    env = os.environ | dict.fromkeys(("PPL_DEVICES_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), cache)
    try:
        output = subprocess.check_output(
            list(map(str, command)), env=env, text=True, timeout=cap + SECONDS_TO_START
        )
    except subprocess.TimeoutExpired:
        return {"missing": f"stopped after {cap + SECONDS_TO_START:g} s, imports included"}
    except subprocess.CalledProcessError as error:
        return {"missing": f"ended with status {error.returncode}; its error is above"}
    return json.loads(output.splitlines()[-1])


def rate(run):
    return run["ess"] / run["seconds"]


def sampler_row(name, label, run, ours=None, mark=""):
    if "missing" in run:
        return Row(name, label, result=run["missing"], verdict="not measured")
    ratio = f"{mark}{rate(ours) / rate(run):.3g}" if ours and "ess" in ours else ""
    result = f"{mark}{rate(run):,.4g} effective draws a second"
    return Row(name, label, f"{mark}{run['seconds']:.1f}", result, ratio)


def sampling(name, options):
    chains = request_for(name, options.size, options.device).chains
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            ours = in_own_process("ours", name, options, OUR_CAP, cache)
            row = sampler_row(name, f"sample, {chains:,} chains, {state} cache", ours)
            if fallback := ours.get("fallback"):
                row = row._replace(result=f"{row.result}, but {fallback}")
            yield row.failing_unless("ess" in ours and not fallback)
        if "tick" in ours:
            result = f"{1e6 * ours['tick']:,.0f} us, {ours['tick'] / ours['products']:.2f} times"
            yield Row(name, "a tick, and over its two products", result=result)

        twin = in_own_process("numpyro", name, options, options.numpyro_cap, cache)
        yield sampler_row(name, "NumPyro", twin, ours)
        if "mean" in ours and "mean" in twin:
            shift = np.abs((np.array(ours["mean"]) - twin["mean"]) / twin["sd"]).max()
            result = f"within {shift:.2g} standard deviations"
            yield Row(name, "our means and NumPyro's", "", result).failing_unless(
                shift < LARGEST_SHIFT
            )

        if not options.pyro_cap:
            return
        stock = in_own_process("pyro", name, options, options.pyro_cap, cache)
    if "seconds_per_gradient" not in stock:
        yield sampler_row(name, "Pyro", stock, ours)
        return
    each = stock["seconds_per_gradient"]
    yield Row(
        name, "Pyro", result=f"stopped at its cap; {1e3 * each:.3g} ms a gradient of one chain"
    )
    if "gradients" in twin:
        scaled = twin | {"seconds": each * 2 * twin["gradients"]}  # with warm-up
        yield sampler_row(name, "Pyro, scaled to a whole run", scaled, ours, mark="~")


def fitting(name, options):
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            run = in_own_process("ours", name, options, OUR_CAP, cache)
            seconds = f"{run['seconds']:.1f}" if "seconds" in run else ""
            row = Row(name, f"radon, {state} cache", seconds, run.get("engine", run.get("missing")))
            yield row.failing_unless("seconds" in run)


def sparse_mode(name, options):
    import sparse_map
    from problems.sparse import clicks

    matrix, y = clicks(round(10**6 * options.size), round(10**5 * options.size))
    form = f"{matrix.shape[0]:,} rows, {'PyMC' if sparse_map.HAS_PYMC else 'Pyro'}"
    ours = None
    for device in (options.device, "cpu"):
        run = sparse_map.measure(matrix, y, True, {}, device)["ours"]
        yield Row(
            name,
            f"find_map on {device}, {form}",
            f"{run['seconds']:.2f}",
            f"{run['passes']} passes, error {run['error']:.0e}",
            f"{run['seconds'] / ours['seconds']:.3g}" if ours else "",
        ).failing_unless(run["error"] <= sparse_map.ACCURACY)
        ours = run


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("problems", nargs="*", default=PROBLEMS, help=", ".join(PROBLEMS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=float, default=1, help="a share of the rows, or the chains")
    parser.add_argument("--pyro-cap", type=float, default=15, metavar="SECONDS", help="0: none")
    parser.add_argument("--numpyro-cap", type=float, default=120, metavar="SECONDS")
    parser.add_argument(
        "--rows-to", type=Path, help="a file that gets each row, in place of a table"
    )
    options = parser.parse_args()
    if unknown := set(options.problems) - set(PROBLEMS):
        parser.error(f"unknown problem {', '.join(unknown)}; choose from {', '.join(PROBLEMS)}")
    if not 0.001 <= options.size <= 100:
        parser.error(f"--size must be from 0.001 to 100; found {options.size}")
    from ppl_devices import DevicePolicy

    harness.print_hardware(DevicePolicy(options.device).device)
    rows = []
    for name in options.problems:
        for row in {"clicks": sparse_mode, "fit": fitting}.get(name, sampling)(name, options):
            rows.append(row)
            print(*row[:-1], sep="  ", file=sys.stderr, flush=True)
            if options.rows_to:
                options.rows_to.write_text(json.dumps(rows))
    if not options.rows_to:
        harness.print_rows(rows)
    sys.exit(bool(harness.failed_parts(rows)))


if __name__ == "__main__":
    print(json.dumps(work(*sys.argv[2:]))) if sys.argv[1:2] == ["--work"] else main()
