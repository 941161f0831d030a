"""The intrinsic conditional autoregression, on the edges of a sparse adjacency matrix."""

from typing import Any, NoReturn

import numpy as np
import pytensor.tensor as pt
import scipy.sparse
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor import config
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from scipy.sparse.csgraph import connected_components

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.sparse._arithmetic import is_sparse
from ppl_devices.sparse._matrix import SparseMatrix, sparse_matrix


class _IcarVariable(RandomVariable):
    name = "sparse_icar"
    signature = "(e),(e),(n),(),(),()->(n)"
    dtype = "floatX"
    _print_name = ("ICAR", "\\operatorname{ICAR}")

    @classmethod
    def rng_fn(cls, *args: Any) -> NoReturn:
        raise NotImplementedError("An ICAR prior is improper, so it cannot be drawn from.")


class ICAR(Continuous):
    """`pm.ICAR` for a map of any size, normalised in `sigma`.

    The density has the factor `sigma ** -(areas - components)`, which `pm.ICAR` leaves out, so
    `sigma` can be a variable of the model. With `sigma=1` the two are equal.

    - `W` is the symmetric adjacency matrix of zeros and ones: a `SparseMatrix`, a SciPy matrix or
      an array. It is read once, and its diagonal is ignored.
    - `sigma` is the standard deviation of the difference between neighbours, a scalar.
    - `zero_sum_stdev` is the standard deviation of the mean over all areas.

    As in `pm.ICAR`, only that one mean is held, so the level of each further component or island
    has a flat prior. On such a map, pass the scale as `sigma` rather than multiplying by it.
    """

    rv_op = _IcarVariable()

    @classmethod
    def dist(cls, W: Any, sigma: Any = 1, zero_sum_stdev: Any = 0.001, **kwargs: Any) -> Any:
        adjacency = _adjacency(W)
        areas = adjacency.shape[0]
        edges = [side.astype(np.int64) for side in scipy.sparse.tril(adjacency, -1).tocoo().coords]
        rank = areas - connected_components(adjacency, directed=False, return_labels=False)
        scales = [pt.as_tensor_variable(x) for x in (sigma, zero_sum_stdev)]
        if any(scale.ndim for scale in scales):
            raise InvalidValueError(
                "sigma and zero_sum_stdev must be scalars. For a scale that varies, multiply an "
                "ICAR variable by it."
            )
        scales = [scale.astype(config.floatX) for scale in scales]
        return super().dist([*edges, np.zeros(areas), np.int64(rank), *scales], **kwargs)

    def support_point(rv: Any, size: Any, first: Any, second: Any, zeros: Any, *_: Any) -> Any:
        zeros = zeros.reshape((-1,))
        return zeros if rv_size_is_none(size) else pt.zeros((*size, zeros.shape[0]))

    def logp(
        value: Any, first: Any, second: Any, zeros: Any, rank: Any, sigma: Any, stdev: Any
    ) -> Any:
        differences = value[..., first.flatten()] - value[..., second.flatten()]
        pairs = -pt.square(differences).sum(-1) / (2 * sigma**2) - rank * pt.log(sigma)
        spread = stdev * zeros.shape[-1]
        total = -pt.square(value.sum(-1) / spread) / 2 - pt.log(np.sqrt(2 * np.pi) * spread)
        return check_parameters(pairs + total, sigma > 0, msg="sigma > 0")


def _adjacency(W: Any) -> scipy.sparse.csr_array:
    if isinstance(W, Variable) and not isinstance(W, SparseMatrix):
        raise UnsupportedTypeError("W must be fixed: a SparseMatrix, a SciPy matrix or an array.")
    held = sparse_matrix(W, None).get_value() if is_sparse(W) else np.asarray(W, dtype=float)
    if held.ndim != 2 or held.shape[0] != held.shape[1]:
        raise InvalidValueError(f"W must be a square matrix; found the shape {held.shape}.")
    matrix = scipy.sparse.csr_array(held, copy=True)
    matrix.eliminate_zeros()
    if (matrix.data != 1).any():
        found = matrix.data[matrix.data != 1][0]
        raise InvalidValueError(f"W must hold only zeros and ones; found {found}. Pass W != 0.")
    if (matrix != matrix.T).nnz:
        raise InvalidValueError("W must be symmetric. Pass (W + W.T) != 0.")
    return matrix
