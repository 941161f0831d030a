"""Proving that a model is a run's own, before the run goes on."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import same_as_stored
from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling._buffer import Draws, Group, Segment
from ppl_devices.inference.sampling._fingerprint import (
    compared,
    difference_at_last_draws,
    difference_in_totals,
)
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.density import Density
from ppl_devices.models.errors import ModelError
from ppl_devices.models.model import Model
from ppl_devices.nuts.state import ChainState, on_host, reevaluated
from ppl_devices.results.sample import SampleResult, with_depth_limit


class OtherModelError(InvalidValueError):
    """A run is not of the model or the data with which it was to go on."""

    def __init__(self, message: str, finding: str = "") -> None:
        super().__init__(message)
        self.finding = finding


def _other_model(finding: str) -> OtherModelError:
    remedy = "Resume with the run's own model and data, or start afresh with policy.sample."
    return OtherModelError(f"{finding}. {remedy}", finding)


def require_same(difference: str | None) -> None:
    if difference is not None:
        raise _other_model(
            f"{difference}: the model or its data has changed, and with it the log density"
        )


def density_for_draws(model: Model, samples: Mapping[str, Tensor]) -> Density:
    """Read at a last draw, as the model may not run at the centres of its priors."""
    last = {name: value[0, -1] for name, value in samples.items() if value.shape[1]}
    try:
        return model.density(jacobian=True, init=SimpleNamespace(values=last))
    except ModelError:  # If the draws are another model's, `segment_after` says so more clearly.
        return model.density(jacobian=True)


def segment_after(
    run: SampleResult, runner: Runner, draws: int, *, expects_all_sites: bool = False
) -> Segment:
    """More draws of `run`, in the model's dtype, once the model has proved to be the run's.

    Args:
        expects_all_sites: whether to warn of a deterministic site that only the model has.
    """
    model, state = runner.model, run.state
    placement, shapes = model.density.placement, model.density.layout.shapes
    if list(shapes.items()) != list(state.shapes.items()):
        raise _other_model(
            f"The model has the latent sites {shapes}, but the run has {state.shapes}"
        )
    chains: ChainState = tree_map(
        lambda x: x.to(CPU).to(placement.dtype_for(x.dtype)), state.chains
    )
    model.check(chains.position[0], "the last draw")
    values, again = (runner.site_values(chains.position[:1, None], 0) for _ in range(2))
    _require_same_sites(run, values, model.density)

    fingerprint = None
    if state.fingerprint is None:
        require_same(difference_at_last_draws(runner, chains.position, state.chains.log_density))
        require_same(difference_in_totals(run, runner))
    else:
        fingerprint, difference = compared(state.fingerprint, runner)
        require_same(difference)

    if changed := [
        x for x in _changed_sites(run, values, again) if expects_all_sites or x in run.samples
    ]:
        warn(
            f"The run has no values or other values for {quoted(changed)}. Its draws keep the "
            f"sites and values that they have, so a site that has changed mixes old with new. "
            f"Compute these from the latent sites with policy.predict, or start afresh."
        )
    if state.chains.position.dtype is not placement.dtype:
        chains = reevaluated(chains, on_host(model, placement.device))
    earlier = Draws(run.samples, with_depth_limit(run.stats, state.settings))
    groups = None if state.groups is None else state.groups.to(CPU)
    state = state._replace(chains=chains, groups=groups, fingerprint=fingerprint)
    return Segment(state, draws, earlier)


def _require_same_sites(run: SampleResult, values: Mapping[str, Tensor], density: Density) -> None:
    """With shard_sites, `values` lacks the deterministic sites that differ between ranks."""
    latent = values.keys() & density.layout.shapes.keys()
    known = {*latent, *density.deterministic_names}
    if differing := (latent - run.samples.keys()) | (run.samples.keys() - known):
        raise _other_model(f"Only one of the model and the run has {quoted(sorted(differing))}")
    for name, value in values.items():
        if (shape := run.samples.get(name, value).shape[2:]) != value.shape[2:]:
            raise _other_model(
                f'"{name}" has shape {tuple(value.shape[2:])} in the model, and {tuple(shape)} in '
                f"the run"
            )


def _changed_sites(run: SampleResult, values: Group, again: Group) -> list[str]:
    """The deterministic sites that were added or rewritten, which no log density shows.

    `values` and `again` are from two runs of the model at the first chain's last position.
    """
    state = run.state
    is_at_a_draw = (int(state.chains.iteration[0]) - state.settings.warmup) % state.thin == 0

    def is_changed(name: str) -> bool:
        if name not in run.samples or not is_at_a_draw:
            return name not in run.samples
        stored, value = run.samples[name][:1, -1:].to(CPU), values[name]
        is_fixed = torch.equal(value.nan_to_num(), again[name].nan_to_num())  # and not random
        return stored.numel() > 0 and is_fixed and not same_as_stored(stored, value)

    return list(filter(is_changed, values))
