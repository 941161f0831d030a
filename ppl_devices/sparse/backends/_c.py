"""Kernels for the C back end. Every index is checked as it is read."""

import zlib
from collections.abc import Sequence

from ppl_devices.sparse.backends import _checks

_MESSAGES = "\n".join(
    f'static const char* const {name} = "{getattr(_checks, name)}";'
    for name in ("BAD_OPERAND", "BAD_ROW", "BAD_VALUES", "CORRUPT")
)

_TEMPLATES = r"""
static bool fail(const char* kind, const char* message, npy_intp found, npy_intp expected) {
    PyObject* module = PyImport_ImportModule("ppl_devices.sparse.backends._checks");
    PyObject* error = module ? PyObject_GetAttrString(module, kind) : NULL;
    if (error && found != expected)
        PyErr_Format(error, "%s Found length %zd, expected %zd.", message, found, expected);
    else if (error)
        PyErr_SetString(error, message);
    Py_XDECREF(error);
    Py_XDECREF(module);
    return false;
}

static bool corrupt() { return fail("InvalidValueError", CORRUPT, 0, 0); }

static bool same_length(npy_intp found, npy_intp expected, const char* message) {
    return found == expected || fail("InvalidValueError", message, found, expected);
}

// An input in C order: the array itself if it already is.
template <typename T> struct Input {
    PyArrayObject* array;
    const T* data;
    npy_intp length, width;
    explicit Input(PyArrayObject* source)
        : array(source ? PyArray_GETCONTIGUOUS(source) : NULL),
          data(array ? (const T*)PyArray_DATA(array) : NULL),
          length(source ? PyArray_DIM(source, 0) : 0),
          width(source && PyArray_NDIM(source) == 2 ? PyArray_DIM(source, 1) : 1) {}
    ~Input() { Py_XDECREF(array); }
};

template <typename I> struct Pattern {
    Input<I> indices, indptr;
    Input<npy_int64> rows;
    npy_intp height, count;
    Pattern(PyArrayObject* indices_, PyArrayObject* indptr_, PyArrayObject* rows_)
        : indices(indices_), indptr(indptr_), rows(rows_), height(indptr.length - 1),
          count(rows_ ? rows.length : height) {}

    bool valid() const {
        if (PyErr_Occurred()) return false;  // a copy into C order ran out of memory
        return (height >= 0 && indptr.data[0] == 0 && indptr.data[height] == indices.length)
            || corrupt();
    }

    inline bool span(npy_intp i, npy_intp& start, npy_intp& stop) const {
        if (rows.array) {
            i = rows.data[i] < 0 ? rows.data[i] + height : rows.data[i];
            if (i < 0 || i >= height) return fail("SparseIndexError", BAD_ROW, 0, 0);
        }
        start = indptr.data[i];
        stop = indptr.data[i + 1];
        return (0 <= start && start <= stop && stop <= indices.length) || corrupt();
    }
};

template <typename T>
static T* zeros(PyArrayObject** out, int ndim, npy_intp length, npy_intp width) {
    npy_intp shape[2] = {length, width};
    Py_XDECREF(*out);
    *out = (PyArrayObject*)PyArray_ZEROS(ndim, shape, sizeof(T) == 4 ? NPY_FLOAT : NPY_DOUBLE, 0);
    return *out ? (T*)PyArray_DATA(*out) : NULL;
}

template <bool Transposed, typename V, typename I, typename T>
static bool product(PyArrayObject* values_, PyArrayObject* indices_, PyArrayObject* indptr_,
                    npy_intp columns, PyArrayObject* dense_, PyArrayObject* rows_,
                    PyArrayObject** out) {
    const Pattern<I> pattern(indices_, indptr_, rows_);
    const Input<V> values(values_);
    const Input<T> dense(dense_);
    if (!pattern.valid() || !same_length(values.length, pattern.indices.length, BAD_VALUES)
        || !same_length(dense.length, Transposed ? pattern.count : columns, BAD_OPERAND))
        return false;
    const npy_intp width = dense.width;
    T* __restrict result =
        zeros<T>(out, PyArray_NDIM(dense_), Transposed ? columns : pattern.count, width);
    if (!result) return false;
    const I* indices = pattern.indices.data;
    for (npy_intp i = 0, start, stop; i < pattern.count; ++i) {
        if (!pattern.span(i, start, stop)) return false;
        if (width == 1) {
            T scalar = Transposed ? dense.data[i] : 0;
            for (npy_intp k = start; k < stop; ++k) {
                const npy_uintp column = (npy_intp)indices[k];
                if (column >= (npy_uintp)columns) return corrupt();
                if (Transposed) result[column] += values.data[k] * scalar;
                else scalar += values.data[k] * dense.data[column];
            }
            if (!Transposed) result[i] = scalar;
            continue;
        }
        for (npy_intp k = start; k < stop; ++k) {
            const npy_uintp column = (npy_intp)indices[k];
            if (column >= (npy_uintp)columns) return corrupt();
            const T value = values.data[k];
            const T* __restrict source = dense.data + (Transposed ? i : column) * width;
            T* __restrict target = result + (Transposed ? column : i) * width;
            for (npy_intp j = 0; j < width; ++j) target[j] += value * source[j];
        }
    }
    return true;
}

template <typename I, typename T>
static bool sampled_product(PyArrayObject* indices_, PyArrayObject* indptr_, PyArrayObject* left_,
                            PyArrayObject* right_, PyArrayObject* rows_, PyArrayObject** out) {
    const Pattern<I> pattern(indices_, indptr_, rows_);
    const Input<T> left(left_), right(right_);
    if (!pattern.valid() || !same_length(left.length, pattern.count, BAD_OPERAND)
        || !same_length(left.width, right.width, BAD_OPERAND))
        return false;
    const npy_intp width = left.width;
    T* __restrict result = zeros<T>(out, 1, pattern.indices.length, 1);
    if (!result) return false;
    for (npy_intp i = 0, start, stop; i < pattern.count; ++i) {
        if (!pattern.span(i, start, stop)) return false;
        for (npy_intp k = start; k < stop; ++k) {
            const npy_uintp column = (npy_intp)pattern.indices.data[k];
            if (column >= (npy_uintp)right.length) return corrupt();
            T total = 0;
            for (npy_intp j = 0; j < width; ++j)
                total += left.data[i * width + j] * right.data[column * width + j];
            result[k] += total;
        }
    }
    return true;
}
"""

KERNELS = f"namespace ppl_sparse {{\n{_MESSAGES}\n{_TEMPLATES}\n}}"
VERSION = zlib.crc32(KERNELS.encode())


def product(transposed: bool, inputs: Sequence[str], output: str, fail: str) -> str:
    values, indices, indptr, columns, dense, rows = (*inputs, "NULL")[:6]
    return f"""
    if (!ppl_sparse::product<{int(transposed)}, dtype_{values}, dtype_{indices}, dtype_{dense}>(
            {values}, {indices}, {indptr}, *(npy_int64*)PyArray_DATA({columns}), {dense}, {rows},
            &{output})) {fail}
    """


def sampled_product(inputs: Sequence[str], output: str, fail: str) -> str:
    indices, indptr, left, right, rows = (*inputs, "NULL")[:5]
    return f"""
    if (!ppl_sparse::sampled_product<dtype_{indices}, dtype_{left}>(
            {indices}, {indptr}, {left}, {right}, {rows}, &{output})) {fail}
    """
