"""How a call is to run, as the policy and the caller have said."""

from typing import Literal, NamedTuple

from ppl_devices.core.placement import Placement

Compile = bool | Literal["auto"]


class RunOptions(NamedTuple):
    placement: Placement
    memory_limit: int | None = None
    compile: Compile = "auto"
    progress: bool = False
