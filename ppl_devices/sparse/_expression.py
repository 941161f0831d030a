"""Sparse matrices as small trees: a compressed matrix, transposed, scaled, selected or stacked.

A product goes down the tree and meets the stored arrays as they are, so a derived matrix costs no
copy and follows `set_value`. Entries are gathered only for those who ask for them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add

import pytensor.tensor as pt
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.sparse._graph import Length, entry_rows, length_of, require, scatter, sized
from ppl_devices.sparse._ops import Product
from ppl_devices.sparse._selection import Selection, is_huge
from ppl_devices.sparse.backends._checks import BAD_OPERAND, BAD_VALUES

Shape = tuple[Length, Length]
Coordinates = tuple[TensorVariable, TensorVariable]
Map = Callable[[TensorVariable], TensorVariable]

BAD_SCALE = "Shape mismatch: a sparse matrix needs one scale for each row, or for each column."


class Expression(ABC):
    """A sparse matrix in a graph. No entry is stored twice."""

    dtype: str
    lengths: Shape  # for graphs: an integer only where `set_value` cannot change it
    children: Sequence[Expression] = ()

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape now: integers, unless it depends on a symbolic index."""

    @abstractmethod
    def dot(self, dense: TensorVariable, transposed: bool) -> TensorVariable:
        """The product of this matrix, or of its transpose, with a vector or a matrix."""

    @abstractmethod
    def values(self) -> TensorVariable: ...

    @abstractmethod
    def coordinates(self) -> Coordinates:
        """The row and the column of each of `values`."""

    @abstractmethod
    def with_values(self, values: TensorVariable) -> Expression: ...

    def map(self, function: Map) -> Expression:
        return self.with_values(function(self.values()))

    def masked(self, keep: TensorVariable, axis: int) -> Expression:
        """With zeros stored in the rows (axis 0) or columns (axis 1) where `keep` is false."""
        return self.with_values(pt.switch(keep[self.coordinates()[axis]], self.values(), 0))

    def stored(self) -> TensorVariable:
        return self.coordinates()[1].shape[0]

    def transpose(self) -> Expression:
        return Transposed(self)

    def select(self, selection: Selection, axis: int) -> Expression:
        if axis == 0:
            return _select_rows(self, selection)
        return _select_rows(self.transpose(), selection).transpose()

    def sum(self, axis: int) -> TensorVariable:
        """In float64, because a long float32 sum stops growing."""
        if is_huge(self.shape[axis]):
            places = self.coordinates()[1 - axis]
            return scatter(self.values().astype("float64"), places, self.lengths[1 - axis])
        return self.dot(pt.ones((self.lengths[axis],), "float64"), transposed=axis == 0)

    def occupied(self, axis: int) -> TensorVariable:
        """Whether each row (axis 0) or column (axis 1) stores anything."""
        return self.map(pt.ones_like).sum(1 - axis) > 0

    def walk(self) -> Iterator[Expression]:
        yield self
        for child in self.children:
            yield from child.walk()


class Compressed(Expression):
    """CSR arrays, shaped like `like`. `fits` says that `values` is sure to match `indices`."""

    def __init__(
        self,
        values: TensorVariable,
        indices: TensorVariable,
        indptr: TensorVariable,
        like: Expression,
        fits: bool = True,
    ) -> None:
        self.arrays, self.fits = (values, indices, indptr), fits
        self.dtype, self.lengths, self.children = values.dtype, like.lengths, (like,)

    @property
    def shape(self) -> Shape:
        return self.children[0].shape

    def dot(self, dense: TensorVariable, transposed: bool, *rows: TensorVariable) -> TensorVariable:
        return Product(transposed)(*self.arrays, self.lengths[1], dense, *rows)

    def values(self) -> TensorVariable:
        return self.arrays[0] if self.fits else sized(self.arrays[0], self.stored(), BAD_VALUES)

    def coordinates(self) -> Coordinates:
        return entry_rows(self.arrays[2], self.stored()), self.arrays[1].astype("int64")

    def stored(self) -> TensorVariable:
        return self.arrays[1].shape[0]

    def with_values(self, values: TensorVariable) -> Expression:
        return Compressed(values, *self.arrays[1:], like=self, fits=False)

    def map(self, function: Map) -> Expression:
        return Compressed(function(self.arrays[0]), *self.arrays[1:], like=self, fits=self.fits)

    def occupied(self, axis: int) -> TensorVariable:
        indptr = self.arrays[2]
        return indptr[1:] > indptr[:-1] if axis == 0 else super().occupied(axis)


