"""What can be wrong with a model, in a form that callers can act on."""

import traceback
from typing import Literal

import torch
from torch.distributions import Distribution

from ppl_devices.core.errors import PplDevicesError

Kind = Literal["structure", "start", "parameter", "support", "arithmetic", "not_finite"]


class ModelError(PplDevicesError, ValueError):
    """A model cannot be turned into a log density, or that density is not finite.

    Attributes:
        site: the first site or variable at fault, if it is known.
        kind: `"structure"` if no point would do, `"start"` for a bad starting value, `"parameter"`
            or `"support"` if a distribution refused a parameter or a value, `"arithmetic"` if a
            computation failed, and `"not_finite"` for the log density or its gradient.
    """

    def __init__(self, message: str, *, site: str | None = None, kind: Kind = "structure") -> None:
        super().__init__(message)
        self.site, self.kind = site, kind


def kind_of(error: BaseException) -> Kind:
    """The kind of any error that a run of a model raised."""
    if isinstance(error, ModelError):
        return error.kind
    if isinstance(error, torch.linalg.LinAlgError | ArithmeticError):
        return "arithmetic"
    # GPyTorch raises these in place of torch's error for a failed factorisation.
    if type(error).__name__ in ("NanError", "NotPSDError"):
        return "arithmetic"
    if not isinstance(error, ValueError) or error.__traceback__ is None:
        return "structure"
    if isinstance(error.__cause__, ValueError):  # Pyro's traces raise it again, with their shapes.
        return kind_of(error.__cause__)
    # Torch's validation raises a plain ValueError, so it is known by the place that raised it.
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__") == Distribution.__module__ and "valid" in frame.f_locals:
        return "parameter" if frame.f_code.co_name == "__init__" else "support"
    # `math.log` and its like have neither a class nor a frame of their own.
    return "arithmetic" if error.args == ("math domain error",) else "structure"


def is_rejection(error: BaseException) -> bool:
    """Whether an error says only that the model has no density at this point."""
    return kind_of(error) in ("parameter", "support", "arithmetic")


def without_values(error: BaseException) -> str:
    """The error's message, to be quoted without the whole tensor that torch prints in it."""
    return str(error).partition(", but found")[0].rstrip(".")
