"""Conjugate gradients on many columns at once, and the matrix functions that they give.

The columns are independent, and share only each product with the matrix. The coefficients of a
solve are those of the Lanczos process, so one run also gives `z @ log(A) @ z` and `A**-0.5 @ z`.
"""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from ppl_devices.optimize._conjugate import ConjugateGradients
from ppl_devices.optimize.objective import Operator

# A solve holds this many blocks: solution, residual, direction, product and two temporaries.
BLOCKS_IN_A_SOLVE = 6


class NotPositive(Exception):
    """The matrix is indefinite, or singular to within rounding."""


class BlockSolve:
    """Solves `operator(x) = targets`, for a matrix that is scaled to a diagonal of about one.

    Args:
        accuracy: a column is solved once its residual is this share of its target.
        visit: called with the residuals before each iteration.
    """

    def __init__(
        self,
        operator: Operator,
        targets: Tensor,
        accuracy: float,
        visit: Callable[[Tensor], None] = lambda residual: None,
    ) -> None:
        self.solution = torch.zeros_like(targets)
        residual, direction = targets.clone(), targets.clone()
        square = _dots(residual, residual)
        goal, rounding = accuracy**2 * square, 200 * torch.finfo(targets.dtype).eps
        direction_square = square
        lengths: list[Tensor] = []
        squares: list[Tensor] = []
        while (is_open := square > goal).any():
            visit(residual)
            product = operator(direction)
            curvature = _dots(direction, product)
            is_level = is_open & ~(curvature > rounding * direction_square)
            if is_level.any() or len(lengths) > min(20 * len(targets) + 50, 10_000):
                raise NotPositive
            length = torch.where(is_open, square / curvature, 0.0)
            lengths.append(length)
            squares.append(square)
            self.solution.addcmul_(direction, length)
            residual.addcmul_(product, length, value=-1)
            square = _dots(residual, residual)
            carry = torch.where(is_open, square / squares[-1], 0.0)
            torch.addcmul(residual, direction, carry, out=direction)
            direction_square = square + carry * carry * direction_square
        if not square.isfinite().all():
            raise NotPositive
        self._lengths, self._squares = (
            torch.stack(rows).cpu().double().numpy() if rows else np.zeros((0, len(square)))
            for rows in (lengths, squares)
        )

    def log_forms(self) -> Tensor:
        """`z @ log(A) @ z` for each target `z`, by Gauss quadrature (Ubaru and others, 2017)."""
        forms = [
            squares[0] * np.square(vectors[0]) @ np.log(values)
            for values, vectors, squares in self._spectra()
        ]
        return torch.tensor(forms, dtype=torch.float64, device="cpu")

    def root_weights(self) -> np.ndarray:
        """The weight of each iteration's residual in `A**-0.5 @ z`, as (iteration, column)."""
        weights = np.zeros_like(self._lengths)
        for column, (values, vectors, squares) in enumerate(self._spectra()):
            in_basis = vectors @ (vectors[0] / np.sqrt(values))
            weights[: len(values), column] = in_basis * np.sqrt(squares[0] / squares)
        return weights

    def _spectra(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each column, the eigenvalues and eigenvectors of its Lanczos matrix, and the squared
        norms of its residuals, which are that matrix's basis (Saad, section 6.7.3)."""
        for lengths, squares in zip(self._lengths.T, self._squares.T, strict=True):
            squares, lengths = squares[lengths > 0], lengths[lengths > 0]
            carries = squares[1:] / squares[:-1]
            diagonal = 1 / lengths + np.append(0.0, carries / lengths[:-1])
            off_diagonal = -np.sqrt(carries) / lengths[:-1]
            values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, off_diagonal)
            if values[0] <= 0:
                raise NotPositive
            yield values, vectors, squares


def descent_step(operator: Operator, gradient: Tensor) -> Tensor:
    """An inexact Newton step. At negative curvature the solve stops early, and still descends."""
    scale = torch.ones_like(gradient)
    solver = ConjugateGradients(lambda vector: operator(vector[:, None])[:, 0], -gradient, scale)
    solver.advance(lambda s: s.residual_norm <= 1e-3 * s.target_norm)
    return solver.solution if solver.iterations else -gradient


def inverse_root(operator: Operator, noise: Tensor, room: int) -> Tensor:
    """`A**-0.5 @ noise`, which turns standard normal columns into draws with precision `A`.

    It is a sum of the residuals of a solve. If they take more than `room` bytes, a second run
    makes them again.
    """
    # Noise has about one unit along each eigenvector, so a residual of a tenth has missed none.
    accuracy = min(1e-3, 0.1 / len(noise) ** 0.5)
    most = room // noise.nbytes
    kept: list[Tensor] = []

    def keep(residual: Tensor) -> None:
        if len(kept) < most:
            kept.append(residual.clone())

    found = BlockSolve(operator, noise, accuracy, keep).root_weights()
    weights = iter(torch.from_numpy(found).to(noise.dtype).to(noise.device))
    total = torch.zeros_like(noise)

    def add(residual: Tensor) -> None:
        # On an accelerator, rounding may give the second run one more iteration.
        if (weight := next(weights, None)) is not None:
            total.addcmul_(residual, weight)

    if len(kept) == len(found):
        for residual in kept:
            add(residual)
    else:
        kept.clear()
        BlockSolve(operator, noise, accuracy, add)
    return total


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right, dim=0)
