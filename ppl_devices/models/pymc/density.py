"""A PyMC model as a log density of one flat, unconstrained tensor."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pytensor
import torch
from pymc.initial_point import make_initial_point_expression, make_initial_point_fn
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import UnsupportedTypeError, quoted
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.tolerances import same_evaluation
from ppl_devices.models.density import Share, require_finite
from ppl_devices.models.errors import ModelError
from ppl_devices.models.layout import Block, Layout
from ppl_devices.models.products.kernels import Kernel
from ppl_devices.models.products.product import Tape
from ppl_devices.models.pymc.lowering.builder import Builder, LoweredGraph, NotLowered
from ppl_devices.models.pymc.lowering.graph import lower_graph
from ppl_devices.models.pymc.lowering.host import HostFunction
from ppl_devices.models.pymc.lowering.rewrites import rewritten
from ppl_devices.models.pymc.shards import PyMCSurveyor
from ppl_devices.models.start import check_names, given_value, given_values


class PyMCDensity:
    """The `Density` of a `pm.Model`, in torch.

    The model's data is read once, here. `host_ops` names the Ops that PyTensor has to run; if
    there are any, `placement` is the CPU whatever was asked for.
    """

    param_names: tuple[str, ...] = ()

    def __init__(
        self, model: Any, placement: Placement, init: object = None, *, jacobian: bool = False
    ) -> None:
        _check_variables(model)
        self.model, self._jacobian = model, jacobian
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.deterministic_names = tuple(variable.name for variable in model.deterministics)
        self.share: Share | None = None
        self._inputs = [model.rvs_to_values[rv] for rv in model.free_RVs]
        start = _initial_values(model, init)
        self.layout = Layout(
            Block(rv.name, value.shape, model.rvs_to_transforms[rv] is not None)
            for rv, value in zip(model.free_RVs, start, strict=True)
        )
        if self.layout.size == 0:
            raise ModelError("The model's free variables are all empty: there is nothing to fit.")
        self._start = _joined(start)
        self._term_names = [v.name for v in model.free_RVs + model.observed_RVs + model.potentials]
        terms = [term.sum() for term in model.logp(jacobian=jacobian, sum=False)]
        if random := [n for n, t in zip(self._term_names, terms, strict=True) if _is_random([t])]:
            raise ModelError(
                f"The log density of {quoted(random)} draws random numbers (a pm.Minibatch, a "
                f"pm.Simulator or a .dist() used as a value), so it changes at each evaluation. "
                f"Give the model all of its data, and name each random variable."
            )
        self._place(placement)
        self._terms = self._lower(terms)
        self.host_ops = self._terms.host_ops
        if self.host_ops and placement.device != CPU:
            self._place(Placement(CPU, placement.dtype))
            self._terms = self._lower(terms)
        reason = f"PyTensor runs {', '.join(self.host_ops)}, for want of a torch form"
        self.engine = Engine(
            kind="traced", device=self.placement.device, reason=reason if self.host_ops else None
        )
        self._transformed = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
        self._untransform = self._lower(self._in_values(self._transformed), stabilise=False)
        self._deterministics: tuple[list[str], LoweredGraph] | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for _, kernel in self._builder.kernels.values()]

    def log_prob(self, flat: Tensor, tape: Tape | None = None) -> Tensor:
        return self._total(self.terms(flat, tape))

    def terms(self, flat: Tensor, tape: Tape | None = None) -> dict[str, Tensor]:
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
                fixed = {named.name: graph for named, graph in pairs if not _is_random([graph])}
                self._deterministics = (list(fixed), self._lower(list(fixed.values())))
            names, program = self._deterministics
            kept = names if self.share is None else self.share.deterministic
            found = zip(names, program(pieces), strict=True)
            values.update((name, value) for name, value in found if name in kept)
        return values

    def log_likelihood(self, flat: Tensor) -> dict[str, Tensor]:
        """The log density of each observation, with the data that the model holds now."""
        observed = self.model.observed_RVs
        graphs = self.model.logp(observed, jacobian=False, sum=False) if observed else []
        return self._evaluate([rv.name for rv in observed], graphs, flat)

    def has_same_data(self, flat: Tensor) -> bool:
        """Whether the model's density at `flat` is still what it was."""
        try:
            graph = self.model.logp(jacobian=self._jacobian)
            (now,) = self._evaluate(["all"], [graph], flat).values()
        except (ValueError, RuntimeError, IndexError):  # Shapes no longer fit.
            return False
        return same_evaluation(float(now), float(self.log_prob(flat)), flat.dtype)

    def initial_point(
        self, init: object = None, *, seed: int = 0, spread: float | None = None
    ) -> Tensor:
        values = _initial_values(self.model, init)
        if spread is not None:
            given = {getattr(key, "name", key) for key in given_values(init) or ()}
            generator = np.random.default_rng(seed)
            for index, (rv, free) in enumerate(zip(self.model.free_RVs, self._inputs, strict=True)):
                if not given & {rv.name, free.name}:
                    values[index] = generator.uniform(-spread, spread, values[index].shape)
        return _joined(values).to(self.start)

    def check(
        self, flat: Tensor, where: str = "the starting point", *, allow_random: bool = False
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

    def _evaluate(self, names: list[str], graphs: list[Any], flat: Tensor) -> dict[str, Tensor]:
        return dict(zip(names, self._lower(graphs)(self._pieces(flat)), strict=True))

    def _place(self, placement: Placement) -> None:
        self.placement, self._builder = placement, Builder(placement)
        self.start = self._start.to(dtype=placement.dtype).to(placement.device)

    def _pieces(self, flat: Tensor) -> list[Tensor]:
        return list(self.layout.split(flat).values())

    def _in_values(self, variables: Sequence[Any]) -> list[Any]:
        return self.model.replace_rvs_by_values(variables) if variables else []

    def _lower(self, outputs: list[Any], *, stabilise: bool = True) -> LoweredGraph:
        builder = self._builder
        inputs = [builder.input(piece) for piece in self._pieces(self.start)]
        graph, data = rewritten(outputs) if stabilise and outputs else (outputs, {})
        with torch.no_grad():
            try:
                results = lower_graph(
                    builder, graph, data | dict(zip(self._inputs, inputs, strict=True))
                )
            except NotLowered as error:
                constants = {v: v.type.make_constant(known.value) for v, known in data.items()}
                whole = clone_replace(graph, constants)
                function = HostFunction(self._inputs, whole, str(error), self.start)
                results = builder.emit_many(len(whole), function, *inputs, role=f"host:{error}")
        return builder.finish(inputs, results)


def _joined(values: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.ravel(value) for value in values]))


