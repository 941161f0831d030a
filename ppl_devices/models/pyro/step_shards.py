"""What must hold for the mean of the ranks' losses to be the loss of all the rows."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from pyro import infer
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.utils.data import DataLoader

from ppl_devices.core.errors import DisagreementError, UnsupportedTypeError, warn
from ppl_devices.core.random import random_states, seeded, set_random_states
from ppl_devices.core.torch_private import tree_leaves
from ppl_devices.models import shard_checks as checks
from ppl_devices.models.errors import ModelError
from ppl_devices.models.pyro._run import Site
from ppl_devices.models.pyro.scores import log_probs, log_probs_by_name
from ppl_devices.models.pyro.shards import check_sharded_sites, summed_by_each_rank
from ppl_devices.models.sketch import Sketches
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.transfer.pyro_private import enumeration_dim

# In each, the loss and its gradient are linear in an observed site's log probability.
_LINEAR_LOSSES = (
    infer.Trace_ELBO,
    infer.TraceMeanField_ELBO,
    infer.TraceGraph_ELBO,
    infer.TraceEnum_ELBO,
)
_PARTICLES = "num_particles_vectorized"

# Gives the model's `args` and `kwargs` for one step.
Call = Callable[[], Any]


class RunningFit(Protocol):
    """What the checks read of a running fit."""

    device: torch.device
    parameters: dict[str, Tensor]
    buffers: list[Tensor]  # Those that a step writes to.

    def evaluate(
        self, call: Any, noise: Callable[[], AbstractContextManager[Any]]
    ) -> tuple[float, list[Site]]: ...

    def undoing(self) -> AbstractContextManager[object]: ...

    def changing_tensors(self) -> dict[str, Tensor]: ...

    def frozen_parameters(self) -> dict[str, Tensor]: ...


def check_loss(loss: object) -> None:
    is_method = getattr(loss, "__name__", None) == "differentiable_loss"
    if type(getattr(loss, "__self__", None) if is_method else loss) not in _LINEAR_LOSSES:
        raise UnsupportedTypeError(
            f"With shard_sites, the loss must be a sum over the rows, and "
            f"{getattr(loss, '__name__', type(loss).__name__)} is not known to be one. Use "
            f"{', '.join(kind.__name__ for kind in _LINEAR_LOSSES)}, or fit in one process."
        )


class Weighted(Messenger):
    """Counts the named observations `factor` times."""

    def __init__(self, names: Sequence[str], factor: int) -> None:
        super().__init__()
        self._names, self._factor = names, factor

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self._names and msg["is_observed"]:
            msg["scale"] = msg["scale"] * self._factor


class _SameNoise(Messenger):
    """Every site draws from the start of one stream, whatever the sites before it drew."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._states = random_states([device])

    def _pyro_sample(self, msg: Site) -> None:
        set_random_states(self._states)


