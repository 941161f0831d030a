"""NVRTC builds every reference model for three generations of card. It needs no GPU."""

import re

import pytest
import torch

from ppl_devices.compiler.backends.cuda.backend import CudaBackend
from ppl_devices.compiler.backends.cuda.driver import Driver
from ppl_devices.compiler.errors import CompileError
from tests.compiler.subjects import FITS, MODELS, job_of
from tests.compiler.test_loops import ELEMENTWISE, compiled
from tests.cuda_emulator import CARDS, GRID_ABOVE, BuildingDriver

pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC comes with a CUDA build of torch")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("card", "mode"), [("T4", "auto"), ("A100", "grid"), ("H100", "auto")], ids=str
)
@pytest.mark.parametrize("name", [*MODELS, *FITS])
def test_registers_and_shared_memory_are_within_the_cards_limits(
    name, card, mode, tmp_path, monkeypatch
):
    monkeypatch.setenv("PPL_DEVICES_CACHE_DIR", str(tmp_path))
    driver = BuildingDriver(CARDS[card])
    program = CudaBackend(driver, GRID_ABOVE[mode]).compile(job_of(name))
    used = re.findall(
        r"entry function 'stage(\d+)'.*?Used (\d+) registers([^\n]*)", driver.log, re.S
    )
    assert len(used) == len(program.kernels)
    for stage, registers, rest in used:
        static = sum(map(int, re.findall(r"(\d+) bytes smem", rest)))
        assert int(registers) <= 255 and int(registers) * program.lanes <= 65_536
        assert static + program.shared_bytes[int(stage)] <= CARDS[card].shared_per_block


def test_every_elementwise_operator_builds(sim, device):
    """CUDA overloads the functions of the C library, so a call can be ambiguous only there."""
    x, backend = torch.rand(2, 40), CudaBackend(BuildingDriver(CARDS["T4"]))
    program = compiled(
        lambda x, y: [f(x, y) for f in ELEMENTWISE.values()], x, x, backend=backend, device=device
    )
    assert program.is_one_stage


def test_an_error_is_quoted():
    with pytest.raises(CompileError, match="undeclared_name"):
        Driver().compile("int x = undeclared_name;", CARDS["T4"])
