"""Solving a batch of square systems, and saying which of them is singular."""

import torch
from torch import Tensor

from ppl_devices.core.errors import PplDevicesError
from ppl_devices.core.placement import dtype_name
from ppl_devices.guards._blocks import BlockPlan
from ppl_devices.guards._factor import not_finite, unit_columns
from ppl_devices.guards._streamed import LinalgJob
from ppl_devices.guards.precision import call_without_autocast, narrowed


class SingularMatrixError(PplDevicesError, torch.linalg.LinAlgError, ValueError):
    """Handlers written for torch's own error catch this one too."""


def solve_batch(a: Tensor, b: Tensor, job: LinalgJob) -> Tensor:
    dtype = job.cutoff.dtypes(job.device)[0]

    def solve_group(group: slice) -> Tensor:
        matrix, targets = (x[group].to(job.device).to(dtype) for x in (a, b))
        for name, wide, given in (("a", matrix, a), ("b", targets, b)):
            if not wide.isfinite().all():
                raise not_finite(name, given.dtype)
        _check_regular(matrix.detach(), job, group.start if len(a) > 1 else None)
        # Pivoting is misled by rows of unequal size. Powers of two scale them without rounding.
        sizes = matrix.detach().abs().amax(-1, keepdim=True).log2().floor().exp2()
        solution = torch.linalg.solve_ex(matrix / sizes, targets / sizes).result
        return narrowed(solution, job.dtype, job.name)

    def solve_all(_: LinalgJob, blocks: BlockPlan) -> Tensor:
        return torch.cat([solve_group(group) for group in blocks.groups(a)])

    return call_without_autocast(job.run, solve_all, a, b.shape[-1], 2 * b.numel())


def _check_regular(matrices: Tensor, job: LinalgJob, first: int | None) -> None:
    """Rows or columns of unequal size do not make a system singular, so both are scaled."""
    size = matrices.shape[-1]
    share = job.cutoff.share(matrices.dtype, size)

    def ranks(batch: Tensor) -> Tensor:
        values = torch.linalg.svdvals(unit_columns(batch)[0])
        return (values > share * values[:, :1]).sum(-1)

    found = ranks(matrices)
    if (found < size).any():
        found = found.maximum(ranks(unit_columns(matrices.mT)[0].mT))
    if (found < size).any():
        index = int(found.argmin())
        which = "The matrix" if first is None else f"Matrix {first + index} of the batch"
        raise SingularMatrixError(
            f"{which} is singular: its rank is {int(found[index])} of {size} at a cut-off of "
            f"{share:.2g}, for {dtype_name(job.cutoff.input_dtype)}. Use policy.lstsq for the "
            "solution of least norm, or pass a smaller rtol if the entries are exact."
        )
