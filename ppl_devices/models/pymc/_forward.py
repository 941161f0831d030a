"""Drawing from a PyMC model, by PyMC's own random variables, on the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import find_rng_nodes
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.scan.op import Scan

from ppl_devices.core.errors import InvalidValueError, first_line
from ppl_devices.models.pymc._variables import observed_variables

# PyTensor's compilers take seconds, so Python is quicker until the draws read this many numbers.
_MOST_NUMBERS_IN_PYTHON = 10_000_000
_NUMBERS_PER_DRAW = 500  # A draw's overhead costs as much as reading this many.
_CUSTOM = (CustomDistRV, CustomSymbolicDistRV)
_REMEDY = (
    "After pm.set_data or set_value, all data must have the same rows, and a mixture or a censored "
    "variable needs dims= or shape= that follow them. A flat prior cannot be drawn from."
)


class Sampler:
    """Makes `count` draws of `names`, given values of the `fixed` ones and the data of `given`.

    It has generators of its own, so the model's are left as they were.
    """

    def __init__(
        self,
        model: Any,
        names: Collection[str],
        fixed: Collection[str],
        given: Collection[str],
        count: int,
    ) -> None:
        variables = _following_the_data(model)
        inputs = {model[name]: model[name].type() for name in fixed}
        data = {model[name]: model.rvs_to_values[model[name]] for name in given}
        # All variables get a generator, so that one's draws do not depend on which are asked for.
        self._generators = {
            old: pytensor.shared(np.random.default_rng(0))
            for old in find_rng_nodes(list(variables.values()))
        }
        wanted = [model[name] if name in given else variables[name] for name in names]
        outputs = clone_replace(wanted, {**inputs, **data, **self._generators})
        self._names, self._inputs = list(names), {rv.name: free for rv, free in inputs.items()}
        self._function = compile_function(
            list(inputs.values()),
            outputs,
            on_unused_input="ignore",
            random_seed=0,
            mode=_mode(outputs, count),
        )

    def seeded(self, seed: int) -> Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]:
        """Start the generators afresh, and give the function that makes the next draw."""
        seeds = np.random.SeedSequence(seed).spawn(len(self._generators))
        for generator, own in zip(self._generators.values(), seeds, strict=True):
            generator.set_value(np.random.default_rng(own), borrow=True)
        return self._draw

    def _draw(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arguments = [np.array(values[name], free.dtype) for name, free in self._inputs.items()]
        try:
            return dict(zip(self._names, self._function(*arguments), strict=True))
        except (ValueError, IndexError, AssertionError, NotImplementedError) as error:
            raise InvalidValueError(
                f"PyMC cannot draw from the model: {first_line(error).rstrip('.')}. {_REMEDY}"
            ) from error


def _mode(outputs: Sequence[Any], count: int) -> str | None:
    data = (
        v.get_value(borrow=True) if hasattr(v, "get_value") else getattr(v, "data", ())
        for v in graph_inputs(outputs)
    )
    numbers = count * (_NUMBERS_PER_DRAW + sum(getattr(array, "size", 0) for array in data))
    return None if numbers > _MOST_NUMBERS_IN_PYTHON or _has_loop(outputs) else "FAST_COMPILE"


def _has_loop(outputs: Sequence[Any]) -> bool:
    ops = [node.op for node in toposort(outputs)]
    return any(
        isinstance(op, Scan) or (isinstance(op, OpFromGraph) and _has_loop(op.inner_outputs))
        for op in ops
    )


def _following_the_data(model: Any) -> dict[str, Any]:
    """The model's variables by name, each observed one with as many rows as its parameters have.

    PyMC takes that size from the observations, which a prediction for new rows does not have.
    """
    variables = {v.name: v for v in (*model.basic_RVs, *model.deterministics)}
    read = set(ancestors(x for v in variables.values() if v.owner for x in v.owner.inputs))
    for rv in observed_variables(model):
        node, op = rv.owner, rv.owner.op
        has_size = getattr(op, "ndims_params", None) and op.size_param(node) is not None
        if rv in read or not has_size or not isinstance(rv.type, pt.TensorType):
            continue
        size = [rv.shape[axis] for axis in range(op.batch_ndim(node))]
        for parameter, core in zip(op.dist_params(node), op.ndims_params, strict=True):
            # A `CustomDist` may take a vector of coefficients, whose length says nothing of rows.
            if isinstance(op, _CUSTOM) and not _reads_data(model, parameter):
                continue
            for axis in range(1, min(parameter.ndim - core, len(size)) + 1):
                if parameter.type.shape[-core - axis] != 1:
                    size[-axis] = parameter.shape[-core - axis]
        if size:
            variables[rv.name] = change_dist_size(rv, size)
    return variables


def _reads_data(model: Any, parameter: Any) -> bool:
    """Whether it is computed from an array that can be replaced, other than through a prior."""
    found = ancestors([parameter], blockers=model.free_RVs)
    return any(hasattr(v, "get_value") and getattr(v, "ndim", 0) > 0 for v in found)
