"""Elementwise operators as C++ expressions.

`{n}` is the operator's nth argument. `$` becomes `f` in single precision, as in `expf`, `0.5f`
and the type `realf`.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ppl_devices.compiler.loops.builder import Builder
from ppl_devices.compiler.loops.values import C_TYPES, Formula, NoRule, Value, varying_axes
from ppl_devices.core.placement import CPU

UNARY_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "lgamma", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "floor", "ceil", "trunc", "fabs"),
)
BINARY_FUNCTIONS = ("pow", "atan2", "fmod", "hypot")
# These have no form in vector instructions.
SCALAR_FUNCTIONS = (
    "lgamma",
    "digamma",
    "fmod",
    "inverse_erf",
    "log_ndtr",
    "scaled_erfc",
    "trigamma",
)

_LARGER = "Maximum()({0}, {1})"
_SMALLER = "Minimum()({0}, {1})"
_LOG_SIGMOID = "(({0} < 0 ? {0} : 0) - log1p$(exp$(-fabs$({0}))))"

# Arguments are first cast to the type of the result.
_OF_NUMBERS = {
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "sgn": "({0} > 0) - ({0} < 0)",
    "maximum": _LARGER,
    "minimum": _SMALLER,
    "clamp_min": _LARGER,
    "clamp_max": _SMALLER,
    "relu": "{0} < 0 ? 0 : {0}",
    "addcmul": "{0} + {3} * {1} * {2}",
}
_OF_REALS = {
    **{name: name + "$({0})" for name in UNARY_FUNCTIONS},
    **{name: name + "$({0}, {1})" for name in BINARY_FUNCTIONS},
    "abs": "fabs$({0})",
    "div": "{0} / {1}",
    "reciprocal": "1 / {0}",
    "rsqrt": "1 / sqrt$({0})",
    "remainder": "modulo(fmod$({0}, {1}), {1})",
    "addcdiv": "{0} + {3} * {1} / {2}",
    "lerp": "{2} < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})",
    "digamma": "digamma({0})",
    "xlogy": "either<real$>(({0} == 0) & ({1} == {1}), 0, {0} * log$({1}))",
    "special_xlog1py": "either<real$>(({0} == 0) & ({1} == {1}), 0, {0} * log1p$({1}))",
    "logaddexp": "({0} > {1} ? {0} : {1}) + log1p$(exp$({0} == {1} ? 0 : -fabs$({0} - {1})))",
    "sigmoid": "1 / (1 + exp$(-{0}))",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "softplus": "either({0} * {1} > {2}, {0}, log1p$(exp$({0} * {1})) / {1})",
    "softplus_backward": "either({1} * {2} > {3}, {0}, {0} / (1 + exp$(-{1} * {2})))",
    "log_sigmoid_forward": _LOG_SIGMOID,
    "binary_cross_entropy_with_logits": "(1 - {1}) * {0} - " + _LOG_SIGMOID,
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "leaky_relu_backward": "{1} > 0 ? {0} : {0} * {2}",
    "silu": "{0} / (1 + exp$(-{0}))",
    "silu_backward": "{0} / (1 + exp$(-{1})) * (1 + {1} / (1 + exp$({1})))",
    "elu": "{2} * either({0} > 0, {0}, {1} * expm1$({0} * {3}))",
    "erfinv": "inverse_erf({0})",
    "special_log_ndtr": "log_ndtr({0})",
    "special_erfcx": "scaled_erfc({0})",
}
_OF_FLAGS = {
    **dict.fromkeys(("logical_and", "bitwise_and", "mul"), "{0} & {1}"),
    **dict.fromkeys(("logical_or", "bitwise_or"), "{0} | {1}"),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), "{0} ^ {1}"),
    **dict.fromkeys(("logical_not", "bitwise_not"), "!{0}"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_POWERS = {
    0: "1 + 0 * ({0} < 0)",
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrt$({0})",
    -0.5: "1 / sqrt$({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}
# By the kind of approximation. The constants are sqrt(1/2), sqrt(2/pi) and 1/sqrt(2 pi).
_GELU_WEIGHT = {
    "none": "(1 + erf$({0} * 0.7071067811865476$)) / 2",
    "tanh": "(1 + tanh$(0.7978845608028654$ * ({0} + 0.044715$ * {0} * {0} * {0}))) / 2",
}
_GELU_SLOPE = {
    "none": "0.3989422804014327$ * exp$(-{0} * {0} / 2)",
    "tanh": "2 * {1} * (1 - {1}) * 0.7978845608028654$ * (1 + 0.134145$ * {0} * {0})",
}
_FEWEST_SHARERS = 16
_UNSCALED = {"add": "{0} + {1}", "sub": "{0} - {1}", "rsub": "{1} - {0}"}


def pointwise(build: Builder, name: str, args: Sequence[Any], dtype: torch.dtype) -> Value:
    """The operator `name` of all its arguments, defaults included."""
    if name in _SPECIAL:
        return _SPECIAL[name](build, dtype, *args)
    if name in _COMPARISONS:
        common = torch.result_type(*map(_stand_in, args))
        operands = [build.cast(arg, common) for arg in args]
        return build.apply(f"{{0}} {_COMPARISONS[name]} {{1}}", operands, dtype)
    return formula(build, _template(name, args, dtype), args, dtype)


def quick_quotient(build: Builder, dtype: torch.dtype, dividend: Any, divisor: Any) -> Value:
    """May differ from the quotient in its last bit."""
    if not _shares_divisor(dividend, divisor):
        return formula(build, "{0} / {1}", [dividend, divisor], dtype)
    inverse = formula(build, "1 / {0}", [divisor], dtype)
    return formula(build, "{0} * {1}", [dividend, inverse], dtype)


def _shares_divisor(dividend: Any, divisor: Any) -> bool:
    """Whether many elements have one divisor. To multiply by its inverse is then far quicker."""
    if not isinstance(dividend, Value):
        return False
    distinct = 1
    if isinstance(divisor, Value):
        distinct = math.prod(itertools.compress(divisor.shape, varying_axes(divisor)))
    return dividend.shape.numel() >= _FEWEST_SHARERS * distinct


def formula(build: Builder, template: str, args: Sequence[Any], dtype: torch.dtype) -> Value:
    template, used = _renumbered(template, dtype)
    return build.apply(template, [build.cast(args[index], dtype) for index in used], dtype)


def _template(name: str, args: Sequence[Any], dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        template = _OF_FLAGS.get(name)
    elif name in _UNSCALED and args[2] == 1:
        template = _UNSCALED[name]
    elif name in _OF_NUMBERS or not dtype.is_floating_point:
        template = _OF_NUMBERS.get(name)
    elif name == "pow" and isinstance(args[1], int | float) and args[1] in _POWERS:
        template = _POWERS[args[1]]
    elif name == "polygamma":
        template = "trigamma({1})" if args[0] == 1 else None
    elif name in ("div", "binary_cross_entropy_with_logits") and any(map(_is_set, args[2:])):
        template = None  # a rounding mode, weights or a reduction
    else:
        template = _OF_REALS.get(name)
    if template is None:
        raise NoRule
    return template


def _is_set(option: Any) -> bool:
    return isinstance(option, Value) or bool(option)


@functools.cache
def _renumbered(template: str, dtype: torch.dtype) -> tuple[str, list[int]]:
    used = sorted({int(number) for number in re.findall(r"{(\d)}", template)})
    template = re.sub(r"{(\d)}", lambda match: f"{{{used.index(int(match[1]))}}}", template)
    return template.replace("$", "f" if dtype is torch.float32 else ""), used


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Formula):
        return value
    return torch.empty([1] * len(value.shape), dtype=value.dtype, device=CPU)


def where(build: Builder, dtype: torch.dtype, condition: Value, yes: Any, no: Any) -> Value:
    operands = [condition, build.cast(yes, dtype), build.cast(no, dtype)]
    return build.apply(f"either<{C_TYPES[dtype]}>({{0}}, {{1}}, {{2}})", operands, dtype)


def _clamp(build: Builder, dtype: torch.dtype, value: Value, least: Any, most: Any) -> Value:
    for template, bound in ((_LARGER, least), (_SMALLER, most)):
        if bound is not None:
            value = formula(build, template, [value, bound], dtype)
    return value


def _nan_to_num(build: Builder, dtype: torch.dtype, value: Value, *given: float | None) -> Value:
    if not dtype.is_floating_point:
        return value
    defaults = (0.0, torch.finfo(dtype).max, torch.finfo(dtype).min)
    numbers = [usual if x is None else x for x, usual in zip(given, defaults, strict=True)]
    template = "{0} != {0} ? {1} : {0} == INFINITE ? {2} : {0} == -INFINITE ? {3} : {0}"
    return formula(build, template, [value, *numbers], dtype)


def _logit(build: Builder, dtype: torch.dtype, value: Value, margin: float | None) -> Value:
    if margin is not None:
        value = _clamp(build, dtype, value, margin, 1 - margin)
    return formula(build, "log$({0} / (1 - {0}))", [value], dtype)


def _logit_backward(
    build: Builder, dtype: torch.dtype, gradient: Value, value: Value, margin: float | None
) -> Value:
    least, outside = (0, math.nan) if margin is None else (margin, 0)
    template = "({1} < {2}) | ({1} > 1 - {2}) ? {3} : {0} / ({1} * (1 - {1}))"
    return formula(build, template, [gradient, value, least, outside], dtype)


def _gelu(build: Builder, dtype: torch.dtype, value: Value, kind: str) -> Value:
    return formula(build, "{0} * " + _GELU_WEIGHT[kind], [value], dtype)


def _gelu_backward(
    build: Builder, dtype: torch.dtype, gradient: Value, value: Value, kind: str
) -> Value:
    operands = [value, formula(build, _GELU_WEIGHT[kind], [value], dtype), gradient]
    return formula(build, "{2} * ({1} + {0} * " + _GELU_SLOPE[kind] + ")", operands, dtype)


def _elu_backward(build: Builder, dtype: torch.dtype, *args: Any) -> Value:
    is_result = args[4]  # The arguments are: gradient, alpha, scale, input scale, this, value.
    negative = "{3} * ({5} + {1} * {2})" if is_result else "{3} * {1} * {2} * exp$({5} * {3})"
    return formula(build, "{0} * either({5} > 0, {2}, " + negative + ")", args, dtype)


def _multivariate_lgamma(build: Builder, dtype: torch.dtype, value: Value, order: int) -> Value:
    total: Any = order * (order - 1) / 4 * math.log(math.pi)
    for step in range(order):
        total = formula(build, "{0} + lgamma$({1} - {2})", [total, value, step / 2], dtype)
    return total


def _overwrite(build: Builder, dtype: torch.dtype, old: Value, new: Any = 0, *_: Any) -> Value:
    return build.expand(build.cast(new, dtype), old.shape)


_SPECIAL: dict[str, Callable[..., Value]] = {
    "where": where,
    "masked_fill": lambda build, dtype, x, mask, fill: where(build, dtype, mask, fill, x),
    "clamp": _clamp,
    "nan_to_num": _nan_to_num,
    "logit": _logit,
    "logit_backward": _logit_backward,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "elu_backward": _elu_backward,
    "mvlgamma": _multivariate_lgamma,
    "isnan": lambda build, dtype, x: build.apply("{0} != {0}", [x], dtype),
    "isinf": lambda build, dtype, x: build.apply("fabs(1.f * {0}) == INFINITE", [x], dtype),
    "_to_copy": lambda build, dtype, x, *_: build.cast(x, dtype),
    "fill": _overwrite,
    "zero": _overwrite,
}