class ShardChecks:
    """Each check is a collective, and raises on every rank or on none."""

    def __init__(
        self, names: Sequence[str], fit: RunningFit, batches: Iterable[object] | None, ranks: Ranks
    ) -> None:
        self._names, self._fit, self._batches, self._ranks = names, fit, batches, ranks
        self._is_first = True

    def check(self, sites: Sequence[Site], call: Call) -> None:
        """`sites` are those of a step whose update has not been made."""
        with self._ranks.together():
            model = self._checked_model(sites)
        if self._ranks.size == 1:
            return
        terms = self._gathered_terms(sites)
        if self._is_first:
            self._is_first = False
            # These may reach only the sharded sites, which are expected to differ.
            frozen = self._gathered_values(self._fit.frozen_parameters)
            if why := checks.parameters_disagree(frozen):
                raise DisagreementError(why)
            for name in self._names:
                self._refuse_whole_size(model[name], sites)
                self._refuse_whole_scale(model[name], model, call)
                self._refuse_latents_by_row(model[name], model, call)
            data = {name: model[name]["value"] for name in self._names}
            checks.warn_of_copies(data, [terms], self._ranks)
        # Noise with a row's shape, such as a subsample, moves the ranks' streams apart.
        if checks.terms_disagree(terms, self._names):
            self.confirm(call)

    def explain(self, error: Exception, call: Call) -> Exception:
        """Pyro rejects weights under enumeration before `check` can say why. No collective."""
        if isinstance(error, ValueError):
            with self._run_apart(call) as sites:
                try:
                    if {site["name"] for site in sites} >= set(self._names):
                        self._checked_model(sites)
                except ModelError as cause:
                    return cause
        return error

    def confirm(self, call: Call) -> None:
        """Compare the unsharded terms in a run of their own."""
        if self._ranks.size == 1:
            return
        with self._ranks.together(), self._run_apart(call) as sites:
            terms = self._gathered_terms(sites)
        if why := checks.terms_disagree(terms, self._names):
            raise DisagreementError(why)

    def check_update(self) -> None:
        fit, written = self._fit, set(map(id, self._fit.buffers))
        buffers = self._gathered_values(
            lambda: {path: x for path, x in fit.changing_tensors().items() if id(x) in written}
        )
        for path, rank in checks.differences(buffers).items():
            raise DisagreementError(
                f"A step writes other values to {path} on rank {rank} than on rank 0. Batch "
                "normalisation over sharded rows does that, and is not a sum over rows. Use "
                "LayerNorm, or put the layer in eval mode."
            )
        for name, rank in checks.differences(self._gathered_values(lambda: fit.parameters)).items():
            raise DisagreementError(
                f'One gradient gave "{name}" other values on rank {rank} than on rank 0. Give '
                "every rank the same optimiser, in the same state."
            )

    def _gathered_values(self, values: Callable[[], Mapping[str, Tensor]]) -> list[Sketches]:
        with self._ranks.together():
            own = checks.sketch_values(values())
        return self._ranks.gather(own)

    def _gathered_terms(self, sites: Sequence[Site]) -> list[Sketches]:
        terms = log_probs_by_name(site for site in sites if not site_is_subsample(site))
        return self._ranks.gather(checks.sketch_terms(terms))

    def _checked_model(self, sites: Sequence[Site]) -> dict[str, Site]:
        model = _model_sites(sites)
        check_sharded_sites(model, self._names)
        _refuse_running_baselines(sites)
        _refuse_summing_out(sites, self._names)
        return model

    def _refuse_whole_size(self, site: Site, sites: Sequence[Site]) -> None:
        """A plate that is told the number of all ranks' rows would have each rank stand for all."""
        drawn = {x["name"] for x in sites if site_is_subsample(x) and x["fn"].subsample_size}
        streamed = None if self._batches is None else _rows_of(self._batches)
        plates = {
            frame.name: (frame.full_size, frame.size if self._batches is None else streamed)
            for frame in site["cond_indep_stack"]
            if frame.full_size not in (None, frame.size) and frame.name not in drawn
        }
        found = self._ranks.gather(plates)
        for name in found[0]:
            sizes, rows = zip(*(each.get(name, (None, None)) for each in found), strict=True)
            if None not in rows and set(sizes) == {sum(rows)}:
                raise ModelError(
                    f'The plate "{name}" has the size {sizes[0]}, which is the number of all '
                    "ranks' rows, so the sum over ranks would count the data several times. Give "
                    f"it the rank's own number of rows ({rows[0]} on rank 0)."
                )

    def _refuse_whole_scale(self, site: Site, model: Mapping[str, Site], call: Call) -> None:
        """The same mistake, made with `poutine.scale` or with a subsample of the model's own."""
        with self._ranks.together():
            seen = _length(site["value"])
            if self._batches is not None:
                held = _rows_of(self._batches)
            else:
                args, kwargs = call()
                held = max(map(_length, tree_leaves([site["value"], args, dict(kwargs)])))
            weight = _weight(site, model) / self._ranks.size  # `Weighted` multiplied it by this.
        found = self._ranks.gather((weight, seen, held or 0))
        total, size = sum(held for _, _, held in found), self._ranks.size
        if not all(held and math.isclose(w * seen, total, rel_tol=1e-6) for w, seen, held in found):
            return
        message = (
            f'Each rank scales its rows of "{site["name"]}" up to {total}, which is the number of '
            "all ranks' rows, so the sum over ranks would count the data several times. Scale "
            f"them to the rank's own number of rows ({found[0][2]} on rank 0)."
        )
        # A weight of 2 on each of two equal shards may be meant.
        if not all(seen * size == total for _, seen, _ in found):
            raise ModelError(message)
        warn(f"{message} If every row is meant to count {size} times, all is well.")

    def _refuse_latents_by_row(self, site: Site, model: Mapping[str, Site], call: Call) -> None:
        def pointwise(rows: int) -> checks.Pointwise | None:
            if not self._with_an_axis_of(rows, model):
                return None
            again = _model_sites(run.enter_context(self._run_apart(call)))
            tensors = self._with_an_axis_of(rows, again)

            def gradients(term: Tensor) -> dict[str, Tensor]:
                found = torch.autograd.grad(
                    term, list(tensors.values()), retain_graph=True, materialize_grads=True
                )
                return dict(zip(tensors, found, strict=True))

            shapes = {name: each.shape for name, each in tensors.items()}
            scored = log_probs([again[site["name"]]])
            return next(((log_prob, shapes, gradients) for _, log_prob in scored), None)

        with ExitStack() as run:  # Undoing the run writes to tensors that its graph needs.
            checks.refuse_latents_by_row(site["name"], site["value"], pointwise, self._ranks)

    def _with_an_axis_of(self, rows: int, model: Mapping[str, Site]) -> dict[str, Tensor]:
        latents = {name: site["value"] for name, site in model.items() if not site["is_observed"]}
        return {
            name: each
            for name, each in {**latents, **self._fit.parameters}.items()
            if isinstance(each, Tensor) and each.requires_grad and rows in each.shape
        }

    @contextmanager
    def _run_apart(self, call: Call) -> Iterator[list[Site]]:
        """The sites of a run that leaves no mark, with the same noise on every rank."""
        with self._fit.undoing(), seeded(0):
            yield self._fit.evaluate(call(), lambda: _SameNoise(self._fit.device))[1]


