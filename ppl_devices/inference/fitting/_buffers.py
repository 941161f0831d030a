"""The tensors of a fit that are not trained. They go by their paths in a `PythonState`."""

from collections.abc import Collection, Iterable

import torch
from pyro.infer import SVI
from pyro.nn import PyroModule
from torch import Tensor, nn

from ppl_devices.checkpoint.modules import ModuleIndex
from ppl_devices.transfer.python_state import PythonState


def running_statistics(python: PythonState) -> list[Tensor]:
    tracking = [each for each in python.modules if vars(each).get("track_running_stats")]
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


def drawn_buffers(svi: SVI) -> list[Tensor]:
    """Such as a flow's masks. Those of the model's own modules may be data, and stay out."""
    of_model, of_guide = ModuleIndex(svi.model), ModuleIndex(svi.guide)
    data = {
        id(buffer)
        for module in of_model.modules.values()
        if isinstance(module, nn.Module) and not _is_pyros_layer(module)
        for buffer in module.buffers(recurse=False)
    }
    tensors = [*of_guide.tensors().values(), *of_model.tensors().values()]
    return [x for x in tensors if id(x) not in data and not isinstance(x, nn.Parameter)]


def writable(
    python: PythonState, tensors: Iterable[Tensor], paths: Collection[str] = ()
) -> dict[str, Tensor]:
    """By path, those among `tensors` or at `paths` that a value can be copied into."""
    wanted = set(tensors)
    return {
        path: x
        for path, x in python.tensors.items()
        if (path in paths or x in wanted) and _is_writable(x)
    }


def _is_pyros_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("pyro.") and not isinstance(module, PyroModule)


def _is_writable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_free = not (tensor.requires_grad or tensor.is_inference() or tensor.is_meta)
    return is_dense and is_free and (0 not in tensor.stride() or tensor.numel() <= 1)
