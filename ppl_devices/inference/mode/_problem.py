"""A Pyro or PyMC model as the optimiser's objective."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.autograd import differentiating, without_autocast
from ppl_devices.core.calls import is_pymc_model
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, warn
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.tolerances import same_evaluation
from ppl_devices.models.layout import Layout
from ppl_devices.models.products.kernels import Kernel
from ppl_devices.models.products.product import Tape, has_foreign_backward
from ppl_devices.models.shards import share_density
from ppl_devices.optimize.derivatives import Autograd, Derivatives, Evaluation
from ppl_devices.optimize.objective import Objective
from ppl_devices.optimize.scaling import Probes
from ppl_devices.optimize.summed import with_summed_derivatives
from ppl_devices.optimize.variance import variances
from ppl_devices.ranks.collectives import ALONE, Ranks

_MOST_UNINDEXED_ERRORS = 1000


class Problem:
    """A model, ready to be maximised. `reason` says why it is not run as the policy asks."""

    kind: Literal["traced", "eager"]
    model: Any
    density: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    placement: Placement
    layout: Layout
    reason: str | None = None
    param_names: tuple[str, ...] = ()
    use_differences = False
    position: Tensor  # Of the optimum, once it has been found.
    _log_prob: float

    @property
    def start(self) -> Tensor:
        return self.density.start

    def log_prob(self, flat: Tensor, tape: Tape) -> Tensor:
        raise NotImplementedError

    def constrain(self, flat: Tensor, *, deterministic: bool = False) -> dict[str, Tensor]:
        raise NotImplementedError

    def kernels(self) -> list[Kernel]:
        raise NotImplementedError

    def complaint(self, flat: Tensor) -> str | None:
        """Why the model is not valid at `flat`, although its density is finite."""
        return None

    def has_wrong_curvature(self) -> bool:
        return False

    def solve(self, ranks: Ranks, task: Callable[[Objective], Any]) -> Any:
        """The plain data that `task` makes of the whole objective. It runs on rank 0 only."""
        with self._sharing_cores():
            return with_summed_derivatives(
                ranks, self._differentiate, self.start, lambda d: task(self._objective(d))
            )

    def _differentiate(self, position: Tensor) -> Derivatives:
        def evaluate(flat: Tensor) -> Evaluation:
            tape = Tape()
            return Evaluation(self.log_prob(flat, tape), tape.sketch if tape.outputs else None)

        return Autograd(evaluate, position)

    def _objective(self, differentiate: Callable[[Tensor], Derivatives]) -> Objective:
        constrained = frozenset(block.name for block in self.layout.blocks if block.constrained)
        return Objective(
            differentiate=differentiate,
            blocks=self.layout.slices,
            constrained=constrained,
            constrain=self.constrain if constrained else self.layout.split,
            use_differences=self.use_differences,
        )

    @contextlib.contextmanager
    def _sharing_cores(self) -> Iterator[None]:
        """Torch's idle workers spin, which halves the speed of the sparse products' threads."""
        threads = torch.get_num_threads()
        if all(kernel.threads == 1 for kernel in self.kernels()):
            yield
            return
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def settle(self, position: Tensor, log_prob: float) -> None:
        self.position, self._log_prob = position, log_prob

    def standard_errors(self, name: str, index: Any, ranks: Ranks = ALONE) -> Tensor:
        position, log_prob = self.position, self._log_prob

        def find(objective: Objective) -> list[float]:
            point = objective.at(position)
            if not same_evaluation(-point.loss, log_prob, position.dtype):
                raise InvalidValueError(
                    "The model or its data has changed since this fit. Run find_map again."
                )
            entries = values.reshape(-1)
            gradients = (_gradient(entries[place], flat) for place in places.reshape(-1).tolist())
            found = []
            for variance in variances(point, gradients):
                if not math.isfinite(variance):
                    raise InvalidValueError(
                        f'The model does not determine "{name}": the log density is level along a '
                        f"direction in which it changes. Give it a proper prior."
                    )
                found.append(variance)
            return found

        with differentiating(), without_autocast():
            flat = position.detach().requires_grad_()
            values = self.constrain(flat, deterministic=name not in self.layout.slices)[name]
            places = _chosen_places(name, values.shape, index)
            ranks.require_same("the errors asked for", {"name": name, "index": places.tolist()})
            found = self.solve(ranks, find)
        return torch.tensor(found, dtype=position.dtype, device=CPU).sqrt().reshape(places.shape)


def make_problem(placement: Placement, model: Any, args: Any, kwargs: Any, init: Any) -> Problem:
    if is_pymc_model(model):
        if (args is not None and len(args)) or kwargs:
            raise InvalidValueError(
                "A PyMC model holds its own data, so it takes no args or kwargs. Change the data "
                "with pm.set_data or SparseMatrix.set_value."
            )
        return _PyMCProblem(placement, model, init)
    if not callable(model):
        raise UnsupportedTypeError(
            f"find_map takes a pm.Model or a Pyro model (a callable); found {type(model).__name__}."
        )
    return _PyroProblem(placement, model, args, kwargs, init)


def prepare(problem: Problem, shard_sites: Sequence[str], ranks: Ranks) -> None:
    """Make `problem` this rank's share, and check its start."""
    if shard_sites:
        share_density(problem.density, shard_sites, ranks)
    with ranks.together():
        problem.density.check(problem.start)
        has_wrong_curvature = problem.has_wrong_curvature()
    problem.use_differences = any(ranks.gather(has_wrong_curvature))


