"""Runners that spread their work over ranks.

The driver calls them on rank 0 only. A method named `_on_...` is a request that every rank answers.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ppl_devices.checkpoint.results import as_dict, from_dict
from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import DisagreementError, InvalidValueError
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import same_on_two_ranks
from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.density import Density
from ppl_devices.models.errors import ModelError, is_rejection
from ppl_devices.models.shards import confirm_shares
from ppl_devices.nuts.block import Block
from ppl_devices.nuts.chains import Advance
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState, on_host
from ppl_devices.nuts.stepper import EagerStepper, Stepper
from ppl_devices.nuts.tick import Workspace
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.ranks.serve import Leader, serve

T = TypeVar("T")


class _Shards(Runner):
    """What both ways of sharding share."""

    survives_ctrl_c = False
    leader: Leader
    _ranks: Ranks
    _largest_sum: Tensor

    def serve(self, task: Callable[[], T]) -> T:
        """Run `task` on rank 0, and answer its requests. Every rank gets what it returns."""

        def lead(leader: Leader) -> T:
            self.leader = leader
            return task()

        names = (name for name in dir(self) if name.startswith("_on_"))
        handlers = {name.removeprefix("_on_"): getattr(self, name) for name in names}
        return serve(self._ranks, handlers, lead, like=self._largest_sum)

    def prepare(
        self, point: Tensor, iterations: int, is_trusted: bool = True, began_as: str | None = None
    ) -> None:
        self.leader.gather("prepare", point, iterations, is_trusted, began_as)

    def confirms(self, positions: Tensor, log_density: Tensor) -> bool:
        if all(self.leader.gather("confirm", positions, log_density)):
            return True
        self.leader.gather("distrust")
        return False

    def _on_distrust(self) -> None:
        self._distrust()

    def _slowest(self, engines: Sequence[tuple[Any, str | None]]) -> Engine:
        """Of the ranks' kinds and reasons."""
        order = ("eager", "traced", "compiled")
        kind, reason = min(engines, key=lambda each: order.index(each[0]))
        return Engine(kind=kind, device=self.device, reason=reason)


