"""The diagonal preconditioner, from a few Hessian products."""

import torch
from torch import Tensor

from ppl_devices.optimize.derivatives import Operator

_PROBES = 4
_ROUNDS = 6


class Probes:
    """Gaussian vectors from a private generator. Random signs can cancel on one-hot data."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._generator = torch.Generator(like.device).manual_seed(0)
        self._kept: list[Tensor] = []

    def draw(self) -> Tensor:
        # Drawing in float32 is several times faster.
        shape, device = self._like.shape, self._like.device
        draw = torch.randn(shape, generator=self._generator, device=device, dtype=torch.float32)
        return draw.to(self._like.dtype)

    def kept(self, index: int) -> Tensor:
        """The same vector at each call, kept away from zero so that one can divide by it."""
        while len(self._kept) <= index:
            draw = self.draw()
            self._kept.append(draw + torch.full_like(draw, 0.25).copysign(draw))
        return self._kept[index]


def equilibrate(operator: Operator, guess: Tensor, probes: Probes) -> Tensor:
    """A scale under which each row of the symmetric `operator` has about unit norm.

    This is Ruiz's iteration with estimated row norms. It gives the exact absolute diagonal of a
    diagonal operator from two products, and zero for a row of zeros.
    """
    scale = guess
    for _ in range(_ROUNDS):
        root = scale.sqrt()
        norms, is_diagonal = _row_norms(operator, root, probes)
        norms = norms.nan_to_num(nan=1.0, posinf=1.0)
        is_empty = norms == 0
        norms = norms.masked_fill(is_empty, 1.0)
        scale = (scale * norms).clamp(min=torch.finfo(scale.dtype).tiny ** 0.9)
        if is_diagonal or norms.log().abs().max() < 2.5:
            break
    return scale.masked_fill(is_empty, 0.0)


def _row_norms(operator: Operator, root: Tensor, probes: Probes) -> tuple[Tensor, bool]:
    squares, weights = torch.zeros_like(root), torch.zeros_like(root)
    for index in range(_PROBES):
        probe = probes.kept(index)
        image = operator(probe / root) / root
        squares.addcmul_(image, image)
        weights.addcmul_(probe, probe)
        if index == 0:
            first = image / probe
        elif index == 1 and ((image / probe - first).abs() <= 1e-3 * first.abs()).all():
            return first.abs(), True
    return (squares / weights).sqrt(), False
