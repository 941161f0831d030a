"""`find_map` on `clicks`, on one rank and on two, each of one thread, under torchrun on loopback.

    python benchmarks/distributed.py
    python benchmarks/distributed.py --rows 100000 --ranks 4

Each rank reads only its own rows from a file. "Search" is the optimisation; "call" adds reading the
model and comparing the ranks, which take as long on any number of them. The fits take turns, and
the quickest of each is shown. Traffic is what the kernel counts on the loopback interface during
the search, so keep that interface quiet.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse as sp

import harness
from problems import sparse as problems

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TARGET = 1.5


def own_rows(folder, rank, size):
    def read(name, start, stop):
        path = folder / f"{name}.npy"
        stored = np.load(path, mmap_mode="r")
        return np.fromfile(
            path, stored.dtype, stop - start, offset=stored.offset + start * stored.itemsize
        )

    rows, columns = np.load(folder / "shape.npy").tolist()
    start, stop = rows * rank // size, rows * (rank + 1) // size
    indptr = read("indptr", start, stop + 1)
    first, last = int(indptr[0]), int(indptr[-1])
    parts = read("data", first, last), read("indices", first, last), indptr - first
    return sp.csr_matrix(parts, (stop - start, columns)), read("y", start, stop)


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)[LOOPBACK].bytes_sent


def exchange_seconds(length):
    """The time for which an evaluation waits for the network: an order out, an answer back."""
    import torch

    from ppl_devices.ranks.collectives import join_ranks

    header, vector = torch.zeros(8, dtype=torch.int64), torch.zeros(length, dtype=torch.float64)
    with join_ranks(torch.device("cpu"), "the benchmark") as ranks:

        def exchange():
            ranks.broadcast(header)
            ranks.sum_to_first(ranks.broadcast(vector))

        return float(np.median([harness.seconds(exchange) for _ in range(100)]))


def work(folder):
    import pymc as pm

    from ppl_devices import DevicePolicy

    # Imports are not part of the figures.
    from ppl_devices.inference.mode import find_map
    from ppl_devices.models.pymc import model as pymc_model  # noqa: F401
    from ppl_devices.optimize.derivatives import Autograd

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    figures = {"exchanges": 0}
    solve = find_map.with_objective

    def measured_solve(density, *arguments, **options):
        start, sent = time.perf_counter(), loopback_bytes()
        result = solve(density, *arguments, **options)
        figures.update(search=time.perf_counter() - start, traffic=loopback_bytes() - sent)
        figures["matrix"] = sum(
            part.nbytes for csr, _ in density._builder.kernels.values() for part in csr[:3]
        )
        return result

    def counted(method):
        def call(*arguments):
            figures["exchanges"] += 1
            return method(*arguments)

        return call

    find_map.with_objective = measured_solve
    for name in ("__init__", "gradient", "curvature", "sketch"):
        setattr(Autograd, name, counted(getattr(Autograd, name)))

    policy, before = DevicePolicy("cpu"), harness.peak_memory()
    matrix, y = own_rows(folder, rank, size)
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=matrix.shape[1])
        pm.Bernoulli("y", logit_p=policy.sparse(matrix) @ beta, observed=y)
    # This also brings the ranks together, so that no rank's imports are timed.
    figures["waits"] = [exchange_seconds(length) for length in (1, matrix.shape[1])]
    start = time.perf_counter()
    best = policy.find_map(model, shard_sites=["y"], progress=False)
    figures.update(call=time.perf_counter() - start, peak=harness.peak_memory() - before)
    if not best.converged:
        raise RuntimeError(best.message)
    np.save(folder / f"beta-{size}-{rank}", best.values["beta"].numpy())
    (folder / f"{rank}.json").write_text(json.dumps(figures | {"evaluations": best.evaluations}))


def fit(folder, size):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    env = os.environ | threads | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    subprocess.run([*torchrun, __file__, "--work", str(folder)], env=env, check=True)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    figures = ranks[0] | {key: max(each[key] for each in ranks) for key in ("matrix", "peak")}
    print(size, figures, file=sys.stderr)
    return figures


def report(one, many, size, difference):
    rows = [
        (label, f"{one[key] / unit:.{digits}f}", f"{many[key] / unit:.{digits}f}", f"{ratio:.2f}")
        for label, key, unit, digits in (
            ("search, seconds", "search", 1, 2),
            ("call, seconds", "call", 1, 2),
            ("a rank's matrix, MB", "matrix", 1e6, 0),
            ("a rank's peak beyond its imports, MB", "peak", 1e6, 0),
            ("evaluations", "evaluations", 1, 0),
        )
        for ratio in [one[key] / many[key]]
    ]
    harness.print_table(("clicks", "1 rank", f"{size} ranks", "ratio"), rows)
    print(f"\nOn two ranks, the search should be at least {TARGET} times as fast as on one.\n")
    small, large = many["waits"]
    traffic = [
        ("largest difference between the optima", f"{difference:.0e}"),
        ("exchanges", many["exchanges"]),
        ("traffic, MB an exchange", f"{many['traffic'] / many['exchanges'] / 1e6:.2f}"),
        ("traffic, MB an evaluation", f"{many['traffic'] / many['evaluations'] / 1e6:.2f}"),
        ("an exchange of one number, ms", f"{1e3 * small:.2f}"),
        ("an exchange of all coefficients, ms", f"{1e3 * large:.2f}"),
        ("one rank's work, ms an evaluation", f"{1e3 * one['search'] / one['evaluations']:.0f}"),
    ]
    harness.print_table((f"on {size} ranks", ""), traffic)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.ranks < 2 or options.rounds < 1 or options.rows < options.ranks:
        parser.error("needs at least two ranks, one round, and a row for each rank")
    harness.print_hardware()
    matrix, y = problems.clicks(options.rows)
    arrays = {part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), (1, options.ranks)
        for part, array in (arrays | {"y": y}).items():
            np.save(folder / part, array)
        rounds = [[fit(folder, size) for size in sizes] for _ in range(options.rounds)]
        optima = np.stack([np.load(path) for path in folder.glob("beta-*")])
    one, many = (min(runs, key=lambda run: run["search"]) for runs in zip(*rounds, strict=True))
    report(one, many, options.ranks, np.ptp(optima, axis=0).max())


if __name__ == "__main__":
    work(Path(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
