// What generated loops rely on. It includes no header, as those take most of a compiler's time.

typedef long long i64;
typedef unsigned char flag;  // GCC does not vectorise loops that load a bool
#define INFINITE __builtin_inf()

// A loop reads its operands from a table, as pairs of a region of memory and an offset in it, and
// returns the rest of the table.
typedef const i64* Loop(const i64* regions, const i64* operands);
#define LOOP(n) static const i64* loop##n(const i64* regions, const i64* operands)
#define POINTER(T, n) T* const p##n = (T*)(regions[operands[2 * n]] + operands[2 * n + 1])
extern Loop* const LOOPS[] __attribute__((visibility("hidden")));

// Runs the loops that `table` lists, up to a negative number, for each of `count` rows.
extern "C" void run_stage(const i64* table, i64 scratch, i64 row, i64 row_bytes, i64 count) {
    for (; count > 0; --count, row += row_bytes) {
        const i64 regions[] = {0, scratch, row};
        for (const i64* entry = table; *entry >= 0;) entry = LOOPS[*entry](regions, entry + 1);
    }
}

// Unlike `?:`, this computes both, and so leaves no branch in the way of vector instructions.
template <class T> static inline T either(bool condition, T yes, T no) {
    return condition ? yes : no;
}

// From C's remainder, with the dividend's sign, to Python's, with the divisor's.
template <class T> static inline T modulo(T rest, T divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

// Reflection, then recurrence up to 10, then the asymptotic series (Abramowitz and Stegun 6.3).
static inline double digamma(double x) {
    const double pi = 3.14159265358979323846;
    double total = 0;
    if (x == 0) return -1 / x;
    if (x < 0) {
        if (x == floor(x)) return __builtin_nan("");
        total = -pi / tan(pi * (x - trunc(x)));
        x = 1 - x;
    }
    for (; x < 10; x += 1) total -= 1 / x;
    const double terms[] = {1. / 12,  -691. / 32760, 1. / 132, -1. / 240,
                            1. / 252, -1. / 120,     1. / 12};
    const double inverse_square = 1 / (x * x);
    double series = 0;
    for (double term : terms) series = (series + term) * inverse_square;
    return total + log(x) - 0.5 / x - series;
}

// In place, from the lower triangle. As LAPACK does, returns the order of the first leading minor
// that is not positive, or 0.
template <class T> static int cholesky(T* matrix, i64 size) {
    for (i64 i = 0; i < size; ++i) {
        T* row = matrix + i * size;
        for (i64 j = 0; j <= i; ++j) {
            const T* above = matrix + j * size;
            T rest = row[j];
            for (i64 k = 0; k < j; ++k) rest -= row[k] * above[k];
            if (j == i && !(rest > 0)) return i + 1;
            row[j] = j == i ? sqrt(rest) : rest / above[j];
        }
        for (i64 j = i + 1; j < size; ++j) row[j] = 0;
    }
    return 0;
}

// Overwrites the `size` by `count` right-hand sides in `x`.
template <class T>
static void solve_triangular(T* x, const T* triangle, i64 row_stride, i64 column_stride, i64 size,
                             i64 count, bool upper, bool unit) {
    for (i64 step = 0; step < size; ++step) {
        const i64 i = upper ? size - 1 - step : step;
        T* row = x + i * count;
        for (i64 j = upper ? i + 1 : 0; j < (upper ? size : i); ++j) {
            const T weight = triangle[i * row_stride + j * column_stride];
#pragma omp simd
            for (i64 k = 0; k < count; ++k) row[k] -= weight * x[j * count + k];
        }
        const T pivot = unit ? 1 : triangle[i * (row_stride + column_stride)];
#pragma omp simd
        for (i64 k = 0; k < count; ++k) row[k] /= pivot;
    }
}

template <class T, class Index>
static void csr_product(T* product, const Index* starts, const Index* columns, const T* values,
                        const T* dense, i64 rows, i64 width) {
    for (i64 i = 0; i < rows; ++i)
        for (i64 k = 0; k < width; ++k) {
            double total = 0;
            for (i64 n = starts[i]; n < starts[i + 1]; ++n)
                total += values[n] * dense[columns[n] * width + k];
            product[i * width + k] = total;
        }
}
