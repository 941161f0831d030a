import os
import shutil
import socket
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices import PplDevicesError
from ppl_devices.checkpoint.folder import Folder, Growing, read_checkpoint

pytestmark = pytest.mark.slow

DRAWS = torch.arange(4000.0).view(2, 1000, 2)


def save(folder, count, draws=DRAWS):
    folder.save("test", {"samples": {"x": Growing(draws[:, :count], 1)}, "count": count})


def assert_holds(path, count, draws=DRAWS):
    kind, content = read_checkpoint(path)
    assert (kind, content["count"]) == ("test", count)
    torch.testing.assert_close(content["samples"]["x"], draws[:, :count], rtol=0, atol=0)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=5))
def test_a_folder_holds_the_last_save_whoever_made_it(tmp_path_factory, saves):
    folder = Folder(tmp_path_factory.mktemp("run"))
    for count, is_new_process in saves:
        if is_new_process:
            folder = Folder(folder.path)
            folder.read()
        save(folder, count)
        assert_holds(folder.path, count)


def test_a_late_save_writes_no_more_than_an_early_one(tmp_path):
    folder, written, seen = Folder(tmp_path), [], {}
    for count in range(50, 1001, 50):
        save(folder, count)
        files = {file.name: file.stat() for file in tmp_path.iterdir()}
        now = {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in files.items()}
        written.append(sum(files[name].st_size for name in now if now[name] != seen.get(name)))
        seen = now
    assert written[-1] < 1.05 * written[0]


def test_starting_over_drops_the_old_pieces(tmp_path):
    folder = Folder(tmp_path)
    save(folder, 3)
    save(folder, 6)
    folder.start_over()
    save(folder, 7, -DRAWS)
    assert_holds(tmp_path, 7, -DRAWS)
    assert len(list(tmp_path.glob("piece*"))) == 1


@pytest.mark.parametrize("starts_over", [False, True])
@pytest.mark.parametrize("failing", range(4))
def test_a_save_that_fails_at_any_point_leaves_a_whole_one(
    tmp_path, monkeypatch, failing, starts_over
):
    folder, calls = Folder(tmp_path), []
    save(folder, 3)

    def fsync(_):
        calls.append(None)
        if len(calls) == failing + 1:
            raise OSError(28, "No space left on device")
        assert_holds(tmp_path, read_checkpoint(tmp_path).content["count"])

    monkeypatch.setattr(os, "fsync", fsync)
    if starts_over:
        folder.start_over()
    with pytest.raises(OSError, match="No space"):
        save(folder, 5)
    assert_holds(tmp_path, 5 if failing == 3 else 3)
    save(folder, 8)
    assert_holds(tmp_path, 8)


def test_a_missing_or_foreign_piece_is_an_error(tmp_path):
    for name, draws in (("ours", DRAWS), ("theirs", -DRAWS)):
        with (folder := Folder(tmp_path / name)).locked():
            for count in (2, 4, 6):
                save(folder, count, draws)
    piece = tmp_path / "ours" / "piece-000001.safetensors"
    assert_holds(piece.with_name("index.safetensors"), 6)
    with pytest.raises(PplDevicesError, match="Load its folder"):
        read_checkpoint(piece)
    shutil.copy(tmp_path / "theirs" / piece.name, piece)
    with pytest.raises(PplDevicesError, match="not the ones that its index lists"):
        read_checkpoint(piece.parent)
    piece.unlink()
    with pytest.raises(PplDevicesError, match=f"{piece.name} is missing"):
        read_checkpoint(piece.parent)
    piece.with_name("index.safetensors").unlink()
    with pytest.raises(PplDevicesError, match="but no index"):
        Folder(piece.parent).read()


def take_as_the_first_release_did(folder):
    os.lockf(os.open(folder / ".lock", os.O_RDWR), os.F_TLOCK, 0)


def take(folder):
    with Folder(folder).locked():
        pass


def is_refused_in_a_child(action, folder):
    if (child := os.fork()) == 0:
        try:
            action(folder)
        except OSError:
            os._exit(7)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.skipif(sys.platform != "linux", reason="needs F_OFD_SETLK")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_folder_stays_locked_when_it_is_copied(tmp_path):
    with Folder(folder := tmp_path / "run").locked():
        shutil.copytree(folder, tmp_path / "backup")
        with pytest.raises(PplDevicesError, match="Another process or thread"):
            take(folder)
        assert is_refused_in_a_child(take, folder)
        assert is_refused_in_a_child(take_as_the_first_release_did, folder)
    assert not is_refused_in_a_child(take, folder)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_lock(tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with Folder(tmp_path).locked():
            if (worker := os.fork()) == 0:
                theirs.send(b"!")
                theirs.recv(1)
                os._exit(0)
            ours.recv(1)
        try:
            assert not is_refused_in_a_child(take, tmp_path)
        finally:
            ours.send(b"!")
            os.waitpid(worker, 0)
