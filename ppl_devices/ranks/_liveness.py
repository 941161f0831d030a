"""Knowing whether the other ranks are alive, and why they are not.

A collective cannot tell a slow rank from a dead one. So a thread of each rank keeps a record in
the rendezvous store fresh, and reads those of the others. Only that thread waits for the store,
whose machine may be the one that has vanished.
"""

import atexit
import contextlib
import json
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch.distributed as dist

from ppl_devices.core.errors import InvalidValueError, RankError, first_line

RANK_TIMEOUT, START_TIMEOUT = "PPL_DEVICES_RANK_TIMEOUT", "PPL_DEVICES_START_TIMEOUT"
_DEFAULT_SECONDS = {RANK_TIMEOUT: 60.0, START_TIMEOUT: 600.0}
_BEAT_SECONDS = 0.5
_MEETING_BEAT_SECONDS = 0.01
_FAILURES_KEPT = 4
_SPAWNING_SECONDS = 3  # By then, torchrun has started all of a machine's ranks.


def seconds_allowed(variable: str) -> float:
    text = os.environ.get(variable) or _DEFAULT_SECONDS[variable]
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 2 <= seconds <= 1e6:
        raise InvalidValueError(f"{variable} must be from 2 to 1000000 seconds; found {text!r}.")
    return seconds


class _Stopwatch:
    """Leaves out the time for which this process was itself held up, as in a suspended job."""

    def __init__(self) -> None:
        self.seconds, self._last = 0.0, time.monotonic()

    def advance(self) -> float:
        now = time.monotonic()
        self.seconds, self._last = self.seconds + min(now - self._last, 4 * _BEAT_SECONDS), now
        return self.seconds


