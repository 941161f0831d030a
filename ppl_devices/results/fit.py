"""What `fit` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import PplDevicesError, quoted
from ppl_devices.results.held import Held
from ppl_devices.results.sample import HeldCall

Stop = Literal["steps", "patience", "batches", "interrupt", "non-finite"]


class HeldParameters(Held[Any]):
    """The tensors that were trained, and what they held when the fit ended."""

    def __init__(
        self, values: Mapping[str, tuple[Tensor, Any]], live: Mapping[str, Tensor]
    ) -> None:
        super().__init__((values, live))

    def values(self) -> Mapping[str, tuple[Tensor, Any]]:
        """By name, the unconstrained value and its constraint."""
        return self._get()[0]  # type: ignore[index]

    def live(self) -> Mapping[str, Tensor]:
        return self._get()[1]  # type: ignore[index]


class Unfilled(NamedTuple):
    """The part of a loaded fit that was given no code to go into."""

    content: dict[str, Any]  # as in the file, so that it can be saved again
    obstacle: str | None  # why nothing can be drawn from the fit, if that is so


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FitResult:
    """A fitted guide. The parameter store, the guide and the optimiser hold the fit too.

    Attributes:
        losses: one for each step taken, as a float64 CPU tensor.
        params: a snapshot of the constrained parameters by name, as CPU tensors.
        guide: the guide that was passed, now trained.
        optim: the optimiser. Pass it to another `fit` or to an `SVI` to carry on.
        engine: how the steps were run.
        stopped_by: `"steps"` if all were taken, else `"patience"`, `"batches"` (they ran out),
            `"interrupt"` or `"non-finite"`.

    In a fit from `policy.load`, `guide` and `optim` are `None` unless they could be restored.
    """

    losses: Tensor
    params: dict[str, Tensor]
    guide: Any
    optim: Any
    engine: Engine
    stopped_by: Stop
    _call: HeldCall = field(default_factory=HeldCall)
    _parameters: HeldParameters = field(default_factory=lambda: HeldParameters({}, {}))
    _streamed: bool = False
    _unfilled: Held[Unfilled] = field(default_factory=Held)

    def __repr__(self) -> str:
        last = f", last loss={self.losses[-1]:.6g}" if len(self.losses) else ""
        return (
            f"FitResult({len(self.losses)} steps{last}, params=[{quoted(self.params)}], "
            f"engine={self.engine})"
        )


class NonFiniteLossError(PplDevicesError, FloatingPointError, ValueError, RuntimeError):
    """A loss or its gradient was not finite. The last good parameters are kept.

    Attributes:
        step: the step, counting from 0.
        site: the name of the site to blame, if one was found.
        result: the fit up to that step.
    """

    step: int
    site: str | None
    result: FitResult
