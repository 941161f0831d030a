"""`wrap`: a callable that runs an unchanged model or guide on a device."""

import contextvars
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.memory import OutOfMemoryError
from ppl_devices.core.operations import Function
from ppl_devices.core.placement import HALF_DTYPES, Placement, check_dtype_fits
from ppl_devices.core.torch_private import DisableTorchFunction, use_count, version_of
from ppl_devices.transfer import torch_adapters  # noqa: F401  (registers them)
from ppl_devices.transfer._mode import PlacingMode
from ppl_devices.transfer.activate import default_dtype
from ppl_devices.transfer.adapters import Adapter, Parts, adapt, qualified_name
from ppl_devices.transfer.captured import CapturedCopies
from ppl_devices.transfer.pyro_private import global_store, stored_tensors
from ppl_devices.transfer.rewrite import map_tensors
from ppl_devices.transfer.store import StoreEntry
from ppl_devices.transfer.walk import Walk

_RUNNING: contextvars.ContextVar[PlacingMode | None] = contextvars.ContextVar("wrap", default=None)
_DESCRIPTIONS = ("__name__", "__qualname__", "__annotations__")
# These methods run the model or guide, so they are wrapped too.
_ENTRY_POINTS = frozenset({"forward", "model", "guide", "median", "quantiles"})


