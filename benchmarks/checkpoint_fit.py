"""What `checkpoint=` adds to `policy.fit`, early and late in a run.

    python benchmarks/checkpoint_fit.py [--seconds 15] [--every 2] [--device cpu]

The time spent in saves is measured inside one run, since two runs differ by more than it. Saves are
made more often than by default, to have several; the last column is for one every 30 seconds.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

from harness import print_hardware, print_table, seconds
from ppl_devices import DevicePolicy
from ppl_devices.inference.fitting._checkpoint import FitCheckpoint
from svi import pyro_problem

DEFAULT_EVERY = 30.0


def fit(policy: DevicePolicy, name: str, steps: int, **options: Any) -> float:
    model, guide, calls, optim = pyro_problem(name)
    options |= {"args": calls[0]} if len(calls) == 1 else {"batches": calls}
    return seconds(
        lambda: policy.fit(model, guide, steps=steps, optim=optim, progress=False, **options)
    )


def row(policy: DevicePolicy, name: str, length: float, every: float) -> list[str]:
    fit(policy, name, 10)  # Fills the compiler's cache.
    trial = 500 if name == "vae" else 50_000
    steps = int(trial * length / max(0.1, fit(policy, name, trial) - fit(policy, name, 10)))
    saves, save = [], FitCheckpoint.save

    def timed_save(self: FitCheckpoint, result: Any, **options: bool) -> None:
        start = time.perf_counter()
        save(self, result, **options)
        saves.append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        options = {"checkpoint": folder, "checkpoint_every": every, "seed": 0}
        with mock.patch.object(FitCheckpoint, "save", timed_save):
            whole = fit(policy, name, steps, **options)
        again = fit(policy, name, steps, **options)
    first, *later = saves
    later = later or saves
    early, late = later[: max(1, len(later) // 2)], later[len(later) // 2 :]
    times = first, statistics.median(early), statistics.median(late)
    return [
        name,
        f"{steps:,}",
        *(f"{1000 * each:.0f} ms" for each in times),
        f"{again:.2f} s",
        f"{sum(saves) / (whole - sum(saves)):.1%}",
        f"{max(later) / DEFAULT_EVERY:.2%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15.0)
    parser.add_argument("--every", type=float, default=2.0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    policy = DevicePolicy(options.device, compile=True)
    print_hardware(policy.device)
    header = ["model", "steps", "first save", "early saves", "late saves", "finished, again"]
    header += [f"added, every {options.every:g} s", "slowest later save / 30 s"]
    names = ("eight_schools", "radon", "vae")
    print_table(header, [row(policy, name, options.seconds, options.every) for name in names])


if __name__ == "__main__":
    main()
