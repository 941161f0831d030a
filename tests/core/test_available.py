"""The host's free memory, read from control-group files like a container's."""

import pytest
import torch

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.core import available

VERSION_2 = {"memory.current": "900000", "memory.stat": "anon 1\ninactive_file 50000"}
VERSION_1 = {"memory.usage_in_bytes": "900000", "memory.stat": "total_inactive_file 50000"}


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/", "", VERSION_2 | {"memory.max": "1000000"}),
        ("0::/job/step", "job", VERSION_2 | {"memory.max": "1000000", "step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/a", "memory", VERSION_1 | {"memory.limit_in_bytes": "1000000"}),
    ],
    ids=["container", "limit on a parent", "version 1"],
)
def test_a_containers_limit_gives_an_error_not_a_kill(
    tmp_path, monkeypatch, membership, folder, files
):
    for name, text in files.items():
        (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / name).write_text(text + "\n")
    (tmp_path / "membership").write_text(membership + "\n")
    monkeypatch.setattr(available, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(available, "_OWN_CGROUPS", tmp_path / "membership")
    with pytest.raises(PplDevicesError, match=r"150,000 bytes.*container's memory limit"):
        DevicePolicy("cpu").pinv(torch.eye(200))
    tall = torch.ones(100_000, 1)
    assert DevicePolicy("cpu").lstsq(tall, 2 * tall).item() == pytest.approx(2)