def _model_sites(sites: Sequence[Site]) -> dict[str, Site]:
    """The model's sites follow the guide's, and replace them. The particles' plate is left out."""
    return {
        site["name"]: site
        | {"cond_indep_stack": [x for x in site["cond_indep_stack"] if x.name != _PARTICLES]}
        for site in sites
        if site["is_observed"] or not site["infer"].get("is_auxiliary")
    }


def _refuse_running_baselines(sites: Sequence[Site]) -> None:
    for site in sites:
        if site["infer"].get("baseline", {}).get("use_decaying_avg_baseline"):
            raise ModelError(
                f'The running baseline of "{site["name"]}" would follow each rank\'s own rows. '
                "With shard_sites, use a baseline_value or an nn_baseline, or enumerate the site."
            )


def _refuse_summing_out(sites: Sequence[Site], names: Sequence[str]) -> None:
    for index, site in enumerate(sites):
        if site["name"] not in names:
            continue
        # A site that the guide enumerates comes twice, and is averaged over, which is linear.
        earlier = _since_last(sites[:index], site["name"])
        counts = Counter(each["name"] for each in earlier)
        dims = {enumeration_dim(each): each["name"] for each in earlier}
        for _, log_prob in log_probs([site]):
            for dim, name in dims.items():
                if dim and counts[name] == 1 and log_prob.dim() >= -dim and log_prob.shape[dim] > 1:
                    remedy = "sample or enumerate it in the guide"
                    raise summed_by_each_rank(site["name"], f'"{name}"', remedy)


def _since_last(sites: Sequence[Site], name: str) -> Sequence[Site]:
    """The sites after the last one of this name, which are those of the present particle."""
    return sites[max((i + 1 for i, site in enumerate(sites) if site["name"] == name), default=0) :]


def _weight(site: Site, model: Mapping[str, Site]) -> float:
    """Its scale over that of the priors, as a whole model may be scaled. NaN if rows differ."""

    def scale(each: Site) -> float:
        value = each["scale"]
        return math.nan if isinstance(value, Tensor) and value.numel() != 1 else float(value)

    latents = [x for x in model.values() if not (x["is_observed"] or site_is_subsample(x))]
    return scale(site) / min((x for x in map(scale, latents) if x > 0), default=1.0)


def _length(value: object) -> int:
    shape = getattr(value, "shape", ())
    return int(shape[0]) if isinstance(shape, tuple) and shape else 0


def _rows_of(source: Iterable[object]) -> int | None:
    if isinstance(source, DataLoader):
        return len(source.dataset) if isinstance(source.dataset, Sized) else None
    if not isinstance(source, list | tuple):
        return None
    arrays = ((x for x in tree_leaves(item) if getattr(x, "ndim", 0)) for item in source)
    return sum(len(next(each, ())) for each in arrays)
