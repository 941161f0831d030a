"""The optimisers' updates, as pure functions.

Whatever depends on the count of steps is a "rate". Rates are worked out on the host in double
precision, as the optimisers themselves do, and reach a graph as inputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pyro.optim.adagrad_rmsprop import AdagradRMSProp
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

Options = Mapping[str, Any]
Moments = dict[str, Tensor]


class Update:
    """The rule of one class of optimiser, with the options of one parameter group."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def rates(self, steps: np.ndarray) -> list[Any]:
        """Arrays or numbers, for the next steps, which have these numbers (from 1)."""
        return [self.options["lr"]]

    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        """The new value. Replaces the entries of `kept`, which are named as the optimiser's are."""
        raise NotImplementedError

    def _descent(self, value: Tensor, gradient: Tensor) -> Tensor:
        gradient = -gradient if self.options.get("maximize") else gradient
        decay = 0 if self.options.get("decoupled_weight_decay") else self.options["weight_decay"]
        return gradient + decay * value if decay else gradient


def decayed_rates(options: Options, count: int) -> np.ndarray:
    """`ClippedAdam`'s learning rate now and after each of `count` steps, rounded as it rounds."""
    return np.multiply.accumulate(np.r_[options["lr"], np.full(count, float(options["lrd"]))])


class _Adam(Update):
    def rates(self, steps: np.ndarray) -> list[Any]:
        first, second = self.options["betas"]
        return [self.options["lr"] / (1 - first**steps), (1 - second**steps) ** -0.5]

    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        options, gradient = self.options, self._descent(value, gradient)
        first, second = options["betas"]
        if options.get("decoupled_weight_decay") and options["weight_decay"]:
            value = value * (1 - options["lr"] * options["weight_decay"])
        mean = kept["exp_avg"] = kept["exp_avg"] + (1 - first) * (gradient - kept["exp_avg"])
        square = kept["exp_avg_sq"] = _with_square(kept["exp_avg_sq"], gradient, second)
        if options["amsgrad"]:
            square = kept["max_exp_avg_sq"] = torch.maximum(kept["max_exp_avg_sq"], square)
        return value - rates[0] * mean / (square.sqrt() * rates[1] + options["eps"])


class _ClippedAdam(Update):
    def rates(self, steps: np.ndarray) -> list[Any]:
        first, second = self.options["betas"]
        rate = decayed_rates(self.options, len(steps))[1:]
        return [rate * np.sqrt(1 - second**steps) / (1 - first**steps)]

    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        options = self.options
        first, second = options["betas"]
        gradient = self._descent(value, gradient.clamp(-options["clip_norm"], options["clip_norm"]))
        mean = kept["exp_avg"] = kept["exp_avg"] * first + (1 - first) * gradient
        spread = gradient - mean if options.get("centered_variance") else gradient
        square = kept["exp_avg_sq"] = _with_square(kept["exp_avg_sq"], spread, second)
        return value - rates[0] * mean / (square.sqrt() + options["eps"])


class _AdagradRMSProp(Update):
    def rates(self, steps: np.ndarray) -> list[Any]:
        return [self.options["eta"] * steps ** (self.options["delta"] - 0.5)]

    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        square = kept["sum"] = _with_square(kept["sum"], gradient, 1 - self.options["t"])
        return value - rates[0] * gradient / (1 + square.sqrt())


class _Adagrad(Update):
    def rates(self, steps: np.ndarray) -> list[Any]:
        return [self.options["lr"] / (1 + (steps - 1) * self.options["lr_decay"])]

    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        gradient = self._descent(value, gradient)
        square = kept["sum"] = kept["sum"] + gradient * gradient
        return value - rates[0] * gradient / (square.sqrt() + self.options["eps"])


class _RMSprop(Update):
    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        options, gradient = self.options, self._descent(value, gradient)
        square = kept["square_avg"] = _with_square(kept["square_avg"], gradient, options["alpha"])
        if options["centered"]:
            mean = kept["grad_avg"] = kept["grad_avg"].lerp(gradient, 1 - options["alpha"])
            square = square - mean * mean
        step = gradient / (square.sqrt() + options["eps"])
        if options["momentum"]:
            step = kept["momentum_buffer"] = kept["momentum_buffer"] * options["momentum"] + step
        return value - rates[0] * step


class _SGD(Update):
    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        options, step = self.options, self._descent(value, gradient)
        if momentum := options["momentum"]:
            speed = kept["momentum_buffer"] * momentum + (1 - options["dampening"]) * step
            kept["momentum_buffer"] = speed
            step = step + momentum * speed if options["nesterov"] else speed
        return value - rates[0] * step


class KeepGradient(Update):
    """Stands in for an optimiser that has no rule here, and leaves the update to it."""

    def rates(self, steps: np.ndarray) -> list[Any]:
        return [0.0]

    def apply(
        self, value: Tensor, gradient: Tensor, kept: Moments, rates: Sequence[Tensor]
    ) -> Tensor:
        kept["gradient"] = torch.cat([gradient])
        return torch.cat([value])


def _with_square(average: Tensor, new: Tensor, memory: float) -> Tensor:
    return average * memory + (1 - memory) * new * new


def clipped(
    gradient: Tensor, clip_norm: float | None = None, clip_value: float | None = None
) -> Tensor:
    """A Pyro optimiser's `clip_args`, which apply to each parameter by itself."""
    if clip_norm is not None:
        norm = (gradient * gradient).sum().sqrt()
        gradient = gradient * (clip_norm / (norm + 1e-6)).clamp(max=1.0)
    return gradient if clip_value is None else gradient.clamp(-clip_value, clip_value)


# Each rule is for steps after an optimiser's first, which makes its state.
UPDATES: dict[type, type[Update]] = {
    torch.optim.Adam: _Adam,
    torch.optim.AdamW: _Adam,
    ClippedAdam: _ClippedAdam,
    AdagradRMSProp: _AdagradRMSProp,
    torch.optim.Adagrad: _Adagrad,
    torch.optim.RMSprop: _RMSprop,
    torch.optim.SGD: _SGD,
}
