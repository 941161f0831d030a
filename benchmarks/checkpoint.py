"""What `checkpoint=` costs `sample`, against the same run without it.

python benchmarks/checkpoint.py [--device cuda] [--draws 200000]

Two wall times differ by more than the cost on a noisy machine, so the saves are also timed alone.
"""

import argparse
import statistics
import tempfile
import warnings
from functools import partial
from unittest import mock

import torch

from harness import best_of, print_hardware, print_table, seconds
from ppl_devices import DevicePolicy
from ppl_devices.checkpoint.folder import Folder
from problems.posteriors import load


def measure(policy: DevicePolicy, draws: int, every: float, rounds: int) -> list[object]:
    model, args, _ = load("radon")
    plain = partial(policy.sample, model, args, draws=draws, seed=0, progress=False)
    save, saves = Folder.save, []

    def timed_save(*arguments: object) -> None:
        saves.append(seconds(partial(save, *arguments)))

    def saving() -> None:
        saves.clear()
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(Folder, "save", timed_save):
            plain(checkpoint=folder, checkpoint_every=every)

    without, with_saves = best_of(rounds, plain, saving)
    third = max(1, len(saves) // 3)
    early, late = (1000 * statistics.median(part) for part in (saves[:third], saves[-third:]))
    costs = [f"{with_saves / without:.3f}", f"{sum(saves) / with_saves:.1%}"]
    return [draws, every, f"{without:.1f} s", len(saves), *costs, f"{early:.0f} and {late:.0f} ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--draws", type=int, default=200_000, help="of the longest run")
    options = parser.parse_args()
    policy = DevicePolicy(options.device)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print_hardware(policy.device)
    runs = [(1000, 30, 4), (options.draws, 30, 1), (options.draws // 4, 0.5, 1)]
    header = ["draws", "every", "without", "saves", "with / without", "in saves", "early, late"]
    print_table(header, [measure(policy, *run) for run in runs])


if __name__ == "__main__":
    main()
