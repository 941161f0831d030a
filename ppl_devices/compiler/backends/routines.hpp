// What kernels rely on, on the CPU and on a GPU alike. It includes no header, as those take most of
// a compiler's time. Each back end's prelude comes first.
//
// A routine is run by WIDTH lanes together: either one lane alone, or all LANES of a thread block.

typedef unsigned char flag;  // GCC does not vectorise loops that load a bool
typedef float realf;

template <int WIDTH> inline void barrier() {
    if (WIDTH > 1) SYNC();
}

struct Sum {
    template <class A, class B> A operator()(A a, B b) const { return a + b; }
};
struct Product {
    template <class A, class B> A operator()(A a, B b) const { return a * b; }
};
// As in torch, a NaN in either operand is the result.
struct Maximum {
    template <class A, class B> A operator()(A a, B b) const {
        const A larger = b > a ? b : a, sum = a + b;
        return UNORDERED(a, b) ? sum : larger;
    }
};
struct Minimum {
    template <class A, class B> A operator()(A a, B b) const {
        const A smaller = b < a ? b : a, sum = a + b;
        return UNORDERED(a, b) ? sum : smaller;
    }
};
struct Any {
    template <class A, class B> A operator()(A a, B b) const { return a | b; }
};
struct All {
    template <class A, class B> A operator()(A a, B b) const { return a & b; }
};
struct LogSum {
    template <class A, class B> A operator()(A a, B b) const {
        return Maximum()(a, b) + log1p(exp(a == b ? 0 : -fabs(a - b)));
    }
};

