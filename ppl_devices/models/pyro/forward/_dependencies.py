"""Which sites each site depends on, found by following tensors through one run of the model."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import DisableTorchFunction, base_of, tree_leaves
from ppl_devices.models.pyro.forward.handlers import draw_from
from ppl_devices.models.pyro.forward.traces import Node
from ppl_devices.models.pyro.scores import masked_log_prob
from ppl_devices.transfer.walk import tensors_held
from ppl_devices.transfer.wrap import unwrap, wrap

# These stand among a site's parents for the model's tensor arguments and its trained parameters.
ARGUMENTS, PARAMETERS = "<arguments>", "<parameters>"
Parents = Mapping[str, frozenset[str]]

_TO_PYTHON = frozenset(
    {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
    | {"equal", "allclose"}
)
_READS_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})


def find_parents(
    model: Callable[..., Any],
    values: Mapping[str, Tensor],
    placement: Placement,
    call: Callable[[Callable[..., Any]], object],
) -> Parents:
    """For each site and "_RETURN", the latent and observed sites that it reads directly.

    Once a value has been read into Python, all later sites are taken to depend on it.

    Args:
        values: of every latent and observed site.
        call: calls a function with the model's arguments.
    """
    flow = _Flow()
    sites = _Sites(flow, values)

    def followed(*args: Any, **kwargs: Any) -> None:
        with DisableTorchFunction():
            for tensor in tensors_held((args, kwargs)):
                flow.sources[tensor] = frozenset({ARGUMENTS})
        with flow:
            result = unwrap(model)(*args, **kwargs)
        with DisableTorchFunction():
            sites.parents["_RETURN"] = flow.sources_of(tensors_held(result)) | flow.in_python

    # The wrap goes outside, since the copies that it makes would lose their sources.
    call(sites(wrap(followed, placement)))
    return sites.parents


def ancestors(parents: Parents, names: Iterable[str], stop: Container[str] = ()) -> set[str]:
    """What `names` depend on. A site in `stop` is neither included nor looked behind."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        new = [
            k for k in parents[waiting.pop()] if k in parents and k not in found and k not in stop
        ]
        found.update(new)
        waiting += new
    return found


def descendants(parents: Parents, names: Collection[str], stop: Container[str] = ()) -> set[str]:
    """`names` and what depends on them, other than through a site in `stop`."""
    found = set(names)
    for name, own in parents.items():  # They are in the model's order.
        if name not in stop and not own.isdisjoint(found):
            found.add(name)
    return found


class _Flow(TorchFunctionMode):
    """Notes the sites that each tensor was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.sources = WeakIdKeyDictionary()
        self.in_python: frozenset[str] = frozenset()

    def sources_of(self, tensors: object) -> frozenset[str]:
        found: set[str] = set()
        with DisableTorchFunction():
            for tensor in tree_leaves(tensors):
                for each in _with_base(tensor):
                    found.update(self.sources.get(each, ()))
                    if each.requires_grad or isinstance(each, nn.Parameter):
                        found.add(PARAMETERS)
        return frozenset(found)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        inputs = tree_leaves((args, kwargs))
        inputs += [end for x in inputs if isinstance(x, slice) for end in (x.start, x.stop, x.step)]
        if name == "broadcast_tensors":
            for new, old in zip(result, inputs, strict=False):
                self._add([new], self.sources_of(old))
            return result
        if name.endswith("_like") or name.startswith("new"):
            sources = self.sources_of(inputs[1:])
        else:
            sources = self.sources_of(inputs[:1] if name in _READS_FIRST_ONLY else inputs)
        if name in _TO_PYTHON:
            self.in_python |= sources - {ARGUMENTS, PARAMETERS}
        elif name == "__setitem__" or (name.endswith("_") and args and result is args[0]):
            self._add(_with_base(args[0]), sources)
        else:
            self._add(tree_leaves(result), sources)
        return result

    def _add(self, tensors: Iterable[object], sources: frozenset[str]) -> None:
        for tensor in tensors:
            if sources and isinstance(tensor, Tensor):
                self.sources[tensor] = sources.union(self.sources.get(tensor, ()))


class _Sites(Messenger):
    """Makes each latent or observed site the only source of its value, and notes its parents."""

    def __init__(self, flow: _Flow, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._flow, self._values = flow, values
        self.parents: dict[str, frozenset[str]] = {}

    def _pyro_sample(self, msg: Node) -> None:
        if site_is_subsample(msg):
            msg["stop"] = True  # a plate may share its name with a site
            return
        flow, name, read = self._flow, msg["name"], [msg["value"]]
        in_python = flow.in_python
        if name in self._values:
            msg["value"], msg["is_observed"] = self._values[name].clone(), True
        with suppress(InvalidValueError):  # A flat prior cannot be drawn from.
            read.append(draw_from(msg))
        if msg["value"] is not None:
            with suppress(NotImplementedError, AttributeError):
                read.append(masked_log_prob(msg))
        self.parents[name] = flow.sources_of(read) | in_python
        flow.in_python = in_python  # A sampler's own branches concern no later site.

    def _pyro_post_sample(self, msg: Node) -> None:
        if msg["name"] in self._values and not site_is_subsample(msg):
            self._flow.sources[msg["value"]] = frozenset({msg["name"]})


def _with_base(tensor: object) -> list[Tensor]:
    """A view shares what is written to it with the tensor that it views."""
    if not isinstance(tensor, Tensor):
        return []
    with DisableTorchFunction():
        return [tensor] if (base := base_of(tensor)) is None else [tensor, base]
