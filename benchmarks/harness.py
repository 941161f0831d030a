"""What the benchmarks share: timing, peak memory, fresh processes and the table of results."""

import contextlib
import importlib.util
import json
import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
# The data loaders are in examples/, and the simulated device in tests/.
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_of(rounds: int, *works: Callable[[], object]) -> list[float]:
    """The shortest time of each. They take turns, so that drift in the machine affects all."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


@contextlib.contextmanager
def timing_ticks() -> Iterator[list[tuple[float, int]]]:
    """Collects the seconds and the count of each batch of the sampler's ticks."""
    from ppl_devices.nuts.block import BlockRun

    batches, advance = [], BlockRun.advance

    def timed(block: BlockRun, ticks: int) -> None:
        batches.append((seconds(lambda: advance(block, ticks)), ticks))

    with mock.patch.object(BlockRun, "advance", timed):
        yield batches


def peak_memory() -> int:
    """The most resident bytes that this process has had."""
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, `getrusage` would count the parent's peak as well.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_new_process(script: str, *arguments: object, env: Mapping[str, str] | None = None) -> Any:
    """Run `script`, and give the JSON on the last line that it prints."""
    command = [sys.executable, script, *map(str, arguments)]
    output = subprocess.check_output(command, env={**os.environ, **(env or {})}, text=True)
    return json.loads(output.splitlines()[-1])


def installed(peers: Sequence[str]) -> list[str]:
    """Those that can be imported. The others are named, so that their absence is not missed."""
    found = [peer for peer in peers if importlib.util.find_spec(peer)]
    if missing := [peer for peer in peers if peer not in found]:
        print(f"Not installed, so not measured: {', '.join(missing)}\n")
    return found


def print_hardware(device: object = "cpu") -> None:
    cpuinfo = Path("/proc/cpuinfo")
    names = cpuinfo.read_text().split("model name") if cpuinfo.exists() else []
    processor = names[1].splitlines()[0].strip("\t :") if names[1:] else platform.machine()
    print(f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}, on {device}\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Markdown, aligned so that it reads in a terminal too."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")


class Row(NamedTuple):
    """A line of the GPU check's table. A missing peer fails nothing, and has no figure."""

    part: str
    what: str
    seconds: str = ""
    result: str = ""
    ratio: str = ""
    verdict: str = "ok"  # or "FAILED", or "not measured"

    def failing_unless(self, is_ok: bool) -> "Row":
        return self if is_ok else self._replace(verdict="FAILED")


def failed_parts(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row.part for row in rows if row.verdict == "FAILED"))


def print_rows(rows: Sequence[Row]) -> None:
    header = ("part", "what", "seconds", "result", "ours is faster by", "")
    print_table(header, rows)
