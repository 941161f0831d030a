"""What the ranks must know of a Pyro or PyMC model in order to share its log density."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ppl_devices.core.errors import quoted, warn
from ppl_devices.core.torch_private import tree_leaves
from ppl_devices.models.errors import ModelError

_ROWS_PROBED = 5
_INDICES = {
    "IndexBackward0": "_saved_indices",
    "IndexSelectBackward0": "_saved_index",
    "EmbeddingBackward0": "_saved_indices",
}


class Survey(NamedTuple):
    """A model at one point, by name."""

    terms: dict[str, Tensor]  # Log densities, summed or not.
    parameters: dict[str, Tensor]  # Constrained values, and `pyro.param`s held constant.
    deterministic: dict[str, Tensor]


class Surveyor(Protocol):
    """Reads one kind of model. Making one refuses the sites that no number of ranks could share."""

    # By sharded site, its data; for a term that has none, its log density.
    observations: dict[str, Tensor]
    # Plain data that gives meaning to the parameters' entries.
    labels: dict[str, Any]

    def survey(self, flat: Tensor) -> Survey: ...

    def pointwise(self, name: str, flat: Tensor) -> Tensor:
        """The log density of a sharded site, with as few of its entries summed as can be."""


def check_site_names(
    sharded: Collection[str], observed: Collection[str], others: Collection[str]
) -> None:
    """`others` are the model's latent and deterministic sites."""
    for name in sharded:
        stem = name.removesuffix("_observed")
        if f"{stem}_unobserved" in others and f"{stem}_observed" in observed:
            raise local_latent(f"{stem}_unobserved", f'holds the missing values of "{stem}"')
        if name not in observed:
            found = "is not observed" if name in others else "the model does not have"
            choices = f"Choose from {quoted(observed)}." if observed else "It has no such site."
            raise ModelError(
                f'shard_sites names "{name}", which {found}. Only observed sites, factors and '
                f"potentials can be summed over ranks. {choices}"
            )


def used_by_row(
    log_probs: Tensor,
    rows: int,
    shapes: Mapping[str, Sequence[int]],
    gradients: Callable[[Tensor], Mapping[str, Tensor]],
) -> list[str]:
    """The latents of which row i uses entry i and no later one: noise by row, or a walk's steps.

    `gradients` differentiates a term by each latent in `shapes`, and keeps the graph.
    """
    if rows < 2 or rows not in log_probs.shape or not log_probs.requires_grad:
        return []
    hits = {
        (k, axis): 0 for k, shape in shapes.items() for axis, n in enumerate(shape) if n == rows
    }
    for row in {step * (rows - 1) // (_ROWS_PROBED - 1) for step in range(_ROWS_PROBED)}:
        found = gradients(log_probs.select(log_probs.shape.index(rows), row).sum()) if hits else {}
        for name, axis in list(hits):
            is_used = found[name].cpu().nan_to_num() != 0
            used = is_used.movedim(axis, 0).reshape(rows, -1).any(1).nonzero()
            if len(used) and int(used[-1]) != row:
                del hits[name, axis]
            else:
                hits[name, axis] += len(used) > 0
    return [name for (name, _), count in hits.items() if count >= 2]


def block_lookups(output: Tensor, rows: int) -> None:
    """From now on, no gradient of `output` passes an `effect[group]` with groups 0, 1, 2, ..."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if _is_lookup(node, rows):
            node.register_prehook(lambda gradients: tuple(map(torch.zeros_like, gradients)))


def _is_lookup(node: Any, rows: int) -> bool:
    """Not so a mask, or the index with which a categorical picks its probabilities."""
    if node.name() not in _INDICES:
        return False
    saved = tree_leaves(getattr(node, _INDICES[node.name()]))
    indices = [index for index in saved if index is not None]
    return len(indices) == 1 and indices[0].tolist() == list(range(rows))


def warn_of_copy(rank: int, sites: Collection[str]) -> None:
    """Only a warning: small shards of counts can be equal by chance."""
    warn(
        f"Ranks 0 and {rank} have the same data for {quoted(sites)}, and it is counted once for "
        f"each, which makes the posterior too narrow. With shard_sites, each rank passes only its "
        f"own rows, such as y[rank::size]."
    )


def local_latent(name: str, found: str, otherwise: str = "") -> ModelError:
    message = (
        f'The latent "{name}" {found}. All ranks share every latent, so different rows would get '
        f"the same value. Sum it out (as with MixtureSameFamily or pm.Mixture), or give it an "
        f"entry for each row of the whole data and index it by the rank's row numbers. {otherwise}"
    )
    return ModelError(message.rstrip())
