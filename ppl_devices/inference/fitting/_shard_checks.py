"""What must hold for the mean of the ranks' losses to be the loss of all the rows."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import torch
from pyro import infer
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.utils.data import DataLoader

from ppl_devices.core.errors import DisagreementError, UnsupportedTypeError, warn
from ppl_devices.core.random import seeded, set_random_states
from ppl_devices.core.tolerances import rank_tolerance
from ppl_devices.core.torch_private import tree_leaves
from ppl_devices.inference.fitting._batches import Call
from ppl_devices.inference.fitting._identity import difference, sketches_of
from ppl_devices.inference.fitting._memory import Memory
from ppl_devices.inference.fitting._stock import Site, StockSteps, log_probs
from ppl_devices.models.errors import ModelError
from ppl_devices.models.pyro.shards import check_sharded_sites
from ppl_devices.models.shards_survey import (
    local_latent,
    used_by_row,
    warn_of_copy,
)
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


def check_loss(loss: Any) -> None:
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

    def __init__(self, stock: StockSteps) -> None:
        super().__init__()
        self._states = stock.random_states()

    def _pyro_sample(self, msg: Site) -> None:
        set_random_states(self._states)


class ShardChecks:
    """Each check is a collective, and raises on every rank or on none."""

    def __init__(
        self,
        names: Sequence[str],
        stock: StockSteps,
        memory: Memory,
        batches: Iterable[Any] | None,
        ranks: Ranks,
    ) -> None:
        self._batches, self._is_first = batches, True
        self._names, self._stock, self._memory, self._ranks = names, stock, memory, ranks

    def check(self, sites: Sequence[Site], call: Callable[[], Call]) -> None:
        """`sites` are those of a step whose update has not been made."""
        with self._ranks.together():
            model = self._checked_model(sites)
        if self._ranks.size == 1:
            return
        if self._is_first:
            self._is_first = False
            self._compare_frozen()
            for name in self._names:
                self._refuse_whole_size(model[name], sites)
                self._refuse_whole_scale(model[name], model, call)
                self._refuse_entries_by_row(model[name], model, call)
                self._warn_of_copies(model[name])
        # Noise with a row's shape, such as a subsample, moves the ranks' streams apart.
        if self._disagreement(sites) is not None:
            self.confirm(call)

    def explain(self, error: Exception, call: Callable[[], Call]) -> Exception:
        """Pyro rejects weights under enumeration before `check` can say why. No collective."""
        if isinstance(error, ValueError):
            with self._run_apart(call) as sites:
                try:
                    if {site["name"] for site in sites} >= set(self._names):
                        self._checked_model(sites)
                except ModelError as cause:
                    return cause
        return error

    def confirm(self, call: Callable[[], Call]) -> None:
        """Compare the unsharded terms in a run of their own."""
        if self._ranks.size == 1:
            return
        with self._ranks.together(), self._run_apart(call) as sites:
            why = self._disagreement(sites)
        if why is not None:
            raise DisagreementError(why)

    def check_update(self) -> None:
        stock = self._stock
        values = {name: each.detach() for name, each in stock.parameters.items()}
        written = set(map(id, stock.buffers))
        buffers = {path: x for path, x in self._memory.buffers().items() if id(x) in written}
        first, *others = self._ranks.gather([sketches_of(buffers), sketches_of(values)])
        for rank, other in enumerate(others, 1):
            if why := difference(first[0], other[0], 30):
                raise DisagreementError(
                    f"A step writes other values to a tensor on rank {rank} than on rank 0 "
                    f"({why}). Batch normalisation over sharded rows does that, and is not a sum "
                    "over rows. Use LayerNorm, or put the layer in eval mode."
                )
            if why := difference(first[1], other[1], 30):
                raise DisagreementError(
                    f"One gradient gave other parameters on rank {rank} than on rank 0 ({why}). "
                    "Give every rank the same optimiser, in the same state."
                )

    def _checked_model(self, sites: Sequence[Site]) -> dict[str, Site]:
        model = _model_sites(sites)
        check_sharded_sites(model, self._names)
        _refuse_running_baselines(sites)
        _refuse_summing_out(sites, self._names)
        return model

    def _compare_frozen(self) -> None:
        """They may reach only the sharded sites, which are expected to differ."""
        with self._ranks.together():
            own = sketches_of(self._memory.frozen_parameters())
        first, *others = self._ranks.gather(own)
        for rank, other in enumerate(others, 1):
            if why := difference(first, other):
                raise DisagreementError(
                    f"Ranks 0 and {rank} disagree about a parameter that is not trained: {why}. "
                    "Load the same weights on every rank, or set one seed before making them."
                )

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

    def _refuse_whole_scale(
        self, site: Site, model: Mapping[str, Site], call: Callable[[], Call]
    ) -> None:
        """The same mistake, made with `poutine.scale` or with a subsample of the model's own."""
        with self._ranks.together():
            seen = _length(site["value"])
            if self._batches is not None:
                held = _rows_of(self._batches)
            else:
                args, kwargs = call()
                held = max(map(_length, tree_leaves([site["value"], args, dict(kwargs)])))
            weight = _weight(site, model) / self._ranks.size  # `Weighted` has been at it.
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

    def _refuse_entries_by_row(
        self, site: Site, model: Mapping[str, Site], call: Callable[[], Call]
    ) -> None:
        """With equally long shards, what has an entry for each row has one shape on all ranks."""
        rows = max(site["value"].shape, default=0)
        lengths = self._ranks.gather((rows, bool(self._as_long_as(rows, model))))
        if rows < 2 or set(lengths) != {(rows, True)}:
            return
        with self._ranks.together(), self._run_apart(call) as sites:
            model, own = _model_sites(sites), []
            tensors = self._as_long_as(rows, model)

            def gradients(term: Tensor) -> dict[str, Tensor]:
                found = torch.autograd.grad(
                    term, list(tensors.values()), retain_graph=True, materialize_grads=True
                )
                return dict(zip(tensors, found, strict=True))

            for _, log_prob in log_probs([model[site["name"]]]):
                shapes = {name: each.shape for name, each in tensors.items()}
                own = used_by_row(log_prob, rows, shapes, gradients)
        first, *others = self._ranks.gather(own)
        for name in first:
            if all(name in other for other in others):
                raise local_latent(
                    name,
                    f'has an entry for each of a rank\'s rows of the sharded site "{site["name"]}"',
                    "If the ranks do mean the same entries, make the shards differ in length.",
                )

    def _as_long_as(self, rows: int, model: Mapping[str, Site]) -> dict[str, Tensor]:
        latents = {name: site["value"] for name, site in model.items() if not site["is_observed"]}
        return {
            name: each
            for name, each in {**latents, **self._stock.parameters}.items()
            if isinstance(each, Tensor) and each.requires_grad and rows in each.shape
        }

    def _warn_of_copies(self, site: Site) -> None:
        terms = [log_prob.detach() for _, log_prob in log_probs([site])]
        first, *others = self._ranks.gather(sketches_of({"data": [site["value"], *terms]}))
        if first in others and any(each[2] for each in first.values()):
            warn_of_copy(1 + others.index(first), [site["name"]])

    @contextmanager
    def _run_apart(self, call: Callable[[], Call]) -> Iterator[list[Site]]:
        """The sites of a run that leaves no mark, with the same noise on every rank."""
        with self._memory.unmarked(), seeded(0):
            yield self._stock.evaluate(call(), lambda: _SameNoise(self._stock))[1]

    def _disagreement(self, sites: Sequence[Site]) -> str | None:
        unsharded = [s for s in sites if s["name"] not in self._names and not site_is_subsample(s)]
        terms: dict[str, list[tuple[float, float]]] = {}
        for name, log_prob in log_probs(unsharded):
            terms.setdefault(name, []).append(_total_and_slack(log_prob.detach()))
        first, *others = self._ranks.gather(terms)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                own, theirs = first.get(name, []), other.get(name, [])
                if len(own) != len(theirs):
                    return (
                        f'The site "{name}" is on only one of ranks 0 and {rank}. Every site that '
                        "is not in shard_sites must be on all."
                    )
                for (a, slack), (b, _) in zip(own, theirs, strict=True):
                    if abs(a - b) > slack:
                        return (
                            f'The ranks disagree about the site "{name}": its log probability is '
                            f"{a:.9g} on rank 0 and {b:.9g} on rank {rank}. If it is observed and "
                            "each rank has its own rows, add it to shard_sites. Otherwise keep it, "
                            "in the model and the guide, from depending on a rank's rows."
                        )
        return None


