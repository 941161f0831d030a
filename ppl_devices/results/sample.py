"""What `sample` and `resume` return."""

import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, quoted
from ppl_devices.models.labels import Labels
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.results.held import Held


class Fingerprint(NamedTuple):
    """What a run's model gave at some of its positions, by which to know that model again."""

    positions: Tensor  # (position, dimension), unconstrained
    figures: dict[str, Tensor]  # (position,), by description; 0 where a figure is absent


class SampleState(NamedTuple):
    """All that `resume` needs besides the model.

    Attributes:
        sites: as given to `sample`.
        thinned_divergences: those among the draws that `thin` left out.
        groups: a number for each chain, if chains began in groups, each group from one point.
    """

    chains: ChainState
    settings: Settings
    shapes: dict[str, tuple[int, ...]]  # of the latent sites, unconstrained, in the flat order
    sites: tuple[str, ...] | None = None
    thin: int = 1
    thinned_divergences: int = 0
    groups: Tensor | None = None
    fingerprint: Fingerprint | None = None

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
    """What made a run's draws, if our NUTS did not: a stock Pyro sampler, or `MapResult.draw`."""

    sampler: str
    warmup: int
    params: list | None = None  # The draws that are of `pyro.param`s.
    log_density: float | None = None  # of the first draw, without Jacobians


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


class _Samples(dict[str, Tensor]):
    """Draws by site. Some are found by name but are not listed."""

    unlisted: Mapping[str, Tensor] = {}
    sites: Sequence[str] | None = None

    def __missing__(self, name: str) -> Tensor:
        if name not in self.unlisted and self.sites is not None:
            raise KeyError(
                f'"{name}" was not kept: the run was made with sites=[{quoted(self.sites)}]. '
                f"Sample again with it among them."
            )
        return self.unlisted[name]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a kind of dict that `torch.load` accepts."""
        return OrderedDict(self).__reduce__()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SampleResult:
    """Posterior draws, without those of warm-up.

    Attributes:
        samples: the latent and deterministic sites kept, as CPU tensors (chain, draw, ...).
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
    _labels: Labels | None = None  # Only a PyMC model has any.

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws by site name, as Pyro's `MCMC` gives them and its `Predictive` takes them.

        A deterministic site can be looked up, but is listed only if `sites=` chose it, since
        `Predictive` would keep its values even for new data.

        Args:
            group_by_chain: whether they start with (chain, draw), or with one axis for both.
        """
        if not isinstance(group_by_chain, bool):
            raise UnsupportedTypeError(
                f"group_by_chain must be True or False; found {group_by_chain!r}."
            )
        every = {k: v if group_by_chain else v.flatten(0, 1) for k, v in self.samples.items()}
        if isinstance(self.state, NoState):
            return every
        listed = self.state.shapes if self.state.sites is None else every
        samples = _Samples({name: x for name, x in every.items() if name in listed})
        samples.unlisted, samples.sites = every, self.state.sites
        return samples

    def summary(self, **options: Any) -> Any:
        """ArviZ's table of means, intervals, ESS and R-hat. `options` go to `arviz.summary`."""
        from ppl_devices.export.to_arviz import summary

        if self._origin is not None and self._origin.sampler == "Laplace":
            options.setdefault("kind", "stats")  # ESS and R-hat say nothing of an approximation.
        try:
            return summary(self, options)
        except KeyError as error:
            if not isinstance(self.state, NoState) and self.state.sites is not None:
                error.add_note(f"The run kept only sites=[{quoted(self.state.sites)}].")
            raise

    def __repr__(self) -> str:
        chains, draws = self.stats["diverging"].shape
        return (
            f"SampleResult({chains} chain{'s' * (chains != 1)} of {draws} draws, "
            f"sites=[{quoted(self.samples)}], "
            f"divergences={int(self.stats['diverging'].sum())}, engine={self.engine})"
        )


def dropped_latents(run: SampleResult) -> list[str]:
    """The latent sites that `sites=` did not keep, and which a prediction would need."""
    if isinstance(run.state, NoState) or run.state.sites is None:
        return []
    return [name for name in run.state.shapes if name not in run.samples]


def with_depth_limit(stats: dict[str, Tensor], settings: Settings) -> dict[str, Tensor]:
    """The first release did not record this statistic. A full tree is the nearest sign of it."""
    return {"reached_max_treedepth": stats["n_steps"] == 2**settings.max_depth - 1} | stats
