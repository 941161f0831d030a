"""Proving that a model is a run's own, before the run goes on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.tolerances import posterior_allowance, stored_allowance
from ppl_devices.core.torch_private import tree_map
from ppl_devices.models.batched import Model
from ppl_devices.models.density import Density
from ppl_devices.models.model import as_model
from ppl_devices.nuts.state import ChainState, on_host, reevaluated
from ppl_devices.results.sample import ModelCall, SampleResult

CHECKED_CHAINS = 4


def density_for_draws(
    call: ModelCall, placement: Placement, samples: Mapping[str, Tensor]
) -> Density:
    def last_draw(site: dict[str, Any]) -> Tensor | None:
        """The model may not run at the centres of its priors."""
        value = samples.get(site["name"])
        fits = value is not None and value.shape[1] > 0 and value.shape[2:] == site["fn"].shape()
        return value[0, -1] if value is not None and fits else None

    return as_model(*call, placement).density(jacobian=True, init=last_draw)


def restored(run: SampleResult, model: Model) -> ChainState:
    """The run's state in the model's dtype, once the model has proved to be the run's."""
    placement = model.density.placement
    shapes = model.density.layout.shapes
    if list(shapes.items()) != list(run.state.shapes.items()):
        raise InvalidValueError(
            f"The model has the latent sites {shapes}, but the run has {run.state.shapes}. Resume "
            f"with the run's own model and data, or start afresh with policy.sample."
        )
    stored = run.state.chains
    state: ChainState = tree_map(lambda x: x.to(CPU).to(placement.dtype_for(x.dtype)), stored)
    model.check(state.position[0], "the last draw")
    points = state.position[:CHECKED_CHAINS]
    require_density(model, points, stored.log_density[:CHECKED_CHAINS].to(CPU))
    values = model.site_values(points[:1, None], 0, None)
    known = set(values)
    if model.density.share is not None:  # One process may have begun the run, with all rows.
        known |= set(model.density.deterministic_names)
    if differing := (shapes.keys() - run.samples.keys()) | (run.samples.keys() - known):
        raise InvalidValueError(
            f"Only one of the model and the run has {quoted(sorted(differing))}. Resume with the "
            f"run's own model, and leave run.samples as it was."
        )
    for name, value in values.items():
        if (shape := run.samples.get(name, value).shape[2:]) != value.shape[2:]:
            raise InvalidValueError(
                f'"{name}" has shape {tuple(value.shape[2:])} in the model, and {tuple(shape)} in '
                f"the run. Resume with the run's own model and data."
            )
    if stored.position.dtype is placement.dtype:
        return state
    return reevaluated(state, on_host(model, placement.device))


def changed_sites(run: SampleResult, state: ChainState, model: Model) -> list[str]:
    """The deterministic sites that were added or rewritten: no log density shows those."""
    values, again = (model.site_values(state.position[:1, None], 0, None) for _ in range(2))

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
        raise InvalidValueError(
            f"The model's log density at the run's last draw is {float(log_density[off[0]]):.10g}, "
            f"but the run's was {float(recorded[off[0]]):.10g}: the model or its data has "
            f"changed. Resume with the original ones, or start afresh with policy.sample."
        )
