"""`sample(..., checkpoint=)`. The truth is always the same call without a checkpoint."""

import contextlib
import errno
import itertools
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from ppl_devices.checkpoint.folder import Folder
from ppl_devices.models.batched import BatchedModel
from ppl_devices.nuts.block import BlockRun
from tests.inference.sampling.support import (
    COMPILED,
    Y,
    assert_same_draws,
    normal_mean,
    regression,
    sample,
    short_runs,
)

pytestmark = [pytest.mark.slow, short_runs]
BRIEF = {"warmup": 45, "draws": 12, "chains": 2, "max_depth": 3}


class Killed(BaseException):
    """Nothing in the package catches it, so nothing more is saved."""


@contextlib.contextmanager
def killed_after(saves):
    original, count = Folder.save, itertools.count(1)

    def save(*args):
        original(*args)
        if next(count) == saves:
            raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Folder, "save", save)
        yield


def cut_short(saves, policy, model, folder, **options):
    with killed_after(saves):
        sample(policy, model, Y, checkpoint=folder, checkpoint_every=0, **options)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def whole():
    return sample(COMPILED, regression, Y, **BRIEF)


@settings(max_examples=5)
@given(st.lists(st.integers(1, 28), min_size=2, max_size=2))
def test_a_run_stopped_anywhere_ends_as_if_it_never_was(tmp_path_factory, whole, stops):
    folder = tmp_path_factory.mktemp("run")
    for saves in stops:
        cut_short(saves, COMPILED, regression, folder, **BRIEF)
    so_far = COMPILED.load(folder)
    made = so_far.samples["sigma"].shape[1]
    assert made == max(0, sum(stops) - BRIEF["warmup"])
    assert_same_draws(sample(COMPILED, regression, Y, checkpoint=folder, **BRIEF), whole)
    options = {"model": regression, "args": (Y,), "progress": False}
    assert_same_draws(COMPILED.resume(so_far, extra_draws=12 - made, **options), whole)


def test_on_the_device_and_then_on_another(policy, device, tmp_path):
    options = {**BRIEF, "warmup": 22, "draws": 5}
    cut_short(4, policy, regression, tmp_path, **options)
    run = sample(policy, regression, Y, checkpoint=tmp_path, **options)
    assert run.engine.device == device
    assert_same_draws(run, sample(policy, regression, Y, **options))
    single = DevicePolicy("cpu", torch.float32)
    longer = sample(single, regression, Y, checkpoint=tmp_path, **{**options, "draws": 9})
    assert torch.equal(longer.samples["slope"][:, :5], run.samples["slope"].float())
    assert_same_draws(single.load(tmp_path), longer)


def test_a_finished_run_returns_without_sampling_and_can_be_extended(tmp_path, whole, monkeypatch):
    short = sample(COMPILED, regression, Y, checkpoint=tmp_path, **{**BRIEF, "draws": 7})
    with monkeypatch.context() as patch:
        patch.delattr(BlockRun, "run")
        again = sample(COMPILED, regression, Y, checkpoint=tmp_path, **{**BRIEF, "draws": 7})
    assert_same_draws(again, short)
    assert to_arviz(again).log_likelihood["y"].shape == (2, 7, 5)
    assert_same_draws(sample(COMPILED, regression, Y, checkpoint=str(tmp_path), **BRIEF), whole)


def test_without_a_seed_the_run_keeps_its_own(tmp_path, whole):
    cut_short(3, COMPILED, regression, tmp_path, **BRIEF)
    assert_same_draws(
        sample(COMPILED, regression, Y, checkpoint=tmp_path, seed=None, **BRIEF), whole
    )


