"""A progress bar that leaves the process as it found it."""

from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock


class _Bar(tqdm):
    """Even a disabled bar of tqdm's starts a thread, and fixes multiprocessing's start method."""

    monitor_interval = 0
    _lock = TqdmDefaultWriteLock.th_lock


def progress_bar(*, shown: bool, **options: object) -> tqdm:
    # It reads the clock at every update, as no thread will wake a bar that has slowed down.
    return _Bar(disable=not shown, miniters=0, **options)
