"""The folder into which a run saves as it goes, at a cost that does not grow with the run.

Each save adds a piece with what the growing tensors have gained, and then replaces the index,
which holds all the rest. Until then the earlier index and its pieces are whole.
"""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.checkpoint._atomic import sync_folder
from ppl_devices.checkpoint._lock import FileLock
from ppl_devices.checkpoint.errors import (
    CheckpointAccessError,
    CheckpointError,
    CheckpointNotFoundError,
    access_error,
)
from ppl_devices.checkpoint.file import Stored, checked_path, damaged, read_file, write_file

_INDEX, _PIECES = "index.safetensors", "piece-*.safetensors"
_Keys = tuple[str, ...]


@dataclass(frozen=True)
class Growing:
    """A tensor that only gains entries along `axis`. It must be reached through dicts alone."""

    tensor: Tensor
    axis: int


class _Written(NamedTuple):
    """What the index on the disk says of its pieces."""

    numbers: range = range(0)
    checksum: int = 0  # of the pieces' checksums
    growing: tuple[dict[str, Any], ...] = ()


def read_checkpoint(path: object) -> Stored:
    """What a file or a run's folder holds, verified, with CPU tensors."""
    place = checked_path(path)
    if place.is_dir():
        if not (place / _INDEX).exists():
            raise CheckpointNotFoundError(
                f"The folder {place} holds no checkpoint: it has no {_INDEX}. Give a file from "
                f"policy.save, or the folder that was passed as checkpoint=."
            )
        place = place / _INDEX
    stored, _ = read_file(place)
    if stored.kind == "piece":
        raise CheckpointError(f"{place} is one piece of a run. Load its folder, {place.parent}.")
    return _assembled(place, stored)[0] if stored.kind == "index" else stored


class Folder:
    """One run's folder. Hold it with `locked`, and `read` it before the first `save`."""

    def __init__(self, path: object) -> None:
        self.path = checked_path(path, "checkpoint").absolute()
        self._written = _Written()
        self._starts_over = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other processes and threads from saving into it."""
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointAccessError(
                f"checkpoint= takes a folder, and {self.path} is a file. Give another path. To "
                f"continue a run from policy.save, use policy.load."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock")
        except OSError as error:
            raise access_error(
                error,
                f"Cannot save into {self.path}: {error.strerror or error}. Give checkpoint= a "
                f"place that you can write to.",
            ) from error
        with contextlib.closing(lock):
            if not lock.take():
                raise CheckpointAccessError(
                    f"Another process or thread is saving into {self.path}. Wait for it, or give "
                    f"each run its own checkpoint=. Under torchrun, pass shard_chains= or "
                    f"shard_sites= to make the ranks one run."
                )
            sync_folder(self.path.parent)
            for partial in self.path.glob(".*.safetensors.*.partial"):
                if partial.name.startswith((".index.", ".piece-")):
                    partial.unlink(missing_ok=True)
            yield

    def read(self) -> Stored | None:
        """What was last saved, if anything was."""
        index = self.path / _INDEX
        if not index.exists():
            # One piece is what a kill during the first save leaves.
            if len(list(self.path.glob(_PIECES))) > 1:
                raise damaged(self.path, f"it has pieces of a run but no {_INDEX}")
            return None
        stored, self._written = _assembled(index, read_file(index)[0])
        return stored

    def start_over(self) -> None:
        """The growing tensors of the next save do not continue those saved so far."""
        self._starts_over = True

    def save(self, kind: str, content: object) -> None:
        found: dict[_Keys, Growing] = {}
        fixed = _without_growing(content, (), found)
        growing = tuple(_description(keys, each) for keys, each in found.items())
        before = old = self._written
        if self._starts_over or not _continues(old.growing, growing):
            old = _Written(range(old.numbers.stop, old.numbers.stop))
        lengths = [each["length"] for each in old.growing] or [0] * len(found)
        gained = [
            each.tensor.narrow(each.axis, length, each.tensor.shape[each.axis] - length)
            for each, length in zip(found.values(), lengths, strict=True)
        ]
        numbers, checksum = old.numbers, old.checksum
        if any(new.shape[each.axis] for new, each in zip(gained, found.values(), strict=True)):
            piece = write_file(_piece(self.path, numbers.stop), "piece", gained)
            numbers, checksum = range(numbers.start, numbers.stop + 1), _chained(checksum, piece)
        pieces = {"first": numbers.start, "count": len(numbers), "checksum": checksum}
        index = {"kind": kind, "content": fixed, "growing": list(growing), "pieces": pieces}
        try:
            write_file(self.path / _INDEX, "index", index)
        except BaseException:
            # The index may name the new piece after all, so that is never written again.
            self._written = before._replace(numbers=range(before.numbers.start, numbers.stop))
            self._starts_over = True
            raise
        self._written, self._starts_over = _Written(numbers, checksum, growing), False
        for number in range(before.numbers.start, numbers.start):
            _piece(self.path, number).unlink(missing_ok=True)


def _piece(folder: Path, number: int) -> Path:
    return folder / _PIECES.replace("*", f"{number:06d}")


def _chained(checksum: int, piece: str) -> int:
    return zlib.crc32(piece.encode(), checksum)


def _without_growing(content: object, keys: _Keys, found: dict[_Keys, Growing]) -> Any:
    if isinstance(content, Growing):
        found[keys] = content
        return None
    if isinstance(content, dict):
        return {key: _without_growing(item, (*keys, key), found) for key, item in content.items()}
    return content


def _description(keys: _Keys, growing: Growing) -> dict[str, Any]:
    tensor, axis = growing.tensor, growing.axis
    empty = tensor.new_empty(*tensor.shape[:axis], 0, *tensor.shape[axis + 1 :])
    return {"keys": list(keys), "axis": axis, "length": tensor.shape[axis], "empty": empty}


def _continues(before: tuple[dict[str, Any], ...], now: tuple[dict[str, Any], ...]) -> bool:
    def form(each: dict[str, Any]) -> tuple[Any, ...]:
        return each["keys"], each["axis"], each["empty"].shape, each["empty"].dtype

    return len(before) == len(now) and all(
        form(old) == form(new) and old["length"] <= new["length"]
        for old, new in zip(before, now, strict=True)
    )


def _assembled(path: Path, stored: Stored) -> tuple[Stored, _Written]:
    if stored.kind != "index":
        raise damaged(path, f"it holds a {stored.kind} and not a run's index")
    try:
        index, pieces = stored.content, stored.content["pieces"]
        numbers = range(pieces["first"], pieces["first"] + pieces["count"])
        parts, checksum = [[each["empty"]] for each in index["growing"]], 0
        for number in numbers:
            if not (piece_path := _piece(path.parent, number)).exists():
                raise damaged(path.parent, f"{piece_path.name} is missing")
            piece, piece_checksum = read_file(piece_path)
            checksum = _chained(checksum, piece_checksum)
            for earlier, gained in zip(parts, piece.content, strict=True):
                earlier.append(gained)
        if checksum != pieces["checksum"]:
            raise damaged(path.parent, "its pieces are not the ones that its index lists")
        for each in index["growing"]:
            holder = index["content"]
            for key in each["keys"][:-1]:
                holder = holder[key]
            holder[each["keys"][-1]] = torch.cat(parts.pop(0), each["axis"])
        written = _Written(numbers, checksum, tuple(index["growing"]))
        return Stored(index["kind"], index["content"]), written
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise damaged(path.parent, f"its index and pieces do not fit ({error})") from error
