"""The source text that C++ and CUDA share: a kernel's arithmetic, and a stage of kernels."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

import torch

from ppl_devices.compiler.loops.kernel import Buffer, Kernel, Load, Store
from ppl_devices.compiler.loops.values import C_TYPES

_FEWEST_USES_TO_SHARE = 4


class Text(NamedTuple):
    """The code of a kernel, in which `p0`, `p1`... point to these buffers."""

    code: str
    pointers: list[Buffer]


class Place(NamedTuple):
    """Where a buffer is.

    Attributes:
        base: "row", "scratch" or "constants".
        is_stable: whether the offset is the same in every process, and so may be in the source.
    """

    base: str
    offset: int
    is_stable: bool = True


class Body:
    """The lines that compute a kernel's values, `v0`, `v1`..., at the index `i0`, `i1`...

    Attributes:
        before: those that do not depend on the index.
        inside: the others.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.before: list[str] = []
        self.inside: list[str] = []
        self._kernel = kernel
        self._pointers: dict[Buffer, str] = {}
        for number, value in enumerate(() if kernel.routine else kernel.values):
            if not isinstance(value, Load):
                kind = "bool" if value.dtype is torch.bool else C_TYPES[value.dtype]
                text = value.template.format(*(f"v{argument}" for argument in value.arguments))
                self.inside.append(f"const {kind} v{number} = {text};")
            elif (strides := value.buffer.strides) is None:
                self.before.append(f"const auto v{number} = {self.pointer(value.buffer)};")
            else:
                lines = self.inside if any(strides) else self.before
                lines.append(f"const auto v{number} = {self.element(*value)};")
        self.inside += [
            f"{self.target(store)} = v{store.value};"
            for store in kernel.stores
            if store.reduction is None
        ]

    def pointer(self, buffer: Buffer) -> str:
        return self._pointers.setdefault(buffer._replace(strides=None), f"p{len(self._pointers)}")

    def element(self, buffer: Buffer, shift: int | str = 0) -> str:
        terms = [f"i{axis} * {step}" for axis, step in enumerate(buffer.strides or ()) if step]
        return f"{self.pointer(buffer)}[{' + '.join([*terms, str(shift)])}]"

    def target(self, store: Store) -> str:
        is_partial = store.reduction is not None and self._kernel.parts > 1
        return self.element(store.buffer, "part" if is_partial else store.shift)

    def call(self, width: str, lane: str) -> str:
        """Of the kernel's routine, by `width` lanes."""
        routine = self._kernel.routine
        assert routine is not None
        parameters = [x if isinstance(x, str) else str(int(x)) for x in routine.parameters]
        pointers = [f"&{self.element(buffer)}" for buffer in self._kernel.reads]
        return f"{routine.name}<{', '.join([width, *parameters])}>({', '.join([lane, *pointers])});"

    def text(self, lines: Sequence[str]) -> Text:
        return Text("\n".join([*self.before, *lines]), list(self._pointers))


def total_type(store: Store) -> str:
    dtype = store.buffer.dtype
    if dtype.is_floating_point:
        return f"Wide<{C_TYPES[dtype]}>"
    return "int" if dtype is torch.bool else C_TYPES[dtype]


def start_of(store: Store) -> str:
    assert store.reduction is not None
    start = store.reduction.start
    return f"({total_type(store)})" + (
        "-" * (start < 0) + "INFINITE" if math.isinf(start) else str(start)
    )


def combined(store: Store, total: str) -> str:
    """The line that takes the store's value into `total`."""
    assert store.reduction is not None
    return f"{total} = {store.reduction.name}()({total}, v{store.value});"


@functools.cache
def shipped(name: str) -> str:
    """A source file of this folder."""
    return (resources.files(__package__) / name).read_text()


def stage_function(
    name: str, texts: Sequence[Text], place: Callable[[Buffer], Place]
) -> tuple[str, list[int]]:
    """A function that runs the kernels in order, and the table that it reads.

    Kernels that recur, as the steps of a Python loop do, are written once. The table has, for each
    run of one case, its number, its repeats and the offsets that differ between its uses.
    """
    cases: dict[tuple[Hashable, ...], list[list[Place]]] = defaultdict(list)
    first_use: dict[tuple[Hashable, ...], list[Text]] = {}
    order = []
    for chain in _chains(texts, place):
        key = tuple(link.key for link in chain)
        cases[key].append([each for link in chain for each in link.places])
        first_use.setdefault(key, [link.text for link in chain])
        order.append(key)

    lines, numbers, entries = [], {}, {}
    for number, (key, uses) in enumerate(cases.items()):
        varying = [
            index
            for index, column in enumerate(zip(*uses, strict=True))
            if not column[0].is_stable or len(set(column)) > 1
        ]
        lines += [
            f"case {number}: for (i64 n = *at++; n > 0; --n, at += {len(varying)}) {{",
            *_declared(first_use[key], uses[0], varying),
            "} break;",
        ]
        numbers[key] = number
        entries[key] = iter([[use[index].offset for index in varying] for use in uses])
    table = []
    for key, run in itertools.groupby(order):
        offsets = [next(entries[key]) for _ in run]
        table += [numbers[key], len(offsets), *itertools.chain(*offsets)]
    head = (
        f"ALWAYS_INLINE void {name}(char* UNALIASED row, char* UNALIASED scratch, "
        f"const char* __restrict__ constants, const i64* __restrict__ at) {{"
    )
    return "\n".join([head, "while (*at >= 0) switch (*at++) {", *lines, "}}"]), [*table, -1]


class _Link(NamedTuple):
    key: Hashable  # equal for kernels that share their code
    text: Text
    places: list[Place]


def _chains(texts: Sequence[Text], place: Callable[[Buffer], Place]) -> Iterator[list[_Link]]:
    """Splits the kernels wherever one is not always followed, and preceded, by the same other."""
    links = []
    for text in texts:
        places = [place(buffer) for buffer in text.pointers]
        kinds = tuple(
            (x.dtype, at.base, at.is_stable) for x, at in zip(text.pointers, places, strict=True)
        )
        links.append(_Link((text.code, kinds), text, places))
    uses = Counter(link.key for link in links)
    links = [
        link if uses[link.key] >= _FEWEST_USES_TO_SHARE else link._replace(key=index)
        for index, link in enumerate(links)
    ]
    after, before = defaultdict(set), defaultdict(set)
    for first, second in itertools.pairwise([None, *(link.key for link in links), None]):
        after[first].add(second)
        before[second].add(first)
    chain: list[_Link] = []
    for link in links:
        if chain and len(after[chain[-1].key]) + len(before[link.key]) > 2:
            yield chain
            chain = []
        chain.append(link)
    if chain:
        yield chain


def _declared(texts: Sequence[Text], places: Sequence[Place], varying: list[int]) -> Iterator[str]:
    """The kernels of a case, each with its pointers."""
    slots, numbered = {index: slot for slot, index in enumerate(varying)}, enumerate(places)
    for text in texts:
        yield "{"
        for number, (buffer, (index, at)) in enumerate(zip(text.pointers, numbered, strict=False)):
            kind = "const " * (at.base == "constants") + C_TYPES[buffer.dtype]
            offset = f"at[{slots[index]}]" if index in slots else at.offset
            yield f"{kind}* const p{number} = ({kind}*)({at.base} + {offset});"
        yield text.code + "\n}"
