"""A Pyro model as a log density of one flat, unconstrained tensor."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor
from torch.distributions import Transform

from ppl_devices.core.calls import checked_arguments
from ppl_devices.core.errors import UnsupportedTypeError, quoted
from ppl_devices.core.placement import Placement
from ppl_devices.core.random import private_randomness
from ppl_devices.core.torch_private import tree_map_only
from ppl_devices.models.layout import Block, Layout, ModelError, Share, check_gradient
from ppl_devices.models.pyro._init import Initializer, read_init
from ppl_devices.models.pyro._run import Run, Site
from ppl_devices.models.pyro._substitute import Substitute
from ppl_devices.models.pyro._sum import sum_terms
from ppl_devices.models.start import check_names
from ppl_devices.transfer.wrap import unwrap, wrap

Arguments = Sequence[Any] | None
Keywords = Mapping[str, Any] | None


class PyroDensity:
    """The log joint density of a model with a fixed set of sites.

    Args:
        placement: must have a dtype; see `working_placement`.
        jacobian: the density of the unconstrained values (to sample) or, if false, that of the
            constrained ones (to maximise).
        params: whether `pyro.param`s are coordinates too, rather than constants.
        init: as for `initial_point`; for models that cannot run at their priors' centres.
        context: entered around each run of the model, inside the wrap.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        placement: Placement,
        *,
        jacobian: bool,
        params: bool = False,
        init: Any = None,
        context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        if not callable(model):
            raise UnsupportedTypeError(f"model must be callable; found {type(model).__name__}.")
        arguments = checked_arguments(args, kwargs)
        self.share: Share | None = None
        self.model, self.placement = unwrap(model), placement
        self._jacobian, self._params, self._context = jacobian, params, context
        self.args, self.kwargs = tree_map_only(Tensor, self._place, arguments)
        self._has_module_params = params
        self._placed_call = wrap(_call_within, placement)

        first = self._initialize(init, seed=0, spread=None, score=True)
        self._has_module_params = bool(first.module_params)
        self._batch_dims = first.batch_dims
        self._deterministic_shapes = {k: v.shape for k, v in first.deterministic.items()}
        self.enumerated = tuple(first.discrete)
        self.param_names = tuple(first.param_names)
        self.layout = Layout(
            Block(name, tuple(free.shape), name in first.constrained)
            for name, free in first.unconstrained.items()
        )
        if self.layout.size == 0:
            raise ModelError(
                "The model has no continuous latent site, so there is nothing to infer. It needs "
                "a pyro.sample statement without obs."
            )
        self.start = self.layout.join(first.unconstrained).detach()

    def log_prob(self, flat: Tensor, args: Arguments = None, kwargs: Keywords = None) -> Tensor:
        """The log density at `flat`, unvalidated. Reads nothing back from the device."""
        with pyro.validation_enabled(False):
            return self._total(self._run_at(flat, args, kwargs))

    def constrain(
        self,
        flat: Tensor,
        args: Arguments = None,
        kwargs: Keywords = None,
        *,
        deterministic: bool = False,
    ) -> dict[str, Tensor]:
        """The values at `flat`, without deterministic sites that vary with an enumerated one."""
        with pyro.validation_enabled(False):
            run = self._run_at(flat, args, kwargs, score=False)
        if not deterministic:
            return run.values
        shapes = self._deterministic_shapes
        if self.share is not None:
            shapes = {k: shape for k, shape in shapes.items() if k in self.share.deterministic}
        return run.values | {k: v for k, v in run.deterministic.items() if v.shape == shapes.get(k)}

    def run(self, flat: Tensor) -> Run:
        """The sites and their terms at `flat`, unvalidated, and whole whatever `share` is."""
        with pyro.validation_enabled(False):
            return self._run_at(flat, None, None)

    def initial_point(
        self, init: Any = None, *, seed: int = 0, spread: float | None = None
    ) -> Tensor:
        """A flat point from a dict of constrained values, an autoguide or a Pyro init strategy.

        Sites that `init` leaves out are uniform in (-spread, spread), unconstrained, or at the
        centres of their priors if `spread` is `None`.
        """
        run = self._initialize(init, seed, spread, score=False)
        self._check_same_sites(run)
        return self.layout.join(run.unconstrained).detach()

    def check(
        self, flat: Tensor, where: str = "the starting point", *, allow_random: bool = False
    ) -> Tensor:
        """The validated log density. Names any site whose density or gradient is not finite."""
        remedy = "Check the data for NaN and for values outside the support, or pass another init."
        flat = flat.detach().requires_grad_()
        with private_randomness([flat.device], 0) as drew, torch.enable_grad():
            try:
                run = self._run_at(flat, None, None)
            except (ValueError, torch.linalg.LinAlgError) as error:
                if isinstance(error, ValueError) and not str(error).startswith("Expected param"):
                    raise
                found = str(error).partition(", but found")[0].rstrip(".")
                culprits = self._culprits(flat)
                because = f", because of {quoted(culprits)}" if culprits else ""
                message = f"The model fails at {where}{because}: {found}. {remedy}"
                raise ModelError(message) from error
            total = self._total(run)
            if drew() and not allow_random:
                raise ModelError(
                    "The model draws random numbers outside its latent sites (torch.randn, "
                    "dropout or a blocked site), so its log density changes at each evaluation. "
                    "Make each draw a pyro.sample site, or pass it in as an argument."
                )
        if not total.isfinite():
            names = _not_finite(run)
            raise ModelError(
                f"The log density is {total.item()} at {where}, because of "
                f"{quoted(names or run.corrections)}. {remedy}"
            )
        check_gradient(self.layout, total, flat, where, remedy)
        return total.detach()

    def _culprits(self, flat: Tensor) -> list[str]:
        """A distribution rejects its parameters before Pyro has seen the name of its site."""
        with contextlib.suppress(ValueError, RuntimeError), pyro.validation_enabled(False):
            return _not_finite(self._run_at(flat, None, None))
        return []

    def _place(self, tensor: Tensor) -> Tensor:
        if tensor.is_inference():
            tensor = tensor.clone()  # Autograd would refuse to keep it.
        if tensor.layout is not torch.strided and self._context is not contextlib.nullcontext:
            return tensor  # The context keeps its own form of sparse matrices.
        if isinstance(tensor, torch.nn.Parameter):
            return tensor
        dtype = self.placement.dtype_for(tensor.dtype)
        return tensor.detach().to(dtype=dtype).to(self.placement.device)

    def _initialize(self, init: Any, seed: int, spread: float | None, *, score: bool) -> Run:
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
                self._execute(run, self.args, self.kwargs, contextlib.nullcontext())
        if isinstance(init, Mapping):
            ignored = [*run.deterministic, *run.discrete, *pyro.get_param_store()]
            check_names(values, run.unconstrained, ignored)
        return run

    def _run_at(
        self, flat: Tensor, args: Arguments, kwargs: Keywords, *, score: bool = True
    ) -> Run:
        pieces = self.layout.split(flat)

        def choose(site: Site, transform: Transform) -> Tensor:
            if site["name"] not in pieces:
                raise _changing_sites([site["name"]])
            return pieces[site["name"]]

        run = Run(
            choose, jacobian=self._jacobian, params=self._params, enumerate_=True, score=score
        )
        self._execute(
            run,
            self.args if args is None else args,
            self.kwargs if kwargs is None else kwargs,
            EnumMessenger(-1 - self._batch_dims) if self.enumerated else contextlib.nullcontext(),
        )
        self._check_same_sites(run)
        return run

    def _execute(self, run: Run, args: Any, kwargs: Any, enumeration: Any) -> None:
        def call() -> None:
            swap = Substitute(run.module_params) if self._has_module_params else None
            with self._context(), swap or contextlib.nullcontext():
                self.model(*args, **kwargs)

        # Blocked, so that handlers around our caller do not see these runs.
        with pyro.poutine.block(), enumeration, run:
            self._placed_call(call)

    def _check_same_sites(self, run: Run) -> None:
        expected = {*self.layout.slices, *self.enumerated}
        if differing := expected ^ {*run.unconstrained, *run.discrete}:
            raise _changing_sites(sorted(differing))

    def _total(self, run: Run) -> Tensor:
        sharded = () if self.share is None else self.share.sites
        common = {name: term for name, term in run.terms.items() if name not in sharded}
        parts = sum_terms(common, scale_marginal=not self._jacobian)
        parts += run.corrections.values()
        if self.share is not None:
            own = {name: term for name, term in run.terms.items() if name in sharded}
            parts = [part / self.share.ranks for part in parts]
            parts += sum_terms(own, scale_marginal=False)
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
        f"must not depend on their values: sample every site, and switch with poutine.mask."
    )
