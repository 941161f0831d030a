"""From chains that are ready to a result."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch

from ppl_devices.compiler.engine import joined_reasons
from ppl_devices.core.autograd import outside_inference_mode, without_autocast
from ppl_devices.core.errors import warn
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.core.placement import Placement
from ppl_devices.core.random import private_randomness
from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling._restart import Saver
from ppl_devices.inference.sampling._run import Gathering, Leg, Pause, run_chains
from ppl_devices.inference.sampling._team import Team
from ppl_devices.inference.sampling._warnings import warn_of_trouble
from ppl_devices.nuts.block import block_length, new_workspace
from ppl_devices.nuts.state import ChainState
from ppl_devices.results.sample import HeldCall, SampleResult, SampleState
from ppl_devices.transfer.activate import default_dtype


class _Unfaithful(Exception):
    """The draws came from a graph that does not give the model's values."""


def draw(
    team: Team, leg: Leg, afresh: Callable[[], Leg], saver: Saver | None = None
) -> SampleResult:
    """Finish any warm-up, and make the leg's draws.

    Args:
        afresh: what to do instead, eagerly, if the model's graph proves unfaithful.
    """
    try:
        run, gathering = _run_leg(team, leg, saver)
    except _Unfaithful:
        run, gathering = _run_leg(team, leg := afresh(), saver)
    made = gathering.counts.draws - gathering.before
    if made == leg.draws:
        return finished(team, run, leg, gathering.counts.saturations)
    remedy = f"Continue it with policy.resume(run, extra_draws={leg.draws - made})."
    if saver is not None and saver.restart.saves:
        remedy = "The same call continues it from its checkpoint."
    warn(f"Sampling was interrupted after {made} of {leg.draws} draws a chain. {remedy}")
    return _handed_over(team, run)


def finished(
    team: Team, run: SampleResult, leg: Leg, saturations: int | None = None
) -> SampleResult:
    """`run`, which has reached the end of `leg`, with warnings of any trouble."""
    known = 0 if leg.earlier is None else leg.earlier.saturations
    counted = leg.draws if known is None else run.stats["diverging"].shape[1]
    warn_of_trouble(run, team.shapes, saturations or known or 0, counted)
    return _handed_over(team, run)


def _handed_over(team: Team, run: SampleResult) -> SampleResult:
    samples, stats = tree_map(torch.Tensor.contiguous, (run.samples, run.stats))
    return dataclasses.replace(run, samples=samples, stats=stats, _call=HeldCall(team.call))


def _run_leg(team: Team, leg: Leg, saver: Saver | None) -> tuple[SampleResult, Gathering]:
    options, position = team.options, leg.state.position
    device = team.model.density.placement.device
    length = team.least(block_length(position, leg.settings, device, options.memory_limit))
    work = new_workspace(position, leg.settings, length, device)
    stepper, engine = team.stepper(leg.state, work)
    reason = joined_reasons(options.why_moved, engine.reason)
    gathering = Gathering(team, leg)

    def settle(state: ChainState, is_last: bool = False) -> SampleResult:
        """No draw is returned or saved before the model itself has confirmed the latest."""
        if int(state.iteration[0]) > leg.settings.warmup and not team.confirms(state):
            raise _Unfaithful
        run = SampleResult(
            samples=gathering.samples,
            stats=gathering.stats,
            state=SampleState(team.whole(state), leg.settings, team.shapes),
            engine=dataclasses.replace(engine, reason=reason),
        )
        if saver is not None:
            saver.save(run, gathering.counts.saturations, is_last=is_last)
        return run

    pause = Pause(saver.restart, settle) if saver is not None and saver.restart.saves else None
    return settle(run_chains(team, leg, stepper, work, gathering, pause), is_last=True), gathering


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
