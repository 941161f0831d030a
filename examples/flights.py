"""Which airlines run late, once the route, the plane and the hour are allowed for?

327,346 flights from New York in 2013, on 29,414 one-hot columns. Dense, the design matrix would
take 77 GB.

    python examples/flights.py
"""

import time

import numpy as np
import pymc as pm

from ppl_devices import DevicePolicy, to_arviz
from problems.sparse import DATA, flights

policy = DevicePolicy("auto")
matrix, delay = flights()  # Arrival delays, in hours. The first columns are the carriers.
flown = np.bincount(np.load(DATA / "flights.npz")["carrier"])

with pm.Model(coords={"carrier": range(len(flown))}) as model:
    X = policy.sparse(matrix)
    intercept = pm.Normal("intercept", 0, 1)
    beta = pm.Normal("beta", 0, 0.1, shape=X.shape[1])
    sigma = pm.HalfNormal("sigma", 1)
    pm.Normal("delay", intercept + X @ beta, sigma, observed=delay)
    pm.Deterministic("minutes", 60 * beta[: len(flown)], dims="carrier")

start = time.perf_counter()
best = policy.find_map(model)
print(f"{best.message} {time.perf_counter() - start:.1f} s, {best.engine}.")
print(f"Unexplained delay has a standard deviation of {60 * best.values['sigma']:.1f} minutes.")

minutes = best.values["minutes"]
extremes = [int(minutes.argmin()), int(minutes.argmax())]
for carrier, error in zip(extremes, best.standard_errors("minutes", extremes), strict=True):
    print(f"Carrier {carrier}, {flown[carrier]} flights: {minutes[carrier]:+.1f} ± {error:.1f} min")

print(to_arviz(best)["posterior"]["minutes"].squeeze().to_series().round(1))
