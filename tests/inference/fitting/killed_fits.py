"""Kills one fit again and again. Each attempt is forked, which spares it the imports."""

import json
import os
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import pyro
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader, TensorDataset

from tests.inference.fitting.support import COMPILED, X, Y, fit, regression

KILLS = 6


class Fuse(TensorDataset):
    """Lights a timer at one of its reads, so that a slow machine is killed as far in as any."""

    reads, delay = -1, 0.0

    def __getitem__(self, row):
        self.reads -= 1
        if self.reads == 0:
            threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return super().__getitem__(row)


def script(output, checkpoint=None, reads=-1, delay=0.0):
    data = Fuse(X, Y)
    data.reads, data.delay = reads, delay
    result = fit(
        COMPILED,
        regression,
        AutoNormal(regression),
        batches=DataLoader(data, 10, shuffle=True),
        optim=pyro.optim.ClippedAdam({"lr": 0.03, "lrd": 0.999}),
        steps=2000,
        seed=0,
        checkpoint=checkpoint,
        checkpoint_every=0,
    )
    params = {name: value.tolist() for name, value in result.params.items()}
    output.write_text(json.dumps([result.losses.tolist(), params, str(result.engine)]))


def forked(*arguments):
    if (child := os.fork()) == 0:
        try:
            script(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)


def main(folder):
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first one imports for seconds.
    moments, checkpoint, reached = random.Random(0), folder / "fit", []
    forked(folder / "uninterrupted")
    for _ in range(KILLS):
        forked(folder / "killed", checkpoint, moments.randint(1, 2500), moments.uniform(0, 0.04))
        if (checkpoint / "index.safetensors").exists():
            reached.append(len(COMPILED.load(checkpoint).losses))
    forked(folder / "restarted", checkpoint)
    ends = {name: (folder / name).read_text() for name in ("uninterrupted", "restarted")}
    print(json.dumps({"steps at kills": reached, **ends}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
