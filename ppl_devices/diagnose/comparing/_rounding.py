"""How far rounding can move a computation's results, found by making rounding errors on purpose.

This is Monte Carlo arithmetic (Parker, 1997). The computation runs several times in float64, and
each operation's result is disturbed by a few times what a kernel of the working precision could do
to it. Cancellation and ill conditioning then show in the spread of the results.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ppl_devices.diagnose.comparing._disturbed import Disturbed, eps_of, finite

Results = dict[str, Tensor]
"""Everything that a run gave, by a name for the user, on the CPU and in the order computed."""

_TRIALS = 12
_MARGIN = 2


def tolerances(
    run: Callable[[], Results], reference: Results, dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    """How far apart two sound runs in `dtype` may be, in estimates that grow with each trial.

    `run` gives `reference`, in float64.
    """
    info = torch.finfo(dtype)
    underflow = info.tiny * (info.eps if dtype is torch.float16 else 1)  # Others may flush to zero.
    floors = {
        name: _MARGIN * info.eps * finite(value.double()).abs() + underflow
        for name, value in reference.items()
        if value.is_floating_point()
    }
    yield floors
    # A trial may fail or give NaN, as a nearly singular Cholesky factorisation would. If that
    # leaves an entry unknown, smaller disturbances are tried, and their effect is scaled up.
    spread = {name: torch.where(reference[name].isfinite(), torch.nan, 0.0) for name in floors}
    for tried in dict.fromkeys((dtype, torch.float64)):
        scale = _MARGIN * eps_of(dtype) / eps_of(tried)
        for found in _trials(run, tried):
            for name in floors.keys() & found.keys():
                if found[name].shape == reference[name].shape:
                    error = (found[name].double() - reference[name]).abs()
                    spread[name] = spread[name].fmax(
                        scale * error.where(error.isfinite(), torch.nan)
                    )
            yield {name: floor + finite(spread[name]) for name, floor in floors.items()}
        if not any(each.isnan().any() for each in spread.values()):
            return


def _trials(run: Callable[[], Results], dtype: torch.dtype) -> Iterator[Results]:
    for trial in range(_TRIALS):
        try:
            with Disturbed(dtype, trial):
                found = run()
        except (RuntimeError, ValueError, AssertionError):
            continue  # The run has worked undisturbed, so this is the disturbance's doing.
        yield found
