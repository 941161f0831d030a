"""A Pyro model and its arguments as a `Model`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ppl_devices.core.placement import Placement
from ppl_devices.models.density import Jacobian
from ppl_devices.models.forward import Binding, BoundModel, Draws
from ppl_devices.models.pyro.density import PyroDensity


@dataclass(eq=False)
class PyroModel:
    source: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    placement: Placement
    wrapped_at: Placement | None = None  # if the user has passed `source` in a `policy.wrap`
    library: Literal["pyro", "pymc"] = "pyro"
    labels: None = None

    def density(
        self,
        *,
        jacobian: Jacobian,
        params: bool = False,
        init: object = None,
        hessian: bool = False,
    ) -> PyroDensity:
        call = self.source, self.args, self.kwargs, self.placement
        return PyroDensity(*call, jacobian=jacobian, params=params, init=init, hessian=hessian)

    def bind(self, draws: Draws, binding: Binding) -> BoundModel:
        from ppl_devices.models.pyro.forward.bound import bind_model

        return bind_model(self, draws, binding)
