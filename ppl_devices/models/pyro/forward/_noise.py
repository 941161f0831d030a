"""Random numbers that depend on the seed and the draw, and not on how draws fall into blocks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.operations import Operation, OperatorMode, without_broadcast
from ppl_devices.core.torch_private import schema_of

_ATEN = torch.ops.aten
# Operators that treat each index of their first axis alone, and the axes that they need for that.
_SEPARABLE = {
    **dict.fromkeys(("normal", "bernoulli", "poisson", "binomial", "_standard_gamma"), 1),
    **dict.fromkeys(("normal_", "bernoulli_", "uniform_", "exponential_", "cauchy_"), 1),
    **dict.fromkeys(("geometric_", "log_normal_", "random_", "rand", "randn", "randint"), 1),
    **dict.fromkeys(("rand_like", "randn_like", "randint_like"), 1),
    **dict.fromkeys(("multinomial", "_sample_dirichlet"), 2),
}
_SCATTER = 0x9E3779B97F4A7C15  # Odd, so that keys stay distinct in the CPU generator's 32 bits.


class KeyedNoise(OperatorMode):
    """Around a `vmap` over `rows` of `count` draws: each `grain` draws get their own streams.

    Every random operator is run once for each grain, seeded by its place in the model and by the
    grain's first draw. Use it inside `seeded`, which puts the generators back.
    """

    def __init__(self, seed: int, rows: range, count: int, grain: int) -> None:
        super().__init__()
        self._key, self._rows, self._count, self._grain = seed, rows, count, grain

    def run(self, op: Operation) -> object:
        function, args, kwargs = op
        if torch.Tag.nondeterministic_seeded not in function.tags or any(
            isinstance(each, torch.Generator) for each in (*args, *kwargs.values())
        ):
            return op.run()
        if function is _ATEN.normal.Tensor_Tensor and bool((without_broadcast(args[1]) >= 0).all()):
            return self._normal(*torch.broadcast_tensors(*args))
        return self._by_grain(function, args, kwargs)

    def _normal(self, mean: Tensor, scale: Tensor) -> Tensor:
        """The commonest case, without a check and a copy for each grain."""
        noise = torch.empty(mean.shape, dtype=mean.dtype, device=mean.device)
        if mean.dtype is not torch.float64:
            return self._by_grain(_ATEN.normal_.default, (noise,), {}).mul_(scale).add_(mean)
        # By inversion, since the CPU's own float64 normals are not vectorised.
        self._by_grain(_ATEN.uniform_.default, (noise, math.nextafter(-1, 0), 1.0), {})
        return torch.addcmul(mean, noise.erfinv_(), scale, value=math.sqrt(2), out=noise)

    def _by_grain(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._key += self._count
        tensors = [each for each in args if isinstance(each, Tensor)]
        reseed = _seeder(tensors[0].device if tensors else kwargs.get("device"))
        shapes = [_shape_of(each) for each in args]
        rank = max(map(len, shapes), default=0)
        length = max((shape[0] for shape in shapes if shape and len(shape) == rank), default=0)
        # vmap puts the draws first, or folds them into the first axis.
        per_draw, stray = divmod(length, len(self._rows))
        needed = _SEPARABLE.get(op.overloadpacket.__name__, rank + 1)
        if stray or not per_draw or rank < needed or "out" in kwargs:
            reseed(self._key + self._rows.start)
            return op(*args, **kwargs)

        starts = self._rows[:: self._grain]
        columns = [
            _split(each, self._grain * per_draw)
            if len(shape) == rank and shape[0] == length
            else [each] * len(starts)
            for each, shape in zip(args, shapes, strict=True)
        ]
        pieces = []
        for start, *piece in zip(starts, *columns, strict=True):
            reseed(self._key + start)
            pieces.append(op(*piece, **kwargs))
        return args[0] if schema_of(op).is_mutable else torch.cat(pieces)


def _shape_of(argument: Any) -> tuple[int, ...]:
    """A tensor's shape, or the size that a factory is asked for."""
    if isinstance(argument, Tensor):
        return tuple(argument.shape)
    return tuple(argument) if isinstance(argument, list | tuple) else ()


def _split(argument: Any, step: int) -> Any:
    if isinstance(argument, Tensor):
        return argument.split(step)
    length, *rest = argument
    return [[min(step, length - start), *rest] for start in range(0, length, step)]


def _seeder(device: torch.device | None) -> Callable[[int], object]:
    seed: Callable[[int], object] = torch.default_generator.manual_seed
    if device is not None and device.type != "cpu":
        module = torch.get_device_module(device)
        seed = getattr(module, "manual_seed_all", module.manual_seed)
    return lambda key: seed(key * _SCATTER % 2**63)
