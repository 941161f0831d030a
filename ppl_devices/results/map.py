"""The result of `find_map`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.checks import checked_seed, whole_number
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.threads import one_at_a_time
from ppl_devices.models.labels import Labels
from ppl_devices.results.held import Held  # Pickles of version 0.1.0 look for it here.

if TYPE_CHECKING:
    from ppl_devices.models.density import Density
    from ppl_devices.models.model import Model
    from ppl_devices.results.sample import SampleResult


class Fit(Protocol):
    """What a result keeps of its model."""

    @property
    def model(self) -> Model | None: ...

    @property
    def density(self) -> Density: ...

    @property
    def position(self) -> Tensor: ...

    def standard_errors(self, name: str, index: Any) -> Tensor: ...

    def draw(self, count: int, seed: int | None, engine: Engine) -> SampleResult: ...


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MapResult:
    """The mode of a posterior, or the best point found on the way to it.

    Attributes:
        values: constrained values by name, as CPU tensors: latent variables, `pyro.param`s and
            deterministic variables.
        converged: whether this is a local maximum, to within the tolerance.
        at_boundary: the variables that have an entry on the edge of their constraint.
        message: why the search ended.
        logp: the log joint density at `values`, without Jacobians; with `integrated`, the log
            marginal density of the other variables.
        evaluations: how many gradients and Hessian-vector products were taken.
        engine: where the model was evaluated.
        integrated: the variables that were integrated out. They are at their conditional mode.
        logp_error: the Monte Carlo standard error of `logp`, or zero if it is exact.
        monte_carlo_errors: those of the values that were not integrated, if `logp` has one.
    """

    values: dict[str, Tensor]
    converged: bool
    at_boundary: tuple[str, ...]
    message: str
    logp: float
    evaluations: int
    engine: Engine
    _params: tuple[str, ...] = ()  # Which values are `pyro.param`s.
    _fit: Held[Fit] = field(default_factory=Held)
    _labels: Labels | None = None  # Only a PyMC model has any.
    integrated: tuple[str, ...] = ()
    logp_error: float = 0.0
    monte_carlo_errors: dict[str, Tensor] | None = None
    _joint_logp: float | None = None  # What `logp` would be without `integrated`.

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else f"not converged: {self.message}"
        edges = f"at_boundary=[{quoted(self.at_boundary)}], " if self.at_boundary else ""
        edges += f"integrated=[{quoted(self.integrated)}], " if self.integrated else ""
        return (
            f"MapResult({outcome}, logp={self.logp:.6g}, values=[{quoted(self.values)}], {edges}"
            f"{self.evaluations} evaluations, engine={self.engine})"
        )

    @one_at_a_time
    def standard_errors(self, name: str, index: Any = None) -> Tensor:
        """Marginal standard errors of `values[name][index]`, by the Laplace approximation.

        Args:
            index: positions, coordinate labels, or a dict of labels by dimension. Each entry is
                exact, and costs a solve. Without an index, the errors of a large variable are
                estimated from draws, and a warning says so.
        """
        if name not in self.values:
            known = quoted(self.values, limit=20)
            raise InvalidValueError(f"The result has no variable {name!r}. It has {known}.")
        return self._at_maximum("Standard errors", name).standard_errors(name, index)

    def draw(self, n: int, seed: int | None = None) -> SampleResult:
        """`n` draws of every variable from the Laplace approximation, as one chain.

        Args:
            seed: by default a fresh one. The global generators are neither read nor changed.
        """
        count, seed = whole_number("n", n, 1), checked_seed(seed)
        return self._at_maximum("Draws").draw(count, seed, self.engine)

    def _at_maximum(self, wanted: str, name: str | None = None) -> Fit:
        if not self.converged:
            raise InvalidValueError(
                f"{wanted} need a maximum, and the search did not converge. {self.message}"
            )
        edges = quoted(self.at_boundary)
        # With its scale held at zero, an integrated effect just drops out of the model.
        if self.at_boundary and (not self.integrated or name in self.at_boundary):
            raise InvalidValueError(
                f"The maximum is on the boundary of {edges}, where the posterior is not close to "
                f"normal, so {wanted.lower()} would mislead. Draw from the posterior instead, or "
                f"use a prior that vanishes at the boundary, such as Gamma(2, rate)."
            )
        fit = self._fit.get()
        if fit is None:
            also = f", integrate={list(self.integrated)}" if self.integrated else ""
            raise InvalidValueError(
                f"This result was saved without its model. Run find_map(model, init=result{also}), "
                f"which is quick, and ask the new result."
            )
        if self.at_boundary:
            warn(
                f"{wanted} hold {edges} on the boundary, and leave out the uncertainty there. To "
                f"keep a scale off zero, give it a prior such as Gamma(2, rate)."
            )
        return fit
