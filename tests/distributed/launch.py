"""Runs functions under a real `torchrun` on loopback, and collects what each rank made of them.

    def total(place):                      # at the top level of a test file
        with join_ranks(CPU, "a test") as ranks:
            return ranks.sum(torch.tensor(place.rank))

    job = launch([total], tmp_path, ranks=2)
    assert job.values(total) == [1, 1]

Starting costs each rank its imports, so give one launch many cases.
"""

import contextlib
import importlib.util
import inspect
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).parents[2]


class Place(NamedTuple):
    """What a case is told. `device` is the second device, if the launch asked for it."""

    rank: int
    size: int
    folder: Path
    device: Any
    restarts: int

    def rows(self, data):
        """This rank's part of `data`; later ranks get more."""
        count, parts = data.shape[0], self.size * (self.size + 1)
        start, stop = (count * r * (r + 1) // parts for r in (self.rank, self.rank + 1))
        return data[start:stop]


class Outcome(NamedTuple):
    """`error` is the message, and `error_types` the names of its class and of the bases."""

    value: Any
    error: str | None
    error_types: tuple[str, ...]
    traceback: str
    warnings: list[str]
    printed: str
    seconds: float


class Job(NamedTuple):
    folder: Path
    size: int
    returncode: int
    output: str

    def outcomes(self, case):
        """By rank; `None` for one that did not get through the case."""
        paths = [_outcome_path(self.folder, case.__name__, rank) for rank in range(self.size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]

    def values(self, case):
        """What each rank returned; all must have."""
        outcomes = self.outcomes(case)
        assert None not in outcomes, self.output
        for outcome in outcomes:
            assert outcome.error is None, outcome.traceback
        return [outcome.value for outcome in outcomes]

    def errors(self, case):
        """Each rank's message; all must have raised an error of the package."""
        outcomes = self.outcomes(case)
        assert None not in outcomes, self.output
        for outcome in outcomes:
            assert "PplDevicesError" in outcome.error_types, outcome.traceback or outcome.value
        return [outcome.error for outcome in outcomes]


def launch(cases, folder, *, ranks=2, second_device=False, restarts=0, env=None, timeout=280):
    """Run `cases`, functions of a `Place`, in order on every rank. An error ends only its case.

    If a rank dies, torchrun ends the others, and starts all again up to `restarts` times.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", f"--max-restarts={restarts}"),
        *("-m", "tests.distributed.launch", str(folder), str(int(second_device))),
        *(f"{inspect.getfile(case)}::{case.__name__}" for case in cases),
    ]
    paths = [str(ROOT), str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        **(env or {}),
    }
    log = Path(folder) / "torchrun.log"
    with log.open("w") as output:
        agent = subprocess.Popen(command, env=environment, stdout=output, stderr=output, cwd=ROOT)
        try:
            agent.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"The ranks hang:\n{log.read_text()}") from None
        finally:
            _kill_with_children(agent)
    return Job(Path(folder), ranks, agent.returncode, log.read_text())


def die(how=signal.SIGKILL):
    os.kill(os.getpid(), how)


def _kill_with_children(agent):
    if agent.poll() is None:
        for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        agent.wait()


def _outcome_path(folder, name, rank):
    return Path(folder) / f"{name}.{rank}.outcome"


def _load(path):
    name = f"cases_{Path(path).stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _attempt(case, place):
    value, message, types, trace = None, None, (), ""
    printed, start = io.StringIO(), time.monotonic()
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        warnings.simplefilter("always", UserWarning)
        try:
            value = case(place)
        except (Exception, KeyboardInterrupt) as error:
            message, trace = str(error), traceback.format_exc()
            types = tuple(base.__name__ for base in type(error).__mro__)
    ours = [str(each.message) for each in caught if each.category.__name__ == "PplDevicesWarning"]
    return Outcome(value, message, types, trace, ours, printed.getvalue(), time.monotonic() - start)


def _work(folder, second_device, *cases):
    import torch

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = None
    if int(second_device) and torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
    elif int(second_device):
        from tests import simdevice

        device = torch.device(simdevice.install().type, rank % 2)
    place = Place(rank, size, Path(folder), device, int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    for path, _, name in (case.rpartition("::") for case in cases):
        case = getattr(_load(path), name)
        torch.manual_seed(rank)  # As in scripts that set no seed, the ranks' streams differ.
        if "pyro" in sys.modules:
            sys.modules["pyro"].clear_param_store()
        _outcome_path(folder, name, rank).write_bytes(pickle.dumps(_attempt(case, place)))


if __name__ == "__main__":
    from tests.distributed import launch as module  # So that outcomes unpickle under this name.

    module._work(*sys.argv[1:])
