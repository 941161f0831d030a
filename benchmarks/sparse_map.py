"""`find_map` on large sparse regressions, against `pm.find_MAP`, scikit-learn, lme4 and GPBoost.

    python benchmarks/sparse_map.py                      # everything: about half an hour
    python benchmarks/sparse_map.py clicks --cap-pymc 600
    python benchmarks/sparse_map.py flights --peers sklearn
    python benchmarks/sparse_map.py products scaling
    python benchmarks/sparse_map.py lme4 draws lasso     # see sparse_effects.py
    python benchmarks/sparse_map.py gaussian bernoulli --cap-gpboost inf

Each fit runs in a process of its own, and is timed from the call to the result. Priors are
N(0, 1), and the noise of the Gaussian problems has scale 1. Errors are measured against Newton's
method in plain SciPy. PyTensor's compiler cache is filled beforehand, and scikit-learn's
tolerance is tightened tenfold at a time until it is accurate enough; only that fit is timed.
A peer's fit is stopped at its cap, and reported as taking more than that. By default the cap is
16 times our time for `pm.find_MAP`, 45 seconds for scikit-learn, and 5.5 times ours for GPBoost.
"""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
import time
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

import harness
import sparse_effects
from problems import sparse as problems

IS_LOGISTIC = {"sms_spam": True, "flights": False, "million": False, "clicks": True}
# The peers, and the seconds that one fit may take. `None` is a little more than the largest target.
CAPS = {"pymc": None, "sklearn": 45.0, "gpboost": None}
CAP_IN_OUR_TIMES = 16
ACCURACY = 1e-4
HAS_PYMC = find_spec("pymc") is not None


def optimum(matrix, y, is_logistic):
    beta, squares = np.zeros(matrix.shape[1]), matrix.power(2)
    for _ in range(50):
        mean = expit(matrix @ beta) if is_logistic else matrix @ beta
        weights = mean * (1 - mean) if is_logistic else np.ones_like(mean)
        gradient = matrix.T @ (y - mean) - beta
        # The prior bounds the curvature below by 1, so this bounds the error.
        if np.linalg.norm(gradient) < 1e-7:
            return beta
        hessian = LinearOperator(
            (len(beta),) * 2, lambda v, w=weights: matrix.T @ (w * (matrix @ v)) + v, dtype=float
        )
        beta += cg(hessian, gradient, rtol=1e-3, M=sp.diags(1 / (squares.T @ weights + 1)))[0]
    raise RuntimeError("The reference did not converge.")


def regression(predictor, columns, y, is_logistic):
    import pymc as pm

    with pm.Model() as model:
        eta = predictor(pm.Normal("beta", shape=columns))
        if is_logistic:
            pm.Bernoulli("y", logit_p=eta, observed=y)
        else:
            pm.Normal("y", eta, 1, observed=y)
    return model


def pyro_regression(design, y, is_logistic):
    import pyro
    import pyro.distributions as dist

    eta = design @ pyro.sample("beta", dist.Normal(0.0, 1.0).expand([design.shape[1]]).to_event(1))
    likelihood = dist.Bernoulli(logits=eta) if is_logistic else dist.Normal(eta, 1.0)
    pyro.sample("y", likelihood.to_event(1), obs=y)


def fit_ours(matrix, y, is_logistic, device):
    """The PyMC model, or without PyMC the same in Pyro. The matrix starts on the host."""
    from ppl_devices import DevicePolicy

    # Imports, and starting the device, are not part of the time or the memory.
    import_module("ppl_devices.inference.mode.find_map")
    import_module(
        "ppl_devices.models.pymc.density" if HAS_PYMC else "ppl_devices.models.pyro.density"
    )
    policy, host = DevicePolicy(device), DevicePolicy("cpu")
    policy.tensor(0.0)
    before = harness.peak_memory()
    if HAS_PYMC:
        design = policy.sparse(matrix)
        call = [regression(lambda beta: design @ beta, matrix.shape[1], y, is_logistic)]
    else:
        call = [pyro_regression, (host.tensor(matrix), host.tensor(y / 1), is_logistic)]
    start = time.perf_counter()
    best = policy.find_map(*call, progress=False)
    seconds = time.perf_counter() - start
    if not best.converged:
        raise RuntimeError(best.message)
    passes = sum(kernel.passes for kernel in best._fit.get().density.kernels)
    memory = harness.peak_memory() - before
    return best.values["beta"].numpy(), {"seconds": seconds, "passes": passes, "memory": memory}


@contextlib.contextmanager
def capped(seconds):
    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    if seconds and not left:  # PyMC 6 catches the error, and returns the point it had reached.
        raise TimeoutError


def fit_pymc(matrix, y, is_logistic, cap):
    import pymc as pm
    from pytensor import sparse

    design = sparse.as_sparse_variable(matrix.astype(float))
    model = regression(
        lambda beta: sparse.structured_dot(design, beta[:, None])[:, 0],
        matrix.shape[1],
        y,
        is_logistic,
    )
    pm.find_MAP(model=model, progressbar=False, maxeval=1)
    start = time.perf_counter()
    with capped(cap):
        best = pm.find_MAP(model=model, progressbar=False)
    return best["beta"], {"seconds": time.perf_counter() - start}


