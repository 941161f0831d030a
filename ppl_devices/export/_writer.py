"""Named arrays for the installed ArviZ: an `InferenceData` in 0.x, a `DataTree` in 1.x."""

from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import arviz
import numpy as np
import torch
import xarray
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.export._axes import SAMPLE_DIMS, Variable
from ppl_devices.posterior.exported import SITE_NAME

arviz_summary = arviz.summary


def write(
    groups: Mapping[str, Mapping[str, Variable]],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any],
) -> Any:
    attrs = {
        "created_at": datetime.now(UTC).isoformat(),
        "arviz_version": arviz.__version__,
        "inference_library": "pyro",
        "inference_library_version": version("pyro-ppl"),
        **attrs,
    }
    datasets = {name: _dataset(name, group, coords, attrs) for name, group in groups.items()}
    datasets = {name: dataset for name, dataset in datasets.items() if dataset.data_vars}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict({k: _without_slashes(v) for k, v in datasets.items()})


def _without_slashes(dataset: Any) -> Any:
    """`pyro.contrib.autoname.scope` makes names like "a/b", which a `DataTree` takes for paths."""
    names = {name: name.replace("/", ".") for name in dataset.variables if "/" in name}
    for name, dotted in names.items():
        if dotted in dataset.variables:
            raise InvalidValueError(
                f'ArviZ 1.x allows no "/" in a name, and "{name}" cannot become "{dotted}", which '
                "is taken. Rename one of the two."
            )
        dataset[name].attrs[SITE_NAME] = name
    return dataset.rename(names)


def _dataset(
    group: str,
    variables: Mapping[str, Variable],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any],
) -> Any:
    sizes: dict[str, int] = {}
    for name, (values, dims, _) in variables.items():
        for dim, size in zip(dims, values.shape, strict=True):
            if sizes.setdefault(dim, size) != size or dims.count(dim) > 1:
                raise InvalidValueError(
                    f'In {group}, "{name}" has the dimensions {dims} and shape '
                    f'{tuple(values.shape)}, but "{dim}" already names an axis of length '
                    f"{sizes[dim]}. Give this axis its own name in dims."
                )
    if clashes := sorted(sizes.keys() & variables.keys()):
        raise InvalidValueError(
            f'In {group}, "{clashes[0]}" names both a variable and a dimension, which ArviZ cannot '
            "hold. Rename the variable, or the dimension in dims."
        )
    # The log likelihood is large and always our own. The rest may be the source's memory.
    arrays = {
        name: (dims, _to_numpy(values, copy=group != "log_likelihood"))
        for name, (values, dims, _) in variables.items()
    }
    labels = {dim: _labels(group, dim, size, coords) for dim, size in sizes.items()}
    sample_dims = [dim for dim in SAMPLE_DIMS if dim in sizes]
    extra = {} if arviz.__version__.startswith("0.") else {"sample_dims": sample_dims}
    dataset = xarray.Dataset(arrays, labels, {**attrs, **extra})
    for name, variable in variables.items():
        if variable.masked:
            dataset = _without_masked_points(dataset, name)
    return dataset


def _without_masked_points(dataset: Any, name: str) -> Any:
    """Left in as zeros, they would count as observations, and `az.loo` fails on them in 1.x."""
    array = dataset[name]
    dims, kept = array.dims[2:], array.values.any(axis=(0, 1))
    if kept.all():
        return dataset
    rest = dataset.drop_vars(name)
    shared = {dim for other in rest.data_vars.values() for dim in other.dims}
    if len(dims) == 1 and dims[0] not in shared and kept.any():
        return dataset.isel({dims[0]: kept})
    rest = rest.drop_dims([dim for dim in dims if dim not in shared])
    if not kept.any():
        return rest
    point = f"{name}_point"
    places = {
        f"{name}_{dim}": (point, array[dim].values[index])
        for dim, index in zip(dims, kept.nonzero(), strict=True)
    }
    rest[name] = ((*SAMPLE_DIMS, point), array.values[:, :, kept])
    return rest.assign_coords({point: np.flatnonzero(kept), **places})


def _to_numpy(tensor: Tensor, *, copy: bool) -> np.ndarray:
    # NumPy has no bfloat16, and sums of float16 overflow.
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    dtype = torch.float32 if narrow else tensor.dtype
    moved = tensor.detach().to("cpu", dtype, copy=copy, memory_format=torch.contiguous_format)
    return moved.numpy(force=True)


def _labels(group: str, dim: str, size: int, coords: Mapping[str, Any]) -> Any:
    # The prior has a number of chains and draws of its own.
    if dim not in coords or (dim in SAMPLE_DIMS and group.startswith("prior")):
        return np.arange(size) + arviz.rcParams["data.index_origin"]
    labels = coords[dim]
    if isinstance(labels, Tensor):
        labels = _to_numpy(labels, copy=True)
    elif isinstance(labels, tuple | range):
        labels = list(labels)
    if np.ndim(labels) != 1 or len(labels) != size:
        raise InvalidValueError(
            f'coords has labels of shape {np.shape(labels)} for "{dim}", which has length {size} '
            f"in {group}. Give one label for each position."
        )
    # A Series or a DataArray would bring a dimension of its own.
    return labels.to_numpy() if isinstance(labels, xarray.DataArray) else (dim, labels)
