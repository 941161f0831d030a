"""The versions, devices and compilers of this machine, as the engines find them.

It must work where torch does not, so whatever needs torch is imported late.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import sys
import textwrap
from collections.abc import Iterator
from importlib import import_module, metadata
from typing import TYPE_CHECKING

from ppl_devices.compiler.backends.cache import cache_directory
from ppl_devices.compiler.errors import NoCompilerError
from ppl_devices.core.errors import first_line
from ppl_devices.diagnose.table import aligned

if TYPE_CHECKING:
    import torch

# With what stops working without it.
_PACKAGES = {
    "ppl-devices": None,
    "torch": None,
    "pyro-ppl": "Pyro models",
    "pymc": "PyMC models",
    "pytensor": "policy.sparse",
    "arviz": "to_arviz",
    "safetensors": "checkpoints",
    "numpy": "everything",
    "scipy": "sparse matrices",
}
_GETTING_A_COMPILER = {
    "darwin": "Run xcode-select --install.",
    "win32": "Run under WSL to have it.",
}
_WIDTH = 96
_SLOWER = "Uncompiled, sample and fit replay a traced graph, which is slower."


def describe_environment() -> tuple[str, bool]:
    """The text, and whether torch works."""
    missing: list[str] = []
    sections = {"Versions": list(_versions(missing))}
    try:
        import_module("torch")
    except Exception as error:
        is_usable = False
        missing.insert(
            0,
            f"torch cannot be loaded ({type(error).__name__}: {first_line(error)}). "
            f"Run pip install --force-reinstall torch.",
        )
    else:
        from ppl_devices.core.placement import CPU, accelerator_devices

        is_usable, devices = True, [CPU, *accelerator_devices()]
        sections["Devices"] = list(_device_rows(devices, missing))
        sections["Compiled path"] = list(_compiler_rows(devices, missing))
    lines = [line for title, rows in sections.items() for line in (title, *aligned(rows))]
    lines.append("Missing" if missing else "Nothing is missing.")
    for each in dict.fromkeys(missing):
        lines += textwrap.wrap(each, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
    return "\n".join(lines), is_usable


def _versions(missing: list[str]) -> Iterator[tuple[str, str]]:
    """From the packages' records, as importing PyMC takes seconds."""
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for name, needed_for in _PACKAGES.items():
        version = _version(name)
        yield name, version or "not installed"
        if version is None and needed_for is not None:
            missing.append(f"{name}, for {needed_for}. Run pip install {name}.")


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _device_rows(devices: list[torch.device], missing: list[str]) -> Iterator[tuple[str, str]]:
    import torch

    from ppl_devices.core.placement import resolve_placement

    chosen = resolve_placement("auto", None).device
    for device in devices:
        try:
            facts = list(_facts(device))
        except Exception as error:
            facts = ["does not work"]
            missing.append(
                f"{device} fails ({first_line(error)}). Check that the driver and this build of "
                f"torch suit it."
            )
        yield str(device), ", ".join(facts + ['chosen by "auto"'] * (device == chosen))
    if len(devices) == 1 and shutil.which("nvidia-smi"):
        missing.append(
            "NVIDIA's tools are installed, but this torch has no CUDA. Install a build that has."
            if torch.version.cuda is None
            else f"NVIDIA's tools are installed, but torch sees no GPU. Check that "
            f"CUDA_VISIBLE_DEVICES allows one, and that the driver supports "
            f"CUDA {torch.version.cuda}."
        )


def _facts(device: torch.device) -> Iterator[str]:
    import torch

    from ppl_devices.core.available import room_on
    from ppl_devices.core.memory import format_bytes
    from ppl_devices.core.placement import has_float64

    torch.ones(2, device=device).sum().item()  # A build without kernels for a GPU fails only now.
    if device.type == "cpu":
        yield f"{torch.get_num_threads()} of {os.cpu_count()} threads in use"
    elif name_of := getattr(torch.get_device_module(device), "get_device_name", None):
        yield name_of(device)
    if device.type == "cuda" and torch.version.cuda is not None:
        yield f"CUDA {torch.version.cuda}"
    if (free := room_on(device).nbytes) < float("inf"):
        yield f"{format_bytes(free)} free"
    if not has_float64(device):
        yield "no float64"


def _compiler_rows(devices: list[torch.device], missing: list[str]) -> Iterator[tuple[str, str]]:
    for device in devices:
        try:
            found = _compiler_for(device)
            yield str(device), f"ready: {found}"
        except Exception as error:
            yield str(device), "not available"
            why = first_line(error).rstrip(".")
            missing.append(f"On {device.type}: {why}. {_remedy(device, error)}{_SLOWER}")
    yield "cache", str(cache_directory())


def _compiler_for(device: torch.device) -> str:
    from ppl_devices.compiler.build import backends_for

    failure: Exception = NoCompilerError(f"there is no compiler for {device.type} devices")
    for backend in backends_for(device):
        try:
            return backend.describe(device)
        except Exception as error:
            failure = error
    raise failure


def _remedy(device: torch.device, error: Exception) -> str:
    """An accelerator's errors hold their own."""
    if device.type != "cpu":
        return ""
    if not isinstance(error, NoCompilerError):
        return "Set CXX to a compiler that builds C++17, such as g++. "
    return _GETTING_A_COMPILER.get(sys.platform, "Install g++, as with apt install g++.") + " "
