"""The loop that `sample` and `resume` share: from chains that are ready to a result."""

import dataclasses
import functools
import math
import time

import torch
from tqdm.auto import tqdm

from ppl_devices.compiler.engine import joined_reasons
from ppl_devices.core.errors import warn
from ppl_devices.core.progress import progress_bar
from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling._buffer import DrawBuffer, Segment
from ppl_devices.inference.sampling._checkpoint import Checkpoint
from ppl_devices.inference.sampling._fingerprint import extended, most_positions
from ppl_devices.inference.sampling._warnings import warn_if_invalid, warn_of_trouble
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.nuts.chains import Advance, advance
from ppl_devices.nuts.state import ChainState
from ppl_devices.results.sample import SampleResult


def run_segment(
    runner: Runner, segment: Segment, checkpoint: Checkpoint | None = None
) -> SampleResult | None:
    """Finish any warm-up and make the segment's draws, or as many as there are at Ctrl-C.

    Returns `None` if the model's graph proves unfaithful. The runner is then eager, and the caller
    starts again from chains that it has evaluated afresh.
    """
    state, settings = segment.state, segment.state.settings
    latest, dimension = Advance(state.chains, None), state.chains.position.shape[1]
    length = runner.begin(state.chains, settings)
    buffer = DrawBuffer(runner, segment, most_positions(dimension, checkpoint is not None))
    begun, until = int(state.chains.iteration[0]), buffer.until
    fingerprint = state.fingerprint if buffer.progress.kept else None
    fingerprinted, seconds_a_draw = 0, math.inf

    def confirmed_run() -> SampleResult | None:
        """The run so far, if the model itself gives the log densities of its latest draws."""
        nonlocal fingerprint, fingerprinted
        chains, progress = latest.state, buffer.progress
        has_draws = int(chains.iteration[0]) > settings.warmup
        if has_draws and not runner.confirms(chains.position, chains.log_density):
            return None
        if new := progress.positions[fingerprinted:]:
            fingerprint, fingerprinted = extended(fingerprint, new, runner), len(progress.positions)
        samples, stats = buffer.filled()
        density = runner.model.density
        reason = joined_reasons(runner.why_moved, density.engine.reason, runner.engine.reason)
        return SampleResult(
            samples=samples,
            stats=stats,
            state=state._replace(
                chains=chains,
                fingerprint=fingerprint or extended(None, [chains.position[0]], runner),
                thinned_divergences=progress.thinned_divergences,
            ),
            engine=dataclasses.replace(runner.engine, reason=reason),
            _labels=density.labels,
        )

    with progress_bar(
        shown=runner.options.progress, total=until, initial=begun, unit="draw"
    ) as bar:
        try:
            while (done := int(latest.state.iteration[0])) < until and not latest.interrupted:
                _describe(bar, latest.state, done < settings.warmup, buffer)
                most, seconds = until - done, math.inf
                if checkpoint is not None:
                    if done > begun and checkpoint.is_due():
                        if (run := confirmed_run()) is None:
                            return None
                        checkpoint.save(run, runner.is_trusted, is_last=False)
                    most, seconds = checkpoint.next_block(seconds_a_draw, most)
                watch = functools.partial(_show_progress, bar, done)
                run_block = functools.partial(runner.run_block, seconds=seconds, watch=watch)
                began = time.perf_counter()
                latest = advance(latest.state, settings, run_block, length, done + most)
                made = int(latest.state.iteration[0]) - done
                seconds_a_draw = (time.perf_counter() - began) / made
                buffer.add(latest)
        except KeyboardInterrupt:
            if not runner.survives_ctrl_c:
                raise
            buffer.add(latest)
        _describe(bar, latest.state, False, buffer)
    runner.end()

    if (run := confirmed_run()) is None:
        return None
    if checkpoint is not None:
        checkpoint.save(run, runner.is_trusted, is_last=True)
    if latest.draws is not None:
        warn_if_invalid(runner.model, latest.draws.positions)
    if not buffer.missing:
        warn_of_trouble(run)
        return run
    remedy = f"Continue it with policy.resume(run, extra_draws={buffer.missing})."
    if checkpoint is not None:
        remedy = "The same call continues it from its checkpoint."
    made = segment.draws - buffer.missing
    warn(f"Sampling was interrupted after {made} of {segment.draws} draws a chain. {remedy}")
    samples, stats = tree_map(torch.Tensor.contiguous, buffer.filled())
    return dataclasses.replace(run, samples=samples, stats=stats)


def _show_progress(bar: tqdm, before: int, finished: int) -> None:
    bar.update(before + finished - bar.n)


def _describe(bar: tqdm, state: ChainState, warming_up: bool, buffer: DrawBuffer) -> None:
    if not bar.disable:
        step = float(state.step_size.log_step_average.median().exp())
        divergences = buffer.divergences()
        bar.set_description("Warm-up" if warming_up else "Sampling", refresh=False)
        bar.set_postfix_str(f"{divergences} divergences, step size {step:.2g}", refresh=False)
