"""Replacing a file so that a kill, a power cut or a full disk leaves the old one or the new."""

import contextlib
import errno
import glob
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ppl_devices.checkpoint.errors import CheckpointAccessError, access_error

_ABANDONED_AFTER_SECONDS = 3600
_LONGEST_STEM = 40  # characters, so that the name of a partial file is never too long
_CANNOT_SYNC_FOLDERS = (errno.EINVAL, errno.ENOTSUP, errno.EACCES)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once all of it is on the disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise CheckpointAccessError(
            f"Cannot save to {path}, which is a folder or a device. Give the name of a file."
        )
    stem = f".{target.name[:_LONGEST_STEM]}."
    partial = target.with_name(f"{stem}{secrets.token_hex(6)}.partial")
    try:
        _remove_abandoned(target.parent, stem)
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        remedy = f"Create the folder {target.parent}" if is_missing else "Make room"
        raise access_error(
            error,
            f"Cannot save to {path}: {error.strerror or error}. Any earlier checkpoint there is "
            f"whole. {remedy}, or choose a place that you can write to.",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable, where the file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_FOLDERS:
            raise access_error(
                error,
                f"The checkpoint in {folder} was written, but may not survive a power cut: "
                f"{error.strerror or error}. Check the disk, and save again.",
            ) from error


def _remove_abandoned(folder: Path, stem: str) -> None:
    """A kill leaves a partial file behind. A recent one may be another process's work."""
    for partial in folder.glob(f"{glob.escape(stem)}*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()
