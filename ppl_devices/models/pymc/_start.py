"""PyMC's own starting point, with the user's values in place of its defaults."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
from pymc.initial_point import make_initial_point_expression, make_initial_point_fn
from pytensor.graph.basic import Variable

from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.models.pymc.lowering.graph import evaluate, is_random
from ppl_devices.models.start import check_names, given_value, given_values, outside_support


class Starts:
    """Values are unconstrained, one array for each free variable."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.default = self._evaluate({}, transformed=True)
        self._last: tuple[object, list[np.ndarray]] | None = None

    def of(self, init: object) -> list[np.ndarray]:
        # Each chain asks in turn, and PyMC builds a graph each time.
        if self._last is None or self._last[0] is not init:
            self._last = (init, self._checked(self._with_given(self._by_name(init))))
        return list(self._last[1])

    def are_given(self, init: object) -> list[bool]:
        model, given = self._model, self._by_name(init)
        return [rv.name in given or model.rvs_to_values[rv].name in given for rv in model.free_RVs]

    def _by_name(self, init: object) -> dict[str, Any]:
        model, given = self._model, given_values(init)
        if given is None:
            raise UnsupportedTypeError(
                f"init must be a dict of values by variable name, or an earlier result; "
                f"found {type(init).__name__}."
            )
        given = {key.name if isinstance(key, Variable) else key: v for key, v in given.items()}
        if isinstance(init, Mapping):  # A result may have variables that this model lacks.
            ignored = [variable.name for variable in model.deterministics + model.value_vars]
            check_names(given, [rv.name for rv in model.free_RVs], ignored)
        return given

    @cached_property
    def _constrained_shapes(self) -> list[tuple[int, ...]]:
        return [value.shape for value in self._evaluate({}, transformed=False)]

    def _with_given(self, given: Mapping[str, Any]) -> list[np.ndarray]:
        if not given:
            return self.default
        model = self._model
        overrides = {
            rv: _array(rv.name, given, shape)
            for rv, shape in zip(model.free_RVs, self._constrained_shapes, strict=True)
            if rv.name in given
        }
        start = self._evaluate(overrides, transformed=True)
        for index, rv in enumerate(model.free_RVs):
            # As in the result of pm.find_MAP, such as "sigma_log__".
            if rv.name not in given and (name := model.rvs_to_values[rv].name) in given:
                start[index] = _array(name, given, start[index].shape)
        return start

    def _checked(self, start: list[np.ndarray]) -> list[np.ndarray]:
        for rv, value in zip(self._model.free_RVs, start, strict=True):
            if not np.isfinite(value).all():
                raise outside_support(rv.name)
        return start

    def _evaluate(
        self, overrides: Mapping[Any, np.ndarray], *, transformed: bool
    ) -> list[np.ndarray]:
        model = self._model
        with pytensor.config.change_flags(cxx=""):
            graphs = make_initial_point_expression(
                free_rvs=model.free_RVs,
                rvs_to_transforms=model.rvs_to_transforms,
                initval_strategies={**model.rvs_to_initial_values, **overrides},
                return_transformed=transformed,
            )
            if is_random(graphs):
                draw = make_initial_point_fn(
                    model=model, overrides=dict(overrides), return_transformed=transformed
                )
                values = list(draw(0).values())
            else:
                values = evaluate(graphs)
        return [np.array(value, dtype=np.float64) for value in values]


def _array(name: str, given: Mapping[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    return given_value(name, given[name], shape).cpu().double().numpy().copy()
