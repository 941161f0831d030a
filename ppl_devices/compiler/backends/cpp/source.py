"""The C++ file for a set of loops."""

import ctypes
import functools
import platform
from collections.abc import Iterable
from importlib import resources

from ppl_devices.compiler.loops.pointwise import BINARY_FUNCTIONS, UNARY_FUNCTIONS

# Only GCC takes this attribute. It then calls glibc's vector form of the function.
_VECTOR_ATTRIBUTE = """\
#if defined(__GNUC__) && !defined(__clang__)
#define VECTOR __attribute__((simd("notinbranch")))
#else
#define VECTOR
#endif"""


def source_for(loops: Iterable[str]) -> str:
    functions = [f"LOOP({number}) {{\n{text}\n}}" for number, text in enumerate(loops)]
    table = "".join(f"loop{number}, " for number in range(len(functions)))
    return "\n".join([_preamble(), *functions, f"Loop* const LOOPS[] = {{{table}nullptr}};\n"])


def libraries() -> tuple[str, ...]:
    return ("-lm",) if _vector_library() is None else ("-l:libmvec.so.1", "-lm")


@functools.cache
def _preamble() -> str:
    lines = [_VECTOR_ATTRIBUTE]
    for names, arity in ((UNARY_FUNCTIONS, 1), (BINARY_FUNCTIONS, 2)):
        for name in names:
            for kind, suffix, lanes in (("double", "", 2), ("float", "f", 4)):
                has_vector = hasattr(
                    _vector_library(), f"_ZGVbN{lanes}{'v' * arity}_{name}{suffix}"
                )
                declaration = f"{kind} {name}{suffix}({', '.join([kind] * arity)}) noexcept;"
                lines.append(f'extern "C" {"VECTOR " * has_vector}{declaration}')
    return "\n".join([*lines, (resources.files(__package__) / "runtime.hpp").read_text()])


@functools.cache
def _vector_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libmvec.so.1") if platform.machine() == "x86_64" else None
    except OSError:
        return None
