"""Choosing how a graph runs: the fastest way that is worth the wait and gives the right values."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from ppl_devices.compiler.backends.cpp.backend import CppBackend
from ppl_devices.compiler.backends.cuda.backend import CudaBackend
from ppl_devices.compiler.backends.cuda.driver import Driver
from ppl_devices.compiler.backends.graph import GraphExecutable
from ppl_devices.compiler.backends.inductor import InductorBackend
from ppl_devices.compiler.backends.protocol import Backend, Executable, Job
from ppl_devices.compiler.engine import Engine, joined_reasons
from ppl_devices.compiler.errors import CompileError, NoCompilerError, UntraceableError
from ppl_devices.core.errors import first_line, warn
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.options import Compile

_BACKENDS: list[Backend] = [CppBackend(), CudaBackend(Driver()), InductorBackend()]

# What compiling saves, in seconds; only their ratios to `Backend.seconds` matter.
_SAVED_PER_OPERATION = 3e-6
_SAVED_PER_ELEMENT = 1e-9  # on the CPU
_OPERATIONS_PER_EPILOGUE = 250


def build(
    job: Job,
    compile: Compile,
    *,
    calls: int,
    check: Callable[[Executable], bool],
    subject: str = "model",
    seconds: float = math.inf,
) -> tuple[Executable, Engine]:
    """The first back end's code that passes `check`; failing that, the graph replayed.

    The choice uses no clock and no cache, so equal calls choose alike and give equal numbers.

    Args:
        calls: how often the graph is expected to run, for `compile="auto"`.
        subject: what the graph is of, for messages.
        seconds: the longest that compiling may be expected to take.

    Raises:
        UntraceableError: if not even the replayed graph passes `check`.
    """
    backends, reasons = backends_for(job.device), []
    if compile is False:
        backends, reasons = [], ["the policy has compile=False"]
    elif not backends:
        reasons = [f"there is no compiler for {job.device.type} devices"]
    for backend in backends:
        needed = backend.seconds(job.trace)
        if compile == "auto" and needed > calls * _seconds_saved(job):
            reasons.append("compiling would take longer than it would save in a run so short")
            break
        if needed > seconds:
            reasons.append(
                f"compiling takes about {needed:.0f} s, which a larger seconds= would allow"
            )
            break
        try:
            executable = backend.compile(job)
            if not check(executable):
                raise CompileError(f"the compiled code does not give the {subject}'s values")
            reason = joined_reasons(*reasons)
            return executable, Engine(kind="compiled", device=job.device, reason=reason)
        except Exception as error:
            reasons.append(reason_to_fall_back(error, subject))
    executable = GraphExecutable(job)
    if not check(executable):
        raise UntraceableError(f"its graph does not give the {subject}'s own values")
    return executable, Engine(kind="traced", device=job.device, reason=joined_reasons(*reasons))


def backends_for(device: torch.device) -> list[Backend]:
    """The fastest first."""
    return [backend for backend in _BACKENDS if backend.serves(device)]


@contextlib.contextmanager
def preferring(backend: Backend) -> Iterator[None]:
    """Try `backend` before the others, as tests do with one of their own."""
    _BACKENDS.insert(0, backend)
    try:
        yield
    finally:
        _BACKENDS.remove(backend)


def reason_to_fall_back(error: Exception, subject: str) -> str:
    """For `Engine.reason`. Warns unless there is just no compiler; a lack of memory is raised."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, NoCompilerError):
        return str(error)
    reason = f"compiling failed ({first_line(error)})"
    warn(f"The {subject} runs in a slower way, because {reason}.")
    return reason


def _seconds_saved(job: Job) -> float:
    """By each run of compiled code. The figures are fitted to examples/problems."""
    operations = job.trace.operations
    saved = (len(operations) + _OPERATIONS_PER_EPILOGUE * bool(job.epilogue)) * _SAVED_PER_OPERATION
    if job.device.type != "cpu":
        return saved
    elements = sum(
        torch.Size(node.meta.get("shape", ())).numel()
        for node in operations
        if torch.Tag.pointwise in getattr(node.target, "tags", ())
    )
    return saved + job.rows * elements * _SAVED_PER_ELEMENT
