"""The parts of `sparse_map.py` on `integrate=`, draws and the lasso.

Each fit has a process of its own and one thread, and is timed in CPU seconds.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np

import harness
from problems import sparse as problems

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
FACTORS = problems.FLIGHT_FACTORS
LME4_ROWS = 8_000  # The first nine days.
GPBOOST_CAP_IN_OUR_TIMES = 5.5
LME4 = """
d <- read.csv(commandArgs(TRUE)[1]); factors <- setdiff(names(d), "y")
f <- reformulate(sprintf("(1 | %s)", factors), "y")
t <- system.time(m <- if (all(d$y %in% 0:1)) lme4::glmer(f, d, binomial, control =
    lme4::glmerControl("nloptwrap", calc.derivs = FALSE)) else lme4::lmer(f, d, REML = FALSE))
cat(t[[1]], logLik(m), lme4::fixef(m), sqrt(unlist(lme4::VarCorr(m))[factors]), sigma(m))
"""


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def flights(family, rows):
    """The first `rows` flights. Bernoulli is for being over 15 minutes late."""
    codes, delay = problems.flight_factors(slice(int(rows)))
    return codes, delay if family == "gaussian" else (delay > 0.25) / 1


def fit_ours(family, rows, other="null"):
    """`other` is a peer's estimates, at which our marginal density is evaluated too."""
    import pymc as pm
    import torch

    from ppl_devices import DevicePolicy

    import_module("ppl_devices.inference.mode.find_map")
    import_module("ppl_devices.models.pymc.density")
    (codes, y), before = flights(family, rows), harness.peak_memory()
    with pm.Model() as model:
        eta = pm.Flat("intercept")
        for name, own in codes.items():
            eta += pm.Normal(name, 0, pm.HalfFlat(f"{name}_scale"), shape=int(own.max()) + 1)[own]
        if family == "gaussian":
            pm.Normal("y", eta, pm.HalfFlat("noise"), observed=y)
        else:
            pm.Bernoulli("y", logit_p=eta, observed=y)
    policy = DevicePolicy("cpu")
    best, seconds = timed(lambda: policy.find_map(model, integrate=FACTORS, progress=False))
    found = {
        "seconds": seconds,
        "memory": harness.peak_memory() - before,
        "logp": best.logp,
        "note": f"logp ± {best.logp_error:.2g}" if best.converged else best.message,
        "values": [value.item() for name, value in best.values.items() if name not in FACTORS],
    }
    if values := json.loads(other):
        end = best._fit.get().integrated
        position = torch.tensor([values[0], *np.log(values[1:])])
        found["at_other"] = -end.marginal.estimate(position, end.point.inner, end.effort).loss
    return found


def fit_gpboost(family, rows, cap):
    import gpboost

    codes, y = flights(family, rows)
    likelihood = "gaussian" if family == "gaussian" else "bernoulli_logit"
    model = gpboost.GPModel(group_data=np.column_stack([*codes.values()]), likelihood=likelihood)
    if np.isfinite(float(cap)):  # Python could not interrupt it, so the signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, float(cap))
    _, seconds = timed(lambda: model.fit(y=y, X=np.ones((len(y), 1))))
    scales = np.sqrt(np.ravel(model.get_cov_pars()))
    scales = np.roll(scales, -1) if family == "gaussian" else scales  # Its noise comes first.
    values = [np.ravel(model.get_coef())[0], *scales]
    return {"seconds": seconds, "logp": -model.get_current_neg_log_likelihood(), "values": values}


def fit_lme4(family, rows):
    codes, y = flights(family, rows)
    with tempfile.TemporaryDirectory() as folder:
        table, path = np.column_stack([y, *codes.values()]), Path(folder) / "flights.csv"
        np.savetxt(path, table, "%.10g", ",", header=",".join(["y", *codes]), comments="")
        command = ["Rscript", "-e", LME4, str(path)]
        printed = subprocess.check_output(command, text=True, env=os.environ | ONE_THREAD)
    seconds, logp, *values = map(float, printed.split())
    return {"seconds": seconds, "logp": logp, "values": values[: 6 + (family == "gaussian")]}


def regression(matrix, y, prior):
    import pymc as pm

    from ppl_devices import DevicePolicy

    policy = DevicePolicy("cpu")
    with pm.Model() as model:
        beta = getattr(pm, prior)("beta", 0, 1, shape=matrix.shape[1])
        pm.Bernoulli("y", logit_p=policy.sparse(matrix) @ beta, observed=y)
    import_module("ppl_devices.inference.mode.find_map")
    import_module("ppl_devices.models.pymc.density")
    return timed(lambda: policy.find_map(model, progress=False))


