"""Proving that a model is a run's own, before the run goes on."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.tolerances import posterior_allowance, stored_allowance
from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.batched import Model
from ppl_devices.models.density import Density
from ppl_devices.models.errors import ModelError
from ppl_devices.models.model import as_model
from ppl_devices.nuts.state import ChainState, on_host, reevaluated
from ppl_devices.results.sample import ModelCall, SampleResult

CHECKED_CHAINS = 4


class OtherModelError(InvalidValueError):
    """A run is not of the model or the data with which it was to go on."""

    def __init__(self, message: str, finding: str = "") -> None:
        super().__init__(message)
        self.finding = finding


def _other_model(finding: str) -> OtherModelError:
    remedy = "Resume with the run's own model and data, or start afresh with policy.sample."
    return OtherModelError(f"{finding}. {remedy}", finding)


def density_for_draws(
    call: ModelCall, placement: Placement, samples: Mapping[str, Tensor]
) -> Density:
    """Read at a last draw, as the model may not run at the centres of its priors."""
    model = as_model(*call, placement)
    last = {name: value[0, -1] for name, value in samples.items() if value.shape[1]}
    try:
        return model.density(jacobian=True, init=SimpleNamespace(values=last))
    except ModelError:  # If the draws are another model's, `restored` says so more clearly.
        return model.density(jacobian=True)


def restored(run: SampleResult, runner: Runner) -> ChainState:
    """The run's state in the model's dtype, once the model has proved to be the run's."""
    model = runner.model
    placement, shapes = model.density.placement, model.density.layout.shapes
    if list(shapes.items()) != list(run.state.shapes.items()):
        raise _other_model(
            f"The model has the latent sites {shapes}, but the run has {run.state.shapes}"
        )
    stored = run.state.chains
    state: ChainState = tree_map(lambda x: x.to(CPU).to(placement.dtype_for(x.dtype)), stored)
    model.check(state.position[0], "the last draw")
    points = state.position[:CHECKED_CHAINS]
    require_density(model, points, stored.log_density[:CHECKED_CHAINS].to(CPU))
    # With shard_sites, `values` lacks the sites that differ between ranks.
    values = runner.site_values(points[:1, None], 0)
    known = {*values, *model.density.deterministic_names}
    if differing := (shapes.keys() - run.samples.keys()) | (run.samples.keys() - known):
        raise _other_model(f"Only one of the model and the run has {quoted(sorted(differing))}")
    for name, value in values.items():
        if (shape := run.samples.get(name, value).shape[2:]) != value.shape[2:]:
            raise _other_model(
                f'"{name}" has shape {tuple(value.shape[2:])} in the model, and {tuple(shape)} in '
                f"the run"
            )
    if stored.position.dtype is placement.dtype:
        return state
    return reevaluated(state, on_host(model, placement.device))


def changed_sites(run: SampleResult, state: ChainState, runner: Runner) -> list[str]:
    """The deterministic sites that were added or rewritten: no log density shows those."""
    values, again = (runner.site_values(state.position[:1, None], 0) for _ in range(2))

    def is_changed(name: str) -> bool:
        if name not in run.samples:
            return True
        stored, value = run.samples[name][:1, -1:].to(CPU), values[name]
        if not stored.numel() or not torch.equal(value.nan_to_num(), again[name].nan_to_num()):
            return False
        slack = 1e-3 * float(value.nan_to_num(0, 0, 0).to(torch.complex128).abs().max()) + 1e-6
        return not torch.allclose(stored.to(value.dtype), value, 0, slack, equal_nan=True)

    return list(filter(is_changed, values))


def require_density(model: Model, points: Tensor, recorded: Tensor) -> None:
    evaluate = on_host(model, model.density.placement.device)
    log_density = evaluate(points)[0]
    # A model that draws random numbers does not even agree with itself.
    noise = (log_density - evaluate(points)[0]).abs().max()
    in_float64 = recorded.dtype is log_density.dtype is torch.float64
    allowed = stored_allowance(recorded, in_float64)
    if in_float64:
        allowed = allowed.minimum(posterior_allowance(recorded))
    elif recorded.dtype is log_density.dtype:
        # Moving a point by its last bits shows how much this model magnifies rounding.
        nudged = torch.stack([evaluate(points * (1 + nudge))[0] for nudge in (-(2**-22), 2**-22)])
        allowed = allowed.fmin(allowed / 100 + 100 * (nudged - log_density).abs().max())
    is_same = (log_density - recorded).abs() <= allowed + 1e3 * noise
    if len(off := (~is_same).nonzero()):
        raise _other_model(
            f"The model's log density at the run's last draw is {float(log_density[off[0]]):.10g}, "
            f"but the run's was {float(recorded[off[0]]):.10g}: the model or its data has changed"
        )
