"""One checkpoint file: safetensors, with plain data as JSON in its metadata.

docs/checkpoint-format.md describes it.
"""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ppl_devices.checkpoint._atomic import replacing
from ppl_devices.checkpoint.errors import CheckpointError, access_error
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.placement import CPU, dtype_name
from ppl_devices.core.plain import join, split
from ppl_devices.core.staging import placed_on
from ppl_devices.core.torch_private import DisableTorchFunction

FORMAT, VERSION = "ppl_devices", 1

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_PIECE_BYTES = 2**22
_LONGEST_HEADER = 100_000_000  # that safetensors will read
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class Stored(NamedTuple):
    """What a checkpoint holds: plain data, and what kind of object that describes."""

    kind: str
    content: Any


def checked_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UnsupportedTypeError(
            f"{name} must be a string or a pathlib.Path; found a {type(path).__name__}."
        )
    if not os.fspath(path):
        raise InvalidValueError(f"{name} is an empty string. Give a place on the disk.")
    return Path(path).expanduser()


def write_file(path: object, kind: str, content: object) -> str:
    """Replace `path`, atomically and durably. Gives the checksum.

    The library's own writer needs every tensor whole, contiguous and on the host at once.
    """
    target = checked_path(path)
    with DisableTorchFunction():
        document, tensors = split(content)
        text = json.dumps(document, allow_nan=False, separators=(",", ":"))
        names = _in_file_order(tensors)
        checksum = _Checksum(kind, text, tensors)
        header = _header(kind, text, tensors, str(checksum))
        with replacing(target) as file:
            file.write(header)
            for name in names:
                for piece in _pieces(tensors[name]):
                    checksum.add(piece)
                    file.write(piece.data)
            file.seek(0)
            file.write(_header(kind, text, tensors, str(checksum)))
    return str(checksum)


def read_file(path: Path) -> tuple[Stored, str]:
    """The verified content, with CPU tensors of its own, and the checksum."""
    try:
        with open(path, "rb") as file:
            start = file.read(9)
        with DisableTorchFunction():
            return _read(path, start)
    except OSError as error:
        raise access_error(
            error, f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from error


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} is truncated or corrupted: {how}. Nothing was loaded. Copy it "
        f"again from its source, or use an earlier one."
    )


def _read(path: Path, start: bytes) -> tuple[Stored, str]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            # Cloned, as they would otherwise be views of the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        if start[8:] == b"{" or (len(start) <= 8 and not start.startswith(_PICKLE_STARTS)):
            raise damaged(path, str(error)) from error
        raise _foreign(path, is_pickle=start.startswith(_PICKLE_STARTS)) from error
    try:
        kind, text = metadata["kind"], metadata["content"]
        checksum = _Checksum(kind, text, tensors)
        for name in _in_file_order(tensors):
            for piece in _pieces(tensors[name]):
                checksum.add(piece)
        if str(checksum) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        return Stored(kind, join(json.loads(text), tensors)), str(checksum)
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from error


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise _foreign(path, is_pickle=False)
    version = metadata.get("format_version", "")
    if not version.isdecimal() or int(version) < 1:
        raise damaged(path, f"its format version is {version!r}")
    if int(version) > VERSION:
        raise CheckpointError(
            f"{path} has checkpoint format version {version}, which is newer than the version "
            f"{VERSION} that this ppl_devices reads. Upgrade ppl_devices."
        )


def _foreign(path: Path, *, is_pickle: bool) -> CheckpointError:
    if is_pickle:
        return CheckpointError(
            f"{path} is not a ppl_devices checkpoint. It looks like a pickle or a torch.save file, "
            f"which can run code when opened. If you trust it, open it with the library that "
            f"wrote it, and write the object again with policy.save."
        )
    return CheckpointError(
        f"{path} is not a ppl_devices checkpoint, or its start is corrupted. policy.load opens "
        f"what policy.save or checkpoint= wrote."
    )


class _Checksum:
    """CRC-32 of the kind, the content, the tensors' descriptions, and then their bytes."""

    def __init__(self, kind: str, text: str, tensors: Mapping[str, Tensor]) -> None:
        lines = [kind, text]
        for name in _in_file_order(tensors):
            lines += [name, _code(name, tensors[name]), ",".join(map(str, tensors[name].shape))]
        self._value = zlib.crc32("".join(line + "\n" for line in lines).encode())

    def add(self, piece: np.ndarray) -> None:
        self._value = zlib.crc32(piece.data, self._value)

    def __str__(self) -> str:
        return f"{self._value:08x}"


def _in_file_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """Widest first, which keeps each tensor aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))


def _code(name: str, tensor: Tensor) -> str:
    if tensor.dtype not in _DTYPES:
        raise UnsupportedTypeError(
            f"{name} is {dtype_name(tensor.dtype)}, which a checkpoint cannot hold. Convert it."
        )
    return _DTYPES[tensor.dtype]


def _header(kind: str, text: str, tensors: Mapping[str, Tensor], checksum: str) -> bytes:
    metadata = {"format": FORMAT, "format_version": str(VERSION), "kind": kind}
    fields: dict[str, Any] = {"__metadata__": {**metadata, "checksum": checksum, "content": text}}
    end = 0
    for name in _in_file_order(tensors):
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.element_size()
        code = _code(name, tensor)
        fields[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _LONGEST_HEADER:
        raise InvalidValueError(
            "The object has over 100 MB of data outside tensors, more than a checkpoint can hold. "
            "Turn its long lists into tensors."
        )
    return len(header).to_bytes(8, "little") + header


def _pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    """A tensor's bytes in row-major order, a few megabytes at a time."""
    size = tensor.numel() * tensor.element_size()
    if size > _PIECE_BYTES:
        rows = _PIECE_BYTES // (size // len(tensor))
        for start in range(0, len(tensor), max(1, rows)):
            yield from _pieces(tensor[start : start + rows] if rows else tensor[start])
    elif size:
        flat = placed_on(tensor, CPU).resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
        yield flat.view(torch.uint8).numpy()
