"""A lock on a file, which ends with the process that holds it.

On Linux it belongs to one opening of the file (`F_OFD_SETLK`). A plain POSIX lock is lost when the
process closes any descriptor of the file, as copying its folder does. Each kind excludes the other.
"""

import errno
import os
import struct
import sys
from pathlib import Path

_open_locks: set["FileLock"] = set()


class FileLock:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _open_locks.add(self)

    def take(self) -> bool:
        """False if another holds it. Where the file system has no locks, it counts as taken."""
        for attempt in (_lock_for_this_opening, _lock_for_this_process):
            try:
                attempt(self._descriptor)
                return True
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
        return True

    def close(self) -> None:
        if self in _open_locks:
            _open_locks.remove(self)
            os.close(self._descriptor)


def _lock_for_this_opening(descriptor: int) -> None:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "Only Linux has these locks.")
    import fcntl

    whole_file = struct.pack("hhqqi0q", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)  # a `struct flock`
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)


def _lock_for_this_process(descriptor: int) -> None:
    if hasattr(os, "lockf"):
        os.lockf(descriptor, os.F_TLOCK, 0)


def _close_inherited() -> None:
    """A forked child, such as a `DataLoader`'s worker, would keep the lock after the run ends."""
    for lock in list(_open_locks):
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
