"""A PyMC model as a `BoundModel`: what `predict` and the export ask of it."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
import torch
from pymc.backends.arviz import find_constants, find_observations
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph.traversal import ancestors, graph_inputs
from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.placement import CPU, Placement, has_float64
from ppl_devices.models.forward import (
    LOG_JOINT,
    Binding,
    BoundModel,
    Draws,
    DrawStream,
    Evaluation,
    Key,
    Prediction,
    Quantity,
)
from ppl_devices.models.model import Model
from ppl_devices.models.pymc._forward import Sampler
from ppl_devices.models.pymc._variables import observed_variables
from ppl_devices.models.pymc.lowering.builder import Builder
from ppl_devices.models.pymc.lowering.graph import is_random, lower_function
from ppl_devices.models.sites import Kind, Site, Sites, fixed_draws, matches, warn_of_ignored_data
from ppl_devices.sparse import Part

_BLOCK_BYTES = 2**25
_TOO_LARGE = "Export fewer draws, or pass log_likelihood=False."


class BoundPyMCModel:
    """It reads the model's data whenever it is asked for something."""

    def __init__(self, model: Model, draws: Draws, binding: Binding) -> None:
        self.model, self._source, self._binding = model, model.source, binding
        observations = {} if binding.prediction else find_observations(self._source)
        self.data: Mapping[str, Tensor] = {
            name: torch.from_numpy(np.array(value)) for name, value in observations.items()
        }
        self.sites = _sites(self._source, draws, self.data, binding.prediction)
        self.arguments: Mapping[str, Any] = {} if binding.prediction else _constants(self._source)

    def rebind(self, draws: Draws, prediction: Prediction) -> BoundModel:
        return BoundPyMCModel(self.model, draws, self._binding._replace(prediction=prediction))

    def forward(
        self,
        draws: Draws,
        count: int,
        names: Collection[str],
        seed: int,
        fitted: Model | None = None,
    ) -> DrawStream[str]:
        source, fixed = self._source, self._fixed(draws, CPU)
        self._warn_of_priors(draws, fixed)
        given = [name for name, site in self.sites.items() if site.given]
        read = set(ancestors([source[k] for k in names], [source[k] for k in (*fixed, *given)]))
        observed = [rv.name for rv in observed_variables(source) if rv in read]
        warn_of_ignored_data([name for name in observed if name not in (*names, *given)])
        sampler, dtype = Sampler(source, names, fixed, given, count), self.model.placement.dtype

        def start() -> Callable[[int], dict[str, Tensor]]:
            draw = sampler.seeded(seed)

            def at(row: int) -> dict[str, Tensor]:
                values = draw({name: x[row].numpy() for name, x in fixed.items()})
                tensors = {name: torch.from_numpy(np.array(x)) for name, x in values.items()}
                return {k: x.to(dtype) if x.is_floating_point() else x for k, x in tensors.items()}

            return at

        return _OneByOne(start, count, self._binding.memory_limit)

    def evaluate(self, draws: Draws, count: int, kinds: Collection[str]) -> Evaluation:
        source = self._source
        device = CPU if self._binding.stays else self.model.placement.device
        placement = Placement(device, torch.float64 if has_float64(device) else torch.float32)
        inputs = {rv: rv.type() for rv in source.free_RVs}
        graphs = _graphs(source, inputs, kinds, draws)
        fixed = self._fixed(draws, device, placement.dtype)
        absent = {free: rv.name for rv, free in inputs.items() if rv.name not in fixed}
        left_out: dict[Quantity, str] = {}
        for key, graph in graphs.items():
            if missing := [absent[v] for v in graph_inputs([graph]) if v in absent]:
                left_out[key] = f"it depends on {quoted(missing)}, which has no draws"
            elif is_random([graph]):
                left_out[key] = "it draws random numbers"
        keys = [key for key in graphs if key not in left_out]
        function = lower_function(
            Builder(placement),
            {inputs[source[name]]: values[0] for name, values in fixed.items()},
            [graphs[key] for key in keys],
        )

        def at(row: int) -> dict[Quantity, Tensor]:
            return dict(zip(keys, function([x[row] for x in fixed.values()]), strict=True))

        found = _OneByOne(lambda: at, count, self._binding.memory_limit).gather(_TOO_LARGE)
        return Evaluation(found, left_out, dict(self.data))

    def _fixed(
        self, draws: Draws, device: torch.device, dtype: torch.dtype | None = torch.float64
    ) -> dict[str, Tensor]:
        return {
            name: x.detach()
            .to(CPU)
            .to(torch.int64 if self.sites[name].discrete else dtype)
            .to(device)
            for name, x in fixed_draws(draws, self.sites).items()
        }

    def _warn_of_priors(self, draws: Draws, fixed: Collection[str]) -> None:
        sites = self.sites
        undrawn = [k for k, site in sites.items() if site.kind == "latent" and k not in fixed]
        if undrawn and self._source.potentials:
            warn(f"{quoted(undrawn)} is drawn from its prior, without the model's potentials.")
        unmeant = [name for name in undrawn if draws and not sites[name].redrawn]
        if unmeant and (strays := [name for name in draws if name not in sites]):
            warn(
                f"{quoted(unmeant)} has no draws, so its prior is used, and the draws of "
                f"{quoted(strays)} belong to no variable. Check the names."
            )
            return
        upstream = set(ancestors(self._source.observed_RVs)) if unmeant else set()
        if informed := [name for name in unmeant if self._source[name] in upstream]:
            warn(
                f"The posterior has no draws of {quoted(informed)}, which the observations depend "
                "on, so it is drawn from its prior and deterministic variables are computed from "
                "that. Keep its draws, or name it in redraw= if the prior is meant."
            )


