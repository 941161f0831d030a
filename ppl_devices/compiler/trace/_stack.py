"""What the call stack tells about the operation that is being recorded."""

import dis
import functools
import itertools
from types import CodeType, FrameType

from ppl_devices.core.source import calling_frames, module_of, user_frames

_PLUMBING = ("ppl_devices.", "torch._", "torch.autograd", "torch.overrides", "torch.utils._")


def calling_line(caller: FrameType) -> str | None:
    """The `file:line` below `caller` that the user is best able to change.

    That is their own, or else an installed package's, or else one in Pyro or torch.
    """
    installed = None
    for frame in user_frames(caller):
        if "-packages" not in frame.f_code.co_filename:
            return _line(frame)
        installed = installed or frame
    found = installed or _first_outside_plumbing(caller)
    return None if found is None else _line(found)


def is_validating(caller: FrameType) -> bool:
    """Whether a distribution is checking its arguments, and will raise an error if they are bad."""
    frame = _first_outside_plumbing(caller)
    return (
        frame is not None
        and module_of(frame) == "torch.distributions.distribution"
        and frame.f_code.co_name in ("__init__", "_validate_sample")
    )


def may_catch_errors(caller: FrameType) -> bool:
    """Whether the user's code might carry on after an error, as it does to add jitter and retry."""
    return any(_has_handler(frame.f_code) for frame in user_frames(caller))


@functools.lru_cache(maxsize=256)
def _has_handler(code: CodeType) -> bool:
    return any(
        first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START"
        for first, second in itertools.pairwise(dis.get_instructions(code))
    )


def _first_outside_plumbing(caller: FrameType) -> FrameType | None:
    return next((x for x in calling_frames(caller) if not module_of(x).startswith(_PLUMBING)), None)


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
