"""What can go wrong with a checkpoint."""

from ppl_devices.core.errors import PplDevicesError


class CheckpointError(PplDevicesError, ValueError):
    """A file is damaged, foreign or too new, or does not fit what it is meant for."""


class CheckpointAccessError(PplDevicesError, OSError):
    """The system would not let a checkpoint be read or written."""


class CheckpointNotFoundError(CheckpointAccessError, FileNotFoundError):
    """A checkpoint, or the folder for one, does not exist."""


def access_error(cause: OSError, message: str) -> CheckpointAccessError:
    """`message` as an error that keeps the `errno` of its cause."""
    is_missing = isinstance(cause, FileNotFoundError)
    error = (CheckpointNotFoundError if is_missing else CheckpointAccessError)(message)
    error.errno = cause.errno
    return error
