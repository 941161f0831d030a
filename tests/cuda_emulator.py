"""The CUDA back end without a GPU.

Under `installed()`, a policy on the simulated device uses the CUDA back end with a stand-in for the
driver. The very source that NVRTC would get is built for the CPU, and each lane is a fibre that
runs to its next barrier before another starts. A missing barrier therefore gives a wrong number,
with the lanes in one order or the other. This cannot show speed, CUDA graphs or a card's rounding.
"""

import contextlib
import ctypes
import itertools
import threading

from ppl_devices.compiler.backends.cpp.library import load_library
from ppl_devices.compiler.backends.cuda.backend import CudaBackend
from ppl_devices.compiler.backends.cuda.driver import Card, Driver
from ppl_devices.compiler.build import preferring
from tests import simdevice

CARDS = {
    "T4": Card(75, 40, 65_536, 65_536),
    "A100": Card(80, 108, 166_912, 167_936),
    "H100": Card(90, 132, 232_448, 233_472),
}
# The most elements that a kernel has without a grid of its own.
GRID_ABOVE = {"auto": None, "block": 2**62, "grid": 8}

_BEFORE = r"""
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __shared__
#define __align__(n)
#define __launch_bounds__(...)
#define __noinline__ __attribute__((noinline))
#define __forceinline__ inline
extern "C" { alignas(64) char scratch[1 << 18]; }
static struct { unsigned x, y; } threadIdx, blockIdx;

enum Waiting { FOR_WARP = 1, FOR_BLOCK, FOR_LAUNCH };
static jmp_buf scheduler, fibres[1024];
static Waiting waiting[1024];
static __noinline__ void wait(Waiting what) {
    waiting[threadIdx.x] = what;
    if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}
static void __syncwarp() { wait(FOR_WARP); }
static void __syncthreads() { wait(FOR_BLOCK); }
template <class T> static __noinline__ T __shfl_xor_sync(unsigned, T value, int gap) {
    static T offered[2][1024];
    static bool turn[1024];
    offered[turn[threadIdx.x] ^= 1][threadIdx.x] = value;
    wait(FOR_WARP);
    return offered[turn[threadIdx.x]][threadIdx.x ^ gap];
}
static double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
static double cospi(double x) { return cos(M_PI * x); }
static float cospif(float x) { return cos(M_PI * x); }
"""
_AFTER = r"""
static void (*kernel)(Launch);
static const Launch* argument;
static void lane_main() {
    for (;;) wait(FOR_LAUNCH), kernel(*argument);
}
static __noinline__ void resume(int lane, ucontext_t* start = nullptr) {
    threadIdx.x = lane;
    if (!_setjmp(scheduler)) start ? (void)setcontext(start) : _longjmp(fibres[lane], 1);
}

// Each warp runs as far as it can before the next one starts. False if the lanes part ways.
static bool run_block(int flip) {
    do {
        for (int warp = 0; warp < LANES; warp += 32) do {
            for (int k = warp; k < warp + 32; ++k) resume(k ^ flip);
            for (int k = warp; k < warp + 32; ++k)
                if (waiting[k ^ flip] != waiting[warp ^ flip]) return false;
        } while (waiting[warp ^ flip] == FOR_WARP);
        for (int k = 0; k < LANES; ++k)
            if (waiting[k] != waiting[0]) return false;
    } while (waiting[0] == FOR_BLOCK);
    return true;
}

extern "C" int emulate(void (*function)(Launch), const Launch* launch, int rows, int blocks,
                       int lanes, int shared, int reverse, int alternate) {
    static char stacks[LANES][1 << 16];
    for (int k = 0; k < LANES; ++k) {
        if (waiting[k] == FOR_LAUNCH) continue;
        ucontext_t start;
        getcontext(&start);
        start.uc_stack.ss_sp = stacks[k], start.uc_stack.ss_size = sizeof stacks[k];
        makecontext(&start, lane_main, 0);
        resume(k, &start);
    }
    kernel = function, argument = launch;
    for (int n = 0; n < rows * blocks; ++n) {
        const int block = reverse ? rows * blocks - 1 - n : n;
        blockIdx = {unsigned(block % rows), unsigned(block / rows)};
        memset(scratch, 0xFF, shared + 1);  // NaN, and a byte past the end that must stay
        const int flip = reverse ^ (alternate & blockIdx.x) ? LANES - 1 : 0;
        if (lanes != LANES || !run_block(flip) || scratch[shared] != char(0xFF)) return 0;
    }
    return 1;
}
"""
_ONE_AT_A_TIME = threading.Lock()


class EmulatedDriver(Driver):
    """Stands in for NVRTC and the CUDA driver.

    Attributes:
        reverse: whether lanes and blocks run from the last to the first. By default that
            changes from each row to the next, and from each launch of a kernel to its next.
        sources: those that it has loaded.
        launches: how many there have been.
    """

    def __init__(self, card=CARDS["H100"], reverse=None):
        self._card, self.reverse, self.sources, self.launches = card, reverse, [], 0

    def serves(self, device):
        return device.type == "sim"

    def card(self, device):
        return self._card

    def version(self):
        return "an emulator"

    def compile(self, source, card):
        return source.encode()

    def load(self, binary, shared, device):
        assert max(shared.values()) <= self._card.shared_per_block
        self.sources.append(binary.decode())
        library = load_library(_BEFORE + self.sources[-1] + _AFTER)
        return [
            (library.emulate, getattr(library, name), itertools.cycle([0, 1])) for name in shared
        ]

    def launch(self, function, grid, lanes, shared, argument, device):
        emulate, kernel, turns = function
        order = (next(turns), 1) if self.reverse is None else (int(self.reverse), 0)
        with _ONE_AT_A_TIME:
            self.launches += 1
            if not emulate(kernel, ctypes.byref(argument), *grid, lanes, shared, *order):
                raise RuntimeError("the lanes of a block parted ways, or overran shared memory")


class BuildingDriver(Driver):
    """Has NVRTC build for a card that is not here, and keeps its `log`. It launches nothing."""

    def __init__(self, card):
        self._card = card

    def card(self, device):
        return self._card

    def compile(self, source, card):
        binary, self.log = self.run_nvrtc(source, card, "--ptxas-options=-v", "--no-cache")
        return binary

    def load(self, binary, shared, device):
        return list(shared)


@contextlib.contextmanager
def installed(mode="auto", *, reverse=None, driver=None):
    """Gives the driver. `mode` can force a "block" for each row, or a "grid" for each kernel."""
    simdevice.install()
    driver = driver or EmulatedDriver(reverse=reverse)
    with preferring(CudaBackend(driver, GRID_ABOVE[mode])):
        yield driver
