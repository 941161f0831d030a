"""Warnings about draws that should not be trusted."""

import torch
from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.results.sample import SampleResult

_HIGH_R_HAT = 1.05
_STUCK_ACCEPTANCE = 0.1
_FEWEST_DRAWS = 8
_SATURATED_SHARE = 0.01
_NUMBERS_AT_ONCE = 2**18
_FEWEST_RANKED = 2


def warn_of_trouble(run: SampleResult) -> None:
    settings, diverging = run.state.settings, run.stats["diverging"]
    chains, draws = diverging.shape
    if divergences := int(diverging.sum()):
        warn(
            f"{divergences} of {chains * draws} draws ended in a divergence, so the posterior may "
            f"be biased. Raise target_accept from {settings.target_accept:g}, or reparameterise "
            f'the model (non-centred, for a hierarchy). run.stats["diverging"] marks them.'
        )
    saturations = int(run.stats.get("reached_max_treedepth", torch.zeros(0)).sum())
    if saturations > _SATURATED_SHARE * chains * draws:
        warn(
            f"{saturations} of {chains * draws} draws stopped at the maximum tree depth, so the "
            f"chains move slowly. Raise max_depth from {settings.max_depth}, or warm up for longer."
        )
    if draws >= _FEWEST_DRAWS:
        if stuck := (run.stats["acceptance_rate"].nanmean(1) < _STUCK_ACCEPTANCE).sum():
            warn(
                f"{int(stuck)} of {chains} chains rejected nearly every step, so their draws do "
                f"not represent the posterior. Warm up for longer, or pass init=."
            )
        worst = {name: largest_r_hat(run.samples[name]) for name in run.state.shapes}
        if high := sorted((n for n in worst if worst[n] > _HIGH_R_HAT), key=lambda n: -worst[n]):
            warn(
                f"R-hat is above {_HIGH_R_HAT} for {quoted(high)} (up to {worst[high[0]]:.2f}), so "
                f"the chains have not converged. Draw more with policy.resume, warm up for longer, "
                f"or look for several modes."
            )


def largest_r_hat(draws: Tensor) -> float:
    """Rank-normalised split R-hat (Vehtari and others 2021), over a site's varying elements."""
    chains, half = draws.shape[0], draws.shape[1] // 2
    count, columns = 2 * chains * half, draws.reshape(chains, draws.shape[1], -1)
    if not columns.numel():
        return 0.0
    # Ranking a large site could take longer than sampling it, so plain R-hat picks the suspects.
    most = max(_FEWEST_RANKED, _NUMBERS_AT_ONCE // count)
    if columns.shape[2] > most:
        plain = torch.cat([_r_hat(_halves(part)) for part in columns.split(most, dim=2)])
        columns = columns[:, :, plain.nan_to_num(0).topk(most).indices]
    ordered, order = _halves(columns).flatten(1).sort(dim=1)
    # Ties share their average rank: a rejected draw repeats the one before.
    below = torch.searchsorted(ordered, ordered)
    ranks = (below + torch.searchsorted(ordered, ordered, right=True) + 1).double() / 2
    scores = torch.special.ndtri((ranks - 0.375) / (count + 0.25))
    scores = torch.empty_like(scores).scatter_(1, order, scores).view(-1, 2 * chains, half)
    return float(torch.where(ordered[:, 0] < ordered[:, -1], _r_hat(scores), 0).max())


def _halves(columns: Tensor) -> Tensor:
    """From (chain, draw, element) to (element, half of a chain, draw)."""
    half = columns.shape[1] // 2
    return torch.cat([columns[:, :half], columns[:, -half:]]).permute(2, 0, 1).contiguous()


def _r_hat(halves: Tensor) -> Tensor:
    length = halves.shape[2]
    return ((length - 1) / length + halves.mean(2).var(1) / halves.var(2).mean(1)).sqrt()
