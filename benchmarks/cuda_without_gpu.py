"""What can be known of the CUDA back end without a GPU: NVRTC's time, and the count of launches.

It needs a CUDA build of torch, which brings NVRTC. Both are for an H100.
"""

import time
import warnings

import harness
from ppl_devices import DevicePolicy
from ppl_devices.compiler.backends.cpp.backend import CppBackend, CppExecutable
from ppl_devices.compiler.backends.cuda.backend import CudaBackend
from ppl_devices.compiler.build import preferring
from problems.posteriors import NAMES, load
from tests.compiler.subjects import job_of
from tests.cuda_emulator import CARDS, BuildingDriver, EmulatedDriver


def nvrtc_row(name):
    driver = BuildingDriver(CARDS["H100"])
    program = CudaBackend(driver).compile(job_of(name))
    start = time.process_time()
    driver.compile(program.source, CARDS["H100"])
    seconds = time.process_time() - start
    return [name, f"{seconds:.1f}", sum(map(len, program.kernels.values())), program.lanes]


def launches():
    """To emulate so many chains would take hours, so C++ stands in, with CUDA's size of launch."""
    counted = []

    class Counting(CppExecutable):
        def __init__(self, job):
            super().__init__(job)
            on_cuda = CudaBackend(EmulatedDriver()).compile(job)
            assert on_cuda.is_one_stage
            self.work_at_once = on_cuda.work_at_once

        def launch(self, *arguments):
            counted.append(arguments)
            return super().launch(*arguments)

    backend, (model, args, _) = CppBackend(), load("radon")
    backend.compile = Counting
    with preferring(backend):
        DevicePolicy("cpu").sample(model, args, chains=1024, warmup=500, draws=500, progress=False)
    return len(counted)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    harness.print_hardware()
    harness.print_table(["model", "NVRTC, s", "kernels", "lanes"], [*map(nvrtc_row, NAMES)])
    print(f"\n1,024 chains of radon, 500 + 500: {launches()} launches of our kernel")
