"""A dict of samples, whose leading axes are (draw) or (chain, draw)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, quoted, warn
from ppl_devices.models.sites import Site, misfit, misfits
from ppl_devices.posterior.source import NO_CALL, Call, Group, Posterior, Request


def read(samples: Mapping[str, Any], request: Request) -> Posterior:
    tensors = as_tensors(samples, "The dict of samples")
    return from_tensors(tensors, request.group_by_chain, request)


def from_tensors(
    tensors: Group, group_by_chain: bool | None, request: Request, held: Call = NO_CALL
) -> Posterior:
    """The model, if there is one, shows which axes are chains, draws and padding."""
    found = request.with_model(Posterior(draws=tensors), held)
    needed = request.needed(tensors, found.sites)
    return replace(found, draws=with_chain_axis(needed, found.sites, group_by_chain, request.dims))


def as_tensors(samples: Mapping[str, Any], what: str) -> Group:
    if not samples:
        raise InvalidValueError(f"{what} is empty; expected a tensor of draws for each site.")
    tensors = {}
    for name, value in samples.items():
        tensor = as_dense_tensor(value)
        if tensor is None or not isinstance(name, str):
            raise UnsupportedTypeError(
                f"{what} has a {type(value).__name__} under {name!r}; expected site names, each "
                "with a dense tensor or a numeric array of draws. Convert it or leave it out."
            )
        if tensor.dim() == 0 or len(tensor) == 0:
            raise InvalidValueError(
                f'{what} has shape {tuple(tensor.shape)} under "{name}"; expected at least one '
                "draw along the first axis. For a single point, add the axis: value[None]."
            )
        tensors[name] = tensor
    return tensors


def as_dense_tensor(value: Any) -> Tensor | None:
    """`value` as a tensor, or None if it is not dense and numeric."""
    if isinstance(value, list | tuple) and value and all(isinstance(v, Tensor) for v in value):
        value = torch.stack(value) if len({v.shape for v in value}) == 1 else None
    if isinstance(value, Tensor):
        return value.detach() if value.layout is torch.strided else None
    # Densifying is what `__array__` does for pandas' sparse columns.
    if hasattr(value, "sparse") or hasattr(value, "nnz"):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.dtype.kind not in "biufc":
        return None
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def with_chain_axis(
    tensors: Group,
    sites: Mapping[str, Site],
    group_by_chain: bool | None,
    dims: Mapping[str, Sequence[str]],
) -> Group:
    """Give each tensor the axes (chain, draw, *site), without the padding `Predictive` adds."""
    tensors = {
        name: value
        for name, value in tensors.items()
        if not (sites[name].kind == "factor" if name in sites else value.shape[1:][-1:] == (0,))
    }
    if not tensors:
        raise InvalidValueError("The samples hold factors only; expected draws of a sample site.")
    options = (1, 2) if group_by_chain is None else (2 if group_by_chain else 1,)
    if group_by_chain is None and not _may_have_chains(tensors, sites):
        options = (1,)
    fitting = [count for count in options if _fits(tensors, sites, count)]
    if not fitting:
        aligned = [count for count in options if _fits(tensors, {}, count)]
        if aligned and (wrong := min((misfits(tensors, sites, n) for n in aligned), key=len)):
            name, shape = wrong[0], tuple(tensors[wrong[0]].shape)
            raise misfit(name, f"its draws have shape {shape}", sites[name].shape)
        layouts = " or ".join(("(draw, ...)", "(chain, draw, ...)")[n - 1] for n in options)
        found = "; ".join(
            f'"{name}" {tuple(value.shape)}'
            + (f" for a site of shape {sites[name].shape}" if name in sites else "")
            for name, value in tensors.items()
        )
        raise InvalidValueError(
            f"The samples must all have the axes {layouts}, with the same number of draws. Found "
            f"{found}. Pass the draws of one run, with the arguments they were made with."
        )
    leading = fitting[0] if len(fitting) == 1 else _guess_leading_axes(tensors, dims)
    return {
        name: value.reshape(
            *(1, *value.shape[:leading])[-2:],
            *(_site_shape(sites[name], value, leading) if name in sites else value.shape[leading:]),
        )
        for name, value in tensors.items()
    }


def _may_have_chains(tensors: Group, sites: Mapping[str, Site]) -> bool:
    """Not if that takes the draws of a plate that has shrunk to one row for (chain, draw)."""
    known = [name for name in tensors if name in sites]
    return not known or any(tensors[name].dim() >= 2 + len(sites[name].shape) for name in known)


def _site_shape(site: Site, value: Tensor, leading: int) -> tuple[int, ...]:
    """Draws of an observed site are larger than its data, if the data is broadcast."""
    if math.prod(site.shape) == value.shape[leading:].numel() or site.point_shape is None:
        return site.shape
    event = site.shape[len(site.shape) - site.event_dim :]
    return (*site.point_shape, *event) if site.kind == "observed" else site.shape


def _fits(tensors: Group, sites: Mapping[str, Site], leading: int) -> bool:
    def squeezed(shape: Sequence[int]) -> list[int]:
        return [size for size in shape if size != 1]

    is_aligned = len({value.shape[:leading] for value in tensors.values()}) == 1
    return (
        is_aligned
        and not misfits(tensors, sites, leading)
        and all(
            value.dim() >= leading
            and (
                name not in sites
                or squeezed(value.shape[leading:])
                == squeezed(_site_shape(sites[name], value, leading))
            )
            for name, value in tensors.items()
        )
    )


def _guess_leading_axes(tensors: Group, dims: Mapping[str, Sequence[str]]) -> int:
    first, second = next(iter(tensors.values())).shape[:2]
    unnamed = {value.dim() - len(dims[name]) for name, value in tensors.items() if name in dims}
    if second == 1 or 1 in unnamed:
        return 1
    chains = first < second and first <= 32
    if not (chains and unnamed == {2}):
        reading = f"{first} chains of {second} draws" if chains else f"{first} draws from one chain"
        warn(
            f"The shapes of {quoted(tensors)} all start with ({first}, {second}), which may or may "
            f"not be (chain, draw); they are read as {reading}. Say which with "
            "group_by_chain=True or False, or pass the model."
        )
    return 2 if chains else 1