class ChainShards(_Shards):
    """Every rank has the whole model, and makes each block's draws for its own chains."""

    def __init__(
        self,
        model: BatchedModel,
        options: RunOptions,
        chains: int,
        why_moved: str | None,
        ranks: Ranks,
    ) -> None:
        if chains < ranks.size:
            raise InvalidValueError(
                f"shard_chains=True needs a chain for each of the {ranks.size} ranks, and there "
                f"are {chains}. Run more chains, or start fewer ranks."
            )
        ranks.require_same("the model's latent sites", list(model.density.layout.shapes.items()))
        first, end = (-(-chains * rank // ranks.size) for rank in (ranks.rank, ranks.rank + 1))
        super().__init__(model, options, end - first, why_moved)
        self._ranks, self._own, self._all_chains = ranks, slice(first, end), chains
        self._largest_sum = torch.zeros(0, device=CPU)
        self._watch: Callable[[int], None] = lambda finished: None

    def begin(self, state: ChainState, settings: Settings) -> int:
        answers = self.leader.gather("begin", _plain(state), as_dict(settings))
        lengths, engines = zip(*answers, strict=True)
        self.engine = self._slowest(engines)
        return min(lengths)

    def run_block(
        self, state: ChainState, draws: int, *, watch: Callable[[int], None], **options: Any
    ) -> Advance:
        self._watch = watch
        answers = self.leader.gather("block", _plain(state), draws, options)
        changes, blocks, engines = zip(*answers, strict=True)
        self.engine = self._slowest(engines)
        state = from_dict(ChainState, as_dict(state) | _joined(changes))
        return Advance(state, from_dict(Block, _joined(blocks)))

    def site_values(
        self, positions: Tensor, first: int, device_bytes: float = 0
    ) -> dict[str, Tensor]:
        if len(positions) != self._all_chains:
            return super().site_values(positions, first, device_bytes)
        return _joined(self.leader.gather("site_values", positions, first))

    def _on_prepare(self, point: Tensor, *arguments: Any) -> None:
        self._require_same_model(point.to(self._batched.density.start.dtype))
        Runner.prepare(self, point, *arguments)

    def _on_begin(self, state: object, settings: object) -> tuple[object, ...]:
        length = Runner.begin(self, self._own_state(state), from_dict(Settings, settings))
        return length, (self.engine.kind, self.engine.reason)

    def _on_block(self, state: object, draws: int, options: dict[str, Any]) -> tuple[object, ...]:
        def watch(finished: int) -> None:
            self._ranks.check()
            self._watch(finished)

        before = self._own_state(state)
        after, block, _ = Runner.run_block(self, before, draws, watch=watch, **options)
        fields = zip(ChainState._fields, before, after, strict=True)
        changes = {name: as_dict(new) for name, old, new in fields if new is not old}
        return changes, as_dict(block), (self.engine.kind, self.engine.reason)

    def _on_site_values(self, positions: Tensor, first: int) -> dict[str, Tensor]:
        return Runner.site_values(self, positions[self._own], first)

    def _on_confirm(self, positions: Tensor, log_density: Tensor) -> bool:
        self._require_same_model(positions[0])
        return self._is_faithful(positions[self._own], log_density[self._own])

    def _finished_by_all(self, finished: int) -> int:
        return min(self._ranks.gather(finished))

    def _own_state(self, plain: object) -> ChainState:
        """What all chains share, such as one metric, has a single row and is kept whole."""
        state = from_dict(ChainState, plain)
        return tree_map(lambda x: x[self._own] if len(x) == self._all_chains else x, state)

    def _require_same_model(self, point: Tensor) -> None:
        value = math.nan
        with contextlib.suppress(ModelError):
            value = float(self._batched.check(point, "a point"))
        first, *others = self._ranks.gather(value)
        for rank, other in enumerate(others, 1):
            if not same_on_two_ranks(first, other, point.dtype):
                raise DisagreementError(
                    f"The ranks have different models or data: at one point the log density is "
                    f"{first:.12g} on rank 0 and {other:.12g} on rank {rank}. With "
                    f"shard_chains=True every rank passes all of the data, so seed any that is "
                    f"generated. To give each rank its own rows, use shard_sites=."
                )


def _plain(state: ChainState) -> object:
    """The state to send. Its window can be large, and only rank 0 adapts the metric."""
    return as_dict(state._replace(window=tree_map(lambda x: x[:0], state.window)))


def _joined(parts: Sequence[Any]) -> Any:
    """Nested dicts of tensors, one from each rank, joined along the chain axis."""
    if isinstance(parts[0], dict):
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(list(parts))


class SiteShards(_Shards):
    """Rank 0 runs all of the chains, and every rank adds its share of each log density."""

    _fuses_ticks = False

    def __init__(
        self,
        model: BatchedModel,
        options: RunOptions,
        chains: int,
        why_moved: str | None,
        ranks: Ranks,
    ) -> None:
        super().__init__(model, options, chains, why_moved)
        self.model, self._ranks = _SummedModel(self, model.density, chains), ranks
        self._largest_sum = model.density.start.new_zeros(chains, model.density.layout.size)

    def terms(self, point: Tensor) -> dict[str, float]:
        terms, *others = self.leader.gather("terms", point)
        assert self._batched.density.share is not None
        for name in self._batched.density.share.sites:
            terms[name] = sum(each.get(name, 0.0) for each in (terms, *others))
        return terms

    def _new_stepper(
        self, state: ChainState, settings: Settings, work: Workspace
    ) -> tuple[Stepper, Engine]:
        return EagerStepper(self.model, work), self._slowest(self.leader.gather("engine"))

    def _on_prepare(self, *arguments: Any) -> None:
        Runner.prepare(self, *arguments)

    def _on_terms(self, point: Tensor) -> dict[str, float]:
        try:
            return Runner.terms(self, point)
        except Exception as error:
            if not is_rejection(error):
                raise
            return {"": math.nan}  # An error on one rank would end the call on all.

    def _on_engine(self) -> tuple[str, str | None]:
        return self._ticks.engine.kind, self._ticks.engine.reason

    def _on_density(self, points: Tensor) -> Tensor:
        value, gradient = self._batched(points)
        return torch.cat([value[:, None], gradient], dim=1)

    def _on_check(self, point: Tensor, where: str) -> float | tuple[str, str | None, str]:
        try:
            return float(self._batched.check(point, where))
        except ModelError as error:
            return str(error), error.site, error.kind

    def _on_confirm(self, positions: Tensor, _whole: Tensor) -> bool:
        confirm_shares(self._batched.density, self._ranks, positions[0])
        return self._is_faithful(positions, on_host(self._batched, self.device)(positions)[0])


class _SummedModel:
    """The whole model, as rank 0 sees it."""

    def __init__(self, shards: SiteShards, density: Density, most_rows: int) -> None:
        self._shards, self.density, self._rows = shards, density, most_rows

    def __call__(self, points: Tensor) -> Sequence[Tensor]:
        total = torch.cat([self._shards.leader.sum("density", x) for x in points.split(self._rows)])
        return total[:, 0].contiguous(), total[:, 1:].contiguous()

    def check(self, point: Tensor, where: str) -> Tensor:
        answers = self._shards.leader.gather("check", point, where)
        for rank, answer in enumerate(answers):
            if isinstance(answer, tuple):
                message, site, kind = answer
                raise ModelError(f"On rank {rank}: {message}", site=site, kind=kind)
        return torch.tensor(sum(answers), dtype=point.dtype, device=CPU)