class _PyMCProblem(Problem):
    kind = "traced"

    def __init__(self, placement: Placement, model: Any, init: Any) -> None:
        from ppl_devices.models.pymc.density import PyMCDensity

        self.density = density = PyMCDensity(model, placement, init)
        self.model, self.args, self.kwargs = model, (), {}
        self.placement, self.layout = density.placement, density.layout
        if density.host_ops:
            self.reason = f"PyTensor runs {', '.join(density.host_ops)}, for want of a torch form"
        if density.placement != placement:
            warn(f"find_map runs on the CPU, not on {placement.device}: {self.reason}.")

    def log_prob(self, flat: Tensor, tape: Tape) -> Tensor:
        return self.density.log_prob(flat, tape)

    def constrain(self, flat: Tensor, *, deterministic: bool = False) -> dict[str, Tensor]:
        return self.density.constrain(flat, deterministic=deterministic)

    def kernels(self) -> list[Kernel]:
        return self.density.kernels


class _PyroProblem(Problem):
    kind = "eager"

    def __init__(self, placement: Placement, model: Any, args: Any, kwargs: Any, init: Any) -> None:
        from ppl_devices.models.products.torch_mode import SparseProducts
        from ppl_devices.models.pyro.density import PyroDensity

        self._products = products = SparseProducts(placement)
        self.density = density = PyroDensity(
            model,
            args,
            kwargs,
            placement,
            jacobian=False,
            params=True,
            init=init,
            context=lambda: products,
        )
        self.model, self.args, self.kwargs = density.model, density.args, density.kwargs
        self.placement, self.layout = placement, density.layout
        self.param_names = density.param_names

    def log_prob(self, flat: Tensor, tape: Tape) -> Tensor:
        self._products.tape = tape
        try:
            return self.density.log_prob(flat)
        except torch.linalg.LinAlgError:  # A trial step has made a covariance singular.
            return flat.new_full((), -math.inf)
        finally:
            self._products.tape = None

    def constrain(self, flat: Tensor, *, deterministic: bool = False) -> dict[str, Tensor]:
        try:
            return self.density.constrain(flat, deterministic=deterministic)
        except torch.linalg.LinAlgError:
            return {name: flat.new_full((), math.nan) for name in self.layout.slices}

    def kernels(self) -> list[Kernel]:
        return self._products.kernels

    def complaint(self, flat: Tensor) -> str | None:
        try:
            self.density.check(flat, "the point found")
        except ValueError as error:
            return str(error)
        return None

    def has_wrong_curvature(self) -> bool:
        """A hand-written backward pass is often not differentiable, and torch does not say so."""
        with torch.enable_grad():
            if not has_foreign_backward(self.density.log_prob(self.start.clone().requires_grad_())):
                return False
        probe = Probes(self.start).draw()
        point = self._objective(self._differentiate).at(self.start + 0.01 * probe)
        expected = point.curvature_by_differences(probe)
        return bool((point.curvature(probe) - expected).norm() > 0.01 * expected.norm())


def _chosen_places(name: str, shape: torch.Size, index: Any) -> np.ndarray:
    places = np.arange(shape.numel()).reshape(shape)
    if index is None:
        if places.size > _MOST_UNINDEXED_ERRORS:
            raise InvalidValueError(
                f'"{name}" has {places.size} entries, and each standard error costs a linear '
                f"solve. Choose some, as in standard_errors({name!r}, [0, 5]), or pass "
                f"slice(None) for all."
            )
        return places
    try:
        return np.asarray(places[index.cpu().numpy() if isinstance(index, Tensor) else index])
    except IndexError as error:
        raise InvalidValueError(
            f'Cannot index "{name}", of shape {tuple(shape)}, with {index!r}: {error}.'
        ) from error


def _gradient(entry: Tensor, flat: Tensor) -> Tensor:
    if not entry.requires_grad:
        return torch.zeros_like(flat)
    return torch.autograd.grad(entry, flat, retain_graph=True)[0]
