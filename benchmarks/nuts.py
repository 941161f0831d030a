"""`policy.sample` against Pyro, NumPyro and nutpie: smallest bulk ESS per second, call to result.

Each figure is from a new process on one core: 4 chains of 1,000 + 1,000 draws in float64. Ours is
run with an empty compile cache ("cold"), and then again ("warm").

Peers are slow, so they have time caps, and a figure that was scaled is marked with ~:
- NumPyro, stopped at its cap, is run again with one short chain. ESS and time shrink alike.
- Pyro, stopped at its cap, gives the time of a gradient. It adapts as NumPyro does, so it is
  credited with NumPyro's ESS and number of gradients.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from os import environ
from pathlib import Path

import harness
from problems.posteriors import NAMES

PEERS = ("pyro", "numpyro", "nutpie")
PYMC_TWINS = ("eight_schools", "radon", "diamonds")
CHAINS, LENGTH, SHORT_LENGTH = 4, 1000, 150
SECONDS_FOR_IMPORTS = 15
ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "JAX_PLATFORMS": "cpu",
}


def run(sampler, name, *, chains=CHAINS, length=LENGTH, cap=0, timeout=None, cache=None):
    script = Path(__file__).with_name("nuts_runs.py")
    command = [sys.executable, script, sampler, name, str(chains), str(length), str(cap)]
    env = environ | ONE_THREAD | ({"PPL_DEVICES_CACHE_DIR": cache} if cache else {})
    output = subprocess.check_output(command, env=env, text=True, timeout=timeout)
    return json.loads(output.splitlines()[-1])


def measure(name, options):
    with tempfile.TemporaryDirectory() as cache:
        found = {state: run("ours", name, cache=cache) for state in ("cold", "warm")}
    if {"numpyro", "pyro"} & set(options.peers) and find_spec("numpyro"):
        try:
            timeout = options.numpyro_cap + SECONDS_FOR_IMPORTS
            found["numpyro"] = run("numpyro", name, timeout=timeout)
        except subprocess.TimeoutExpired:
            short = run("numpyro", name, chains=1, length=SHORT_LENGTH)
            found["numpyro"] = short | {"scaled": True}
    if "pyro" in options.peers:
        found["pyro"] = run("pyro", name, cap=options.pyro_cap)
        if "seconds" not in found["pyro"] and "numpyro" not in found:
            print(f"{name}: Pyro was stopped at its cap, and scaling it needs NumPyro")
            del found["pyro"]
        elif each := found["pyro"].get("seconds_per_gradient"):
            twin = found["numpyro"]
            found["pyro"] |= {
                "ess": twin["ess"],
                "seconds": each * twin["gradients"],
                "scaled": True,
            }
    if "nutpie" in options.peers and name in PYMC_TWINS:
        found["nutpie"] = run("nutpie", name)
    return found


def rate(result):
    return result["ess"] / result["seconds"]


def shown(result):
    if result is None:
        return ""
    if result.get("scaled"):
        return f"~{rate(result):.3g}"
    return f"{rate(result):.0f} ({result['seconds']:.1f} s)"


def report(results):
    columns = ("warm", "cold", *PEERS)
    rows = [[name, *(shown(found.get(key)) for key in columns)] for name, found in results.items()]
    harness.print_table(["ESS per second", *columns], rows)
    rows = []
    for state in ("warm", "cold"):
        for peer in PEERS:
            ratios = [rate(r[state]) / rate(r[peer]) for r in results.values() if peer in r]
            if ratios:
                mean, least = statistics.geometric_mean(ratios), min(ratios)
                rows.append([f"{state} / {peer}", len(ratios), f"{mean:.1f}", f"{least:.1f}"])
    print()
    harness.print_table(["ratio", "models", "geometric mean", "least"], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="*", choices=NAMES, default=NAMES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--pyro-cap", type=float, default=4, help="seconds a model")
    parser.add_argument("--numpyro-cap", type=float, default=50, help="seconds a model")
    parser.add_argument("--keep", type=Path, help="a JSON file that gathers runs made in pieces")
    options = parser.parse_args()
    harness.print_hardware()
    options.peers = harness.installed(options.peers)
    results = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    for name in options.models:
        results[name] = results.get(name, {}) | measure(name, options)
        if options.keep:
            options.keep.write_text(json.dumps(results))
    report(results)


if __name__ == "__main__":
    main()
