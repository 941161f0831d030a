"""How much memory is left, on a device or on the host, and the refusal of work that needs more."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ppl_devices.core.memory import OutOfMemoryError, format_bytes

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For each version of control groups: the limit, the use, and the part of it that can be reclaimed.
_VERSION_2 = ("memory.max", "memory.current", "inactive_file")
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


class Room(NamedTuple):
    """The bytes that are available, and what sets that number."""

    nbytes: float
    source: str

    def require(self, needed: int, work: str, remedy: str) -> None:
        if needed > self.nbytes:
            raise OutOfMemoryError(
                f"{work} needs {_both_units(needed)}, and {_both_units(self.nbytes)} are available "
                f"({self.source}). {remedy}"
            )


def room_on(device: torch.device, limit: int | None = None) -> Room:
    """The tightest bound on new allocations. Infinite on a device that does not report one."""
    bounds = list(_host_bounds() if device.type == "cpu" else _device_bounds(device))
    if limit is not None:
        bounds.append(Room(limit, "the policy's memory_limit"))
    return min(bounds, default=Room(float("inf"), "no known limit"))


def _both_units(count: float) -> str:
    return f"{int(count):,} bytes" + (f" ({format_bytes(count)})" if count >= 1024 else "")


def _device_bounds(device: torch.device) -> Iterator[Room]:
    with contextlib.suppress(RuntimeError, ValueError):  # Not every back end can tell.
        free, _ = torch.accelerator.get_memory_info(device)
        reserved = torch.accelerator.memory_reserved(device)
        cached = reserved - torch.accelerator.memory_allocated(device)
        yield Room(free + cached, f"free on {device}")


def _host_bounds() -> Iterator[Room]:
    yield Room(psutil.virtual_memory().available, "free on the host")
    for folder, files in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # No such controller, or a limit of "max".
            yield Room(_left_in_cgroup(folder, *files), "left under the container's memory limit")


def _cgroups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's groups and their ancestors. A container sees its own group as the root."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):
            yield _CGROUP_ROOT / controllers / each, _VERSION_1 if controllers else _VERSION_2


def _left_in_cgroup(folder: Path, limit: str, used: str, reclaimable: str) -> int:
    left = int((folder / limit).read_text()) - int((folder / used).read_text())
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return max(0, left + int(statistics.get(reclaimable, 0)))
