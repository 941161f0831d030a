"""One device policy for Pyro and PyMC.

The names in `__all__`, here and in `ppl_devices.sparse`, are the public interface.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl_devices._former_names import FormerNames
from ppl_devices.core.errors import PplDevicesError, PplDevicesWarning

if TYPE_CHECKING:
    from ppl_devices.checkpoint.errors import CheckpointError
    from ppl_devices.export.to_arviz import to_arviz
    from ppl_devices.policy import DevicePolicy
    from ppl_devices.results.fit import FitResult, NonFiniteLossError
    from ppl_devices.results.map import MapResult
    from ppl_devices.results.sample import SampleResult
    from ppl_devices.transfer.move import to_cpu
    from ppl_devices.transfer.register import register_type

__all__ = [
    "CheckpointError",
    "DevicePolicy",
    "FitResult",
    "MapResult",
    "NonFiniteLossError",
    "PplDevicesError",
    "PplDevicesWarning",
    "SampleResult",
    "register_type",
    "to_arviz",
    "to_cpu",
]

# Loaded at first use: torch, Pyro, PyMC and ArviZ take seconds to import, and Pyro patches torch.
_HOMES = {
    "CheckpointError": "ppl_devices.checkpoint.errors",
    "DevicePolicy": "ppl_devices.policy",
    "FitResult": "ppl_devices.results.fit",
    "MapResult": "ppl_devices.results.map",
    "NonFiniteLossError": "ppl_devices.results.fit",
    "SampleResult": "ppl_devices.results.sample",
    "register_type": "ppl_devices.transfer.register",
    "to_arviz": "ppl_devices.export.to_arviz",
    "to_cpu": "ppl_devices.transfer.move",
}

sys.meta_path.append(FormerNames())


def __getattr__(name: str) -> Any:
    if name == "sparse":
        return import_module("ppl_devices.sparse")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "sparse"])
