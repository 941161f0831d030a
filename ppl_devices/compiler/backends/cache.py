"""Compiled code on disk, shared between processes.

An entry is named by three digests: of everything that its code depends on, of the compiler, and of
its own bytes. It appears through a rename and never changes, so readers and writers need no lock.
"""

import contextlib
import functools
import hashlib
import os
import platform
import sys
import tempfile
from pathlib import Path


def cache_directory() -> Path:
    if own := os.environ.get("PPL_DEVICES_CACHE_DIR"):
        return Path(own).absolute()
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base) / "ppl_devices"


def cache_key(description: str) -> str:
    """A digest of `description`, and of the system and processor that compiled code is tied to."""
    return _digest(f"{sys.platform} {_processor()}\n{description}".encode())


def find(key: str, compiler: str | None) -> Path | None:
    """An entry that is whole, since loading a truncated library would crash the process.

    Where there is no `compiler`, one that any compiler built will do.
    """
    pattern = f"{key}-{'*' if compiler is None else _digest(compiler.encode())}-*"
    with contextlib.suppress(OSError):
        for path in sorted(cache_directory().glob(pattern)):
            with contextlib.suppress(OSError):
                if path.stem.endswith(_digest(path.read_bytes())):
                    return path
                path.unlink()
    return None


def store(key: str, compiler: str, code: bytes, suffix: str) -> Path | None:
    """Keep `code` if the disk allows."""
    directory = cache_directory()
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            draft = Path(scratch) / "draft"
            draft.write_bytes(code)
            return draft.replace(
                directory / f"{key}-{_digest(compiler.encode())}-{_digest(code)}{suffix}"
            )
    return None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _processor() -> str:
    """Code is built for this processor's instructions, and a cluster's nodes share a home."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return f"{platform.machine()} {platform.libc_ver()} {line}"
    return f"{platform.machine()} {platform.node()}"
