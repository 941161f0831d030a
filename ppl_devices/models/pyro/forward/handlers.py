"""The effect handlers that put one draw into a model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.placement import Placement
from ppl_devices.core.threads import replaced_in_this_thread
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.models.pyro.forward.traces import Node, kind_of
from ppl_devices.models.pyro.wrappers import base_distribution
from ppl_devices.models.sites import misfit
from ppl_devices.transfer.pyro_private import CHOOSE_ROWS

# What becomes of a latent site that has no value: any point of its support, or a true draw.
Missing = Literal["fill", "draw"]


class Substitute(Messenger):
    """Gives latent sites their values, and marks those in `summed` for enumeration."""

    def __init__(
        self,
        values: Mapping[str, Tensor],
        placement: Placement,
        *,
        missing: Missing,
        summed: Collection[str] = (),
        redraw_observed: bool = False,
    ) -> None:
        super().__init__()
        self.values, self.placement, self.missing = values, placement, missing
        self.summed, self.redraw_observed = summed, redraw_observed
        self.latent: set[str] = set()
        self.parameters: list[str] = []
        self.new_parameters: list[str] = []

    def _pyro_param(self, msg: Node) -> None:
        name, initial = msg["name"], msg["args"][1:]
        self.parameters.append(name)
        # A module's parameter keeps its value outside the store.
        only_in_store = initial and not isinstance(initial[0], torch.nn.Parameter)
        if only_in_store and name not in pyro.get_param_store():
            self.new_parameters.append(name)

    def _pyro_sample(self, msg: Node) -> None:
        if site_is_subsample(msg):
            msg["stop"] = True  # a plate may share its name with a site
            return
        name, fn, kind = msg["name"], msg["fn"], kind_of(msg)
        if kind == "observed" and self.redraw_observed:
            msg["value"] = _draw_like(msg)
        if kind != "latent":
            return
        self.latent.add(name)
        if name in self.summed:
            msg["infer"] = {**msg["infer"], "enumerate": "parallel", "expand": False}
            msg["infer"].pop("num_samples", None)
            return
        if name in self.values:
            value = self._value_of(name, msg)
            dtype = self.placement.dtype_for(value.dtype)
            # A copy, since the model may write to it.
            msg["value"] = value.to(self.placement.device, dtype, copy=True)
        elif msg["value"] is None:
            msg["value"] = _draw(msg) if self.missing == "draw" else self._any_point(fn, msg)
        msg["is_observed"] = True

    def _value_of(self, name: str, msg: Node) -> Tensor:
        return self.values[name]

    def _any_point(self, fn: Any, msg: Node) -> Tensor:
        # A count's support may be vast, or differ between rows.
        is_count = hasattr(base_distribution(fn), "total_count")
        if getattr(fn, "has_enumerate_support", False) and not is_count:
            # Evenly, so that a rare value is tried too.
            support = fn.enumerate_support()
            shape = (1, *fn.batch_shape, *(1 for _ in fn.event_shape))
            choice = torch.randint(len(support), shape, device=support.device)
            return support.gather(0, choice.expand(1, *support.shape[1:]))[0]
        if isinstance(base_distribution(fn), dist.ImproperUniform):
            transform = torch.distributions.biject_to(fn.support)
            shape = transform.inverse_shape(torch.Size([*fn.batch_shape, *fn.event_shape]))
            dtypes = [v.dtype for v in self.values.values() if v.is_floating_point()]
            dtype = self.placement.dtype_for(dtypes[0] if dtypes else torch.get_default_dtype())
            return transform(torch.randn(shape, device=self.placement.device, dtype=dtype))
        return _draw(msg)


class SubstituteFirst(Substitute):
    """Takes each site's value from the start of its tensor.

    So a tensor of many draws gives its first, before anyone knows which of its axes are chains,
    draws or padding.
    """

    def _value_of(self, name: str, msg: Node) -> Tensor:
        fn, value = msg["fn"], self.values[name]
        known = hasattr(fn, "batch_shape")
        shape = torch.Size([*fn.batch_shape, *fn.event_shape]) if known else _draw(msg).shape
        with DisableTorchFunction():  # Or a wrap would copy every draw to its device.
            if value.numel() < shape.numel():
                found = f"its draws, of shape {tuple(value.shape)}, are too small"
                raise misfit(name, found, shape)
            return value.reshape(-1)[: shape.numel()].reshape(shape)


class Enumerate(EnumMessenger):
    """Pyro's enumeration, which reads each value's shape through `.data`; `vmap` forbids that."""

    def _pyro_post_sample(self, msg: Node) -> None:
        if isinstance(value := msg["value"], Tensor):
            super()._pyro_post_sample({**msg, "value": SimpleNamespace(data=value, dim=value.dim)})


def _draw(msg: Node) -> Tensor:
    # `sample` batches under vmap more often than `rsample`, which Pyro would call.
    sample = msg["fn"].sample if hasattr(msg["fn"], "sample") else msg["fn"]
    try:
        return sample(*msg["args"], **msg["kwargs"])
    except NotImplementedError as error:
        raise InvalidValueError(
            f'"{msg["name"]}" cannot be drawn: its {type(base_distribution(msg["fn"])).__name__} '
            "has no sample method. Give it one, or hide the site with poutine.block."
        ) from error


def _draw_like(msg: Node) -> Tensor:
    """A fresh draw for every observation, also of those that the distribution broadcasts over."""
    fn = msg["fn"]
    if hasattr(fn, "batch_shape"):
        shape = tuple(getattr(msg["value"], "shape", ()))
        data = shape[: max(0, len(shape) - len(fn.event_shape))]
        plates = {frame.dim for frame in msg["cond_indep_stack"]}
        # Data that is left over from the fit has no say in a size that the model sets.
        pairs = zip_longest(reversed(fn.batch_shape), reversed(data), fillvalue=1)
        batch = [
            size if size != 1 or -axis in plates else rows
            for axis, (size, rows) in enumerate(pairs, 1)
        ][::-1]
        if tuple(batch) != fn.batch_shape:
            msg["fn"] = fn.expand(torch.Size(batch))
    return _draw(msg)


@contextmanager
def fixed_rows(widened: dict[str, tuple[int, int]], *, all_rows: bool) -> Iterator[None]:
    """Make plates that subsample at random take all their rows, or else their first ones.

    No handler can do this: a plate checks the indices that it is given against the
    `subsample_size` in the model's source. So its method is replaced while the model runs.
    The plates that get more rows than they asked for are added to `widened`, with both counts.
    """
    original = getattr(SubsampleMessenger, CHOOSE_ROWS)

    def choose(
        name: str,
        size: int | None = None,
        subsample_size: int | None = None,
        subsample: Tensor | None = None,
        use_cuda: bool | None = None,
        device: Any = None,
    ) -> Any:
        if subsample is None and size is not None and subsample_size is not None:
            if subsample_size >= size:
                subsample_size = None
            elif all_rows:
                widened[name] = subsample_size, size
                subsample_size = None
            else:
                subsample = torch.arange(subsample_size, device=device)
        return original(name, size, subsample_size, subsample, use_cuda, device)

    with replaced_in_this_thread(SubsampleMessenger, CHOOSE_ROWS, choose):
        yield