def _total_and_slack(log_prob: Tensor) -> tuple[float, float]:
    size = float(log_prob.abs().nan_to_num(0.0, 0.0).sum())
    return float(log_prob.sum()), rank_tolerance(log_prob.dtype) * (1 + size)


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
    """The logarithm of a sum over a latent's values is not a sum over rows."""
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
                    raise ModelError(
                        f'The sharded site "{site["name"]}" depends on "{name}", which each rank '
                        "would sum out by itself, as if it had its own. Sample or enumerate "
                        f'"{name}" in the guide, or fit each of its values in turn.'
                    )


def _since_last(sites: Sequence[Site], name: str) -> Sequence[Site]:
    """Those of the present particle."""
    return sites[max((i + 1 for i, site in enumerate(sites) if site["name"] == name), default=0) :]


def _weight(site: Site, model: Mapping[str, Site]) -> float:
    """Its scale over that of the priors, as a whole model may be scaled. NaN if rows differ."""

    def scale(each: Site) -> float:
        value = each["scale"]
        return math.nan if isinstance(value, Tensor) and value.numel() != 1 else float(value)

    latents = [x for x in model.values() if not (x["is_observed"] or site_is_subsample(x))]
    return scale(site) / min((x for x in map(scale, latents) if x > 0), default=1.0)


def _length(value: Any) -> int:
    shape = getattr(value, "shape", ())
    return int(shape[0]) if isinstance(shape, tuple) and shape else 0


def _rows_of(source: Iterable[Any]) -> int | None:
    if isinstance(source, DataLoader):
        return len(source.dataset) if isinstance(source.dataset, Sized) else None
    if not isinstance(source, list | tuple):
        return None
    arrays = ((x for x in tree_leaves(item) if getattr(x, "ndim", 0)) for item in source)
    return sum(len(next(each, ())) for each in arrays)
