"""What `sample` and `resume` do first: join any other ranks, read the model and make a runner.

With `shard_chains=` or `shard_sites=`, rank 0 drives the run as if alone, and the others serve it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ppl_devices.checkpoint.results import decode_run, encode_run
from ppl_devices.core.autograd import outside_inference_mode, without_autocast
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import Placement
from ppl_devices.core.random import private_randomness
from ppl_devices.inference.sampling._sharded import ChainShards, SiteShards
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.density import Density
from ppl_devices.models.model import Model, as_model
from ppl_devices.models.precision import working_placement
from ppl_devices.models.shards import checked_sites, share_density
from ppl_devices.models.sites import matches
from ppl_devices.ranks.collectives import join_ranks
from ppl_devices.results.sample import HeldCall, ModelCall, SampleResult
from ppl_devices.transfer.activate import default_dtype


class Sharding(NamedTuple):
    """What the ranks divide: the chains, the rows of these sites, or nothing."""

    shard_chains: bool
    shard_sites: list[str]


def checked_sharding(shard_chains: object, shard_sites: object) -> Sharding:
    if not isinstance(shard_chains, bool):
        raise UnsupportedTypeError(f"shard_chains must be True or False; found {shard_chains!r}.")
    sites = checked_sites(shard_sites)
    if shard_chains and sites:
        raise InvalidValueError(
            "The ranks divide either the chains or the rows, and both shard_chains and "
            "shard_sites were given. If the data fits on one device, keep shard_chains."
        )
    return Sharding(shard_chains, list(sites))


def launch(
    what: str,
    task: Callable[[Runner], SampleResult],
    call: tuple[object, Sequence[Any] | None, Mapping[str, Any] | None],
    options: RunOptions,
    sharding: Sharding,
    *,
    read_density: Callable[[Model], Density],
    agreed: Mapping[str, object],
    chains: int,
    sites: Sequence[str] | None,
    seed: int,
) -> SampleResult:
    """Give every rank the result of `task`.

    Args:
        what: the name of the call, for messages.
        call: the model, its args and its kwargs, as the caller gave them.
        agreed: the arguments that must be the same on all ranks.
        sites: the patterns of the sites to keep, or `None` for all.
        seed: for a model that draws random numbers of its own.
    """
    with join_ranks(options.placement.device, what, alone=not any(sharding)) as ranks:
        ranks.require_same(f"the arguments of {what}", {**sharding._asdict(), **agreed})
        placement, why_moved = working_placement(options.placement, what)
        ranks.require_same("the dtype", str(placement.dtype))
        model = as_model(*call, placement)
        with sampling_context(placement, seed):
            density = read_density(model)
            if sharding.shard_sites:
                share_density(density, sharding.shard_sites, ranks)
            batched = BatchedModel(density, keep=lambda x: sites is None or matches(x, sites))
            if ranks.size == 1:
                run = task(Runner(batched, options, chains, why_moved))
            else:
                kind = SiteShards if sharding.shard_sites else ChainShards
                runner = kind(batched, options, chains, why_moved, ranks)
                run = decode_run(runner.serve(lambda: encode_run(task(runner))))
                run = replace(run, engine=replace(run.engine, device=runner.device))
    # A result keeps its model and arguments, unless each rank has only its own rows.
    held = ModelCall(model.source, model.args, model.kwargs) if density.share is None else None
    return replace(run, _call=HeldCall(held))


@contextlib.contextmanager
def sampling_context(placement: Placement, seed: int) -> Iterator[None]:
    """Shields the caller's random state from the model, and the sampler from the caller's modes."""
    with (
        explaining_out_of_memory(
            f"Sampling ran out of memory on {placement.device}, where all chains evaluate the "
            f"model at once. Run fewer chains, or give the policy a memory_limit or float32."
        ),
        outside_inference_mode(),
        without_autocast(),
        default_dtype(placement.dtype),  # as when the graph was recorded
        private_randomness([placement.device], seed),
    ):
        yield
