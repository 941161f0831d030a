"""The log probabilities of the sample sites that a run has left."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyro
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor


def log_probs(sites: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    """Scaled, masked and unvalidated. A site that cannot be scored is left out."""
    for site in sites:
        try:
            with pyro.validation_enabled(False):
                log_prob = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
                log_prob = scale_and_mask(log_prob, site["scale"], site["mask"])
        except (ValueError, RuntimeError, IndexError, AttributeError):
            continue
        yield site["name"], torch.as_tensor(log_prob)
