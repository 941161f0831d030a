// The CPU as a thread block of one lane. cuda/prelude.cuh defines the same names.

typedef long long i64;
typedef double real;
template <class T> using Wide = double;  // the type in which T is summed

constexpr int LANES = 1, LANE = 0;
#define SYNC() ((void)0)
#define SIMD _Pragma("omp simd")
#define PRAGMA(text) _Pragma(#text)
#define SIMD_SUM(...) PRAGMA(omp simd reduction(+ : __VA_ARGS__))
#define UNALIASED __restrict__
#define OUT_OF_LINE static inline
#define ALWAYS_INLINE static inline
#define INFINITE __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")
#define UNORDERED(a, b) __builtin_isunordered(1.f * a, 1.f * b)

// Chooses by masking bits, since GCC often fails to vectorise a loop that has `?:` here.
template <class Bits, class T> inline T blend(Bits condition, T yes, T no) {
    union { T number; Bits bits; } a = {yes}, b = {no};
    a.bits = (a.bits & -condition) | (b.bits & (condition - 1));
    return a.number;
}
template <class T> inline T either(bool condition, T yes, T no) {
    if constexpr (sizeof(T) == 8) return blend<i64>(condition, yes, no);
    else if constexpr (sizeof(T) == 4) return blend<int>(condition, yes, no);
    else return condition ? yes : no;
}

template <class Combine, class T, int COUNT> inline void reduce_lanes(T (&)[COUNT]) {}
inline double cos_of_turns(double turns) { return cos(6.283185307179586 * turns); }
