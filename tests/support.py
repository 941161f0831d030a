"""Oracles that share no code with the package."""

import gc
import logging
import types

import torch
from pyro.params.param_store import ParamStoreDict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

CPU = torch.device("cpu")
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, logging.Logger)


def reachable_tensors(root):
    """Every tensor that the garbage collector can reach from `root` without entering code."""
    seen, pending, found = {}, [root], []
    while pending:
        obj = pending.pop()
        if id(obj) in seen or issubclass(type(obj), _NOT_DATA):
            continue
        seen[id(obj)] = obj
        if isinstance(obj, torch.Tensor):
            found.append(obj)
            pending += [obj.__dict__, obj.grad if obj.is_leaf else None]
        elif not (type(obj) is types.MethodType and obj.__func__ is ParamStoreDict.get_param):
            pending += gc.get_referents(obj)
    return found


def memory_in_use(device=None):
    """Without earlier tests' garbage, which could be freed at any moment and so make room."""
    if torch.accelerator.memory_allocated(device):
        gc.collect()
    return torch.accelerator.memory_allocated(device)


def assert_all_on(root, device, dtype=None, *, host_scalars=0):
    """`host_scalars` is how many step counts torch may keep on the host."""
    tensors = reachable_tensors(root)
    assert tensors
    strays = [
        tensor
        for tensor in tensors
        if tensor.device != device
        or (tensor.is_floating_point() and dtype not in (None, tensor.dtype))
    ]
    assert len(strays) <= host_scalars, strays
    assert all(stray.dim() == 0 and stray.is_cpu for stray in strays), strays


class HostNoise(TorchDispatchMode):
    """Draws every random number from the CPU's generator, so that all devices see one stream."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():  # Or a wrap would send the draw back to its device.
            return self._run(function, args, kwargs or {})

    def _run(self, function, args, kwargs):
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return function(*args, **kwargs)
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else CPU)
        host_args, host_kwargs = tree_map(_to_host, (args, kwargs))
        result = function(*host_args, **host_kwargs)
        if function._schema.is_mutable:
            return args[0].copy_(result)
        return tree_map(lambda each: each.to(device), result)


def _to_host(value):
    if isinstance(value, torch.device):
        return CPU
    return value.cpu() if isinstance(value, torch.Tensor) else value
