"""Two sums that differ between devices: one by rounding, one by a bug. Needs an accelerator."""

import torch

from ppl_devices import DevicePolicy

policy = DevicePolicy("auto")
torch.manual_seed(0)
values = torch.randn(300, 300)


def reordered(x: torch.Tensor) -> torch.Tensor:
    return x.sum(0) if x.is_cpu else x.flip(0).sum(0)


def drops_a_row(x: torch.Tensor) -> torch.Tensor:
    if not x.is_cpu:
        x = x[:-1]
    return x.sum()


for function in (reordered, drops_a_row):
    print(policy.compare(function, args=(values,)), end="\n\n")
