"""A PyMC model as a log density of one flat, unconstrained tensor."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import PplDevicesError, first_line, quoted
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.placement import Placement
from ppl_devices.models.density import Jacobian, Share, require_finite
from ppl_devices.models.errors import ModelError
from ppl_devices.models.labels import Labels
from ppl_devices.models.layout import Block, Layout, Point
from ppl_devices.models.products.kernels import Kernel
from ppl_devices.models.products.product import Tape
from ppl_devices.models.pymc._labels import labels_of
from ppl_devices.models.pymc._start import Starts
from ppl_devices.models.pymc._variables import observed_variables
from ppl_devices.models.pymc.lowering.builder import Builder, LoweredGraph
from ppl_devices.models.pymc.lowering.graph import is_random, lower_function
from ppl_devices.models.pymc.shards import PyMCSurveyor


class PyMCDensity:
    """The `Density` of a `pm.Model`, in torch.

    The model's data is read once, here. `host_ops` names the Ops that PyTensor has to run.
    """

    param_names: tuple[str, ...] = ()

    def __init__(
        self,
        model: Any,
        placement: Placement,
        init: object = None,
        *,
        jacobian: Jacobian = False,
        hessian: bool = True,
    ) -> None:
        _check_variables(model)
        self.model, self._jacobian = model, jacobian
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.deterministic_names = tuple(variable.name for variable in model.deterministics)
        named = {variable.name for variable in model.free_RVs + model.deterministics}
        self.labels: Labels | None = labels_of(model).of(named)
        self.share: Share | None = None
        self._inputs = [model.rvs_to_values[rv] for rv in model.free_RVs]
        self._starts = Starts(model)
        start = self._starts.of(init)
        self.layout = Layout(
            Block(rv.name, value.shape, model.rvs_to_transforms[rv] is not None)
            for rv, value in zip(model.free_RVs, start, strict=True)
        )
        if self.layout.size == 0:
            raise ModelError("The model's free variables are all empty: there is nothing to fit.")
        self.placement, self._builder = placement, Builder(placement, recordable=not hessian)
        self.start = _joined(start).to(dtype=placement.dtype).to(placement.device)
        self.origin: Tensor | float = _joined(self._starts.default).to(dtype=placement.dtype)
        scored = model.free_RVs + observed_variables(model) + model.potentials
        self._term_names = [variable.name for variable in scored]
        terms = [term.sum() for term in model.logp(scored, jacobian=jacobian is True, sum=False)]
        for index, rv in enumerate(model.free_RVs if isinstance(jacobian, frozenset) else ()):
            if rv.name in jacobian and model.rvs_to_transforms[rv] is not None:  # type: ignore[operator]
                terms[index] = model.logp([rv], jacobian=True)
        if random := [n for n, t in zip(self._term_names, terms, strict=True) if is_random([t])]:
            raise ModelError(
                f"The log density of {quoted(random)} draws random numbers (a pm.Minibatch, a "
                f"pm.Simulator or a .dist() used as a value), so it changes at each evaluation. "
                f"Give the model all of its data, and name each random variable."
            )
        with _explaining_shapes():
            self._terms = self._lower(terms)
        self.host_ops = self._terms.host_ops
        reason = f"PyTensor runs {', '.join(self.host_ops)} on the host, for want of a torch form"
        self.engine = Engine(
            kind="traced", device=placement.device, reason=reason if self.host_ops else None
        )
        self._transformed = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
        self._untransform = self._lower(self._in_values(self._transformed), stable=False)
        self._deterministics: tuple[list[str], LoweredGraph] | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for _, kernel in self._builder.kernels.values()]

    def log_prob(self, flat: Point, tape: Tape | None = None) -> Tensor:
        return self._total(self.terms(flat, tape))

    def terms(self, flat: Point, tape: Tape | None = None) -> dict[str, Tensor]:
        """The log density of each variable and potential, whole whatever `share` is."""
        return dict(zip(self._term_names, self._terms(self._pieces(flat), tape), strict=True))

    def pointwise(self, variable: Any, flat: Tensor) -> Tensor:
        """The term of an observed variable or a potential, before it is summed."""
        return self._lower(self.model.logp([variable], jacobian=False, sum=False))(
            self._pieces(flat)
        )[0]

    def constrain(self, flat: Tensor, *, deterministic: bool = False) -> dict[str, Tensor]:
        values = self.layout.split(flat)
        pieces = list(values.values())
        names = [rv.name for rv in self._transformed]
        values.update(zip(names, self._untransform(pieces), strict=True))
        if deterministic:
            if self._deterministics is None:
                graphs = self._in_values(self.model.deterministics)
                pairs = zip(self.model.deterministics, graphs, strict=True)
                fixed = {named.name: graph for named, graph in pairs if not is_random([graph])}
                self._deterministics = (list(fixed), self._lower(list(fixed.values())))
            names, program = self._deterministics
            kept = names if self.share is None else self.share.deterministic
            found = zip(names, program(pieces), strict=True)
            values.update((name, value) for name, value in found if name in kept)
        return values

    def initial_point(
        self, init: object = None, *, seed: int = 0, spread: float | None = None
    ) -> Tensor:
        values = self._starts.of(init)
        if spread is not None:
            generator = np.random.default_rng(seed)
            for index, is_given in enumerate(self._starts.are_given(init)):
                if not is_given:
                    values[index] = values[index] + generator.uniform(
                        -spread, spread, values[index].shape
                    )
        return _joined(values).to(self.start)

    def check(
        self, flat: Tensor, where: str = "the starting point", *, for_sampling: bool = False
    ) -> Tensor:
        flat = flat.detach().requires_grad_()
        with torch.enable_grad():
            terms = self.terms(flat)
            total = self._total(terms)
        return require_finite(
            self.layout, total, flat, where, lambda: [k for k in terms if not terms[k].isfinite()]
        )

    def requiring_fixed_state(self) -> AbstractContextManager[None]:
        return nullcontext()  # A PyTensor graph has no Python state.

    def surveyor(self, sharded: Collection[str]) -> PyMCSurveyor:
        return PyMCSurveyor(self, sharded)

    def _total(self, terms: Mapping[str, Tensor]) -> Tensor:
        if (share := self.share) is not None:
            terms = {
                k: term if k in share.sites else term / share.ranks for k, term in terms.items()
            }
        return torch.stack(list(terms.values())).sum()

    def _pieces(self, flat: Point) -> list[Tensor]:
        return list(self.layout.split(flat).values())

    def _in_values(self, variables: Sequence[Any]) -> list[Any]:
        return self.model.replace_rvs_by_values(variables) if variables else []

    def _lower(self, outputs: list[Any], *, stable: bool = True) -> LoweredGraph:
        examples = dict(zip(self._inputs, self._pieces(self.start), strict=True))
        return lower_function(self._builder, examples, outputs, stable=stable)


def _joined(values: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.ravel(value) for value in values]))


@contextmanager
def _explaining_shapes() -> Iterator[None]:
    """Lowering evaluates the graph, so it is the first to meet data that do not fit together."""
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        if isinstance(error, PplDevicesError | NotImplementedError) or is_out_of_memory(error):
            raise
        raise ModelError(
            f"The model's log density cannot be evaluated: {first_line(error).rstrip('.')}. Check "
            f"its shapes and indices. If pm.set_data or set_value gave it new rows for a "
            f"prediction, put the fitted data back."
        ) from error


def _check_variables(model: Any) -> None:
    if not model.free_RVs:
        raise ModelError("The model has no unobserved variable, so there is nothing to fit.")
    if discrete := [rv.name for rv in model.free_RVs if not rv.dtype.startswith("float")]:
        raise ModelError(
            f"Discrete variables have no gradient, and the model has {quoted(discrete)}. Observe "
            f"them, or marginalise them with pm.Mixture or pymc_extras.marginalize."
        )
