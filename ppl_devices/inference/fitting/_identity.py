"""What tells one fit from another: its settings, its data, and what its model makes of them.

Numbers are compared up to rounding, since a fit may be continued on other hardware.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from pyro.infer import ELBO
from pyro.optim import PyroOptim
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from ppl_devices.compiler.trace.draws import Draw, Drawing
from ppl_devices.core.checks import is_number
from ppl_devices.core.placement import CPU
from ppl_devices.core.random import seeded
from ppl_devices.core.tolerances import MOVED_RESTART_SLACK, data_tolerance, restart_tolerance
from ppl_devices.core.torch_private import keystr, tree_flatten_with_path
from ppl_devices.inference.fitting._batches import Arguments, Batch
from ppl_devices.inference.fitting._state import FitState
from ppl_devices.models.pyro.scores import log_probs_by_name
from ppl_devices.models.sketch import Sketch, Sketches, projected, sketches_agree
from ppl_devices.transfer.pyro_private import clip_arguments, optimizer_arguments

_MOST_BATCHES = 64
_MOST_NAMED = 16


def settings_of(
    optim: PyroOptim, loss: object, seed: int | None, sites: Sequence[str]
) -> dict[str, str]:
    scheduler = getattr(optim, "pt_scheduler_constructor", None)
    rule = [optim.pt_optim_constructor, optim.pt_optim_args, optim.pt_clip_args or None]
    rule += [scheduler, optim.kwargs] if scheduler else []
    particles = f"(num_particles={loss.num_particles})" if isinstance(loss, ELBO) else ""
    return {
        "the seed": str(seed),
        "the optimiser": " ".join(_text(each) for each in rule if each is not None),
        "the loss": _text(loss) + particles,
        "shard_sites": str(list(sites)),
    }


def parameters_of(state: FitState) -> dict[str, str]:
    optim = state.svi.optim
    return {
        label(name): f"of shape {tuple(each.shape)} with "
        + _text({**optimizer_arguments(optim, each), **clip_arguments(optim, each)})
        for name, each in state.parameters.items()
    }


def label(name: str) -> str:
    return f'parameter "{name}"'


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_text(x)}" for key, x in value.items())) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_text, value)) + ")"
    if is_number(value):
        return f"{float(value):.12g}"
    if value is None or isinstance(value, bool | str):
        return str(value)
    return str(getattr(value, "__name__", type(value).__name__))


def data_of(call: Arguments, batches: Iterable[object] | None) -> Sketches:
    """The arguments, and as much of the batches as can be seen without reading them."""
    data: dict[str, Any] = {"args": call.args, "kwargs": dict(call.kwargs)}
    if isinstance(batches, list | tuple):
        spread = range(0, len(batches), 1 + len(batches) // _MOST_BATCHES)
        data |= {"len(batches)": len(batches), "batches": {at: batches[at] for at in spread}}
    elif isinstance(batches, DataLoader) and isinstance(batches.dataset, Sized):
        data["len(batches.dataset)"] = len(batches.dataset)
        if type(batches.dataset) is TensorDataset:
            data["batches.dataset.tensors"] = batches.dataset.tensors
    return sketches_of(data)


def batch_of(first: Batch) -> Sketches:
    return sketches_of({"the first batch": first.item(first.tensors)})


def sketches_of(data: Mapping[str, object]) -> Sketches:
    return {
        name + keystr(path): _sketch(leaf)
        for name, tree in data.items()
        for path, leaf in tree_flatten_with_path(tree, _is_many_numbers)[0]
    }


def _is_many_numbers(value: Any) -> bool:
    is_long = type(value) in (list, tuple) and len(value) > _MOST_NAMED
    return is_long and all(isinstance(each, Real) for each in value)


def _sketch(value: object) -> Sketch:
    if value is None or isinstance(value, str | Integral):
        return Sketch(str(value))
    if isinstance(value, Real | list | tuple) or type(value).__module__.startswith("pandas"):
        value = np.asarray(value)
    if isinstance(value, Tensor):
        if value.requires_grad or value.is_nested or value.is_meta:
            return Sketch("a tensor")
        shape = tuple(value.shape)
        if value.layout is not torch.strided:
            value = (value.coalesce() if value.is_sparse else value).values()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value, shape = np.asarray(value), value.shape
    else:
        return Sketch(type(value).__name__)
    is_real = value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"
    projection, norm = projected(value)
    return Sketch(f"of shape {shape}", projection, norm, data_tolerance(is_real) * norm)


def probe(state: FitState, call: Arguments) -> dict[str, Any]:
    """The loss and each site's log probability, under noise that is the same on every device."""
    generator, laws = torch.Generator(CPU).manual_seed(0), []

    def noise(draw: Draw, device: torch.device) -> Tensor:
        laws.append(draw.method)
        wide = torch.float64 if draw.dtype.is_floating_point else draw.dtype
        return draw._replace(dtype=wide).make(CPU, generator).to(draw.dtype).to(device)

    with seeded(0):
        before = state.random_states()
        loss, sites = state.evaluate(call, lambda: Drawing(noise))
        is_portable = all(map(torch.equal, before.values(), state.random_states().values()))
    sketches = {}
    is_wide = all(x.dtype is torch.float64 for x in state.parameters.values())
    loss_rounding = 0.0
    for name, joined in log_probs_by_name(sites).items():
        projection, norm = projected(joined)
        rounding = restart_tolerance(is_wide and joined.dtype is torch.float64)
        loss_rounding += rounding * (1 + abs(loss) + norm)
        form = f"of {len(joined)} terms"
        sketches[f'site "{name}"'] = Sketch(form, projection, norm, rounding * (1 + norm))
    loss_rounding = loss_rounding or restart_tolerance(False) * (1 + abs(loss))
    sketches["the loss"] = Sketch("one number", loss, rounding=loss_rounding)
    frames = [frame for site in sites for frame in site["cond_indep_stack"]]
    return {
        "sites": sketches,
        # Devices split some operations, such as dropout, into different laws.
        "noise": " ".join(laws) if is_portable else state.device.type,
        "subsampled": sorted({x.full_size for x in frames if x.full_size not in (None, x.size)}),
    }


def probe_difference(
    stored: Mapping[str, Any], found: Mapping[str, Any], moved: bool
) -> str | None:
    """`moved` says whether the device or the dtype is another."""
    is_comparable = not moved or stored["noise"] == found["noise"]
    slack = math.inf if not is_comparable else MOVED_RESTART_SLACK if moved else 1.0
    return difference(stored["sites"], found["sites"], slack)


def difference(stored: Mapping[str, Any], found: Mapping[str, Any], slack: float = 1) -> str | None:
    """Of texts or of sketches, in words."""
    for name in {**stored, **found}:
        old, new = (each.get(name, "missing") for each in (stored, found))
        texts = [each if isinstance(each, str) else each[0] for each in (old, new)]
        if texts[0] != texts[1]:
            return f"{name} was {texts[0]}, and is now {texts[1]}"
        if not isinstance(old, str) and not sketches_agree(old, new, slack):
            return f"{name} has other values"
    return None
