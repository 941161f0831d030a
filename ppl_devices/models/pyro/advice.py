"""Messages for common mistakes with data, which Pyro and torch report obscurely or not at all."""

import linecache
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from types import TracebackType
from typing import Any

from torch import Tensor

from ppl_devices.core.errors import (
    PplDevicesError,
    UnsupportedTypeError,
    first_line,
    quoted,
    warn,
)
from ppl_devices.core.source import is_library, module_of
from ppl_devices.models.errors import is_rejection
from ppl_devices.models.pyro.scores import log_probs
from ppl_devices.models.pyro.wrappers import base_distribution, is_delta
from ppl_devices.transfer.adapters import qualified_name

Site = Mapping[str, Any]


def warn_of_shape(site: Site, log_prob: Tensor) -> None:
    """Warn if a site's log density, in a run with nothing enumerated, has terms by accident."""
    fn, value = site["fn"], site["value"]
    if not isinstance(value, Tensor) or is_delta(fn):
        return
    plates = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
    shape = (*getattr(fn, "batch_shape", ()), *getattr(fn, "event_shape", ()))
    found = f'Site "{site["name"]}" has a value of shape {tuple(value.shape)} and a distribution'
    if plates and math.prod(log_prob.shape[: min(frame.dim for frame in plates)]) > 1:
        warn(
            f"{found} of shape {shape}, which give a log density of shape "
            f"{tuple(log_prob.shape)}, with an axis that its plates "
            f"({quoted(frame.name for frame in plates)}) do not declare. If a column was broadcast "
            f"against a row, the result is wrong: use .squeeze(-1). If the axis is meant, give it "
            f"a pyro.plate or .to_event."
        )
        return
    # A plate expands the distribution, which would hide that it is broadcast along that axis.
    declared = {frame.dim - len(getattr(fn, "event_shape", ())) for frame in plates}
    sizes = zip_longest(reversed(shape), reversed(value.shape), fillvalue=1)
    pairs = [(1 if -axis in declared else a, b) for axis, (a, b) in enumerate(sizes, 1)]
    if any(a == 1 < b for a, b in pairs) and any(b == 1 < a for a, b in pairs):
        warn(
            f"{found} of shape {shape}, so every observation is scored under several "
            f"distributions. Give them one shape, with .squeeze(-1), or with .expand if this is "
            f"meant."
        )


def masked_values(sites: Iterable[Site]) -> str:
    """A sentence, after a space, about any site that is finite only because of its mask."""
    for site in sites:
        bare = {**site, "fn": base_distribution(site["fn"]), "mask": None}
        if [bool(each.isfinite().all()) for _, each in log_probs([site, bare])] == [True, False]:
            return (
                f' Site "{site["name"]}" has NaN or an impossible value under its mask. Masked '
                f"entries are still validated and differentiated, so fill them, in the data and "
                f"the predictors, with any possible value, as in torch.where(mask, y, 1.0)."
            )
    return ""


@contextmanager
def explaining_arrays() -> Iterator[None]:
    """Say what to change if the user's code fails where it mixes other arrays with torch."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        if isinstance(error, PplDevicesError) or is_rejection(error):
            raise
        calls, call = [], error.__traceback__
        while call is not None:
            calls.append(call)
            call = call.tb_next
        own = [call for call in calls if not is_library(module_of(call.tb_frame))]
        if not own:
            raise
        kinds = _types_in_expression(own[-1])
        where = f"{own[-1].tb_frame.f_code.co_filename}:{own[-1].tb_lineno}"
        failure = f"failed with {type(error).__name__}: {first_line(error).rstrip('.')}"
        if what := _described(kinds, ("pytensor.", "ppl_devices.sparse.")):
            raise UnsupportedTypeError(
                f"The code at {where} uses PyTensor ({what}), and {failure}. policy.sparse is for "
                f"PyMC: in a Pyro model, use policy.tensor(matrix), a torch sparse tensor."
            ) from error
        what = _described(kinds, ("numpy.ndarray", "pandas."))
        if not what and all(x.tb_frame.f_code is not Tensor.__array__.__code__ for x in calls):
            raise
        raise UnsupportedTypeError(
            f"The code at {where} mixes tensors with NumPy "
            f"({what or 'an ndarray, or a function of NumPy'}), and {failure}. Arguments are "
            f"passed as they are: make tensors of them with policy.tensor(...), and compute with "
            f"torch."
        ) from error


def _described(kinds: Mapping[str, type], prefixes: tuple[str, ...]) -> str:
    """The variables that have a class whose full name starts with one of `prefixes`."""
    return ", ".join(
        f'"{name}" of type {kind.__name__}'
        for name, kind in kinds.items()
        if any(qualified_name(base).startswith(prefixes) for base in kind.__mro__)
    )


def _types_in_expression(call: TracebackType) -> dict[str, type]:
    """Of the variables in the expression that failed."""
    frame = call.tb_frame
    line, end_line, column, end_column = list(frame.f_code.co_positions())[call.tb_lasti // 2]
    if line is None or end_line is None:
        return {}
    lines = [linecache.getline(frame.f_code.co_filename, n) for n in range(line, end_line + 1)]
    lines[-1] = lines[-1][:end_column]
    variables = {**frame.f_globals, **frame.f_locals}
    names = re.findall(r"(?<![.\w])\w+\b(?!=)", "".join(lines)[column:])
    return {name: type(variables.get(name)) for name in names}
