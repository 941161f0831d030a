"""How a sparse matrix takes part in PyTensor's operators without ever becoming a dense tensor."""

from typing import Any, NoReturn

from pytensor.tensor import _as_tensor_variable
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.variable import TensorConstant

from ppl_devices.core.errors import UnsupportedTypeError

_ADVICE = (
    "Use the matrix's own operations: X @ b, b @ X, X.T, X[rows], X * scale, X.map(function), "
    "X.sum(axis), X.values, SparseMatrix.hstack([...]). X.toarray() makes a small matrix dense."
)
_REFUSED = "Not available on a sparse matrix."
_SCIPY_ADVICE = "X.get_value() gives a SciPy matrix, and X.toarray() a dense one if it is small."
_PYMC_ADVICE = (
    "It needs no pm.Data: swap its rows with X.set_value(new). For minibatches, write "
    "rows, y_batch = pm.Minibatch(np.arange(len(y)), y, batch_size=...) and use X[rows]."
)
_OBSERVED_ADVICE = (
    "Observations must be dense: pass observed=X.get_value().data for the stored values, whose "
    "rows and columns are X.coords, or observed=X.toarray() if the zeros were observed too."
)
_CAR_ADVICE = (
    "For pm.CAR, pass W=scipy.sparse.csr_matrix(X.get_value()), of which PyMC finds every "
    "eigenvalue. On a large map, use ppl_devices.sparse.ICAR."
)
ICAR_ADVICE = "In place of pm.ICAR, use ppl_devices.sparse.ICAR, which takes the same arguments."


class DensifyError(UnsupportedTypeError):
    """An operation would turn a sparse matrix into a dense one."""


class _DenseAttributeError(DensifyError, AttributeError):
    pass


def would_densify(what: str, advice: str = _ADVICE) -> DensifyError:
    return DensifyError(f"{what} would make a SparseMatrix dense. {advice}")


class Operand(TensorSharedVariable, TensorConstant):
    """A tensor variable by descent only: all that it inherits is switched off below.

    PyTensor's `@` never defers to its right operand. Python asks that operand first all the same
    if its class derives from the left one's, which is how `beta @ X.T` reaches us with nothing
    patched. The left one may be a plain, a shared or a constant variable.
    """

    __hash__ = object.__hash__
    __getstate__ = object.__getstate__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise would_densify("Conversion to a NumPy array")

    def __dir__(self) -> list[str]:
        """Tab completion offers only what works."""
        members = ((name, getattr(type(self), name, None)) for name in object.__dir__(self))
        return [name for name, member in members if member.__doc__ != _REFUSED]

    def __bool__(self) -> NoReturn:
        raise UnsupportedTypeError("A SparseMatrix has no truth value. Test X.nnz or X.shape.")


@_as_tensor_variable.register(Operand)
def _refuse_conversion(matrix: Operand, *args: Any, **kwargs: Any) -> NoReturn:
    raise would_densify("Use as a dense tensor", f"{_ADVICE} {_PYMC_ADVICE}")


def _refused_method(name: str, advice: str = _ADVICE) -> Any:
    def refuse(self: Operand, *args: Any, **kwargs: Any) -> NoReturn:
        raise DensifyError(f"{name} is not for a SparseMatrix, which is never dense. {advice}")

    refuse.__doc__ = _REFUSED
    return refuse


def _refused_attribute(name: str, advice: str = _ADVICE) -> property:
    def refuse(self: Operand) -> NoReturn:
        raise _DenseAttributeError(
            f"A SparseMatrix is not a dense tensor, and has no `{name}`. {advice}"
        )

    return property(refuse, doc=_REFUSED)


def _switch_off_inheritance() -> None:
    inherited = {name for name in dir(Operand) if not name.startswith("_")}
    for name in inherited | {"type", "tag", "name", "data", "container"}:
        is_method = callable(getattr(Operand, name, None))
        setattr(Operand, name, (_refused_method if is_method else _refused_attribute)(name))
    binary = ("and", "or", "xor", "mod", "divmod", "floordiv")
    others = ("invert", "ceil", "floor", "trunc", "iter", "setitem", "int", "float", "index")
    for name in (*binary, *(f"r{name}" for name in binary), *others):
        setattr(Operand, f"__{name}__", _refused_method(f"The operator `{name}`"))
    for name in ("todense", "tocoo", "tocsc", "tocsr"):
        setattr(Operand, name, _refused_method(name, _SCIPY_ADVICE))
    # `pm.Data` and `observed=` look for these two, which is our chance to say what to write.
    as_data = _refused_method("Use as PyMC data", f"{_PYMC_ADVICE} {_OBSERVED_ADVICE}")
    for name in ("to_numpy", "isnull"):
        setattr(Operand, name, as_data)
    # This is the first thing that `pm.CAR` reads.
    Operand.type = _refused_attribute("type", f"{_ADVICE} {_CAR_ADVICE}")


_switch_off_inheritance()
