"""Undoing Pyro's mix-up of variables when `save_params` is not sorted.

Pyro packs each draw into a vector in the order of `save_params`, unpacks it in sorted order, and
then constrains each piece with the transform of the name that it has wrongly been given.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, warn
from ppl_devices.posterior.source import Group


def in_packing_order(draws: Group, save_params: Iterable[str]) -> Group:
    order = list(save_params)
    if order == sorted(order):
        return dict(sorted(draws.items()))
    if draws.keys() != set(order):
        raise _beyond_repair(order, "not all of their draws were kept")
    return {name: draws[name] for name in order}


def unswapped(draws: Group, transforms: Mapping[str, Any]) -> Group:
    """The draws under their true names. `draws` must be in the order they were packed in."""
    order = list(draws)
    if order == sorted(order):
        return draws
    pieces = {}
    for name in sorted(order):
        pieces[name] = transforms[name](draws[name]) if name in transforms else draws[name]
        if name in transforms and not _was_inverted(transforms[name], draws[name], pieces[name]):
            raise _beyond_repair(order, f'the constraint of "{name}" has rounded some values away')
    packed = torch.cat([piece.reshape(*piece.shape[:2], -1) for piece in pieces.values()], -1)
    sizes = [pieces[name].shape[2:].numel() for name in order]
    result = {}
    for name, piece in zip(order, packed.split(sizes, -1), strict=True):
        value = piece.reshape(pieces[name].shape)
        result[name] = transforms[name].inv(value) if name in transforms else value
    warn(
        f"Pyro mixes variables up when save_params is not sorted, as in {order}. The export has "
        "them under their true names, so it differs from get_samples(), which does not. Use "
        f"save_params={sorted(order)}."
    )
    return result


def _was_inverted(transform: Any, value: Tensor, inverse: Tensor) -> bool:
    """Whether rounding in `value` moves its inverse by a negligible amount."""
    if torch.equal(inverse, value):
        return True
    limits = torch.finfo(value.dtype)
    nudge = 2 * limits.eps * value.abs() + 2 * limits.tiny
    alternating = 1 - 2 * (torch.arange(value.shape[-1], device=value.device) % 2)
    return all(
        torch.allclose(transform(value + sign * alternating * nudge), inverse, 1e-4, 1e-4)
        for sign in (1, -1)
    ) and bool(inverse.isfinite().all())


def _beyond_repair(order: list[str], reason: str) -> InvalidValueError:
    return InvalidValueError(
        f"Pyro mixes variables up when save_params is not sorted, as in {order}, and these cannot "
        f"be put right: {reason}. Run again with save_params={sorted(order)}."
    )
