"""The imputed energy, against samplers whose true energy is recorded."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import NUTS

from ppl_devices import to_arviz
from ppl_devices.posterior.energy import imputed_energy
from tests.export.support import assert_close, run

pytestmark = pytest.mark.slow


def bfmi(energy):
    return np.square(np.diff(energy)).mean(-1) / energy.var(-1)


def hamiltonian_run(dimension, tails, longest, chains=16, draws=1500, step=0.2):
    """Potentials and energies of HMC on a multivariate Student's t with `tails` degrees."""
    generator = np.random.default_rng(0)

    def potential(q):
        return (tails + dimension) / 2 * np.log1p(np.square(q).sum(1) / tails)

    def gradient(q):
        return (tails + dimension) * q / (tails + np.square(q).sum(1, keepdims=True))

    position, record = generator.normal(size=(chains, dimension)), []
    for _ in range(draws + 100):
        q, p = position, generator.normal(size=position.shape)
        before = potential(q) + np.square(p).sum(1) / 2
        for _ in range(generator.integers(1, longest + 1)):
            p = p - step / 2 * gradient(q)
            q = q + step * p
            p = p - step / 2 * gradient(q)
        after = potential(q) + np.square(p).sum(1) / 2
        accepted = generator.exponential(size=chains) > after - before
        position = np.where(accepted[:, None], q, position)
        record.append([potential(position), np.where(accepted, after, before)])
    return np.transpose(record[100:], (1, 2, 0))


@pytest.mark.parametrize(
    ("dimension", "tails", "longest"), [(1, 1e3, 15), (30, 1e3, 15), (30, 1e3, 3), (10, 3, 15)]
)
def test_the_imputed_energy_has_the_true_ones_distribution_and_bfmi(dimension, tails, longest):
    potential, truth = hamiltonian_run(dimension, tails, longest)
    energy = imputed_energy(torch.from_numpy(-potential), dimension)["energy"].numpy()

    assert (energy >= potential).all()
    assert bfmi(energy).mean() == pytest.approx(bfmi(truth).mean(), rel=0.08)
    assert energy.mean() == pytest.approx(truth.mean(), rel=0.05)
    assert energy.std() == pytest.approx(truth.std(), rel=0.05)


def test_bfmi_works_on_a_stock_run_and_agrees_with_the_kernels_own_energy():
    recorded = []

    class Recording(NUTS):
        def _sample_r(self, name):
            momentum, unscaled = super()._sample_r(name)
            if name.startswith("r_t="):
                recorded.append(float(self._kinetic_energy(unscaled) + self._potential_energy_last))
            return momentum, unscaled

    def model():
        pyro.sample("shares", dist.Dirichlet(torch.full((3,), 5.0)))

    kernel = Recording(model, step_size=0.4, adapt_step_size=False, max_tree_depth=2)
    mcmc = run(model, kernel=kernel, draws=300)
    result, truth = to_arviz(mcmc), np.array(recorded[-300:])

    energy, found = result.sample_stats["energy"], az.bfmi(result)
    assert_close(found if isinstance(found, np.ndarray) else found["energy"], [bfmi(truth)], 0.2)
    # A simplex of three has two momenta.
    assert float((energy + result.sample_stats["lp"]).mean()) == pytest.approx(1.0, abs=0.2)
    assert "imputed" in energy.attrs["origin"]
    assert (to_arviz(mcmc).sample_stats["energy"] == energy).all()


def test_a_stuck_chain_has_an_energy_and_an_undefined_one_has_none():
    assert imputed_energy(torch.zeros(1, 5), 2)["energy"].gt(0).all()
    assert not imputed_energy(torch.tensor([[0.0, torch.nan]]), 2)
    assert not imputed_energy(torch.zeros(3, 1), 2)
