"""Our calls of NCCL, which allows one rank a GPU."""

import pytest
import torch
import torch.distributed as dist

from ppl_devices.ranks._group import ProcessGroups
from ppl_devices.ranks._liveness import Heartbeat
from ppl_devices.ranks.collectives import _Joined


@pytest.mark.parametrize("is_clean", [True, False])
def test_a_lone_rank_runs_each_collective_and_closes(is_clean, device, keep_busy, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    heartbeat = Heartbeat(dist.HashStore().clone, 0, 1, beats_between_calls=False)
    heartbeat.meet()
    heartbeat.refresh()
    group = ProcessGroups(heartbeat)
    try:
        ranks = _Joined(heartbeat, group)
        group.use_nccl(device, ranks.gather)
        assert group._nccl_device == device
        values = torch.zeros(2, 3, dtype=torch.float64, device=device).T
        for count, collective in enumerate((ranks.sum, ranks.sum_to_first, ranks.broadcast), 1):
            keep_busy()
            assert collective(values.add_(1)).eq(count).all()
        assert ranks.sum(torch.ones(2)).tolist() == [1, 1]
        group.finish()
    finally:
        group.close(is_clean=is_clean)
        heartbeat.close()
