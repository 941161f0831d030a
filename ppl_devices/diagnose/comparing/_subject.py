"""One function or model, run at any placement from the same inputs, draws and sampled values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import TorchDispatchMode

from ppl_devices.core._operations import converted, tensors_in
from ppl_devices.core._placement import CPU, Placement
from ppl_devices.core._rewrite import replace_tensors
from ppl_devices.core._walk import Walk
from ppl_devices.diagnose.comparing._layouts import with_same_layout
from ppl_devices.diagnose.comparing._rounding import operation_name
from ppl_devices.predictive._isolation import isolated
from ppl_devices.transfer._wrap import wrap

Results = dict[str, Tensor]
"""Everything that a run gave, by a name for the user, on the CPU and in the order computed."""

Layout = Callable[[Tensor], Tensor]
_HOST_DATA = (Real, np.ndarray, np.generic)


class Subject:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dtype: torch.dtype | None,
    ) -> None:
        self._fn = fn
        self._home = Placement(CPU, dtype)
        # Rounded to the policy's dtype first, so that the reference starts from the same numbers.
        self._given = replace_tensors(
            Walk((tuple(args), dict(kwargs)), shallow=True),
            lambda tensor: with_same_layout(tensor, self._home),
        )
        self._sampled: dict[str, Tensor] = {}
        self.no_gradients_because: str | None = None
        try:
            self.on_cpu = self.run(self._home, validate=True)
        except Exception as error:  # Such as `.numpy()` on an input. A true fault comes again.
            self.no_gradients_because = str(error).partition("\n")[0]
            self.on_cpu = self.run(self._home, validate=True)

    def inputs(self) -> list[Tensor]:
        return [node.value for node in Walk(self._given, shallow=True).tensors]

    def run(
        self,
        placement: Placement,
        *,
        layout: Layout = lambda tensor: tensor,
        watcher: Any = None,
        validate: bool = False,
    ) -> Results:
        leaves: dict[str, Tensor] = {}

        def as_leaf(name: str, tensor: Tensor, layout: Layout = lambda tensor: tensor) -> Tensor:
            leaf = layout(with_same_layout(tensor, placement))
            is_real = leaf.is_floating_point() and leaf.layout is torch.strided
            if is_real and self.no_gradients_because is None:
                leaves[name] = leaf.requires_grad_()
                return leaf if name.startswith("site") else _Writable.apply(leaf)
            return leaf

        walk = Walk(self._given, shallow=True)
        names = {id(node.value): _argument_name(node.path()) for node in walk.tensors}
        with isolated(seed=0), pyro.validation_enabled(validate), torch.enable_grad():
            args, kwargs = replace_tensors(walk, lambda x: as_leaf(names[id(x)], x, layout))
            with _SharedDraws(), watcher or contextlib.nullcontext():
                with poutine.trace() as tracer, _SharedValues(self._sampled, as_leaf):
                    returned = wrap(self._fn, placement)(*args, **kwargs)
                results = dict(_site_results(tracer.trace)) | dict(_outputs(returned))
                if self.no_gradients_because is None:
                    results |= _gradients(results, leaves | self._trainable(tracer.trace))
        return {name: _on_host(value) for name, value in results.items()}

    def _trainable(self, trace: Any) -> dict[str, Tensor]:
        found = {
            f'param "{name}"': site["value"].unconstrained()
            for name, site in trace.nodes.items()
            if site["type"] == "param" and hasattr(site["value"], "unconstrained")
        }
        known = set(map(id, found.values()))
        for node in Walk(self._fn).tensors:
            if node.value.requires_grad and node.value.is_leaf and id(node.value) not in known:
                found[node.path("fn")] = node.value
        return {name: x for name, x in found.items() if x is not None and x.requires_grad}


class _Writable(torch.autograd.Function):
    """The identity. Autograd lets a function write to its result, though not to a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _SharedValues(Messenger):
    """Gives each latent site the value that it had in the first run."""

    def __init__(self, values: dict[str, Tensor], as_leaf: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._values, self._as_leaf = values, as_leaf

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["value"] is not None or not hasattr(msg["fn"], "log_prob"):
            return
        name = msg["name"]
        if name not in self._values:
            with torch.random.fork_rng(devices=[]):  # Later runs will not make this draw.
                torch.default_generator.manual_seed(len(self._values))
                self._values[name] = _moderate_value(msg["fn"]).detach()
        with DisableTorchFunction():
            value = self._as_leaf(f'site "{name}"', self._values[name])
        msg["value"] = value.detach() if _is_discrete(msg["fn"]) else value


def _moderate_value(distribution: Any) -> Tensor:
    """Not a draw if it can be helped: a vague prior's would overflow, and a flat one has none."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        transform = torch.distributions.biject_to(distribution.support)
        shape = transform.inverse_shape(distribution.batch_shape + distribution.event_shape)
        value = transform(2 * torch.rand(shape) - 1)
        dtypes = [node.value.dtype for node in Walk(distribution, shallow=True).tensors]
        value = value.double() if torch.float64 in dtypes else value
        if distribution.log_prob(value).isfinite().all():
            return value
    return distribution()


def _is_discrete(distribution: Any) -> bool:
    with contextlib.suppress(NotImplementedError, AttributeError):
        return bool(distribution.support.is_discrete)
    return False


class _SharedDraws(TorchDispatchMode):
    """Draws on the CPU in float64, as each device and dtype has a random stream of its own."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            if not is_random(operation):
                return operation(*args, **kwargs)
            like = next(tensors_in(args), None)
            device = kwargs.get("device") or (CPU if like is None else like.device)
            dtype = kwargs.get("dtype") or (
                torch.get_default_dtype() if like is None else like.dtype
            )
            wide_args, wide_kwargs = converted((args, kwargs), in_float64)
            if "device" in kwargs:
                wide_kwargs["device"] = CPU
            if like is None and dtype.is_floating_point and operation_name(operation) != "randperm":
                wide_kwargs["dtype"] = torch.float64
            result = operation(*wide_args, **wide_kwargs)
            if operation._schema.is_mutable:
                return args[0].copy_(result)
            return converted(
                result, lambda x: x.to(device, dtype if x.is_floating_point() else None)
            )


def is_random(operation: Any) -> bool:
    name = operation_name(operation)
    takes_generator = any(each.name == "generator" for each in operation._schema.arguments)
    return takes_generator or name.startswith("rand") or name == "native_dropout"


def in_float64(tensor: Tensor) -> Tensor:
    return with_same_layout(tensor, Placement(CPU, torch.float64))


def _site_results(trace: Any) -> Iterator[tuple[str, Tensor]]:
    for name, site in trace.nodes.items():
        if (
            site["type"] != "sample"
            or site_is_subsample(site)
            or not hasattr(site["fn"], "log_prob")
        ):
            continue
        if site["infer"].get("_deterministic"):
            yield f'site "{name}", value', site["value"]
        else:
            log_prob = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
            yield f'site "{name}", log_prob', scale_and_mask(log_prob, site["scale"], site["mask"])


def _outputs(returned: Any) -> Iterator[tuple[str, Tensor]]:
    for node in Walk([returned], shallow=True).others:
        for key, part in zip(node.keys, node.parts, strict=True):
            name = "output" + (node.path() + node.adapter.label(key)).removeprefix("[0]")
            if isinstance(part, Tensor):
                yield name, part
            elif isinstance(part, _HOST_DATA) and (array := np.array(part)).dtype.kind in "biuf":
                yield name, torch.from_numpy(array)


def _gradients(results: Results, leaves: dict[str, Tensor]) -> Results:
    """Of the log joint plus a fixed random mix of the outputs, in which faults cannot cancel."""
    generator = torch.Generator().manual_seed(0)
    outputs, weights = [], []
    for name, value in results.items():
        if value.requires_grad and value.is_floating_point() and value.layout is torch.strided:
            weight = torch.randint(4, 12, value.shape, generator=generator, device=CPU) / 8
            outputs.append(value)
            weights.append(
                torch.ones_like(value) if name.endswith("log_prob") else weight.to(value)
            )
    if not outputs or not leaves:
        return {}
    found = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
    pairs = zip(leaves, found, strict=True)
    return {f"gradient for {name}": each for name, each in pairs if each is not None}


def _on_host(value: Tensor) -> Tensor:
    value = value.detach().cpu()
    value = value if value.layout is torch.strided else value.to_dense()
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def _argument_name(path: str) -> str:
    return ("args" if path.startswith("[0]") else "kwargs") + path[3:]
