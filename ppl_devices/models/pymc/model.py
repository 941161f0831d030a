"""A `pm.Model` as a `Model`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ppl_devices.core.placement import Placement
from ppl_devices.models.density import Jacobian
from ppl_devices.models.forward import Binding, BoundModel, Draws
from ppl_devices.models.labels import Labels
from ppl_devices.models.pymc._bound import BoundPyMCModel
from ppl_devices.models.pymc._labels import labels_of
from ppl_devices.models.pymc.density import PyMCDensity


@dataclass(eq=False)
class PyMCModel:
    source: Any
    placement: Placement
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    library: Literal["pyro", "pymc"] = "pymc"

    @property
    def labels(self) -> Labels:
        return labels_of(self.source)

    def density(
        self,
        *,
        jacobian: Jacobian,
        params: bool = False,
        init: object = None,
        hessian: bool = False,
    ) -> PyMCDensity:
        """A PyMC model has no `pyro.param`s."""
        return PyMCDensity(self.source, self.placement, init, jacobian=jacobian, hessian=hessian)

    def bind(self, draws: Draws, binding: Binding) -> BoundModel:
        return BoundPyMCModel(self, draws, binding)
