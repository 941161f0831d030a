"""Warnings about draws that should not be trusted, each with the remedy that fits."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.inference.sampling._diagnostics import (
    Array,
    Ranked,
    bfmi,
    f_tail,
    halves,
    plain_r_hat,
    suspects,
)
from ppl_devices.models.batched import Evaluator
from ppl_devices.models.errors import ModelError, without_values
from ppl_devices.nuts.metric import MANY_CHAINS
from ppl_devices.results.sample import SampleResult, dropped_latents

_FEWEST_DRAWS = 8
_STUCK_ACCEPTANCE = 0.1
_SATURATED_SHARE = 0.01
_HIGH_R_HAT = 1.05
_HIGH_NESTED_R_HAT = 1.01
_FALSE_ALARM_RATE = 1e-3
# Short chains have a high R-hat even once they have converged. Among many, its limit allows for an
# autocorrelation time this long, which can be generous where nested R-hat judges them too.
_MEMORY_IN_GROUPS, _MEMORY_WITHOUT_GROUPS = 25, 3
_RANKS_SATURATE = 1.5  # Chains in two distant modes have a rank-normalised R-hat near 1.7.
_LOW_ESS_A_CHAIN, _LOW_ESS = 100, 400
_LOW_BFMI, _FEWEST_FOR_BFMI = 0.3, 50
_MOST_DIAGNOSED, _FEWEST_AFTER_THINNING = 2**16, 50  # draws in all, and a chain
_MOST_COMPARED = 500  # draws, in the search for what goes with divergences
_VALIDATED_COORDINATES = 4


def warn_if_invalid(model: Evaluator, positions: Tensor) -> None:
    """Steps are not validated, so a probability above 1 or a negative rate can go unnoticed.

    Of `positions` (chain, draw, dimension), the outermost are the likeliest to be invalid.
    """
    chains, draws, dimension = positions.shape
    columns = positions[..., :: math.ceil(dimension / _VALIDATED_COORDINATES)].flatten(0, 1)
    rows = {*columns.argmin(0).tolist(), *columns.argmax(0).tolist(), chains * draws - 1}
    try:
        for row in sorted(rows):
            model.check(positions[divmod(row, draws)].cpu(), "a draw")
    except ModelError as error:
        if error.kind in ("parameter", "support"):
            # Torch's own message fits better than ours, which has advice on starting points.
            found = without_values(error.__cause__ or error)
            where = f' (site "{error.site}")' if error.site else ""
            warn(
                f"The posterior is probably wrong, as it has draws at which the model is not "
                f"valid{where}: {found}. Constrain the latent sites so that this cannot happen, "
                f"with a prior on the right support or with a link function."
            )


def warn_of_trouble(run: SampleResult) -> None:
    in_float32 = run.stats["lp"].dtype is torch.float32
    rounding = " The run is in float32, whose rounding can cause this: try dtype=torch.float64."
    with np.errstate(all="ignore"):  # A constant has figures that are NaN, and pass.
        is_stuck = _stuck_chains(run)
        findings = [
            *_of_missing_values(run),
            *_of_stuck_chains(is_stuck),
            *_of_divergences(run, is_stuck),
            *_of_tree_depth(run),
            *_of_mixing(run),
        ]
        findings = [each + rounding * in_float32 for each in findings]
        findings += [*_of_transient(run)] or _of_energy(run)  # A transient lowers E-BFMI too.
    for finding in findings:
        warn(finding)


def _of_missing_values(run: SampleResult) -> Iterator[str]:
    """If the model fails at a draw, all its sites are NaN there, so one site is checked."""
    latent = (x for name, x in run.samples.items() if name in run.state.shapes and x.numel())
    if (value := next(latent, None)) is None:
        return
    if count := int(value.reshape(*value.shape[:2], -1)[..., 0].isnan().sum()):
        yield (
            f"{count} draws are NaN, because rounding decides whether the model can be evaluated "
            f"there. If it factorises a covariance, add more to the diagonal."
        )


def _stuck_chains(run: SampleResult) -> Tensor:
    acceptance = run.stats["acceptance_rate"]
    return (acceptance.nanmean(1) < _STUCK_ACCEPTANCE) & (acceptance.shape[1] >= _FEWEST_DRAWS)


def _of_stuck_chains(is_stuck: Tensor) -> Iterator[str]:
    if count := int(is_stuck.sum()):
        yield (
            f"{count} of {len(is_stuck)} chains rejected nearly every step, so their draws do not "
            f"represent the posterior. Pass an init= near it, or warm up for longer."
        )


def _of_divergences(run: SampleResult, is_stuck: Tensor) -> Iterator[str]:
    """A stuck chain diverges all the time, but smaller steps are no remedy for that."""
    diverging, state = run.stats["diverging"], run.state
    if is_stuck.any() and not diverging[~is_stuck].any():
        return
    if count := int(diverging.sum()) + state.thinned_divergences:
        target = f"aise target_accept from {state.settings.target_accept:g}"
        remedy = f"R{target}, or reparameterise the model (non-centred, for a hierarchy)."
        sites = {name: x for name, x in _diagnosed(run).items() if name in run.samples}
        if culprit := _what_goes_with(diverging & ~is_stuck[:, None], sites):
            remedy = (
                f"They come where {culprit}. If it sets the scale of other sites, write those "
                f"non-centred; otherwise r{target}."
            )
        marked = "them" if state.thin == 1 else "those that thin= kept"
        yield (
            f"{count} of {diverging.numel() * state.thin} draws ended in a divergence, so the "
            f'posterior may be biased. {remedy} run.stats["diverging"] marks {marked}.'
        )


def _what_goes_with(diverging: Tensor, sites: dict[str, Tensor]) -> str | None:
    """The site with the element whose divergent draws lie furthest to one side of all its draws."""

    def spaced(mask: Tensor) -> tuple[Tensor, ...]:
        places = mask.nonzero()
        return places[:: -(-len(places) // _MOST_COMPARED)].unbind(1)

    if not diverging.any():
        return None
    divergent, everywhere = spaced(diverging), spaced(torch.ones_like(diverging))
    shifts = {}
    for name, value in sites.items():
        strongest = []
        for part in value.reshape(*diverging.shape, -1).split(2**12, dim=2):
            these, usual = part[divergent].double(), part[everywhere].double()
            if (these > 0).all() and (usual > 0).all():
                these, usual = these.log(), usual.log()
            shift = (these.mean(0) - usual.mean(0)) / usual.std(0, correction=0)
            strongest.append(max(shift.nan_to_num(0, 0, 0).tolist(), key=abs))
        # The largest of many elements' shifts is large by chance.
        chance = (1.5 + math.sqrt(2 * math.log(value[0, 0].numel()))) / len(divergent[0]) ** 0.5
        if abs(largest := max(strongest, key=abs)) > max(0.5, chance):
            shifts[f'"{name}" is {"small" if largest < 0 else "large"}'] = abs(largest) - chance
    return max(shifts, key=shifts.__getitem__, default=None)


def _of_tree_depth(run: SampleResult) -> Iterator[str]:
    saturated = run.stats["reached_max_treedepth"]
    if (count := int(saturated.sum())) > _SATURATED_SHARE * saturated.numel():
        yield (
            f"{count} of {saturated.numel()} draws stopped at the maximum tree depth, so the "
            f"chains move slowly. Raise max_depth from {run.state.settings.max_depth}, or warm up "
            f"for longer."
        )


def _diagnosed(run: SampleResult) -> dict[str, Tensor]:
    """The latent sites. If some were not kept, all that was kept has to stand in for them."""
    sites = {name: run.samples[name] for name in run.state.shapes if name in run.samples}
    if dropped_latents(run):
        sites = run.samples | {"lp": run.stats["lp"]}
    return {name: x for name, x in sites.items() if x.is_floating_point() and x.numel()}


def _of_mixing(run: SampleResult) -> Iterator[str]:
    (chains, draws), groups = run.stats["diverging"].shape, run.state.groups
    if draws < _FEWEST_DRAWS and groups is None:
        return
    sites = _diagnosed(run)
    # Thinning a very long run saves time, and hardly changes a figure that is near its limit.
    step = max(1, min(chains * draws // _MOST_DIAGNOSED, draws // _FEWEST_AFTER_THINNING))
    names, values = suspects({name: value[:, ::step] for name, value in sites.items()})
    ranked = Ranked(values)

    alarm = None
    if groups is not None:
        elements = sum(value[0, 0].numel() for value in sites.values())
        alarm = _nested_alarm(ranked, names, groups.numpy(), elements)
    # Nested R-hat misses chains of one group that stay apart.
    if alarm is None and draws >= _FEWEST_DRAWS:
        limit = _HIGH_R_HAT
        if groups is not None or chains >= MANY_CHAINS:
            memory = _MEMORY_WITHOUT_GROUPS if groups is None else _MEMORY_IN_GROUPS
            limit = max(limit, round(math.sqrt(1 + memory / (draws // 2)), 2))
        r_hat = ranked.r_hat() if limit < _RANKS_SATURATE else plain_r_hat(halves(values))
        alarm = _alarm("R-hat", limit, names, r_hat)
    if alarm is not None:
        yield (
            f"{alarm}, so the chains have not converged. Warm up for longer, draw more with "
            f"policy.resume, or look for several modes."
        )

    # Each converged chain gives at least one independent draw, so enough chains need no check.
    if draws >= _FEWEST_DRAWS and chains < _LOW_ESS:
        ess, limit = ranked.ess(), min(_LOW_ESS, _LOW_ESS_A_CHAIN * chains)
        if (ess < limit).any():
            yield (
                f"The effective sample size (ESS) is below {limit} for "
                f"{_worst_first(names, -ess, -limit)} (down to {np.nanmin(ess):.0f}), so means and "
                f"quantiles are unreliable. Draw more with policy.resume."
            )


def _nested_alarm(
    ranked: Ranked, names: Sequence[str], groups: np.ndarray, elements: int
) -> str | None:
    """Small groups of short chains exceed any fixed limit by chance, so an F test must agree."""
    r_hat, f_statistic = ranked.nested_r_hat(groups)
    count = len(np.unique(groups))
    chance = 2 * elements * f_tail(f_statistic, count - 1, len(groups) - count)
    significant = np.where(chance < _FALSE_ALARM_RATE, r_hat, 1)
    return _alarm("Nested R-hat", _HIGH_NESTED_R_HAT, names, significant)


def _alarm(what: str, limit: float, names: Sequence[str], figures: Array) -> str | None:
    if not (figures > limit).any():
        return None
    worst = _worst_first(names, figures, limit)
    return f"{what} is above {limit} for {worst} (up to {np.nanmax(figures):.2f})"


def _worst_first(names: Sequence[str], figures: Array, limit: float) -> str:
    return quoted(dict.fromkeys(names[n] for n in np.argsort(-figures) if figures[n] > limit))


def _of_transient(run: SampleResult) -> Iterator[str]:
    """Ranks hide a few draws that are very far out, but the log density does not."""
    lp = run.stats["lp"].double().numpy()
    chains, draws = lp.shape
    if draws < _FEWEST_DRAWS:
        return
    late = lp[:, draws // 2 :]
    margin = 5 + 3 * np.median(late.std(1))
    is_far = (lp[:, 0] < late.min() - margin) | (lp[:, 0] > late.max() + margin)
    finding = f"{is_far.sum()} of {chains} chains began far from their later draws"
    if not is_far.any():
        # Many chains show a drift that they share, even if it is slow.
        drift = late.mean(1) - lp[:, : draws // 2].mean(1)
        least = max(0.25 * late.std(), 6 * drift.std() / math.sqrt(chains))
        if chains < 16 or not abs(drift.mean()) > least:
            return
        finding = "the chains still drift together"
    yield (
        f"The draws hold a transient: by the log density, {finding}. Means and deviations may be "
        f"far off. Raise warmup from {run.state.settings.warmup}, or pass an init= near the "
        f"posterior."
    )


def _of_energy(run: SampleResult) -> Iterator[str]:
    energy = run.stats["energy"]
    energy = energy[:, energy.isfinite().all(0)]  # A stock MCMC records none.
    if energy.shape[1] < _FEWEST_FOR_BFMI:
        return
    figures = bfmi(energy.double().numpy())
    # Among many chains, a few are low by chance.
    if (count := (figures < _LOW_BFMI).sum()) >= len(figures) / 8:
        yield (
            f"E-BFMI is below {_LOW_BFMI} in {count} of {len(figures)} chains (down to "
            f"{np.nanmin(figures):.2f}), so they may miss the tails. Reparameterise the model: "
            f"write a hierarchy non-centred, or give heavy-tailed priors lighter tails."
        )
