"""`checkpoint=`: when a run saves, and how its ranks share one folder."""

import contextlib
import math
import time
from typing import Any

import torch

from ppl_devices.checkpoint.errors import CheckpointAccessError, CheckpointError
from ppl_devices.checkpoint.folder import Folder
from ppl_devices.core.checks import is_number
from ppl_devices.core.errors import InvalidValueError, warn
from ppl_devices.core.placement import CPU
from ppl_devices.ranks.collectives import Ranks


class Restart(contextlib.ExitStack):
    """A run's folder, if it has one. Only rank 0 touches it, so most methods are collectives.

    Attributes:
        saves: whether there is a folder.
        every: the seconds between two saves.
    """

    def __init__(self, path: object, every: object, ranks: Ranks) -> None:
        super().__init__()
        if not (is_number(every) and every >= 0):
            raise InvalidValueError(
                f"checkpoint_every must be a number of seconds, 0 or more; found {every!r}."
            )
        self._folder = None if path is None else Folder(path)
        self.saves, self.every = path is not None, math.inf if path is None else float(every)
        self._ranks, self._saved_at = ranks, time.monotonic()

    def __enter__(self) -> "Restart":
        self._ranks.require_same("whether there is a checkpoint", self.saves)
        try:
            with self._ranks.together():
                if self._folder is not None and self._ranks.is_first:
                    self.enter_context(self._folder.locked())
        except BaseException:
            self.close()
            raise
        return self

    def stored(self, kind: str) -> Any:
        """The content of the last save, or `None`."""
        if self._folder is None:
            return None
        stored = None
        with self._ranks.together():
            if self._ranks.is_first:
                stored = self._folder.read()
            if stored is not None and stored.kind != kind:
                raise self.refusal(f"holds a {stored.kind}, and this call makes a {kind}")
        return self._ranks.from_first(None if stored is None else stored.content)

    def refusal(self, why: str) -> CheckpointError:
        """`why` follows "The checkpoint ...". This one is not a collective."""
        assert self._folder is not None
        return CheckpointError(
            f"The checkpoint {self._folder.path} {why}. It is unchanged. Make the call as it was "
            f"first made, or start afresh: delete the folder, or give another checkpoint=."
        )

    def seconds_since_save(self) -> float:
        """By this rank's own clock."""
        return time.monotonic() - self._saved_at

    def is_due(self) -> bool:
        if not self.saves:
            return False
        is_due = self.seconds_since_save() >= self.every
        if self._ranks.size == 1:
            return is_due
        flag = torch.tensor([int(is_due)], device=CPU)
        self._ranks.broadcast(flag)
        return bool(flag)

    def save(
        self, kind: str, content: object, *, starting_over: bool = False, is_last: bool = False
    ) -> None:
        """If the last save fails it only warns: an error would lose the result."""
        if self._folder is None:
            return
        with self._ranks.together():
            if self._ranks.is_first:
                if starting_over:
                    self._folder.start_over()
                try:
                    self._folder.save(kind, content)
                except CheckpointAccessError as error:
                    if not is_last:
                        raise
                    warn(f"The result is returned, but its checkpoint is not up to date. {error}")
        self._saved_at = time.monotonic()
