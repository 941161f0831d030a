"""Two PyMC targets that `nuts.py --pymc` does not cover. Both sides get the same `pm.Model`.

    python benchmarks/nuts_pymc.py garch   # one gradient of a 500-step Scan, against PyMC's
    python benchmarks/nuts_pymc.py sparse  # a sparse logistic regression, against nutpie

Run it on one core, as with `taskset -c 0`.
"""

import argparse
import atexit
import functools
import os
import shutil
import tempfile

import numpy as np

import harness
import nuts_runs

GARCH_STEPS, GRADIENTS = 500, 500
SPAM_COLUMNS = 2000


def garch(options):
    import pymc as pm

    from ppl_devices import DevicePolicy

    with pm.Model() as model:
        alpha, share = pm.Uniform("alpha"), pm.Uniform("share")
        y = np.random.default_rng(0).standard_t(5, GARCH_STEPS)
        pm.GARCH11("y", pm.HalfNormal("omega"), alpha, share * (1 - alpha), 1.0, observed=y)
    theirs = model.logp_dlogp_function(ravel_inputs=True)
    theirs.set_extra_values({})
    point = np.zeros(3)
    (seconds,) = harness.best_of(3, lambda: [theirs(point) for _ in range(GRADIENTS)])
    rows = [["PyMC", seconds / GRADIENTS]]
    report = DevicePolicy("cpu").profile(model, chains=1)
    rows += [[f"ours, {timing.kind}", timing.seconds] for timing in report.timings]
    harness.print_table(
        ["gradient", "microseconds", "times PyMC's"],
        [[name, f"{1e6 * each:.0f}", f"{each / rows[0][1]:.2g}"] for name, each in rows],
    )


def sparse(options):
    empty = tempfile.mkdtemp()  # Neither side has anything compiled.
    atexit.register(shutil.rmtree, empty)  # After PyTensor's own handler, which reads it.
    os.environ |= dict.fromkeys(("PPL_DEVICES_CACHE_DIR", "NUMBA_CACHE_DIR"), empty)
    os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={empty}"

    import nutpie
    import pymc as pm

    from ppl_devices import DevicePolicy
    from problems.sparse import sms_spam

    matrix, spam = sms_spam()
    commonest = np.argsort(-matrix.getnnz(0), kind="stable")[: options.columns]
    policy, shared = DevicePolicy("cpu"), {"draws": options.draws, "chains": 4, "seed": 0}
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=options.columns)
        logits = pm.Normal("intercept", 0, 5) + policy.sparse(matrix[:, commonest]) @ beta
        pm.Bernoulli("spam", logit_p=logits, observed=spam)

    def ours(found):
        found |= policy.sample(model, warmup=options.draws, progress=False, **shared).samples

    def theirs(found):
        compiled = nutpie.compile_pymc_model(model)
        trace = nutpie.sample(compiled, tune=options.draws, cores=1, progress_bar=False, **shared)
        found |= {name: trace.posterior[name] for name in ("beta", "intercept")}

    rates = {}
    for name, sampler in {"ours": ours, "nutpie": theirs}.items():
        samples = {}
        seconds = harness.seconds(functools.partial(sampler, samples))
        rates[name] = (seconds, nuts_runs.smallest_ess(samples) / seconds)
    harness.print_table(
        ["call to result", "seconds", "ESS per second", "times nutpie's"],
        [
            [name, f"{seconds:.1f}", f"{rate:.3g}", f"{rate / rates['nutpie'][1]:.2f}"]
            for name, (seconds, rate) in rates.items()
        ],
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("garch", "sparse"))
    parser.add_argument("--columns", type=int, default=SPAM_COLUMNS, help="the commonest words")
    parser.add_argument("--draws", type=int, default=1000, help="and as many of warm-up")
    options = parser.parse_args()
    harness.print_hardware()
    globals()[options.part](options)


if __name__ == "__main__":
    main()
