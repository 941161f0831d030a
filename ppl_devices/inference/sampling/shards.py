"""`shard_chains=` and `shard_sites=`: how a run is laid over the ranks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ppl_devices.checkpoint.results import decode_run, encode_run
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.placement import Placement
from ppl_devices.inference.sampling._sites import SiteTeam
from ppl_devices.inference.sampling._team import Team
from ppl_devices.inference.sampling.engine import Options
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.density import Density
from ppl_devices.models.shards import checked_sites, share_density
from ppl_devices.ranks.collectives import ALONE, Ranks, join_ranks
from ppl_devices.results.sample import ModelCall, SampleResult


class Shards:
    def __init__(self, shard_chains: object, shard_sites: Any) -> None:
        if not isinstance(shard_chains, bool):
            raise UnsupportedTypeError(
                f"shard_chains must be True or False; found {shard_chains!r}."
            )
        self._by_chains, self._sites = shard_chains, checked_sites(shard_sites)
        if self._by_chains and self._sites:
            raise InvalidValueError(
                "The ranks divide either the chains or the rows, and both shard_chains and "
                "shard_sites were given. If the data fits on one device, keep shard_chains."
            )

    @contextlib.contextmanager
    def joined(
        self, placement: Placement, what: str, arguments: Mapping[str, Any]
    ) -> Iterator[Ranks]:
        """The ranks that share the call `what`, once they agree about its `arguments`."""
        if not (self._by_chains or self._sites):
            yield ALONE
            return
        with join_ranks(placement.device, what) as ranks:
            own = {"shard_chains": self._by_chains, "shard_sites": sorted(self._sites)}
            ranks.require_same(f"the arguments of {what}", {**own, **arguments})
            yield ranks

    def run(
        self,
        task: Callable[[Team], SampleResult],
        density: Density,
        call: ModelCall,
        options: Options,
        chains: int,
        ranks: Ranks,
    ) -> SampleResult:
        """Give every rank the result of `task`."""
        ranks.require_same("the dtype", str(density.placement.dtype))
        options = options._replace(progress=options.progress and ranks.is_first)
        if self._by_chains and chains < ranks.size:
            raise InvalidValueError(
                f"shard_chains=True needs a chain for each of the {ranks.size} ranks, and there "
                f"are {chains}. Run more chains, or start fewer ranks."
            )
        if self._sites:
            share_density(density, self._sites, ranks)
        if self._by_chains or ranks.size == 1:
            return task(Team(BatchedModel(density), call, options, chains, ranks))

        team = SiteTeam(BatchedModel(density), options, chains, ranks)
        if ranks.is_first:
            run = task(team)
            team.dismiss()
            ranks.from_first(encode_run(run))
            return run
        team.serve()
        run = decode_run(ranks.from_first(None))
        engine = dataclasses.replace(run.engine, device=density.placement.device)
        return dataclasses.replace(run, engine=engine)