class _View(Expression):
    """A matrix with the same stored entries as another, in the same order."""

    def __init__(self, inner: Expression) -> None:
        self.inner, self.children = inner, (inner,)
        self.dtype, self.lengths = inner.dtype, inner.lengths

    def values(self) -> TensorVariable:
        return self.inner.values()

    def stored(self) -> TensorVariable:
        return self.inner.stored()


class Transposed(_View):
    def __init__(self, inner: Expression) -> None:
        super().__init__(inner)
        self.lengths = inner.lengths[::-1]

    @property
    def shape(self) -> Shape:
        return self.inner.shape[::-1]

    def dot(self, dense: TensorVariable, transposed: bool) -> TensorVariable:
        return self.inner.dot(dense, not transposed)

    def coordinates(self) -> Coordinates:
        return self.inner.coordinates()[::-1]

    def with_values(self, values: TensorVariable) -> Expression:
        return self.inner.with_values(values).transpose()

    def map(self, function: Map) -> Expression:
        return self.inner.map(function).transpose()

    def masked(self, keep: TensorVariable, axis: int) -> Expression:
        return self.inner.masked(keep, 1 - axis).transpose()

    def transpose(self) -> Expression:
        return self.inner

    def select(self, selection: Selection, axis: int) -> Expression:
        return self.inner.select(selection, 1 - axis).transpose()

    def occupied(self, axis: int) -> TensorVariable:
        return self.inner.occupied(1 - axis)


class Scaled(_View):
    """Rows (axis 0) or columns (axis 1) times a vector, or everything (None) times a scalar."""

    def __init__(self, inner: Expression, factor: TensorVariable, axis: int | None) -> None:
        super().__init__(inner)
        self.factor, self.axis = factor, axis
        self.dtype = upcast(inner.dtype, factor.dtype)

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    def dot(self, dense: TensorVariable, transposed: bool) -> TensorVariable:
        factor = self.factor[:, None] if self.axis is not None and dense.ndim == 2 else self.factor
        dense = dense.astype(upcast(dense.dtype, self.dtype))
        if self.axis == (0 if transposed else 1):
            if dense.type.shape[0] == 1:  # it would broadcast against the factor
                dense = sized(dense, self.lengths[self.axis], BAD_OPERAND)
            return self.inner.dot(factor * dense, transposed)
        return factor * self.inner.dot(dense, transposed)

    def _factor_at(self, places: TensorVariable, axis: int) -> TensorVariable:
        return sized(self.factor, self.lengths[axis], BAD_SCALE)[places]

    def values(self) -> TensorVariable:
        if self.axis is None:
            return self.inner.values() * self.factor
        return self.inner.values() * self._factor_at(self.coordinates()[self.axis], self.axis)

    def coordinates(self) -> Coordinates:
        return self.inner.coordinates()

    def with_values(self, values: TensorVariable) -> Expression:
        return self.inner.with_values(values)

    def select(self, selection: Selection, axis: int) -> Expression:
        factor = self._factor_at(selection.checked, axis) if axis == self.axis else self.factor
        return Scaled(self.inner.select(selection, axis), factor, self.axis)

    def occupied(self, axis: int) -> TensorVariable:
        return self.inner.occupied(axis)


