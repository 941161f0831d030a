"""What the steps of a fit change, and running the model so that none of it stays changed."""

import contextlib
import copy
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from ppl_devices.checkpoint.reach import Reach
from ppl_devices.core.placement import CPU
from ppl_devices.core.random import host_states, random_states, set_host_states, set_random_states
from ppl_devices.inference.fitting._state import StockSteps, assign
from ppl_devices.inference.fitting.step.state import optimizer_of
from ppl_devices.transfer.pyro_private import stored_constraints, stored_tensors
from ppl_devices.transfer.python_state import PythonState

_MOST_REPORTED = 16


class Memory:
    """A tensor that is not a parameter goes by its path from the model, the guide or the loss.

    Attributes:
        paths: of tensors that steps are known to write, though none may have done so yet.
        first_parameters: the names of those that the first step used.
    """

    def __init__(self, stock: StockSteps, look: Callable[[], PythonState]) -> None:
        self.paths: Collection[str] = ()
        self.first_parameters: list[str] = []
        self._stock, self._look = stock, look
        self._first: PythonState | None = None

    def begin(self) -> None:
        """Call after each run of the model. The first has built the guide."""
        if self._first is None:
            self._first = self._look()
            self.first_parameters = self.first_parameters or list(self._stock.parameters)

    def buffers(self) -> dict[str, Tensor]:
        """The tensors that steps write, and those that a guide drew when it was built."""
        now = self._look()
        paths = {*self.paths, *(self._first.written(now) if self._first else ())}
        known = set(map(id, [*self._stock.buffers, *self._drawn_buffers()]))
        return {
            path: tensor
            for path, tensor in now.tensors.items()
            if (path in paths or id(tensor) in known) and _is_writable(tensor)
        }

    def drawn_buffers(self) -> dict[str, Tensor]:
        """Those that a guide may have drawn when it was built."""
        now = self._look()
        drawn = set(map(id, self._drawn_buffers()))
        return {path: x for path, x in now.tensors.items() if id(x) in drawn and _is_writable(x)}

    def captured_rows(self, counts: Collection[int]) -> dict[str, Tensor]:
        """The model's own data: tensors that no step changes, with one of these numbers of rows."""
        if not counts:
            return {}
        written = set(map(id, self.buffers().values()))
        return {
            path: x
            for path, x in PythonState({"model": self._stock.svi.model}).tensors.items()
            if not (id(x) in written or x.requires_grad or x.is_nested)
            if x.dim() and x.shape[0] in counts
        }

    def frozen_parameters(self) -> dict[str, Tensor]:
        """Those of modules that take no gradient, or take one that Pyro does not hear of."""
        trained = set(map(id, self._stock.parameters.values()))
        return {
            path: x.detach()
            for path, x in self._look().tensors.items()
            if isinstance(x, nn.Parameter)
            if not x.requires_grad or (x.grad is not None and id(x) not in trained)
        }

    def fill(self, values: Mapping[str, Tensor]) -> list[str]:
        """Gives the paths at which there is no tensor of the value's shape."""
        tensors = self._look().tensors
        found = {p: x for p, x in values.items() if p in tensors and tensors[p].shape == x.shape}
        assign([(tensors[path], x) for path, x in found.items()])
        return [path for path in values if path not in found]

    def parameter_paths(self) -> dict[str, str]:
        """By name, for the parameters that a module or the like holds."""
        paths = {id(tensor): path for path, tensor in reversed(self._look().tensors.items())}
        named = self._stock.parameters.items()
        return {name: paths[id(each)] for name, each in named if id(each) in paths}

    def tensor_at(self, path: str | None) -> Tensor | None:
        return None if path is None else self._look().tensors.get(path)

    def python_changes(self) -> dict[str, int]:
        """By path, checksums of some of the state that has changed and that no file can hold."""
        now = self._look()
        paths = self._first.reassigned(now)[:_MOST_REPORTED] if self._first else []
        return {p: -1 if p == now.hidden else zlib.crc32(now.text(p).encode()) for p in paths}

    def first_unlike(self, changes: Mapping[str, int]) -> str | None:
        now = self._look()
        unlike = (p for p, crc in changes.items() if zlib.crc32(now.text(p).encode()) != crc)
        return next(unlike, None)

    @contextlib.contextmanager
    def unmarked(self) -> Iterator[None]:
        restore = self.snapshot()
        try:
            yield
        finally:
            restore()

    def snapshot(self) -> Callable[[], None]:
        """Gives what puts back tensors, store, optimiser and generators, all in place."""
        stock, store = self._stock, pyro.get_param_store()
        tensors = [*stock.parameters.values(), *stock.buffers, *self.buffers().values()]
        values = [(each, _spare(each)) for each in {id(x): x for x in tensors}.values()]
        idle = [each for each in stock.parameters.values() if each.grad is None]
        optimizers = [
            optimizer_of(stock.svi.optim, each)
            for each in stock.parameters.values()
            if each in stock.svi.optim.optim_objs
        ]
        tables = [*(each.param_groups[0] for each in optimizers)]
        tables += [state for each in optimizers for state in each.state.values()]
        values += [(x, _spare(x)) for t in tables for x in t.values() if isinstance(x, Tensor)]
        tables += [
            stock.parameters,
            stock.constraints,
            stored_tensors(store),
            stored_constraints(store),
        ]
        copies = [copy.copy(table) for table in tables]
        previous, generators, host = stock.previous, random_states([stock.device]), host_states()

        def restore() -> None:
            assign(values)
            for table, old in zip(tables, copies, strict=True):
                table.clear()
                table.update(old)
            for parameter in idle:
                parameter.grad = None
            stock.previous = previous
            set_random_states(generators)
            set_host_states(host)

        return restore

    def _drawn_buffers(self) -> list[Tensor]:
        """Such as a flow's masks. Those of the model's own modules may be data, and stay out."""
        of_model, of_guide = Reach(self._stock.svi.model), Reach(self._stock.svi.guide)
        data = {
            id(buffer)
            for holder in of_model.holders.values()
            if isinstance(holder, nn.Module) and not _is_pyros_layer(holder)
            for buffer in holder.buffers(recurse=False)
        }
        tensors = [*of_guide.tensors().values(), *of_model.tensors().values()]
        return [x for x in tensors if id(x) not in data and not isinstance(x, nn.Parameter)]


def _is_pyros_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("pyro.") and not isinstance(module, PyroModule)


def _is_writable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_free = not (tensor.requires_grad or tensor.is_inference() or tensor.is_meta)
    return is_dense and is_free and (0 not in tensor.stride() or tensor.numel() <= 1)


def _spare(tensor: Tensor) -> Tensor:
    return tensor.detach().to(CPU, copy=True)
