"""The protocol in which rank 0 runs an algorithm, and every rank answers its requests.

If each rank ran the algorithm, ranks that round differently would sooner or later take different
branches, and then wait for each other in different collectives.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum, auto
from typing import Any, TypeVar

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.ranks.collectives import Ranks

T = TypeVar("T")
Handlers = Mapping[str, Callable[..., Any]]

MOST_INTEGERS = 8
_HEADER_LENGTH = 4 + MOST_INTEGERS  # The command, its handler, its rows, and how many integers.


class _Command(IntEnum):
    SUM = auto()
    GATHER = auto()
    STOP = auto()


def serve(ranks: Ranks, handlers: Handlers, task: Callable[["Leader"], T], *, like: Tensor) -> T:
    """Run `task` on rank 0 while the others answer it. All get the plain data that it returns.

    Args:
        handlers: what this rank does for each request. All ranks list the same names in one order.
        like: has the shape, dtype and device of the largest tensor that `Leader.sum` is to send.
    """
    channel = _Channel(ranks, like)
    if ranks.is_first:
        result = task(Leader(ranks, handlers, channel))
        channel.send(_Command.STOP)
        return ranks.from_first(result)
    by_index = list(handlers.values())
    while True:
        command, index, tensor, integers = channel.receive()
        if command is _Command.STOP:
            return ranks.from_first(None)
        if command is _Command.SUM:
            ranks.sum_to_first(by_index[index](tensor, *integers))
        else:
            ranks.gather(by_index[index](*ranks.from_first(None)))


class Leader:
    """Rank 0's way to call a handler on every rank, itself included."""

    def __init__(self, ranks: Ranks, handlers: Handlers, channel: "_Channel") -> None:
        self._ranks, self._handlers, self._channel = ranks, handlers, channel
        self._indices = {name: index for index, name in enumerate(handlers)}

    def sum(self, name: str, tensor: Tensor, *integers: int) -> Tensor:
        """The sum over ranks of `handler(tensor, *integers)`, which must return a new tensor.

        It costs one broadcast and one reduction. `tensor` may have fewer rows than `like`.
        """
        self._channel.send(_Command.SUM, self._indices[name], tensor, integers)
        return self._ranks.sum_to_first(self._handlers[name](tensor, *integers))

    def gather(self, name: str, *arguments: object) -> list[Any]:
        """Each rank's `handler(*arguments)`. Arguments and answers are plain data."""
        self._channel.send(_Command.GATHER, self._indices[name])
        return self._ranks.gather(self._handlers[name](*self._ranks.from_first(arguments)))


class _Channel:
    """One buffer holds a request's header and its tensor, so that one broadcast carries both."""

    def __init__(self, ranks: Ranks, like: Tensor) -> None:
        # The header is the bytes of its integers, as float32 could not hold their values.
        width = _HEADER_LENGTH * torch.int64.itemsize // like.element_size()
        self._ranks, self._buffer = ranks, like.new_zeros(width + like.numel())
        self._header, self._rows = self._buffer[:width], self._buffer[width:].view(like.shape)

    def send(
        self,
        command: _Command,
        index: int = 0,
        tensor: Tensor | None = None,
        integers: tuple[int, ...] = (),
    ) -> None:
        rows = 0 if tensor is None else len(tensor)
        fields = [command, index, rows, len(integers), *integers]
        header = torch.tensor(fields + [0] * (_HEADER_LENGTH - len(fields)), device=CPU)
        self._header.copy_(header.view(self._header.dtype))
        if tensor is not None:
            self._rows[:rows] = tensor.detach()
        self._ranks.broadcast(self._buffer)

    def receive(self) -> tuple[_Command, int, Tensor, list[int]]:
        self._ranks.broadcast(self._buffer)
        command, index, rows, count, *integers = self._header.to(CPU).view(torch.int64).tolist()
        return _Command(command), index, self._rows[:rows].clone(), integers[:count]
