"""The one way from a user's Pyro or PyMC model to an algorithm."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from ppl_devices.core.calls import checked_arguments
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.density import Density, Jacobian
from ppl_devices.models.forward import Binding, BoundModel, Draws
from ppl_devices.models.labels import Labels
from ppl_devices.transfer.wrap import placement_of, unwrap

_ON_THE_CPU = Placement(CPU, None)


class Model(Protocol):
    """A model with its data, and where it is to run."""

    library: Literal["pyro", "pymc"]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    placement: Placement

    @property
    def source(self) -> Any:
        """The user's own object: a callable, out of any `policy.wrap`, or a `pm.Model`."""

    @property
    def labels(self) -> Labels | None:
        """The dims and coords that a PyMC model has now."""

    def density(
        self,
        *,
        jacobian: Jacobian,
        params: bool = False,
        init: object = None,
        hessian: bool = False,
    ) -> Density:
        """The log joint density. `placement` must have a dtype; see `working_placement`.

        Args:
            jacobian: the density of the unconstrained values (to sample) or, if false, that of the
                constrained ones (to maximise). Names ask for the Jacobians of those variables only.
            params: whether `pyro.param`s are coordinates too, rather than constants.
            init: gives `Density.start`. A model may be unable to run at its priors' centres.
            hessian: whether it will be differentiated twice. Sparse products then go to our own
                kernels, since torch's have no second derivative.
        """

    def bind(self, draws: Draws, binding: Binding) -> BoundModel:
        """Get ready to run at many draws, and find the sites.

        Args:
            draws: by name, with any leading axes. Only the first draw of each is read.
        """


def as_model(
    model: object,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    placement: Placement = _ON_THE_CPU,
) -> Model:
    """Check a user's model and arguments. Nothing is run or moved yet."""
    # Each library takes seconds to import, so only the model's own is.
    if (pymc := sys.modules.get("pymc")) and isinstance(model, pymc.Model):
        if (args is not None and len(args)) or kwargs:
            raise InvalidValueError(
                "A PyMC model holds its own data, so it takes no args or kwargs. Change the data "
                "with pm.set_data or SparseMatrix.set_value."
            )
        from ppl_devices.models.pymc.model import PyMCModel

        return PyMCModel(model, placement)
    if not callable(model):
        raise UnsupportedTypeError(
            f"model must be a pm.Model or a Pyro model (a callable); found {type(model).__name__}."
        )
    from ppl_devices.models.pyro.model import PyroModel

    return PyroModel(
        unwrap(model), *checked_arguments(args, kwargs), placement, placement_of(model)
    )
