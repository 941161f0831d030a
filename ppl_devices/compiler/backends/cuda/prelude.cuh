// A thread block of LANES lanes, a multiple of 32. cpp/prelude.hpp defines the same names.

typedef long long i64;
typedef double real;
// A lane sums only a part of the terms, and doubles are slow on most cards.
template <class T> using Wide = T;

#define LANE ((int)threadIdx.x)
#define SYNC() (LANES == 32 ? __syncwarp() : __syncthreads())
#define SIMD _Pragma("unroll 1")
#define SIMD_SUM(...) SIMD
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define UNALIASED  // Other lanes write the same memory.
#define OUT_OF_LINE static __noinline__
#define ALWAYS_INLINE static __forceinline__
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)
#define UNORDERED(a, b) (a != a || b != b)

template <class T> inline T either(bool condition, T yes, T no) { return condition ? yes : no; }

constexpr int WARPS = LANES / 32;
__shared__ i64 warp_totals[WARPS > 1 ? WARPS * MOST_TOTALS : 1];

// Combines within each group of WIDTH neighbours, by a butterfly.
template <int WIDTH, class Combine, class T, int COUNT>
ALWAYS_INLINE void reduce_group(T (&totals)[COUNT]) {
    ROLLED for (int gap = WIDTH / 2; gap > 0; gap /= 2)
        UNROLLED for (int m = 0; m < COUNT; ++m)
            totals[m] = Combine()(totals[m], __shfl_xor_sync(~0u, totals[m], gap));
}

// Leaves the same totals in all lanes, which therefore branch alike. It is also a barrier.
template <class Combine, class T, int COUNT> ALWAYS_INLINE void reduce_lanes(T (&totals)[COUNT]) {
    static_assert(COUNT <= MOST_TOTALS);
    reduce_group<32, Combine>(totals);
    if (WARPS == 1) {
        // All take lane 0's, in case the compiler has fused a product into one side of an addition.
        UNROLLED for (int m = 0; m < COUNT; ++m)
            totals[m] = __shfl_xor_sync(~0u, totals[m], LANE);
    } else {
        T* const parts = (T*)warp_totals;
        if (LANE % 32 == 0)
            UNROLLED for (int m = 0; m < COUNT; ++m) parts[LANE / 32 * COUNT + m] = totals[m];
        SYNC();
        UNROLLED for (int m = 0; m < COUNT; ++m) totals[m] = parts[m];
        ROLLED for (int warp = 1; warp < WARPS; ++warp)
            UNROLLED for (int m = 0; m < COUNT; ++m)
                totals[m] = Combine()(totals[m], parts[warp * COUNT + m]);
    }
    SYNC();
}

inline double cos_of_turns(double turns) { return cospi(2 * turns); }
inline float cos_of_turns(float turns) { return cospif(2 * turns); }
