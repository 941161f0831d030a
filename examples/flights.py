"""Which airlines run late, once the route, the plane, the service and the hour are allowed for?

327,346 flights from New York in 2013, with 29,414 crossed effects and an unknown scale for each of
the five factors. It takes about a minute on one core.

    python examples/flights.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

from ppl_devices import DevicePolicy
from problems import sparse

CARRIERS = np.array(
    ["9E", "AA", "AS", "B6", "DL", "EV", "F9", "FL", "HA", "MQ", "OO", "UA", "US", "VX", "WN", "YV"]
)

policy = DevicePolicy("auto")
# Each flight's level of each factor, and its delay in hours.
codes, delay = sparse.flight_factors()

with pm.Model() as model:
    expected = pm.Normal("intercept", 0, 1)
    for name, own in codes.items():
        scale = pm.HalfNormal(f"{name}_scale", 0.5)
        expected += pm.Normal(name, 0, scale, shape=int(own.max()) + 1)[own]
    pm.Normal("delay", expected, pm.HalfNormal("noise_scale", 1), observed=delay)

# The joint mode would put the scales at zero, so the effects are integrated out.
best = policy.find_map(model, integrate=list(codes))
print(best.message)
minutes = {name: 60 * value[0].numpy() for name, value in best.draw(200, seed=0).samples.items()}
for name in [*codes, "noise"]:
    low, high = np.quantile(minutes[f"{name}_scale"], [0.05, 0.95])
    scale = 60 * best.values[f"{name}_scale"]
    print(f"{name:>12}: a spread of {scale:.1f} minutes (90%: {low:.1f} to {high:.1f})")

plt.switch_backend("agg")
figure, panels = plt.subplots(1, 2, figsize=(11, 4), width_ratios=[1, 2], layout="constrained")
for panel, name in zip(panels, ["carrier", "route"], strict=True):
    # The mean of a factor's effects trades off against the intercept, so it is taken out.
    draws = minutes[name] - minutes[name].mean(1, keepdims=True)
    low, middle, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=0)
    order = np.argsort(middle)
    panel.vlines(range(len(order)), low[order], high[order], linewidth=1)
    panel.plot(middle[order], ".", color="black", markersize=4)
    panel.axhline(0, color="grey", linewidth=0.5)
    panel.set_xticks(*((range(len(order)), CARRIERS[order]) if name == "carrier" else ([],)))
    panel.set(xlabel=f"{name}, by rank", ylabel="minutes later than average, with 90% intervals")
Path("output").mkdir(exist_ok=True)
figure.savefig(plot := Path("output/flights.png"))
print(f"Plot saved to {plot}")
