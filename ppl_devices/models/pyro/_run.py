"""One run of a Pyro model in which we choose the latent values and collect the log densities."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from ppl_devices.models.density import Jacobian
from ppl_devices.models.errors import ModelError, kind_of, without_values
from ppl_devices.models.pyro.scores import Term, masked_log_prob
from ppl_devices.models.pyro.support import without_mixtures
from ppl_devices.models.pyro.wrappers import base_distribution, is_delta
from ppl_devices.transfer.pyro_private import is_deterministic, stored_constraints

Site = dict[str, Any]
# Gives the unconstrained value of a latent site or parameter.
Choose = Callable[[Site, Transform], Tensor]


class Run(Messenger):
    """Binds latent sites, and `pyro.param`s if asked, to the values that `choose` gives.

    Transforms are made afresh at each site, so a support may depend on earlier latent values.
    """

    def __init__(
        self,
        choose: Choose,
        *,
        jacobian: Jacobian,
        params: bool,
        enumerate_: bool,
        score: bool = True,
    ) -> None:
        super().__init__()
        self._choose = choose
        self._jacobian, self._params = jacobian, params
        self._enumerate, self._score = enumerate_, score
        self.sites: dict[str, Site] = {}
        self.constant_params: dict[str, Tensor] = {}
        self.unconstrained: dict[str, Tensor] = {}
        self.constrained: set[str] = set()
        self.values: dict[str, Tensor] = {}
        self.deterministic: dict[str, Tensor] = {}
        self.discrete: list[str] = []
        self.param_names: list[str] = []
        # Modules ignore what `pyro.param` returns, so their parameters are swapped by identity.
        self.module_params: dict[int, Tensor] = {}
        self.terms: dict[str, Term] = {}
        self.corrections: dict[str, Tensor] = {}
        self.batch_dims = 0

    def _pyro_param(self, site: Site) -> None:
        name = site["name"]
        if not self._params or site["value"] is not None:
            return
        if name in self.sites:
            raise _repeated(name)
        if name not in self.values:
            constraint, declared = declared_param(site)
            if isinstance(declared, torch.nn.Parameter) and not declared.requires_grad:
                return
            self._bind(site, _transform(name, constraint, bijective=False))
            self.param_names.append(name)
            if isinstance(declared, torch.nn.Parameter):
                # A tied parameter has several names and one value.
                self.values[name] = self.module_params.setdefault(id(declared), self.values[name])
        site["value"] = self.values[name]

    def _pyro_post_param(self, site: Site) -> None:
        if site["name"] not in self.values:
            self.constant_params[site["name"]] = site["value"]

    def _pyro_sample(self, site: Site) -> None:
        name, fn = site["name"], site["fn"]
        if site_is_subsample(site):
            return _refuse_random_subsample(site)
        if name in self.sites or name in self.values:
            raise _repeated(name)
        self.sites[name] = site
        if not hasattr(fn, "log_prob"):
            raise ModelError(
                f'Site "{name}" has {fn!r} where a distribution with a log_prob is expected.',
                site=name,
            )
        for key in ("enumerate", "num_samples", "expand"):
            site["infer"].pop(key, None)
        if site["value"] is not None:
            return None
        if is_delta(fn):
            site["value"] = fn.rsample()
        elif getattr(fn, "has_enumerate_support", False):
            self.discrete.append(name)
            if self._enumerate:
                site["infer"]["enumerate"] = "parallel"
            else:
                site["value"] = fn.enumerate_support(expand=True)[0]
        else:
            self._bind_latent(site)
        return None

    def _pyro_post_sample(self, site: Site) -> None:
        if site_is_subsample(site):
            return
        name, fn, value = site["name"], site["fn"], site["value"]
        if is_delta(fn) and name not in self.values:
            self.deterministic[name] = value
        if not self._score or site["mask"] is False or is_deterministic(site):
            return
        try:
            log_prob = masked_log_prob(site, is_latent=name in self.values)
        except (ValueError, RuntimeError) as error:
            if type(error) not in (ValueError, RuntimeError):
                raise
            message = f'The log density of site "{name}" failed: {without_values(error)}.'
            raise ModelError(message, site=name, kind=kind_of(error)) from error
        plates = [-frame.dim for frame in site["cond_indep_stack"] if frame.vectorized]
        self.batch_dims = max(self.batch_dims, log_prob.dim(), *plates)
        self.terms[name] = Term(log_prob, site, name in self.discrete)

    def _bind(self, site: Site, transform: Transform) -> tuple[Tensor, Tensor]:
        name = site["name"]
        free = self.unconstrained[name] = self._choose(site, transform)
        value = self.values[name] = transform(free)
        if value is not free:
            self.constrained.add(name)
        return free, value

    def _bind_latent(self, site: Site) -> None:
        name, fn = site["name"], site["fn"]
        jacobian = self._jacobian if isinstance(self._jacobian, bool) else name in self._jacobian
        transform = _transform(name, _continuous_support(name, fn), bijective=jacobian)
        free, value = self._bind(site, transform)
        if self.discrete and transform.inverse_shape(value.shape) != free.shape:
            raise ModelError(
                f'The support of site "{name}" depends on an enumerated site. Draw it on a fixed '
                f"support, such as Uniform(0, 1), and rescale it.",
                site=name,
            )
        site["value"] = value
        if not self._score:
            return
        unused = self._unused_entries(site)
        if jacobian and value is not free:
            log_det = transform.log_abs_det_jacobian(free, value)
            if unused is not None:
                log_det = torch.where(_align(unused, fn, log_det), 0.0, log_det)
            self.corrections[name] = log_det.sum()
        if unused is not None:
            pin = torch.where(_align(unused, fn, free), free.square(), 0.0).sum() / 2
            self.corrections[name] = self.corrections.get(name, 0.0) - pin

    def _unused_entries(self, site: Site) -> Tensor | None:
        """`obs_mask` makes a latent entry even where the datum is known. Nothing depends on those
        entries, so they get a standard normal density in place of an improper flat one."""
        stem = site["name"].removesuffix("_unobserved")
        if stem == site["name"] or f"{stem}_observed" not in self.sites:
            return None
        return ~site["mask"] if isinstance(site["mask"], Tensor) else None


def declared_param(site: Site) -> tuple[constraints.Constraint, Any]:
    """A `pyro.param` statement's constraint, and its initial value or function if it has one."""
    store, name = pyro.get_param_store(), site["name"]
    declared = site["args"][1] if len(site["args"]) > 1 else None
    if name in store:
        return stored_constraints(store)[name], declared
    return site["kwargs"].get("constraint", constraints.real), declared


