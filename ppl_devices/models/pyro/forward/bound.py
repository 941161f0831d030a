"""A Pyro model as a `BoundModel`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ppl_devices.core.autograd import without_autocast
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.forward import (
    Binding,
    BoundModel,
    Draws,
    DrawStream,
    Evaluation,
    Prediction,
)
from ppl_devices.models.model import Model
from ppl_devices.models.pyro.forward._evaluate import evaluate
from ppl_devices.models.pyro.forward.predict import predict
from ppl_devices.models.pyro.forward.runner import ModelRunError, Runner, bind
from ppl_devices.models.pyro.model import PyroModel
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.transfer.wrap import wrap


def bind_model(model: PyroModel, draws: Draws, binding: Binding) -> BoundModel:
    binding.scope.enter_context(sandbox(model.source, seed=binding.seed))
    runner = _runner(model, draws, binding)
    if runner.new_parameters and not binding.is_prior:
        warn(
            f"The model's parameter {quoted(runner.new_parameters)} is not in the parameter "
            "store, so its initial value is used. If it was fitted, load the store first."
        )
    shapes = [getattr(each, "shape", ()) for each in runner.named_arguments().values()]
    for name, (used, size) in () if runner.all_rows else runner.subsampled.items():
        start = f'The model cannot be run on all {size} rows of the plate "{name}", so'
        if binding.prediction is None:
            warn(
                f"{start} {used} rows are exported. Pass all the data, and index it with the plate."
            )
        elif not any(used in shape for shape in shapes):
            warn(f"{start} the first {used} are predicted. Take the plate's size from the data.")
    return _Bound(model, binding, runner)


class _Bound:
    def __init__(self, model: PyroModel, binding: Binding, runner: Runner) -> None:
        self._model, self._binding, self._runner = model, binding, runner
        self.model: Model = model
        self.sites = runner.sites
        self.data: Draws = runner.data
        self.arguments: Mapping[str, Any] = runner.named_arguments()

    def rebind(self, draws: Draws, prediction: Prediction) -> BoundModel:
        binding = self._binding._replace(prediction=prediction)
        return _Bound(self._model, binding, _runner(self._model, draws, binding))

    def forward(
        self,
        draws: Draws,
        count: int,
        names: Collection[str],
        seed: int,
        fitted: Model | None = None,
    ) -> DrawStream[str]:
        return predict(
            self._runner, draws, count, names, seed, lambda: self._on_host(fitted, draws)
        )

    def evaluate(self, draws: Draws, count: int, kinds: Collection[str]) -> Evaluation:
        with without_autocast():
            return evaluate(self._runner, draws, count, kinds)

    def _on_host(self, fitted: Model | None, draws: Draws) -> Runner | None:
        """The fitted data may be more than the device has room for."""
        if not isinstance(fitted, PyroModel):
            return None
        self._binding.scope.enter_context(sandbox(fitted.source))
        try:
            return bind(_as_passed(fitted), fitted.args, fitted.kwargs, draws, at=Placement(CPU))
        except (ModelRunError, InvalidValueError):
            return None  # An SVI, for one, holds its model but not the arguments.


def _runner(model: PyroModel, draws: Draws, binding: Binding) -> Runner:
    return bind(
        _as_passed(model),
        model.args,
        model.kwargs,
        draws,
        at=None if binding.stays else model.placement,
        memory_limit=binding.memory_limit,
        prediction=binding.prediction,
    )


def _as_passed(model: PyroModel) -> Callable[..., Any]:
    return wrap(model.source, model.wrapped_at) if model.wrapped_at else model.source
