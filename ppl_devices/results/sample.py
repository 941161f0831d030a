"""What `sample` and `resume` return."""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.results.held import Held


class SampleState(NamedTuple):
    """All that `resume` needs besides the model."""

    chains: ChainState
    settings: Settings
    shapes: dict[str, tuple[int, ...]]  # of the latent sites, unconstrained, in the flat order

    def __repr__(self) -> str:
        chains, dimension = self.chains.position.shape
        made = int(self.chains.iteration[0])
        return f"SampleState({chains} chains after {made} iterations, {dimension} dimensions)"


class NoState(NamedTuple):
    """Stands for the state of draws that cannot be continued, and says why when it is read."""

    reason: str

    def _refuse(self) -> Any:
        raise InvalidValueError(f"This run has draws only, and cannot be resumed. {self.reason}")

    chains = settings = shapes = property(_refuse)  # type: ignore[misc]


class Origin(NamedTuple):
    """The stock Pyro sampler that made a run's draws."""

    sampler: str
    warmup: int


class ModelCall(NamedTuple):
    """A model and its arguments, as the caller gave them."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class HeldCall(Held[ModelCall]):
    """A result's model and data.

    They are pickled apart, so that a result can be saved and opened even where they cannot.
    """

    def __init__(self, call: ModelCall | None = None, pickled: bytes | None = None) -> None:
        super().__init__(call)
        self._pickled = pickled

    def get(self) -> ModelCall | None:
        if self._pickled is not None:
            with contextlib.suppress(Exception):
                return pickle.loads(self._pickled)
        return super().get()

    def __reduce__(self) -> tuple[Any, ...]:
        with contextlib.suppress(Exception):
            return HeldCall, (None, self._pickled or pickle.dumps(super().get()))
        return HeldCall, ()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SampleResult:
    """Posterior draws, without those of warm-up.

    Attributes:
        samples: latent and deterministic sites by name, as CPU tensors (chain, draw, ...).
        stats: `diverging`, `lp`, `energy`, `step_size`, `n_steps`, `tree_depth`,
            `acceptance_rate` and `reached_max_treedepth`, each (chain, draw).
        state: where the chains stopped. It is opaque, and `policy.resume` reads it.
        engine: how the model was run.
    """

    samples: dict[str, Tensor]
    stats: dict[str, Tensor]
    state: SampleState  # or a `NoState`, which has its attributes
    engine: Engine
    _call: HeldCall = field(default_factory=HeldCall)
    _origin: Origin | None = None

    def __repr__(self) -> str:
        chains, draws = self.stats["diverging"].shape
        return (
            f"SampleResult({chains} chains of {draws} draws, sites=[{quoted(self.samples)}], "
            f"divergences={int(self.stats['diverging'].sum())}, engine={self.engine})"
        )
