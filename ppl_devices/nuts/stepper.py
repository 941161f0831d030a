"""Ways to run the tick of tick.py: around an eager density, or as a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ppl_devices.compiler.backends.capture import Step, capture
from ppl_devices.compiler.trace.record import Function, Trace, record
from ppl_devices.core.torch_private import tree_flatten, tree_leaves, tree_map, tree_unflatten
from ppl_devices.nuts.random import Stream, fold, normal, uniform
from ppl_devices.nuts.state import Density
from ppl_devices.nuts.tick import UNIFORMS_PER_TICK, Noise, Tree, Workspace, tick

TICKS_AT_ONCE = 8


class Stepper(ABC):
    """Holds the chains' trees, and makes ticks.

    Attributes:
        batch: how many ticks to ask for at once, if those of finished chains cost nothing.
            Without it, the count must be a multiple of `TICKS_AT_ONCE`.
        cuda_graph: what `captured` gave, once the caller has checked it.
    """

    tree: Tree
    batch: int | None = None
    cuda_graph: Step | None = None

    def __init__(self, work: Workspace) -> None:
        self.work = work

    @abstractmethod
    def begin(self, tree: Tree, first: int) -> None:
        """Begin a block whose first draw goes to slot `first`."""

    @abstractmethod
    def advance(self, ticks: int) -> None: ...

    def captured(self) -> Step | None:
        """`TICKS_AT_ONCE` ticks as a CUDA graph, if that can be. It spoils the current block."""
        return None


class _TorchStepper(Stepper):
    """A tick without branches would make momenta at every step, so these make them beforehand."""

    def __init__(self, work: Workspace) -> None:
        super().__init__(work)
        self._momenta = torch.zeros_like(work.positions)

    def begin(self, tree: Tree, first: int) -> None:
        work, momenta = self.work, self._momenta[:, first:]
        slots = torch.arange(first, self._momenta.shape[1], device=momenta.device)
        keys = fold(fold(work.key, Stream.MOMENTUM)[:, None], work.first_iteration[:, None] + slots)
        momenta.copy_(normal(keys, momenta.shape[2], momenta.dtype))
        self.tree = tree

    def _uniforms(self, ticks: int) -> Tensor:
        work = self.work
        steps = work.steps + torch.arange(ticks, device=work.steps.device)[:, None]
        work.steps.add_(ticks)
        keys = fold(fold(work.key, Stream.TICK), steps)
        return uniform(keys, UNIFORMS_PER_TICK, work.positions.dtype)


class EagerStepper(_TorchStepper):
    """For a density that costs so much a chain that finished chains are worth leaving out."""

    batch = TICKS_AT_ONCE

    def __init__(self, density: Density, work: Workspace) -> None:
        super().__init__(work)
        self._density = density

    def advance(self, ticks: int) -> None:
        for uniforms in self._uniforms(ticks):
            tree = self.tree
            busy = tree.slot < self._momenta.shape[1] - 1
            if not busy.any():
                break
            # NaN needs no evaluation. The first tick of a block discards its leaf anyway.
            busy &= ~tree.first_energy.isnan()
            results = self._density(torch.where(busy[:, None], tree.position, torch.nan))
            self.tree = tick(tree, self.work, Noise(uniforms, self._momenta), *results)


class GraphStepper(_TorchStepper):
    """Records the tick at its first use, and runs that graph as `translate` has it run."""

    def __init__(
        self,
        density: Density,
        work: Workspace,
        translate: Callable[[Trace, Sequence[Tensor]], Function],
    ) -> None:
        super().__init__(work)
        self._density, self._translate = density, translate
        self._tick: Function | None = None

    def advance(self, ticks: int) -> None:
        uniforms = self._uniforms(ticks)
        if self.cuda_graph is None:
            self.tree = self._after(self.tree, uniforms)
            return
        copy_tree(self._held, self.tree)
        for rows in uniforms.split(TICKS_AT_ONCE):
            self._held_uniforms.copy_(rows)
            self.cuda_graph()
        self.tree = self._held

    def captured(self) -> Step | None:
        self._held = held = tree_map(torch.clone, self.tree)
        self._held_uniforms = uniforms = self._uniforms(TICKS_AT_ONCE)
        return capture(lambda: copy_tree(held, self._after(held, uniforms)), uniforms.device)

    def _after(self, tree: Tree, uniforms: Tensor) -> Tree:
        leaves: Sequence[Tensor]
        leaves, structure = tree_flatten(tree)
        step, fixed = self._tick or self._record(tree, uniforms[0]), tree_leaves(self.work)
        with torch.inference_mode():  # a third faster for small tensors
            for row in uniforms.unbind():
                leaves = step(*leaves, *fixed, row, self._momenta, *self._density(leaves[0]))
        return tree_unflatten(leaves, structure)

    def _record(self, tree: Tree, uniforms: Tensor) -> Function:
        with torch.no_grad():
            # A compiler would take fields that share a tensor here to be equal always.
            given = tree_map(torch.clone, tree), self.work, Noise(uniforms, self._momenta)
            inputs, structure = tree_flatten((*given, *self._density(tree.position)))
            trace = record(lambda *x: tree_leaves(tick(*tree_unflatten(x, structure))), inputs)
        self._tick = self._translate(trace, inputs)
        return self._tick


def copy_tree(target: Tree, source: Tree) -> None:
    for held, value in zip(tree_leaves(target), tree_leaves(source), strict=True):
        held.copy_(value)
