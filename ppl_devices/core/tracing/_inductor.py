"""Compiling a graph for an accelerator, with Inductor, which has its own cache on disk."""

import contextlib
import copy
import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.core.tracing._errors import CompileError, NoCompilerError, first_line
from ppl_devices.core.tracing._record import Function, Trace

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # no pool of worker processes left behind
    "pattern_matcher": False,  # seconds to set up, for patterns from deep learning
    "joint_graph_constant_folding": False,  # constants are folded already
    "size_asserts": False,
}


def require_inductor(device: torch.device) -> None:
    if device.type not in ("cuda", "xpu"):
        raise NoCompilerError(f"there is no compiler for {device.type} devices")
    if importlib.util.find_spec("triton") is None:
        raise NoCompilerError("Triton, which Inductor needs, is not installed")


def compile_with_inductor(trace: Trace, inputs: Sequence[Tensor]) -> Function:
    """Machine code for inputs with the shapes and strides of `inputs`, which it does not check.

    Its outputs are contiguous. Writes to its inputs are kept.
    """
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), _environment_kept():
            from torch import _inductor

            compiled: Any = _inductor.compile(
                _as_module(trace), [*inputs, *trace.constants], _OPTIONS
            )
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {first_line(error)}") from error
    return lambda *tensors: compiled(*tensors, *trace.constants)


def _as_module(trace: Trace) -> fx.GraphModule:
    graph = copy.deepcopy(trace.graph)
    output = graph.output_node()

    def contiguous(node: fx.Node) -> fx.Node:
        layout: Any = {"memory_format": torch.contiguous_format}
        return graph.call_function(torch.ops.aten.clone.default, (node,), layout)

    with graph.inserting_before(output):
        output.args = fx.node.map_arg(output.args, contiguous)
    for node in graph.nodes:
        node.meta = {}
    return fx.GraphModule({}, graph)


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """Inductor sets environment variables, which child processes would inherit."""
    before = set(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - before:
            if "TORCHINDUCTOR" in name:
                del os.environ[name]
