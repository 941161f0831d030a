"""`shard_chains=` and `shard_sites=`: rank 0 drives the run as if alone; the others serve it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from ppl_devices.checkpoint.results import decode_run, encode_run
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.options import RunOptions
from ppl_devices.inference.sampling._sharded import ChainShards, SiteShards
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.shards import checked_sites, share_density
from ppl_devices.ranks.collectives import Ranks, join_ranks
from ppl_devices.results.sample import SampleResult


class Sharding(NamedTuple):
    """The ranks divide the rows of `sites` or, if there are none, the chains."""

    sites: tuple[str, ...]

    @contextlib.contextmanager
    def joined(
        self, device: torch.device, what: str, arguments: Mapping[str, object]
    ) -> Iterator[Ranks]:
        """The ranks that share the call `what`, once they agree about its `arguments`."""
        with join_ranks(device, what) as ranks:
            own = {"shard_chains": not self.sites, "shard_sites": list(self.sites)}
            ranks.require_same(f"the arguments of {what}", {**own, **arguments})
            yield ranks

    def run(
        self,
        task: Callable[[Runner], SampleResult],
        ranks: Ranks,
        model: BatchedModel,
        options: RunOptions,
        chains: int,
        why_moved: str | None,
    ) -> SampleResult:
        """Give every rank the result of `task`."""
        density = model.density
        ranks.require_same("the dtype", str(density.placement.dtype))
        if self.sites:
            share_density(density, self.sites, ranks)
        if ranks.size == 1:
            return task(Runner(model, options, chains, why_moved))
        kind = SiteShards if self.sites else ChainShards
        runner = kind(model, options, chains, why_moved, ranks)
        run = decode_run(runner.serve(lambda: encode_run(task(runner))))
        engine = dataclasses.replace(run.engine, device=runner.device)
        return dataclasses.replace(run, engine=engine)


def checked_sharding(shard_chains: object, shard_sites: object) -> Sharding | None:
    if not isinstance(shard_chains, bool):
        raise UnsupportedTypeError(f"shard_chains must be True or False; found {shard_chains!r}.")
    sites = checked_sites(shard_sites)
    if shard_chains and sites:
        raise InvalidValueError(
            "The ranks divide either the chains or the rows, and both shard_chains and "
            "shard_sites were given. If the data fits on one device, keep shard_chains."
        )
    return Sharding(sites) if shard_chains or sites else None
