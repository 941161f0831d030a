"""The back end for the CPU."""

import ctypes
import shlex
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from ppl_devices.compiler.backends.cpp.library import find_compiler, load_library
from ppl_devices.compiler.backends.cpp.render import libraries, render, translation_unit
from ppl_devices.compiler.backends.native import Launch, NativeExecutable, lowered_for, stages_of
from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.backends.source import stage_function
from ppl_devices.compiler.trace.record import Trace
from ppl_devices.core.placement import CPU

_LEAST_WORK_FOR_A_THREAD = 2**21  # elementary operations; a few tenths of a millisecond
_WORK_AT_ONCE = 2**31  # for each thread
_GAP_BETWEEN_THREADS = 4096  # bytes; a core's prefetcher reads ahead as far as the page's end
_EXPORT = """extern "C"
void stage{0}(char* row, char* scratch, const char* constants, const i64* at) {{
    kernels{0}(row, scratch, constants, at);
}}"""


class CppBackend:
    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def describe(self, device: torch.device) -> str:
        command = find_compiler()
        load_library(translation_unit([]), libraries(), use_cache=False)
        said = subprocess.run(
            [*command, "--version"], capture_output=True, text=True, errors="replace"
        )
        return ", ".join([shlex.join(command), *said.stdout.splitlines()[:1]])

    def seconds(self, trace: Trace) -> float:
        return 1.0

    def compile(self, job: Job) -> "CppExecutable":
        return CppExecutable(job)


class CppExecutable(NativeExecutable):
    """Uses as many of torch's threads as the work is worth. No row's result depends on that."""

    def __init__(self, job: Job) -> None:
        lowered = lowered_for(job)
        super().__init__(job, lowered, stages_of(lowered.steps))
        threads = min(job.rows, torch.get_num_threads())
        self.work_at_once = _WORK_AT_ONCE * threads
        size = self.plan.sizes["scratch"] + _GAP_BETWEEN_THREADS
        self._scratch = torch.zeros(threads, size, dtype=torch.uint8, device=CPU)
        self._own_scratch = [row.data_ptr() for row in self._scratch]
        self._pool = ThreadPoolExecutor(threads)  # Threads start when they are first needed.

        parts = []
        for number, kernels in self.kernels.items():
            function, table = stage_function(
                f"kernels{number}", [*map(render, kernels)], self.place
            )
            parts += [function, _EXPORT.format(number)]
            self.set_table(number, table)
        sources = [translation_unit(parts)]
        if job.epilogue is not None:  # It has a library of its own, which other graphs share.
            sources.append(translation_unit([job.epilogue.source], "Epilogue"))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            self._libraries = list(pool.map(lambda text: load_library(text, libraries()), sources))
        for library in self._libraries:
            library.run_rows.argtypes = [ctypes.c_void_p] * 4
            library.run_rows.restype = ctypes.c_int64
        self._stages = {n: getattr(self._libraries[0], f"stage{n}") for n in self.kernels}

    def launch(self, number: int, launch: Launch, work: int) -> bool:
        run_rows: Callable[..., int] = self._libraries[-1 if launch.arguments else 0].run_rows
        given, scratch = (ctypes.addressof(launch), self._stages[number]), self._own_scratch
        threads = min(len(scratch), work // _LEAST_WORK_FOR_A_THREAD)
        if threads < 2:
            return run_rows(*given, scratch[0], None) > 0
        next_row = ctypes.byref(ctypes.c_int64(0))
        tasks = []
        try:
            for own in scratch[1:threads]:
                tasks.append(self._pool.submit(run_rows, *given, own, next_row))
            busy = run_rows(*given, scratch[0], next_row)
        finally:
            wait(tasks)  # After Ctrl-C too: the threads write to memory that the caller may free.
        return busy + sum(task.result() for task in tasks) > 0
