"""What `sample` takes as `init`: one for all chains, one for each, or an earlier run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.placement import CPU
from ppl_devices.models.density import Density
from ppl_devices.models.start import ChainValue, shape_of


class _Draw(NamedTuple):
    """One draw of an earlier run. Unlike a dict, it may name sites that the new model lacks."""

    values: dict[str, Tensor]


class ChainInits:
    """`init`, as each chain passes it to `Density.initial_point`."""

    def __init__(self, init: Any, chains: int) -> None:
        self._init, self._chains = init, chains
        self._draws = _draws_of(init)
        self._is_list = isinstance(init, list | tuple)
        if self._is_list and len(init) != chains:
            raise InvalidValueError(
                f"init is a list of {len(init)}, and there are {chains} chains. Give one entry "
                f"for each chain, or one dict of values for all of them."
            )

    @property
    def first(self) -> object:
        return self.of(0)

    def of(self, chain: int) -> object:
        if self._is_list:
            return self._init[chain]
        if self._draws is not None:
            return _Draw(
                {
                    name: value[chain * len(value) // self._chains, -1]
                    for name, value in self._draws.items()
                    if value.shape[1]
                }
            )
        if isinstance(self._init, Mapping):
            return {
                **self._init,
                **{key: ChainValue(self._init[key], chain) for key in self._keys_by_chain},
            }
        return self._init

    def differ(self, density: Density, point: Tensor) -> bool:
        """Whether each chain was given its own start. The model can be run at `point`."""
        if self._draws is not None:
            return all(len(value) >= self._chains for value in self._draws.values())
        if not (isinstance(self._init, Mapping) and self._keys_by_chain):
            return self._is_list
        values = density.constrain(point.to(density.placement.device))
        return any(
            len(shape_of(self._init[key])) > values[name].dim()
            for key in self._keys_by_chain
            if (name := getattr(key, "name", key)) in values  # PyMC's variables can be keys.
        )

    def last_positions(self, density: Density) -> Tensor | None:
        """Where an earlier run stopped, for each chain, if that means the same in this model.

        This saves running the model once for each chain, to unconstrain its draw.
        """
        if self._draws is None:
            return None
        state, shapes = getattr(self._init, "state", None), density.layout.shapes
        if "chains" in getattr(state, "_fields", ()):
            run = self._init.state
            if list(run.shapes.items()) == list(shapes.items()):
                positions = run.chains.position.to(CPU).to(density.start.dtype)
                values = density.constrain(positions[0].to(density.placement.device))
                if all(_ends_at(self._draws.get(name), values[name]) for name in shapes):
                    chains = torch.arange(self._chains, device=CPU)
                    return positions[chains * len(positions) // self._chains]
        if not shapes.keys() & self._draws.keys():
            raise InvalidValueError(
                f"init is a run with the sites {quoted(self._draws)}, and the model's latent sites "
                f"are {quoted(shapes)}. Pass a run that has kept some of these."
            )
        return None

    @property
    def _keys_by_chain(self) -> list[object]:
        """The keys whose values may have a chain axis."""
        return [key for key, value in self._init.items() if shape_of(value)[:1] == (self._chains,)]


def _draws_of(init: Any) -> Mapping[str, Tensor] | None:
    """The draws (chain, draw, ...) of a `SampleResult` or of Pyro's `MCMC`."""
    if isinstance(getattr(init, "samples", None), Mapping):
        return init.samples
    if not hasattr(init, "get_samples"):
        return None
    if not (draws := init.get_samples(group_by_chain=True)):
        raise InvalidValueError("init is an MCMC with no draws. Call its run(...) first.")
    return draws


def _ends_at(draws: Tensor | None, value: Tensor) -> bool:
    """Whether the first chain's last draw is `value`, as far as the run kept it."""
    if draws is None or not draws.shape[1]:
        return True
    last = draws[0, -1].to(CPU).to(value.dtype)
    return last.shape == value.shape and torch.allclose(last, value.to(CPU), rtol=1e-3, atol=0)
