"""PyTensor's rewrites for stability, and ours for speed, applied before a graph is lowered."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Constant
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.elemwise import Elemwise

from ppl_devices.models.pymc.lowering.builder import Known

_LARGEST_REWRITTEN_CONSTANT = 64
# The first turns -1 * x back into -x, without which log1p(-sigmoid(x)) is not recognised.
_STABLE_SPECIALISATIONS = (
    "local_mul_specialize",
    "local_exp_log_nan_switch",
    "slogdet_specialization",
)
_HARMFUL = (
    "local_greedy_distributor",  # It can turn 0 * log(0) into NaN.
    "local_view_op",  # It removes grad_clip, zero_grad and their kin.
    "solve_sylvester_of_structured",  # Its eigenvectors have no gradient at repeated eigenvalues.
)


def without_dims(outputs: Sequence[Any]) -> list[Any]:
    """The same graph in plain tensor Ops, if it was written with `pymc.dims`."""
    outputs = [v.values if _has_dims(v) else v for v in outputs]
    if not any(map(_has_dims, ancestors(outputs))):
        return outputs
    with pytensor.config.change_flags(cxx=""):
        return list(rewrite_graph(clone_replace(outputs), include=("lower_xtensor",)))


def _has_dims(variable: Any) -> bool:
    return hasattr(variable.type, "dims")


def rewritten(outputs: Sequence[Any]) -> tuple[list[Any], dict[Any, Any]]:
    """The new graph, and the values of the variables that stand in for its large constants.

    PyMC relies on some rewrites, such as that of log(sigmoid(x)) to -softplus(-x).
    """
    outputs = without_dims(outputs)
    # Large constants are hidden, or the rewrites would hash them and fold them in Python.
    large = [
        variable
        for variable in graph_inputs(outputs)
        if isinstance(variable, Constant)
        and np.prod(getattr(variable.data, "shape", ()), dtype=float) > _LARGEST_REWRITTEN_CONSTANT
    ]
    stand_ins = {constant: constant.type() for constant in large}
    with pytensor.config.change_flags(cxx="", traceback__limit=0):
        graph = rewrite_graph(
            clone_replace(outputs, stand_ins),
            include=("canonicalize", "stabilize"),
            exclude=_HARMFUL,
            custom_rewrite=optdb["specialize"].query(RewriteDatabaseQuery(_STABLE_SPECIALISATIONS)),
        )
        graph = rewrite_graph(
            graph,
            include=("stabilize",),
            exclude=_HARMFUL,
            custom_rewrite=in2out(_share_branches),
        )
    return graph, {variable: Known(constant.data) for constant, variable in stand_ins.items()}


@node_rewriter([pt.switch])
def _share_branches(fgraph: Any, node: Any) -> list[Any] | None:
    """Apply once a function that both branches apply: it halves a binary likelihood's cost."""
    (output,), shared = node.outputs, _shared(*node.inputs)
    return [shared] if shared is not None and shared.type == output.type else None


def _shared(condition: Any, chosen: Any, other: Any) -> Any:
    for sign, plain, negated in ((1, chosen, other), (-1, other, chosen)):
        if _unary_op(negated) == pt.neg and negated.owner.inputs[0] is plain:
            return plain * pt.switch(condition, sign, -sign).astype(plain.dtype)
    if (op := _unary_op(chosen)) is None or op != _unary_op(other):
        return None
    operands = chosen.owner.inputs[0], other.owner.inputs[0]
    if operands[0].dtype != operands[1].dtype:
        return None
    inner = _shared(condition, *operands)
    return op(pt.switch(condition, *operands) if inner is None else inner)


def _unary_op(variable: Any) -> Any:
    node = variable.owner
    is_unary = node is not None and len(node.inputs) == len(node.outputs) == 1
    return node.op if is_unary and isinstance(node.op, Elemwise) else None
