"""Fails if torch drops a private name that we use, or if one is used outside its module."""

import re
from pathlib import Path

import pytest
import torch

from ppl_devices.core import torch_private as private


def test_what_is_read_from_tensors_and_operators_is_still_there():
    tensor = torch.zeros(2).add_(1)
    assert private.version_of(tensor) == 1
    assert private.base_of(tensor[0]) is tensor
    number = private.next_autograd_number()
    assert private.autograd_number((tensor.requires_grad_() * 2).grad_fn) == number
    assert private.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert private.overload_name(torch.ops.aten.add.Tensor) == "Tensor"
    assert not private.dispatch_modes_are_off() and not private.forward_ad_is_on()
    assert "_should_skip_dynamo" in vars(private.TorchDispatchMode)
    source = torch.fx.Graph().placeholder("x")
    assert private.add_node(source.graph, torch.neg, (source,), {}) in source.users


def test_the_attributes_of_modules_transforms_and_optimizers_are_still_there():
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    schedulers = torch.optim.lr_scheduler
    chained = schedulers.ChainedScheduler([schedulers.StepLR(optimizer, 1)])
    optimizer.step()
    hooks = private.PRE_HOOKS, private.PRE_HOOKS_WITH_KWARGS
    for owner, names in [
        (layer, [*private.MODULE_TABLES, private.UNSAVED_BUFFERS, *hooks]),
        (layer.weight, private.TENSOR_HOOKS),
        (torch.distributions.ExpTransform(1), [private.CACHED_INVERSE, private.CACHED_VALUES]),
        (optimizer, [*private.OPTIMIZER_HOOKS, private.HAS_STEPPED]),
        (optimizer.step, [private.PATCHED_BY_SCHEDULER]),
        (chained, [private.INNER_SCHEDULERS]),
    ]:
        assert [name for name in names if not hasattr(owner, name)] == []


def test_autograd_nodes_still_show_their_indices_and_their_function():
    table, index = torch.ones(2, 2, requires_grad=True), torch.tensor([0])
    for picked in (table[index], table.index_select(0, index), torch.embedding(table, index)):
        assert hasattr(picked.grad_fn, private.SAVED_INDICES[picked.grad_fn.name()])
    node = private.DirichletFunction.apply(table).grad_fn
    assert getattr(node, private.FUNCTION_CLASS) is private.DirichletFunction


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_the_pools_of_cuda_graphs_can_still_be_released():
    assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._cuda_releasePool)


@pytest.mark.slow
def test_no_other_module_names_a_private_part_of_torch():
    home = Path(private.__file__)
    pattern = re.compile(
        r"(?<![\w.\"])torch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_[a-z]"
        r"|(?<!self)\._(version|base|schema|nnz|modules|forward_pre_hooks)\b"
    )
    found = [
        f"{path.name}: {line.strip()}"
        for path in home.parents[1].rglob("*.py")
        for line in path.read_text().splitlines()
        if path != home and pattern.search(line.replace("torch.ops.aten", "aten"))
    ]
    assert found == []
