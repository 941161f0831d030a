"""Derivatives that begin with autograd, and move to compiled code once a search proves long.

Nobody knows beforehand how long a search will take, so it is taken to need as many evaluations
again as it has had. That rule reads no clock, so equal calls give equal numbers.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ppl_devices.compiler.backends.protocol import Executable, Job
from ppl_devices.compiler.build import backends_for, build
from ppl_devices.compiler.engine import with_reason
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.functionalize import trace_pure
from ppl_devices.compiler.trace.record import Trace
from ppl_devices.core.autograd import gradients
from ppl_devices.core.options import Compile
from ppl_devices.core.tolerances import agree, posterior_allowance
from ppl_devices.inference.mode._objective import derivatives_at
from ppl_devices.models.density import Density
from ppl_devices.optimize.derivatives import Derivatives, Operator
from ppl_devices.optimize.scaling import Probes

_EVALUATIONS_TO_RECORD = 300  # Recording a graph costs about as much as this many.
# Compiled code repeats the forward pass in each Hessian product, and autograd does not. That is a
# gain only while calling an operation costs more than its arithmetic.
_MOST_NUMBERS_PER_OPERATION = 5000


class Compiling:
    """A `Differentiate`. `engine` says what it has come to.

    Args:
        with_curvature: false if the model's second derivative is not to be used.
    """

    def __init__(self, density: Density, compile: Compile, *, with_curvature: bool) -> None:
        self.engine, self.evaluations = density.engine, 0
        self._density, self._compile = density, compile
        self._eager = functools.partial(derivatives_at, density)
        self._with_curvature = with_curvature
        self._code: Executable | None = None
        self._trace: Trace | None = None
        self._due: float = 0 if compile is True else _EVALUATIONS_TO_RECORD
        if compile is False or not backends_for(density.placement.device):
            self._due = math.inf
        elif density.kernels:
            self._give_up("sparse products are faster in their own kernels")

    def __call__(self, position: Tensor) -> Derivatives:
        if self.evaluations >= self._due:
            self._due = 2 * self.evaluations
            try:
                self._try_compiling(position.detach())
            except UntraceableError as error:
                self._give_up(f"the model cannot be traced: {error}")
        self.evaluations += 1
        if self._code is None:
            return _Counted(self._eager(position), self)
        return _Compiled(self._code, position)

    def is_wrong_at(self, position: Tensor) -> bool:
        """Whether compiled code was used, and the model itself has another log density here."""
        if self._code is None:
            return False
        found, expected = _Compiled(self._code, position).log_prob, self._eager(position).log_prob
        allowance = posterior_allowance(position.new_tensor(expected)).item()
        return not (found == expected or abs(found - expected) <= allowance)

    def _try_compiling(self, position: Tensor) -> None:
        examples = self._examples_near(position)
        if self._trace is None:
            with self._density.requiring_fixed_state():
                self._trace = trace_pure(self._derivatives, examples[0][0], examples[1][0])
        trace = self._trace
        sizes = (math.prod(node.meta.get("shape", ())) for node in trace.graph.nodes)
        is_large = sum(sizes) > _MOST_NUMBERS_PER_OPERATION * len(trace.operations)
        if is_large and self._compile is not True:
            self._due = math.inf
            return
        code, engine = build(
            Job(trace, examples[0][0]),
            self._compile,
            calls=self.evaluations,
            check=lambda code: all(agree(code(*given), truth) for given, truth in examples),
        )
        if engine.kind == "compiled":
            self._code, self._due = code, math.inf
            self.engine = replace(self.engine, kind="compiled")
        elif self._compile is True:
            self._give_up(engine.reason)

    def _give_up(self, reason: str | None) -> None:
        """Only a caller who asked for compiled code is told why there is none."""
        self._due = math.inf
        if self._compile is True:
            self.engine = with_reason(self.engine, reason)

    def _examples_near(self, position: Tensor) -> list[tuple[list[Tensor], Sequence[Tensor]]]:
        """Inputs and true outputs, off `position`, where a gradient may be all rounding."""
        probes, examples = Probes(position), []
        for halvings in range(1, 60, 3):
            given = [position + probes.draw() / 2**halvings, probes.draw()]
            try:
                truth = self._derivatives(*given)
            except torch.linalg.LinAlgError:
                continue
            except RuntimeError:
                if not self._with_curvature:
                    raise
                self._with_curvature = False  # As in `Autograd`, differences then serve.
                continue
            if all(result.isfinite().all() for result in truth):
                examples.append((given, truth))
            if len(examples) == 2:
                return examples
        raise UntraceableError("its derivatives are not finite near the point reached")

    def _derivatives(self, position: Tensor, vector: Tensor) -> Sequence[Tensor]:
        """The log density, the gradient of its negative, and the Hessian of that by `vector`."""
        with torch.enable_grad():
            leaf = position.detach().requires_grad_()
            log_prob = self._density.log_prob(leaf).to(leaf.dtype)
            results = [log_prob, *gradients(-log_prob, [leaf], create_graph=self._with_curvature)]
            if self._with_curvature:
                results += gradients(torch.dot(results[1], vector), [leaf])
        return [result.detach() for result in results]


class _Compiled:
    has_sketch = False

    def __init__(self, code: Executable, position: Tensor) -> None:
        self._code, self._position = code, position.detach()
        log_prob, self._gradient, *_ = code(self._position, torch.zeros_like(self._position))
        self.log_prob = log_prob.item()

    def gradient(self) -> Tensor:
        return self._gradient

    def curvature(self, vector: Tensor) -> Tensor | None:
        return next(iter(self._code(self._position, vector)[2:]), None)

    def sketch(self, vector: Tensor) -> Tensor | None:
        return self.curvature(vector)

    def submatrix(self, indices: Tensor) -> None:
        return None


class _Counted:
    def __init__(self, derivatives: Derivatives, counter: Compiling) -> None:
        self._derivatives, self._counter = derivatives, counter
        self.log_prob, self.has_sketch = derivatives.log_prob, derivatives.has_sketch

    def gradient(self) -> Tensor:
        return self._derivatives.gradient()

    def curvature(self, vector: Tensor) -> Tensor | None:
        self._counter.evaluations += 1
        return self._derivatives.curvature(vector)

    def sketch(self, vector: Tensor) -> Tensor | None:
        return self._derivatives.sketch(vector)

    def submatrix(self, indices: Tensor) -> Operator | None:
        return self._derivatives.submatrix(indices)
