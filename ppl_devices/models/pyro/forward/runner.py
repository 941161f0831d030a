"""A model or a guide with its arguments, ready to be run at one draw."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn

from ppl_devices.core.autograd import without_autocast
from ppl_devices.core.errors import InvalidValueError, PplDevicesError, quoted
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.forward import Prediction
from ppl_devices.models.pyro.advice import explaining_arrays
from ppl_devices.models.pyro.forward._dependencies import (
    PARAMETERS,
    Parents,
    ancestors,
    find_parents,
)
from ppl_devices.models.pyro.forward.blocks import does_not_fit
from ppl_devices.models.pyro.forward.handlers import (
    Enumerate,
    Explore,
    Missing,
    Substitute,
    fixed_rows,
)
from ppl_devices.models.pyro.forward.placing import placed_arguments, placements
from ppl_devices.models.pyro.forward.traces import describe, sample_nodes, subsampled_plates
from ppl_devices.models.sites import Kind, Site, names_of
from ppl_devices.transfer.wrap import unwrap

_Widened = dict[str, tuple[int, int]]  # for each plate, the rows that it asked for and got


class ModelRunError(PplDevicesError, RuntimeError, ValueError):
    """The user's model or guide raised an error."""


@dataclass(frozen=True, kw_only=True)
class Runner:
    """Made by `bind`. Use it inside a `sandbox`."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    placement: Placement
    memory_limit: int | None = None
    all_rows: bool = True
    sites: Mapping[str, Site] = field(default_factory=dict)
    # The value of each latent and observed site in the run that found the sites.
    explored: Mapping[str, Tensor] = field(default_factory=dict)
    fresh: frozenset[str] = frozenset()  # the observed sites that a prediction draws afresh
    subsampled: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    parameters: tuple[str, ...] = ()
    new_parameters: tuple[str, ...] = ()  # those that were not in the parameter store

    def names(self, kind: Kind) -> list[str]:
        return names_of(self.sites, kind)

    def undrawn(self, draws: Collection[str]) -> list[str]:
        return [name for name in self.names("latent") if name not in draws]

    @property
    def nesting(self) -> int:
        """How many batch axes the model uses, declared by plates or not."""
        return max((len(site.point_shape or ()) for site in self.sites.values()), default=0)

    @property
    def data(self) -> dict[str, Tensor]:
        return {name: self.explored[name] for name in self.names("observed")}

    @functools.cached_property
    def parents(self) -> Parents:
        return find_parents(self.fn, self.explored, self.placement, self._trace)

    def run(
        self,
        values: Mapping[str, Tensor],
        *,
        missing: Missing = "fill",
        summed: Collection[str] = (),
    ) -> Any:
        """The trace at one draw, with the sites in `summed` enumerated."""
        handler = Substitute(
            values,
            self.placement,
            missing=missing,
            summed=set(summed),
            fresh=self.fresh,
            explored=self.explored,
        )
        fn = handler(self.fn)
        if summed:
            fn = Enumerate(first_available_dim=-1 - self.nesting)(fn)
        trace = self._trace(fn)
        found = {name for name, node in trace.nodes.items() if node["type"] == "sample"}
        if found != self.sites.keys():
            raise InvalidValueError(
                f"The sites {quoted(sorted(found ^ self.sites.keys()))} exist in some runs of "
                f"{name_of(self.fn)} and not in others; every draw must have the same sites. "
                "Use poutine.mask in place of the branch, or pass the draws without the model."
            )
        return trace

    def named_arguments(self) -> dict[str, Any]:
        """The arguments under the names that the function gives them."""
        positional = [
            parameter.name
            for parameter in _signature(self.fn).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        positional += [f"arg_{index}" for index in range(len(positional), len(self.args))]
        return {**dict(zip(positional, self.args, strict=False)), **self.kwargs}

    def _trace(self, fn: Callable[..., Any], widened: _Widened | None = None) -> Any:
        rows = fixed_rows({} if widened is None else widened, all_rows=self.all_rows)
        with rows, without_autocast(), explaining_arrays():
            return poutine.trace(fn).get_trace(*self.args, **self.kwargs)


def bind(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    draws: Mapping[str, Tensor],
    *,
    missing: Missing = "fill",
    at: Placement | None = None,
    memory_limit: int | None = None,
    prediction: Prediction | None = None,
) -> Runner:
    """Find where `fn` runs and which sites it has, by running it at the first of `draws`.

    Args:
        at: where it must run. By default its wrap, its arguments or the draws decide.
        prediction: if it is bound for one. The observed values may then be of any size.
    """
    try:
        _signature(fn).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidValueError(
            f"{name_of(fn)} cannot be called with the {len(args) + len(kwargs)} arguments found: "
            f"{error}. Pass the model's arguments as args=(...) and kwargs={{...}}."
        ) from error
    if at is not None:
        args, kwargs = placed_arguments((args, kwargs), Placement(at.device))
    unbound = Runner(
        fn=fn, args=args, kwargs=kwargs, placement=at or Placement(CPU), memory_limit=memory_limit
    )
    runner, handler = _explore(unbound, draws, at, missing, prediction, ())
    if estimates := _estimates(runner, [k for k in handler.unobserved_deltas if k in draws]):
        again, _ = _explore(unbound, draws, at, missing, prediction, estimates)
        runner = replace(again, new_parameters=runner.new_parameters)
    return runner if prediction is None else replace(runner, fresh=_fresh(runner, draws))


def _estimates(runner: Runner, deltas: list[str]) -> list[str]:
    """The `Delta` sites that hold a fitted estimate, for which a posterior's draws stand in.

    A model of `pyro.contrib.gp` swaps its priors for such sites when it predicts. Their values come
    from parameters, or from an auxiliary site. Any other `Delta` is a deterministic site.
    """

    def is_estimate(name: str) -> bool:
        sites = runner.parents[name] - {PARAMETERS}
        is_auxiliary = all(k in runner.sites and runner.sites[k].auxiliary for k in sites)
        return bool(runner.parents[name]) and is_auxiliary

    return [name for name in deltas if is_estimate(name)]


def _fresh(runner: Runner, drawn: Container[str]) -> frozenset[str]:
    """A conditioned site is a known parameter, and not data, if other sites depend on it."""
    conditioned = {name for name, site in runner.sites.items() if site.conditioned}
    others = set(names_of(runner.sites, "latent", "observed", "factor")) - conditioned
    needed = ancestors(runner.parents, others) if conditioned else set()
    known = {name for name in conditioned if name in needed or name in drawn}
    return frozenset(k for k in runner.names("observed") if not runner.sites[k].given) - known


def _explore(
    unbound: Runner,
    draws: Mapping[str, Tensor],
    at: Placement | None,
    missing: Missing,
    prediction: Prediction | None,
    estimates: Container[str],
) -> tuple[Runner, Explore]:
    """Try each way to run the model, on all the rows of its plates and then on a minibatch."""
    fn, args, kwargs = unbound.fn, unbound.args, unbound.kwargs
    failure: Exception | None = None
    new_parameters: list[str] = []
    for all_rows in (True, False):
        for placed, placement in placements(fn, [*args, *kwargs.values()], draws, at):
            runner = replace(unbound, fn=placed, placement=placement, all_rows=all_rows)
            handler = Explore(draws, placement, missing, prediction, estimates)
            handler.new_parameters = new_parameters  # a failed attempt may have made them
            try:
                return _described(runner, handler), handler
            except Exception as error:
                if is_out_of_memory(error):
                    raise does_not_fit(placement.device, error) from error.with_traceback(None)
                failure = error if all_rows else failure
    if isinstance(failure, PplDevicesError):
        raise failure
    raise ModelRunError(
        f"{name_of(fn)} failed when it was run with {len(args) + len(kwargs)} arguments"
        f"{' at the first draw' if draws else ''}. Pass arguments like those it was fitted with, "
        f"as args=(...) and kwargs={{...}}. It raised {type(failure).__name__}: {failure}"
    ) from failure


def _described(runner: Runner, handler: Explore) -> Runner:
    widened: _Widened = {}
    nodes = sample_nodes(runner._trace(handler(runner.fn), widened))
    sites = {name: describe(node, **handler.roles[name]) for name, node in nodes.items()}
    _check_one_row_is_not_stretched(runner, sites, widened)
    random = names_of(sites, "latent", "observed")
    return replace(
        runner,
        sites=sites,
        explored={name: torch.as_tensor(nodes[name]["value"]) for name in random},
        subsampled=subsampled_plates(nodes),
        parameters=tuple(handler.parameters),
        new_parameters=tuple(handler.new_parameters),
    )


def _check_one_row_is_not_stretched(
    runner: Runner, sites: Mapping[str, Site], widened: _Widened
) -> None:
    """A minibatch of one row broadcasts over all the rows of its plate, where others fail."""
    shapes = [getattr(each, "shape", ()) for each in (*runner.args, *runner.kwargs.values())]
    for name, (asked, size) in widened.items():
        has_one_row = asked == 1 and any(tuple(shape[:1]) == (1,) for shape in shapes)
        if has_one_row and not any(size in shape for shape in shapes):
            raise ValueError(f'the arguments have one row of the plate "{name}"')
    for name, site in sites.items():
        batch = site.shape[: len(site.shape) - site.event_dim]
        lengths = dict(enumerate(batch, -len(batch)))
        for plate in site.plates if site.kind == "observed" else ():
            if plate.name in widened and plate.dim is not None and lengths.get(plate.dim) == 1:
                raise ValueError(f'"{name}" has one row of the plate "{plate.name}"')


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    plain = unwrap(fn)
    # Pyro's handlers hide a model in a partial, and pass its arguments on as they are.
    while isinstance(plain, functools.partial) and hasattr(plain, "__wrapped__"):
        plain = unwrap(plain.__wrapped__)
    if isinstance(plain, nn.Module) and type(plain).forward is not nn.Module.forward:
        plain = plain.forward
    try:
        return inspect.signature(plain, follow_wrapped=False)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def name_of(fn: Callable[..., Any]) -> str:
    plain = unwrap(fn)
    return f"`{getattr(plain, '__name__', type(plain).__name__)}`"