class Spread(_View):
    """The rows of `inner` at `places` among so many empty rows that CSR could not list them."""

    def __init__(self, inner: Expression, places: TensorVariable, height: TensorVariable) -> None:
        super().__init__(inner)
        self.places, self.height = places, height
        self.lengths = (height[0], inner.lengths[1])

    @property
    def shape(self) -> Shape:
        return int(self.height.get_value(borrow=True)[0]), self.inner.shape[1]

    def dot(self, dense: TensorVariable, transposed: bool) -> TensorVariable:
        if transposed:
            return self.inner.dot(sized(dense, self.lengths[0], BAD_OPERAND)[self.places], True)
        return scatter(self.inner.dot(dense, False), self.places, self.lengths[0])

    def coordinates(self) -> Coordinates:
        rows, columns = self.inner.coordinates()
        return self.places[rows], columns

    def with_values(self, values: TensorVariable) -> Expression:
        return Spread(self.inner.with_values(values), self.places, self.height)

    def select(self, selection: Selection, axis: int) -> Expression:
        if axis == 0:
            return super().select(selection, axis)
        # Selecting columns keeps the rows where they are.
        return Spread(self.inner.select(selection, axis), self.places, self.height)


class Selected(Expression):
    """Some rows of `inner`, in any order and with repeats."""

    def __init__(self, inner: Expression, selection: Selection) -> None:
        self.inner, self.selection, self.children = inner, selection, (inner,)
        self.dtype, self.lengths = inner.dtype, (length_of(selection.index), inner.lengths[1])

    @property
    def shape(self) -> Shape:
        return self.selection.count, self.inner.shape[1]

    def dot(self, dense: TensorVariable, transposed: bool) -> TensorVariable:
        if isinstance(self.inner, Compressed):
            return self.inner.dot(dense, transposed, self.selection.index)
        if is_huge(self.inner.shape[0]):
            return self._gathered().dot(dense, transposed)
        places = self.selection.checked
        if not transposed:
            return self.inner.dot(dense, False)[places]
        dense = sized(dense.astype(upcast(dense.dtype, self.dtype)), self.lengths[0], BAD_OPERAND)
        return self.inner.dot(scatter(dense, places, self.inner.lengths[0]), True)

    def _gathered(self) -> Compressed:
        wanted, values = self.selection.checked, self.inner.values()
        if isinstance(self.inner, Compressed):
            _, columns, indptr = self.inner.arrays
            starts, stops, order = indptr[wanted], indptr[wanted + 1], None
        else:
            rows, columns = self.inner.coordinates()
            order = pt.argsort(rows, kind="mergesort")
            starts = pt.searchsorted(rows[order], wanted, side="left")
            stops = pt.searchsorted(rows[order], wanted, side="right")
        indptr = pt.cumsum(pt.concatenate([pt.zeros((1,), "int64"), stops - starts]))
        places = pt.arange(indptr[-1]) + (starts - indptr[:-1])[entry_rows(indptr, indptr[-1])]
        places = places if order is None else order[places]
        return Compressed(values[places], columns[places], indptr, like=self)

    def values(self) -> TensorVariable:
        return self._gathered().values()

    def coordinates(self) -> Coordinates:
        return self._gathered().coordinates()

    def with_values(self, values: TensorVariable) -> Expression:
        return self._gathered().with_values(values)

    def map(self, function: Map) -> Expression:
        if is_huge(self.inner.shape[0]):
            return super().map(function)
        return Selected(_only_rows(self.inner, self.selection).map(function), self.selection)

    def masked(self, keep: TensorVariable, axis: int) -> Expression:
        if axis == 0:
            return super().masked(keep, axis)
        return Selected(self.inner.masked(keep, axis), self.selection)

    def occupied(self, axis: int) -> TensorVariable:
        return Selected(self.inner.map(pt.ones_like), self.selection).sum(1 - axis) > 0

    def select(self, selection: Selection, axis: int) -> Expression:
        if axis == 0:
            return _select_rows(self.inner, self.selection.then(selection))
        if isinstance(self.inner, Compressed):  # its kernels skip the other rows: keep that
            return super().select(selection, axis)
        return Selected(self.inner.select(selection, axis), self.selection)


