"""The effect handlers that put one draw into a model."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.placement import Placement
from ppl_devices.core.threads import replaced_in_this_thread
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.models.forward import Prediction
from ppl_devices.models.pyro.forward.traces import Node, kind_of
from ppl_devices.models.pyro.scores import as_scored
from ppl_devices.models.pyro.wrappers import base_distribution, is_delta
from ppl_devices.models.sites import matches, misfit
from ppl_devices.transfer.pyro_private import CHOOSE_ROWS, being_reparameterised, handler_stack

# What becomes of a latent site that has no value: any point of its support, or a true draw.
Missing = Literal["fill", "draw"]


class Substitute(Messenger):
    """Gives latent sites their values, and marks those in `summed` for enumeration.

    Args:
        missing: also decides for the `fresh` sites, which are filled with their `explored` values.
        fresh: the observed sites whose data is not used.
        explored: the value of each latent and observed site in the run that found the sites.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        placement: Placement,
        *,
        missing: Missing,
        summed: Container[str] = (),
        fresh: Container[str] = (),
        explored: Mapping[str, Tensor] = {},
    ) -> None:
        super().__init__()
        self.values, self.placement, self.missing = values, placement, missing
        self.summed, self.fresh, self.explored = summed, fresh, explored

    def _pyro_sample(self, msg: Node) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            msg["stop"] = True  # a plate may share its name with a site
            return
        msg["fn"], msg["mask"] = as_scored(msg)  # It is scored only after the run has ended.
        if name in self.fresh:
            msg["value"] = (
                _draw_like(msg) if self.missing == "draw" else self.explored[name].clone()
            )
        elif name in self.summed:
            msg["infer"] = {**msg["infer"], "enumerate": "parallel", "expand": False}
            msg["infer"].pop("num_samples", None)
        elif name in self.explored and kind_of(msg) != "observed":
            value = self.values.get(name)
            if value is not None and not value.is_floating_point():
                value = value.to(self.explored[name].dtype)
            self._set(msg, value)

    def _set(self, msg: Node, value: Tensor | None) -> None:
        if value is not None:
            dtype = self.placement.dtype_for(value.dtype)
            # A copy, since the model may write to it.
            msg["value"] = value.to(self.placement.device, dtype, copy=True)
            if is_delta(msg["fn"]):
                msg["fn"] = msg["fn"].mask(False)  # It has no density away from its estimate.
        elif msg["value"] is None:
            is_drawn = self.missing == "draw"
            msg["value"] = draw_from(msg) if is_drawn else self._any_point(msg["fn"], msg)
        msg["is_observed"] = True

    def _any_point(self, fn: Any, msg: Node) -> Tensor:
        # A count's support is not listed, since it may be vast, or differ between rows.
        is_count = hasattr(base_distribution(fn), "total_count")
        if getattr(fn, "has_enumerate_support", False) and not is_count:
            # The choice is uniform, so that a rare value is tried too.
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
        return draw_from(msg)


class Explore(Substitute):
    """The first run, which notes the role of each site and the parameters that the model reads.

    A site's value is taken from the start of its tensor. So a tensor of many draws gives its first,
    before anyone knows which of its axes are chains, draws or padding.

    Args:
        estimates: the `Delta` sites that are to be treated as latent.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        placement: Placement,
        missing: Missing,
        prediction: Prediction | None,
        estimates: Container[str],
    ) -> None:
        super().__init__(values, placement, missing=missing)
        self.prediction, self.estimates = prediction, estimates
        self.roles: dict[str, dict[str, Any]] = {}  # fields of each `Site`
        self.unobserved_deltas: list[str] = []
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
            msg["stop"] = True
            return
        name, aliases, prediction = msg["name"], _aliases(msg), self.prediction or Prediction()
        kind = "latent" if name in self.estimates else kind_of(msg)
        roles = self.roles[name] = {"kind": kind, "aliases": aliases}
        if kind == "latent":
            roles["redrawn"] = any(matches(each, prediction.redraw) for each in (name, *aliases))
            has_draws = name in self.values and not roles["redrawn"]
            self._set(msg, self._first_draw(msg) if has_draws else None)
        elif kind == "observed":
            roles["given"] = any(matches(each, prediction.given) for each in (name, *aliases))
            roles["conditioned"] = any(map(_is_conditioned, (name, *aliases)))
            # Whether a conditioned value is kept is not known yet, and its prior may be flat.
            is_kept = roles["given"] or (roles["conditioned"] and _broadcasts(msg))
            if self.prediction is not None and not is_kept:
                msg["value"] = _draw_like(msg)
        elif msg["value"] is None:
            self.unobserved_deltas.append(name)

    def _first_draw(self, msg: Node) -> Tensor:
        name, fn = msg["name"], msg["fn"]
        value, known = self.values[name], hasattr(fn, "batch_shape")
        shape = torch.Size([*fn.batch_shape, *fn.event_shape]) if known else draw_from(msg).shape
        with DisableTorchFunction():  # Or a wrap would copy every draw to its device.
            if value.numel() < shape.numel():
                found = f"its draws, of shape {tuple(value.shape)}, are too small"
                raise misfit(name, found, shape)
            first = value.reshape(-1)[: shape.numel()].reshape(shape)
        # ArviZ holds counts as integers, and most of torch's distributions take them as floats.
        return first if first.is_floating_point() else first.to(self._any_point(fn, msg).dtype)


def _aliases(msg: Node) -> tuple[str, ...]:
    stem, _, suffix = msg["name"].rpartition("_")
    has_obs_mask = suffix in ("observed", "unobserved") and msg["mask"] is not None
    return (*being_reparameterised(), *([stem] if has_obs_mask else []))


def _is_conditioned(name: str) -> bool:
    return any(
        isinstance(each, ConditionMessenger) and name in each.data for each in handler_stack()
    )


def _broadcasts(msg: Node) -> bool:
    """Whether the site's value has a shape that its distribution can score."""
    shape = (*getattr(msg["fn"], "batch_shape", ()), *getattr(msg["fn"], "event_shape", ()))
    sizes = zip(reversed(shape), reversed(getattr(msg["value"], "shape", ())), strict=False)
    return all(own == found or 1 in (own, found) for own, found in sizes)


class Enumerate(EnumMessenger):
    """Pyro's enumeration, which reads each value's shape through `.data`; `vmap` forbids that."""

    def _pyro_post_sample(self, msg: Node) -> None:
        if isinstance(value := msg["value"], Tensor):
            super()._pyro_post_sample({**msg, "value": SimpleNamespace(data=value, dim=value.dim)})


def draw_from(msg: Node) -> Tensor:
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
    return draw_from(msg)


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