// From C's remainder, with the dividend's sign, to Python's, with the divisor's.
template <class T> inline T modulo(T rest, T divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

constexpr double PI = 3.14159265358979323846;

// Reflection, then recurrence up to 10, then the asymptotic series (Abramowitz and Stegun 6.3).
OUT_OF_LINE double digamma(double x) {
    double total = 0;
    if (x == 0) return -1 / x;
    if (x < 0) {
        if (x == floor(x)) return NOT_A_NUMBER;
        total = -PI / tan(PI * (x - trunc(x)));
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

// In the same three steps (Abramowitz and Stegun 6.4), with as many terms as torch takes.
OUT_OF_LINE double trigamma(double x) {
    double total = 0, sign = 1;
    if (x < 0.5) {
        total = -PI * PI / (sin(PI * x) * sin(PI * x));
        sign = -1;
        x = 1 - x;
    }
    for (int step = 0; step < 6; ++step, x += 1) total += 1 / (x * x);
    const double small = 1 / (x * x);
    return sign * (total + (1 + 0.5 / x + small * (1. / 6 - small * (1. / 30 - small / 42))) / x);
}

// exp(x * x) * erfc(x). Where erfc underflows, by the series of Abramowitz and Stegun 7.1.23.
OUT_OF_LINE double scaled_erfc(double x) {
    if (!(x > 20)) return exp(x * x) * erfc(x);
    double series = 0;
    for (int odd = 13; odd > 0; odd -= 2) series = -(1 + series) * odd / (2 * x * x);
    return (1 + series) / (x * sqrt(PI));
}

// Winitzki's approximation, refined by Halley's method.
OUT_OF_LINE double inverse_erf(double y) {
    const double size = fabs(y), tail = log1p(-size) + log1p(size);
    if (!(size < 1)) return size == 1 ? y * INFINITE : NOT_A_NUMBER;
    const double shift = 2 / (PI * 0.147) + tail / 2;
    double x = size < 1e-3 ? size : sqrt(sqrt(shift * shift - tail / 0.147) - shift);
    for (int round = 0; round < 3; ++round) {
        const double error = size < 0.5 ? erf(x) - size : 1 - size - erfc(x);
        x -= error / (2 / sqrt(PI) * exp(-x * x) + x * error);
    }
    return y < 0 ? -x : x;
}

// Far in the left tail, where erfc underflows, by the series of Abramowitz and Stegun 26.2.12.
OUT_OF_LINE double log_ndtr(double x) {
    if (x > 0) return log1p(-erfc(x / sqrt(2.)) / 2);
    if (x > -30) return log(erfc(-x / sqrt(2.)) / 2);
    double series = 0;
    for (int odd = 13; odd > 0; odd -= 2) series = -(1 + series) * odd / (x * x);
    return -x * x / 2 - log(-x * sqrt(2 * PI)) + log1p(series);
}

// In place. Each lane scans a piece, and then takes in the total of the pieces before its own.
template <int WIDTH, class Combine, i64 LENGTH, i64 STRIDE, class T>
inline void scan(int lane, T* x) {
    constexpr i64 PIECE = (LENGTH + WIDTH - 1) / WIDTH;
    const i64 first = lane * PIECE, end = first + PIECE < LENGTH ? first + PIECE : LENGTH;
    for (i64 i = first + 1; i < end; ++i)
        x[i * STRIDE] = Combine()(x[(i - 1) * STRIDE], x[i * STRIDE]);
    if (WIDTH == 1) return;
    // The pieces' last elements are scanned by doubling (Hillis and Steele).
    for (int gap = 1; gap * PIECE < LENGTH; gap *= 2) {
        const bool takes = lane >= gap && first < LENGTH;
        SYNC();
        const T earlier = takes ? x[((lane - gap + 1) * PIECE - 1) * STRIDE] : 0;
        SYNC();
        if (takes) x[(end - 1) * STRIDE] = Combine()(earlier, x[(end - 1) * STRIDE]);
    }
    SYNC();
    for (i64 i = first; lane > 0 && i < end - 1; ++i)
        x[i * STRIDE] = Combine()(x[(first - 1) * STRIDE], x[i * STRIDE]);
}

// In place, from the lower triangle, a column at a time. As in LAPACK, `info` is the order of the
// first leading minor that is not positive, or 0.
template <int WIDTH, int SIZE, class T> inline void cholesky(int lane, int* info, T* matrix) {
    if (lane == 0) *info = 0;
    for (int j = 0; j < SIZE; ++j) {
        const T* above = matrix + j * SIZE;
        for (int i = j + lane; i < SIZE; i += WIDTH) {
            T rest = matrix[i * SIZE + j];
            for (int k = 0; k < j; ++k) rest -= matrix[i * SIZE + k] * above[k];
            matrix[i * SIZE + j] = rest;
        }
        barrier<WIDTH>();
        const T pivot = above[j], root = sqrt(pivot);
        barrier<WIDTH>();
        if (!(pivot > 0)) {
            if (lane == 0) *info = j + 1;
            return;
        }
        for (int i = j + lane; i < SIZE; i += WIDTH) {
            const T entry = matrix[i * SIZE + j];
            matrix[j * SIZE + i] = 0;
            matrix[i * SIZE + j] = i == j ? root : entry / root;
        }
        barrier<WIDTH>();
    }
}

// Overwrites the SIZE by COUNT right-hand sides in `x`. The lanes cover rows and columns.
template <int WIDTH, i64 ROW_STRIDE, i64 COLUMN_STRIDE, int SIZE, int COUNT, bool UPPER, bool UNIT,
          class T>
inline void solve_triangular(int lane, T* x, const T* triangle) {
    constexpr int ACROSS = COUNT < WIDTH ? COUNT : WIDTH, DOWN = WIDTH / ACROSS;
    const int column = lane % ACROSS, row = lane / ACROSS;
    for (int step = 0; step < SIZE; ++step) {
        const int i = UPPER ? SIZE - 1 - step : step;
        T* solved = x + i * COUNT;
        if (!UNIT && row == 0) {
            const T pivot = triangle[i * (ROW_STRIDE + COLUMN_STRIDE)];
            SIMD for (int k = column; k < COUNT; k += ACROSS) solved[k] /= pivot;
        }
        barrier<WIDTH>();
        for (int j = (UPPER ? 0 : i + 1) + row; row < DOWN && j < (UPPER ? i : SIZE); j += DOWN) {
            const T weight = triangle[j * ROW_STRIDE + i * COLUMN_STRIDE];
            SIMD for (int k = column; k < COUNT; k += ACROSS) x[j * COUNT + k] -=
                weight * solved[k];
        }
        barrier<WIDTH>();
    }
}

// For positions that were sampled. One that is out of bounds is negative, and leaves a NaN.
template <int WIDTH, int COUNT, bool ADDS, class T>
inline void scatter_in_order(int lane, T* target, const i64* positions, const T* values) {
    bool is_valid = true;
    for (int k = 0; lane == 0 && k < COUNT; ++k) {
        is_valid &= positions[k] >= 0;
        if (is_valid) target[positions[k]] = ADDS ? target[positions[k]] + values[k] : values[k];
    }
    if (!is_valid) target[0] = NOT_A_NUMBER;
}

// The arguments of a stage, as `Launch` in native.py has them.
struct Launch {
    char* memory;
    i64 rows, row_bytes;
    const char* constants;
    const i64* table;
    i64 repeats;
    const i64* arguments;  // for the epilogue, which does not run without them
};

// Runs a stage for one row, and the epilogue after it, while that has work and `repeats` allows.
// Returns whether it has more.
template <class Epilogue, class Stage>
ALWAYS_INLINE bool iterate(const Launch& launch, i64 row, Stage stage) {
    char* const memory = launch.memory + row * launch.row_bytes;
    Epilogue epilogue;
    if (launch.arguments) epilogue.begin(launch.arguments, row);
    SYNC();
    for (i64 n = 0; n < launch.repeats && (!launch.arguments || epilogue.is_busy()); ++n) {
        stage(memory);
        SYNC();
        if (launch.arguments) epilogue.run();
        SYNC();
    }
    if (!launch.arguments) return true;
    epilogue.end();
    return epilogue.is_busy();
}

struct NoEpilogue {
    void begin(const i64*, i64) {}
    bool is_busy() const { return true; }
    void run() {}
    void end() {}
};
