"""The process groups of one call, and waiting for their collectives without ever hanging.

They are ours alone, made on the job's store. So a failed call leaves nothing half-done in the
user's process group or in the next call's, and torch's global state is not touched.
"""

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, RankError, first_line, warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.torch_private import NCCL_TIMEOUT
from ppl_devices.ranks._liveness import START_TIMEOUT, Heartbeat, seconds_allowed

# Starts a collective on a process group's backend, and gives its `Work`.
Start = Callable[[Any, Tensor], Any]

_FOREVER = timedelta(days=20)  # In milliseconds, this still fits 32 bits.
_BETWEEN_CHECKS = timedelta(seconds=0.2)
_OTHER_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_heartbeats: dict[tuple[int, int, Any], Heartbeat] = {}


def find_heartbeat(what: str) -> Heartbeat | None:
    """For the user's process group or torchrun's ranks; `None` for a lone process."""
    has_group = dist.is_available() and dist.is_initialized()
    launched = _launched_as()
    rank, size = (dist.get_rank(), dist.get_world_size()) if has_group else launched or (0, 1)
    if size == 1:
        tasks = [name for name in _OTHER_LAUNCHERS if os.environ.get(name, "1") != "1"]
        if tasks and not has_group and "WORLD_SIZE" not in os.environ:
            warn(
                f"{what} runs alone, on this process's data only, although {tasks[0]} is "
                f"{os.environ[tasks[0]]}. To join the processes, start them with torchrun."
            )
        return None
    if not (dist.is_available() and dist.is_gloo_available()):
        raise RankError(f"{what} needs torch.distributed with gloo, which this torch lacks.")
    outlives = launched == (rank, size) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    group: Any = dist.group.WORLD if has_group and not outlives else None
    key = (rank, size, None if group is None else weakref.ref(group))
    if key not in _heartbeats:
        connect = _connect_to_launcher if group is None else group.get_group_store().clone
        _heartbeats[key] = Heartbeat(connect, rank, size, beats_between_calls=outlives)
    return _heartbeats[key]


def _launched_as() -> tuple[int, int] | None:
    if os.environ.get("WORLD_SIZE", "1") in ("", "1"):
        return None
    found = {key: os.environ.get(key, "") for key in ("RANK", "WORLD_SIZE", "MASTER_PORT")}
    is_whole = all(map(str.isdecimal, found.values())) and os.environ.get("MASTER_ADDR")
    if is_whole and int(found["RANK"]) < int(found["WORLD_SIZE"]):
        return int(found["RANK"]), int(found["WORLD_SIZE"])
    if dist.is_available() and dist.is_initialized():
        return None
    raise InvalidValueError(
        f"WORLD_SIZE is {found['WORLD_SIZE']!r}, but RANK, MASTER_ADDR and MASTER_PORT do not say "
        f"which rank this is and where the others are. Start the script with torchrun, or unset "
        f"WORLD_SIZE to run alone."
    )


def _connect_to_launcher() -> "dist.Store":
    timeout = timedelta(seconds=seconds_allowed(START_TIMEOUT))
    return next(dist.rendezvous("env://", timeout=timeout))[0]


