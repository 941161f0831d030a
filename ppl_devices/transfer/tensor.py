"""`policy.tensor`: a tensor from data as people hold it."""

import sys
from collections.abc import Iterator, Mapping, Set
from numbers import Complex, Integral
from typing import Any

import numpy as np
import torch

from ppl_devices.core.errors import InvalidValueError, PplDevicesError, UnsupportedTypeError
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.core.placement import CPU, Placement, check_dtype_fits
from ppl_devices.transfer.copies import copy_data

# torch can hold these, but can hardly compute with them or index by them.
_SIGNED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def as_tensor(data: object, placement: Placement, what: str = "the data") -> torch.Tensor:
    """A tensor at `placement` that shares no memory with `data`. Errors call the data `what`."""
    source = data if isinstance(data, torch.Tensor) else _host_tensor(data, placement, what)
    check_dtype_fits(placement.dtype_for(source.dtype), placement.device, what.capitalize())
    with explaining_out_of_memory(
        f"{placement.device} is out of memory for {what}, of shape {tuple(source.shape)}. "
        "Free memory on the device, or use a policy with a smaller dtype."
    ):
        return copy_data(source, placement)


def _host_tensor(data: object, placement: Placement, what: str) -> torch.Tensor:
    pandas, sparse = sys.modules.get("pandas"), sys.modules.get("scipy.sparse")
    if sparse is not None and sparse.issparse(data):
        return _from_scipy(data, what)
    if pandas is not None:
        if isinstance(data, pandas.DataFrame):
            return _from_frame(data)
        if isinstance(data, pandas.MultiIndex):
            return _from_frame(data.to_frame())
        if isinstance(data, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
            name = getattr(data, "name", None)
            return _from_array(_column(data, what if name is None else f"column {name!r}"), what)
    if data is None or isinstance(data, Mapping | Set | Iterator) or callable(data):
        raise UnsupportedTypeError(
            f"Cannot make a tensor of a {type(data).__name__}: expected an array, a pandas object, "
            "a list, a number or a SciPy sparse matrix. Convert each item on its own, or use "
            "policy.move for a container of tensors."
        )
    if hasattr(data, "__array__"):
        return _from_array(np.asanyarray(data), what)
    return _from_python(data, placement, what)


def _from_python(data: Any, placement: Placement, what: str) -> torch.Tensor:
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    try:
        if isinstance(first, torch.Tensor):
            items = [
                as_tensor(item, Placement(first.device, placement.dtype), what) for item in data
            ]
            return torch.stack(items)
        array = np.array(data)
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, PplDevicesError):
            raise
        raise InvalidValueError(
            f"The rows of {what} differ in length or kind, and a tensor's cannot. Pad them, and "
            "make all or none of them tensors."
        ) from error
    tensor = _from_array(array, what)
    if tensor.is_floating_point() and placement.dtype is None and not hasattr(first, "dtype"):
        return tensor.to(torch.get_default_dtype())  # Python's floats have no dtype of their own.
    return tensor


def _from_array(array: np.ndarray, what: str) -> torch.Tensor:
    array = _numeric(array, what)
    is_usable = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if not is_usable or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    tensor = torch.from_numpy(array)
    return tensor if tensor.is_contiguous() or 0 in tensor.stride() else tensor.contiguous()


def _numeric(array: np.ndarray, what: str) -> np.ndarray:
    """`array` in a dtype that torch computes with."""
    if isinstance(array, np.ma.MaskedArray):
        return _with_gaps(_numeric(array.data, what), np.ma.getmaskarray(array), what)
    array = np.asarray(array)
    kind, name = array.dtype.kind, array.dtype.name
    if kind == "O":
        return _from_objects(array, what)
    if name == "uint64" and array.size and array.max() > np.iinfo(np.int64).max:
        raise _too_large(what)
    if name in _SIGNED:
        return array.astype(_SIGNED[name])
    if name == "bfloat16":
        return array.astype(np.float32)
    if kind not in "biufc":
        raise _not_numbers(what, kind)
    widest = {"f": np.dtype(np.float64), "c": np.dtype(np.complex128)}.get(kind, array.dtype)
    return array.astype(widest) if array.itemsize > widest.itemsize else array


