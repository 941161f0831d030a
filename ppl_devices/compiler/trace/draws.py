"""Splitting random operations into plain noise, which a graph takes as input, and arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.trace.recorder import Arguments, Keywords, is_random
from ppl_devices.core.operations import Operation, OperatorMode
from ppl_devices.core.torch_private import Operator, without_dispatch_modes

aten = torch.ops.aten

PERMUTATION = "randperm"
_FILLS = frozenset(
    getattr(aten, f"{name}_")
    for name in ("normal", "uniform", "exponential", "cauchy", "log_normal", "geometric", "random")
)
# Each is accepted more than 95 times in 100, so all fail less than once in 10**10.
_GAMMA_PROPOSALS = 8


class Draw(NamedTuple):
    """Noise whose law is fixed: a tensor filled by one of its methods, or a permutation."""

    method: str
    options: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def make(self, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
        if self.method == PERMUTATION:
            size = self.options[0]
            return torch.randperm(size, dtype=self.dtype, device=device, generator=generator)
        blank = torch.empty(self.shape, dtype=self.dtype, device=device)
        return getattr(blank, self.method)(*self.options, generator=generator)


class Drawing(OperatorMode):
    """Gets the noise of every random operation that it knows from `source`, and passes on others.

    `source` runs outside all modes.
    """

    def __init__(self, source: Callable[[Draw, torch.device], Tensor]) -> None:
        super().__init__()
        self._source = source

    def run(self, op: Operation) -> object:
        # A generator of the user's own must go on advancing, so it is left alone.
        is_ours = is_random(op.function) and op.kwargs.get("generator") is None
        result = self._split(*op) if is_ours else None
        return op.run() if result is None else result

    def _split(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        packet = op.overloadpacket
        if packet in _FILLS or op is aten.bernoulli_.float:
            return args[0].copy_(self._like(args[0], packet.__name__, *args[1:]))
        if "out" in kwargs:
            return None
        if packet in (aten.rand, aten.randn, aten.randint, aten.randperm):
            return self._factory(packet, args, kwargs)
        if packet in (aten.rand_like, aten.randn_like):
            method = "uniform_" if packet is aten.rand_like else "normal_"
            return self._like(aten.empty_like.default(*args, **kwargs), method)
        rule = _RULES.get(op)
        return None if rule is None else rule(self._like, *args)

    def _factory(self, packet: object, args: Arguments, kwargs: Keywords) -> Tensor:
        is_real = packet in (aten.rand, aten.randn)
        dtype = kwargs.get("dtype") or (torch.get_default_dtype() if is_real else torch.int64)
        if packet is aten.randperm:
            draw = Draw(PERMUTATION, (args[0],), (args[0],), dtype)
        elif is_real:
            draw = Draw("uniform_" if packet is aten.rand else "normal_", (), (*args[0],), dtype)
        else:
            draw = Draw("random_", (0, *args[:-1])[-2:], (*args[-1],), dtype)
        with without_dispatch_modes():
            return self._source(draw, torch.device(kwargs.get("device") or "cpu"))

    def _like(
        self, tensor: Tensor, method: str, *options: Any, shape: Sequence[int] | None = None
    ) -> Tensor:
        draw = Draw(method, options, tuple(tensor.shape if shape is None else shape), tensor.dtype)
        with without_dispatch_modes():
            return self._source(draw, tensor.device)


Noise = Callable[..., Tensor]


def _normal(noise: Noise, mean: Tensor | float, scale: Tensor | float = 1.0) -> Tensor:
    tensors = [each for each in (mean, scale) if isinstance(each, Tensor)]
    return mean + scale * noise(torch.broadcast_tensors(*tensors)[0], "normal_")


def _bernoulli(noise: Noise, chance: Tensor) -> Tensor:
    return (noise(chance, "uniform_") < chance).to(chance.dtype)


def _bernoulli_in_place(noise: Noise, target: Tensor, chance: Tensor) -> Tensor:
    return target.copy_(noise(chance, "uniform_", shape=target.shape) < chance)


def _dropout(
    noise: Noise, value: Tensor, rate: float, train: bool | None
) -> tuple[Tensor, Tensor] | None:
    if train is False:
        return None
    kept = noise(value, "uniform_") >= rate
    return value * kept * (0.0 if rate == 1 else 1 / (1 - rate)), kept


def _multinomial(noise: Noise, weights: Tensor, count: int, replace: bool = False) -> Tensor | None:
    if count > 1 and not replace:
        return None
    totals = weights.cumsum(-1)[..., None, :]
    # In (0, total], so that a category of weight zero is never chosen.
    level = (1 - noise(weights, "uniform_", shape=(*weights.shape[:-1], count, 1))) * totals[
        ..., -1:
    ]
    return (totals < level).sum(-1)


def _gamma(noise: Noise, concentration: Tensor) -> Tensor:
    """Marsaglia and Tsang (2000), with a fixed number of proposals in place of a loop."""
    is_small = concentration < 1
    mode = torch.where(is_small, concentration + 1, concentration) - 1 / 3
    shape = (_GAMMA_PROPOSALS, *concentration.shape)
    normal = noise(concentration, "normal_", shape=shape)
    uniform = 1 - noise(concentration, "uniform_", shape=shape)
    shift = normal * (9 * mode).rsqrt()
    # 1 - cube + log(cube), without the cancellation that a large concentration would bring.
    gap = 3 * (shift.log1p() - shift) - shift * shift * (3 + shift)
    accepted = uniform.log() < normal * normal / 2 + mode * gap
    root = torch.ones_like(mode)
    for taken, proposal in zip(accepted, 1 + shift, strict=True):
        root = torch.where(taken, proposal, root)
    boost = (1 - noise(concentration, "uniform_")) ** concentration.reciprocal()
    value = mode * root**3
    return torch.where(is_small, value * boost, value).clamp(min=torch.finfo(value.dtype).tiny)


def _dirichlet(noise: Noise, concentration: Tensor) -> Tensor:
    # As torch does on the CPU: small concentrations underflow in single precision.
    wide = concentration.double() if concentration.is_cpu else concentration
    gammas, limits = _gamma(noise, wide), torch.finfo(concentration.dtype)
    shares = (gammas / gammas.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


_RULES: dict[Operator, Callable[..., Any]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli_.Tensor: _bernoulli_in_place,
    aten.native_dropout.default: _dropout,
    aten.multinomial.default: _multinomial,
    aten._standard_gamma.default: _gamma,
    aten._sample_dirichlet.default: _dirichlet,
}
