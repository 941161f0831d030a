"""Ticks in C++, around a density compiled for the CPU."""

import ctypes
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from ppl_devices.compiler.backends.cpp.library import load_library
from ppl_devices.compiler.backends.cpp.program import Program
from ppl_devices.core.placement import CPU
from ppl_devices.core.torch_private import tree_map
from ppl_devices.nuts import _step_size, tick
from ppl_devices.nuts.stepper import Stepper
from ppl_devices.nuts.tick import Tree, Workspace

_TYPES = {torch.int64: "i64", torch.bool: "bool"}
_SHARED_BY_CHAINS = frozenset({"plan", "last_leaf", "target_accept", "adapting"})
_WORK_PER_COORDINATE = 40
_WORK_PER_TICK = 1000
_WORK_AT_ONCE = 2**29
_MOST_TICKS = 4096
_MOST_TICKS_IN_PYTHON = 64


def native_stepper(density: Program, work: Workspace) -> Stepper:
    """`density` maps a position to its log density and gradient, with one row a chain."""
    ticker = _Ticker(density, work)
    # Python sees Ctrl-C only between two calls of C++.
    ticks = _WORK_AT_ONCE // (density.rows * ticker.work_per_tick)
    most = _MOST_TICKS_IN_PYTHON if density.only_stage is None else _MOST_TICKS
    return Stepper(ticker, max(1, min(most, ticks)))


class _Ticker:
    """Changes the tree that it returned in place, when that is passed back."""

    def __init__(self, density: Program, work: Workspace) -> None:
        self._density, self._work = density, work
        self._tree: Tree | None = None
        own_work = _WORK_PER_TICK + _WORK_PER_COORDINATE * work.momenta.shape[2]
        self.work_per_tick = own_work + (density.only_stage.work if density.only_stage else 0)
        vectors = torch.zeros_like(work.positions[:, 0]).repeat(3, 1, 1)
        self._vectors = dict(zip(("gradient", "momentum", "spare"), vectors, strict=True))

    def __call__(self, tree: Tree, noise: Tensor) -> Tree:
        if tree is not self._tree:
            tree = self._adopt(tree)
        density, run, noise = self._density, self._run.data_ptr(), noise.contiguous()
        if density.only_stage is None:
            first, stride = noise.data_ptr(), noise[0].nbytes
            for index in range(len(noise)):
                density.run()
                if not self._advance(run, first + index * stride, 1, 0, 0, density.rows):
                    break
            return tree

        def task(scratch: int, first: int, count: int) -> None:
            self._advance(run, noise.data_ptr(), len(noise), scratch, first, count)

        density.share_rows(task, len(noise) * self.work_per_tick)()
        return tree

    def _adopt(self, given: Tree) -> Tree:
        tree = tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), given)
        density, work = self._density, self._work
        fields = dict(_named(tree)) | dict(_named(work)) | self._vectors
        if self._tree is None:
            self._advance = load_library(_source(fields, work)).advance
            self._advance.argtypes, self._advance.restype = [ctypes.c_int64] * 6, ctypes.c_int64
        self._addresses = _table(
            number
            for name, tensor in fields.items()
            for number in (tensor.data_ptr(), _bytes_between_chains(name, tensor))
        )
        stage = density.only_stage
        self._run = _table(  # struct Run
            [
                *tree.position.shape,
                work.metric.stretch.shape[1],
                work.momenta.shape[1],
                self._addresses.data_ptr(),
                density.memory.data_ptr(),
                density.row_bytes,
                *(tensor.data_ptr() for tensor in (*density.inputs, *density.outputs[:2])),
                ctypes.cast(density.run_stage, ctypes.c_void_p).value,
                0 if stage is None else stage.table.data_ptr(),
            ]
        )
        density.inputs[0].copy_(tree.position)
        self._tree = tree
        return tree


def _bytes_between_chains(name: str, tensor: Tensor) -> int:
    return 0 if name in _SHARED_BY_CHAINS or len(tensor) == 1 else tensor[0].nbytes


def _table(numbers: Any) -> Tensor:
    return torch.tensor(list(numbers), dtype=torch.int64, device=CPU)


def _named(fields: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in fields._asdict().items():
        if isinstance(value, Tensor):
            yield prefix + name, value
        else:
            yield from _named(value, f"{prefix}{name}_")


def _source(fields: dict[str, Tensor], work: Workspace) -> str:
    """It depends on the dtype alone, so every model shares one library."""
    constants = {
        "LARGEST_ENERGY_ERROR": tick.LARGEST_ENERGY_ERROR,
        "UNIFORMS_PER_TICK": tick.UNIFORMS_PER_TICK,
        "NUMBERS_PER_DRAW": work.numbers.shape[2],
        "SHRINKAGE": _step_size.SHRINKAGE,
        "STABILISER": _step_size.STABILISER,
        "FORGETTING": _step_size.FORGETTING,
    }
    return "\n".join(
        [
            "typedef long long i64;",
            f"typedef {'double' if work.numbers.dtype is torch.float64 else 'float'} real;",
            *(f"constexpr auto {name} = {value!r};" for name, value in constants.items()),
            "struct Chain {",
            *(f"{_TYPES.get(tensor.dtype, 'real')}* {name};" for name, tensor in fields.items()),
            "};",
            (resources.files(__package__) / "tick.cpp").read_text(),
        ]
    )
