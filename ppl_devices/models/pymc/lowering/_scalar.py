"""PyTensor's scalar Ops as elementwise torch functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytensor.scalar import pow as power
from torch import Tensor, special

from ppl_devices.models.pymc.lowering._special import betainc, gammainc
from ppl_devices.models.pymc.lowering.builder import Builder, Known, NotLowered, Traced, Value


class _Softplus(torch.autograd.Function):
    """Keeps the sigmoid, which torch's own works out again in each Hessian product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.nn.functional.softplus(x, threshold=40)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent * torch.sigmoid(*ctx.saved_tensors)


class _Square(torch.autograd.Function):
    """One multiplication in each Hessian product, where torch's own takes five."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return (2 * cotangent) * ctx.saved_tensors[0]


def _log1mexp(x: Tensor) -> Tensor:
    # Maechler (2012). Each branch gets only inputs at which it has finite derivatives.
    is_small = x < -math.log(2)
    small, large = torch.where(is_small, x, -1.0), torch.where(is_small, -1.0, x)
    return torch.where(is_small, torch.log1p(-small.exp()), torch.log(-large.expm1()))


def _power(base: Tensor, exponent: Tensor | float) -> Tensor:
    if not isinstance(exponent, Tensor) or not exponent.requires_grad:
        return base**exponent
    # Torch's second derivative in the exponent is NaN at a base of zero, such as a zero dose.
    is_zero = base == 0
    at_zero = torch.where(is_zero, base, 1.0) ** exponent.detach()
    return torch.where(is_zero, at_zero, torch.where(is_zero, 1.0, base) ** exponent)


def _gamma(x: Tensor) -> Tensor:
    return torch.where((x < 0) & (x.floor() % 2 == 1), -1.0, 1.0) * x.lgamma().exp()


def _extreme(is_first: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """At a tie, PyTensor gives the whole gradient to the first operand, where torch halves it."""
    return _folded(lambda x, y: torch.where(is_first(x, y) | (x != x), x, y))


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *xs: functools.reduce(function, xs)


_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "LT": torch.lt,
    "GT": torch.gt,
    "LE": torch.le,
    "GE": torch.ge,
    "EQ": torch.eq,
    "NEQ": torch.ne,
    "IsNan": torch.isnan,
    "IsInf": torch.isinf,
}
# These have a finite slope everywhere, so a zero sent back through them never becomes NaN.
_GENTLE: dict[str, Callable[..., Tensor]] = {
    "Add": _folded(torch.add),
    "Sub": torch.sub,
    "Neg": torch.neg,
    "AND": _folded(torch.bitwise_and),
    "OR": _folded(torch.bitwise_or),
    "XOR": _folded(torch.bitwise_xor),
    "Invert": torch.bitwise_not,
    "Maximum": _extreme(torch.ge),
    "Minimum": _extreme(torch.le),
    "Clip": lambda x, low, high: torch.where(x < low, low, torch.where(x > high, high, x)),
    "Identity": lambda x: x,
    "Cast": lambda x: x,
    "Conj": lambda x: x,
    "Real": lambda x: x,
    "Sign": torch.sign,
    "Ceil": torch.ceil,
    "Floor": torch.floor,
    "Trunc": torch.trunc,
    "RoundHalfToEven": torch.round,
    "RoundHalfAwayFromZero": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "IntDiv": lambda x, y: torch.floor_divide(x.detach(), y.detach()),
    "Mod": torch.remainder,
    "Deg2Rad": torch.deg2rad,
    "Rad2Deg": torch.rad2deg,
}
# These may have no finite slope at some inputs; see `_steps`.
_STEEP: dict[str, Callable[..., Tensor]] = {
    "Mul": _folded(torch.mul),
    "TrueDiv": torch.div,
    "Pow": _power,
    "Abs": torch.abs,
    "Sqr": _Square.apply,
    "Sigmoid": torch.sigmoid,
    "Softplus": _Softplus.apply,
    "Log1mexp": _log1mexp,
    "Gamma": _gamma,
    "GammaLn": torch.lgamma,
    "Psi": torch.digamma,
    "TriGamma": lambda x: torch.polygamma(1, x),
    "PolyGamma": torch.polygamma,
    "GammaInc": gammainc,
    "GammaIncC": functools.partial(gammainc, upper=True),
    "BetaInc": betainc,
    "Erfcx": special.erfcx,
    "Erfcinv": lambda x: -special.ndtri(x / 2) / math.sqrt(2),
    "I0": special.i0,
    "I1": special.i1,
    "I0e": special.i0e,
    "I1e": special.i1e,
    **{
        name: getattr(torch, name.lower())
        for names in (
            ("Reciprocal", "Sqrt", "Log", "Log2", "Log10", "Log1p", "Exp", "Exp2", "Expm1"),
            ("Cos", "Sin", "Tan", "ArcCos", "ArcSin", "ArcTan", "ArcTan2", "Erf", "Erfc"),
            ("Cosh", "Sinh", "Tanh", "ArcCosh", "ArcSinh", "ArcTanh", "Erfinv"),
        )
        for name in names
    },
}


_BY_QUADRATURE = ("GammaInc", "GammaIncC", "BetaInc")


def op_name(op: Any) -> str:
    """The name under which an Op has a rule. A user's Op has none, whatever it is called."""
    is_stock = type(op).__module__.partition(".")[0] in ("pytensor", "pymc", "ppl_devices")
    return type(op).__name__ if is_stock else ""


