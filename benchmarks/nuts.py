"""`policy.sample` against NumPyro, nutpie and Pyro: the smallest bulk ESS per second, on one core.

The peers are at their best on Python 3.12 or later, which has the newest JAX and PyMC.

Each run is a new process with 4 chains in float64, and 1,000 draws of warm-up.
- Call to result: 1,000 draws, compiling included. Our cache is empty ("cold"), then warm.
- Long run: the extra ESS of a longer run, over its extra time.

A peer tries each of its metrics. The quicker counts from call to result, and the one with more ESS
for the cost of its steps makes the long run. Pyro is stopped at its cap and gives the time of a
gradient. It adapts as NumPyro does, so it is credited with NumPyro's ESS per gradient, marked ~.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path

import numpy as np

import harness
import nuts_scaling
from nuts_runs import Request, smallest_ess
from problems.posteriors import NAMES

PEERS = ("numpyro", "nutpie", "pyro")
SHORT, TRIAL, LONGEST = 1000, 6000, 150_000
OUR_SECONDS, PEER_SECONDS = 3.0, 1.0  # that we would take over a long run's extra gradients
SHORTEST_DIFFERENCE = 0.3  # of the short run's time; less would be lost in its noise
DENSE_COST = 1.25  # of a peer's step with its metric for correlations, over one without
ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "JAX_PLATFORMS": "cpu",
}


def run(sampler, request, cache=None, timeout=None):
    """`None` if it runs out of time."""
    script = Path(__file__).with_name("nuts_runs.py")
    with tempfile.TemporaryDirectory() as empty:
        caches = {"PPL_DEVICES_CACHE_DIR": cache or empty, "NUMBA_CACHE_DIR": empty}
        env = environ | ONE_THREAD | caches | {"PYTENSOR_FLAGS": f"base_compiledir={empty}"}
        draws = Path(empty, "draws.npy")
        command = [sys.executable, script, sampler, json.dumps(request), draws]
        try:
            output = subprocess.check_output(command, env=env, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return None
        found = json.loads(output.splitlines()[-1])
        return found | {"ess": smallest_ess({"": np.load(draws)})} if draws.exists() else found


def long_run(sampler, request, short, gradients, cache=None):
    """The rate over about so many more gradients than `short` took."""
    extra = min(LONGEST, max(SHORT, round(SHORT * gradients / short["gradients"])))
    long = run(sampler, request._replace(draws=SHORT + extra), cache)
    # Where compiling is timed apart, its noise is kept out of the difference.
    before, after = (each["seconds"] - each.get("compiling", 0) for each in (short, long))
    if after - before < SHORTEST_DIFFERENCE * before and extra < LONGEST:
        return long_run(sampler, request, short, 6 * gradients, cache)
    return (long["ess"] - short["ess"]) / (after - before)


def measure_ours(request):
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (run("ours", request, cache) for _ in range(2))
        trial = run("ours", request._replace(draws=TRIAL), cache)
        pace = (trial["gradients"] - warm["gradients"]) / max(
            0.05, trial["seconds"] - warm["seconds"]
        )
        long = long_run("ours", request, warm, OUR_SECONDS * pace, cache)
    return {"cold": cold, "warm": warm | {"long": long, "pace": pace}}


def measure_peer(peer, request, pace, cap):
    runs = {dense: run(peer, request._replace(dense=dense), timeout=cap) for dense in (False, True)}
    if not (runs := {dense: found for dense, found in runs.items() if found}):
        return None
    dense = max(runs, key=lambda key: runs[key]["ess"] / runs[key]["gradients"] / DENSE_COST**key)
    long = long_run(peer, request._replace(dense=dense), runs[dense], PEER_SECONDS * pace)
    return max(runs.values(), key=rate) | {"long": long, "dense": dense}


def measure(request, found, options):
    """Adds to what an earlier piece of the benchmark has `found`."""
    found = found | measure_ours(request)
    for peer in ("numpyro", "nutpie"):
        if peer in options.peers:
            found[peer] = measure_peer(peer, request, found["warm"]["pace"], options.cap)
    if "pyro" in options.peers and (twin := found.get("numpyro")):
        found["pyro"] = run("pyro", request._replace(cap=options.pyro_cap))
        if each := found["pyro"].get("seconds_per_gradient"):
            # Warm-up is taken to need no more gradients than sampling, which is generous.
            found["pyro"] = {
                "ess": twin["ess"],
                "seconds": each * 2 * twin["gradients"],
                "mark": "~",
            }
    return {key: value for key, value in found.items() if value}


def rate(result):
    return result["ess"] / result["seconds"]


def long_rate(result):
    return result["long"]


def report(title, results, ours, peers, figure):
    def shown(result):
        return (
            "" if result is None else f"{result.get('mark', '')}{float(f'{figure(result):.3g}'):,g}"
        )

    columns = (*ours, *peers)
    rows = [[name, *(shown(found.get(key)) for key in columns)] for name, found in results.items()]
    harness.print_table([title, *columns], rows)
    for state in ours:
        for peer in peers:
            ratios = [figure(r[state]) / figure(r[peer]) for r in results.values() if peer in r]
            if ratios and min(ratios) > 0:
                mean, least = statistics.geometric_mean(ratios), min(ratios)
                print(f"{state} / {peer}: mean {mean:.1f} of {len(ratios)}, least {least:.1f}")
    print()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="*", default=NAMES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--pymc", action="store_true", help="give us nutpie's own PyMC models")
    parser.add_argument("--scaling", action="store_true", help="many chains, threads and memory")
    parser.add_argument("--cap", type=float, default=150, help="seconds for a peer's short run")
    parser.add_argument("--pyro-cap", type=float, default=3, help="seconds a model")
    parser.add_argument("--keep", type=Path, help="a JSON file that gathers runs made in pieces")
    options = parser.parse_args()
    harness.print_hardware()
    if options.scaling:
        return nuts_scaling.main()
    options.peers = harness.installed(options.peers)
    results = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    for name in options.models:
        results[name] = measure(Request(name, pymc=options.pymc), results.get(name, {}), options)
        if options.keep:
            options.keep.write_text(json.dumps(results))
    report("call to result", results, ("warm", "cold"), PEERS, rate)
    report("long run", results, ("warm",), ("numpyro", "nutpie"), long_rate)


if __name__ == "__main__":
    main()
