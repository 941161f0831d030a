"""A density evaluated at many points at once, through its graph if that gives the same values."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.algebra import simplify_algebra
from ppl_devices.compiler.trace.batch import map_over_rows
from ppl_devices.compiler.trace.functionalize import trace_guarded
from ppl_devices.compiler.trace.record import Function, Trace, failed_guard, record_guarded
from ppl_devices.compiler.trace.recorder import Guard
from ppl_devices.core import autograd
from ppl_devices.core.errors import warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.staging import placed_on
from ppl_devices.core.tolerances import agree, magnified_rounding, posterior_allowance
from ppl_devices.models.density import Density
from ppl_devices.models.errors import is_rejection

_UNFAITHFUL = "its graph gives other values than it does at new points"
_CHECKED_POINTS = 3
_MOST_DRAWS_AT_ONCE = 125
_MOST_NUMBERS_AT_ONCE = 2**21


class Evaluator(Protocol):
    """What the sampler calls: a `BatchedModel`, or the sum of one over several ranks."""

    density: Density

    def __call__(self, points: Tensor) -> Sequence[Tensor]: ...

    def check(self, point: Tensor, where: str) -> Tensor: ...


class BatchedModel:
    """The log density, gradient and site values at rows of points.

    It runs the model itself until `trace` has succeeded, and again once the graph has proved wrong.

    Args:
        keep: tells by name which sites `site_values` gives.

    Attributes:
        graph: from one point to its log density, its gradient, and whether a guard failed. Where
            one did, the first two are NaN, and the point must be passed to `check_guards`.
        guards: the branches that `graph` takes for granted. Most models have none.
        reason: why there is no graph.
    """

    def __init__(self, density: Density, keep: Callable[[str], bool] = lambda name: True) -> None:
        self.density, self._keep = density, keep
        self.graph: Trace | None = None
        self.guards: list[Guard] = []
        self.reason: str | None = None
        self._run_graph: Function
        self._run_site_graph: Function
        self._names: list[str] = []
        self._examples: Sequence[Tensor] = ()  # Points, and what the graph must give there.
        self._numbers_per_point = density.layout.size

    def __call__(self, points: Tensor) -> Sequence[Tensor]:
        """Log densities and gradients, NaN where there are none."""
        if self.graph is None:
            return self._evaluate_each(points)
        # An operator may raise an error on NaN, as one that takes an index made from it does.
        absent = ~points.isfinite().all(1, keepdim=True)
        value, gradient, failed = self._run_graph(torch.where(absent, self._examples[0][0], points))
        try:
            if self.guards:
                self.check_guards(points[failed])
        except UntraceableError:
            return self._evaluate_each(points)
        return value.masked_fill(absent[:, 0], torch.nan), gradient.masked_fill(absent, torch.nan)

    def check(self, point: Tensor, where: str) -> Tensor:
        point = point.to(self.density.placement.device)
        return self.density.check(point, where, for_sampling=True)

    def trace(self, point: Tensor) -> None:
        """Switch to graphs, or warn. The density must be finite at `point`."""
        points, values, gradients = self._examples_near(point)
        self._examples = points, values, gradients, torch.zeros_like(values, dtype=torch.bool)
        try:
            with self.density.requiring_fixed_state():
                graph, self.guards = trace_guarded(
                    self._value_and_gradient, [points[0]], [points[1]]
                )
                # The model is the same, so one recording is enough.
                site_graph, _ = trace_guarded(self._values_at, [points[0]])
            graph = simplify_algebra(graph)
            self._run_graph, self._run_site_graph = map_over_rows(graph), map_over_rows(site_graph)
            found = self._run_graph(points)
            if found[-1].any():
                raise self._failed_guard(points[found[-1]][0]).error
            sites = self._site_values(points[-2:]), self._site_values_of_each(points[-2:])
            if not (self._gives(found, *self._examples) and _agree(*sites)):
                raise UntraceableError(_UNFAITHFUL)
        except UntraceableError as error:
            self._go_eager(error)
        else:
            self.graph, self._numbers_per_point = graph, _numbers_held(site_graph)

    def matches(self, function: Function, rows: int) -> bool:
        """Whether a form of `graph` for `rows` points at once gives the model's own results."""
        points = self._examples[0]
        for first in range(0, len(points), rows):
            picked = (first + torch.arange(rows, device=CPU)) % len(points)
            found = [result[: len(points)] for result in function(points[picked])]
            if not self._gives(found, *(each[picked[: len(points)]] for each in self._examples)):
                return False
        return True

    def use(self, function: Function, rows: int) -> None:
        """Evaluate with a faster form of `graph`, which `matches` has accepted."""
        self._run_graph = functools.partial(_in_batches, function, rows)

    def drop_examples(self) -> None:
        """Free what `matches` compares with, which in a large model is several copies of a draw."""
        self._examples = [self._examples[0][:1].clone()]

    def check_guards(self, points: Tensor) -> None:
        """Confirm that the model has no density at these points, at which a guard failed.

        If it has one, the graph was wrong to reject the point. The model then runs eagerly from now
        on, and `UntraceableError` is raised. The graph's own density is no guide: that of
        `x.sqrt() if x > 0 else x` is NaN exactly where its guard fails.
        """
        for point in points.to(self.density.placement.device):
            if self._evaluate_each(point[None])[0].isfinite():
                error = self._failed_guard(point).error
                self._go_eager(error)
                raise error

    def distrust_graph(self, error: UntraceableError | None = None) -> None:
        if self.graph is not None:
            self._go_eager(error or UntraceableError(_UNFAITHFUL))

    def confirms(self, points: Tensor, log_density: Tensor) -> bool:
        """Whether the model itself has these log densities. If not, it runs eagerly from now on.

        The first checks were far from the posterior, where one huge term can hide all others.
        """
        if self.graph is None:
            return True
        device = self.density.placement.device
        points, found = (each[:_CHECKED_POINTS].to(device) for each in (points, log_density))
        truth = self._evaluate_each(points)[0]
        is_near = (found - truth).abs() <= posterior_allowance(truth)
        if is_near.all() or (is_near | self._is_rounding([found], points, [truth])[0]).all():
            return True
        self.distrust_graph()
        return False

    def site_values(
        self, draws: Tensor, first: int, memory_limit: int | None, device_bytes: float = 0
    ) -> dict[str, Tensor]:
        """Constrained and deterministic values, for draws (chain, draw, dimension).

        They stay on the device if they take fewer than `device_bytes`, and else go to the host.
        """
        chains, count, _ = draws.shape
        budget = _MOST_NUMBERS_AT_ONCE
        if memory_limit is not None:
            budget = min(budget, memory_limit // 32)
        width = min(_MOST_DRAWS_AT_ONCE, budget // (chains * self._numbers_per_point))
        width = max(1, width) if self.graph is not None else 1
        pieces = []
        # A kernel's rounding can depend on the place in a batch. So draw n always takes place
        # n % width, and a resumed run has the same values as an uninterrupted one.
        for start in range(-(first % width), count, width):
            picked = torch.arange(start, start + width, device=CPU).clamp(0, count - 1)
            points = draws[:, picked].flatten(0, 1).to(self.density.placement.device)
            evaluate = self._site_values_of_each if self.graph is None else self._site_values
            values = evaluate(points)
            if sum(value.nbytes for value in values) * count / width >= device_bytes:
                values = [placed_on(value, CPU) for value in values]
            wanted = slice(max(0, -start), count - start)
            pieces.append([value.unflatten(0, (chains, width))[:, wanted] for value in values])
        joined = (torch.cat(parts, dim=1) for parts in zip(*pieces, strict=True))
        return dict(zip(self._names, joined, strict=True))

    def _gives(self, found: Sequence[Tensor], points: Tensor, *expected: Tensor) -> bool:
        """Whether the results of a graph at `points` are the model's."""
        if _agree(found, expected):
            return True
        excused = self._is_rounding(found[:2], points, expected[:2])
        return _agree([*map(torch.where, excused, expected, found), found[2]], expected)

    def _is_rounding(
        self, found: Sequence[Tensor], points: Tensor, expected: Sequence[Tensor]
    ) -> list[Tensor]:
        """Which entries differ by no more than the model's own rounding, which may be large."""

        def nudged(factor: float) -> Sequence[Tensor]:
            return self._evaluate_each(points * factor)[: len(expected)]

        if not _agree(nudged(1), expected):  # The model is random, which no graph can follow.
            return [torch.zeros_like(each, dtype=torch.bool) for each in expected]
        noise = magnified_rounding(expected, nudged, torch.finfo(points.dtype).eps)
        return [
            ((ours - truth).abs() <= most) | most.isinf()
            for ours, truth, most in zip(found, expected, noise, strict=True)
        ]

    def _go_eager(self, error: UntraceableError) -> None:
        self.graph, self.guards = None, []
        where = "" if error.line else f", in {_definition(self.density.model)}"
        self.reason = f"the model cannot be traced: {error}{where}"
        remedy = (
            "compute with torch operations alone: torch.where for a branch, and pyro.sample for "
            "anything random"
            if self.density.labels is None  # Only a PyMC model has labels.
            else "keep every shape fixed: use pt.switch in place of a mask"
        )
        warn(
            f"The model runs eagerly, which is far slower, because {error}{where}. To have it "
            f"compiled, {remedy}."
        )

    def _failed_guard(self, point: Tensor) -> Guard:
        try:
            guards = record_guarded(self._value_and_gradient, [point])[1]
        except UntraceableError as error:
            return Guard(error.line, outcome=True)
        # Rounding can make a guard fail in the graph alone.
        return failed_guard(self.guards, [x for x in guards if not x.raises]) or self.guards[0]

    def _examples_near(self, point: Tensor) -> list[Tensor]:
        """`point` and a few others with a finite density; their log densities; their gradients."""
        generator = torch.Generator(CPU).manual_seed(0)
        examples, distance = [(point[None], *self._evaluate_each(point[None]))], 1.0
        while len(examples) <= _CHECKED_POINTS:
            offset = torch.randn(point.shape, generator=generator, dtype=point.dtype, device=CPU)
            trial = (point + distance * offset.to(point.device))[None]
            results = self._evaluate_each(trial)
            if distance < 1e-20 or all(result.isfinite().all() for result in results):
                examples.append((trial, *results))
            else:
                distance /= 4
        return [torch.cat(column) for column in zip(*examples, strict=True)]

    def _value_and_gradient(self, point: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            value = self.density.log_prob(point).to(point.dtype)
            (gradient,) = autograd.gradients(value, [point])
        return value.detach(), gradient

    def _values_at(self, point: Tensor) -> Sequence[Tensor]:
        with torch.no_grad():
            values = self.density.constrain(point, deterministic=True)
        self._names = self._names or list(filter(self._keep, values))
        return [values[name].detach() for name in self._names]

    def _evaluate_each(self, points: Tensor) -> Sequence[Tensor]:
        values = points.new_full((len(points),), torch.nan)
        gradients = torch.full_like(points, torch.nan)
        for row, is_finite in enumerate(points.isfinite().all(1).tolist()):
            try:
                if is_finite:
                    values[row], gradients[row] = self._value_and_gradient(points[row].clone())
            except Exception as error:
                if not is_rejection(error):
                    raise
        return values, gradients

    def _site_values(self, points: Tensor) -> Sequence[Tensor]:
        *values, failed = self._run_site_graph(points)
        return self._site_values_of_each(points) if failed.any() else values

    def _site_values_of_each(self, points: Tensor) -> Sequence[Tensor]:
        rows = [self._values_at(point.clone()) for point in points]
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def _in_batches(function: Function, rows: int, points: Tensor) -> Sequence[Tensor]:
    if len(points) == rows:
        return function(points)
    padded = torch.cat([points, points[:1].expand(-len(points) % rows, -1)])
    results = [[each.clone() for each in function(batch)] for batch in padded.split(rows)]
    return [torch.cat(parts)[: len(points)] for parts in zip(*results, strict=True)]


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return agree(*([row for result in results for row in result] for results in (found, expected)))


def _numbers_held(trace: Trace) -> int:
    """Roughly the most that one point's evaluation keeps at a time."""
    sizes = {node: torch.Size(node.meta.get("shape", ())).numel() for node in trace.graph.nodes}
    outputs = sum(sizes[node] for node in trace.graph.output_node().all_input_nodes)
    return 1 + outputs + 2 * max(sizes[node] for node in [*trace.operations, trace.placeholders[0]])


def _definition(model: Callable[..., object]) -> str:
    function = inspect.unwrap(getattr(model, "forward", model))
    code = getattr(function, "__code__", None)
    return repr(model) if code is None else f"{code.co_filename}:{code.co_firstlineno}"
