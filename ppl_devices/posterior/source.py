"""What a reader is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.forward import Binding, BoundModel, Prediction
from ppl_devices.models.model import Model, as_model
from ppl_devices.models.sites import Sites, fixed_by, matches, names_of

Group = dict[str, Tensor]


class Call(NamedTuple):
    """A model and its arguments, as far as a source holds them."""

    model: object = None
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None


NO_CALL = Call()


@dataclass(frozen=True, kw_only=True)
class Posterior:
    """What a reader found. Tensors may be on any device, and are never written to.

    Use it in a `with` statement, which ends by undoing whatever its model's runs have changed.
    """

    draws: Group  # (chain, draw, ...)
    stats: Group = field(default_factory=dict)  # (chain, draw), under ArviZ's names
    model: BoundModel | None = None  # the caller's, or else the source's
    fitted: Model | None = None  # the source's own model and data
    sites: Sites = field(default_factory=dict)
    # `lp` is the model's log joint plus this, unless `stats` has it. None gives no `lp`.
    lp_offset: Tensor | float | None = 0.0
    # For a Hamiltonian sampler that kept no energy: the number of its unconstrained coordinates.
    momenta: int = 0
    # For a run that kept only the sites that its caller chose: the latent sites that it dropped.
    dropped: Sequence[str] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the caller's come first
    coords: Mapping[str, Any] = field(default_factory=dict)

    # For a source that makes predictions.
    prior_draws: int = 0  # how many, if there are no `draws`
    predicts: bool = False
    predicted_sites: Sequence[str] = ()

    # For a source that holds, without a model, what a model would give.
    groups: dict[str, Group] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)

    scope: ExitStack = field(default_factory=ExitStack)

    def check_latents_were_kept(self) -> None:
        """A prediction would take those that were not from the prior."""
        sites = self.sites
        if lost := [k for k in self.dropped or () if k in sites and not sites[k].redrawn]:
            raise InvalidValueError(
                f"The run has no draws of {quoted(lost)}, which its sites= did not keep. Sample "
                "again and keep it, or draw it from the model with policy.predict(..., redraw=)."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.scope.__exit__(*error)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `read`, which explains them."""

    model: Any
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    draws: int | None
    seed: int
    group_by_chain: bool | None
    placement: Placement | None
    memory_limit: int | None
    prediction: Prediction | None
    dims: Mapping[str, Sequence[str]]
    log_likelihood: bool
    scope: ExitStack

    def call(self, held: Call) -> Call:
        """The caller's model and arguments, and for each that is missing, the source's."""
        own = (self.model, self.args, self.kwargs)
        return Call._make(old if new is None else new for new, old in zip(own, held, strict=True))

    def with_model(self, posterior: Posterior, held: Call = NO_CALL) -> Posterior:
        """`posterior` with the model bound at its draws, if there is a model."""
        call = self.call(held)
        if call.model is None:
            return posterior
        stays, is_prior = self.placement is None, not posterior.draws and posterior.prior_draws > 0
        binding = Binding(
            self.scope, self.seed, self.memory_limit, stays, self.prediction, is_prior
        )
        model = as_model(*call, self.placement or Placement(CPU)).bind(posterior.draws, binding)
        fitted = None if held.model is None else as_model(*held)
        if (labels := model.model.labels) is not None:  # The source's own labels come first.
            dims, coords = {**labels.dims, **posterior.dims}, {**labels.coords, **posterior.coords}
            posterior = replace(posterior, dims=dims, coords=coords)
        return replace(posterior, model=model, sites=model.sites, fitted=fitted)

    def needed(self, draws: Group, sites: Sites) -> Group:
        """For a prediction, without the draws that it ignores, which need not fit their sites."""
        if self.prediction is None:
            return draws
        if not (fixed := set(fixed_by(draws, sites))):
            raise unrelated(draws, sites)
        strays = {k for k in draws if k not in sites and not matches(k, self.prediction.redraw)}
        return {name: value for name, value in draws.items() if name in fixed or name in strays}


def unrelated(draws: Group, sites: Sites) -> InvalidValueError:
    return InvalidValueError(
        f"The posterior has {quoted(draws)}, which fixes none of the model's latent sites "
        f"({quoted(names_of(sites, 'latent'))}). Pass the model that was fitted, or None for the "
        "prior."
    )
