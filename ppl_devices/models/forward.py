"""What `predict` and the export ask of a model, whichever library it is written in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ppl_devices.core.available import room_on
from ppl_devices.core.placement import CPU
from ppl_devices.models.sites import Sites

if TYPE_CHECKING:
    from ppl_devices.models.model import Model

Draws = Mapping[str, Tensor]
Key = TypeVar("Key", bound=Hashable)
# A kind and a site. The kind is "deterministic", "likelihood" (pointwise), "prior" or "joint".
Quantity = tuple[str, str]
LOG_JOINT: Quantity = ("joint", "")


class Prediction(NamedTuple):
    """What a prediction does otherwise than by default, as patterns of site names."""

    redraw: tuple[str, ...] = ()  # see `Site.redrawn`
    given: tuple[str, ...] = ()  # see `Site.given`


class Binding(NamedTuple):
    """How a model is to be bound."""

    scope: ExitStack  # When it closes, whatever the runs have changed is put back.
    seed: int
    memory_limit: int | None = None
    # Whether to run the model where it or its tensors are, and not at `Model.placement`.
    stays: bool = False
    # For a prediction, which needs no observed data. Otherwise the data is scored.
    prediction: Prediction | None = None
    is_prior: bool = False  # If not, the model's parameters are expected to have been fitted.


class Evaluation(NamedTuple):
    """What the draws determine.

    Attributes:
        values: on the CPU, with a leading axis of draws.
        left_out: why each of the others that were asked for is absent.
        data: the observed values that no draw changes, without that axis.
        summed: the discrete sites that the likelihood sums over.
    """

    values: Mapping[Quantity, Tensor]
    left_out: Mapping[Quantity, str]
    data: dict[str, Tensor]
    summed: Collection[str] = ()

    def of(self, kind: str) -> dict[str, Tensor]:
        return {name: value for (own, name), value in self.values.items() if own == kind}

    def why_not(self, kind: str) -> dict[str, str]:
        return {name: reason for (own, name), reason in self.left_out.items() if own == kind}


class DrawStream(ABC, Generic[Key]):
    """The results of `count` draws, made block by block so that they need not all be held.

    Attributes:
        first: the result of a trial at the first draw, which shows the shapes and dtypes.
    """

    count: int
    first: dict[Key, Tensor]
    device: torch.device
    memory_limit: int | None

    @abstractmethod
    def run(self, consume: Callable[[slice, dict[Key, Tensor]], None]) -> None:
        """Hand over each block's rows and CPU tensors, in order; the same at every call."""

    def gather(self, remedy: str) -> dict[Key, Tensor]:
        """Every draw's result, on the CPU. `remedy` is for results that the host cannot hold."""
        nbytes = self.count * sum(value.nbytes for value in self.first.values())
        room_on(CPU).require(nbytes, f"Keeping the results of {self.count:,} draws", remedy)
        results = {
            key: torch.empty((self.count, *value.shape), dtype=value.dtype, device=CPU)
            for key, value in self.first.items()
        }

        def store(rows: slice, values: dict[Key, Tensor]) -> None:
            for key, result in results.items():
                result[rows] = values[key]

        if results:
            self.run(store)
        return results


class BoundModel(Protocol):
    """A model whose sites are known. Its methods take `count` draws along the first axis."""

    model: Model
    sites: Sites  # in the model's order
    data: Mapping[str, Tensor]  # the observed values
    arguments: Mapping[str, Any]  # its other inputs, by name

    def rebind(self, draws: Draws, prediction: Prediction) -> BoundModel:
        """The same model as it would be bound for `prediction`."""

    def forward(
        self,
        draws: Draws,
        count: int,
        names: Collection[str],
        seed: int,
        fitted: Model | None = None,
    ) -> DrawStream[str]:
        """The sites in `names`, with those that `draws` does not fix drawn from the model.

        Args:
            fitted: the model with the data that the draws come from, to infer what was summed out.
        """

    def evaluate(self, draws: Draws, count: int, kinds: Collection[str]) -> Evaluation:
        """Each `Quantity` of these kinds, in one pass over the draws."""
