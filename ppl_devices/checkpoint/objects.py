"""`save` and `load`: which kind of checkpoint an object makes, and what each kind loads as."""

from collections.abc import Mapping
from typing import Any

import torch

from ppl_devices.checkpoint import results
from ppl_devices.checkpoint._content import Malformed, field, misfit
from ppl_devices.checkpoint.errors import CheckpointError
from ppl_devices.checkpoint.file import Stored, write_file
from ppl_devices.checkpoint.folder import read_checkpoint
from ppl_devices.core.autograd import outside_inference_mode
from ppl_devices.core.errors import PplDevicesError
from ppl_devices.core.memory import OutOfMemoryError, is_out_of_memory
from ppl_devices.core.placement import Placement
from ppl_devices.results.map import MapResult
from ppl_devices.results.sample import SampleResult
from ppl_devices.transfer.move import move

_VALUES = ("SampleResult", "MapResult", "samples")
_FILLED = ("FitResult", "SVI", "guide", "ParamStore", "PyroOptim", "Optimizer")


def save(obj: object, path: object) -> None:
    write_file(path, *encode(obj))


def load(path: object, placement: Placement, into: object = None) -> Any:
    with outside_inference_mode():  # An optimiser will write to these tensors.
        stored = read_checkpoint(path)
    try:
        return decode(stored, placement, into)
    except CheckpointError as error:
        error.args = (f"{path}: {error}",)
        raise


def encode(obj: object) -> Stored:
    """What a checkpoint of `obj` holds. It copies no tensor."""
    if isinstance(obj, SampleResult):
        return Stored("SampleResult", results.encode_run(obj))
    if isinstance(obj, MapResult):
        return Stored("MapResult", results.encode_mode(obj))
    if isinstance(obj, Mapping):
        return Stored("samples", {"samples": _with_tensors(obj)})

    from ppl_devices.checkpoint._encode import encode_stateful  # It imports Pyro.

    return encode_stateful(obj)


def decode(stored: Stored, placement: Placement, into: object = None) -> Any:
    """The object that `stored` describes. It takes over the tensors in `stored`."""
    if stored.kind not in (*_VALUES, *_FILLED):
        raise CheckpointError(
            f'The checkpoint holds a "{stored.kind}", which this version of ppl_devices does not '
            "know. Upgrade it."
        )
    try:
        # A parameter made in inference mode could never be trained.
        with outside_inference_mode():
            if stored.kind in _VALUES:
                return _decode_value(stored, placement, into)

            from ppl_devices.checkpoint._fit import decode_fit
            from ppl_devices.checkpoint._load import fill

            return (decode_fit if stored.kind == "FitResult" else fill)(stored, placement, into)
    except Exception as error:  # torch, Pyro and NumPy each have their ways of refusing content.
        if is_out_of_memory(error):
            raise OutOfMemoryError(
                f"{placement.device} has no room for the checkpoint, so nothing was changed. Free "
                "memory there, or load it with a policy for the CPU or for a smaller dtype."
            ) from error
        if isinstance(error, PplDevicesError):
            raise
        how = str(error) if isinstance(error, Malformed) else repr(error)
        raise CheckpointError(
            f"The checkpoint's {stored.kind} cannot be restored: {how}. Nothing was changed. "
            "Use an earlier checkpoint, or save this one again."
        ) from error


def _decode_value(stored: Stored, placement: Placement, into: object) -> Any:
    if into is not None:
        raise misfit(
            f"it holds {'samples' if stored.kind == 'samples' else 'a ' + stored.kind}, and not "
            f"the state of a {type(into).__name__}",
            "Leave out into=, and use what load returns.",
        )
    if stored.kind == "samples":
        return move(field(stored.content, "samples", dict), placement)
    read = results.decode_run if stored.kind == "SampleResult" else results.decode_mode
    return read(stored.content)


def _with_tensors(value: Any) -> Any:
    """NumPy's arrays become tensors."""
    if isinstance(value, Mapping):
        return {name: _with_tensors(item) for name, item in value.items()}
    is_array = type(value).__module__ == "numpy" and value.dtype.kind in "biufc"
    return torch.tensor(value.copy(), device="cpu") if is_array else value