def _from_objects(array: np.ndarray, what: str) -> np.ndarray:
    pandas = sys.modules.get("pandas")
    items = array.ravel().tolist()
    missing = np.array([x is None or (pandas is not None and x is pandas.NA) for x in items], bool)
    present = [item for item, gap in zip(items, missing, strict=True) if not gap]
    dtype: type
    if any(isinstance(item, str | bytes) for item in present):
        raise _not_numbers(what, "U")
    if present and all(isinstance(item, bool | np.bool_) for item in present):
        dtype = np.bool_
    elif present and all(isinstance(item, Integral | np.bool_) for item in present):
        dtype = np.int64
    elif all(hasattr(item, "__float__") and np.ndim(item) == 0 for item in present):
        dtype = np.float64
    elif all(isinstance(item, Complex) for item in present):
        dtype = np.complex128
    else:
        raise _not_numbers(what, "O")
    values = np.zeros(len(items), dtype)
    try:
        values[~missing] = present
    except OverflowError:
        raise _too_large(what) from None
    return _with_gaps(values, missing, what).reshape(array.shape)


def _with_gaps(values: np.ndarray, missing: np.ndarray, what: str) -> np.ndarray:
    if not missing.any():
        return values
    if values.dtype.kind not in "fc":
        raise InvalidValueError(
            f"Found {missing.sum()} missing of {missing.size} in {what}, first at position "
            f"{missing.argmax()}, and a tensor of integers, categories or booleans has no NaN. "
            "Drop or fill them, or convert to float first."
        )
    return np.where(missing, values.dtype.type("nan"), values)


def _column(column: object, what: str) -> np.ndarray:
    import pandas

    values = pandas.Series(column).array
    if isinstance(values.dtype, pandas.CategoricalDtype):
        return _with_gaps(values.codes.astype(np.int64), values.codes < 0, what)
    dtype = getattr(values.dtype, "numpy_dtype", None)
    if dtype is not None and dtype.kind in "biuf":
        filled = values.to_numpy(dtype, na_value=np.nan if dtype.kind == "f" else 0)
        return _with_gaps(_numeric(filled, what), np.asarray(values.isna()), what)
    return _numeric(np.asarray(values), what)


def _from_frame(frame: Any) -> torch.Tensor:
    if frame.shape[1] == 0:
        return torch.empty(frame.shape, device=CPU)
    if all(getattr(dtype, "fill_value", None) == 0 for dtype in frame.dtypes):
        return _from_scipy(frame.sparse.to_coo(), "the frame")
    columns = [(name, _column(column, f"column {name!r}")) for name, column in frame.items()]
    dtype = np.result_type(*{column.dtype for _, column in columns})
    for name, column in columns:
        is_rounded = dtype.kind == "f" and column.dtype == np.int64 and column.size
        if is_rounded and max(int(column.max()), -int(column.min())) > 2**53:
            raise InvalidValueError(
                f"The integers in column {name!r} are too large to share a floating-point tensor "
                "with the other columns unrounded. Convert that column on its own."
            )
    return torch.from_numpy(np.stack([column for _, column in columns], axis=1, dtype=dtype))


def _from_scipy(matrix: Any, what: str) -> torch.Tensor:
    if matrix.ndim != 2:
        raise InvalidValueError(
            f"A CSR tensor has two dimensions, and {what} has shape {matrix.shape}. Reshape it."
        )
    try:
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except ValueError as error:
        raise InvalidValueError(
            f"The index arrays of {what} are corrupt ({error}). Build the matrix again."
        ) from error
    matrix = matrix.tocsr()
    matrix.sum_duplicates()
    rows, columns, values = (
        _from_array(a, what) for a in (matrix.indptr, matrix.indices, matrix.data)
    )
    return torch.sparse_csr_tensor(
        rows, columns, values, matrix.shape, device=CPU, check_invariants=False
    )


def _not_numbers(what: str, kind: str) -> UnsupportedTypeError:
    found, remedy = {
        **dict.fromkeys(
            "UST", ("text", 'Make it categorical, with .astype("category"), or drop it')
        ),
        **dict.fromkeys(
            "Mm", ("dates or durations", "Convert them to a number of days or seconds")
        ),
        "V": ("records", "Convert one field at a time"),
    }.get(kind, ("objects that are not numbers", "Convert them to numbers first"))
    return UnsupportedTypeError(f"Found {found} in {what}, and a tensor holds numbers. {remedy}.")


def _too_large(what: str) -> InvalidValueError:
    return InvalidValueError(
        f"Found integers beyond 64 signed bits in {what}. Recode them, or convert them to float."
    )
