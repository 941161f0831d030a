"""The collectives, and what becomes of the other ranks when one fails."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from ppl_devices.core.errors import warn
from ppl_devices.ranks.collectives import ALONE, join_ranks
from ppl_devices.ranks.serve import serve
from tests.distributed.launch import die, launch

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TIMEOUT = 6  # A name lookup by torch's store can stall it for 5 seconds.


def joined():
    return join_ranks(CPU, "a test")


def on_tensors(place):
    found = []
    with join_ranks(place.device, "a test") as ranks:
        for device in (CPU, place.device):
            for collective in (ranks.sum, ranks.broadcast, ranks.sum_to_first):
                tensor = (torch.arange(6.0, device=device).reshape(2, 3) + place.rank).T
                collective(tensor)
                found.append(tensor.cpu())
    return found


def plain(rank):
    return {"rank": rank, "more": (None, math.inf, "é\n"), "rows": torch.arange(2 * rank) > 0}


def on_plain_data(place):
    with joined() as ranks:
        ranks.require_same("nothing", {"a": math.nan, "b": torch.ones(9, device=place.device)})
        warn("said once")
        return ranks.gather(plain(place.rank)), ranks.from_first([torch.tensor(place.rank + 5.0)])


def served(place):
    """The integer is one that float32 cannot hold."""
    like = torch.zeros(3, 2, dtype=torch.float32, device=place.device)
    handlers = {
        "scale": lambda rows, big: rows * (place.rank + big - 2**40),
        "greet": lambda word: f"{word} {place.rank}",
    }

    def task(leader):
        totals = [leader.sum("scale", like[:rows] + rows, 2**40 + 1) for rows in (3, 1, 0)]
        return [total.tolist() for total in totals], leader.gather("greet", "rank")

    with join_ranks(place.device, "a test") as ranks:
        return serve(ranks, handlers, task, like=like)


def disagreeing(place):
    with joined() as ranks:
        ranks.require_same("the options", {"seed": 1, "draws": 10 + (place.rank == 2)})


def different_calls(place):
    with join_ranks(CPU, "fit" if place.rank else "sample"):
        pass


def failing_together(place):
    with joined() as ranks:
        try:
            with ranks.together(), ranks.together():
                if place.rank == 1:
                    raise OSError("disk full")
                ranks.sum(torch.ones(100))
        except (OSError, PplDevicesError) as error:
            return str(error), ranks.sum(torch.ones(())).item()


def failing_alone(place):
    with joined() as ranks:
        if place.rank == 1:
            raise KeyError("no such column")
        ranks.sum(torch.ones(3))


def interrupted_while_waiting(place):
    with joined() as ranks:
        if place.rank == 0:
            threading.Timer(0.2, die, [signal.SIGINT]).start()
            ranks.sum(torch.ones(3))
        while True:
            ranks.check()
            time.sleep(0.05)


def leaving_early(place):
    with joined() as ranks:
        if place.rank:
            ranks.sum(torch.ones(3))


def slow(place):
    with joined() as ranks:
        time.sleep((TIMEOUT + 1) * (place.rank == 1))
        return ranks.sum(torch.ones(())).item()


def many_calls(place):
    held = []
    for _ in range(20):
        with joined():
            held.append(psutil.Process().num_fds())
    return held


def beside_the_users_group(place):
    was_initialized = dist.is_initialized()
    dist.init_process_group("gloo")
    total = torch.ones(())
    with joined() as ranks:
        dist.all_reduce(ranks.sum(total))
    with mock.patch.dict(os.environ):  # As if another launcher had started the ranks.
        del os.environ["WORLD_SIZE"]
        for _ in range(2):
            with joined() as ranks:
                ranks.sum(total)
    dist.destroy_process_group()
    return was_initialized, total.item()


def exiting_before(place):
    if place.rank == 2:
        os._exit(0)
    with joined():
        pass


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = [on_tensors, on_plain_data, disagreeing, different_calls, failing_together]
    cases += [failing_alone, interrupted_while_waiting, leaving_early, slow, beside_the_users_group]
    cases += [served, many_calls, exiting_before]
    env = {"PPL_DEVICES_RANK_TIMEOUT": str(TIMEOUT)}
    return launch(cases, tmp_path_factory.mktemp("ranks"), ranks=3, second_device=True, env=env)


def test_collectives_work_in_place_on_the_host_and_the_device(job):
    first = torch.arange(6.0).reshape(2, 3).T
    for rank, found in enumerate(job.values(on_tensors)):
        for total, copied, at_first in (found[:3], found[3:]):
            assert torch.equal(total, 3 * first + 3)
            assert torch.equal(copied, first)
            assert rank or torch.equal(at_first, total)


def test_plain_data_of_any_shape_reaches_every_rank(job):
    for gathered, from_first in job.values(on_plain_data):
        assert repr(gathered) == repr([plain(rank) for rank in range(3)])
        assert from_first == [5.0]


def test_all_ranks_answer_rank_0_and_get_its_result(job):
    totals = [[[18, 18]] * 3, [[6, 6]], []]
    assert job.values(served) == [(totals, ["rank 0", "rank 1", "rank 2"])] * 3


def test_only_rank_0_warns(job):
    assert [outcome.warnings for outcome in job.outcomes(on_plain_data)] == [["said once"], [], []]


def test_a_disagreement_is_named_on_every_rank(job):
    for message in job.errors(disagreeing):
        assert "the options: draws is 10 on rank 0 and 11 on rank 2" in message
    assert all("'sample' on rank 0 and 'fit'" in each for each in job.errors(different_calls))


def test_ranks_that_fail_together_can_go_on_together(job):
    told = ("Rank 1 failed with OSError: disk full", 3)
    assert job.values(failing_together) == [told, ("disk full", 3), told]


def test_an_error_that_a_script_catches_still_reaches_the_others(job):
    first, failed, last = job.outcomes(failing_alone)
    assert failed.error_types[0] == "KeyError"
    assert first.error == last.error == "Rank 1 failed with KeyError: 'no such column'"


def test_ctrl_c_ends_a_wait_and_the_other_ranks(job):
    first, *others = job.outcomes(interrupted_while_waiting)
    assert first.error_types[0] == "KeyboardInterrupt"
    assert [other.error for other in others] == ["Rank 0 was interrupted."] * 2


def test_a_rank_that_leaves_early_is_not_waited_for(job):
    assert all("Rank 0 has finished" in message for message in job.errors(leaving_early))


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun names its process only on Linux")
def test_a_rank_that_has_exited_with_status_0_is_not_waited_for(job):
    for outcome in job.outcomes(exiting_before)[:2]:
        assert "has exited without making this call" in outcome.error


def test_a_slow_rank_is_waited_for(job):
    assert job.values(slow) == [3, 3, 3]


def test_calls_leave_no_sockets_behind(job):
    assert all(min(held[-5:]) <= max(held[:5]) for held in job.values(many_calls))


def test_the_users_process_group_names_the_ranks_and_is_left_as_it_is(job):
    assert job.values(beside_the_users_group) == [(False, 81)] * 3


def test_the_ranks_exit_cleanly_and_quietly(job):
    assert (job.returncode, job.output) == (0, "")


def killed(place):
    """Only in the first start. Torchrun would end rank 0, but could not on another machine."""
    if place.restarts:
        return (place.folder / "told").read_text()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with joined() as ranks:
            if ranks.sum(torch.ones(())) and place.rank == 1:
                time.sleep(0.3)
                die()
            ranks.sum(torch.ones(3))
    except PplDevicesError as error:
        (place.folder / "told").write_text(str(error))
    raise SystemExit(1)


def restarted(place):
    with joined() as ranks:
        return place.restarts, ranks.sum(torch.ones(())).item()


def vanished(place):
    with joined() as ranks:
        other = ranks.gather(os.getpid())[1]
        if place.rank == 1:
            time.sleep(0.3)
            die(signal.SIGSTOP)
        # Rank 0 must get through its own exit with the other still stopped.
        subprocess.Popen(["sh", "-c", _KILL_AFTER.format(os.getpid(), other)])
        ranks.sum(torch.ones(3))


_KILL_AFTER = "while kill -0 {} 2>/dev/null; do sleep 0.1; done; kill -9 {}"


@pytest.fixture(scope="module")
def deaths(tmp_path_factory):
    env = {"PPL_DEVICES_RANK_TIMEOUT": str(TIMEOUT)}
    folder = tmp_path_factory.mktemp("deaths")
    return launch([killed, restarted, vanished], folder, restarts=1, env=env)


def test_a_killed_rank_fails_the_others(deaths):
    assert "Rank 0 lost its connection to another rank" in deaths.values(killed)[0]


def test_the_ranks_meet_again_after_a_restart(deaths):
    assert deaths.values(restarted) == [(1, 2), (1, 2)]


def test_a_vanished_rank_fails_the_others_who_can_then_exit(deaths):
    survivor, _ = deaths.outcomes(vanished)
    assert f"Rank 1 gave no sign of life for {TIMEOUT} seconds" in survivor.error
    assert "SIGABRT" not in deaths.output


def test_a_rank_that_never_comes_is_given_up(tmp_path, monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    launched = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    launched |= {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in (launched | {"PPL_DEVICES_START_TIMEOUT": "2"}).items():
        monkeypatch.setenv(name, value)
    heartbeats = {}
    monkeypatch.setattr("ppl_devices.ranks._group._heartbeats", heartbeats)
    with pytest.raises(PplDevicesError, match="Rank 1 did not make this call within 2"), joined():
        pass
    for heartbeat in heartbeats.values():
        heartbeat.close()


def test_a_plain_process_is_alone(monkeypatch):
    with joined() as ranks:
        assert ranks is ALONE
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.warns(PplDevicesWarning, match="runs alone"), joined():
        pass
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(PplDevicesError, match="Start the script with torchrun"), joined():
        pass


def test_auto_gives_each_rank_its_own_device(device, monkeypatch):
    count = torch.accelerator.device_count()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count))
    for rank in range(count):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert DevicePolicy("auto").device == torch.device(device.type, rank)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count + 1))
    monkeypatch.setenv("LOCAL_RANK", str(count))
    with pytest.raises(PplDevicesError, match=f"--nproc-per-node={count}"):
        DevicePolicy("auto")
    assert DevicePolicy(device).device == device


def test_auto_takes_the_one_gpu_that_a_virtual_local_rank_sees(device, monkeypatch):
    monkeypatch.setattr(torch.get_device_module(device), "device_count", lambda: 1)
    for name, value in {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(PplDevicesError, match="--nproc-per-node=1"):
        DevicePolicy("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert DevicePolicy("auto").device == device