class Stacked(Expression):
    """Blocks, one below the other."""

    def __init__(self, blocks: Sequence[Expression]) -> None:
        self.children = tuple(blocks)
        self.dtype = upcast(*(block.dtype for block in blocks))
        self.lengths = _stacked_shape([block.lengths for block in blocks])

    @property
    def shape(self) -> Shape:
        return _stacked_shape([block.shape for block in self.children])

    def dot(self, dense: TensorVariable, transposed: bool) -> TensorVariable:
        dense = dense.astype(upcast(dense.dtype, self.dtype))
        if not transposed:
            return pt.concatenate([block.dot(dense, False) for block in self.children])
        pieces = _split(dense, [block.lengths[0] for block in self.children])
        terms = [block.dot(piece, True) for block, piece in zip(self.children, pieces, strict=True)]
        if any(term.type.shape[0] == 1 for term in terms):  # it would broadcast against the rest
            terms = [sized(term, 1, _BAD_BLOCKS) for term in terms]
        return reduce(add, terms)

    def values(self) -> TensorVariable:
        return pt.concatenate([block.values() for block in self.children])

    def coordinates(self) -> Coordinates:
        rows, columns, offset = [], [], 0
        for block in self.children:
            block_rows, block_columns = block.coordinates()
            rows.append(block_rows + offset)
            columns.append(block_columns)
            offset = offset + block.lengths[0]
        return self._if_aligned(pt.concatenate(rows)), self._if_aligned(pt.concatenate(columns))

    def _if_aligned(self, result: TensorVariable) -> TensorVariable:
        """`result`, which raises if `set_value` has left the blocks with different widths."""
        widths = [block.lengths[1] for block in self.children]
        if all(isinstance(width, int) for width in widths):
            return result
        return require(result, pt.all(pt.eq(pt.stack(widths), widths[0])), _BAD_BLOCKS)

    def stored(self) -> TensorVariable:
        return reduce(add, [block.stored() for block in self.children])

    def with_values(self, values: TensorVariable) -> Expression:
        pieces = _split(values, [block.stored() for block in self.children])
        return Stacked([b.with_values(p) for b, p in zip(self.children, pieces, strict=True)])

    def map(self, function: Map) -> Expression:
        return Stacked([block.map(function) for block in self.children])

    def select(self, selection: Selection, axis: int) -> Expression:
        if axis == 0:
            return super().select(selection, axis)
        places = self._if_aligned(selection.checked)
        selection = Selection(places, places, selection.sliced)
        return Stacked([block.select(selection, axis) for block in self.children])


_BAD_BLOCKS = (
    "Shape mismatch: stacked sparse matrices must agree along the other axis. After set_value "
    "on one block, call it on the others too."
)


def _select_rows(matrix: Expression, selection: Selection) -> Expression:
    skips_the_rest = isinstance(matrix, Compressed) or is_huge(matrix.shape[0])
    if not skips_the_rest and any(_is_computed(part) for part in matrix.walk()):
        matrix = _only_rows(matrix, selection)
    return Selected(matrix, selection)


def _is_computed(matrix: Expression) -> bool:
    """Whether its values come from a map or from the user's graph, and so may not be finite."""
    return isinstance(matrix, Compressed) and matrix.arrays[0].owner is not None


def _only_rows(matrix: Expression, selection: Selection) -> Expression:
    """With zeros in the other rows, which may lie outside a map's domain: products spread NaN.

    They are not dropped, as JAX could not foresee the size of what is left.
    """
    places = selection.checked
    return matrix.masked(scatter(pt.ones_like(places), places, matrix.lengths[0]) > 0, 0)


def _stacked_shape(shapes: Sequence[Shape]) -> Shape:
    widths = [width for _, width in shapes if isinstance(width, int)]
    if len(set(widths)) > 1:
        raise InvalidValueError(f"{_BAD_BLOCKS} Found lengths {widths}.")
    return reduce(add, [height for height, _ in shapes]), widths[0] if widths else shapes[0][1]


def _split(dense: TensorVariable, lengths: Sequence[Length]) -> list[TensorVariable]:
    """The last piece takes what is left, so that its user notices a wrong total."""
    cuts = [None, *accumulate(lengths[:-1]), None]
    return [dense[start:stop] for start, stop in pairwise(cuts)]
