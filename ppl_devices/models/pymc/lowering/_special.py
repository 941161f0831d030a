"""The regularised incomplete gamma and beta functions, differentiable in all their arguments.

Torch has no incomplete beta function, and no derivative of the incomplete gamma function in its
shape. Series and continued fractions need a number of terms that depends on the values. A fixed
rule of quadrature does not, so it can be recorded, and autograd gives derivatives of any order.

Both densities are log-concave in the log, or the logit, of their variable. The tail that points
away from the bulk is integrated, which keeps its relative error small however far out it lies.
"""

import math

import torch
from torch import Tensor

# The trapezoidal rule in t, for a distance exp(t - exp(-t)) along the tail.
_FIRST_NODE, _SPACING, _NODES = -3.35, 0.17, 64
# A tail that falls like exp(-a u) must end within the nodes, however small a is.
_SHORTEST_SCALE = 0.03
_FARTHEST_UPWARDS = 30.0  # No mass lies beyond this, and exp would overflow.


def gammainc(a: Tensor, x: Tensor, *, upper: bool = False) -> Tensor:
    a, x = torch.broadcast_tensors(a, x)
    is_zero, is_infinite = x == 0, x == math.inf
    x = torch.where(is_zero | is_infinite, 1.0, x)
    is_above = x > a + 1
    with torch.no_grad():
        scale = 1 / ((a - x).abs() + x.sqrt())
        scale = torch.where(is_above, scale, scale.maximum(_SHORTEST_SCALE / a))
        distances, weights = _nodes(scale)
        moves = torch.where(is_above[..., None], distances.clamp(max=_FARTHEST_UPWARDS), -distances)
    falls = a[..., None] * moves - x[..., None] * moves.expm1()
    tail = (a * x.log() - x - a.lgamma()).exp() * (falls.exp() * weights).sum(-1)
    result = torch.where(is_above if upper else ~is_above, tail, 1 - tail)
    return torch.where(is_zero, float(upper), torch.where(is_infinite, float(not upper), result))


def betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    a, b, x = torch.broadcast_tensors(a, b, x)
    is_zero, is_one = x == 0, x == 1
    x = torch.where(is_zero | is_one, 0.5, x)
    total = a + b
    density = (a * x.log() + b * (-x).log1p() + total.lgamma() - a.lgamma() - b.lgamma()).exp()
    # The upper tail is the lower one of the mirrored distribution.
    is_above = x > (a + 1) / (total + 2)
    a, x = torch.where(is_above, b, a), torch.where(is_above, 1 - x, x)
    with torch.no_grad():
        scale = 1 / ((a - total * x).abs() + (total * x * (1 - x)).sqrt())
        distances, weights = _nodes(scale.maximum(_SHORTEST_SCALE / a))
    shrunk = (x[..., None] * (-distances).expm1()).log1p()
    falls = -a[..., None] * distances - total[..., None] * shrunk
    tail = density * (falls.exp() * weights).sum(-1)
    result = torch.where(is_above, 1 - tail, tail)
    return torch.where(is_zero, 0.0, torch.where(is_one, 1.0, result))


def _nodes(scale: Tensor) -> tuple[Tensor, Tensor]:
    """Distances along a tail that falls off over `scale`, and their weights, on a new last axis."""
    t = _FIRST_NODE + _SPACING * torch.arange(_NODES, dtype=scale.dtype, device=scale.device)
    distances = scale[..., None] * (t - (-t).exp()).exp()
    return distances, distances * (_SPACING * (1 + (-t).exp()))
