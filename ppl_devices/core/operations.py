"""Intercepting torch's functions and operators, and what has to be known about them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_devices.core.torch_private import (
    DisableTorchFunction,
    DispatchMode,
    Operator,
    device_constructors,
)

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]
Convert = Callable[[Tensor], Tensor]


class FunctionMode(TorchFunctionMode):
    """While it is entered, every torch function and tensor method goes through `call`."""

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError

    def __torch_function__(
        self, function: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.call(function, args, kwargs or {})


class OperatorMode(DispatchMode):
    """While it is entered, every kernel goes through `call`, where no wrap has any effect."""

    def call(self, operation: Operator, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError

    def __torch_dispatch__(
        self, operation: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with DisableTorchFunction():
            return self.call(operation, args, kwargs or {})


def _methods(names: str) -> set[Function]:
    return {getattr(Tensor, name) for name in names.split()}


FACTORIES = frozenset(device_constructors()) | {torch.normal, torch.sparse_csr_tensor}
"""Functions that make a new tensor on the default device."""

NUMPY_READS = frozenset(_methods("numpy __array__"))
HOST_READS = NUMPY_READS | _methods(
    "item tolist cpu __bool__ __int__ __float__ __index__ __complex__ __repr__ __format__ "
    "__deepcopy__ __reduce_ex__ __dlpack__ __array_wrap__"
)
"""Functions that hand a tensor's values to the host, and so need no copy on the device."""

_ABOUT_THE_OBJECT = _methods(
    "size dim ndimension numel nelement stride storage_offset element_size data_ptr __len__ "
    "__hash__ __dir__ __setstate__ is_contiguous is_floating_point is_complex is_conj is_neg "
    "is_inference is_pinned is_shared get_device untyped_storage requires_grad_ detach_ backward "
    "register_hook retain_grad share_memory_ pin_memory _use_count _nnz"
) | {torch.numel, torch.is_floating_point, torch.is_complex, torch.autograd.grad}
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
DATA_GETTER, DATA_SETTER = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]

UNCOUNTED_WRITES = frozenset(
    {DATA_GETTER, F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}
)
"""Functions that write to an argument, or allow it, without raising its version."""

SECOND_ARGUMENT_ON_HOST = frozenset(
    getattr(torch, name)
    for name in (
        *("_pack_padded_sequence", "_pad_packed_sequence", "tensor_split"),
        *("lstm", "gru", "rnn_tanh", "rnn_relu"),
    )
) | {Tensor.tensor_split}
"""Functions whose second argument, if it holds integers, must be on the CPU."""

PRODUCTS = frozenset(
    _methods("matmul __matmul__ __rmatmul__ mm mv bmm dot")
    | {torch.matmul, torch.mm, torch.mv, torch.bmm, torch.dot, F.linear}
)
"""Known to refuse mixed dtypes, and too common to find that out from an exception each time."""

SUMS = frozenset(_methods("sum nansum") | {torch.sum, torch.nansum})


def is_factory(function: Function, args: Args, kwargs: Kwargs) -> bool:
    if function is torch.normal:
        return not any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    return function in FACTORIES


def is_of_floats(args: Args, kwargs: Kwargs) -> bool:
    """Whether a reduction's result would get the floating-point dtype of its input."""
    is_left_open = kwargs.get("dtype") is None and kwargs.get("out") is None
    return is_left_open and bool(args) and args[0].is_floating_point()


def takes_numpy_floats(args: Args) -> bool:
    """Whether a factory would give the new tensor an array's dtype, and not the default."""
    return bool(args) and getattr(getattr(args[0], "dtype", None), "kind", "") == "f"


def draws_elsewhere(kwargs: Kwargs, device: torch.device) -> bool:
    generator = kwargs.get("generator")
    return generator is not None and generator.device.type != device.type


def call_beside_generator(function: Function, args: Args, kwargs: Kwargs, bring: Convert) -> Any:
    """A generator draws only on its own device, so draw there and `bring` the result over."""
    home = kwargs["generator"].device
    there = converted((args, kwargs), lambda tensor: tensor.to(home))
    if is_factory(function, args, kwargs):
        there[1]["device"] = home
    result = function(*there[0], **there[1])
    if writes_first_argument(function) and args:
        with torch.no_grad():
            return args[0].copy_(result)
    return converted(result, bring)


def wants_second_argument_on_host(function: Function, args: Args) -> bool:
    if function not in SECOND_ARGUMENT_ON_HOST or len(args) < 2:
        return False
    return isinstance(args[1], Tensor) and not args[1].is_floating_point()


def reads_no_values(function: Function) -> bool:
    """Whether `function` is about a tensor as an object: its shape, gradient, hooks and so on."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(getattr(function, "__self__", None), "__name__", "") not in _VIEW_PROPERTIES
    return name in ("__set__", "__delete__") or function in _ABOUT_THE_OBJECT


def writes_first_argument(function: Function) -> bool:
    name = getattr(function, "__name__", "")
    if name.startswith("__"):
        return name == "__setitem__" or name in _IN_PLACE_OPERATORS
    return name.endswith("_")


_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
)


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def tensor_arguments(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return list(tensors_in((*args, *kwargs.values())))


def converted(value: Any, convert: Convert) -> Any:
    """An operation's argument with its tensors converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([converted(each, convert) for each in value])
    if type(value) is dict:
        return {key: converted(each, convert) for key, each in value.items()}
    return value