def _align(batch_mask: Tensor, fn: Any, like: Tensor) -> Tensor:
    batch_mask = batch_mask.expand(torch.broadcast_shapes(batch_mask.shape, fn.batch_shape))
    return batch_mask.reshape(batch_mask.shape + (1,) * (like.dim() - batch_mask.dim()))


def _continuous_support(name: str, fn: Any) -> constraints.Constraint:
    try:
        support = fn.support
        is_discrete = support.is_discrete
    except (NotImplementedError, AttributeError):
        raise ModelError(
            f'Latent site "{name}" ({type(fn).__name__}) declares no support. '
            f"Give the distribution a `support`, such as constraints.real.",
            site=name,
        ) from None
    if is_discrete:
        raise ModelError(
            f'Latent site "{name}" ({type(base_distribution(fn)).__name__}) is discrete and '
            f"cannot be enumerated, so it has no gradient and cannot be summed out. Observe it, "
            f"give it a finite support (Bernoulli, Categorical or Binomial, in a plate rather than "
            f"with .to_event), or sum it out by hand with pyro.factor.",
            site=name,
        )
    return without_mixtures(support)


def _transform(name: str, support: constraints.Constraint, *, bijective: bool) -> Transform:
    for registry in (biject_to,) if bijective else (biject_to, transform_to):
        try:
            return registry(support)
        except NotImplementedError:
            continue
    raise ModelError(
        f'"{name}" has the support {support}, to which torch knows no bijection from real '
        f"numbers. Reparameterise it: a covariance as scales and an LKJCholesky factor, a "
        f"direction with poutine.reparam.",
        site=name,
    )


def _refuse_random_subsample(site: Site) -> None:
    fn = site["fn"]
    if site["value"] is None and fn.subsample_size is not None and fn.subsample_size < fn.size:
        raise ModelError(
            f'Plate "{site["name"]}" draws {fn.subsample_size} of its {fn.size} rows at random, so '
            f"the log density would change at each evaluation. Remove subsample_size, or use SVI."
        )


def _repeated(name: str) -> ModelError:
    return ModelError(f'The model has two sites named "{name}". Give each its own name.', site=name)
