import errno
import json
import os
import pickle
import signal
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_flatten

from ppl_devices import PplDevicesError
from ppl_devices.checkpoint import file as _file
from ppl_devices.checkpoint.file import write_file
from ppl_devices.checkpoint.folder import read_checkpoint

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128]
LAYOUTS = [
    lambda x: x,
    lambda x: x.movedim(0, -1),
    lambda x: x[::2],
    lambda x: x.expand(2, *x.shape),
]
tensors = st.builds(
    lambda shape, dtype, layout: layout((3 * torch.randn(shape)).to(dtype)),
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from(LAYOUTS),
) | st.just(torch.tensor(1.5))
keys = st.sampled_from(["a", "a/b", "b", "", "$tensor", "$dict", "__metadata__", "β"])
plain = st.recursive(
    tensors | st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def assert_same(found, expected):
    (ours, structure), (theirs, other) = tree_flatten(found), tree_flatten(expected)
    assert structure == other
    for one, two in zip(ours, theirs, strict=True):
        if isinstance(two, torch.Tensor):
            torch.testing.assert_close(one, two.cpu(), rtol=0, atol=0)
        else:
            assert repr(one) == repr(two)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "file.safetensors"
    write_file(path, "test", {"x": torch.arange(6.0).view(2, 3), "n": 7})
    return path


def assert_unchanged(path):
    assert_same(read_checkpoint(path).content, {"x": torch.arange(6.0).view(2, 3), "n": 7})


@pytest.mark.slow
@given(content=plain)
def test_plain_data_comes_back(content, path, monkeypatch):
    monkeypatch.setattr(_file, "_PIECE_BYTES", 24)
    write_file(path, "test", content)
    assert_same(read_checkpoint(path).content, content)


def test_a_tensor_in_two_places_is_stored_once(path):
    shared = torch.ones(3)
    write_file(path, "test", [shared, shared])
    one, two = read_checkpoint(path).content
    assert one is two and len(load_file(path)) == 1


def test_the_file_is_as_documented(path):
    with safe_open(path, "pt") as file:
        metadata, x = file.metadata(), file.get_tensor("x")
    assert json.loads(metadata["content"]) == {"x": {"$tensor": "x"}, "n": 7}
    described = f"test\n{metadata['content']}\nx\nF32\n2,3\n".encode()
    assert metadata == {
        "format": "ppl_devices",
        "format_version": "1",
        "kind": "test",
        "content": metadata["content"],
        "checksum": f"{zlib.crc32(described + x.numpy().tobytes()):08x}",
    }


@pytest.mark.slow
def test_no_changed_byte_and_no_truncation_goes_unnoticed(path):
    whole = path.read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]
        for at in range(len(whole))
        for bit in (1, 16)
    ]
    for damaged in [*flipped, *(whole[:end] for end in range(len(whole))), whole + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(PplDevicesError, match=r"corrupted|newer"):
            read_checkpoint(path)


def test_foreign_and_newer_files_are_named(path, tmp_path):
    with safe_open(path, "pt") as file:
        newer = {**file.metadata(), "format_version": "2"}

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for write, message in [
        (lambda: save_file({}, path, newer), "version 2, which is newer.*Upgrade"),
        (lambda: save_file({"x": torch.ones(1)}, path), "not a ppl_devices checkpoint"),
        (lambda: torch.save(Trap(), path), "pickle or a torch.save file"),
        (lambda: path.write_bytes(pickle.dumps(Trap())), "pickle or a torch.save file"),
        (lambda: path.write_text("mu,sigma\n1,2\n"), "not a ppl_devices checkpoint"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            read_checkpoint(path)
    assert not (tmp_path / "ran").exists()


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="Cannot read"):
        read_checkpoint(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        read_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match="Create the folder"):
        write_file(tmp_path / "absent" / "file", "test", 1)
    with pytest.raises(OSError, match="is a folder"):
        write_file(tmp_path, "test", 1)
    with pytest.raises(TypeError, match="path must be a string"):
        write_file({}, "test", 1)


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(PplDevicesError, match="earlier checkpoint there is whole") as caught:
            write_file(path, "test", torch.ones(100_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert list(path.parent.iterdir()) == [path]
    assert_unchanged(path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_the_earlier_file_and_its_remains_are_cleared_later(path):
    content = torch.ones(100)
    if (child := os.fork()) == 0:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        try:
            write_file(path, "test", content)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert_unchanged(path)
    (remains,) = path.parent.glob("*.partial")
    os.utime(remains, (0, 0))
    write_file(path, "test", 1)
    assert list(path.parent.iterdir()) == [path]


def test_the_data_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    write_file(path, "test", 1)
    assert events == [path.stat().st_ino, "rename", path.parent.stat().st_ino]


def test_a_link_and_the_permissions_survive(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    write_file(link, "test", 2)
    assert link.is_symlink() and read_checkpoint(path).content == 2
    assert path.stat().st_mode & 0o777 == 0o600


def test_what_is_not_plain_is_named_and_changes_nothing(path):
    for content in ({"a": [object()]}, {"a": [torch.eye(2).to_sparse()]}, {"a": [{1: 2}]}):
        with pytest.raises(TypeError, match="a/0 is a"):
            write_file(path, "test", content)
    assert_unchanged(path)


def test_tensors_go_from_the_device_to_the_host_whatever_is_active(path, policy, device):
    content = {"x": torch.randn(1500, 1000).to(device).T, "y": torch.ones(2)}
    with policy.activate():
        write_file(path, "test", content)
        found = read_checkpoint(path).content
    path.write_bytes(b"")
    assert_same(found, content)