def fit_sklearn(matrix, y, is_logistic, cap, truth):
    from sklearn.linear_model import LogisticRegression, Ridge

    warnings.simplefilter("ignore")
    estimator, solver = (LogisticRegression, "newton-cg") if is_logistic else (Ridge, "sparse_cg")
    for power in range(4, 16):  # From its default.
        model = estimator(solver=solver, tol=10.0**-power, fit_intercept=False, max_iter=100_000)
        with capped(cap):
            seconds = harness.seconds(partial(model.fit, matrix, y))
        error = np.abs(model.coef_.ravel() - truth).max()
        print(f"sklearn, tol=1e-{power}: {seconds:.2f} s, error {error:.0e}", file=sys.stderr)
        if error <= ACCURACY:
            break
    return model.coef_.ravel(), {"seconds": seconds, "note": f"{solver}, tol=1e-{power}"}


def work(side, folder, is_logistic, device, cap):
    """One fit. The problem comes from a file, so that making it sets no memory record."""
    stored = {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}
    parts = stored["data"], stored["indices"], stored["indptr"]
    problem = sp.csr_matrix(parts, tuple(stored["shape"])), stored["y"], is_logistic == "True"
    fit = {
        "ours": partial(fit_ours, *problem, device),
        "pymc": partial(fit_pymc, *problem, float(cap)),
        "sklearn": partial(fit_sklearn, *problem, float(cap), stored["b"]),
    }[side]
    try:
        beta, figures = fit()
        figures["error"] = np.abs(beta - stored["b"]).max()
    except TimeoutError:
        figures = {"seconds": float(cap), "note": "stopped at its cap"}
    print(json.dumps(figures))


def measure(matrix, y, is_logistic, caps, device):
    parts = {part: getattr(matrix, part) for part in ("data", "indices", "indptr")}
    arrays = {**parts, "shape": matrix.shape, "y": y, "b": optimum(matrix, y, is_logistic)}
    with tempfile.TemporaryDirectory() as folder:
        for name, array in arrays.items():
            np.save(Path(folder) / name, array)
        runs = {}
        for side, given in {"ours": 0, **caps}.items():
            cap = CAP_IN_OUR_TIMES * runs["ours"]["seconds"] if given is None else given
            runs[side] = harness.in_new_process(
                __file__, "--work", side, folder, is_logistic, device, cap
            )
            print(side, runs[side], file=sys.stderr)  # A whole table can take many minutes.
    runs["ours"]["bytes"] = sum(part.nbytes for part in parts.values())
    return runs


def compare(name, caps, device):
    runs = measure(*getattr(problems, name)(), IS_LOGISTIC[name], caps, device)
    ours = runs["ours"]
    ours["note"] = (
        f"{ours['passes']} passes; {ours['memory'] / 1e6:.0f} MB, "
        f"{ours['memory'] / ours['bytes']:.1f} times the matrix"
    )
    rows = [
        (
            side,
            f"{bound}{run['seconds']:.2f}",
            f"{bound}{run['seconds'] / ours['seconds']:.2f}",
            "" if bound else f"{run['error']:.0e}",
            run.get("note", ""),
        )
        for side, run in runs.items()
        for bound in ["" if "error" in run else "more than "]
    ]
    harness.print_table((name, "seconds", "times ours", "largest error", ""), rows)


def products():
    import torch

    from ppl_devices.models.products.kernels import Csr, HostKernel

    matrix, cores = problems.clicks()[0], torch.get_num_threads()
    kernels = []
    for threads in (1, cores):
        torch.set_num_threads(threads)
        kernels.append(HostKernel(Csr(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])))
    rows = []
    for label, stock in (("X @ v", matrix), ("X.T @ u", matrix.T)):
        dense = torch.randn(stock.shape[1], dtype=torch.float64)
        works = [partial(stock.dot, dense.numpy())]
        works += [partial(k.multiply, dense, transposed=stock is not matrix) for k in kernels]
        # Five in a row, as in a solve: an idle core takes a while to wake.
        bursts = [lambda work=work: [work().shape for _ in range(5)] for work in works]
        scipy, one, many = (seconds / 5 for seconds in harness.best_of(5, *bursts))
        rows.append((label, f"{1e3 * scipy:.1f}", f"{one / scipy:.2f}", f"{one / many:.2f}"))
    header = ("clicks", "SciPy, ms", "one thread / SciPy", f"speed-up on {cores} threads")
    harness.print_table(header, rows)


def scaling(device):
    small, large = (
        measure(*problems.clicks(rows), True, {}, device)["ours"] for rows in (10**5, 10**6)
    )
    rows = [
        (label, f"{small[key] / unit:.2f}", f"{large[key] / unit:.2f}", f"{ratio:.1f}")
        for label, key, unit in (("seconds", "seconds", 1), ("MB", "memory", 1e6))
        for ratio in [large[key] / small[key]]
    ]
    harness.print_table(("clicks", "100,000 rows", "1,000,000 rows", "ratio"), rows)


def main():
    parts = [*IS_LOGISTIC, "products", "scaling", *sparse_effects.PARTS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}")
    parser.add_argument("--peers", nargs="*", choices=list(CAPS), default=list(CAPS))
    for peer, cap in CAPS.items():
        parser.add_argument(f"--cap-{peer}", type=float, default=cap, metavar="SECONDS")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(parts)}")
    harness.print_hardware(options.device)
    options.peers = harness.installed(options.peers)
    peers = [peer for peer in options.peers if peer != "gpboost"]
    for part in options.parts:
        if part == "products":
            products()
        elif part == "scaling":
            scaling(options.device)
        elif part in sparse_effects.PARTS:
            sparse_effects.PARTS[part](options)
        else:
            caps = {peer: getattr(options, f"cap_{peer}") for peer in peers}
            compare(part, caps, options.device)
        print(flush=True)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
