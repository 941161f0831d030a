"""The arguments of each step: the same every time, or with a minibatch from an iterable."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.calls import is_packed_sequence
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import Placement, check_dtype_fits
from ppl_devices.core.staging import copy_to
from ppl_devices.core.torch_private import tree_flatten, tree_unflatten
from ppl_devices.inference.fitting._source import Source
from ppl_devices.results.fit import Stop
from ppl_devices.transfer.tensor import as_tensor

_MOST_AHEAD = 64
_MOST_BYTES_AHEAD = 2**25

Watch = Callable[[], str | None]


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Batch:
    """One item of the iterable, as its tensors and all the rest.

    Attributes:
        tensors: on the device where they came.
        form: equal for batches that one graph serves. `None` if no graph can take this one.
        change: the path of something that the model reads, if fetching this batch changed it.
    """

    def __init__(self, item: object, placement: Placement) -> None:
        self.change: str | None = None
        self._placement = placement
        item = dict(item) if isinstance(item, Mapping) else item
        leaves, self._structure = tree_flatten(item, is_packed_sequence)
        self._leaves = [_own(leaf, placement) for leaf in leaves]
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        forms = tuple(map(_form, self._leaves))
        self.form: Hashable = None if None in forms else (self._structure, forms)

    def placed(self) -> list[Tensor]:
        """New tensors, so that a model that writes to its arguments can be run on them again."""
        at = self._placement
        for tensor in self.tensors:
            check_dtype_fits(at.dtype_for(tensor.dtype), at.device, "A tensor of a minibatch")
        return [copy_to(x, at.device, at.dtype_for(x.dtype)) for x in self.tensors]

    def item(self, tensors: Iterable[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._structure)

    def call(self, tensors: Iterable[Tensor], rest: Arguments) -> Arguments:
        """A dict gives keyword arguments. A tuple, a list or one item goes before the rest."""
        item = self.item(tensors)
        if isinstance(item, dict):
            return Arguments(rest.args, {**rest.kwargs, **item})
        is_several = isinstance(item, tuple | list) and not is_packed_sequence(item)
        return Arguments((*(item if is_several else [item]), *rest.args), rest.kwargs)


def _own(leaf: object, placement: Placement) -> Any:
    """A copy, since batches are read ahead and a loader may fill the same memory again."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return as_tensor(leaf, Placement(torch.device("cpu"), placement.dtype))
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _form(leaf: object) -> Hashable:
    if type(leaf) is Tensor:
        is_plain = leaf.layout is torch.strided and not (leaf.requires_grad or leaf.is_nested)
        return (leaf.shape, leaf.dtype) if is_plain else None
    return repr(leaf) if leaf is None or isinstance(leaf, Number | str | np.generic) else None


class Batches:
    """Goes through `source` again and again. With no source, every batch is empty.

    Args:
        watch: makes a test for changes to what the model reads. It is asked after each fetch.

    Attributes:
        first: the first batch, once it has been fetched.
    """

    def __init__(
        self, source: Source | None, options: RunOptions, watch: Callable[[], Watch | None]
    ) -> None:
        self.source, self.streams = source, source is not None
        self.first = None if self.streams else Batch((), options.placement)
        self._placement, self._watch = options.placement, watch
        self._room = min(_MOST_BYTES_AHEAD, (options.memory_limit or 4 * _MOST_BYTES_AHEAD) // 4)
        self._waiting = deque([self.first] if self.first else [])
        self._error: BaseException | None = None
        self._taken = 0

    def wait(self) -> Stop | None:
        """Fetch the next batch, or say why the fit must stop. An error is left for `next`."""
        if self._waiting or self._fetch(self._watch()):
            return None
        if self._error is None:
            return "batches"
        return "interrupt" if isinstance(self._error, KeyboardInterrupt) else None

    def next(self) -> Batch:
        """The batch of the next step, after `wait`."""
        if not self._waiting and self._error is not None:
            raise self._error
        return self._waiting[0]

    def alike(self, most: int) -> list[list[Tensor]]:
        """The tensors of up to `most` batches in a row that have the next one's form."""
        first = self._waiting[0]
        if not self.streams:
            return [first.tensors] * most
        size = max(1, sum(tensor.nbytes for tensor in first.tensors))
        found, watch = [first.tensors], functools.cache(self._watch)
        while len(found) < min(most, _MOST_AHEAD, self._room // size):
            if len(found) == len(self._waiting) and not self._fetch(watch()):
                break
            batch = self._waiting[len(found)]
            if batch.form != first.form or batch.change is not None:
                break
            found.append(batch.tensors)
        return found

    def advance(self, count: int) -> None:
        if self.source is not None:
            for _ in range(count):
                self._waiting.popleft()
            self._taken += count
            self.source.mark_before(self._taken)

    def position(self) -> dict[str, Any] | None:
        """Plain data: where to read again from, and what has been read ahead."""
        if self.source is None:
            return None
        changes = [batch.change for batch in self._waiting]
        return {"mark": self.source.mark_before(self._taken), "ahead": changes}

    def go_to(self, position: Mapping[str, Any], taken: int) -> bool:
        """Read up to `position`, so that the source has the effects it had. False if it ends."""
        assert self.source is not None
        if position["mark"]["count"]:
            self.source.go_to(position["mark"])
        self._waiting.clear()
        try:
            while self.source.count < taken:
                self.source.read()
        except StopIteration:
            return False
        self._taken = taken
        for change in position["ahead"]:
            if self._fetch(None):
                self._waiting[-1].change = change
        return True

    def _fetch(self, watch: Watch | None) -> bool:
        if self.source is None or self._error is not None:
            return False
        try:
            batch = Batch(self.source.read(), self._placement)
        except StopIteration:
            return False
        except (Exception, KeyboardInterrupt) as error:
            self._error = error  # raised once the batches before it have had their steps
            return False
        batch.change = watch() if watch else None
        self.first = self.first or batch
        self._waiting.append(batch)
        return True
