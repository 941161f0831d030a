"""A Pyro model as a log density of one flat, unconstrained tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import pyro
import torch
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor
from torch.distributions import Transform

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.calls import is_packed_sequence
from ppl_devices.core.errors import quoted
from ppl_devices.core.placement import Placement
from ppl_devices.core.random import private_randomness
from ppl_devices.core.torch_private import tree_map_only
from ppl_devices.models.density import REMEDY, Jacobian, Share, require_finite
from ppl_devices.models.errors import ModelError, kind_of, without_values
from ppl_devices.models.labels import Labels
from ppl_devices.models.layout import Block, Layout, Point
from ppl_devices.models.pyro._init import Initializer, read_init
from ppl_devices.models.pyro._run import Run, Site
from ppl_devices.models.pyro._substitute import SubstituteTensors
from ppl_devices.models.pyro.advice import explaining_arrays, masked_values, warn_of_shape
from ppl_devices.models.pyro.scores import sum_terms
from ppl_devices.models.pyro.shards import PyroSurveyor
from ppl_devices.models.start import check_names
from ppl_devices.transfer.python_state import requiring_fixed_state
from ppl_devices.transfer.wrap import wrap

if TYPE_CHECKING:
    from ppl_devices.models.products.kernels import Kernel
    from ppl_devices.models.products.product import Tape


class PyroDensity:
    """The `Density` of a model with a fixed set of sites. `Model.density` explains the options."""

    origin: Tensor | float = 0.0
    labels: Labels | None = None

    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        placement: Placement,
        *,
        jacobian: Jacobian,
        params: bool = False,
        init: object = None,
        hessian: bool = False,
    ) -> None:
        self.model, self.placement = model, placement
        self.engine = Engine(kind="eager", device=placement.device)
        self.share: Share | None = None
        self._jacobian, self._params = jacobian, params
        self._products = None
        if hessian:  # Imported here, since it brings in SciPy.
            from ppl_devices.models.products.torch_mode import SparseProducts

            self._products = SparseProducts(placement)
        self.args, self.kwargs = tree_map_only(
            Tensor, self._place, (args, kwargs), is_packed_sequence
        )
        self._has_module_params = params
        self._placed_call = wrap(_call_within, placement)

        first = self._initialize(init, seed=0, spread=None, score=True)
        self._has_module_params = bool(first.module_params)
        self._batch_dims = first.batch_dims
        self._deterministic_shapes = {k: v.shape for k, v in first.deterministic.items()}
        self.deterministic_names = tuple(first.deterministic)
        self.enumerated = tuple(first.discrete)
        self.param_names = tuple(first.param_names)
        self.layout = Layout(
            Block(name, tuple(free.shape), name in first.constrained)
            for name, free in first.unconstrained.items()
        )
        if self.layout.size == 0 and self.enumerated:
            raise ModelError(
                f"The model's only latent sites, {quoted(self.enumerated)}, are discrete. They "
                f"are summed out, which leaves nothing to sample or to maximise. For their "
                f"posterior, use pyro.infer.infer_discrete or TraceEnum_ELBO.compute_marginals.",
                site=self.enumerated[0],
            )
        if self.layout.size == 0:
            raise ModelError(
                "The model has no continuous latent site, so there is nothing to infer. It needs "
                "a pyro.sample statement without obs."
            )
        self.start = self.layout.join(first.unconstrained).detach()
        for term in first.terms.values():
            warn_of_shape(term.site, term.log_prob)

    @property
    def kernels(self) -> list[Kernel]:
        return [] if self._products is None else self._products.kernels

    def log_prob(self, flat: Point, tape: Tape | None = None) -> Tensor:
        """It reads nothing back from the device."""
        if self._products is None:
            return self._total(self.run(flat))
        self._products.tape = tape
        try:
            return self._total(self.run(flat))
        finally:
            self._products.tape = None

    def terms(self, flat: Point) -> dict[str, Tensor]:
        run = self.run(flat)
        terms = sum_terms(run.terms, scale_marginal=self._jacobian is not True)
        return terms | {name: terms.get(name, 0) + each for name, each in run.corrections.items()}

    def constrain(self, flat: Tensor, *, deterministic: bool = False) -> dict[str, Tensor]:
        """Deterministic sites that vary with an enumerated one are left out."""
        run = self.run(flat, score=False)
        if not deterministic:
            return run.values
        shapes = self._deterministic_shapes
        if self.share is not None:
            shapes = {k: shape for k, shape in shapes.items() if k in self.share.deterministic}
        return run.values | {k: v for k, v in run.deterministic.items() if v.shape == shapes.get(k)}

    def run(self, flat: Point, *, score: bool = True) -> Run:
        """The sites and their terms at `flat`, unvalidated, and whole whatever `share` is."""
        with pyro.validation_enabled(False):
            return self._run_at(flat, score=score)

    def initial_point(
        self, init: object = None, *, seed: int = 0, spread: float | None = None
    ) -> Tensor:
        """`init` may also be an autoguide or one of Pyro's init strategies."""
        run = self._initialize(init, seed, spread, score=False)
        self._check_same_sites(run)
        return self.layout.join(run.unconstrained).detach()

    def check(
        self, flat: Tensor, where: str = "the starting point", *, for_sampling: bool = False
    ) -> Tensor:
        try:
            with pyro.validation_enabled(True) if for_sampling else nullcontext():
                return self._validated(flat, where, for_sampling)
        except ModelError as error:
            if error.kind != "structure":
                with suppress(ValueError, RuntimeError):
                    error.args = (str(error) + masked_values(self.run(flat).sites.values()),)
            raise

    def requiring_fixed_state(self) -> AbstractContextManager[None]:
        return requiring_fixed_state(
            {"model": self.model, "args": self.args, "kwargs": self.kwargs}
        )

    def surveyor(self, sharded: Collection[str]) -> PyroSurveyor:
        return PyroSurveyor(self, sharded)

    def _validated(self, flat: Tensor, where: str, for_sampling: bool) -> Tensor:
        flat = flat.detach().requires_grad_()
        with private_randomness([flat.device], 0) as drew, torch.enable_grad():
            try:
                run = self._run_at(flat)
            except (ValueError, torch.linalg.LinAlgError) as error:
                if isinstance(error, ModelError) or kind_of(error) == "structure":
                    raise
                culprits = self._culprits(flat)
                because = f", because of {quoted(culprits)}" if culprits else ""
                raise ModelError(
                    f"The model fails at {where}{because}: {without_values(error)}. {REMEDY}",
                    site=next(iter(culprits), None),
                    kind=kind_of(error),
                ) from error
            total = self._total(run)
            if drew() and not for_sampling:
                raise ModelError(
                    "The model draws random numbers outside its latent sites (torch.randn, "
                    "dropout or a blocked site), so its log density changes at each evaluation. "
                    "Make each draw a pyro.sample site, or pass it in as an argument."
                )
        return require_finite(
            self.layout, total, flat, where, lambda: _not_finite(run) or list(run.corrections)
        )

    def _culprits(self, flat: Tensor) -> list[str]:
        """A distribution rejects its parameters before Pyro has seen the name of its site."""
        with suppress(ValueError, RuntimeError):
            return _not_finite(self.run(flat))
        return []

    def _place(self, tensor: Tensor) -> Tensor:
        if tensor.is_inference():
            tensor = tensor.clone()  # Autograd would refuse to keep it.
        if tensor.layout is not torch.strided and self._products is not None:
            return tensor  # Its kernel keeps a form of its own.
        if isinstance(tensor, torch.nn.Parameter):
            return tensor
        dtype = self.placement.dtype_for(tensor.dtype)
        return tensor.detach().to(dtype=dtype).to(self.placement.device)

    def _initialize(self, init: object, seed: int, spread: float | None, *, score: bool) -> Run:
        with private_randomness([self.placement.device], seed), torch.no_grad():
            values, strategy = read_init(
                init, lambda median: wrap(median, self.placement)(*self.args, **self.kwargs)
            )
            choose = Initializer(self.placement, values, strategy, spread)
            run = Run(
                choose, jacobian=self._jacobian, params=self._params, enumerate_=False, score=score
            )
            # Discrete sites hold an arbitrary state here, so `check` validates instead.
            with pyro.validation_enabled(False):
                self._execute(run)
        if isinstance(init, Mapping):
            ignored = [*run.deterministic, *run.discrete, *pyro.get_param_store()]
            check_names(values, run.unconstrained, ignored)
        return run

    def _run_at(self, flat: Point, *, score: bool = True) -> Run:
        pieces = self.layout.split(flat)

        def choose(site: Site, transform: Transform) -> Tensor:
            if site["name"] not in pieces:
                raise _changing_sites([site["name"]])
            return pieces[site["name"]]

        run = Run(
            choose, jacobian=self._jacobian, params=self._params, enumerate_=True, score=score
        )
        self._execute(run, EnumMessenger(-1 - self._batch_dims) if self.enumerated else None)
        self._check_same_sites(run)
        return run

    def _execute(self, run: Run, enumeration: EnumMessenger | None = None) -> None:
        def call() -> None:
            swap = SubstituteTensors(run.module_params) if self._has_module_params else None
            with self._products or nullcontext(), swap or nullcontext():
                self.model(*self.args, **self.kwargs)

        # Blocked, so that handlers around our caller do not see these runs.
        with pyro.poutine.block(), enumeration or nullcontext(), run, explaining_arrays():
            self._placed_call(call)

    def _check_same_sites(self, run: Run) -> None:
        expected = {*self.layout.slices, *self.enumerated}
        if differing := expected ^ {*run.unconstrained, *run.discrete}:
            raise _changing_sites(sorted(differing))

    def _total(self, run: Run) -> Tensor:
        sharded = () if self.share is None else self.share.sites
        common = {name: term for name, term in run.terms.items() if name not in sharded}
        parts = list(sum_terms(common, scale_marginal=self._jacobian is not True).values())
        parts += run.corrections.values()
        if self.share is not None:
            own = {name: term for name, term in run.terms.items() if name in sharded}
            parts = [part / self.share.ranks for part in parts]
            parts += sum_terms(own, scale_marginal=False).values()
        if not parts:
            return next(iter(run.unconstrained.values())).sum() * 0
        return functools.reduce(operator.add, parts)


def _not_finite(run: Run) -> list[str]:
    return [name for name, term in run.terms.items() if not term.log_prob.isfinite().all()]


def _call_within(call: Callable[[], None]) -> None:
    call()


def _changing_sites(names: Sequence[str]) -> ModelError:
    return ModelError(
        f"The model has {quoted(names)} in some runs and not in others. Its set of latent sites "
        f"must not depend on their values: sample every site, and switch with poutine.mask.",
        site=names[0],
    )
