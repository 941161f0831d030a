"""Where the CUDA renderer puts a barrier between two kernels."""

import pytest
import torch

from ppl_devices.compiler.backends.cuda.render import Team, render_stage
from ppl_devices.compiler.loops.kernel import Buffer, Kernel, Load, Store


def copying(source, target, dtype=torch.float64, axes=()):
    read, written = (Buffer(x, 0, (1,) * len(axes), dtype) for x in (source, target))
    return Kernel("map", axes, (Load(read),), (Store(written, 0, 0),))


@pytest.mark.parametrize(
    ("first", "second", "has_barrier"),
    [
        (copying(0, 1, axes=(100,)), copying(0, 2, axes=(100,)), False),
        (copying(0, 1, axes=(100,)), copying(1, 2), True),
        (copying(0, 1), copying(2, 0, axes=(100,)), True),
        (copying(0, 1), copying(1, 0), False),
        # The compiler may assume that a double and an integer are never at one address.
        (copying(0, 1), copying(2, 0, torch.int64), True),
    ],
    ids=["two reads", "read after write", "write after read", "one lane", "one lane, two types"],
)
def test_a_barrier_parts_only_the_kernels_that_could_race(first, second, has_barrier):
    texts = render_stage([first, second], Team(64), lambda buffer: buffer.id)
    assert [text.code.startswith("SYNC();") for text in texts] == [False, has_barrier]