class Heartbeat:
    """This rank's heartbeat, and what it knows of the others, over all calls of one script.

    Args:
        connect: gives a connection of our own to the store.
        beats_between_calls: whether the store outlives every rank, as torchrun's does.
    """

    def __init__(
        self, connect: Callable[[], Any], rank: int, size: int, *, beats_between_calls: bool
    ) -> None:
        self.rank, self.size, self.call = rank, size, 0
        self._others = [other for other in range(size) if other != rank]
        self._connect, self._beats_between_calls = connect, beats_between_calls
        self._token = uuid.uuid4().hex
        self._store: Any = None
        self._spare: Any = None
        # The last call's sockets: closed any sooner, they could cut off a rank's last collective.
        self.lingering: Any = None
        self._session: str | None = None
        self._own: dict[str, Any] = {"state": "resting", "call": 0, "failures": {}, "left": [0, 0]}
        self._records: dict[int, dict[str, Any]] = {}
        self._silences: dict[int, _Stopwatch] = {}
        self._beats, self._store_failure = 0, ""
        self._stall, self._stalled_at = _Stopwatch(), -1
        self._wake, self._beaten = threading.Event(), threading.Condition()
        self._thread = threading.Thread(target=self._run, name="ppl_devices ranks", daemon=True)
        atexit.register(self.close)

    def meet(self) -> None:
        """Begin the next call, and wait until every rank has."""
        self._timeout, self._start_timeout = map(seconds_allowed, (RANK_TIMEOUT, START_TIMEOUT))
        self.call, self._stalled_at = self.call + 1, -1
        self._tell(state="beating", call=self.call)
        if self._thread.ident is None:
            self._thread.start()
        waited = _Stopwatch()
        while self._is_meeting():
            self.check()
            late = [r for r in self._others if self._state(r) == "resting"]
            if waited.advance() > self._start_timeout and late:
                raise RankError(
                    f"{_named([0] if 0 in late else late)} did not make this call within "
                    f"{self._start_timeout:g} seconds. Every rank must make the same calls, in the "
                    f"same order. If it is only slow to start, raise {START_TIMEOUT}."
                )
            if waited.seconds > _SPAWNING_SECONDS and self._beats_between_calls and _one_has_left():
                raise RankError(
                    f"A rank on the machine of rank {self.rank} has exited without making this "
                    f"call. Every rank must make the same calls, in the same order."
                )
            time.sleep(min(_MEETING_BEAT_SECONDS + waited.seconds / 20, _BEAT_SECONDS))
            self._wake.set()
        self.lingering = None

    @contextlib.contextmanager
    def lend_store(self, name: str) -> Iterator[Any]:
        """A connection that may block, in which no earlier call or start of the job has a key.

        It is reused: the store looks up the name of each new client, which can take seconds.
        """
        store, self._spare = self._spare, None
        store = self._store.clone() if store is None else store
        yield dist.PrefixStore(f"{self._session}/call/{self.call}/{name}", store)
        self._spare = store

    def check(self, collectives: int = 0) -> None:
        """Raise if waiting for this call's collective of the given number would be in vain."""
        records = dict(self._records)
        for record in records.values():
            if failure := record["failures"].get(str(self.call)):
                raise RankError(failure)
        is_leaving = self._own["left"][0] == self.call
        for other, record in records.items():
            call, count = record["left"]
            is_waited_for = call == self.call and count < collectives and not is_leaving
            if is_waited_for or (call < self.call and record["state"] == "gone"):
                raise RankError(
                    f"Rank {other} has finished while rank {self.rank} still waits for it. Every "
                    f"rank must make the same calls, in the same order."
                )
        silent = [
            other
            for other in records
            if self._state(other) != "resting" and self._silences[other].seconds > self._timeout
        ]
        if silent:
            raise self._lost(f"{_named(silent)} gave no sign of life for {self._timeout:g} seconds")
        if self._stalled_at != self._beats:
            self._stall, self._stalled_at = _Stopwatch(), self._beats
        allowed = self._start_timeout if self.call == 1 and self._is_meeting() else self._timeout
        if self._stall.advance() > allowed or (self._store_failure and self._is_meeting()):
            found = self._store_failure or f"no answer for {allowed:g} seconds"
            raise self._lost(f"The machine of rank 0 cannot be reached ({found})")

    def refresh(self) -> None:
        """Write our record and read the others' now, unless the store is too slow."""
        with self._beaten:
            for _ in range(2):  # The beat under way may have begun before this call.
                self._wake.set()
                if not self._thread.is_alive() or not self._beaten.wait(4 * _BEAT_SECONDS):
                    return

    def leaving(self, collectives: int) -> None:
        self._tell(left=[self.call, collectives])

    def end_call(self, failure: str | None) -> None:
        if failure is not None:
            kept = list(self._own["failures"].items())[-_FAILURES_KEPT:]
            self._tell(failures=dict([*kept, (str(self.call), failure)]))
        if not self._beats_between_calls:
            self._tell(state="resting")
        if failure is not None or not self._beats_between_calls:
            self.refresh()

    def close(self) -> None:
        if self._thread.is_alive():
            self._tell(state="gone")
            self._thread.join(4 * _BEAT_SECONDS)
            self.lingering = None

    def _lost(self, found: str) -> RankError:
        return RankError(
            f"{found}, so its process or its machine has died. Start the job again: with "
            f"checkpoint= it goes on where it stopped. {RANK_TIMEOUT} sets the seconds allowed."
        )

    def _state(self, rank: int) -> str:
        return self._records.get(rank, {}).get("state", "resting")

    def _is_meeting(self) -> bool:
        return any(self._records.get(r, {}).get("call", 0) < self.call for r in self._others)

    def _tell(self, **changes: object) -> None:
        self._own = self._own | changes
        self._wake.set()

    def _run(self) -> None:
        try:
            store: Any = dist.PrefixStore("ppl_devices", self._connect())
            if self.rank == 0:
                self._session = self._token
            else:
                store.set(f"hello/{self.rank}", self._token)
            self._store, self._spare, is_done = store, store.clone(), False
            while not is_done:
                self._wake.clear()
                own = self._own
                is_done = own["state"] == "gone"
                if is_done and not self._beats_between_calls:
                    return  # The store may have ended with rank 0.
                self._beat(own)
                with self._beaten:
                    self._beats += 1
                    self._beaten.notify_all()
                if not is_done:
                    self._wake.wait(None if own["state"] == "resting" else _BEAT_SECONDS)
        except (RuntimeError, ValueError, OSError) as error:
            self._store_failure = first_line(error)

    def _beat(self, own: dict[str, Any]) -> None:
        store = self._store
        unknown = [other for other in self._others if other not in self._records]
        self._greet(unknown)
        if self._session is None:
            return
        store.set(self._key(self.rank), json.dumps(own | {"beat": self._beats}))
        known = [r for r in self._others if r not in unknown or store.check([self._key(r)])]
        texts = store.multi_get([self._key(other) for other in known]) if known else []
        for other, record in zip(known, map(json.loads, texts), strict=True):
            if record != self._records.get(other):
                self._silences[other], self._records[other] = _Stopwatch(), record
            self._silences[other].advance()

    def _greet(self, unknown: list[int]) -> None:
        """Agree on a new prefix for keys.

        After a restart the store still holds the last start's keys, and machines may count
        restarts differently. Only a living rank 0 can answer a token that has just been made.
        """
        store = self._store
        if self.rank == 0:
            for other in unknown:
                if store.check([f"hello/{other}"]):
                    store.set(f"welcome/{store.get(f'hello/{other}').decode()}", self._token)
        elif self._session is None and store.check([f"welcome/{self._token}"]):
            self._session = store.get(f"welcome/{self._token}").decode()

    def _key(self, rank: int) -> str:
        return f"{self._session}/rank/{rank}"


def _one_has_left() -> bool:
    """Of this machine's ranks. Torchrun itself ignores one that exits with status 0."""
    with contextlib.suppress(psutil.Error, KeyError, ValueError):
        agent = psutil.Process(os.getppid())
        if agent.name() == "pt_elastic":
            living = [each for each in agent.children() if each.status() != psutil.STATUS_ZOMBIE]
            return len(living) < int(os.environ["LOCAL_WORLD_SIZE"])
    return False


def _named(ranks: list[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
