"""`pm.find_MAP` on a 1,000,000 x 1,000,000 regression, which dense would take 7.28 TiB.

Each fit has a process of its own, so that its peak memory includes the imports. The target is
1.2 GiB. The peer is the same model on PyTensor's own sparse type.

    python benchmarks/sparse_million.py
"""

import json
import sys
import time

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

from harness import in_new_process, peak_memory, print_hardware, print_table
from problems.sparse import million

MEMORY_TARGET = 1.2 * 2**30
ERROR_TARGET = 1e-4


def closed_form(matrix: sp.csr_matrix, response: np.ndarray) -> np.ndarray:
    """The mode under unit normal priors and noise. An empty column's coefficient stays at 0."""
    used = np.unique(matrix.indices)
    design = matrix[:, used].astype(float)
    mode = np.zeros(matrix.shape[1])
    mode[used] = spsolve((design.T @ design + sp.identity(len(used))).tocsc(), design.T @ response)
    return mode


def fit(library: str) -> dict[str, float]:
    import pymc as pm

    matrix, response = million()
    if library == "ppl_devices":
        from ppl_devices import DevicePolicy
        from ppl_devices.sparse import structured_dot

        hold = DevicePolicy("cpu").sparse
    else:
        from pytensor.sparse import as_sparse_variable as hold
        from pytensor.sparse import structured_dot

    start = time.perf_counter()
    with pm.Model():
        x = pm.Normal("x", shape=(matrix.shape[1], 1))
        pm.Normal("y", structured_dot(hold(matrix), x), observed=response[:, None])
        # By default L-BFGS stops at a relative change in a sum of a million terms, 2e-3 short.
        best = pm.find_MAP(progressbar=False, options={"ftol": 1e-15})["x"]
    measured = {"seconds": time.perf_counter() - start, "bytes": peak_memory()}
    return measured | {"error": float(abs(best[:, 0] - closed_form(matrix, response)).max())}


def main() -> None:
    print_hardware()
    libraries = ("ppl_devices", "pytensor.sparse")
    for library in libraries:  # fills the compiler's cache
        in_new_process(__file__, library)
    ours, peer = results = [in_new_process(__file__, library) for library in libraries]
    rows = [
        (name, f"{r['bytes'] / 2**30:.2f} GiB", f"{r['error']:.1e}", f"{r['seconds']:.1f} s")
        for name, r in zip(libraries, results, strict=True)
    ]
    ratios = [f"{ours[key] / peer[key]:.2f}" for key in ("bytes", "seconds")]
    rows.append(("ratio", ratios[0], "", ratios[1]))
    rows.append(("target", f"{MEMORY_TARGET / 2**30:.2f} GiB", f"{ERROR_TARGET:.1e}", ""))
    print_table(("matrix", "peak memory", "largest error", "time"), rows)
    if not (ours["bytes"] < MEMORY_TARGET and ours["error"] < ERROR_TARGET):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(fit(sys.argv[1])))
    else:
        main()
