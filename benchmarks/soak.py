"""100 rounds of move, sample, fit and find_map: does memory stay flat, and global state as it was?

python benchmarks/soak.py [--rounds 100]
"""

import argparse

import torch

from harness import print_hardware, print_table
from ppl_devices import DevicePolicy
from tests import rounds, simdevice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    count = parser.parse_args().rounds
    on_cuda = torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_cuda else simdevice.install()
    print_hardware(device)
    cases = {
        f"{device}, new data in each round": (DevicePolicy(device, compile=on_cuda), False),
        # Inductor would take ten seconds for each new shape.
        f"{device}, new shapes too": (DevicePolicy(device, compile=False), True),
        "cpu, compiled, new shapes too": (DevicePolicy("cpu", compile=True), True),
    }
    every, anything_changed = max(1, count // 5), False
    for title, (policy, shapes) in cases.items():
        footprints, changes = rounds.soak(policy, count, changing_shapes=shapes, every=every)
        print(title)
        print_table(
            ["after round", *footprints[every]],
            [[n, *(f"{x:,}" for x in held.values())] for n, held in footprints.items()],
        )
        print(f"Global state changed: {', '.join(changes) or 'none'}\n", flush=True)
        anything_changed |= bool(changes)
    raise SystemExit(anything_changed)


if __name__ == "__main__":
    main()
