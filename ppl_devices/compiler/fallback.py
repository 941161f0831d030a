"""What happens when a graph cannot be compiled: it is replayed, and the result says why."""

from typing import Literal

from ppl_devices.compiler.errors import NoCompilerError
from ppl_devices.core.errors import first_line, warn
from ppl_devices.core.memory import is_out_of_memory

Compile = bool | Literal["auto"]


def reason_to_replay(error: Exception, subject: str) -> str:
    """For `Engine.reason`. Warns unless there is just no compiler; a lack of memory is raised."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, NoCompilerError):
        return str(error)
    reason = f"compiling failed ({first_line(error)})"
    warn(f"{subject} runs as a traced graph, which is slower: {reason}.")
    return reason
