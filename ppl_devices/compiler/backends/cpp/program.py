"""A compiled graph, with memory for a fixed number of rows.

The graph is that of one row. Its loops form stages, which each row passes through on its own, and
between the stages torch runs large products and rare operators for all rows in one call.
"""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.backends.cpp.library import load_library
from ppl_devices.compiler.backends.cpp.source import libraries, source_for
from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.errors import CompileError
from ppl_devices.compiler.loops.builder import TorchCall
from ppl_devices.compiler.loops.loops import Loop
from ppl_devices.compiler.loops.lower import lower
from ppl_devices.compiler.loops.memory_plan import Region, plan_memory
from ppl_devices.compiler.loops.values import NoRule, storage_of
from ppl_devices.compiler.trace.batch import batched
from ppl_devices.compiler.trace.record import Function, Trace
from ppl_devices.core.placement import CPU

_LEAST_WORK_FOR_A_THREAD = 2**21  # elementary operations; about half a millisecond


class Stage(NamedTuple):
    table: Tensor  # see runtime.hpp
    work: int  # elementary operations a row


class Program:
    """Write to `inputs`, call `run`, and read `outputs`; or call it. One caller at a time.

    Attributes:
        inputs: the graph's inputs with a leading axis of rows, each row contiguous. They keep
            their values when the program runs.
        outputs: likewise. The next run overwrites them.
        only_stage: the whole program, if it never calls torch; C++ can then run it by itself.
    """

    def __init__(self, trace: Trace, rows: int = 1) -> None:
        try:
            with torch.no_grad():
                lowered = lower(trace)
        except NoRule:
            raise CompileError("a result has a dtype that cannot be compiled") from None
        self._plan, self.rows = plan_memory(lowered), rows
        self.row_bytes = self._plan.sizes[Region.ROW]
        self.memory = self._bytes(rows, self.row_bytes)
        threads = min(rows, torch.get_num_threads())
        self._scratch = self._bytes(threads, self._plan.sizes[Region.SCRATCH])
        self.inputs = [self._in_rows(tensor) for tensor in lowered.inputs]
        self.outputs = [self._in_rows(tensor) for tensor in lowered.outputs]

        self._constants: list[Tensor] = []  # The tables hold their addresses.
        self._steps: list[Callable[[], None]] = []
        numbers: dict[str, int] = {}
        stages = []
        for kind, steps in itertools.groupby(lowered.build.steps, type):
            group: list[Any] = list(steps)
            if kind is Loop:
                stages.append(self._stage(group, numbers))
                self._steps.append(self._stage_step(stages[-1]))
            else:
                self._steps += map(self._torch_step, group)
        self.only_stage = stages[0] if len(stages) == len(self._steps) == 1 else None
        self.run_stage = load_library(source_for(numbers), libraries()).run_stage
        self.run_stage.argtypes, self.run_stage.restype = [ctypes.c_int64] * 5, None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch.no_grad():
            for held, given in zip(self.inputs, inputs, strict=True):
                held.copy_(given)
            self.run()
            return [output.clone() for output in self.outputs]

    def run(self) -> None:
        for step in self._steps:
            step()

    def share_rows(self, task: Callable[[int, int, int], None], work: int) -> Callable[[], None]:
        """A function that calls `task(scratch, first_row, count)` so as to cover the rows.

        It uses as many of torch's threads as `work` operations a row are worth. No row's result
        depends on that number.
        """
        threads = max(1, min(len(self._scratch), work * self.rows // _LEAST_WORK_FOR_A_THREAD))
        edges = [self.rows * thread // threads for thread in range(threads + 1)]
        tasks = [
            partial(task, self._scratch[thread].data_ptr(), first, last - first)
            for thread, (first, last) in enumerate(itertools.pairwise(edges))
        ]

        def run_together() -> None:
            with ThreadPoolExecutor(threads - 1) as pool:
                others = [pool.submit(other) for other in tasks[1:]]
                tasks[0]()
                for other in others:
                    other.result()

        return tasks[0] if threads == 1 else run_together

    def _stage(self, loops: Sequence[Loop], numbers: dict[str, int]) -> Stage:
        table: list[Any] = []
        for loop in loops:
            table.append(numbers.setdefault(loop.text, len(numbers)))
            for tensor in loop.tensors:
                if (place := self._plan.places.get(storage_of(tensor))) is None:
                    self._constants.append(tensor)
                    table += (Region.CONSTANT, tensor.data_ptr())
                else:
                    table += (place[0], place[1] + tensor.storage_offset() * tensor.itemsize)
        work = sum(loop.work for loop in loops)
        return Stage(torch.tensor([*map(int, table), -1], device=CPU), work)

    def _stage_step(self, stage: Stage) -> Callable[[], None]:
        self._constants.append(stage.table)
        table, start, row_bytes = stage.table.data_ptr(), self.memory.data_ptr(), self.row_bytes
        this = weakref.proxy(self)  # A cycle would hold the memory until the next collection.

        def task(scratch: int, first: int, count: int) -> None:
            this.run_stage(table, scratch, start + first * row_bytes, row_bytes, count)

        return self.share_rows(task, stage.work)

    def _torch_step(self, call: TorchCall) -> Callable[[], None]:
        varies = [storage_of(tensor) in self._plan.places for tensor in call.inputs]
        inputs = [
            self._in_rows(x) for x, varying in zip(call.inputs, varies, strict=True) if varying
        ]
        outputs = [self._in_rows(tensor) for tensor in call.outputs]
        if call.writes_rows:
            return partial(call.function, *inputs, *outputs)
        function = call.function
        fixed = [None if varying else x for x, varying in zip(call.inputs, varies, strict=True)]

        def of_one_row(*tensors: Tensor) -> Sequence[Tensor]:
            given = iter(tensors)
            return function(*(next(given) if x is None else x for x in fixed))

        if self.rows == 1:
            return _copying(of_one_row, [x[0] for x in inputs], [x[0] for x in outputs])
        return _copying(_batched_at_first_call(of_one_row), inputs, outputs)

    def _in_rows(self, tensor: Tensor) -> Tensor:
        size, offset = tensor.itemsize, self._plan.places[storage_of(tensor)][1]
        return self.memory.view(tensor.dtype).as_strided(
            (self.rows, *tensor.shape),
            (self.row_bytes // size, *tensor.stride()),
            offset // size + tensor.storage_offset(),
        )

    @staticmethod
    def _bytes(rows: int, size: int) -> Tensor:
        return torch.zeros(rows, size, dtype=torch.uint8, device=CPU)


def _copying(function: Function, inputs: list[Tensor], outputs: list[Tensor]) -> Callable[[], None]:
    def step() -> None:
        # Some of torch's gradient kernels take it for granted that they get contiguous tensors.
        results = function(*(tensor.contiguous() for tensor in inputs))
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)

    return step


def _batched_at_first_call(function: Function) -> Function:
    """`vmap` costs more than most operators do. Recording needs real values, such as indices."""
    recorded: list[Function] = []

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        if not recorded:
            recorded.append(replay(batched(function, inputs)))
        return recorded[0](*inputs)

    return run
