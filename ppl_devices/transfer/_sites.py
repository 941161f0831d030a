"""Places the sites of a wrapped model, whose log probabilities are computed after it returns."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import Distribution as PyroDistribution
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import default_process_message
from pyro.poutine.trace_struct import Trace
from torch.distributions import Bernoulli
from torch.distributions import Distribution as TorchDistribution

from ppl_devices.core.placement import HALF_DTYPES
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.transfer._mode import PlacingMode
from ppl_devices.transfer.adapters import qualified_name
from ppl_devices.transfer.pyro_private import (
    PLATE_INDICES,
    global_store,
    handler_stack,
    postprocess,
    process,
)
from ppl_devices.transfer.rewrite import map_tensors, replace_tensors
from ppl_devices.transfer.tensor import as_tensor
from ppl_devices.transfer.walk import Walk

_DISTRIBUTIONS = (TorchDistribution, PyroDistribution)
_FIELDS = ("fn", "value", "mask", "scale", "args", "kwargs")
_INFER_FIELDS = ("baseline", "prior", "obs")
# Code known to compute only from the tensors that it holds, and on their device.
_SELF_CONTAINED = (
    *("builtins", "weakref", "torch.distributions.", "pyro.distributions.torch"),
    *("pyro.distributions.delta", "pyro.distributions.unit", "pyro.distributions.constraints"),
    *("pyro.distributions.improper_uniform", "pyro.poutine.subsample_messenger"),
)


class PlacingMessenger(Messenger):
    """Gives handlers, inside and outside the wrap, sites that are wholly on the device.

    Args:
        mode: the running call's source of copies.
        wrap_method: makes a distribution's method run at the same placement, later on.
        meet_parameter: told of each parameter before it is used.
    """

    def __init__(
        self,
        mode: PlacingMode,
        wrap_method: Callable[[Any], Any],
        meet_parameter: Callable[[str, Any], None],
    ) -> None:
        super().__init__()
        self._mode = mode
        self._wrap_method = wrap_method
        self._meet_parameter = meet_parameter
        self._enumerates = self._has_float64 = False

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        super().__exit__(error_type, error, traceback)
        if error is None and self._has_float64 and (self._enumerates or _is_enumerating_elbo()):
            _widen_recorded_sites()

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        # An outer `condition` or `replay` may supply a host tensor, and an outer `trace` records
        # the site before any inner handler sees it again. To come between the two, this handler
        # runs the outer ones itself, in the order that Pyro would.
        self._convert_data(msg)
        outer = []
        for handler in reversed(handler_stack()[: handler_stack().index(self)]):
            outer.append(handler)
            process(handler, msg)
            if msg["stop"]:
                break
        self._convert_data(msg)
        default_process_message(msg)
        with DisableTorchFunction():
            self._place(msg)
        for handler in reversed(outer):
            postprocess(handler, msg)
        msg["stop"] = True

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        msg["stop"] = False

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        initial = msg["args"][1] if len(msg["args"]) > 1 else None
        with DisableTorchFunction():
            self._meet_parameter(msg["name"], initial)
            if msg["name"] in global_store() or initial is None:
                return
            if isinstance(initial, torch.Tensor):
                if initial.requires_grad and initial.is_leaf:
                    return  # A module's own parameter: the store must hold that very tensor.
                msg["args"] = (msg["args"][0], self._mode.fresh_copy(initial), *msg["args"][2:])
            msg["kwargs"] = map_tensors(msg["kwargs"], self._mode.stand_in)

    def _pyro_subsample(self, msg: dict[str, Any]) -> None:
        with DisableTorchFunction():
            msg["args"] = map_tensors(msg["args"], self._mode.stand_in)

    def _convert_data(self, msg: dict[str, Any]) -> None:
        value = msg["value"]
        if value is None or isinstance(value, torch.Tensor):
            return
        is_index_list = _is_plate(msg["fn"]) and not hasattr(value, "__array__")
        is_data = hasattr(value, "__array__") or isinstance(value, int | float | list | tuple)
        if isinstance(msg["fn"], _DISTRIBUTIONS) and is_data and not is_index_list:
            with DisableTorchFunction():
                msg["value"] = as_tensor(value, self._mode.placement, f'site "{msg["name"]}"')

    def _place(self, msg: dict[str, Any]) -> None:
        if self._mode.placement.dtype in HALF_DTYPES:
            self._place_in_half(msg)
        else:
            self._place_fields(msg)

    def _place_in_half(self, msg: dict[str, Any]) -> None:
        """The value stays in half precision, and the distribution that scores it is widened."""
        distribution, msg["fn"] = msg["fn"], None
        self._place_fields(msg)
        wide = map_tensors(distribution, self._mode.wide_stand_in)
        msg["fn"] = self._with_placed_methods(wide)

    def _place_fields(self, msg: dict[str, Any]) -> None:
        infer = msg["infer"]
        extras = [name for name in _INFER_FIELDS if name in infer]
        fields = [msg[name] for name in _FIELDS] + [infer[name] for name in extras]
        walk = Walk(
            tuple(field if _may_hold_tensors(field) else None for field in fields), shallow=True
        )
        placed = replace_tensors(walk, self._mode.stand_in)
        if placed is not walk.root:
            for name, field in zip((*_FIELDS, *extras), placed, strict=True):
                if field is not None:
                    (infer if name in extras else msg)[name] = field
        dtypes = {node.value.dtype for node in walk.tensors if node.value.is_floating_point()}
        self._has_float64 |= torch.float64 in dtypes
        self._enumerates |= bool(infer.get("enumerate"))
        if not self._is_self_contained(walk, dtypes, msg["value"]):
            msg["fn"] = self._with_placed_methods(msg["fn"])
            if "prior" in extras:
                infer["prior"] = self._with_placed_methods(infer["prior"])

    def _is_self_contained(self, walk: Walk, dtypes: set[torch.dtype], value: object) -> bool:
        """Whether the site's log probability comes out right with no help from the wrap."""
        if not all(_is_known(type(node.value)) for node in walk.others):  # type: ignore[arg-type]
            return False
        has_integers = isinstance(value, torch.Tensor) and not value.is_floating_point()
        if self._mode.placement.dtype is not None:
            # Functions of integers come out in the default dtype, which the wrap sets.
            return not has_integers
        if has_integers and any(isinstance(node.value, Bernoulli) for node in walk.others):
            return False  # It scores floats only, and the wrap casts for it.
        return len(dtypes) < 2

    def _with_placed_methods(self, distribution: object) -> Any:
        if "log_prob" in getattr(distribution, "__dict__", ()):
            return distribution  # An inner wrap has already replaced its methods.
        return _with_methods(distribution, self._wrap_method)