def lower_scalar(builder: Builder, op: Any, dtype: str, values: list[Value]) -> Value:
    """Apply the scalar `op`, whose result has `dtype`, with broadcasting."""
    name, kind = op_name(op), np.dtype(dtype).kind
    if name in _COMPARISONS:
        kind = "f" if any(_kind(value) == "f" for value in values) else "i"
        return builder.emit(_COMPARISONS[name], *(cast(builder, v, kind) for v in values))
    if name == "Switch":
        return _lower_switch(builder, kind, *values)
    if name == "Second":
        return _broadcast(builder, cast(builder, values[1], kind), values)
    if name in _BY_QUADRATURE and all(isinstance(value, Known) for value in values):
        raise NotLowered  # SciPy's are faster.
    operands: list[Any] = [cast(builder, value, kind) for value in values]
    if name == "BetaInc" and _only_number(operands[1]) == 1:  # A hurdle's probability of zero.
        return _broadcast(builder, lower_scalar(builder, power, dtype, values[::-2]), values)
    if name in ("GammaInc", "GammaIncC") and isinstance(values[0], Known):
        # Torch's are faster, and lack only the derivative in their first argument.
        return builder.emit(getattr(special, name.lower()), *operands, role="steep")
    if name == "PolyGamma":
        if (order := _only_number(operands[0])) is None:
            raise NotLowered
        operands[0] = int(order)
    if name == "Pow" and (exponent := _only_number(operands[1])) is not None:
        name, operands[1:] = ("Sqr", []) if exponent == 2 else (name, [exponent])
    if name == "Mul":
        # Constants first and scalars before vectors, so that few steps touch a whole vector.
        operands.sort(key=lambda value: (math.prod(value.shape), isinstance(value, Traced)))
        return functools.reduce(functools.partial(_multiply, builder), operands)
    if name in _GENTLE:
        return builder.emit(_GENTLE[name], *operands, role="gentle")
    if name in _STEEP:
        return builder.emit(_STEEP[name], *operands, role="steep")
    raise NotLowered


def _only_number(value: Value) -> float | None:
    return value.array.item() if isinstance(value, Known) and value.array.size == 1 else None


def _multiply(builder: Builder, *factors: Value) -> Value:
    is_gentle = any(isinstance(x, Known) and np.isfinite(x.array).all() for x in factors)
    return builder.emit(torch.mul, *factors, role="gentle" if is_gentle else "steep")


def cast(builder: Builder, value: Value, kind: str) -> Value:
    """`value` as a boolean ("b"), an integer ("i" or "u") or a float ("f")."""
    kind = "i" if kind == "u" else kind
    if _kind(value) == kind:
        return value
    real = builder.dtype if isinstance(value, Traced) else torch.float64
    return builder.emit(Tensor.to, value, {"b": torch.bool, "i": torch.int64, "f": real}[kind])


def _kind(value: Value) -> str:
    if isinstance(value, Known):
        dtype = getattr(value.value, "dtype", None) or np.asarray(value.value).dtype
        return str(dtype.kind).replace("u", "i")
    example = value.example
    return "f" if example.is_floating_point() else "b" if example.dtype is torch.bool else "i"


def _lower_switch(builder: Builder, kind: str, condition: Value, *branches: Value) -> Value:
    condition = cast(builder, condition, "b")
    chosen, other = (cast(builder, branch, kind) for branch in branches)
    if isinstance(condition, Known) and (condition.array.all() or not condition.array.any()):
        taken = chosen if condition.array.all() else other
        return _broadcast(builder, taken, [condition, chosen, other])
    return builder.emit(torch.where, condition, chosen, other, role="switch")


def _broadcast(builder: Builder, value: Value, among: list[Value]) -> Value:
    if any(isinstance(other, Traced) and not other.has_fixed_shape for other in among):
        return builder.emit(lambda x, *rest: torch.broadcast_tensors(x, *rest)[0], value, *among)
    shape = np.broadcast_shapes(*(other.shape for other in among))
    return value if value.shape == shape else builder.emit(Tensor.expand, value, shape)
