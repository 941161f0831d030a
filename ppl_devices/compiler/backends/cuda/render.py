"""Kernels as CUDA, for one thread block or for a grid of them.

Every sum goes in an order that is fixed by the source, with no atomic operations.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from ppl_devices.compiler.backends.source import Body, Text, combined, start_of, total_type
from ppl_devices.compiler.loops.kernel import Buffer, Kernel, Store

WARP = 32
_FEWEST_LANES_TO_COALESCE = 8
_COST_OF_SHARING = 100  # operations that the barriers of a routine are worth


class Team(NamedTuple):
    """The threads that run a kernel for one row."""

    lanes: int
    blocks: int = 1

    @property
    def threads(self) -> int:
        return self.lanes * self.blocks

    @property
    def block(self) -> str:
        return "0" if self.blocks == 1 else "(int)blockIdx.y"


class _Access(NamedTuple):
    """A kernel's use of one place in memory."""

    dtype: torch.dtype
    writes: bool
    by_first_lane: bool  # and by no other

    def may_race(self, other: "_Access") -> bool:
        """One lane's accesses keep their order only if they have one type.

        A place is reused for other types, and NVRTC has no `-fno-strict-aliasing`.
        """
        is_ordered = self.by_first_lane and other.by_first_lane and self.dtype is other.dtype
        return (self.writes or other.writes) and not is_ordered


def render_stage(
    kernels: Sequence[Kernel], team: Team, place: Callable[[Buffer], Hashable]
) -> list[Text]:
    """With a barrier before each kernel that could race with one since the last barrier.

    Args:
        place: equal for buffers that share memory.
    """
    texts = []
    since_barrier: dict[Hashable, set[_Access]] = defaultdict(set)
    for kernel in kernels:
        is_alone = math.prod(kernel.axes) == 1 and not _is_shared(kernel, team)
        totals = {store.buffer for store in kernel.totals} if kernel.kind == "map" else set()
        accesses = [(x, _Access(x.dtype, False, is_alone)) for x in kernel.reads]
        accesses += [(x, _Access(x.dtype, True, is_alone)) for x in set(kernel.writes) - totals]
        text = _render(kernel, team)
        if any(new.may_race(old) for x, new in accesses for old in since_barrier[place(x)]):
            text = text._replace(code="SYNC();\n" + text.code)
            since_barrier.clear()
        if totals:  # They are combined across a barrier, and lane 0 then stores them.
            since_barrier.clear()
            accesses = [(x, _Access(x.dtype, True, True)) for x in totals]
        for buffer, access in accesses:
            since_barrier[place(buffer)].add(access)
        texts.append(text)
    return texts


def _render(kernel: Kernel, team: Team) -> Text:
    body, every = Body(kernel), range(len(kernel.axes))
    count = math.prod(kernel.axes)
    if kernel.kind in ("reduce", "scatter"):
        return body.text(_reduce(kernel, body, team))
    if _is_shared(kernel, team):
        head = _loop("int", "k", team.block, count, team.blocks)
        return body.text([head, *_indices(kernel, every, "k"), body.call("LANES", "LANE"), "}"])
    inside = body.inside if kernel.routine is None else [body.call("1", "0")]
    if count == 1:
        text = body.text(inside)
        return text._replace(code=f"if (LANE == 0) {{\n{text.code}\n}}")

    groups: dict[Hashable, list[Store]] = {}  # totals that are combined together
    for store in kernel.totals:
        groups.setdefault((store.reduction, store.buffer.dtype), []).append(store)
    starts, steps, ends, stores = [], [], [], []
    for number, group in enumerate(groups.values()):
        starts.append(
            f"{total_type(group[0])} totals{number}[] = {{{', '.join(map(start_of, group))}}};"
        )
        steps += [combined(store, f"totals{number}[{m}]") for m, store in enumerate(group)]
        ends.append(f"reduce_lanes<{_name(group[0])}>(totals{number});")
        stores += [f"{body.target(x)} = totals{number}[{m}];" for m, x in enumerate(group)]
    if stores:
        ends += ["if (LANE == 0) {", f"const int part = {team.block};", *stores, "}"]
    head = _loop(_index_type(kernel), "k", f"{team.block} * LANES + LANE", count, team.threads)
    loop = ["#pragma unroll 1", head, *_indices(kernel, every, "k"), *inside, *steps, "}"]
    return body.text([*starts, *loop, *ends])


