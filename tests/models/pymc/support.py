"""PyMC's own log density and gradient, taken in its Python mode, against which ours are checked."""

import contextlib

import numpy as np
import pymc as pm
import pytensor
import pytest
import torch
from pymc.pytensorf import rewrite_pregrad

from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.pymc.density import PyMCDensity

AS_WRITTEN = pytensor.compile.Mode("py", "minimum_compile")


def density_of(model, device=CPU, **options):
    return PyMCDensity(model, Placement(device, torch.float64), jacobian=True, **options)


def near_start(density):
    noise = torch.randn(density.layout.size, dtype=torch.float64)
    return density.start + 0.2 * noise.to(density.start.device)


def gradient(density, flat):
    flat = flat.detach().requires_grad_()
    return flat, torch.autograd.grad(density.log_prob(flat), flat, create_graph=True)[0]


def assert_is_pymcs(density, flat):
    model, pieces = density.model, density.layout.split(flat.cpu())
    values = [model.rvs_to_values[rv] for rv in model.free_RVs]

    def evaluate(total, mode):
        outputs = [total, pm.pytensorf.gradient(total, values)]
        function = pytensor.function(values, outputs, mode=mode, on_unused_input="ignore")
        with np.errstate(all="ignore"):
            return function(*(piece.numpy() for piece in pieces.values()))

    # Rewrites take most of the time. Named dimensions and CAR need them, as do some gradients.
    value = slope = np.nan
    if not hasattr(values[0].type, "dims"):
        with contextlib.suppress(np.exceptions.AxisError):
            value, slope = evaluate(model.logp(), AS_WRITTEN)
    if not np.isfinite(slope).all():
        value, slope = evaluate(rewrite_pregrad(model.logp()), "FAST_COMPILE")
    assert np.isfinite(value) and np.isfinite(slope).all()
    assert density.log_prob(flat).item() == pytest.approx(value, rel=1e-7)
    np.testing.assert_allclose(gradient(density, flat)[1].detach().cpu(), slope, 1e-6, 1e-8)


def assert_has_pymcs_value_and_its_slope(density, flat):
    """For graphs that PyTensor cannot differentiate, or only slowly."""
    model, step = density.model, 1e-6 * torch.randn_like(flat)
    values = [model.rvs_to_values[rv] for rv in model.free_RVs]
    function = pytensor.function(values, model.logp(), mode=AS_WRITTEN)
    value, ahead, behind = (
        function(*(piece.numpy() for piece in density.layout.split(point.cpu()).values()))
        for point in (flat, flat + step, flat - step)
    )
    assert density.log_prob(flat).item() == pytest.approx(value, rel=1e-7)
    assert (2 * gradient(density, flat)[1] @ step).item() == pytest.approx(ahead - behind, rel=1e-5)


def assert_twice_differentiable(density, flat):
    step = 1e-6 * torch.randn_like(flat)
    leaf, slope = gradient(density, flat)
    (bend,) = torch.autograd.grad(slope @ step, leaf)
    change = gradient(density, flat + step)[1] - gradient(density, flat - step)[1]
    assert (2 * bend - change).norm() < 1e-5 * change.norm()


def without_compilers():
    return pytensor.config.change_flags(cxx="", mode="FAST_COMPILE")
