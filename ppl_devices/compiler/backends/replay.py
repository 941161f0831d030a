"""Running a graph many times from Python, as one generated function.

fx's own code generator is several times slower, and a `GraphModule` keeps its source for good.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.compiler.trace.record import Function, Trace

aten = torch.ops.aten

# Operators that a tensor's method of the same name reaches, given the same arguments, in a third
# of the time that `torch.ops` takes.
_METHODS = {
    getattr(aten, name): name
    for name in """
        abs add any bitwise_and bitwise_not bitwise_or bmm clamp div eq exp expand ge gt le log
        log1p logsumexp lt masked_fill maximum minimum mm mul ne neg permute pow reciprocal reshape
        select sigmoid sqrt squeeze sub sum t tanh transpose unbind unsqueeze view
    """.split()  # noqa: SIM905
}


def replay(trace: Trace) -> Function:
    """The traced function again, from its graph and constants."""
    nodes = list(trace.graph.nodes)
    names = {node: f"v{index}" for index, node in enumerate(nodes)}
    namespace: dict[str, Any] = {}

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            items = "".join(f"{text(item)}," for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if value is None or type(value) in (int, bool):
            return repr(value)
        namespace[f"c{id(value)}"] = value
        return f"c{id(value)}"

    lines = [f"def forward({', '.join(names[node] for node in trace.placeholders)}):"]
    for node, spent in trace.last_reads().items():
        args = [*map(text, node.args), *(f"{k}={text(v)}" for k, v in node.kwargs.items())]
        if (method := _method_for(node)) is not None:
            callee = f"{args.pop(0)}.{method}"
        else:
            callee = text(torch.where if node.target is aten.where.self else node.target)
        lines.append(f" {names[node]} = {callee}({', '.join(args)})")
        if spent:
            lines.append(f" del {', '.join(map(text, spent))}")
    lines.append(f" return {text(nodes[-1].args[0])}")
    exec(compile("\n".join(lines), "<traced graph>", "exec"), namespace)
    forward, constants = namespace.pop("forward"), list(trace.constants)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        return forward(*inputs, *constants)

    return run


def _method_for(node: fx.Node) -> str | None:
    packet = getattr(node.target, "overloadpacket", None)
    # The methods read a third argument of `add` and `sub` differently.
    if packet not in _METHODS or (packet in (aten.add, aten.sub) and len(node.args) > 2):
        return None
    return _METHODS[packet] if isinstance(node.args[0], fx.Node) else None
