"""`fit(checkpoint=)`: what is saved as a fit goes, and how another process takes over from it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro.infer.util import zero_grads
from torch import Tensor

from ppl_devices.checkpoint.filling import decode_entries
from ppl_devices.checkpoint.folder import Growing
from ppl_devices.checkpoint.objects import encode
from ppl_devices.checkpoint.optimizers import encode_optimizer, fill_optimizer
from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.errors import warn
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.random import host_states, set_host_states, set_random_states
from ppl_devices.inference.fitting import _identity as identity
from ppl_devices.inference.fitting._batches import Call
from ppl_devices.inference.fitting._loop import Loop
from ppl_devices.inference.fitting._random import states_from, stored_states
from ppl_devices.inference.fitting._state import assign
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.results.fit import FitResult, Stop
from ppl_devices.transfer.move import move
from ppl_devices.transfer.pyro_private import (
    pending_states,
    start_optimizer,
    stored_constraints,
    stored_names,
    stored_tensors,
)
from ppl_devices.transfer.store import StoreEntry

_KIND = "FitResult"

Data = Mapping[str, Any]


class Checkpoint:
    """Make it before the first step. Every method is a collective.

    Args:
        settings: what a restart must share with the first run, as `identity.settings_of` gives it.
        given: the arguments, as the caller gave them.
        result: gives the fit so far.
    """

    def __init__(
        self,
        restart: Restart,
        ranks: Ranks,
        loop: Loop,
        placement: Placement,
        settings: Mapping[str, str],
        given: Call,
        result: Callable[[Stop], FitResult],
    ) -> None:
        self._result = result
        self._restart, self._ranks, self._loop, self._placement = restart, ranks, loop, placement
        self._stock, self._batches, self._memory = loop.stock, loop.batches, loop.tracer.memory
        self._place = f"{placement.device.type} {placement.dtype}"
        self._settings = {"the number of ranks": str(ranks.size), **settings}
        source = loop.batches.source
        with ranks.together():
            self._data = identity.data_of(given, None if source is None else source.iterable)
        self._start: Data = {**self._generators(), "source": source and source.start}
        # The parameters at which the model was probed, and what this rank found there.
        self._probed_at: dict[str, Tensor] = {}
        self._probe: Data | None = None
        self._saved = 0, "interrupt"
        self._may_save = True

    def save_if_due(self) -> bool:
        if is_due := self._restart.is_due():
            self.save("interrupt")
        return is_due

    def save(self, stop: Stop, *, is_last: bool = False) -> None:
        done = len(self._loop.losses)
        if not done or (done, stop) == self._saved or not self._may_save:
            return
        result = self._result(stop)
        stock, store = self._stock, stored_tensors(pyro.get_param_store())
        optimizers = stock.svi.optim.optim_objs
        with self._ranks.together():
            own = self._own_part()
            content = dict(encode(result).content)
            paths = self._memory.parameter_paths()
            parameters = {
                name: {
                    "path": paths.get(name),
                    "has_gradient": each.grad is not None,
                    "optimizer": encode_optimizer(optimizers[each]) if each in optimizers else None,
                    # A running baseline is replaced in the store after it has been used.
                    "successor": None if store.get(name, each) is each else store[name],
                }
                for name, each in stock.parameters.items()
            }
        content["losses"] = Growing(content["losses"], 0)
        content["restart"] = {
            "settings": self._settings,
            "described": identity.parameters_of(stock),
            "parameters": parameters,
            # These never grow, and so are written once.
            "probed_at": {name: Growing(x, 0) for name, x in self._probed_at.items()},
            "ranks": self._ranks.gather(own),
        }
        self._restart.save(_KIND, content, is_last=is_last)
        self._saved = len(result.losses), stop

    def resume(self, steps: int, is_over: Callable[[list[float]], bool]) -> None:
        """Take up what the folder holds, if anything. A refusal leaves all as it was."""
        if (content := self._restart.stored(_KIND)) is None:
            return
        stored = content["restart"]
        losses = content["losses"].tolist()
        values = {name: (x.value, x.constraint) for name, x in decode_entries(content).items()}
        self._require_same("call", identity.difference(stored["settings"], self._settings))
        if len(losses) > steps:
            raise self._restart.refusal(f"has {len(losses)} steps, more than steps={steps}")
        own, host = stored["ranks"][self._ranks.rank], host_states()
        self._memory.paths = list(own["buffers"])
        with contextlib.ExitStack() as undo:
            undo.callback(self._memory.snapshot())
            with self._ranks.together():
                self._build(stored, own)
                self._check_probe(stored, own, values)
                if is_unfinished := len(losses) < steps and not is_over(losses):
                    self._catch_up(own, len(losses))
            undo.pop_all()
        with self._ranks.together():
            self._fill(stored["parameters"], values)
            self._take_over(own, len(losses))
        set_host_states(host if own["host"] == own["start"]["host"] else own["host"])
        self._loop.losses += losses
        self._start, self._saved = own["start"], (len(losses), content["stopped_by"])
        self._may_save = is_unfinished  # The batches of a finished fit are not read again.
        self._probe, self._probed_at = own["probe"], stored["probed_at"]

    def _generators(self) -> dict[str, Any]:
        return {"random": stored_states(self._stock.random_states()), "host": host_states()}

    def _own_part(self) -> dict[str, Any]:
        """What may differ from rank to rank."""
        changes = self._memory.python_changes()
        # One more run would move Python state, which shows from the second step on.
        if not self._probed_at and len(self._loop.losses) > 1:
            self._probed_at = {name: _flat_copy(x) for name, x in self._stock.parameters.items()}
            self._probe = None if changes else self._new_probe()
        return {
            **self._generators(),
            "place": self._place,
            "start": self._start,
            "data": self._data,
            "first_batch": self._first_batch(),
            "first_parameters": self._memory.first_parameters,
            "probe": self._probe,
            "python": changes,
            "buffers": self._memory.buffers(),
            "batches": self._batches.position(),
            "loop": self._loop.history(),
        }

    def _first_call(self) -> Call:
        assert self._batches.first is not None
        return self._loop.tracer.call(self._batches.first)

    def _first_batch(self) -> identity.Sketches:
        first = self._batches.first
        assert first is not None
        return identity.sketches_of({"the first batch": first.item(first.tensors)})

    def _new_probe(self) -> Data | None:
        """`None` if the model does not repeat itself, and so would not in a restart."""
        buffers = {path: _flat_copy(x).view(x.shape) for path, x in self._memory.buffers().items()}
        found, again = (self._probed(self._probed_at, buffers) for _ in range(2))
        if identity.probe_difference(found, again, moved=False):
            return None
        # The probe has seen only a subsample of these.
        rows = identity.sketches_of(self._memory.captured_rows(found["subsampled"]))
        return {**found, "buffers": buffers, "place": self._place, "captured": rows}

    def _probed(self, flats: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Data:
        parameters = self._stock.parameters
        with self._memory.unmarked():
            assign([(parameters[k], x.view(parameters[k].shape)) for k, x in flats.items()])
            self._memory.fill(buffers)
            return identity.probe(self._stock, self._first_call())

    def _require_same(self, what: str, difference: str | None) -> None:
        if difference is not None:
            raise self._restart.refusal(f"is of another {what}: {difference}")

    def _build(self, stored: Data, own: Data) -> None:
        """Run the model and the guide as the first step did, so that they make their parameters."""
        stock, start = self._stock, own["start"]
        self._require_same("data set", identity.difference(own["data"], self._data))
        if (start["source"] is None) == self._batches.streams:
            raise self._restart.refusal("is of another call: only one of the two has batches=")
        set_random_states(states_from(start["random"], stock.device))
        set_host_states(start["host"])
        if self._batches.source is not None:
            self._batches.source.go_to(start["source"])
            self._batches.next()
        if why := identity.difference(own["first_batch"], self._first_batch()):
            raise self._restart.refusal(
                f"is of other batches: {why}. Batches must come in the same order each time, so a "
                "generator must start from its beginning, and seed any random generator of its own"
            )
        zero_grads(stock.gradient(self._first_call).parameters)
        found = identity.parameters_of(stock)
        expected = {*found, *map(identity.label, own["first_parameters"])}
        described = {name: text for name, text in stored["described"].items() if name in expected}
        self._require_same("model, guide or optimiser", identity.difference(described, found))

    def _check_probe(self, stored: Data, own: Data, values: Data) -> None:
        if (probe := own["probe"]) is None:
            return
        for name in stored["probed_at"]:
            self._provide(name, stored["parameters"][name]["path"], *values[name])
        found = self._probed(stored["probed_at"], probe["buffers"])
        why = identity.probe_difference(probe, found, moved=probe["place"] != self._place)
        self._require_same("model, guide, loss or data set", why)
        rows = identity.sketches_of(self._memory.captured_rows(probe["subsampled"]))
        before = {path: each for path, each in probe["captured"].items() if path in rows}
        self._require_same("data set", identity.difference(before, {k: rows[k] for k in before}))

    def _provide(self, name: str, path: str | None, value: Tensor, constraint: Any) -> None:
        """Make a parameter that only later steps use."""
        stock, store = self._stock, pyro.get_param_store()
        if name in stock.parameters:
            return
        if name not in store:
            held = self._memory.tensor_at(path)
            parameter = value.clone().requires_grad_() if held is None else held
            stored_tensors(store)[name], stored_constraints(store)[name] = parameter, constraint
            stored_names(store)[parameter] = name
        move(StoreEntry(name), self._placement)
        stock.parameters[name], stock.constraints[name] = stored_tensors(store)[name], constraint

    def _fill(self, parameters: Data, values: Data) -> None:
        stock, optim = self._stock, self._stock.svi.optim
        for name, stored in parameters.items():
            self._provide(name, stored["path"], *values[name])
            parameter = stock.parameters[name] = stock.parameters.pop(name)  # in the stored order
            assign([(parameter, values[name][0])])
            if stored["successor"] is not None:
                assign([(stored_tensors(pyro.get_param_store())[name], stored["successor"])])
            # An optimiser skips a parameter that never had a gradient, but not one with zeros.
            if not stored["has_gradient"]:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if stored["optimizer"] is not None:
                pending_states(optim).pop(name, None)
                fill_optimizer(start_optimizer(optim, parameter), stored["optimizer"])

    def _take_over(self, own: Data, done: int) -> None:
        is_moved = own["place"] != self._place
        if is_moved:
            move(self._stock.svi.optim, self._placement)
        if lost := self._memory.fill(own["buffers"]):
            warn(
                f"The checkpoint holds `{lost[0]}`, which this model and guide lack, so it is not "
                "restored. If a function or a variable has been renamed, give it its old name."
            )
        self._memory.first_parameters = own["first_parameters"]
        self._loop.resume(own["loop"], done, is_moved)
        set_random_states(states_from(own["random"], self._stock.device))

    def _catch_up(self, own: Data, done: int) -> None:
        if self._batches.streams and not self._batches.go_to(own["batches"], done):
            raise self._restart.refusal(f"has {done} steps, and the batches end sooner")
        if path := self._memory.first_unlike(own["python"]):
            warn(
                f"`{path}` may have changed during the steps that the checkpoint holds, and no "
                "checkpoint can hold it. The fit goes on with its present value. To have a counter "
                "or the like restored, keep it in a tensor and change that in place."
            )


def _flat_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(CPU, copy=True).reshape(-1)
