"""Reading an iterable of minibatches epoch after epoch, in a way that a restart can repeat."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from ppl_devices.checkpoint.generators import decode_states, derived_states, encode_states
from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.random import host_states, random_states, set_host_states, set_random_states
from ppl_devices.transfer.activate import default_dtype

_MEMORYLESS_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)

Mark = dict[str, Any]


class Source:
    """The items, drawn under a random stream of their own.

    So a shuffle depends neither on how far ahead it is read, nor on the noise of the steps.

    Attributes:
        count: how many items have been read.
        start: from where all can be read again, if marks are kept.
    """

    def __init__(self, iterable: Iterable[object], device: torch.device, keeps_marks: bool) -> None:
        self.iterable, self.count = iterable, 0
        self._device, self._may_draw = device, type(iterable) not in (list, tuple)
        self._states = self._first_states = derived_states(device)
        self._default_dtype = torch.get_default_dtype()  # the caller's, and not the policy's
        self._generators = _generators_of(iterable)
        self._marks_epochs = keeps_marks and self._generators is not None
        self._marks = deque([self._mark()] if keeps_marks else [])
        self.start = self._marks[0] if keeps_marks else {}
        self._items = self._epochs()

    def read(self) -> Any:
        """Raises `StopIteration` if there are no more."""
        if not self._may_draw:
            return next(self._items)
        outer = random_states([self._device])
        try:
            set_random_states(self._states)
            with default_dtype(self._default_dtype):
                return next(self._items)
        finally:
            self._states = random_states([self._device])
            set_random_states(outer)

    def has_drawn(self) -> bool:
        return not all(map(torch.equal, self._states.values(), self._first_states.values()))

    def mark_before(self, count: int) -> Mark:
        """The last place, up to item `count`, from which to read again. Forgets earlier ones."""
        while len(self._marks) > 1 and self._marks[1]["count"] <= count:
            self._marks.popleft()
        return self._marks[0] if self._marks else {}

    def go_to(self, mark: Mark) -> None:
        self.count, self._marks = mark["count"], deque([mark])
        self._states = decode_states(mark["random"], self._device)
        self._first_states = self._first_states if self.count else self._states
        if mark["host"] is not None:
            set_host_states(mark["host"])
        for generator, state in zip(self._generators or (), mark["generators"], strict=False):
            generator.set_state(state)
        self._items = self._epochs()

    def _mark(self) -> Mark:
        states = random_states([self._device]) if self.count else self._states
        return {
            "count": self.count,
            "random": encode_states(states if self._may_draw else self._states),
            "host": host_states() if self._may_draw else None,
            "generators": [generator.get_state() for generator in self._generators or ()],
        }

    def _epochs(self) -> Iterator[Any]:
        for epoch in itertools.count():
            before = self.count
            if epoch and self._marks_epochs:
                self._marks.append(self._mark())
            for item in self.iterable:
                self.count += 1
                yield item
            if self.count == before:
                break
        if not self.count:
            raise InvalidValueError(
                f"batches gave nothing: this {type(self.iterable).__name__} is empty or used up. "
                "Pass one that has items. A DataLoader with drop_last=True needs at least one full "
                "batch."
            )


def _generators_of(iterable: Iterable[object]) -> list[torch.Generator] | None:
    """All that one epoch passes on to the next. `None` if there may be more."""
    if type(iterable) in (list, tuple):
        return []
    if type(iterable) is not data.DataLoader or iterable.persistent_workers:
        return None
    sampler: Any = iterable.sampler if iterable.batch_sampler is None else iterable.batch_sampler
    sampler = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    if type(sampler) not in _MEMORYLESS_SAMPLERS:
        return None
    generators = iterable.generator, getattr(sampler, "generator", None)
    return [generator for generator in generators if generator is not None]