def _with_methods(distribution: object, decorate: Callable[[Any], Any]) -> Any:
    """A twin with decorated log probabilities. Its class is kept, since Pyro dispatches on it."""
    if not isinstance(distribution, _DISTRIBUTIONS) or _is_plate(distribution):
        return distribution
    twin = copy.copy(distribution)
    for name in ("log_prob", "score_parts"):
        if hasattr(distribution, name):
            vars(twin)[name] = decorate(getattr(distribution, name))
    return twin


def _is_plate(distribution: object) -> bool:
    return qualified_name(type(distribution)) == PLATE_INDICES


def _is_enumerating_elbo() -> bool:
    """`TraceEnum_ELBO` contracts its terms even where no site is enumerated."""
    return {EnumMessenger, ReplayMessenger} <= set(map(type, handler_stack()))


def _widen_recorded_sites() -> None:
    """Enumeration multiplies the terms of model and guide by `einsum`, which takes one dtype."""
    for handler in handler_stack():
        if isinstance(trace := getattr(handler, "trace", None), Trace):
            for site in trace.nodes.values():
                if site["type"] == "sample" and "fn" in site and not _is_widened(site["fn"]):
                    site["fn"] = _with_methods(site["fn"], _widened)


def _widened(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_in_float64, method)


def _is_widened(distribution: object) -> bool:
    return getattr(getattr(distribution, "log_prob", None), "func", None) is _in_float64


def _in_float64(method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    return map_tensors(method(*args, **kwargs), torch.Tensor.double)


def _may_hold_tensors(field: object) -> bool:
    return type(field) not in (tuple, dict) or bool(field)


@functools.lru_cache(maxsize=1024)
def _is_known(cls: type) -> bool:
    return cls.__module__.startswith(_SELF_CONTAINED) and not issubclass(cls, torch.nn.Module)