def test_another_call_is_refused_and_the_folder_kept(tmp_path):
    cut_short(50, COMPILED, regression, tmp_path, **BRIEF)
    before = contents(tmp_path)
    for model, y, changes, message in [
        (regression, Y + 1e-3, {}, "model or its data has changed"),
        (normal_mean, Y, {}, "latent sites"),
        (regression, Y, {"seed": 1}, "seed=0, not 1"),
        (regression, Y, {"chains": 3}, "chains=2, not 3"),
        (regression, Y, {"warmup": 46}, "warmup=45, not 46"),
        (regression, Y, {"target_accept": 0.9}, "target_accept=0.8, not 0.9"),
        (regression, Y, {"draws": 4}, "has 5 draws a chain"),
    ]:
        with pytest.raises(PplDevicesError, match=f"{message}.*delete the folder"):
            sample(COMPILED, model, y, checkpoint=tmp_path, **{**BRIEF, **changes})
    assert contents(tmp_path) == before
    with pytest.warns(PplDevicesWarning, match="another init"):
        sample(COMPILED, regression, Y, checkpoint=tmp_path, init={"sigma": 9.0}, **BRIEF)


def test_rewritten_deterministic_sites_do_not_pass_for_the_stored_ones(tmp_path):
    def run(**sites):
        def model(y):
            normal_mean(y)
            for name, value in sites.items():
                pyro.deterministic(name, value)

        return sample(COMPILED, model, Y, checkpoint=tmp_path, **{**BRIEF, "warmup": 3})

    kept = {"flags": Y > 0, "count": torch.tensor(3), "odd": Y / 0 * Y.round(), "none": Y[:0]}
    run(fitted=Y, **kept)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The run has")
        run(fitted=Y, **kept)
    with pytest.warns(PplDevicesWarning, match='other values for "fitted", "new"\\.'):
        run(fitted=Y + 0.1, new=Y, **kept)
    with pytest.raises(PplDevicesError, match=r'"fitted" has shape \(1,\) in the model'):
        run(fitted=Y[:1], **kept)


