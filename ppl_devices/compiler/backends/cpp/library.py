"""Building C++ source into a loaded library, through the cache on disk."""

import _ctypes
import contextlib
import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from ppl_devices.compiler.backends import cache
from ppl_devices.compiler.errors import CompileError, NoCompilerError

# Not -ffast-math: NaN and infinity must mean what they do in torch.
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-w", "-fopenmp-simd", "-fwrapv"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fno-exceptions"),
    # On Intel, GCC otherwise leaves half of an AVX-512 register idle, and up to half the speed.
    *(["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
)
_USUAL_COMPILERS = ("g++", "clang++", "c++")


def load_library(
    source: str, libraries: Sequence[str] = ("-lm",), *, use_cache: bool = True
) -> ctypes.CDLL:
    """Needs no compiler if any process on a machine like this one has built `source` before."""
    key, identity = cache.cache_key(f"{_FLAGS} {tuple(libraries)}\n{source}"), None
    with contextlib.suppress(NoCompilerError):
        identity = _identity(find_compiler())
    if use_cache and (cached := cache.find(key, identity)) is not None:
        with contextlib.suppress(OSError):
            return _loaded(cached)
    compiler = find_compiler()
    try:
        with tempfile.TemporaryDirectory(prefix="ppl_devices-") as folder:
            text, built = Path(folder, "source.cpp"), Path(folder, f"{key}.so")
            text.write_text(source)
            command = [*compiler, *_FLAGS, str(text), "-o", str(built), *libraries]
            outcome = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if outcome.returncode:
                lines = outcome.stderr.splitlines()
                said = next((line for line in lines if "error" in line), "".join(lines[:1]))
                ending = f"{compiler[0]} ended with status {outcome.returncode}"
                raise CompileError(f"{ending}: {said}" if said else ending)
            code = built.read_bytes()
            stored = cache.store(key, _identity(compiler), code, ".so") if use_cache else None
            # Either folder may be on a file system that forbids running code.
            with contextlib.suppress(OSError):
                return _loaded(stored or built)
            return _loaded(built)
    except OSError as error:
        raise CompileError(str(error)) from error


def _identity(command: list[str]) -> str:
    """Changes with the compiler's options, and when it is replaced, without a call to it."""
    program = Path(command[0]).resolve()
    found = program.stat()
    return f"{program} {found.st_size} {int(found.st_mtime)} {command[1:]}"


def _loaded(path: Path) -> ctypes.CDLL:
    """Unloaded with its last function, since each new shape of data has a library of its own."""
    library = ctypes.CDLL(str(path))
    if sys.platform != "win32":
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def find_compiler() -> list[str]:
    if sys.platform == "win32":
        raise NoCompilerError("compiling for the CPU is not supported on Windows")
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [[name] for name in _USUAL_COMPILERS]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    tried = named[0] if named else ", ".join(_USUAL_COMPILERS)
    raise NoCompilerError(f"no C++ compiler was found (tried {tried}; set CXX to name one)")