def _reduce(kernel: Kernel, body: Body, team: Team) -> list[str]:
    """A group of neighbouring lanes makes each result, or each part of one."""
    (store,), kept, kind = kernel.stores, kernel.kept, _index_type(kernel)
    reduced = [axis for axis in range(len(kernel.axes)) if axis not in kept]
    results, group = math.prod(kernel.axes[axis] for axis in kept), group_size(kernel, team.threads)
    tasks = results * kernel.parts
    first, end = "0", str(math.prod(kernel.axes[axis] for axis in reduced))
    if kernel.bounds is not None:
        first, end = (f"{body.pointer(kernel.bounds)}[i0{step}]" for step in ("", " + 1"))
    return [
        "#pragma unroll 1",
        _loop(kind, "base", f"{team.block} * (LANES / {group})", tasks, team.threads // group),
        f"const {kind} task = base + LANE / {group};",
        f"const {kind} k = task % {results}, part = task / {results};",
        *_indices(kernel, kept, "k"),
        f"{total_type(store)} total[] = {{{start_of(store)}}};",
        f"if (task < {tasks}) {{",
        "#pragma unroll 4",
        _loop("auto", "r", f"{first} + part * {group} + LANE % {group}", end, kernel.parts * group),
        *_indices(kernel, reduced, "r"),
        *body.inside,
        combined(store, "total[0]"),
        "}}",
        f"reduce_group<{group}, {_name(store)}>(total);",
        f"if (task < {tasks} && LANE % {group} == 0) {body.target(store)} = total[0];",
        "}",
    ]


def group_size(kernel: Kernel, threads: int) -> int:
    """How many lanes share a result: enough to use all `threads`, and to read memory in runs."""
    results = math.prod(kernel.axes[axis] for axis in kernel.kept)
    terms = math.prod(kernel.axes) // results
    wanted = threads // (results * kernel.parts)
    if len(kernel.axes) - 1 not in kernel.kept:  # The terms of a result lie side by side.
        wanted = max(wanted, min(_FEWEST_LANES_TO_COALESCE, terms // 2))
    return 1 << max(1, min(WARP, terms, wanted)).bit_length() - 1


def _is_shared(kernel: Kernel, team: Team) -> bool:
    """Whether all lanes of a block should share each call of a routine, or take a call each."""
    if (routine := kernel.routine) is None:
        return False
    calls, lanes = math.prod(kernel.axes), min(routine.width, team.lanes)
    shared = math.ceil(calls / team.blocks) * (routine.work / lanes + _COST_OF_SHARING)
    return shared < math.ceil(calls / team.threads) * routine.work


def _loop(kind: str, counter: str, first: str, end: int | str, step: int) -> str:
    return f"for ({kind} {counter} = {first}; {counter} < {end}; {counter} += {step}) {{"


def _indices(kernel: Kernel, axes: Sequence[int], counter: str) -> list[str]:
    lines, inner = [], 1
    for axis in reversed(axes):
        remainder = "" if axis == axes[0] else f" % {kernel.axes[axis]}"
        lines.append(f"const auto i{axis} = {counter} / {inner}{remainder};")
        inner *= kernel.axes[axis]
    return lines


def _index_type(kernel: Kernel) -> str:
    """32 bits where they are enough, with room for a counter that has run past its end."""
    if kernel.kind == "scatter" and kernel.axes[1] > 1:
        return "i64"
    spans = [
        sum(map(math.prod, zip(kernel.axes, buffer.strides, strict=True)))
        for buffer in (*kernel.reads, *kernel.writes)
        if buffer.strides is not None
    ]
    return "int" if max(math.prod(kernel.axes), *spans) < 2**25 else "i64"


def _name(store: Store) -> str:
    assert store.reduction is not None
    return store.reduction.name