class ProcessGroups:
    """Gloo for host tensors, NCCL for CUDA tensors, and the host for those of other devices."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat, self._count = heartbeat, 0
        self.is_broken = False
        self._nccl: Any = None
        self._nccl_device: torch.device | None = None
        self._gloo = self._connected(
            "gloo",
            lambda store: dist.ProcessGroupGloo(store, heartbeat.rank, heartbeat.size, _FOREVER),
        )

    def run(self, start: Start, tensor: Tensor) -> None:
        """Run a collective that changes `tensor` in place."""
        if self.is_broken:
            self._heartbeat.check()
            raise RankError("An earlier exchange between the ranks failed or was interrupted.")
        tensor = tensor.detach()
        is_direct = tensor.device == self._nccl_device
        staged = (tensor if is_direct else tensor.to(CPU)).contiguous()
        backend, work = self._nccl if is_direct else self._gloo, None
        self._count += 1
        try:
            work = start(backend, staged)
            (self._await_device if is_direct else self._await_host)(work)
        except BaseException:
            self.is_broken = True
            if not is_direct and (work is None or not work.is_completed()):
                _never_free((backend, work, staged))
            raise
        if staged is not tensor:
            tensor.copy_(staged)

    def use_nccl(self, device: torch.device, gather: Callable[[Any], list[Any]]) -> None:
        """Exchange the tensors of `device` directly, if each rank has a GPU of its own."""
        is_able = device.type == "cuda" and dist.is_nccl_available()
        gpus = gather(str(torch.cuda.get_device_properties(device).uuid) if is_able else None)
        if None in gpus or len(set(gpus)) < len(gpus):
            return
        problem = None
        try:
            self._nccl = self._connected("nccl", lambda store: self._tested_nccl(store, device))
        except RankError as error:
            self._heartbeat.check()
            problem = str(error.__cause__)
        if problem := next(filter(None, gather(problem)), None):
            warn(f"The ranks exchange tensors through the host, because NCCL failed: {problem}")
        else:
            self._nccl_device = device

    def finish(self) -> None:
        """Wait for the others, so that a call that fails anywhere returns nowhere."""
        self._heartbeat.leaving(self._count)
        self.run(lambda backend, _: backend.barrier(), torch.empty(0, device=CPU))

    def close(self, *, is_clean: bool) -> None:
        if self._nccl is not None:
            (self._nccl.shutdown if is_clean and self._nccl_device else self._nccl.abort)()
        self._heartbeat.lingering = self._gloo
        self.is_broken, self._gloo, self._nccl = True, None, None

    def _tested_nccl(self, store: "dist.Store", device: torch.device) -> Any:
        heartbeat, options = self._heartbeat, dist.ProcessGroupNCCL.Options()
        setattr(options, NCCL_TIMEOUT, _FOREVER)
        with torch.cuda.device(device):
            nccl: Any = dist.ProcessGroupNCCL(store, heartbeat.rank, heartbeat.size, options)
            ones = torch.ones(1, device=device)
            nccl.allreduce([ones]).wait()
            if ones.item() != heartbeat.size:
                raise RuntimeError(f"{heartbeat.size} ones add up to {ones.item()}")
        return nccl

    def _connected(self, name: str, connect: Callable[[Any], Any]) -> Any:
        """Connecting cannot be cancelled, so it is left to a thread that we can walk away from."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                with self._heartbeat.lend_store(name) as store:
                    store.set_timeout(_FOREVER)
                    backend = connect(store)
                future.set_result(backend)
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="ppl_devices connect", daemon=True).start()
        while not wait([future], _BETWEEN_CHECKS.total_seconds()).done:
            self._heartbeat.check()
        if (error := future.exception()) is not None:
            raise self._explained(error, "could not connect to") from error
        return future.result()

    def _await_host(self, work: "dist.Work") -> None:
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):
                work.wait(_BETWEEN_CHECKS)  # Running out of time leaves the collective going.
            if not work.is_completed():
                self._heartbeat.check(self._count)
        try:
            work.wait()
        except RuntimeError as error:
            raise self._explained(error, "lost its connection to") from error

    def _await_device(self, work: "dist.Work") -> None:
        # `wait` only orders the stream: the host would hang later, when it reads a result.
        try:
            while not work.is_completed():
                self._heartbeat.check(self._count)
            work.wait()
        except dist.DistError as error:
            raise self._explained(error, "lost its connection to") from error

    def _explained(self, error: BaseException, what_happened: str) -> RankError:
        self._heartbeat.refresh()
        self._heartbeat.check()
        return RankError(
            f"Rank {self._heartbeat.rank} {what_happened} another rank, whose process or machine "
            f"has probably died. Start the job again: with checkpoint= it goes on where it "
            f"stopped. ({first_line(error)})"
        )


def _never_free(objects: object) -> None:
    """Gloo's destructor waits for a collective under way, which would hang the exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))
