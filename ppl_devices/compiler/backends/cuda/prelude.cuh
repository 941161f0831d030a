// A thread block of LANES lanes, a multiple of 32. cpp/prelude.hpp defines the same names.

typedef long long i64;
typedef double real;
template <class T> using Wide = T;  // Each lane sums only a part, and doubles are slow on most cards.

#define LANE ((int)threadIdx.x)
#define SYNC() (LANES == 32 ? __syncwarp() : __syncthreads())
#define SIMD _Pragma("unroll 1")
#define SIMD_SUM(...) SIMD
#define UNALIASED  // Other lanes write the same memory.
#define OUT_OF_LINE static __noinline__
#define ALWAYS_INLINE static __forceinline__
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)
#define UNORDERED(a, b) (a != a || b != b)

template <class T> inline T either(bool condition, T yes, T no) { return condition ? yes : no; }

constexpr int WARPS = LANES / 32;
__shared__ i64 warp_totals[WARPS > 1 ? WARPS * MOST_TOTALS : 1];

// Combines within each group of WIDTH neighbours. A butterfly leaves the same bits in all of them.
template <int WIDTH, class Combine, class T, int COUNT>
ALWAYS_INLINE void reduce_group(T (&totals)[COUNT]) {
    _Pragma("unroll 1") for (int gap = WIDTH / 2; gap > 0; gap /= 2)
        _Pragma("unroll") for (int m = 0; m < COUNT; ++m)
            totals[m] = Combine()(totals[m], __shfl_xor_sync(~0u, totals[m], gap));
}

// Leaves the same totals in all lanes, which therefore branch alike. It is also a barrier.
template <class Combine, class T, int COUNT> ALWAYS_INLINE void reduce_lanes(T (&totals)[COUNT]) {
    static_assert(COUNT <= MOST_TOTALS);
    reduce_group<32, Combine>(totals);
    if (WARPS > 1) {
        T* const parts = (T*)warp_totals;
        if (LANE % 32 == 0)
            _Pragma("unroll") for (int m = 0; m < COUNT; ++m) parts[LANE / 32 * COUNT + m] = totals[m];
        SYNC();
        _Pragma("unroll") for (int m = 0; m < COUNT; ++m) totals[m] = parts[m];
        _Pragma("unroll 1") for (int warp = 1; warp < WARPS; ++warp)
            _Pragma("unroll") for (int m = 0; m < COUNT; ++m)
                totals[m] = Combine()(totals[m], parts[warp * COUNT + m]);
    }
    SYNC();
}

inline double cos_of_turns(double turns) { return cospi(2 * turns); }
inline float cos_of_turns(float turns) { return cospif(2 * turns); }
