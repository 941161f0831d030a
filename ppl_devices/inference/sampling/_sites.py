"""`shard_sites`: rank 0 runs the chains, and every rank adds its share of the density.

Trajectories magnify rounding, so ranks that each ran the sampler would soon part ways on machines
that are not exactly alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.placement import CPU
from ppl_devices.inference.sampling._team import Team, slowest
from ppl_devices.inference.sampling.engine import Options
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.errors import ModelError
from ppl_devices.models.shards import confirm_shares
from ppl_devices.nuts.state import ChainState, on_host
from ppl_devices.nuts.stepper import Stepper, eager_stepper
from ppl_devices.nuts.tick import Workspace
from ppl_devices.ranks.collectives import ALONE, Ranks


class SiteTeam(Team):
    """To the sampler, a rank that is alone. It holds no call, as no rank has all of the data.

    Each order of rank 0 is one broadcast: a number of rows, and that many points. With no rows,
    the name and the arguments of a method follow.
    """

    def __init__(self, model: BatchedModel, options: Options, chains: int, ranks: Ranks) -> None:
        super().__init__(model, None, options, chains, ALONE)
        self.model, self.has_company = _Summed(self, model), True
        self._sharers, self._device = ranks, model.density.placement.device
        self._order = model.density.start.new_zeros(1 + chains * model.density.layout.size)
        self._points = self._order[1:].view(chains, -1)

    def prepare(self, point: Tensor, iterations: int, *, is_trusted: bool = True) -> None:
        self.is_trusted = is_trusted
        self.everywhere("prepare", point, iterations, self.options.compile, is_trusted)

    def stepper(self, state: ChainState, work: Workspace) -> tuple[Stepper, Engine]:
        return eager_stepper(self.model, work), slowest(self.everywhere("engine"), self._device)

    def confirms(self, state: ChainState) -> bool:
        if all(self.everywhere("confirm", state.position)):
            return True
        self.is_trusted = False
        self.everywhere("distrust")
        return False

    def evaluate(self, points: Tensor) -> Sequence[Tensor]:
        self._points[: len(points)] = points
        self._give(len(points))
        return self._add_shares(len(points))

    def everywhere(self, *order: Any) -> list[Any]:
        self._give(0)
        return self._obey(*self._sharers.from_first(order))

    def dismiss(self) -> None:
        self._give(-1)

    def serve(self) -> None:
        """Follow rank 0's orders until it has finished."""
        while (rows := int(self._sharers.broadcast(self._order)[0])) >= 0:
            if rows:
                self._add_shares(rows)
            else:
                self._obey(*self._sharers.from_first(None))

    def _give(self, rows: int) -> None:
        self._order[0] = rows
        self._sharers.broadcast(self._order)

    def _add_shares(self, rows: int) -> Sequence[Tensor]:
        value, gradient = self._batched(self._points[:rows])
        total = self._sharers.sum_to_first(torch.cat([value[:, None], gradient], dim=1))
        return total[:, 0].contiguous(), total[:, 1:].contiguous()

    def _obey(self, name: str, *arguments: Any) -> list[Any]:
        return self._sharers.gather(getattr(self, f"_do_{name}")(*arguments))

    def _do_prepare(self, point: Tensor, iterations: int, compile: Any, is_trusted: bool) -> None:
        self.options = self.options._replace(compile=compile)
        self._traced_at = point.to(self._points)
        super().prepare(point, iterations, is_trusted=is_trusted)

    def _do_engine(self) -> tuple[str, str | None]:
        engine = self._ticker.density_alone(self._traced_at.repeat(len(self._points), 1))
        return engine.kind, engine.reason

    def _do_check(self, point: Tensor, where: str) -> float | tuple[str, str]:
        try:
            return float(self._batched.check(point, where))
        except ModelError as error:
            return str(error), str(error.__cause__)

    def _do_confirm(self, points: Tensor) -> bool:
        confirm_shares(self._batched.density, self._sharers, points[0])
        return self._batched.confirms(points, on_host(self._batched, self._device)(points)[0])

    def _do_distrust(self) -> None:
        self._distrust()


class _Summed:
    """The whole model, on rank 0."""

    def __init__(self, team: SiteTeam, share: BatchedModel) -> None:
        self._team, self._share, self.density = team, share, share.density

    def __call__(self, points: Tensor) -> Sequence[Tensor]:
        return self._team.evaluate(points)

    def check(self, point: Tensor, where: str) -> Tensor:
        answers = self._team.everywhere("check", point, where)
        for rank, answer in enumerate(answers):
            if isinstance(answer, tuple):
                message, cause = answer
                raise ModelError(f"On rank {rank}: {message}") from ValueError(cause)
        return torch.tensor(sum(answers), dtype=point.dtype, device=CPU)

    def site_values(self, draws: Tensor, first: int, memory_limit: int | None) -> dict[str, Tensor]:
        return self._share.site_values(draws, first, memory_limit)
