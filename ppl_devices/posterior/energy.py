"""The energy of Hamiltonian draws whose momenta were not kept, as Pyro's are not.

A transition conserves potential plus kinetic energy. At both of its ends the kinetic energy is
Gamma(dimension / 2), independent of the position at that end. These facts fix the energy's variance
and its covariance with both potentials, and it is drawn to match. Adding an independent kinetic
energy instead would overstate E-BFMI by up to a factor of two.
"""

import numpy as np
import torch
from torch import Tensor

IMPUTED = "imputed from lp, for az.bfmi and az.plot_energy; the sampler did not record it"


def imputed_energy(lp: Tensor, dimension: int) -> dict[str, Tensor]:
    """The statistic "energy" at each (chain, draw); nothing if `lp` is too short or not finite."""
    potential = -lp.detach().cpu().double().numpy()
    if potential.shape[1] < 2 or not np.isfinite(potential).all():
        return {}
    kinetic = dimension / 2  # both its mean and its variance
    # The chain is reversible, so the second draw can stand in for the one before the first.
    previous = np.concatenate([potential[:, 1:2], potential[:, :-1]], 1)
    centre, variance = potential.mean(1, keepdims=True), potential.var(1, keepdims=True)
    half_jump = np.square(potential - previous).mean(1, keepdims=True) / 2
    correlation = np.clip(1 - half_jump / np.maximum(variance, 1e-300), 0, 1)

    expected = kinetic + centre + (potential + previous - 2 * centre) / (1 + correlation)
    floor = np.maximum(potential, previous)
    excess = np.maximum(expected - floor, kinetic / 20)
    noise = np.maximum(kinetic - half_jump / (1 + correlation), kinetic / 20)
    # Seeded by the run, so that it has one export, and two runs do not share their noise.
    generator = np.random.default_rng(centre.ravel().view(np.uint64))
    return {"energy": torch.from_numpy(floor + generator.gamma(excess**2 / noise, noise / excess))}