class _OneByOne(DrawStream[Key]):
    """`start()` gives the function from a draw's number to its results, to be called in order."""

    def __init__(
        self,
        start: Callable[[], Callable[[int], dict[Key, Tensor]]],
        count: int,
        memory_limit: int | None,
    ) -> None:
        self._start, self.count, self.device, self.memory_limit = start, count, CPU, memory_limit
        self.first = {key: value.to(CPU) for key, value in start()(0).items()}

    def run(self, consume: Callable[[slice, dict[Key, Tensor]], None]) -> None:
        # A block is held twice while it is stacked.
        budget = min(_BLOCK_BYTES, (self.memory_limit or 4 * _BLOCK_BYTES) // 4)
        length = max(1, budget // (1 + sum(value.nbytes for value in self.first.values())))
        at = self._start()
        for first in range(0, self.count, length):
            rows = [at(row) for row in range(first, min(first + length, self.count))]
            block = {key: torch.stack([row[key] for row in rows]).to(CPU) for key in self.first}
            consume(slice(first, first + len(rows)), block)


def _constants(model: Any) -> dict[str, Any]:
    """The model's `pm.Data`, without the arrays of sparse matrices that only the likelihood reads.

    `pm.sample_posterior_predictive` takes data that an export lacks to have changed, and then
    draws every variable that depends on it from its prior.
    """
    in_priors = set(ancestors(model.free_RVs))
    return {
        name: value
        for name, value in find_constants(model).items()
        if not isinstance(model[name], Part) or model[name] in in_priors
    }


def _sites(
    model: Any, draws: Draws, data: Mapping[str, Tensor], prediction: Prediction | None
) -> Sites:
    shapes = {name: tuple(value.shape) for name, value in data.items()}
    for variable in model.deterministics:
        if (drawn := draws.get(variable.name)) is not None:
            shapes[variable.name] = tuple(drawn.shape[drawn.dim() - variable.ndim :])
    # A prediction reads only the shapes of the latent variables.
    unknown = [] if prediction else [v for v in model.deterministics if v.name not in shapes]
    shapes |= _inferred_shapes(model, [*model.free_RVs, *unknown])
    kinds: dict[Kind, list[Any]] = {
        "latent": model.free_RVs,
        "observed": observed_variables(model),
        "deterministic": model.deterministics,
        "factor": model.potentials,
    }
    redraw, given = prediction or Prediction()
    sites = {
        variable.name: Site(
            kind=kind,
            shape=shapes.get(variable.name, ()),
            event_dim=0,
            plates=(),
            point_shape=None,
            discrete=kind != "deterministic" and not variable.dtype.startswith("float"),
            redrawn=kind == "latent" and matches(variable.name, redraw),
            given=kind == "observed" and matches(variable.name, given),
        )
        for kind, variables in kinds.items()
        for variable in variables
    }
    return {name: sites[name] for name in model.named_vars if name in sites}


def _inferred_shapes(model: Any, variables: list[Any]) -> dict[str, tuple[int, ...]]:
    with pytensor.config.change_flags(cxx=""):
        shapes = pytensor.function(
            [],
            [pt.as_tensor(variable.shape, dtype="int64") for variable in variables],
            givens=[(rv, model.rvs_to_values[rv]) for rv in observed_variables(model)],
            mode="FAST_COMPILE",
            on_unused_input="ignore",
        )()
    return {v.name: tuple(shape.tolist()) for v, shape in zip(variables, shapes, strict=True)}


def _graphs(
    model: Any, inputs: dict[Any, Any], kinds: Collection[str], drawn: Collection[str]
) -> dict[Quantity, Any]:
    """The quantities of these kinds, in terms of `inputs`: the constrained free variables."""
    observed = observed_variables(model)
    values = {rv: model.rvs_to_values[rv] for rv in observed} | inputs
    wanted = model.deterministics if "deterministic" in kinds else []
    deterministics = [variable for variable in wanted if variable.name not in drawn]
    in_values = functools.partial(replace_rvs_by_values, rvs_to_values=values)
    graphs = {
        ("deterministic", variable.name): graph
        for variable, graph in zip(deterministics, in_values(deterministics), strict=True)
    }
    if set(kinds) - {"deterministic"}:
        found = transformed_conditional_logp(
            list(values), rvs_to_values=values, rvs_to_transforms={}
        )
        terms = {rv: _in_order_of(rv, term) for rv, term in zip(values, found, strict=True)}
        graphs |= {("likelihood", rv.name): terms[rv] for rv in observed if "likelihood" in kinds}
        graphs |= {("prior", rv.name): terms[rv] for rv in inputs if "prior" in kinds}
        if "joint" in kinds:
            graphs[LOG_JOINT] = sum(x.sum() for x in (*found, *in_values(model.potentials)))
    return graphs


def _in_order_of(rv: Any, term: Any) -> Any:
    """With `pymc.dims`, a log density need not have its axes in the order of its variable's."""
    dims = getattr(term.type, "dims", None)
    return term if dims is None else term.transpose(*(dim for dim in rv.dims if dim in dims))