def time_draws():
    best, seconds = regression(*problems.clicks(), "Normal")
    return [seconds, timed(lambda: best.draw(200, seed=0))[1]]


def time_lasso():
    """On the 19,000 commonest columns. liblinear's tolerance is tightened until it is as good."""
    from sklearn.linear_model import LogisticRegression

    matrix, y = problems.sms_spam()
    matrix = matrix[:, np.argsort(-matrix.getnnz(0), kind="stable")[:19_000]]
    # The quickest of several, on both sides: these are short, and a first fit imports much.
    best, seconds = min((regression(matrix, y, "Laplace") for _ in range(5)), key=lambda x: x[1])

    def loss(beta):
        return np.logaddexp(0, (1 - 2 * y) * (matrix @ beta)).sum() + np.abs(beta).sum()

    ours = loss(best.values["beta"].numpy())
    rows = [("ours" if best.converged else "ours, not converged", seconds, ours)]
    for power in range(4, 9):
        options = {"l1_ratio": 1, "fit_intercept": False, "max_iter": 1000, "random_state": 0}
        peer = LogisticRegression(solver="liblinear", tol=10.0**-power, **options)
        seconds = min(timed(lambda peer=peer: peer.fit(matrix, y))[1] for _ in range(5))
        rows.append((f"liblinear, tol=1e-{power}", seconds, loss(peer.coef_[0])))
        if rows[-1][2] < ours + 1e-4:
            break
    return rows


def apart(work, *arguments):
    return harness.in_new_process(__file__, work.__name__, *arguments, env=ONE_THREAD)


def print_fits(title, runs):
    names = ["intercept", *FACTORS, "noise"][: len(runs["ours"]["values"])]
    rows = [
        [side, f"{run['seconds']:.1f}", f"{run['seconds'] / runs['ours']['seconds']:.2f}"]
        + ([f"{run['logp']:.2f}"] if "logp" in run else [""])
        + ([f"{value:.4f}" for value in run["values"]] if "values" in run else [""] * len(names))
        + [run.get("note", "")]
        for side, run in runs.items()
    ]
    harness.print_table([title, "CPU seconds", "times ours", "logp", *names, ""], rows)


def lme4(options):
    if not shutil.which("Rscript"):
        return print("R is not installed, so lme4 is not measured: apt install r-cran-lme4")
    for family in ("gaussian", "bernoulli"):
        runs = {"ours": apart(fit_ours, family, LME4_ROWS), "lme4": fit_lme4(family, LME4_ROWS)}
        print_fits(f"{family}, {LME4_ROWS} flights", runs)
    return None


def against_gpboost(family, options):
    rows = 327_346
    runs = {"ours": apart(fit_ours, family, rows)}
    cap = options.cap_gpboost or GPBOOST_CAP_IN_OUR_TIMES * runs["ours"]["seconds"]
    if "gpboost" in options.peers:
        try:
            peer = runs["GPBoost"] = apart(fit_gpboost, family, rows, cap)
            again = apart(fit_ours, family, rows, json.dumps(peer["values"]))
            peer["note"] = f"with our probes, logp is {again['at_other']:.2f}"
        except subprocess.CalledProcessError as error:
            if error.returncode != -signal.SIGPROF:
                raise
            runs["GPBoost"] = {"seconds": cap, "note": "stopped at its cap"}
    print_fits(f"{family}, all flights", runs)
    small, large = apart(fit_ours, family, rows // 10), runs["ours"]
    time_ratio, memory_ratio = (large[key] / small[key] for key in ("seconds", "memory"))
    print(
        f"\nAgainst a tenth of the rows: {time_ratio:.1f} times the time, and {memory_ratio:.1f} "
        f"times the memory ({large['memory'] / 1e6:.0f} MB)."
    )


def draws(options):
    fit, drawing = apart(time_draws)
    row = [f"{fit:.1f}", f"{drawing:.1f}", f"{drawing / fit:.1f}"]
    harness.print_table(["clicks: the fit, CPU seconds", "200 draws", "ratio"], [row])


def lasso(options):
    rows = [(side, f"{seconds:.2f}", f"{loss:.5f}") for side, seconds, loss in apart(time_lasso)]
    harness.print_table(["lasso on sms_spam", "CPU seconds", "loss"], rows)


PARTS = {
    "lme4": lme4,
    "gaussian": lambda options: against_gpboost("gaussian", options),
    "bernoulli": lambda options: against_gpboost("bernoulli", options),
    "draws": draws,
    "lasso": lasso,
}

if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
