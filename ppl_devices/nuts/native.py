"""Ticks as machine code, for the CPU or CUDA, in one program with the density."""

from importlib import resources

import torch
from torch import Tensor

from ppl_devices.compiler.backends.capture import Step, capture
from ppl_devices.compiler.backends.native import NativeExecutable
from ppl_devices.compiler.backends.protocol import Epilogue
from ppl_devices.core.torch_private import tree_flatten, tree_leaves, tree_unflatten
from ppl_devices.nuts import _step_size
from ppl_devices.nuts.random import Stream
from ppl_devices.nuts.stepper import TICKS_AT_ONCE, Stepper, copy_tree
from ppl_devices.nuts.tick import LARGEST_ENERGY_ERROR, NUMBERS_PER_DRAW, Tree, Workspace

_WORK_PER_COORDINATE = 60
_WORK_PER_TICK = 2000
_MOST_TICKS = 8192
_MOST_TICKS_IN_PYTHON = 64
_ALIGNMENT = 16  # elements


def tick_epilogue(position: Tensor, *, has_guards: bool) -> Epilogue:
    """What to compile a density with, for positions (chain, dimension) like these."""
    dimension = position.shape[1]
    constants = {
        "DIMENSION": dimension,
        "HAS_GUARDS": int(has_guards),
        "MOMENTUM_STREAM": int(Stream.MOMENTUM),
        "TICK_STREAM": int(Stream.TICK),
        "LARGEST_ENERGY_ERROR": LARGEST_ENERGY_ERROR,
        "NUMBERS_PER_DRAW": NUMBERS_PER_DRAW,
        "SHRINKAGE": _step_size.SHRINKAGE,
        "STABILISER": _step_size.STABILISER,
        "FORGETTING": _step_size.FORGETTING,
    }
    lines = [
        f"typedef {'double' if position.dtype is torch.float64 else 'float'} Real;",
        *(f"constexpr auto {name} = {value!r};" for name, value in constants.items()),
        (resources.files(__package__) / "tick.cpp").read_text(),
    ]
    return Epilogue("\n".join(lines), dimension, _WORK_PER_TICK + _WORK_PER_COORDINATE * dimension)


class NativeStepper(Stepper):
    """`density` has a row for each chain, and `tick_epilogue` as its epilogue."""

    def __init__(self, density: NativeExecutable, work: Workspace) -> None:
        super().__init__(work)
        self._density, self._arguments = density, torch.empty(0)
        if density.is_one_stage:
            ticks = density.work_at_once // (density.rows * density.work)
            self.batch = max(1, min(_MOST_TICKS, ticks))
        elif density.device.type == "cpu":
            self.batch = _MOST_TICKS_IN_PYTHON

    def begin(self, tree: Tree, first: int) -> None:
        if not len(self._arguments):
            self._allocate(tree)
        copy_tree(self.tree, tree)
        self._density.inputs[0].copy_(tree.position)

    def advance(self, ticks: int) -> None:
        if self.cuda_graph is None:
            return self._density.iterate(ticks, self._arguments)
        for _ in range(ticks // TICKS_AT_ONCE):
            self.cuda_graph()

    def captured(self) -> Step | None:
        density, arguments = self._density, self._arguments
        return capture(lambda: density.iterate(TICKS_AT_ONCE, arguments), density.device)

    def _allocate(self, example: Tree) -> None:
        """A chain's vectors lie together, each aligned for vector instructions."""
        work, density = self.work, self._density
        leaves, structure = tree_flatten(example)
        chains, dimension = example.position.shape
        count = 3 + sum(leaf.dim() == 2 for leaf in leaves)
        room = example.position.new_zeros(chains, count, -(-dimension // _ALIGNMENT) * _ALIGNMENT)
        vectors = list(room[..., :dimension].unbind(1))
        own = [vectors.pop() if x.dim() == 2 else x.new_zeros(chains) for x in leaves]
        self.tree = tree_unflatten(own, structure)

        sizes = [work.positions.shape[1] - 1, work.metric.stretch.shape[1]]
        log_density, gradient, *guard_failed = density.outputs
        shared = work._replace(plan=work.plan[None], adapting=work.adapting[None])
        self._tensors = [  # in the order of `visit_changing` and `visit_fixed` in tick.cpp
            *own,
            *tree_leaves(shared),
            *torch.tensor(sizes, device=density.device),
            *vectors,
            *(density.inputs[0], log_density, gradient, *(guard_failed or [log_density])),
        ]
        table = [
            (x.data_ptr(), x.stride(0) * x.itemsize if x.dim() and len(x) > 1 else 0)
            for x in self._tensors
        ]
        self._arguments = torch.tensor(table, dtype=torch.int64, device=density.device)
