"""Kernels: the loops that every back end renders.

A kernel has shapes and strides but no addresses, so the steps of a Python loop give kernels with
the same text, which is compiled once.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

MOST_TOTALS = 40  # in one kernel


class Reduction(NamedTuple):
    """A way to combine values."""

    name: str  # of its function object in routines.hpp
    start: float
    operator: str | None = None  # OpenMP's, if it has one that treats NaN as torch does


SUM = Reduction("Sum", 0, "+")
PRODUCT = Reduction("Product", 1, "*")
MAXIMUM = Reduction("Maximum", -math.inf)
MINIMUM = Reduction("Minimum", math.inf)
ANY = Reduction("Any", 0, "|")
ALL = Reduction("All", 1, "&")


class Buffer(NamedTuple):
    """A view of the memory called `id`, in elements. The memory plan says where that is.

    Attributes:
        strides: one for each axis of the kernel, or `None` if it is taken whole, as a pointer.
    """

    id: int
    offset: int
    strides: tuple[int, ...] | None
    dtype: torch.dtype


class Load(NamedTuple):
    """The element of `buffer` at the kernel's index, or the one `shift` places on."""

    buffer: Buffer
    shift: int = 0


class Compute(NamedTuple):
    """A C++ expression, in which `{0}`, `{1}`... stand for the values numbered in `arguments`."""

    template: str
    arguments: tuple[int, ...]
    dtype: torch.dtype


class Store(NamedTuple):
    """Writes a value, or with a `reduction` combines it along the axes where `buffer` stays put."""

    buffer: Buffer
    shift: int
    value: int
    reduction: Reduction | None = None


class Routine(NamedTuple):
    """A function template of routines.hpp, which takes a pointer to each value that is loaded."""

    name: str
    parameters: tuple[int | str, ...]
    written: int  # It writes through this many of the first pointers.
    width: int  # how many lanes it can keep busy
    work: int


class Kernel(NamedTuple):
    """At each index of `axes`, computes `values` in order and then makes `stores`.

    Attributes:
        kind: one of
            "map": its stores are elementwise, or are totals over all the axes;
            "reduce": its one store keeps some axes and reduces the others;
            "scatter": a sum by segment. The last axis is reduced, between the two positions that
                `bounds` has for the index on the first; `axes` gives its average length;
            "scan" and "routine": calls `routine` at each index.
        parts: if above 1, that many partial results lie side by side where each total would be.
    """

    kind: Literal["map", "reduce", "scatter", "scan", "routine"]
    axes: tuple[int, ...]
    values: tuple[Load | Compute, ...]
    stores: tuple[Store, ...] = ()
    bounds: Buffer | None = None
    routine: Routine | None = None
    parts: int = 1

    @property
    def reads(self) -> list[Buffer]:
        loaded = [value.buffer for value in self.values if isinstance(value, Load)]
        return loaded if self.bounds is None else [*loaded, self.bounds]

    @property
    def writes(self) -> list[Buffer]:
        if self.routine is not None:
            return self.reads[: self.routine.written]
        return [store.buffer for store in self.stores]

    @property
    def totals(self) -> list[Store]:
        return [store for store in self.stores if store.reduction is not None]

    @property
    def kept(self) -> list[int]:
        """The axes along which the result of a "reduce" or a "scatter" varies."""
        return [axis for axis, stride in enumerate(self.stores[0].buffer.strides or ()) if stride]

    @property
    def work(self) -> int:
        """Roughly, in elementary operations."""
        each = self.routine.work if self.routine else len(self.values) + len(self.stores)
        return math.prod(self.axes) * each

    def with_buffers(self, change: Callable[[Buffer], Buffer]) -> "Kernel":
        return self._replace(
            values=tuple(
                Load(change(value.buffer), value.shift) if isinstance(value, Load) else value
                for value in self.values
            ),
            stores=tuple(store._replace(buffer=change(store.buffer)) for store in self.stores),
        )
