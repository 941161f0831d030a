"""`SparseMatrix`, the object that users put in their models."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from copy import deepcopy
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pytensor.tensor as pt
import scipy.sparse as sp
from pytensor.tensor import TensorVariable

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.sparse import _arithmetic, _convert
from ppl_devices.sparse._expression import Expression, Shape, Stacked
from ppl_devices.sparse._graph import Length, evaluate, is_constant, is_known
from ppl_devices.sparse._operand import ICAR_ADVICE, Operand, would_densify
from ppl_devices.sparse._read import read
from ppl_devices.sparse._selection import selection
from ppl_devices.sparse._store import Store
from ppl_devices.sparse.backends._checks import BAD_VALUES, check_length


def _elementwise(name: str) -> Callable[[SparseMatrix], SparseMatrix]:
    def method(self: SparseMatrix) -> SparseMatrix:
        return self.map(getattr(pt, name))

    method.__name__, method.__doc__ = name, f"The same as `X.map(pt.{name})`."
    return method


class SparseMatrix(Operand):
    """A sparse matrix for PyTensor graphs and PyMC models. Make one with `policy.sparse`.

    Products and sums give ordinary dense variables. Transposing, selecting, scaling, mapping and
    stacking give another `SparseMatrix`, which follows `set_value` on the one it came from.
    Anything that would make the matrix dense raises.
    """

    _expression: Expression
    _store: Store | None

    def __init__(self, matrix: Any, *, dtype: str | None = None) -> None:
        self._store = Store(read(matrix, dtype))
        self._expression = self._store.matrix()
        self._store.join_model()

    @classmethod
    def _of(cls, expression: Expression) -> SparseMatrix:
        matrix = cls.__new__(cls)
        matrix._expression, matrix._store = expression, None
        return matrix

    def _in_graph(self) -> Expression:
        """The expression, about to give a variable that the open model may use."""
        for node in self._expression.walk():
            if isinstance(node, Store):
                node.join_model()
        return self._expression

    @property
    def shape(self) -> Shape:
        """The shape now, as integers; a length set by a symbolic index is a scalar variable."""
        return self._expression.shape

    @property
    def ndim(self) -> int:
        """Always 2."""
        return 2

    @property
    def dtype(self) -> str:
        """`"float32"` or `"float64"`."""
        return self._expression.dtype

    @property
    def nnz(self) -> Length:
        """The number of stored values now; a scalar variable if a symbolic index sets it."""
        stored = self._expression.stored()
        return int(evaluate(stored)[0]) if is_known(stored) else stored

    @property
    def values(self) -> TensorVariable:
        """The stored values, as a vector variable. `policy.sparse` sorts them by row and column."""
        return self._in_graph().values()

    @property
    def coords(self) -> tuple[TensorVariable, TensorVariable]:
        """The row and the column of each of `values`, as two vector variables."""
        return self._in_graph().coordinates()

    def with_values(self, values: Any) -> SparseMatrix:
        """A matrix that stores `values`, which may be random, at `coords`."""
        vector = _arithmetic.dense_operand(values, "float32")
        if vector.ndim != 1:
            raise InvalidValueError(
                f"with_values takes a vector, one value for each stored entry; found shape "
                f"{vector.type.shape}."
            )
        if vector.type.shape[0] is not None and isinstance(stored := self.nnz, int):
            check_length(vector.type.shape[0], stored, BAD_VALUES)
        if is_constant(vector) and not np.isfinite(evaluate(vector)[0]).all():
            raise InvalidValueError("with_values was given non-finite values. Impute them first.")
        return self._of(self._expression.with_values(vector))

    def set_value(self, matrix: Any) -> None:
        """Swap in other rows, as many as you like, for every graph and function that uses this."""
        if self._store is None:
            raise UnsupportedTypeError(
                "This SparseMatrix is derived from another, and holds no data. Call set_value on "
                "the one that policy.sparse returned; this one will follow."
            )
        self._store.replace(matrix.get_value() if isinstance(matrix, SparseMatrix) else matrix)

    def get_value(self) -> Any:
        """A SciPy copy of the matrix as it is now: CSR, or COO if it has over 2**26 rows."""
        return _convert.to_scipy(self._expression)

    def toarray(self, *, max_bytes: float = 2**30) -> Any:
        """The dense matrix, if it fits in `max_bytes`.

        A NumPy array of the present values; a variable if the matrix depends on model variables.
        """
        return _convert.to_dense(self._in_graph(), max_bytes)

    @property
    def T(self) -> SparseMatrix:
        """The transpose."""
        return self._of(self._expression.transpose())

    mT = T

    def transpose(self) -> SparseMatrix:
        """The transpose."""
        return self.T

    def __getitem__(self, key: Any) -> SparseMatrix:
        keys = [slice(None) if k is ... else k for k in (key if isinstance(key, tuple) else [key])]
        if len(keys) > 2 or (len(keys) == 2 and not any(isinstance(k, slice) for k in keys)):
            raise UnsupportedTypeError(
                "A SparseMatrix is indexed as X[rows] or X[:, columns]. For a block, write "
                "X[rows][:, columns]; for single entries, use X.values and X.coords."
            )
        expression = self._expression
        for axis, item in enumerate(keys):
            if not (isinstance(item, slice) and item == slice(None)):
                expression = expression.select(selection(expression, axis, item), axis)
        return self._of(expression)

    @staticmethod
    def vstack(blocks: Iterable[Any]) -> SparseMatrix:
        """Matrices one below the other: `SparseMatrix`es, sparse data or NumPy arrays."""
        return SparseMatrix._of(_stack(blocks, transposed=False))

    @staticmethod
    def hstack(blocks: Iterable[Any]) -> SparseMatrix:
        """Matrices side by side: `SparseMatrix`es, sparse data or NumPy arrays."""
        return SparseMatrix._of(_stack(blocks, transposed=True).transpose())

    def __matmul__(self, other: Any) -> TensorVariable:
        return _arithmetic.product(self._in_graph(), other, on_left=False)

    def __rmatmul__(self, other: Any) -> TensorVariable:
        return _arithmetic.product(self._in_graph(), other, on_left=True)

    def dot(self, other: Any) -> TensorVariable:
        """`X @ other`, but that the rows of a batched product come first, as in `numpy.dot`."""
        product = self @ other
        return pt.moveaxis(product, -2, 0) if product.ndim > 2 else product

    __dot__ = dot
    __rdot__ = __rmatmul__

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> TensorVariable:
        """The sum of all entries, of each column (axis 0) or of each row (axis 1)."""
        return _arithmetic.reduce(self._in_graph(), axis, keepdims, average=False)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> TensorVariable:
        """Like `sum`, divided by the number of entries, stored or not."""
        return _arithmetic.reduce(self._in_graph(), axis, keepdims, average=True)

    def map(self, function: Callable[[TensorVariable], TensorVariable]) -> SparseMatrix:
        """Apply an elementwise PyTensor function that takes 0 to 0, such as `pt.log1p`."""
        name = getattr(function, "__name__", None) or str(function)
        return self._of(_arithmetic.map_values(self._expression, function, f"The map {name}"))

    # Under the names that SciPy gives them.
    arcsinh = _elementwise("arcsinh")
    arctan = _elementwise("arctan")
    expm1 = _elementwise("expm1")
    log1p = _elementwise("log1p")
    sign = _elementwise("sign")
    sin = _elementwise("sin")
    sqrt = _elementwise("sqrt")
    tanh = _elementwise("tanh")

    def maximum(self, other: Any) -> SparseMatrix:
        """The larger of each entry and a scalar that is not positive."""
        return self._with(pt.maximum, other, "maximum")

    def minimum(self, other: Any) -> SparseMatrix:
        """The smaller of each entry and a scalar that is not negative."""
        return self._with(pt.minimum, other, "minimum")

    def astype(self, dtype: Any) -> SparseMatrix:
        """The matrix in float32 or float64."""
        name = np.dtype(dtype).name
        if name not in ("float32", "float64"):
            raise UnsupportedTypeError(f"A SparseMatrix is float32 or float64; asked for {name}.")
        return self._of(self._expression.map(lambda values: values.astype(name)))

    def _with(self, function: Callable[[Any, Any], Any], other: Any, what: str) -> SparseMatrix:
        if isinstance(other, SparseMatrix) and function in _KEEP_SHARED_ZEROS:
            return self._of(
                _arithmetic.combine(self._expression, other._expression, function, what)
            )
        return self._of(_arithmetic.map_with_scalar(self._expression, function, other, what))

    def __mul__(self, other: Any) -> SparseMatrix:
        if isinstance(other, SparseMatrix):
            return self._with(operator.mul, other, "`*`")
        return self._of(_arithmetic.scale(self._expression, other, divide=False))

    multiply = __mul__

    def __rmul__(self, other: Any) -> SparseMatrix:
        return self * other

    def __truediv__(self, other: Any) -> SparseMatrix:
        return self._of(_arithmetic.scale(self._expression, other, divide=True))

    def __rtruediv__(self, other: Any) -> NoReturn:
        raise would_densify("Division by its zeros", "Write X.with_values(1 / X.values).")

    def __neg__(self) -> SparseMatrix:
        return self * -1

    def __pos__(self) -> SparseMatrix:
        return self

    def __abs__(self) -> SparseMatrix:
        return self.map(pt.abs)

    def __pow__(self, other: Any) -> SparseMatrix:
        return self._with(operator.pow, other, "`**`")

    power = __pow__

    def __rpow__(self, other: Any) -> NoReturn:
        raise would_densify("Use as an exponent", "Write X.map(lambda x: base**x - 1).")

    def __add__(self, other: Any) -> SparseMatrix:
        return self._with(operator.add, other, "`+`")

    def __radd__(self, other: Any) -> SparseMatrix:
        return self + other

    def __sub__(self, other: Any) -> SparseMatrix:
        return self._with(operator.sub, other, "`-`")

    def __rsub__(self, other: Any) -> SparseMatrix:
        return -(self - other)

    def __lt__(self, other: Any) -> SparseMatrix:
        return self._with(pt.lt, other, "`<`")

    def __le__(self, other: Any) -> SparseMatrix:
        return self._with(pt.le, other, "`<=`")

    def __gt__(self, other: Any) -> SparseMatrix:
        return self._with(pt.gt, other, "`>`")

    def __ge__(self, other: Any) -> SparseMatrix:
        return self._with(pt.ge, other, "`>=`")

    def __eq__(self, other: Any) -> Any:
        return self._with(pt.eq, other, "`==`") if isinstance(other, Real) else self is other

    def __ne__(self, other: Any) -> Any:
        return self._with(pt.neq, other, "`!=`") if isinstance(other, Real) else self is not other

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy on the left of an operator, and `np.log1p(X)` and its kind."""
        name = ufunc.__name__
        if method == "__call__" and not kwargs:
            if name in _OPERATORS:
                forward, reflected = _OPERATORS[name]
                if inputs[0] is self:
                    return getattr(self, forward)(inputs[1])
                return getattr(self, reflected)(inputs[0])
            if len(inputs) == 1 and (function := getattr(pt, _RENAMED.get(name, name), None)):
                return self.map(function)
        raise would_densify(f"numpy.{name}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`np.sum(X)`, `np.hstack([X, Y])` and the few others that have a sparse meaning."""
        name = function.__name__
        if name in ("hstack", "vstack"):
            return getattr(self, name)(*args, **kwargs)
        if name in ("sum", "mean", "transpose") and args and args[0] is self:
            return getattr(self, name)(*args[1:], **kwargs)
        if name in ("shape", "ndim"):
            return getattr(self, name)
        if name == "allclose":  # That is how `pm.ICAR` begins.
            raise would_densify("numpy.allclose", ICAR_ADVICE)
        raise would_densify(f"numpy.{name}")

    def __copy__(self) -> SparseMatrix:
        twin = self._of(self._expression)
        twin._store = self._store
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseMatrix:
        for node in self._expression.walk():
            if isinstance(node, Store):
                node.detach_copies(memo)
        twin = self._of(deepcopy(self._expression, memo))
        twin._store = deepcopy(self._store, memo)
        return twin

    def __repr__(self) -> str:
        try:
            shape = " x ".join(str(n) if isinstance(n, int) else "?" for n in self.shape)
        except InvalidValueError:
            shape = "blocks of unequal size"
        return f"SparseMatrix({shape}, {self.dtype})"

    __str__ = __repr__


_KEEP_SHARED_ZEROS = (operator.add, operator.sub, operator.mul)
_RENAMED = {"absolute": "abs", "fabs": "abs", "negative": "neg", "rint": "round_half_to_even"}
_OPERATORS = {
    "add": ("__add__", "__radd__"),
    "divide": ("__truediv__", "__rtruediv__"),
    "greater": ("__gt__", "__lt__"),
    "greater_equal": ("__ge__", "__le__"),
    "less": ("__lt__", "__gt__"),
    "less_equal": ("__le__", "__ge__"),
    "matmul": ("__matmul__", "__rmatmul__"),
    "maximum": ("maximum", "maximum"),
    "minimum": ("minimum", "minimum"),
    "multiply": ("__mul__", "__rmul__"),
    "power": ("__pow__", "__rpow__"),
    "subtract": ("__sub__", "__rsub__"),
}


def _stack(blocks: Iterable[Any], transposed: bool) -> Expression:
    matrices = [
        sparse_matrix(sp.csr_array(b) if isinstance(b, np.ndarray) and b.ndim == 2 else b, None)
        for b in blocks
    ]
    if not matrices:
        raise InvalidValueError("Stacking takes a list of at least one matrix; found none.")
    stacked = Stacked([(matrix.T if transposed else matrix)._expression for matrix in matrices])
    _ = stacked.shape  # raises if the blocks do not fit together
    return stacked


def sparse_matrix(matrix: Any, dtype: str | None) -> SparseMatrix:
    """What `policy.sparse` gives. `dtype` is the policy's; half precision is held as float32."""
    dtype = dtype if dtype in (None, "float64") else "float32"
    if not isinstance(matrix, SparseMatrix):
        return SparseMatrix(matrix, dtype=dtype)
    return matrix if dtype in (None, matrix.dtype) else matrix.astype(dtype)
