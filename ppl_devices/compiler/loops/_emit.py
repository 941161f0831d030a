"""From groups of statements to kernels."""

import itertools
from collections.abc import Hashable, Sequence

from torch import Tensor

from ppl_devices.compiler.loops._fusion import Axes, Group
from ppl_devices.compiler.loops.builder import Assignment, RoutineCall, TorchCall
from ppl_devices.compiler.loops.kernel import Buffer, Compute, Kernel, Load, Reduction, Store
from ppl_devices.compiler.loops.values import Address, Formula, Value, buffer_id

_SHORTEST_VECTOR = 8


def emit(groups: Sequence[Group], outputs: Sequence[Tensor]) -> list[Kernel | TorchCall]:
    """A value that only its own kernel uses stays in a register, and is never stored."""
    steps = [_step(group) for group in groups]
    read = {buffer_id(tensor) for tensor in outputs}
    for step in steps:
        if isinstance(step, Kernel):
            read.update(buffer.id for buffer in step.reads)
        else:
            read.update(map(buffer_id, step.inputs))
    kept: list[Kernel | TorchCall] = []
    for step in steps:
        if isinstance(step, TorchCall) or step.routine is not None:
            kept.append(step)
        elif stores := tuple(store for store in step.stores if store.buffer.id in read):
            kernel = step._replace(stores=stores)
            kept.append(kernel if kernel.kind == "scatter" else _arranged(kernel))
    return kept


def _step(group: Group) -> Kernel | TorchCall:
    first, body = group.statements[0], _Body()
    if isinstance(first, TorchCall):
        return first
    if isinstance(first, RoutineCall):
        shape = first.operands[0].shape
        dims = [dim for dim, size in enumerate(shape) if size != 1]
        loads = tuple(Load(_buffer(tensor, dims)) for tensor in first.operands)
        return Kernel(first.kind, tuple(shape[dim] for dim in dims), loads, routine=first.routine)
    if group.sizes is not None:
        for statement, axes in zip(group.statements, group.axes, strict=True):
            assert isinstance(statement, Assignment)
            body.add(statement, axes)
        return Kernel("map", group.sizes, tuple(body.values), body.stores)

    shape = first.target.shape
    body.add(first, Axes(list(range(len(shape))), []))
    kernel = Kernel("reduce", tuple(shape), tuple(body.values), body.stores)
    if first.bounds is None:
        return kernel
    sizes = (*shape[:-1], -(-shape[-1] // shape[0]))
    return kernel._replace(kind="scatter", axes=sizes, bounds=_buffer(first.bounds, None))


def _buffer(tensor: Tensor, dims: Sequence[int] | None) -> Buffer:
    strides = None if dims is None else tuple(map(tensor.stride, dims))
    return Buffer(buffer_id(tensor), int(tensor.storage_offset()), strides, tensor.dtype)


class _Body:
    """Numbers the values of a kernel, each once. Reading what was stored gives the stored value."""

    def __init__(self) -> None:
        self.values: list[Load | Compute] = []
        self._numbers: dict[Hashable, int] = {}
        self._stores: dict[Hashable, Store] = {}

    @property
    def stores(self) -> tuple[Store, ...]:
        return tuple(self._stores.values())

    def add(self, statement: Assignment, axes: Axes) -> None:
        target, value, reduction, _ = statement
        indices = list(itertools.product(*(range(target.shape[dim]) for dim in axes.unrolled)))
        terms: dict[Load, list[int]] = {}
        numbers = self._evaluate(value, axes, indices)
        for place, number in zip(_elements(target, axes, indices), numbers, strict=True):
            terms.setdefault(place, []).append(number)
        for place, numbers in terms.items():
            number = self._combine(numbers, reduction, place.buffer)
            is_total = 0 in (place.buffer.strides or ())
            self._stores[_identity(place)] = Store(*place, number, reduction if is_total else None)
            self._numbers[_identity(place)] = number

    def _evaluate(
        self, value: Value | Address, axes: Axes, indices: list[tuple[int, ...]]
    ) -> list[int]:
        """The number of `value` at each index of the unrolled axes."""
        if isinstance(value, Address):
            return [self._number(Load(_buffer(value.tensor, None)))] * len(indices)
        if not isinstance(value, Formula):
            return [self._number(load) for load in _elements(value, axes, indices)]
        operands = [self._evaluate(operand, axes, indices) for operand in value.operands]
        rows = zip(*operands, strict=True)
        return [self._number(Compute(value.template, row, value.dtype)) for row in rows]

    def _combine(self, numbers: list[int], reduction: Reduction | None, target: Buffer) -> int:
        """Reduces the values as a tree, so that the processor can overlap the operations."""
        if len(numbers) == 1:
            return numbers[0]
        assert reduction is not None
        middle = len(numbers) // 2
        left, right = (
            self._combine(half, reduction, target) for half in (numbers[:middle], numbers[middle:])
        )
        return self._number(Compute(reduction.name + "()({0}, {1})", (left, right), target.dtype))

    def _number(self, value: Load | Compute) -> int:
        key = _identity(value) if isinstance(value, Load) else value
        if key not in self._numbers:
            self._numbers[key] = len(self.values)
            self.values.append(value)
        return self._numbers[key]


def _elements(tensor: Tensor, axes: Axes, indices: list[tuple[int, ...]]) -> list[Load]:
    buffer, strides = _buffer(tensor, axes.looped), list(map(tensor.stride, axes.unrolled))
    return [Load(buffer, sum(map(int.__mul__, index, strides))) for index in indices]


def _identity(load: Load) -> Hashable:
    buffer = load.buffer
    return buffer.id, buffer.offset + load.shift, buffer.strides, buffer.dtype


def _arranged(kernel: Kernel) -> Kernel:
    """Merges the axes that can be, and puts last the one that is long and has no gaps."""
    if len(kernel.axes) < 2:
        return kernel
    buffers = [x for x in dict.fromkeys((*kernel.writes, *kernel.reads)) if x.strides is not None]
    axes: list[tuple[int, tuple[int, ...]]] = []  # a size, and a stride for each buffer
    for size, *strides in zip(kernel.axes, *(x.strides or () for x in buffers), strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            size *= axes.pop()[0]
        axes.append((size, tuple(strides)))

    def merit(index: int) -> tuple[int, int, int]:
        size, strides = axes[index]
        return min(size, _SHORTEST_VECTOR), -sum(stride > 1 for stride in strides), size

    axes.append(axes.pop(max(range(len(axes)), key=merit)))
    sizes, columns = zip(*axes, strict=True)
    new = dict(zip(buffers, zip(*columns, strict=True), strict=True))
    return kernel.with_buffers(lambda x: x._replace(strides=new.get(x)))._replace(axes=sizes)
