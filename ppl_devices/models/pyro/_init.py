"""Starting values for the latent sites and parameters of a Pyro model."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from torch.distributions import Transform

from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.placement import Placement
from ppl_devices.models.errors import ModelError
from ppl_devices.models.pyro._run import Site, declared_param
from ppl_devices.models.start import given_value, given_values, outside_support


class Initializer:
    """Chooses each site's unconstrained value: from `init` if that has one, else a default.

    The default is uniform in (-spread, spread), or the prior's centre if `spread` is `None`.
    """

    def __init__(
        self,
        placement: Placement,
        values: Mapping[str, Any] | None = None,
        strategy: Callable[[Site], Any] | None = None,
        spread: float | None = None,
    ) -> None:
        self._placement, self._spread = placement, spread
        self._values, self._strategy = values or {}, strategy

    def __call__(self, site: Site, transform: Transform) -> Tensor:
        name = site["name"]
        if site["type"] == "param":
            current = _current_param(site)
            return self._invert(site, self._values.get(name, current), current.shape, transform)
        fn = site["fn"]
        shape = fn.batch_shape + fn.event_shape
        value = self._values.get(name)
        if value is None and self._strategy is not None:
            # Pyro's strategies draw from the prior, which an improper one cannot do.
            with contextlib.suppress(NotImplementedError):
                value = self._strategy(site)
        if value is not None:
            return self._invert(site, value, shape, transform)
        free_shape = _free_shape(transform, shape)
        if self._spread is None:
            return self._centre(fn, shape, transform)
        # Drawn on the CPU, so that a seed gives the same start on every device.
        draw = torch.rand(free_shape, dtype=torch.float64, device="cpu")
        return self._place((2 * draw - 1) * self._spread)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(dtype=self._placement.dtype).to(self._placement.device)

    def _invert(self, site: Site, value: Any, shape: torch.Size, transform: Transform) -> Tensor:
        name = site["name"]
        given = given_value(name, value, tuple(shape))
        value = self._place(given)
        # A correlation factor made in float32 has rows of length 1 only to float32's tolerance.
        forms = [value, value.float()] if given.dtype is torch.float32 else [value]
        inside = any(transform.codomain.check(form).all() for form in forms)
        free = transform.inv(value) if inside else value
        if not (inside and free.isfinite().all()):
            support = declared_param(site)[0] if site["type"] == "param" else site["fn"].support
            raise outside_support(name, support)
        return free

    def _centre(self, fn: Any, shape: torch.Size, transform: Transform) -> Tensor:
        zero = self._place(torch.zeros(_free_shape(transform, shape), device="cpu"))
        while isinstance(fn, torch.distributions.Independent):
            fn = fn.base_dist
        for centre in (lambda: fn.icdf(zero.new_full((), 0.5)), lambda: fn.mean, lambda: fn.loc):
            # `loc` may lie in another space, of another shape, as that of LogisticNormal does.
            with contextlib.suppress(AttributeError, ValueError, RuntimeError):
                free = transform.inv(self._place(centre()).expand(shape))
                if free.isfinite().all():
                    return free
        return zero


def _free_shape(transform: Transform, shape: torch.Size) -> Sequence[int]:
    """`inverse_shape` imports SymPy for any bounded site, which takes a third of a second."""
    inner = transform
    while isinstance(inner, torch.distributions.IndependentTransform):
        inner = inner.base_transform
    return shape if inner.codomain.event_dim == 0 else transform.inverse_shape(shape)


def read_init(
    init: Any, run_guide: Callable[[Callable[..., Any]], Any]
) -> tuple[Mapping[str, Any], Callable[[Site], Any] | None]:
    """Sort `init` into values by name and a Pyro init strategy."""
    guide = getattr(init, "guide", init)
    if isinstance(guide, AutoGuide) or (callable(guide) and hasattr(guide, "median")):
        with pyro.poutine.block():
            try:
                return run_guide(guide.median), None
            except NotImplementedError:  # A flow or a Laplace guide has no median, so take a draw.
                return run_guide(guide), None
    if callable(init):
        return {}, init
    values = given_values(init)
    if values is None:
        raise UnsupportedTypeError(
            f"init must be a dict of values by site name, a MapResult, an autoguide or a Pyro "
            f"init strategy such as init_to_median; found {type(init).__name__}."
        )
    return values, None


def _current_param(site: Site) -> Tensor:
    """The value that `pyro.param` would give, without adding it to the store."""
    store, name = pyro.get_param_store(), site["name"]
    if name in store:
        return store[name].detach()
    declared = declared_param(site)[1]
    if declared is None:
        try:
            declared = site["fn"](*site["args"], **site["kwargs"])
        except KeyError:
            raise ModelError(
                f'pyro.param("{name}") has no initial value and is not in the parameter store. '
                f"Give it one as the second argument."
            ) from None
    return (declared() if callable(declared) else declared).detach()
