"""Inductor, for accelerators on which our own kernels cannot run. It has its own cache on disk."""

import contextlib
import copy
import functools
import importlib.util
import os
import shutil
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.compiler.backends.graph import GraphExecutable
from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.errors import CompileError, NoCompilerError
from ppl_devices.compiler.trace.record import Function, Trace
from ppl_devices.core.errors import first_line
from ppl_devices.core.torch_private import inductor_compile

aten = torch.ops.aten

_OLDEST_CUDA = (7, 0)
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # no pool of worker processes left behind
    "pattern_matcher": False,  # seconds to set up, for patterns from deep learning
    "joint_graph_constant_folding": False,  # constants are folded already
    # Kernels that are chosen by timing them would round differently from one process to the next.
    "deterministic": True,
    "triton.autotune_pointwise": False,
}


class InductorBackend:
    def serves(self, device: torch.device) -> bool:
        return device.type in ("cuda", "xpu")

    def describe(self, device: torch.device) -> str:
        _require_triton(device)
        return f"Inductor, with Triton {importlib.import_module('triton').__version__}"

    def seconds(self, trace: Trace) -> float:
        return 30 + 0.025 * len(trace.operations)

    def compile(self, job: Job) -> GraphExecutable:
        _require_triton(job.device)
        return GraphExecutable(job, compile_with_inductor)


def _require_triton(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        raise NoCompilerError(
            "Inductor needs Triton: install torch with its dependencies, on Linux"
        )
    if device.type != "cuda":
        return
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        raise NoCompilerError("Triton needs a C compiler: install gcc or clang, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise NoCompilerError("Triton needs Python.h: install Python's headers (python3-dev)")
    if torch.cuda.get_device_capability(device) < _OLDEST_CUDA:
        raise NoCompilerError("Triton needs a GPU of compute capability 7.0 or later")


def compile_with_inductor(trace: Trace, inputs: Sequence[Tensor]) -> Function:
    """Machine code for contiguous inputs with the shapes and dtypes of `inputs`.

    Its outputs are contiguous. Writes to its inputs are kept.
    """
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), _environment_kept():
            examples: Any = [*(tensor.contiguous() for tensor in inputs), *trace.constants]
            compiled: Any = inductor_compile(_as_module(trace), examples, _OPTIONS)
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {first_line(error)}") from error
    return lambda *tensors: compiled(*tensors, *trace.constants)


def _as_module(trace: Trace) -> fx.GraphModule:
    graph = copy.deepcopy(trace.graph)
    output = graph.output_node()

    def contiguous(node: fx.Node) -> fx.Node:
        layout: Any = {"memory_format": torch.contiguous_format}
        return graph.call_function(aten.clone.default, (node,), layout)

    with graph.inserting_before(output):
        output.args = fx.node.map_arg(output.args, contiguous)
    for node in graph.nodes:
        if node.target is aten.index_put.default and any(node.args[3:]):
            _library()
            node.target, node.args = torch.ops.ppl_devices.add_in_order.default, node.args[:3]
        node.meta = {}
    return fx.GraphModule({}, graph)


def _add_in_order(target: Tensor, indices: list[Tensor | None], values: Tensor) -> Tensor:
    """torch's own kernel, hidden from Inductor, whose atomic additions differ between runs."""
    total = target.clone(memory_format=torch.contiguous_format)
    return aten.index_put_.default(total, indices, values, True)


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("ppl_devices", "FRAGMENT")
    library.define("add_in_order(Tensor target, Tensor?[] indices, Tensor values) -> Tensor")
    library.impl("add_in_order", _add_in_order, "CompositeExplicitAutograd")
    library.impl("add_in_order", lambda target, *_: target.new_empty(target.shape), "Meta")
    return library


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """Inductor sets environment variables, which child processes would inherit."""
    before = set(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - before:
            if "TORCHINDUCTOR" in name or name == "TRITON_CACHE_DIR":
                del os.environ[name]
