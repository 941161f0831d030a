"""Intercepting torch's functions and operators, and what has to be known about them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_devices.core.torch_private import DisableTorchFunction, DispatchMode, device_constructors

Function = Callable[..., Any]
Convert = Callable[[Tensor], Tensor]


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
"""Functions that refuse mixed dtypes, and are too common to learn that from an error each time."""

SUMS = frozenset(_methods("sum nansum") | {torch.sum, torch.nansum})


class Operation(NamedTuple):
    """A call of a torch function or operator."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def run(self, **options: object) -> Any:
        return self.function(*self.args, **self.kwargs | options)

    def tensors(self) -> list[Tensor]:
        return list(tensors_in((*self.args, *self.kwargs.values())))

    def converted(self, convert: Convert) -> Operation:
        return Operation(self.function, *converted((self.args, self.kwargs), convert))

    def is_factory(self) -> bool:
        return not self.tensors() if self.function is torch.normal else self.function in FACTORIES

    def takes_numpy_floats(self) -> bool:
        """Whether a factory would give the new tensor an array's dtype, and not the default."""
        return bool(self.args) and getattr(getattr(self.args[0], "dtype", None), "kind", "") == "f"

    def host_argument(self) -> Tensor | None:
        """The argument that torch takes only on the CPU, if there is one."""
        is_listed = self.function in SECOND_ARGUMENT_ON_HOST and len(self.args) > 1
        second = self.args[1] if is_listed else None
        return second if isinstance(second, Tensor) and not second.is_floating_point() else None

    def draws_elsewhere(self, device: torch.device) -> bool:
        generator = self.kwargs.get("generator")
        return generator is not None and generator.device.type != device.type

    def run_beside_generator(self, bring: Convert) -> object:
        """A generator draws only on its own device, so draw there and `bring` the result over."""
        home = self.kwargs["generator"].device
        there = self.converted(lambda tensor: tensor.to(home))
        result = there.run(device=home) if self.is_factory() else there.run()
        if writes_first_argument(self.function) and self.args:
            with torch.no_grad():
                return self.args[0].copy_(result)
        return converted(result, bring)


class FunctionMode(TorchFunctionMode):
    """While it is entered, every torch function and tensor method goes through `run`."""

    def run(self, op: Operation) -> object:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(Operation(func, args, kwargs or {}))


class OperatorMode(DispatchMode):
    """While it is entered, every kernel goes through `run`, in which `policy.wrap` is off."""

    def run(self, op: Operation) -> object:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            return self.run(Operation(func, args, kwargs or {}))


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


def converted(value: Any, convert: Convert) -> Any:
    """An operation's argument with its tensors converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([converted(each, convert) for each in value])
    if type(value) is dict:
        return {key: converted(each, convert) for key, each in value.items()}
    return value


def without_broadcast(tensor: Tensor) -> Tensor:
    """A view in which each axis that was expanded has its one entry again."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
