"""A mode that has been found, and the standard errors of the Laplace approximation there."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.autograd import differentiating, without_autocast
from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import same_evaluation
from ppl_devices.inference.mode._objective import values_at, with_objective
from ppl_devices.models.density import Density
from ppl_devices.models.model import Model, as_model
from ppl_devices.optimize.objective import Objective
from ppl_devices.optimize.variance import variances
from ppl_devices.ranks.collectives import ALONE, join_ranks

_MOST_UNINDEXED_ERRORS = 1000


@dataclass(frozen=True, eq=False)
class Mode:
    """What a `MapResult` holds of its model."""

    density: Density
    position: Tensor
    log_prob: float
    use_differences: bool
    on_kink: tuple[str, ...]

    @property
    def model(self) -> Model | None:
        """`None` if ranks divide the data, lest one rank's rows be exported as the whole."""
        density = self.density
        if density.share is not None:
            return None
        return as_model(density.model, density.args, density.kwargs, density.placement)

    def standard_errors(self, name: str, index: Any) -> Tensor:
        if self.on_kink:
            raise InvalidValueError(
                f"The maximum is on a kink of the density in {quoted(self.on_kink)}, where it has "
                f"no curvature to give standard errors. Draw from the posterior instead."
            )
        density, position = self.density, self.position
        is_shared = density.share is not None
        joined = join_ranks(position.device, "standard_errors") if is_shared else nullcontext(ALONE)
        with joined as ranks, differentiating(), without_autocast():
            flat = position.detach().requires_grad_()
            values = values_at(density, flat, deterministic=name not in density.layout.slices)[name]
            places = _chosen_places(name, values.shape, index)
            ranks.require_same("the errors asked for", {"name": name, "index": places.tolist()})
            found = with_objective(
                density,
                ranks,
                lambda objective: self._variances(objective, name, values, places, flat),
                use_differences=self.use_differences,
            )
        return torch.tensor(found, dtype=position.dtype, device=CPU).sqrt().reshape(places.shape)

    def _variances(
        self, objective: Objective, name: str, values: Tensor, places: np.ndarray, flat: Tensor
    ) -> list[float]:
        """Of the entries of `values`, a function of `flat`, at `places`."""
        point = objective.at(self.position)
        if not same_evaluation(-point.loss, self.log_prob, flat.dtype):
            raise InvalidValueError(
                "The model or its data has changed since this fit. Run find_map again."
            )
        entries = values.reshape(-1)
        gradients = (_gradient(entries[place], flat) for place in places.reshape(-1).tolist())
        found = []
        for variance in variances(point, gradients):
            if not math.isfinite(variance):
                raise InvalidValueError(
                    f'The model does not determine "{name}": the log density is level along a '
                    f"direction in which it changes. Give it a proper prior."
                )
            found.append(variance)
        return found


def _chosen_places(name: str, shape: torch.Size, index: Any) -> np.ndarray:
    places = np.arange(shape.numel()).reshape(shape)
    if index is None:
        if places.size > _MOST_UNINDEXED_ERRORS:
            raise InvalidValueError(
                f'"{name}" has {places.size} entries, and each standard error costs a linear '
                f"solve. Choose some, as in standard_errors({name!r}, [0, 5]), or pass "
                f"slice(None) for all."
            )
        return places
    try:
        return np.asarray(places[index.cpu().numpy() if isinstance(index, Tensor) else index])
    except IndexError as error:
        raise InvalidValueError(
            f'Cannot index "{name}", of shape {tuple(shape)}, with {index!r}: {error}.'
        ) from error


def _gradient(entry: Tensor, flat: Tensor) -> Tensor:
    if not entry.requires_grad:
        return torch.zeros_like(flat)
    return torch.autograd.grad(entry, flat, retain_graph=True)[0]
