"""What the ranks must know of a Pyro or PyMC model in order to share its log density."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ppl_devices.core._errors import quoted
from ppl_devices.models._layout import ModelError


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


def local_latent(name: str, found: str, otherwise: str = "") -> ModelError:
    message = (
        f'The latent "{name}" {found}. All ranks share every latent, so different rows would get '
        f"the same value. Sum it out (as with MixtureSameFamily or pm.Mixture), or give it an "
        f"entry for each row of the whole data and index it by the rank's row numbers. {otherwise}"
    )
    return ModelError(message.rstrip())
