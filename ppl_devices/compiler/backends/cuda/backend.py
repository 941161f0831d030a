"""The back end for NVIDIA's GPUs."""

import math
from typing import Any

import torch

from ppl_devices.compiler.backends import cache
from ppl_devices.compiler.backends.cuda.driver import OPTIONS, Card, Driver
from ppl_devices.compiler.backends.cuda.render import Team, render_stage
from ppl_devices.compiler.backends.cuda.schedule import schedule
from ppl_devices.compiler.backends.native import Launch, NativeExecutable, lowered_for
from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.backends.source import shipped, stage_function
from ppl_devices.compiler.loops.kernel import MOST_TOTALS
from ppl_devices.compiler.trace.record import Trace

_WORK_AT_ONCE = 2**31  # for each processor that has a row
_RESERVED_SHARED_BYTES = 2048  # the system's, and room for alignment
_MOST_RESIDENT_THREADS = 512
_ENTRY = """extern "C" __global__
void __launch_bounds__(LANES) stage{number}(const Launch launch) {{
    extern __shared__ __align__(16) char scratch[];
    iterate<{epilogue}>(launch, blockIdx.x, [&](char* row) {{
        kernels{number}(row, scratch, launch.constants, launch.table);
    }});
}}"""


class CudaBackend:
    """Renders and launches kernels through `driver`. For `grid_above`, see `schedule`."""

    def __init__(self, driver: Driver, grid_above: int | None = None) -> None:
        self.driver, self.grid_above = driver, grid_above
        # Modules are never unloaded, since a launch or a CUDA graph may still need them.
        self._loaded: dict[tuple[str, torch.device], list[Any]] = {}

    def serves(self, device: torch.device) -> bool:
        return self.driver.serves(device)

    def describe(self, device: torch.device) -> str:
        return f"{self.driver.version()}, for sm_{self.driver.card(device).architecture}"

    def seconds(self, trace: Trace) -> float:
        return 1.5

    def compile(self, job: Job) -> "CudaExecutable":
        return CudaExecutable(job, self)

    def functions(self, source: str, shared: dict[str, int], device: torch.device) -> list[Any]:
        """Built, unless the cache on disk has them, and loaded."""
        card = self.driver.card(device)
        key = cache.cache_key(f"{OPTIONS} {card.architecture} {shared}\n{source}")
        if (key, device) not in self._loaded:
            compiler = self.driver.version()
            if (path := cache.find(key, compiler)) is not None:
                binary = path.read_bytes()
            else:
                binary = self.driver.compile(source, card)
                cache.store(key, compiler, binary, ".cubin")
            self._loaded[key, device] = self.driver.load(binary, shared, device)
        return self._loaded[key, device]


class CudaExecutable(NativeExecutable):
    """Each stage is one launch, with a block or a grid of blocks for each row."""

    def __init__(self, job: Job, backend: CudaBackend) -> None:
        self._driver = backend.driver
        card, lowered = backend.driver.card(job.device), lowered_for(job)
        stages, self.lanes, self._blocks = schedule(job, lowered, card, backend.grid_above)
        super().__init__(job, lowered, stages, _scratch_limit(card, job.rows, self.lanes))
        self.work_at_once = _WORK_AT_ONCE * min(job.rows, card.processors) // 8
        self.shared_bytes = {
            n: 0 if n in self._blocks else self.plan.sizes["scratch"] for n in self.kernels
        }

        parts = [
            f"constexpr int LANES = {self.lanes}, MOST_TOTALS = {MOST_TOTALS};",
            shipped("cuda/prelude.cuh"),
            shipped("routines.hpp"),
            job.epilogue.source if job.epilogue else "",
        ]
        for number, kernels in self.kernels.items():
            team = Team(self.lanes, self._blocks.get(number, 1))
            texts = render_stage(kernels, team, lambda buffer: self.plan.places.get(buffer.id))
            function, table = stage_function(f"kernels{number}", texts, self.place)
            is_followed = job.epilogue is not None and number == len(stages) - 1
            epilogue = "Epilogue" if is_followed else "NoEpilogue"
            parts += [function, _ENTRY.format(number=number, epilogue=epilogue)]
            self.set_table(number, table)
        self.source = "\n".join(parts)
        shared = {f"stage{number}": size for number, size in self.shared_bytes.items()}
        functions = backend.functions(self.source, shared, job.device)
        self._functions = dict(zip(self.kernels, functions, strict=True))

    def launch(self, number: int, launch: Launch, work: int) -> bool:
        grid, shared = (self.rows, self._blocks.get(number, 1)), self.shared_bytes[number]
        self._driver.launch(self._functions[number], grid, self.lanes, shared, launch, self.device)
        return True


def _scratch_limit(card: Card, rows: int, lanes: int) -> int:
    """The shared memory for temporaries, which leaves room for a processor's other blocks."""
    neighbours = min(math.ceil(rows / card.processors), _MOST_RESIDENT_THREADS // lanes)
    share = min(card.shared_per_block, card.shared_per_processor // neighbours)
    return share - _RESERVED_SHARED_BYTES - MOST_TOTALS * 8 * lanes // 32
