"""Two ways in which an autoguide fits the wrong thing without a word from Pyro."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor

from ppl_devices.core.errors import warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.threads import replaced_in_this_thread
from ppl_devices.transfer.adapters import as_leaf_like
from ppl_devices.transfer.pyro_private import CHOOSE_ROWS
from ppl_devices.transfer.python_state import PythonState
from ppl_devices.transfer.torch_adapters import swap_contents


def separate_from_priors(parameters: Iterable[Tensor], python: PythonState) -> None:
    """Give the autoguides' own parameters their own memory.

    One that starts at a prior's mean can be a view of it, and training would move the prior too.
    """
    guides = (each for each in python.modules if isinstance(each, AutoGuide | AutoMessenger))
    own = {
        x for guide in guides for k, x in guide.named_parameters() if k.endswith("_unconstrained")
    }
    for parameter in own.intersection(parameters):
        data = parameter.detach().clone(memory_format=torch.contiguous_format)
        twin = as_leaf_like(data, parameter)
        twin.grad = parameter.grad
        swap_contents(parameter, twin)  # With `.data`, the two would still count writes together.


@contextmanager
def warning_of_other_rows(search: Callable[[], PythonState]) -> Iterator[None]:
    """Goes around a step. Pyro replaces the rows that a model's plate is told with the guide's."""
    choose, told = getattr(SubsampleMessenger, CHOOSE_ROWS), {}

    def noting(name: str, size: int, count: int | None, rows: object, *rest: object) -> Any:
        found = choose(name, size, count, rows, *rest)
        if isinstance(rows, Tensor | np.ndarray) and found[2] is not rows:
            told[name] = size, rows, found[2]
        return found

    with replaced_in_this_thread(SubsampleMessenger, CHOOSE_ROWS, noting):
        yield
    guides = [each for each in search().modules if isinstance(each, AutoGuide)] if told else []
    for name, (size, given, chosen) in told.items():
        rows, chosen = (torch.as_tensor(each, device=CPU) for each in (given, chosen))
        owner = next((each for each in guides if name in getattr(each, "plates", ())), None)
        if owner is None or torch.equal(rows, chosen):
            continue
        # A plate may be given data, only for its length. The guide is then right if it takes all
        # the rows, or is told which to take.
        is_indices = rows.dim() == 1 and not rows.is_floating_point()
        is_indices = is_indices and len(rows.unique()) == len(rows)
        if is_indices or (len(rows) < size and owner.create_plates is None):
            warn(
                f'The model is told the rows of the plate "{name}", and the guide chooses others, '
                "so the latents in that plate are fitted to the wrong data. Give the guide "
                "create_plates=, a function of the model's arguments that returns "
                f'pyro.plate("{name}", {size}, subsample=rows).'
            )
