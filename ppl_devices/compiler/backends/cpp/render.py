"""Kernels as C++ loops, for one thread with vector instructions."""

import ctypes
import functools
import platform
from collections.abc import Iterable, Sequence

from ppl_devices.compiler.backends.source import Body, Text, combined, shipped, start_of, total_type
from ppl_devices.compiler.loops.kernel import Kernel
from ppl_devices.compiler.loops.pointwise import BINARY_FUNCTIONS, UNARY_FUNCTIONS

_SHORTEST_VECTOR_LOOP = 8
_SHORTEST_UNROLLED_SUM = 256
_LONGEST_UNROLLED_BODY = 8

# Only GCC takes this attribute. It then calls glibc's vector form of the function.
_VECTOR_ATTRIBUTE = """\
#if defined(__GNUC__) && !defined(__clang__)
#define VECTOR __attribute__((simd("notinbranch"), const))
#else
#define VECTOR
#endif"""


def render(kernel: Kernel) -> Text:
    body, every = Body(kernel), range(len(kernel.axes))
    if kernel.routine is not None:
        return body.text(_nest(kernel, every, [body.call("1", "0")]))
    if kernel.kind == "map":
        return body.text(_totalling(kernel, body, every))
    kept = kernel.kept
    if every[-1] not in kept:
        return body.text(
            _nest(kernel, kept, _totalling(kernel, body, [x for x in every if x not in kept]))
        )
    # The axis that suits vector instructions is kept, so the totals grow in place.
    (store,) = kernel.stores
    target = body.target(store)
    return body.text(
        _nest(kernel, kept, [f"{target} = {start_of(store)};"], "#pragma omp simd")
        + _nest(kernel, every, [*body.inside, combined(store, target)], "#pragma omp simd")
    )


def _totalling(kernel: Kernel, body: Body, axes: Sequence[int]) -> list[str]:
    """Loops over `axes`, which keep the kernel's totals in variables and then store them."""
    totals = {f"total{number}": store for number, store in enumerate(kernel.totals)}
    inside = [*body.inside, *(combined(store, name) for name, store in totals.items())]
    operators = {
        name: store.reduction and store.reduction.operator for name, store in totals.items()
    }
    pragma = "#pragma omp simd" + "".join(f" reduction({op}:{x})" for x, op in operators.items())
    if (
        totals
        and len(inside) <= _LONGEST_UNROLLED_BODY
        and kernel.axes[-1] >= _SHORTEST_UNROLLED_SUM
    ):
        pragma += " simdlen(16)"  # Several running totals, so that no addition waits for the last.
    if kernel.bounds is not None:
        starts, last = body.pointer(kernel.bounds), f"i{axes[-1]}"
        loop = [
            f"for (i64 {last} = {starts}[i0]; {last} < {starts}[i0 + 1]; ++{last}) {{",
            *inside,
            "}",
        ]
    else:
        loop = _nest(kernel, axes, inside, pragma if all(operators.values()) else None)
    return [
        *(f"{total_type(store)} {name} = {start_of(store)};" for name, store in totals.items()),
        *loop,
        *(f"{body.target(store)} = {name};" for name, store in totals.items()),
    ]


def _nest(
    kernel: Kernel, axes: Sequence[int], inside: list[str], pragma: str | None = None
) -> list[str]:
    heads = [f"for (i64 i{n} = 0; i{n} < {kernel.axes[n]}; ++i{n}) {{" for n in axes]
    if pragma and axes and kernel.axes[axes[-1]] >= _SHORTEST_VECTOR_LOOP:
        heads.insert(-1, pragma)
    return [*heads, *inside, "}" * len(axes)]


def translation_unit(parts: Iterable[str], epilogue: str = "NoEpilogue") -> str:
    """A whole source file, which exports `run_rows` with the named epilogue."""
    headers = [_math_declarations(), shipped("cpp/prelude.hpp"), shipped("routines.hpp")]
    return "\n".join([*headers, *parts, f"typedef {epilogue} Chosen;", shipped("cpp/entry.hpp")])


def libraries() -> tuple[str, ...]:
    return ("-lm",) if _vector_library() is None else ("-l:libmvec.so.1", "-lm")


@functools.cache
def _math_declarations() -> str:
    lines = [_VECTOR_ATTRIBUTE]
    for names, arity in ((UNARY_FUNCTIONS, 1), (BINARY_FUNCTIONS, 2)):
        for name in names:
            for kind, suffix, lanes in (("double", "", 2), ("float", "f", 4)):
                has_vector = hasattr(
                    _vector_library(), f"_ZGVbN{lanes}{'v' * arity}_{name}{suffix}"
                )
                declaration = f"{kind} {name}{suffix}({', '.join([kind] * arity)}) noexcept;"
                lines.append(f'extern "C" {"VECTOR " * has_vector}{declaration}')
    return "\n".join(lines)


@functools.cache
def _vector_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libmvec.so.1") if platform.machine() == "x86_64" else None
    except OSError:
        return None
