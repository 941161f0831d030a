"""A `Density` as the optimiser's objective, summed over ranks."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ppl_devices.models.density import Density
from ppl_devices.models.products.hessian import sparse_hessian
from ppl_devices.models.products.product import Tape, has_foreign_backward
from ppl_devices.optimize.derivatives import Autograd, Derivatives, Evaluation, Operator
from ppl_devices.optimize.objective import Objective
from ppl_devices.optimize.scaling import Probes
from ppl_devices.optimize.summed import Differentiate, with_summed_derivatives
from ppl_devices.ranks.collectives import Ranks

T = TypeVar("T")
_MOST_BYTES_FOR_A_SUBMATRIX = 2**29


def with_objective(
    density: Density,
    ranks: Ranks,
    task: Callable[[Objective], T],
    *,
    use_differences: bool,
    own: Differentiate | None = None,
) -> T:
    """The plain data that `task` makes of the whole objective. It runs on rank 0 only.

    Args:
        own: gives this rank's derivatives, in place of autograd.
    """

    def run(summed: Differentiate) -> T:
        return task(_objective(density, summed, use_differences))

    own = own or functools.partial(derivatives_at, density)
    with _sharing_cores(density):
        return with_summed_derivatives(ranks, own, density.start, run)


def has_wrong_curvature(density: Density) -> bool:
    """A hand-written backward pass is often not differentiable, and torch does not say so."""
    with torch.enable_grad():
        if not has_foreign_backward(density.log_prob(density.start.clone().requires_grad_())):
            return False
    probe = Probes(density.start).draw()
    objective = _objective(
        density, functools.partial(derivatives_at, density), use_differences=False
    )
    point = objective.at(density.start + 0.01 * probe)
    expected = point.curvature_by_differences(probe)
    return bool((point.curvature(probe) - expected).norm() > 0.01 * expected.norm())


def values_at(density: Density, flat: Tensor, *, deterministic: bool = False) -> dict[str, Tensor]:
    try:
        return density.constrain(flat, deterministic=deterministic)
    except torch.linalg.LinAlgError:
        return {name: flat.new_full((), math.nan) for name in density.layout.slices}


def _objective(density: Density, differentiate: Differentiate, use_differences: bool) -> Objective:
    layout = density.layout
    constrained = frozenset(block.name for block in layout.blocks if block.constrained)
    return Objective(
        differentiate=differentiate,
        blocks=layout.slices,
        constrained=constrained,
        constrain=functools.partial(values_at, density) if constrained else layout.split,
        use_differences=use_differences,
    )


def derivatives_at(density: Density, position: Tensor) -> Derivatives:
    def evaluate(flat: Tensor) -> Evaluation:
        tape = Tape()
        try:
            log_prob = density.log_prob(flat, tape)
        except torch.linalg.LinAlgError:  # A trial step has made a covariance singular.
            log_prob = flat.new_full((), -math.inf)
        if not tape.outputs:
            return Evaluation(log_prob)
        return Evaluation(log_prob, tape.sketch, _read_submatrix if flat.is_cpu else None)

    return Autograd(evaluate, position)


def _read_submatrix(gradient: Tensor, leaf: Tensor, indices: Tensor) -> Operator | None:
    """This is done on the host, and pays by leaving most columns of a sparse matrix out."""
    return sparse_hessian(gradient, leaf, _MOST_BYTES_FOR_A_SUBMATRIX, indices)


@contextlib.contextmanager
def _sharing_cores(density: Density) -> Iterator[None]:
    """Torch's idle workers spin, which halves the speed of the sparse products' threads."""
    threads = torch.get_num_threads()
    if all(kernel.threads == 1 for kernel in density.kernels):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
