"""A graph as our own kernels, with its memory. The C++ and CUDA back ends both build on this.

The graph is that of one row. Its kernels form stages, which each row passes through on its own, and
between the stages torch runs large products and rare operators for all rows in one call.
"""

import ctypes
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.backends.source import Place
from ppl_devices.compiler.errors import CompileError
from ppl_devices.compiler.loops.builder import TorchCall
from ppl_devices.compiler.loops.kernel import Buffer, Kernel
from ppl_devices.compiler.loops.lower import Lowered, lower
from ppl_devices.compiler.loops.memory_plan import Stage, aligned, plan_memory
from ppl_devices.compiler.loops.values import NoRule, buffer_id
from ppl_devices.compiler.trace.batch import batched
from ppl_devices.compiler.trace.record import Function
from ppl_devices.core.placement import CPU

_LARGEST_POOLED = 2**16  # bytes


class Launch(ctypes.Structure):
    """As in routines.hpp."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("memory", "rows", "row_bytes", "constants", "table", "repeats", "arguments")
    )


def lowered_for(job: Job) -> Lowered:
    try:
        with torch.no_grad():
            return lower(job.trace, job.rows)
    except NoRule:
        raise CompileError("a result has a dtype that cannot be compiled") from None


def stages_of(steps: Sequence[Stage | Kernel]) -> list[Stage]:
    """Consecutive kernels form a stage. The last is always one, as the epilogue runs with it."""
    stages: list[Stage] = []
    for are_kernels, group in itertools.groupby(steps, lambda step: isinstance(step, Kernel)):
        run: list = list(group)
        stages += [run] if are_kernels else run
    return stages if steps and isinstance(steps[-1], Kernel) else [*stages, []]


class NativeExecutable(ABC):
    """An `Executable` that can also `iterate`.

    Attributes:
        memory: (row, byte); it holds the inputs and the outputs.
        kernels: by the number of their stage.
        work: elementary operations a row, for one run and the epilogue.
        work_at_once: about as much as a call can do while Ctrl-C waits.
    """

    work_at_once: int

    def __init__(
        self, job: Job, lowered: Lowered, stages: Sequence[Stage], scratch_limit: float = math.inf
    ) -> None:
        self.device, self.rows = job.device, job.rows
        nbytes = {key: buffer.nbytes for key, buffer in lowered.buffers.items()}
        lasting = [buffer_id(tensor) for tensor in (*lowered.inputs, *lowered.outputs)]
        self.plan = plan_memory(stages, nbytes, lasting, scratch_limit)
        shape = (self.rows, self.plan.sizes["row"])
        self.memory = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        self.inputs, self.outputs = (
            [self._in_rows(x) if job.has_rows else self._in_rows(x)[0] for x in tensors]
            for tensors in (lowered.inputs, lowered.outputs)
        )
        self.kernels = {n: each for n, each in enumerate(stages) if not isinstance(each, TorchCall)}
        self._work = {n: sum(kernel.work for kernel in each) for n, each in self.kernels.items()}
        self._epilogue_work = job.epilogue.work if job.epilogue else 0
        self.work = sum(self._work.values()) + self._epilogue_work
        self._last = len(stages) - 1
        self._torch_steps = [
            self._torch_step(stage) if isinstance(stage, TorchCall) else None for stage in stages
        ]
        self._launches: dict[int, Launch] = {}
        self._held: list[Tensor] = []  # The launches and the tables hold their addresses.
        used = (x.id for each in self.kernels.values() for kernel in each for x in kernel.reads)
        self._place_constants({key: lowered.constants[key] for key in used if key not in nbytes})

    @abstractmethod
    def launch(self, number: int, launch: Launch, work: int) -> bool:
        """Run a stage. Returns false only if it is known that no row's epilogue has work left."""

    @property
    def is_one_stage(self) -> bool:
        """Whether each row can run at its own pace, many times in one launch."""
        return self._last == 0

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch.no_grad():
            for held, given in zip(self.inputs, inputs, strict=True):
                held.copy_(given)
            self.run()
            return [output.clone() for output in self.outputs]

    def run(self) -> None:
        self._run_stages(self._last + 1)

    def _run_stages(self, end: int) -> None:
        for number, step in enumerate(self._torch_steps[:end]):
            if step is not None:
                step()
            elif self.kernels[number]:
                self.launch(number, self._launches[number], self.rows * self._work[number])

    def iterate(self, count: int, arguments: Tensor | None = None) -> None:
        """Run `count` times; with `arguments` for the epilogue, followed by it each time."""
        last = Launch.from_buffer_copy(self._launches[self._last])
        last.repeats = count if self.is_one_stage else 1
        last.arguments = 0 if arguments is None else arguments.data_ptr()
        work = last.repeats * self.rows * (self._work[self._last] + self._epilogue_work)
        for _ in range(1 if self.is_one_stage else count):
            self._run_stages(self._last)
            if not self.launch(self._last, last, work):
                return

    def place(self, buffer: Buffer) -> Place:
        if buffer.id in self.plan.places:
            place = Place(*self.plan.places[buffer.id])
        else:
            place = self._constant_places[buffer.id]
        return place._replace(offset=place.offset + buffer.offset * buffer.dtype.itemsize)

    def set_table(self, number: int, table: list[int]) -> None:
        self._held.append(torch.tensor(table, dtype=torch.int64, device=self.device))
        addresses = (self._pool_of_constants.data_ptr(), self._held[-1].data_ptr())
        self._launches[number] = Launch(self.memory.data_ptr(), *self.memory.shape, *addresses, 1)

    def _place_constants(self, constants: dict[int, Tensor]) -> None:
        """Small ones are copied into a pool, where their offsets can be part of the source."""
        whole = {key: _all_bytes(tensor) for key, tensor in constants.items()}
        offsets, size = {}, 0
        for key, data in whole.items():
            if len(data) <= _LARGEST_POOLED:
                offsets[key] = aligned(size, len(data))
                size = offsets[key] + len(data)
        pool = torch.zeros(max(1, size), dtype=torch.uint8, device=CPU)
        for device in dict.fromkeys([CPU, self.device]):  # The host's parts travel in one copy.
            pool = pool.to(device)
            for key, offset in offsets.items():
                if whole[key].device == device:
                    pool[offset : offset + len(whole[key])] = whole[key]
        self._pool_of_constants = pool
        self._constant_places = {key: Place("constants", at) for key, at in offsets.items()}
        for key in whole.keys() - offsets.keys():
            self._held.append(whole[key].to(self.device))
            distance = self._held[-1].data_ptr() - pool.data_ptr()
            self._constant_places[key] = Place("constants", distance, is_stable=False)

    def _torch_step(self, call: TorchCall) -> Callable[[], None]:
        outputs = [self._in_rows(tensor) for tensor in call.outputs]
        if call.writes_rows:
            inputs = [self._in_rows(x) if x.is_meta else x[None] for x in call.inputs]
            return partial(call.function, *inputs, *outputs)
        function, fixed = call.function, [None if x.is_meta else x for x in call.inputs]
        inputs = [self._in_rows(x) for x in call.inputs if x.is_meta]

        def of_one_row(*tensors: Tensor) -> Sequence[Tensor]:
            given = iter(tensors)
            return function(*(next(given) if x is None else x for x in fixed))

        if self.rows == 1:
            return _copying(of_one_row, [x[0] for x in inputs], [x[0] for x in outputs])
        return _copying(_batched_at_first_call(of_one_row), inputs, outputs)

    def _in_rows(self, tensor: Tensor) -> Tensor:
        size, offset = tensor.itemsize, self.plan.places[buffer_id(tensor)][1]
        return self.memory.view(tensor.dtype).as_strided(
            (self.rows, *tensor.shape),
            (self.memory.shape[1] // size, *tensor.stride()),
            offset // size + tensor.storage_offset(),
        )


def _all_bytes(tensor: Tensor) -> Tensor:
    """Of its storage, of which it may be only a part."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.as_strided((count,), (1,), 0).view(torch.uint8)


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
