"""`lstsq` on a tall float16 matrix against torch on the promoted copy, and `chunked`'s overhead.

python benchmarks/guards.py
"""

import numpy as np
import scipy.linalg
import torch

import harness
from ppl_devices import DevicePolicy

ROWS, COLUMNS, CALLS = 2_000_000, 64, 2000


def tall_problem() -> tuple[torch.Tensor, torch.Tensor]:
    """Made in pieces, so that making it leaves no peak above what it holds."""
    torch.manual_seed(0)
    a, b = (torch.empty(ROWS, width, dtype=torch.float16) for width in (COLUMNS, 1))
    scales, truth = torch.logspace(-1, 1, COLUMNS), torch.randn(COLUMNS, 1)
    for rows, targets in zip(a.split(1000), b.split(1000), strict=True):
        rows.copy_(torch.randn(rows.shape) * scales)
        targets.copy_(rows.float() @ truth + torch.randn(targets.shape))
    return a, b


def least_squares(policy: DevicePolicy) -> list[tuple[str, str, str]]:
    a, b = tall_problem()
    before = harness.peak_memory()
    solution = policy.lstsq(a, b).cpu().numpy()
    rows = [
        (
            "lstsq: host memory beyond its inputs",
            f"{(harness.peak_memory() - before) / 1e6:.0f} MB",
            "128 MB",
        )
    ]

    a, b = policy.move((a, b))
    promoted = a.float(), b.float()
    ours, peer = harness.best_of(
        2, lambda: policy.lstsq(a, b).cpu(), lambda: torch.linalg.lstsq(*promoted).solution.cpu()
    )
    ratio = f"{ours / peer:.2f} ({ours:.2f} s against {peer:.2f} s)"
    rows.append(("lstsq: time, against torch on the promoted copy", ratio, "1.5"))

    promoted = None
    exact = scipy.linalg.lstsq(a.cpu().double().numpy(), b.cpu().double().numpy())[0]
    error = np.abs(solution / exact - 1).max()
    rows.append(
        ("lstsq: largest relative error, against SciPy", f"{error:.1e}", "float16: 4.9e-04")
    )
    return rows


def chunking(policy: DevicePolicy) -> list[tuple[str, str, str]]:
    x, layer = torch.ones(8, 8, device=policy.device), torch.nn.Linear(8, 8).to(policy.device)
    rows = []
    for name, fn, args in (("function of two tensors", torch.add, (x, x)), ("module", layer, (x,))):
        guarded, bare = harness.best_of(
            5, *(repeated(each, args) for each in (policy.chunked(fn), fn))
        )
        added = f"{(guarded - bare) / CALLS * 1e6:.0f} us"
        rows.append((f"chunked: added to an unsplit call of a {name}", added, "50 us"))
    return rows


def repeated(fn, args):
    def calls() -> None:
        for _ in range(CALLS):
            fn(*args)

    return calls


def main() -> None:
    policy = DevicePolicy("auto")
    harness.print_hardware(policy.device)
    harness.print_table(("measure", "found", "target"), least_squares(policy) + chunking(policy))


if __name__ == "__main__":
    main()
