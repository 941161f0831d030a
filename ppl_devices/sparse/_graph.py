"""Small tools for dense PyTensor graphs."""

from typing import Any, TypeAlias

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.sparse._ops import SampledProduct
from ppl_devices.sparse.backends._checks import check_length

Length: TypeAlias = int | TensorVariable


def is_constant(variable: TensorVariable) -> bool:
    return all(isinstance(source, Constant) for source in graph_inputs([variable]))


def is_known(*variables: TensorVariable) -> bool:
    """Whether the variables depend on data alone, so that they have a value now."""
    return all(
        isinstance(source, Constant | SharedVariable) and not isinstance(source.type, RandomType)
        for source in graph_inputs(variables)
    )


def evaluate(*variables: TensorVariable) -> list[np.ndarray]:
    """The present values of known variables, without waiting for a compiler."""
    if all(isinstance(variable, Constant) for variable in variables):
        return [variable.data for variable in variables]
    with np.errstate(all="ignore"):
        return list(pytensor.function([], list(variables), mode=Mode("py", None))())


def length_of(vector: TensorVariable) -> Length:
    static = vector.type.shape[0]
    return vector.shape[0] if static is None else static


def require(
    value: TensorVariable, condition: Any, message: str, error: type = InvalidValueError
) -> TensorVariable:
    """`value`, which raises when it is computed unless `condition` holds."""
    return CheckAndRaise(error, message)(value, condition)


def sized(vector: TensorVariable, length: Length, message: str) -> TensorVariable:
    """`vector`, checked to have this length: now if possible, else when it is computed."""
    found = length_of(vector)
    if isinstance(found, int) and isinstance(length, int):
        check_length(found, length, message)
        return vector
    return require(vector, pt.eq(found, length), message)


def scatter(terms: TensorVariable, places: TensorVariable, length: Length) -> TensorVariable:
    """Add each row of `terms` to its place among `length` rows of zeros."""
    rest = [length_of(terms.T)] if terms.ndim == 2 else []
    return pt.inc_subtensor(pt.zeros((length, *rest), terms.dtype)[places], terms)


def positions(length: Length) -> TensorVariable:
    """`arange(length)`, which the JAX back end takes only of a constant."""
    return pt.cumsum(pt.ones((length,), "int64"), axis=0) - 1


def entry_rows(indptr: TensorVariable, stored: Length) -> TensorVariable:
    """The row of each stored entry. Unlike `repeat`, this has a shape that JAX can foresee."""
    one_column = pt.zeros((stored,), indptr.dtype)
    rows = positions(indptr.shape[0] - 1).astype("float64")
    return SampledProduct()(one_column, indptr, rows, np.ones(1)).astype("int64")
