"""A model as a log density of one flat, unconstrained tensor: all that an algorithm sees of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import quoted
from ppl_devices.core.placement import Placement
from ppl_devices.models.errors import ModelError
from ppl_devices.models.labels import Labels
from ppl_devices.models.layout import Layout, Point

if TYPE_CHECKING:
    from ppl_devices.models.products.kernels import Kernel
    from ppl_devices.models.products.product import Tape
    from ppl_devices.models.shard_checks import Surveyor

Jacobian = bool | frozenset[str]
REMEDY = "Check the data for NaN and for values outside the support, or pass another init."


class Share(NamedTuple):
    """One rank's part of a log density: all of its `sites`, and every other term over `ranks`."""

    sites: frozenset[str]
    ranks: int
    deterministic: frozenset[str]  # Those that are the same on every rank.


class Density(Protocol):
    """Made by `Model.density`.

    Attributes:
        model: the user's own object, which is called with `args` and `kwargs` as they were placed.
        placement: where it runs.
        engine: how `log_prob` runs before anything is compiled. Its reason holds after that too.
        param_names: the coordinates that are `pyro.param`s.
        deterministic_names: what `constrain` can add, whatever `share` is.
        start: the point given by the `init` with which it was made.
        origin: on the host, the point around which chains start at random.
        labels: of the values of a PyMC model.
        share: set by `share_density`; `log_prob` is then this rank's part.
    """

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    placement: Placement
    engine: Engine
    layout: Layout
    param_names: tuple[str, ...]
    deterministic_names: tuple[str, ...]
    start: Tensor
    origin: Tensor | float
    labels: Labels | None
    share: Share | None

    @property
    def kernels(self) -> list[Kernel]:
        """Those of the sparse matrices that it has multiplied by."""

    def log_prob(self, flat: Point, tape: Tape | None = None) -> Tensor:
        """The log density, unvalidated. Sparse products are recorded on `tape`."""

    def terms(self, flat: Point) -> dict[str, Tensor]:
        """A scalar for each site, Jacobian included. They add up to the whole, whatever `share` is.

        Sites that are summed out together have one term, under their names joined by ", ".
        """

    def constrain(self, flat: Tensor, *, deterministic: bool = False) -> dict[str, Tensor]:
        """The values of the variables, by name."""

    def initial_point(
        self, init: object = None, *, seed: int = 0, spread: float | None = None
    ) -> Tensor:
        """A flat point from what the user gave as `init`.

        What that leaves out is uniform within `spread` of `origin`, or at the centre of its
        prior if `spread` is `None`.
        """

    def check(
        self, flat: Tensor, where: str = "the starting point", *, for_sampling: bool = False
    ) -> Tensor:
        """The validated log density. A `ModelError` names any site that is at fault.

        Args:
            where: names the point in the message.
            for_sampling: validate even if the caller has switched validation off, and accept a
                model whose density changes from one evaluation to the next.
        """

    def requiring_fixed_state(self) -> AbstractContextManager[None]:
        """Raises `UntraceableError` if runs within it change the Python objects of the model."""

    def surveyor(self, sharded: Collection[str]) -> Surveyor:
        """What the check of shards reads the model through."""


def require_finite(
    layout: Layout, total: Tensor, flat: Tensor, where: str, culprits: Callable[[], Sequence[str]]
) -> Tensor:
    """`total`, detached, if it and its gradient by `flat` are finite. `culprits` names sites."""
    if not total.isfinite():
        names = culprits()
        raise ModelError(
            f"The log density is {total.item()} at {where}, because of {quoted(names)}. {REMEDY}",
            site=next(iter(names), None),
            kind="not_finite",
        )
    if total.requires_grad:
        (gradient,) = torch.autograd.grad(total, flat)
        if names := layout.names_where(~gradient.isfinite()):
            raise ModelError(
                f"The gradient for {quoted(names)} is not finite at {where}. {REMEDY}",
                site=names[0],
                kind="not_finite",
            )
    return total.detach()