def _is_random(outputs: Sequence[Any]) -> bool:
    return any(isinstance(variable.type, RandomType) for variable in graph_inputs(outputs))


def _check_variables(model: Any) -> None:
    if not model.free_RVs:
        raise ModelError("The model has no unobserved variable, so there is nothing to fit.")
    if discrete := [rv.name for rv in model.free_RVs if not rv.dtype.startswith("float")]:
        raise ModelError(
            f"Discrete variables have no gradient, and the model has {quoted(discrete)}. Observe "
            f"them or sum them out, with pm.Mixture or pymc_extras.marginalize."
        )


def _initial_values(model: Any, init: Any) -> list[np.ndarray]:
    """PyMC's own starting point, unconstrained, with `init` in place of the defaults."""
    given = given_values(init)
    if given is None:
        raise UnsupportedTypeError(
            f"init must be a dict of values by variable name, or a MapResult; "
            f"found {type(init).__name__}."
        )
    given = {key.name if isinstance(key, Variable) else key: v for key, v in given.items()}
    defaults = _evaluate_start(model, {}, transformed=not given)
    if not given:
        return _checked_start(model, defaults)
    ignored = [variable.name for variable in model.deterministics + model.value_vars]
    check_names(given, [rv.name for rv in model.free_RVs], ignored)
    overrides = {
        rv: given_value(rv.name, given[rv.name], default.shape).cpu().double().numpy().copy()
        for rv, default in zip(model.free_RVs, defaults, strict=True)
        if rv.name in given
    }
    start = _evaluate_start(model, overrides, transformed=True)
    for index, rv in enumerate(model.free_RVs):
        # As in the result of pm.find_MAP, such as "sigma_log__".
        if rv.name not in given and (name := model.rvs_to_values[rv].name) in given:
            start[index] = given_value(name, given[name], start[index].shape).cpu().double().numpy()
    return _checked_start(model, start)


def _checked_start(model: Any, start: list[np.ndarray]) -> list[np.ndarray]:
    for rv, value in zip(model.free_RVs, start, strict=True):
        if not np.isfinite(value).all():
            raise ModelError(
                f'The starting value of "{rv.name}" is not finite, or not strictly inside its '
                f"support. Pass one that is, with init={{{rv.name!r}: ...}}.",
                site=rv.name,
                kind="start",
            )
    return start


def _evaluate_start(
    model: Any, overrides: Mapping[Any, np.ndarray], *, transformed: bool
) -> list[np.ndarray]:
    with pytensor.config.change_flags(cxx=""):
        graphs = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies={**model.rvs_to_initial_values, **overrides},
            return_transformed=transformed,
        )
    if _is_random(graphs):
        draw = make_initial_point_fn(
            model=model, overrides=dict(overrides), return_transformed=transformed
        )
        return [np.array(value, dtype=np.float64) for value in draw(0).values()]
    results = lower_graph(Builder(Placement(CPU, torch.float64)), graphs, {})
    return [np.array(result.array, dtype=np.float64) for result in results]
