"""The processes that share one call, and what they can do together."""

import hashlib
import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ppl_devices.core.errors import DisagreementError, RankError, warnings_silenced
from ppl_devices.core.placement import CPU
from ppl_devices.core.plain import join, split
from ppl_devices.ranks._group import ProcessGroups, Start, find_heartbeat
from ppl_devices.ranks._liveness import Heartbeat

_LONGEST_MESSAGE = 4000


class Ranks:
    """One rank's view of all. Every rank must call the same methods in the same order.

    This class itself is a rank that is alone.
    """

    rank, size = 0, 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up `tensor` in place. Every rank gets the same bits."""
        return tensor

    def sum_to_first(self, tensor: Tensor) -> Tensor:
        """Add up `tensor` in place on rank 0. On the others it is spoiled."""
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with rank 0's."""
        return tensor

    def gather(self, data: object) -> list[Any]:
        """Each rank's plain data, with its tensors on the CPU unless this rank is alone."""
        return [data]

    def from_first(self, data: object) -> Any:
        """Rank 0's plain data: there `data` itself, elsewhere a copy on the CPU."""
        return data

    def require_same(self, what: str, data: object) -> None:
        """Raise on every rank unless all have equal plain data."""

    def check(self) -> None:
        """Raise if another rank has failed or died. Local and cheap: for long stretches of work."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on any rank inside is one on every rank, by the block's end."""
        yield


ALONE = Ranks()


@contextmanager
def join_ranks(device: torch.device, what: str, *, alone: bool = False) -> Iterator[Ranks]:
    """The ranks of the user's process group or of torchrun, or `ALONE`, for the call `what`.

    With `alone`, the call is not shared, and each process makes its own.
    """
    heartbeat = None if alone else find_heartbeat(what)
    if heartbeat is None:
        yield ALONE
        return
    group, failure = None, None
    try:
        heartbeat.meet()
        group = ProcessGroups(heartbeat)
        ranks = _Joined(heartbeat, group)
        with warnings_silenced(not ranks.is_first):
            ranks.require_same("which call to make", what)
            group.use_nccl(device, ranks.gather)
            yield ranks
        group.finish()
    except BaseException as error:
        failure = _describe(heartbeat.rank, error)
        raise
    finally:
        heartbeat.end_call(failure)
        if group is not None:
            group.close(is_clean=failure is None)


class _Joined(Ranks):
    def __init__(self, heartbeat: Heartbeat, group: ProcessGroups) -> None:
        self.rank, self.size = heartbeat.rank, heartbeat.size
        self._heartbeat, self._group = heartbeat, group
        self._open_blocks = 0
        self._heard: BaseException | None = None

    def sum(self, tensor: Tensor) -> Tensor:
        return self._run(lambda backend, staged: backend.allreduce([staged]), tensor)

    def sum_to_first(self, tensor: Tensor) -> Tensor:
        return self._run(lambda backend, staged: backend.reduce(staged, 0), tensor)

    def broadcast(self, tensor: Tensor) -> Tensor:
        return self._run(lambda backend, staged: backend.broadcast(staged, 0), tensor)

    def gather(self, data: object) -> list[Any]:
        packed = _pack(data)
        self._hear_of_failures()
        return [_unpack(each) for each in self._gather_bytes(packed)]

    def from_first(self, data: object) -> Any:
        packed = _pack(data) if self.is_first else b""
        length = int(self.broadcast(torch.tensor([len(packed)], device=CPU)))
        received = self.broadcast(_padded(packed, length))
        return data if self.is_first else _unpack(received.numpy().tobytes())

    def require_same(self, what: str, data: object) -> None:
        first, *others = self.gather(_entries(data, ""))
        for rank, other in enumerate(others, 1):
            differing = [k for k in first | other if first.get(k, [])[1:] != other.get(k, [])[1:]]
            if differing:
                key = differing[0]
                expected, found = (each.get(key, ["missing"])[0] for each in (first, other))
                raise DisagreementError(
                    f"The ranks disagree about {what}: {key or 'it'} is {expected} on rank 0 and "
                    f"{found} on rank {rank}. It must be the same on every rank."
                )

    def check(self) -> None:
        self._heartbeat.check()

    @contextmanager
    def together(self) -> Iterator[None]:
        self._hear_of_failures()
        self._open_blocks += 1
        try:
            yield
        except Exception as error:
            if not self._group.is_broken and error is not self._heard:
                self._heard = error
                self._gather_bytes(_describe(self.rank, error).encode(errors="replace"))
            raise
        else:
            self._hear_of_failures()
        finally:
            self._open_blocks -= 1

    def _hear_of_failures(self) -> None:
        """Inside `together`, a rank that has failed is already waiting at the block's end."""
        if self._open_blocks and (failure := next(filter(None, self._gather_bytes(b"")), None)):
            self._heard = RankError(failure.decode())
            raise self._heard

    def _run(self, start: Start, tensor: Tensor) -> Tensor:
        self._hear_of_failures()
        if tensor.numel():
            self._group.run(start, tensor)
        return tensor

    def _gather_bytes(self, own: bytes) -> list[bytes]:
        lengths = self._stacked(torch.tensor([len(own)], device=CPU)).flatten().tolist()
        if not any(lengths):
            return [b""] * self.size
        rows = self._stacked(_padded(own, max(lengths)))
        return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]

    def _stacked(self, own: Tensor) -> Tensor:
        rows = own.new_empty((self.size, *own.shape))
        self._group.run(lambda backend, staged: backend.allgather([list(rows)], [staged]), own)
        return rows


def _describe(rank: int, error: BaseException) -> str:
    if isinstance(error, RankError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return f"Rank {rank} was interrupted."
    return f"Rank {rank} failed with {type(error).__name__}: {error}"[:_LONGEST_MESSAGE]


def _pack(data: object) -> bytes:
    skeleton, tensors = split(data)
    text = json.dumps(skeleton).encode()
    own = {
        name: tensor.detach().to(CPU, memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    return text + b"\n" + (safetensors.torch.save(own) if own else b"")


def _unpack(packed: bytes) -> Any:
    text, _, tensors = packed.partition(b"\n")
    with CPU:
        return join(json.loads(text), safetensors.torch.load(tensors) if tensors else {})


def _padded(content: bytes, length: int) -> Tensor:
    return torch.frombuffer(bytearray(content.ljust(length, b"\0")), dtype=torch.uint8)


def _entries(data: object, path: str) -> dict[str, list[str]]:
    """By path, how to show each leaf of plain data and what to compare."""
    if isinstance(data, dict) and data:
        parts = [_entries(v, f"{path}[{k!r}]" if path else str(k)) for k, v in data.items()]
        return {key: entry for part in parts for key, entry in part.items()}
    digest = hashlib.sha256(_pack(data)).hexdigest()
    if isinstance(data, Tensor) and data.numel() > 4:
        return {path: [f"a tensor of shape {tuple(data.shape)} (checksum {digest[:8]})", digest]}
    shorten = reprlib.Repr()
    shorten.maxstring = shorten.maxother = 200
    shorten.maxlist = shorten.maxtuple = 20
    return {path: [shorten.repr(data.tolist() if isinstance(data, Tensor) else data), digest]}
