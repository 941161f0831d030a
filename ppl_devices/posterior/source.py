"""What a reader is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from ppl_devices.core.placement import Placement
from ppl_devices.models.sites import Site

if TYPE_CHECKING:
    from ppl_devices.models.pyro.forward.handlers import Missing
    from ppl_devices.models.pyro.forward.runner import Runner
    from ppl_devices.models.pyro.sandbox import Isolation

Group = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Request:
    """The caller's options, as far as readers need them."""

    ignores_data: ClassVar[bool] = False

    model: Callable[..., Any] | None
    args: tuple[Any, ...] | None
    kwargs: Mapping[str, Any] | None
    dims: Mapping[str, Sequence[str]]
    log_likelihood: bool
    draws: int | None
    group_by_chain: bool | None
    seed: int | None
    cleanup: ExitStack
    placement: Placement | None = None  # by default, where the model or its tensors are
    memory_limit: int | None = None

    @cached_property
    def isolation(self) -> Isolation:
        """Entered at first use, so that a source without a Pyro model does not load Pyro."""
        from ppl_devices.models.pyro.sandbox import isolated

        return self.cleanup.enter_context(isolated(self.seed))

    def bind(
        self,
        draws: Mapping[str, Tensor],
        model: Callable[..., Any] | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Runner | None:
        """The caller's model and arguments, or else those that the source holds."""
        model = model if self.model is None else self.model
        return None if model is None else self.bind_function(model, draws, args, kwargs)

    def bind_function(
        self,
        fn: Callable[..., Any],
        draws: Mapping[str, Tensor],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        missing: Missing = "fill",
    ) -> Runner:
        from ppl_devices.models.pyro.forward.runner import bind

        self.isolation.protect(fn)
        if self.args is not None:
            args = self.args
        if self.kwargs is not None:
            kwargs = self.kwargs
        return bind(
            fn,
            tuple(args),
            kwargs or {},
            draws,
            missing=missing,
            at=self.placement,
            memory_limit=self.memory_limit,
            ignore_data=self.ignores_data and missing == "fill",
        )

    def needed(self, draws: Group, sites: Mapping[str, Site]) -> Group:
        """Those of a source's draws that the caller has a use for."""
        return draws

    def needs_only_parameters(self, drawn: Sequence[str], sites: Mapping[str, Site]) -> bool:
        """Whether the caller can do without all the sites that a guide draws."""
        return False


@dataclass(frozen=True, kw_only=True)
class Source:
    """What a reader found. Tensors may be on any device, and are never written to."""

    draws: Group  # (chain, draw, ...)
    stats: Group = field(default_factory=dict)  # (chain, draw), under ArviZ's names
    program: Runner | None = None
    # `lp` is the model's log joint plus this, unless `stats` has it. None gives no `lp`.
    lp_offset: Tensor | float | None = 0.0
    # For a Hamiltonian sampler that kept no energy: the number of its unconstrained coordinates.
    momenta: int = 0
    attrs: dict[str, Any] = field(default_factory=dict)

    # For a source that makes predictions.
    prior_draws: int = 0
    predicts: bool = False
    predicted_sites: Sequence[str] = ()

    # For a source that holds, without a model, what a model would give.
    groups: dict[str, Group] = field(default_factory=dict)
    sites: Mapping[str, Site] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the caller's come first
    coords: Mapping[str, Any] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)
