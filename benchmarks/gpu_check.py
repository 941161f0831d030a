"""The whole suite on CUDA, then the benchmarks, and one table. It installs nothing.

    make gpu-check                      # every part
    make gpu-check PARTS="cuda radon"   # some

Each test is reported as it ends. A test fails after three minutes, and a part before ten.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import harness
from harness import Row

LIMIT, TEST_LIMIT = 570, 180  # seconds
MOST_WORKERS = 12  # Each takes up to a gigabyte of the card's memory.
NEEDED = ("torch", "pyro", "numpy", "scipy", "psutil", "safetensors", "pytest", "hypothesis")
OPTIONAL = ("pymc", "arviz", "numpyro", "xdist")

_MEMORY = "tests/gpu/test_memory.py"
_INFERENCE = ["tests/inference", "tests/checkpoint", "tests/distributed"]
TESTS = {
    "cuda": ("tests of what only CUDA has", ["tests/gpu", "tests/compiler", f"--ignore={_MEMORY}"]),
    "memory": ("tests that fill the card", [_MEMORY]),
    "inference": ("tests of inference, checkpoints and ranks", _INFERENCE),
    "rest": (
        "all other tests",
        ["tests", *(f"--ignore={x}" for x in ["tests/gpu", "tests/compiler", *_INFERENCE])],
    ),
}
PARTS = (*TESTS, "copies", "eight_schools", "radon", "logistic", "fit", "clicks")


def describe_gpu():
    """Exits, unless the checks can run."""
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(
            f"gpu-check FAILED: {sys.executable} lacks {', '.join(missing)}. Name an environment "
            f"that has a CUDA build of torch and our dependencies: make gpu-check PYTHON=..."
        )
    import torch

    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        sys.exit(
            f"gpu-check FAILED: torch {torch.__version__}, of {sys.executable}, {cause}. Nothing "
            f"was checked. It needs an NVIDIA GPU and a CUDA build of torch; `make test` does not."
        )
    absent = ", ".join(name for name in OPTIONAL if find_spec(name) is None)
    gpu = f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}"
    return gpu + (f", without {absent}" if absent else "")


def run(arguments, **variables):
    """Python's exit status, or `None` if it reached the limit."""
    paths = [harness.ROOT, harness.ROOT / "examples", *filter(None, [os.getenv("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    command, env = [sys.executable, *map(str, arguments)], os.environ | variables
    process = subprocess.Popen(command, cwd=harness.ROOT, env=env, start_new_session=True)
    try:
        return process.wait(LIMIT - 15)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports the tests that it has run.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def outcomes(report):
    counts = Counter()
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            counts["failed"] += 1
        elif case.get("name"):
            counts["skipped" if "skipped" in tags else "passed"] += 1
    return counts


def run_tests(part, folder):
    (what, paths), report = TESTS[part], folder / f"{part}.xml"
    options = ["-v", "-rfEs", "--tb=short", "--durations=5", f"--junit-xml={report}"]
    options.append(f"--time-limit={TEST_LIMIT}")
    if find_spec("xdist"):
        # Even one worker helps: if a test hangs in the driver, another takes its place.
        workers = 1 if part == "memory" else min(MOST_WORKERS, os.cpu_count())
        # Only the CUDA tests share no module's fixtures, and they compile for long.
        schedule = "load" if part == "cuda" else "loadfile"
        options += ["-n", workers, "--dist", schedule]
    start = time.perf_counter()
    # JAX's tests are of PyTensor's back end, and would otherwise take most of the card.
    status = run(["-m", "pytest", *options, *paths], OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu")
    counts = outcomes(report)
    result = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
    if status not in (0, 1):
        result += f"; {_ending(status)}"
    is_ok = status == 0 and counts["passed"] > 0
    return [Row(part, what, f"{time.perf_counter() - start:.0f}", result).failing_unless(is_ok)]


def benchmark(part, folder):
    path = folder / f"{part}.json"
    script = ["transfer.py"] if part == "copies" else ["gpu.py", part]
    status = run([Path(__file__).with_name(script[0]), *script[1:], "--rows-to", path])
    rows = [Row(*row) for row in json.loads(path.read_text())] if path.exists() else []
    if status != 0 and not harness.failed_parts(rows):
        rows.append(Row(part, "the benchmark", result=_ending(status), verdict="FAILED"))
    return rows


def _ending(status):
    return f"stopped at {LIMIT} s" if status is None else f"ended with status {status}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    gpu, rows = describe_gpu(), []
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            print(f"\n=== {part} ===", flush=True)
            rows += (run_tests if part in TESTS else benchmark)(part, Path(folder))
    print()
    harness.print_hardware(gpu)
    harness.print_rows(rows)
    if failed := harness.failed_parts(rows):
        sys.exit(f"\ngpu-check FAILED in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
