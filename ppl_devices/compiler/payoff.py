"""Whether compiling a graph is worth the wait.

The guess uses no clock and no cache, so that equal calls choose the same engine, and so give the
same numbers.
"""

import torch

from ppl_devices.compiler.trace.record import Trace

# In seconds; only their ratios matter. Those of the CPU are fitted to examples/problems.
_CPU_COMPILE = 1.0
_INDUCTOR_COMPILE = 10.0
_INDUCTOR_COMPILE_PER_OPERATION = 0.025
_REPLAY_PER_OPERATION = 3e-6
_REPLAY_PER_ELEMENT = 1e-9


def inductor_seconds(operations: int) -> float:
    """Roughly how long Inductor takes over a graph that it has not seen."""
    return _INDUCTOR_COMPILE + operations * _INDUCTOR_COMPILE_PER_OPERATION


def compiling_pays(
    trace: Trace, device: torch.device, calls: int, *, rows: int = 1, other_operations: int = 0
) -> bool:
    """For `calls` runs over `rows` rows, with `other_operations` small ones compiled beside it."""
    operations = len(trace.operations) + other_operations
    saved = operations * _REPLAY_PER_OPERATION
    if device.type != "cpu":
        return calls * saved >= inductor_seconds(operations)
    elements = sum(
        torch.Size(node.meta.get("shape", ())).numel()
        for node in trace.operations
        if torch.Tag.pointwise in getattr(node.target, "tags", ())
    )
    return calls * (saved + rows * elements * _REPLAY_PER_ELEMENT) >= _CPU_COMPILE
