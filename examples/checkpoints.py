"""Sample with a checkpoint, and carry on from a file on another device.

Stop it at any moment and run it again: it picks up where it was, and ends with the same draws.

    python examples/checkpoints.py
"""

from pathlib import Path

import arviz as az

from ppl_devices import DevicePolicy, to_arviz
from problems import posteriors

model, data, _ = posteriors.load("kid_score")
output = Path("output")
output.mkdir(exist_ok=True)

# On the cluster. The folder is written as the run goes, warm-up included.
cluster = DevicePolicy("auto")
run = cluster.sample(model, data, warmup=200, draws=200, seed=0, checkpoint=output / "kid_score")
cluster.save(run, output / "kid_score.safetensors")

# On a laptop. The file holds no code and no data, so give the model again.
laptop = DevicePolicy("cpu")
loaded = laptop.load(output / "kid_score.safetensors")
longer = laptop.resume(loaded, extra_draws=800, model=model, args=data)
print(longer)
print(az.summary(to_arviz(longer)))
