"""`DevicePolicy`, the front door. Its methods only delegate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.memory import checked_memory_limit
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import Placement, dtype_name, has_float64, resolve_placement
from ppl_devices.core.threads import one_at_a_time
from ppl_devices.guards import linalg
from ppl_devices.guards.chunked import Chunker
from ppl_devices.guards.guarded import guarded
from ppl_devices.guards.precision import full_precision
from ppl_devices.transfer.activate import activate
from ppl_devices.transfer.move import move
from ppl_devices.transfer.tensor import as_tensor
from ppl_devices.transfer.wrap import wrap

if TYPE_CHECKING:
    from ppl_devices.diagnose.comparing.report import ComparisonReport
    from ppl_devices.diagnose.profiling.report import ProfileReport
    from ppl_devices.diagnose.report import AuditReport
    from ppl_devices.results.fit import FitResult
    from ppl_devices.results.map import MapResult
    from ppl_devices.results.sample import SampleResult
    from ppl_devices.sparse import SparseMatrix

T = TypeVar("T")


@dataclass(frozen=True, init=False, repr=False)
class DevicePolicy:
    """Where Pyro and PyMC work runs, and in which precision.

    Args:
        device: `"auto"` (the accelerator if there is one, else the CPU), or anything that
            `torch.device` takes. A named device that is missing is an error.
        dtype: the dtype of floating-point tensors. `None` keeps each tensor's own.
        memory_limit: the bytes of working memory for calls that split their work into blocks.
            What you place yourself, with `move`, `wrap` or `tensor`, does not count.
        compile: whether models are compiled: `True`, `False`, or `"auto"` for when it pays.

    Example:
        The methods' examples go on from here.

        ```python
        import pyro, pyro.distributions as dist, torch
        from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
        from pyro.infer.autoguide import AutoNormal
        from ppl_devices import DevicePolicy


        def model(x, y=None):
            slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
            with pyro.plate("row", len(x)):
                pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


        torch.manual_seed(0)
        x = torch.randn(100)
        y = 2 * x + torch.randn(100)
        policy = DevicePolicy("auto")
        ```
    """

    device: torch.device
    dtype: torch.dtype | None
    memory_limit: int | None
    compile: bool | Literal["auto"]

    def __init__(
        self,
        device: str | int | torch.device = "auto",
        dtype: torch.dtype | None = None,
        *,
        memory_limit: int | None = None,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        placement = resolve_placement(device, dtype)
        if not (isinstance(compile, bool) or compile == "auto"):
            raise InvalidValueError(f'compile must be True, False or "auto"; found {compile!r}.')
        object.__setattr__(self, "device", placement.device)
        object.__setattr__(self, "dtype", placement.dtype)
        object.__setattr__(self, "memory_limit", checked_memory_limit(memory_limit))
        object.__setattr__(self, "compile", compile)

    def __repr__(self) -> str:
        defaults = {"dtype": None, "memory_limit": None, "compile": "auto"}
        given = [f"{k}={getattr(self, k)!r}" for k, v in defaults.items() if getattr(self, k) != v]
        return f"DevicePolicy({', '.join([repr(str(self.device)), *given])})"

    @property
    def _placement(self) -> Placement:
        return Placement(self.device, self.dtype)

    def _options(self, progress: bool = False) -> RunOptions:
        return RunOptions(self._placement, self.memory_limit, self.compile, progress)

    def move(self, obj: T, *, copy: bool = False) -> T:
        """Put every tensor in `obj` on this policy's device, in its dtype.

        Stateful objects (modules, guides, optimisers, `SVI`, the parameter store, kernels, `MCMC`,
        `Predictive`, instances of your classes) change in place and are returned, with their
        models wrapped. Values (tensors, containers, dataclasses, distributions, traces) come back
        new. A function comes back wrapped. If the move fails, `obj` is as it was.

        Args:
            obj: what to move.
            copy: leave `obj` as it is, and return a duplicate.

        Example:
            ```python
            svi = policy.move(SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO()))
            svi.step(x, y)  # x and y may still be on the CPU
            ```
        """
        return move(obj, self._placement, copy=copy)

    def wrap(self, model: Callable[..., Any]) -> Any:
        """A callable that runs an unchanged model or guide on this policy's device.

        Its arguments are copied at every call. A tensor that it reads from a closure, a global or
        an attribute is copied once, and again when it changes; `.refresh()` forces that. Other
        attributes are the model's own.

        Example:
            ```python
            mcmc = MCMC(NUTS(policy.wrap(model)), 50)
            mcmc.run(x, y)
            ```
        """
        return wrap(model, self._placement)

    def activate(self) -> AbstractContextManager[None]:
        """A context in which new tensors get this policy's device and dtype."""
        return activate(self._placement)

    def tensor(self, data: Any) -> Tensor:
        """A new tensor on this policy's device, from NumPy, pandas, lists or SciPy (as CSR).

        Integers stay integers, categories become their codes, and missing floats become NaN.
        """
        return as_tensor(data, self._placement)

    @one_at_a_time
    def audit(
        self, obj: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> AuditReport:
        """Report every tensor that is not on this policy's device, in its dtype.

        An object is inspected. A function is run once with `args` and `kwargs`, and so is a
        module, a guide or an `SVI` if either is given.

        Example:
            ```python
            print(policy.audit(model, args=(x, y)))  # each stray tensor, with its line
            ```
        """
        from ppl_devices.diagnose.audit import audit

        return audit(obj, self._placement, args, kwargs)

    @one_at_a_time
    def fit(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        steps: int,
        optim: Any = None,
        loss: Any = None,
        batches: Iterable[Any] | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        seed: int | None = None,
        checkpoint: str | PathLike[str] | None = None,
        checkpoint_every: float = 30.0,
        shard_sites: str | Sequence[str] | None = None,
        progress: bool = True,
    ) -> FitResult:
        """Run SVI, with the ELBO, its gradient and the update as one compiled step on the device.

        The parameter store, the guide and the optimiser move to the device, and are left as stock
        SVI would leave them. What cannot be traced runs as stock SVI, and `.engine.reason` says
        why. A loss that is not finite raises `NonFiniteLossError`. Ctrl-C returns the fit so far.

        Args:
            model: a Pyro model, called as `model(*args, **kwargs)`.
            guide: an autoguide or any other, called likewise.
            steps: how many updates to make.
            optim: a Pyro optimiser. By default, a new `Adam` with a learning rate of 0.01.
            loss: an ELBO or a loss function, as for `SVI`. By default `Trace_ELBO()`.
            batches: a `DataLoader` or another iterable, read again whenever it ends. Each step
                takes one item: a tuple, list or tensor goes before `args`, and a dict joins
                `kwargs`. Only that item need fit on the device.
            patience: stop early once a window of this many steps has a mean loss no lower than
                the best earlier window's.
            min_delta: by how much a window's mean loss must be lower.
            seed: the same seed gives the same fit on the same device and engine, and leaves the
                global random state alone. `None` draws from the global state, as `SVI` does.
            checkpoint: a folder to save into as the fit goes. The same call picks up from it.
            checkpoint_every: the seconds between two saves.
            shard_sites: under `torchrun`, the observed sites of which each rank has its own rows.
            progress: whether to show a progress bar.

        Example:
            ```python
            result = policy.fit(model, AutoNormal(model), args=(x, y), steps=2000, seed=0)
            result.guide.median()
            ```
        """
        from ppl_devices.inference.fitting.fit import fit

        return fit(
            self._options(progress),
            model,
            guide,
            args,
            kwargs,
            steps=steps,
            optim=optim,
            loss=loss,
            batches=batches,
            patience=patience,
            min_delta=min_delta,
            seed=seed,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            shard_sites=shard_sites,
        )

    @one_at_a_time
    def sample(
        self,
        model: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        draws: int = 1000,
        warmup: int = 1000,
        chains: int = 4,
        seed: int | None = None,
        init: Any = None,
        sites: str | Sequence[str] | None = None,
        thin: int = 1,
        target_accept: float = 0.8,
        max_depth: int = 10,
        checkpoint: str | PathLike[str] | None = None,
        checkpoint_every: float = 30.0,
        shard_chains: bool = False,
        shard_sites: str | Sequence[str] | None = None,
        progress: bool = True,
    ) -> SampleResult:
        """Run NUTS on an unchanged Pyro or PyMC model, with all chains on the device at once.

        It computes in float64 unless the policy has a dtype. Ctrl-C returns the draws so far.

        Args:
            model: a `pm.Model`, or a Pyro model, called as `model(*args, **kwargs)`.
            draws: how many draws each chain keeps.
            warmup: how many it makes first, and discards, to adapt the step size and the metric.
            chains: how many chains.
            seed: the same seed gives the same draws on the same device and engine. `None` takes a
                fresh one. The global random state is neither read nor changed.
            init: a `MapResult`, an autoguide, a dict of values, a Pyro init strategy or an earlier
                run; or one start for each chain, as a list or as values with a chain axis. Chains
                that would start together are moved apart. Other sites start at random.
            sites: the latent and deterministic sites to keep, or all. `*` matches any text.
                `predict` and the log likelihood need the latent ones; `resume` does not.
            thin: keep only every `thin`-th draw. `draws` counts the kept ones.
            target_accept: the acceptance rate to adapt to. A higher one takes smaller steps.
            max_depth: a draw takes fewer than `2**max_depth` leapfrog steps.
            checkpoint: a folder to save into as the run goes. The same call picks up from it.
            checkpoint_every: the seconds between two saves.
            shard_chains: under `torchrun`, divide the chains between the ranks.
            shard_sites: under `torchrun`, the observed sites of which each rank has its own rows.
            progress: whether to show a progress bar.

        Example:
            ```python
            run = policy.sample(model, args=(x, y), seed=0)  # a pm.Model takes no args
            print(run.summary())
            run.samples["slope"]  # (chain, draw)
            ```
        """
        from ppl_devices.inference.sampling.launch import checked_sharding
        from ppl_devices.inference.sampling.sample import sample

        return sample(
            self._options(progress),
            model,
            args,
            kwargs,
            draws=draws,
            warmup=warmup,
            chains=chains,
            seed=seed,
            init=init,
            sites=sites,
            thin=thin,
            target_accept=target_accept,
            max_depth=max_depth,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            sharding=checked_sharding(shard_chains, shard_sites),
        )

    @one_at_a_time
    def resume(
        self,
        run: Any,
        *,
        extra_draws: int,
        model: Any = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        shard_chains: bool = False,
        shard_sites: str | Sequence[str] | None = None,
        progress: bool = True,
    ) -> SampleResult:
        """The draws of `run` followed by new ones, made on this policy's device.

        Args:
            run: a `SampleResult` from any device, or a Pyro `MCMC` that has run. It is unchanged.
            extra_draws: how many more draws each chain keeps, with the run's `sites` and `thin`.
            model: with `args` and `kwargs`, in place of those that `run` holds. They must give the
                same log density.
            shard_chains: as for `sample`.
            shard_sites: as for `sample`.
            progress: whether to show a progress bar.

        Example:
            ```python
            run = policy.sample(model, args=(x, y), seed=0)
            longer = policy.resume(run, extra_draws=500)
            ```
        """
        from ppl_devices.inference.sampling.launch import checked_sharding
        from ppl_devices.inference.sampling.resume import resume

        return resume(
            self._options(progress),
            run,
            extra_draws=extra_draws,
            model=model,
            args=args,
            kwargs=kwargs,
            sharding=checked_sharding(shard_chains, shard_sites),
        )

    def to_arviz(self, obj: Any, **options: Any) -> Any:
        """`ppl_devices.to_arviz`, with the model run on this device and within `memory_limit`.

        Example:
            ```python
            run = policy.sample(model, args=(x, y), seed=0)
            idata = policy.to_arviz(run, posterior_predictive=True)  # for az.loo, az.plot_ppc, ...
            ```
        """
        from ppl_devices.export.to_arviz import to_arviz

        device = self.device if has_float64(self.device) else None  # Draws may be float64.
        return to_arviz(obj, **{"device": device, "memory_limit": self.memory_limit, **options})

    @one_at_a_time
    def predict(
        self,
        model: Any,
        posterior: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        sites: str | Sequence[str] | None = None,
        seed: int | None = None,
        draws: int | None = None,
        redraw: str | Sequence[str] = (),
        given: str | Sequence[str] = (),
        reduce: str | float | Sequence[str | float] | None = None,
        group_by_chain: bool | None = None,
    ) -> dict[str, Any]:
        """Predictive draws by site name, as CPU tensors (chain, draw, ...).

        Observed sites are drawn afresh unless they are `given`, and factors are skipped.
        The model need not broadcast over draws, which run in blocks that fit the device.

        Args:
            model: a `pm.Model`, or a Pyro model, called as `model(*args, **kwargs)`.
            posterior: a result of `sample`, `fit` or `find_map`, an `MCMC`, an `SVI`, a dict of
                samples, an export of `to_arviz`, or `None` for the prior.
            sites: what to return. By default, every site that the posterior does not fix.
            seed: fixes the draws. The global random state is neither read nor changed.
            draws: how many to take from a guide or the prior (1,000 by default), or from a
                single point (one). Of a posterior's own draws, how many to keep in each chain.
            redraw: latent sites to draw from the model and not the posterior, as for new groups.
            given: observed sites that keep the data passed. Summed-out discrete sites that they
                depend on, such as cluster labels, are drawn from their posterior given that data.
            reduce: `"mean"`, `"sd"` or a quantile such as `0.95`, to get that over all the draws
                without keeping them. With a list of these, each site has a dict keyed by them.
            group_by_chain: whether a dict's tensors start with (chain, draw) or with (draw). By
                default the model decides.

        Example:
            ```python
            run = policy.sample(model, args=(x, y), seed=0)
            x_new = torch.linspace(-2, 2, 5)
            policy.predict(model, run, args=(x_new,))["y"]  # (chain, draw, 5)
            policy.predict(model, run, args=(x_new,), reduce=[0.05, 0.95])["y"][0.95]
            ```
        """
        from ppl_devices.inference.prediction.predict import predict

        return predict(
            self._options(),
            model,
            posterior,
            args,
            kwargs,
            sites=sites,
            seed=seed,
            draws=draws,
            redraw=redraw,
            given=given,
            reduce=reduce,
            group_by_chain=group_by_chain,
        )

    @one_at_a_time
    def save(self, obj: Any, path: str | PathLike[str]) -> None:
        """Write `obj` to one file that opens on any device. If that fails, `path` is as it was.

        Args:
            obj: a result of `sample`, `fit` or `find_map`, a dict of samples, the parameter store,
                a guide, an optimiser, an `SVI` or an `MCMC`. Models and their data are not stored.
            path: the file.

        Example:
            ```python
            policy.save(policy.find_map(model, args=(x, y)), "best.safetensors")
            ```
        """
        from ppl_devices.inference.save import save

        save(obj, path)

    @one_at_a_time
    def load(self, path: str | PathLike[str], into: Any = None) -> Any:
        """Read a checkpoint onto this policy's device. No code in the file is run.

        Args:
            path: a file from `save`, or the folder given as `checkpoint=` to `sample` or `fit`.
            into: an `SVI`, guide, optimiser or parameter store to fill and return, which need never
                have been called. A fit loaded into an `SVI` or a guide is returned as a
                `FitResult`. Loading a saved `SVI` into one also restores the global random state.
                If the file does not fit, nothing changes.

        Example:
            ```python
            policy.sample(model, args=(x, y), seed=0, checkpoint="runs/slope")
            run = policy.load("runs/slope")  # in any process, even while that one is sampling
            ```
        """
        from ppl_devices.checkpoint.objects import load

        return load(path, self._placement, into)

    def sparse(self, matrix: Any) -> SparseMatrix:
        """Hold a sparse matrix for PyTensor graphs and PyMC models, in which it stays sparse.

        Example:
            ```python
            import pymc as pm, scipy.sparse as sp

            with pm.Model():
                X = policy.sparse(sp.random_array((100, 5000), density=0.01))
                pm.Normal("y", X @ pm.Normal("beta", shape=5000), observed=y.numpy())
            ```
        """
        from ppl_devices.sparse import sparse_matrix

        return sparse_matrix(matrix, None if self.dtype is None else dtype_name(self.dtype))

    @one_at_a_time
    def find_map(
        self,
        model: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        init: Any = None,
        integrate: str | Sequence[str] | None = None,
        progress: bool = True,
        tol: float | None = None,
        max_steps: int = 500,
        max_evaluations: int = 100_000,
        shard_sites: str | Sequence[str] | None = None,
    ) -> MapResult:
        """The posterior mode of a Pyro or PyMC model: constrained values, no Jacobian.

        It computes in float64 unless the policy has a dtype. Ctrl-C returns the best point so far.

        Args:
            model: a `pm.Model`, or a Pyro model, called as `model(*args, **kwargs)`.
            init: where to start: a dict of some or all constrained values, or an earlier result.
                A Pyro model also takes an autoguide or an init strategy.
            integrate: the variables to integrate out by Laplace's method, such as group effects.
                The others then maximise the marginal density, and these are at their mode.
            progress: whether to show a progress bar.
            tol: the most that the remaining Newton step may change any value: by default 1e-6, or
                1e-3 in float32. With Monte Carlo probes, the search ends within their error.
            max_steps: the budget of Newton steps.
            max_evaluations: the budget of gradients and Hessian-vector products.
            shard_sites: under `torchrun`, the observed sites of which each rank has its own rows.
                They are summed over ranks, and every other term is counted once. Every rank gets
                the same result, and all must call its `standard_errors` or `draw` together.

        Example:
            ```python
            best = policy.find_map(model, args=(x, y))  # for group effects, add integrate=[...]
            print(best.values["slope"], best.standard_errors("slope"))
            draws = best.draw(200)  # for to_arviz or predict
            ```
        """
        from ppl_devices.inference.mode.find_map import find_map

        return find_map(
            self._options(progress),
            model,
            args,
            kwargs,
            init=init,
            integrate=integrate,
            tol=tol,
            max_steps=max_steps,
            max_evaluations=max_evaluations,
            shard_sites=shard_sites,
        )

    def lstsq(self, a: Tensor, b: Tensor, *, rtol: float | None = None) -> Tensor:
        """The `x` of least norm among those that minimise `a @ x - b`, at any rank.

        Like `pinv` and `solve`, it computes in at least float32 whatever autocast says, returns
        the inputs' dtype on this policy's device, and refuses work that cannot fit. A tall `a` is
        read in blocks of rows from wherever it is.

        Args:
            a: a matrix, or a batch of them.
            b: a vector or a matrix, or a batch of either.
            rtol: singular values up to this share of the largest count as zero, once the columns
                of `a` have unit norm. By default, the epsilon of its dtype.
        """
        return linalg.lstsq(a, b, rtol, self._options())

    def pinv(self, a: Tensor, *, rtol: float | None = None) -> Tensor:
        """The pseudoinverse of a matrix or a batch of them; see `lstsq`."""
        return linalg.pinv(a, rtol, self._options())

    def solve(self, a: Tensor, b: Tensor, *, rtol: float | None = None) -> Tensor:
        """The `x` for which `a @ x = b`. A singular `a` is an error; see `lstsq`."""
        return linalg.solve(a, b, rtol, self._options())

    def full_precision(self, fn: Callable[..., T]) -> Callable[..., T]:
        """A function or module that computes in at least float32, forward and backward.

        Autocast is off inside it. Half-precision arguments, weights and captured tensors are
        widened, and the results stay wide. It moves nothing.
        """
        return full_precision(fn)

    def chunked(
        self,
        fn: Callable[..., T],
        dim: int = 0,
        *,
        split: Sequence[int | str] | None = None,
        out_dim: int | None = None,
        max_elements: int = 2**31,
    ) -> Callable[..., T]:
        """A function or module that splits a batch too large for 32-bit indices or for memory.

        After such an error it halves the pieces, and remembers the size that worked. It moves
        nothing.

        Args:
            fn: must treat the items of a batch independently.
            dim: the batch axis of the arguments.
            split: the arguments to split, by position or name. By default, every tensor whose size
                along `dim` is that of the first.
            out_dim: the batch axis of the outputs, if it is not `dim`.
            max_elements: no piece reaches this many elements or memory offsets.

        Example:
            ```python
            padded = policy.chunked(torch.nn.ReflectionPad2d(1))(torch.randn(64, 3, 32, 32))
            ```
        """
        return guarded(fn, Chunker(dim, split, out_dim, max_elements, self._options()), "chunked")

    @one_at_a_time
    def compare(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> ComparisonReport:
        """Tell rounding from a fault: run a function or a Pyro model here and on the CPU.

        Outputs, sites and gradients are compared, from the same inputs and sampled values. The
        report's `.verdict` is `"exact"`, `"rounding"` or `"mismatch"`.

        Example:
            ```python
            policy.compare(model, args=(x, y)).verdict
            ```
        """
        from ppl_devices.diagnose.comparing.compare import compare

        return compare(fn, self._placement, args, kwargs)

    @one_at_a_time
    def profile(
        self,
        model: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        chains: Sequence[int] = (4, 256),
        seconds: float = 60.0,
    ) -> ProfileReport:
        """Is the move worth it? Time a model's gradient here and on the CPU.

        The report is a table, eager and compiled, with the peak memory and a recommendation.

        Args:
            model: a `pm.Model`, or a Pyro model, called as `model(*args, **kwargs)`.
            chains: the numbers of chains to time.
            seconds: about how long it may take. What does not fit is estimated or left out.

        Example:
            ```python
            print(policy.profile(model, args=(x, y), chains=(4, 256)))
            ```
        """
        from ppl_devices.diagnose.profiling.profile import profile

        return profile(
            model,
            args,
            kwargs,
            self._placement,
            self.memory_limit,
            self.compile,
            chains,
            seconds=seconds,
        )
