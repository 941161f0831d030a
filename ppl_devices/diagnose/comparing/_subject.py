"""One function or model, run at any placement from the same inputs, draws and sampled values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.errors import first_line
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.torch_private import DisableTorchFunction, version_of
from ppl_devices.diagnose.comparing._draws import SharedDraws
from ppl_devices.diagnose.comparing._layouts import on_host, with_same_layout
from ppl_devices.diagnose.comparing._operators import coarsest_dtype
from ppl_devices.diagnose.comparing._rounding import Results
from ppl_devices.diagnose.comparing._sites import SharedSites
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.transfer.rewrite import map_tensors, replace_tensors
from ppl_devices.transfer.walk import Walk, tensors_held
from ppl_devices.transfer.wrap import wrap

Layout = Callable[[Tensor], Tensor]
_HOST_DATA = (Real, np.ndarray, np.generic)


class Subject:
    dtype: torch.dtype
    """The coarsest in which the run on the CPU computes."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        dtype: torch.dtype | None,
    ) -> None:
        self._fn = fn
        self._home = Placement(CPU, dtype)
        # Rounded to the policy's dtype first, so that the reference starts from the same numbers.
        self._given = map_tensors(
            (tuple(args), dict(kwargs)), lambda tensor: with_same_layout(tensor, self._home)
        )
        self._sampled: dict[str, Tensor] = {}
        self.no_gradients_because: str | None = None
        try:
            self.on_cpu = self.run(self._home, is_first=True)
        except Exception as error:  # Such as `.numpy()` on an input. A real fault is raised again.
            self.no_gradients_because = first_line(error)
            self.on_cpu = self.run(self._home, is_first=True)

    def inputs(self) -> list[Tensor]:
        return tensors_held(self._given)

    def run(
        self,
        placement: Placement,
        *,
        layout: Layout = lambda tensor: tensor,
        watcher: AbstractContextManager[object] | None = None,
        is_first: bool = False,
    ) -> Results:
        leaves: dict[str, Tensor] = {}
        arguments: dict[str, tuple[Tensor, int]] = {}

        def as_leaf(name: str, tensor: Tensor, layout: Layout = lambda tensor: tensor) -> Tensor:
            leaf = layout(with_same_layout(tensor, placement))
            is_real = leaf.is_floating_point() and leaf.layout is torch.strided
            if is_real and self.no_gradients_because is None:
                leaves[name] = leaf.requires_grad_()
            return leaf

        def as_argument(tensor: Tensor) -> Tensor:
            name = names[id(tensor)]
            argument = as_leaf(name, tensor, layout)
            if argument.requires_grad:
                argument = _Writable.apply(argument)
                argument.retain_grad()  # The function may call `backward` and return `x.grad`.
            arguments[f"{name}, after the call"] = argument, version_of(argument)
            return argument

        walk = Walk(self._given, shallow=True)
        names = {id(node.value): _argument_name(node.path()) for node in walk.tensors}
        with sandbox(self._fn, grad=True, validate=is_first):
            args, kwargs = replace_tensors(walk, as_argument)
            with ExitStack() as undo, SharedDraws(undo) as draws, watcher or nullcontext():
                with SharedSites(self._sampled, as_leaf) as sites:
                    returned = wrap(self._fn, placement)(*args, **kwargs)
                results = dict(sites.results()) | dict(_outputs(returned))
                results |= {name: x for name, (x, was) in arguments.items() if version_of(x) != was}
                if is_first:
                    dtypes = [each.dtype for each in (*self.inputs(), *results.values())]
                    self.dtype = coarsest_dtype([*dtypes, *draws.dtypes])
                if self.no_gradients_because is None:
                    with DisableTorchFunction():
                        results |= _gradients(results, leaves | self._trainable(sites.parameters))
        return {name: on_host(value) for name, value in results.items()}

    def _trainable(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        found, known = dict(stored), set(map(id, stored.values()))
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


def _outputs(returned: object) -> Iterator[tuple[str, Tensor]]:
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
    # The graph is kept, since the part behind a captured tensor is the user's.
    found = torch.autograd.grad(
        outputs, list(leaves.values()), weights, retain_graph=True, allow_unused=True
    )
    pairs = zip(leaves, found, strict=True)
    return {f"gradient for {name}": each for name, each in pairs if each is not None}


def _argument_name(path: str) -> str:
    return ("args" if path.startswith("[0]") else "kwargs") + path[3:]