def test_a_full_disk_stops_a_run_unless_it_has_finished(tmp_path, whole, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    cut_short(50, COMPILED, regression, tmp_path, **BRIEF)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr("ppl_devices.checkpoint.folder.sync_folder", lambda folder: None)
    with pytest.raises(OSError, match="No space left"):
        sample(COMPILED, regression, Y, checkpoint=tmp_path, checkpoint_every=0, **BRIEF)
    with pytest.warns(PplDevicesWarning, match="not up to date.*No space left"):
        assert_same_draws(sample(COMPILED, regression, Y, checkpoint=tmp_path, **BRIEF), whole)
    assert contents(tmp_path) == before


def test_bad_arguments_are_named_before_any_sampling(tmp_path, monkeypatch):
    monkeypatch.delattr(BatchedModel, "trace")
    (file := tmp_path / "file").write_text("mine")
    for options, message in [
        ({"checkpoint": file}, "takes a folder"),
        ({"checkpoint": file / "below"}, "Cannot save into"),
        ({"checkpoint": True}, "checkpoint must be a string"),
        ({"checkpoint": tmp_path, "checkpoint_every": -1}, "checkpoint_every"),
        ({"shard_chains": 2}, "shard_chains must be"),
        ({"shard_chains": True, "shard_sites": ["y"]}, "either the chains or the rows"),
        ({"shard_sites": ["why"]}, '"why"'),
    ]:
        with pytest.raises(PplDevicesError, match=message):
            sample(COMPILED, regression, Y, **options)
    assert file.read_text() == "mine"


def test_ctrl_c_saves(tmp_path, whole, monkeypatch):
    original, calls = BlockRun.advance, itertools.count()

    def advance(*args):
        if next(calls) == 8:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(BlockRun, "advance", advance)
    with pytest.warns(PplDevicesWarning, match="The same call continues it"):
        part = sample(COMPILED, regression, Y, checkpoint=tmp_path, **BRIEF)
    stored = COMPILED.load(tmp_path).state.chains
    assert stored.iteration[0] > 0 and torch.equal(stored.position, part.state.chains.position)
    assert_same_draws(sample(COMPILED, regression, Y, checkpoint=tmp_path, **BRIEF), whole)


@pytest.mark.parametrize("slows_down", [False, True])
def test_a_slow_model_is_saved_every_minute(tmp_path, monkeypatch, slows_down):
    """On a clock that each tick moves on by 0.1 s; or by 0.005 s at first, and then by that."""
    options = {"warmup": 150, "draws": 150, "chains": 3, "max_depth": 4}
    original, save, clock, saves = BlockRun.advance, Folder.save, [0.0], [0.0]

    def advance(block, ticks):
        clock[0] += ticks * (0.005 if slows_down and clock[0] < 6 else 0.1)
        return original(block, ticks)

    plain = sample(COMPILED, regression, Y, **options)
    monkeypatch.setattr(BlockRun, "advance", advance)
    monkeypatch.setattr(Folder, "save", lambda *args: (saves.append(clock[0]), save(*args)))
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    assert_same_draws(sample(COMPILED, regression, Y, checkpoint=tmp_path, **options), plain)
    gaps = torch.tensor(saves).diff()
    assert len(gaps) >= 3 and gaps.max() < 60 and gaps[:-1].min() >= 30


def test_the_saved_draws_of_an_unfaithful_graph_are_dropped(tmp_path, monkeypatch):
    options = {**BRIEF, "warmup": 3, "draws": 6}
    confirms = BatchedModel.confirms

    def fails_once_there_are_draws(model, points, log_density):
        is_late = len(list(tmp_path.glob("piece*"))) == 2
        return confirms(model, points, log_density + is_late)

    with monkeypatch.context() as patch, pytest.warns(PplDevicesWarning, match="runs eagerly"):
        patch.setattr(BatchedModel, "confirms", fails_once_there_are_draws)
        cut_short(6, COMPILED, regression, tmp_path, **options)
    assert COMPILED.load(tmp_path).samples["sigma"].shape == (2, 0)
    with pytest.warns(PplDevicesWarning, match="runs eagerly"):
        run = sample(COMPILED, regression, Y, checkpoint=tmp_path, **options)
    assert run.engine.kind == "eager" and run.samples["sigma"].shape == (2, 6)


SCRIPT = """
import json, os, random, signal, sys, time, warnings
import ppl_devices.inference.sampling.sample
from tests.inference.sampling.support import COMPILED, Y, regression, sample

KILLS = 6
warnings.simplefilter("ignore")
folder, options, pauses, ends = sys.argv[1], json.loads(sys.argv[2]), random.Random(0), []
sample(COMPILED, regression, Y, warmup=1, draws=1)  # The children then have nothing to import.

def saved():
    index = os.path.join(folder, "index.safetensors")
    return os.path.exists(index) and os.stat(index).st_mtime_ns

for start in range(KILLS + 1):
    if (child := os.fork()) == 0:
        every = 0 if start < KILLS else 30  # Saving after each draw, it is often killed in a save.
        sample(COMPILED, regression, Y, checkpoint=folder, checkpoint_every=every, **options)
        os._exit(0)
    if start < KILLS:
        for _ in range(pauses.randint(2, 12)):
            before, peek = saved(), os.WEXITED | os.WNOHANG | os.WNOWAIT
            while saved() == before and not os.waitid(os.P_PID, child, peek):
                time.sleep(0.001)
        time.sleep(pauses.uniform(0, 0.03))
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    ends.append((code, int(COMPILED.load(folder).state.chains.iteration[0])))
print(json.dumps(ends))
"""


def test_sigkill_at_random_moments_changes_no_draw(tmp_path):
    options = {"warmup": 40, "draws": 3000, "chains": 3}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path, json.dumps(options)],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    reached = [iteration for code, iteration in json.loads(done.stdout) if code]
    assert len(reached) == 6 and reached == sorted(set(reached))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert_same_draws(COMPILED.load(tmp_path), sample(COMPILED, regression, Y, **options))
    finally:
        torch.set_num_threads(threads)
