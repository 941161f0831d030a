"""The private parts of torch that the package relies on. No other module names them.

Any release of torch may drop one, and `tests/core/test_torch_private.py` then fails.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch._C._functorch import get_unwrapped, is_batchedtensor, maybe_current_level
from torch._ops import OpOverload as Operator
from torch.distributions.dirichlet import _Dirichlet as DirichletFunction
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.overrides import _pop_mode as pop_function_mode
from torch.overrides import _push_mode as push_function_mode
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._device import _device_constructors as device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

__all__ = [
    "DeviceContext",
    "DirichletFunction",
    "DisableTorchFunction",
    "Operator",
    "TorchDispatchMode",
    "device_constructors",
    "dispatch_modes",
    "function_modes",
    "get_unwrapped",
    "is_batchedtensor",
    "maybe_current_level",
    "pop_function_mode",
    "push_function_mode",
    "without_dispatch_modes",
]

keystr, tree_flatten_with_path = pytree.keystr, pytree.tree_flatten_with_path
tree_flatten, tree_unflatten = pytree.tree_flatten, pytree.tree_unflatten
tree_leaves, tree_map, tree_map_only = pytree.tree_leaves, pytree.tree_map, pytree.tree_map_only

current_autograd_node = torch._C._current_autograd_node
next_autograd_number = torch.autograd._get_sequence_nr
foreach_mul = torch._foreach_mul
has_storage = torch._C._has_storage
jit_tracing_state = torch._C._get_tracing_state
make_subclass = Tensor._make_subclass
sample_dirichlet = torch._sample_dirichlet
swap_tensor_impl = torch._C._swap_tensor_impl
warn_of_vmap_fallback = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
# These three also serve an uncoalesced sparse tensor.
stored_indices, stored_values, stored_count = Tensor._indices, Tensor._values, Tensor._nnz
use_count = Tensor._use_count  # type: ignore[attr-defined]

# A module's own tables, by name. Reading them runs no code of the module's.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
own_parameters, own_buffers, own_modules = map(attrgetter, MODULE_TABLES)
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
PRE_HOOKS, PRE_HOOKS_WITH_KWARGS = "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
CACHED_INVERSE, CACHED_VALUES = "_inv", "_cached_x_y"  # of a `Transform`
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
HAS_STEPPED = "_opt_called"  # A scheduler sets it on its optimiser.
PATCHED_BY_SCHEDULER = "_wrapped_by_lr_sched"  # of an optimiser's `step`
INNER_SCHEDULERS = "_schedulers"
NCCL_TIMEOUT = "_timeout"  # of `ProcessGroupNCCL.Options`
FUNCTION_CLASS = "_forward_cls"  # of the autograd node of an `autograd.Function`
# Where an autograd node that picks entries keeps its indices, by the node's name.
SAVED_INDICES = {
    "IndexBackward0": "_saved_indices",
    "IndexSelectBackward0": "_saved_index",
    "EmbeddingBackward0": "_saved_indices",
}


class DispatchMode(TorchDispatchMode):
    """The base of our modes that watch torch's operators."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler at first use, which takes seconds.


def version_of(tensor: Tensor) -> int:
    """How often the tensor's memory has been written in place."""
    return tensor._version


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_inputs(node: Any) -> list[tuple[torch.Size, torch.dtype]]:
    """The shapes and dtypes of the cotangents that an autograd node takes."""
    return [(torch.Size(each.shape), each.dtype) for each in node._input_metadata]


def call_node(node: Any, slot: int, cotangent: Tensor) -> list[Any]:
    """What a node sends along each of its edges, for one cotangent with the others zero."""
    cotangents = [
        cotangent.to(dtype) if index == slot else cotangent.new_zeros(shape, dtype=dtype)
        for index, (shape, dtype) in enumerate(node_inputs(node))
    ]
    is_python = hasattr(node, "needs_input_grad")
    results = node.apply(*cotangents) if is_python else node(*cotangents)
    results = results if isinstance(results, tuple) else (results,)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    is_sent = (
        node.needs_input_grad if is_python else [e[0] is not None for e in node.next_functions]
    )
    sent = [result for result, wanted in zip(results, is_sent, strict=False) if wanted]
    # The derivative of `sign` is a zero without storage, which few operations take.
    sent = [None if result is None or result._is_zerotensor() else result for result in sent]
    # Undoing a broadcast is the engine's work, not the node's.
    return [
        None if result is None else result.sum_to_size(following._input_metadata[place].shape)
        for result, (following, place) in zip(sent, edges, strict=True)
    ]


def schema_of(op: Any) -> Any:
    """`None` for a Python function in a graph."""
    return getattr(op, "_schema", None)


def overload_name(op: Any) -> str:
    return str(op._overloadname)


def dispatch_modes_are_off() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def forward_ad_is_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def add_node(graph: torch.fx.Graph, op: Any, args: Any, kwargs: Any) -> torch.fx.Node:
    """`graph.call_function`, without its slow search of the arguments for symbolic sizes."""
    node = graph.create_node("call_function", op, name="v")
    node._update_args_kwargs(args, kwargs)
    return node


def inductor_compile(module: torch.fx.GraphModule, examples: Any, options: dict[str, Any]) -> Any:
    from torch import _inductor  # It takes seconds to import.

    return _inductor.compile(module, examples, options)


def end_graph_allocation(device_index: int, pool: tuple[int, int]) -> None:
    torch._C._cuda_endAllocateToPool(device_index, pool)


def release_graph_pool(device_index: int, pool: tuple[int, int]) -> None:
    torch._C._cuda_releasePool(device_index, pool)