class Wrapped:
    """A model or guide that runs on a device. It has the model's attributes, and `refresh`."""

    __slots__ = (
        "__weakref__",
        "__wrapped__",
        "_wrap_adopts",
        "_wrap_at",
        "_wrap_copies",
        "_wrap_met",
    )

    __wrapped__: Any
    _wrap_at: Placement
    _wrap_adopts: bool
    _wrap_copies: CapturedCopies
    _wrap_met: set[str]

    def __init__(
        self,
        model: Function,
        placement: Placement,
        adopts: bool = False,
        copies: CapturedCopies | None = None,
    ) -> None:
        fields = {
            "__wrapped__": model,
            "_wrap_at": placement,
            "_wrap_adopts": adopts,
            "_wrap_copies": copies or CapturedCopies(),
            "_wrap_met": set(),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if (mode := _RUNNING.get()) is not None:
            # A wrap inside a wrap: the outer one decides where the work runs.
            return _call(self, mode, args, kwargs)
        mode = PlacingMode(self._wrap_at, self._wrap_copies)
        token = _RUNNING.set(mode)
        try:
            with default_dtype(mode.placement.dtype), mode:
                return _call(self, mode, args, kwargs)
        finally:
            _RUNNING.reset(token)
            mode.write_back()

    def refresh(self) -> None:
        """Drop the device copies of captured tensors, so that the next call copies them again."""
        for node in Walk(self).others:
            if type(node.value) is Wrapped:
                node.value._wrap_copies.discard()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Pyro asks whether a guide is a messenger or a handler's partial, and torch whether an
        # attribute is a module. A wrong answer silently changes the loss or drops parameters.
        model = self.__wrapped__
        if isinstance(model, torch.nn.Module | functools.partial) or hasattr(model, "get_traces"):
            return type(model)
        return Wrapped

    def __getattr__(self, name: str) -> Any:
        if name in Wrapped.__slots__ or (name.startswith("__") and name not in _DESCRIPTIONS):
            raise AttributeError(name)
        value = getattr(self.__wrapped__, name)
        if name in _ENTRY_POINTS and getattr(value, "__self__", None) is self.__wrapped__:
            return Wrapped(value, self._wrap_at, self._wrap_adopts, self._wrap_copies)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return [*dir(self.__wrapped__), "refresh"]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def __getitem__(self, key: object) -> Any:
        return self.__wrapped__[key]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Wrapped, (self.__wrapped__, self._wrap_at, self._wrap_adopts)

    def __repr__(self) -> str:
        name = getattr(self.__wrapped__, "__name__", type(self.__wrapped__).__name__)
        return f"<{name} wrapped for {self._wrap_at}>"


def _call(
    wrapped: Wrapped, mode: PlacingMode, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    from ppl_devices.transfer._sites import PlacingMessenger

    with DisableTorchFunction():
        args, kwargs = map_tensors((args, kwargs), mode.fresh_copy)
    if mode.placement.dtype in HALF_DTYPES:
        wrap_method = functools.partial(
            wrap, placement=Placement(mode.placement.device, torch.float32)
        )
    else:
        wrap_method = functools.partial(Wrapped, placement=mode.placement, copies=mode.copies)
    with PlacingMessenger(mode, wrap_method, functools.partial(_adopt, wrapped, mode.placement)):
        result = wrapped.__wrapped__(*args, **kwargs)
    if result is None:
        return None
    with DisableTorchFunction():
        return map_tensors(result, mode.stand_in)


def _adopt(wrapped: Wrapped, placement: Placement, name: str, initial: Any) -> None:
    """Finish the move of an SVI: which parameters it uses is known only once it has run.

    A parameter that the optimiser knew has moved already, with its state. One that an autograd
    graph refers to stays where it is, or that graph's gradient would be lost.
    """
    from ppl_devices.transfer.move import move

    if not wrapped._wrap_adopts or name in wrapped._wrap_met:
        return
    stored = stored_tensors(global_store()).get(name)
    parameter = initial if stored is None else stored
    if _is_free_to_move(parameter) and not placement.holds(parameter):
        owner = SimpleNamespace(parameter=parameter) if stored is None else StoreEntry(name)
        try:
            move(owner, placement)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f'{placement.device} ran out of memory at the parameter "{name}", which this SVI '
                "moves at its first step. Free memory on the device and step again, or bring the "
                "SVI back with to_cpu."
            ) from error
    wrapped._wrap_met.add(name)


def _is_free_to_move(parameter: object) -> bool:
    if not (isinstance(parameter, torch.Tensor) and parameter.requires_grad):
        return False
    return bool(parameter.is_leaf and use_count(parameter) == 1)


def wrap(model: Function, placement: Placement) -> Any:
    """`model` wrapped for `placement`, in place of any earlier wrap."""
    if not callable(model):
        raise UnsupportedTypeError(
            f"wrap takes a model or a guide, and found a {type(model).__name__}, which cannot be "
            "called. Use policy.move for tensors, SVI, MCMC and other objects."
        )
    return Wrapped(unwrap(model), placement)


def rewrap(model: Any, placement: Placement, *, adopts: bool = False) -> Any:
    """The wrap that a move leaves around `model`: the present one, if that will do."""
    if type(model) is not Wrapped:
        return Wrapped(model, placement, adopts)
    placement, adopts = _after_move(model._wrap_at, placement), adopts or model._wrap_adopts
    if (model._wrap_at, model._wrap_adopts) == (placement, adopts):
        return model
    copies = model._wrap_copies if model._wrap_at == placement else None
    return Wrapped(model.__wrapped__, placement, adopts, copies)


def retarget(wrapped: Wrapped, placement: Placement) -> Wrapped:
    """Change a wrap in place, as the guide or module that it stands for has been changed."""
    new = rewrap(wrapped, placement)
    for name in ("_wrap_at", "_wrap_copies", "_wrap_met"):
        object.__setattr__(wrapped, name, getattr(new, name))
    return wrapped


def unwrap(model: object) -> Any:
    return model.__wrapped__ if type(model) is Wrapped else model


def placement_of(model: object) -> Placement | None:
    return model._wrap_at if type(model) is Wrapped else None


def written_captures(wrapped: Wrapped) -> list[torch.Tensor | None]:
    """Those whose copies it has written. A wrap carries that back, except while it is recorded."""
    copies = (copy for copy, _ in list(wrapped._wrap_copies._held.values()))
    return [x.source() for x in copies if version_of(x.data) and not x.data.requires_grad]


def _after_move(earlier: Placement, placement: Placement) -> Placement:
    """A move that keeps each tensor's dtype keeps a wrap's too."""
    if placement.dtype is None and earlier.dtype is not None:
        check_dtype_fits(earlier.dtype, placement.device, "A wrapped model")
        placement = Placement(placement.device, earlier.dtype)
    return earlier if placement == earlier else placement


class _WrappedAdapter(Adapter):
    def parts(self, obj: Wrapped) -> Parts:
        return ("model", "placement"), (obj.__wrapped__, obj._wrap_at)

    def label(self, key: str) -> str:
        return ""  # Its attributes are the model's.

    def revise(self, obj: Wrapped, parts: dict[Any, Any], placement: Placement) -> None:
        parts["placement"] = _after_move(obj._wrap_at, placement)

    def build(self, obj: Wrapped, blank: None, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        return Wrapped(parts[0], parts[1], obj._wrap_adopts)


adapt(_WrappedAdapter(), qualified_name(Wrapped))
