"""The chains of a run that this process makes, and its way to the others'."""

import contextlib
import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import DisagreementError
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import rank_tolerance
from ppl_devices.core.torch_private import tree_flatten, tree_map, tree_unflatten
from ppl_devices.inference.sampling.engine import Options, TickEngine
from ppl_devices.models.batched import BatchedModel, Model
from ppl_devices.models.errors import ModelError
from ppl_devices.nuts.state import ChainState
from ppl_devices.nuts.stepper import Stepper
from ppl_devices.nuts.tick import Workspace
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.results.sample import ModelCall

T = TypeVar("T")


class Team:
    """Every rank has the whole model and its own chains. A rank that is alone has them all.

    Attributes:
        call: the model and data for the result to hold.
        is_trusted: false once a graph has proved unfaithful, and the model runs eagerly.
        has_company: whether other processes take part, and so Ctrl-C cannot return a result.
    """

    def __init__(
        self,
        model: BatchedModel,
        call: ModelCall | None,
        options: Options,
        chains: int,
        ranks: Ranks,
    ) -> None:
        self.model: Model = model
        self.call, self.options, self.ranks = call, options, ranks
        self.is_trusted, self.has_company = True, ranks.size > 1
        self._batched, self.shapes = model, model.density.layout.shapes
        first, end = (-(-chains * rank // ranks.size) for rank in (ranks.rank, ranks.rank + 1))
        self._own = slice(first, end)
        ranks.require_same("the model's latent sites", list(self.shapes.items()))

    def own(self, tree: T) -> T:
        """This rank's part of tensors with a leading chain axis."""
        return tree if self.ranks.size == 1 else tree_map(lambda x: x[self._own].clone(), tree)

    def whole(self, tree: T) -> T:
        """Undo `own`."""
        if self.ranks.size == 1:
            return tree
        leaves, structure = tree_flatten(tree)
        by_rank: Any = zip(*self.ranks.gather(leaves), strict=True)
        return tree_unflatten([torch.cat(parts) for parts in by_rank], structure)

    def least(self, count: int) -> int:
        return min(self.ranks.gather(count))

    @staticmethod
    def iterations(warmup: int, draws: int) -> int:
        """Runs that only stop sooner or later choose one engine, so one continues another."""
        return warmup + max(draws, warmup)

    def prepare(self, point: Tensor, iterations: int, *, is_trusted: bool = True) -> None:
        """Trace the model at `point`, and choose the engine."""
        model, options = self._batched, self.options
        point = point.to(model.density.start.dtype).to(model.density.placement.device)
        self._require_same_model(point)
        model.trace(point)
        if not is_trusted:
            self._distrust()
        chains = self._own.stop - self._own.start
        self._ticker = TickEngine(model, chains, options.compile, iterations, options.why_not)

    def stepper(self, state: ChainState, work: Workspace) -> tuple[Stepper, Engine]:
        stepper, engine = self._ticker.stepper(state, work)
        return stepper, slowest(self.ranks.gather((engine.kind, engine.reason)), engine.device)

    def confirms(self, state: ChainState) -> bool:
        """Whether the model itself has the chains' log densities. If not, it runs eagerly now."""
        self._require_same_model(state.position[0])
        if all(self.ranks.gather(self._batched.confirms(state.position, state.log_density))):
            return True
        self._distrust()
        return False

    def _distrust(self) -> None:
        self.is_trusted = False
        self._batched.distrust_graph()

    def _require_same_model(self, point: Tensor) -> None:
        if self.ranks.size == 1:
            return
        point, value = self.ranks.from_first(point.to(CPU)), math.nan
        with contextlib.suppress(ModelError):
            value = float(self._batched.check(point, "a point"))
        first, *others = self.ranks.gather(value)
        slack = rank_tolerance(point.dtype)
        for rank, other in enumerate(others, 1):
            are_invalid = math.isnan(first) and math.isnan(other)
            if not (are_invalid or math.isclose(first, other, rel_tol=slack, abs_tol=100 * slack)):
                raise DisagreementError(
                    f"The ranks have different models or data: at one point the log density is "
                    f"{first:.12g} on rank 0 and {other:.12g} on rank {rank}. With "
                    f"shard_chains=True every rank passes all of the data, so seed any that is "
                    f"generated. To give each rank its own rows, use shard_sites=."
                )


def slowest(engines: list[tuple[Any, str | None]], device: torch.device) -> Engine:
    """Of the ranks' kinds and reasons."""
    kind, reason = min(engines, key=lambda each: ("eager", "traced", "compiled").index(each[0]))
    return Engine(kind=kind, device=device, reason=reason)
