"""`read`: the draws of any source, with the model that goes with them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from typing import Any

from ppl_devices.core.calls import checked_arguments
from ppl_devices.core.checks import check_type, checked_seed, whole_number
from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.placement import Placement
from ppl_devices.models.forward import Prediction
from ppl_devices.posterior.source import Posterior, Request
from ppl_devices.transfer.adapters import qualified_name

_PRIOR_DRAWS = 1000
# A class, and the module and name of its reader. Neither is imported until it is needed.
_READERS = {
    "pyro.infer.mcmc.api.MCMC": ("mcmc", "read"),
    "pyro.infer.mcmc.api.StreamingMCMC": ("mcmc", "read_streaming"),
    "pyro.infer.svi.SVI": ("guide", "read_svi"),
    "pyro.infer.predictive.Predictive": ("guide", "read_predictive"),
    "pyro.poutine.trace_struct.Trace": ("traces", "read"),
    "ppl_devices.results.fit.FitResult": ("fit", "read"),
    "ppl_devices.results.map.MapResult": ("map", "read"),
    "ppl_devices.results.sample.SampleResult": ("run", "read"),
    "arviz.data.inference_data.InferenceData": ("exported", "read"),
    "xarray.core.datatree.DataTree": ("exported", "read"),
    "xarray.core.dataset.Dataset": ("exported", "read"),
    "builtins.list": ("traces", "read"),
    "builtins.tuple": ("traces", "read"),
    "builtins.dict": ("samples", "read"),
}


def read(
    source: object,
    model: object = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    draws: int | None = None,
    seed: int = 0,
    group_by_chain: bool | None = None,
    placement: Placement | None = None,
    memory_limit: int | None = None,
    prediction: Prediction | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool = False,
) -> Posterior:
    """Read `source`. Use the result in a `with` statement.

    Args:
        model: the user's own. It, `args` and `kwargs` each replace what the source holds.
        draws: how many to take from a source that makes them when asked, such as a guide.
        placement: where the model runs. By default, where it or its tensors are.
        prediction: if the draws are for one. A `source` of `None` then stands for the prior.
        dims: the caller's names for axes, which help to tell chains from draws.
        log_likelihood: whether a source that gives it without a model should do so.
    """
    is_prior = source is None and prediction is not None
    reader = _read_prior if is_prior else _reader_of(source)
    checked_arguments(args, kwargs)
    check_type("group_by_chain", group_by_chain, bool, "True or False")
    with ExitStack() as unless_read:
        scope = unless_read.enter_context(ExitStack())
        request = Request(
            model=model,
            args=args,
            kwargs=kwargs,
            draws=None if draws is None else whole_number("draws", draws, 1, 2**63 - 1),
            seed=checked_seed(seed) or 0,
            group_by_chain=group_by_chain,
            placement=placement,
            memory_limit=memory_limit,
            prediction=prediction,
            dims=dims or {},
            log_likelihood=log_likelihood,
            scope=scope,
        )
        posterior = replace(reader(source, request), scope=scope)
        unless_read.pop_all()
    return posterior


def _reader_of(source: object) -> Callable[[Any, Request], Posterior]:
    for cls in (*type(source).__mro__, *((dict,) if isinstance(source, Mapping) else ())):
        if entry := _READERS.get(qualified_name(cls)):
            return getattr(import_module(f"ppl_devices.posterior.{entry[0]}"), entry[1])
    raise UnsupportedTypeError(
        f"Cannot read draws from a {type(source).__name__}; expected a result of sample, fit or "
        "find_map, an MCMC, a StreamingMCMC, an SVI, a Predictive, a dict of samples, traces or "
        "an export. For a guide alone, pass Predictive(model, guide=guide, num_samples=1000)."
    )


def _read_prior(_: object, request: Request) -> Posterior:
    return request.with_model(Posterior(draws={}, prior_draws=_PRIOR_DRAWS))
