"""`fit(checkpoint=)`: what is saved as a fit goes, and how another process takes over from it."""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.infer.util import zero_grads
from torch import Tensor

from ppl_devices.checkpoint.folder import Growing
from ppl_devices.checkpoint.generators import decode_states, encode_states
from ppl_devices.checkpoint.loader import SavedParameter, decode_entries
from ppl_devices.checkpoint.objects import encode
from ppl_devices.checkpoint.optimizers import encode_optimizer, fill_optimizer
from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.errors import warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.random import host_states, set_host_states, set_random_states
from ppl_devices.core.staging import copy_to
from ppl_devices.inference.fitting import _identity as identity
from ppl_devices.inference.fitting._batches import Arguments, Batch, Batches
from ppl_devices.inference.fitting._state import FitState, assign
from ppl_devices.inference.fitting._tracer import Tracer
from ppl_devices.models.sketch import Sketches
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.results.fit import FitResult
from ppl_devices.transfer.move import move
from ppl_devices.transfer.pyro_private import pending_states, start_optimizer, stored_tensors
from ppl_devices.transfer.python_state import PythonState
from ppl_devices.transfer.store import StoreEntry, put_parameter

_KIND = "FitResult"
_MOST_REPORTED = 16

Data = Mapping[str, Any]


class FitCheckpoint:
    """Make it before the first step. Every method is a collective.

    The keys that it writes are those of docs/checkpoint-format.md, and must not change.

    Args:
        settings: what a restart must share with the first run, as `identity.settings_of` gives it.
        given: the arguments, as the caller gave them.
    """

    def __init__(
        self,
        restart: Restart,
        ranks: Ranks,
        state: FitState,
        tracer: Tracer,
        batches: Batches,
        settings: Mapping[str, str],
        given: Arguments,
    ) -> None:
        self._restart, self._ranks = restart, ranks
        self._state, self._tracer, self._batches = state, tracer, batches
        self._place = f"{state.device.type} {state.placement.dtype}"
        self._settings = {"the number of ranks": str(ranks.size), **settings}
        source = batches.source
        with ranks.together():
            self._data = identity.data_of(given, None if source is None else source.iterable)
        self._start: Data = {**self._generators(), "source": source and source.start}
        self._first_parameters: list[str] = []  # as an earlier process found them
        # The parameters at which the model was probed, and what this rank found there.
        self._probed_at: dict[str, Tensor] = {}
        self._probe: Data | None = None
        self._saved = 0, "interrupt"
        self._may_save = True

    def save(self, result: FitResult, *, is_last: bool = False) -> None:
        reached = len(result.losses), result.stopped_by
        if not len(result.losses) or reached == self._saved or not self._may_save:
            return
        with self._ranks.together():
            own = self._encode_rank()
            content = dict(encode(result).content)
            parameters = self._encode_parameters()
        content["losses"] = Growing(content["losses"], 0)
        content["restart"] = {
            "settings": self._settings,
            "described": identity.parameters_of(self._state),
            "parameters": parameters,
            # These never grow, and so are written once.
            "probed_at": {name: Growing(x, 0) for name, x in self._probed_at.items()},
            "ranks": self._ranks.gather(own),
        }
        self._restart.save(_KIND, content, is_last=is_last)
        self._saved = reached

    def resume(self, steps: int, is_over: Callable[[Sequence[float]], bool]) -> None:
        """Take up what the folder holds, if anything. A refusal leaves all as it was."""
        if (content := self._restart.stored(_KIND)) is None:
            return
        state, stored, entries = self._state, content["restart"], decode_entries(content)
        losses = content["losses"].tolist()
        self._require_same("call", identity.difference(stored["settings"], self._settings))
        if len(losses) > steps:
            raise self._restart.refusal(f"has {len(losses)} steps, more than steps={steps}")
        own, host = stored["ranks"][self._ranks.rank], host_states()
        is_unfinished, is_moved = len(losses) < steps and not is_over(losses), self._is_moved(own)
        state.expect_writes(list(own["buffers"]))
        with state.undoing() as undo:
            with self._ranks.together():
                self._build(stored, own)
                self._check_probe(stored, own["probe"], entries)
                if is_unfinished:
                    self._catch_up(own, len(losses))
            undo.pop_all()
        with self._ranks.together():
            self._fill_parameters(stored["parameters"], entries)
            move(state.svi.optim, state.placement)
            if lost := _fill_tensors(state.python_state(), own["buffers"]):
                warn(
                    f"The checkpoint holds `{lost[0]}`, which this model and guide lack, so it is "
                    "not restored. If a function or a variable has been renamed, give it its old "
                    "name."
                )
            state.add_steps(losses, previous=())
            # On another device, or in another dtype, the best engine has to be found anew.
            self._tracer.resume(None if is_moved else own["loop"])
        set_random_states(decode_states(own["random"], state.device))
        set_host_states(host if own["host"] == own["start"]["host"] else own["host"])
        self._start, self._first_parameters = own["start"], own["first_parameters"]
        self._probe, self._probed_at = own["probe"], stored["probed_at"]
        self._saved = len(losses), content["stopped_by"]
        self._may_save = is_unfinished  # The batches of a finished fit are not read again.

    def _generators(self) -> dict[str, Any]:
        return {"random": encode_states(self._state.random_states()), "host": host_states()}

    def _encode_rank(self) -> dict[str, Any]:
        """What may differ from rank to rank."""
        state = self._state
        now, first = state.python_state(), state.first_python
        changed = first.reassigned(now)[:_MOST_REPORTED] if first else []
        # A probe runs the model once more, so it is left out if steps change Python state, such as
        # a counter. Whether they do is known only from the second step on.
        if not self._probed_at and len(state.losses) > 1:
            self._probed_at = {name: _copy(x).reshape(-1) for name, x in state.parameters.items()}
            self._probe = None if changed else self._new_probe()
        return {
            **self._generators(),
            "place": self._place,
            "start": self._start,
            "data": self._data,
            "first_batch": identity.batch_of(self._first_batch()),
            "first_parameters": self._first_parameters or state.first_parameters,
            "probe": self._probe,
            "python": {x: -1 if x == now.hidden else _checksum(now, x) for x in changed},
            "buffers": state.changing_tensors(),
            "batches": self._batches.position(),
            "loop": self._tracer.encode(),
        }

    def _encode_parameters(self) -> dict[str, Any]:
        state, store = self._state, stored_tensors(pyro.get_param_store())
        paths = {x: path for path, x in reversed(state.python_state().tensors.items())}
        optimizers = state.svi.optim.optim_objs
        return {
            name: {
                "path": paths.get(each),
                "has_gradient": each.grad is not None,
                "optimizer": encode_optimizer(optimizers[each]) if each in optimizers else None,
                # A running baseline is replaced in the store after it has been used.
                "successor": None if store.get(name, each) is each else store[name],
            }
            for name, each in state.parameters.items()
        }

    def _first_batch(self) -> Batch:
        return self._batches.first or self._batches.next()

    def _is_moved(self, stored: Data) -> bool:
        return bool(stored["place"] != self._place)

    def _new_probe(self) -> Data | None:
        """`None` if the model does not repeat itself, and so would not in a restart."""
        buffers = {path: _copy(x) for path, x in self._state.changing_tensors().items()}
        found, again = (self._probed(self._probed_at, buffers) for _ in range(2))
        if identity.probe_difference(found, again, moved=False):
            return None
        rows = self._captured_rows(found["subsampled"])
        return {**found, "buffers": buffers, "place": self._place, "captured": rows}

    def _probed(self, flats: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Data:
        state = self._state
        with state.undoing():
            assign(
                (state.parameters[k], x.view(state.parameters[k].shape)) for k, x in flats.items()
            )
            _fill_tensors(state.python_state(), buffers)
            return identity.probe(state, state.call(self._first_batch()))

    def _captured_rows(self, counts: Collection[int]) -> Sketches:
        """The model's own data with these numbers of rows, of which a probe sees a subsample."""
        if not counts:
            return {}
        changing = set(self._state.changing_tensors().values())
        tensors = PythonState({"model": self._state.svi.model}).tensors.items()
        fixed = (
            (k, x) for k, x in tensors if not (x in changing or x.requires_grad or x.is_nested)
        )
        return identity.sketches_of({k: x for k, x in fixed if x.dim() and x.shape[0] in counts})

    def _require_same(self, what: str, difference: str | None) -> None:
        if difference is not None:
            raise self._restart.refusal(f"is of another {what}: {difference}")

    def _build(self, stored: Data, own: Data) -> None:
        """Run the model and the guide as the first step did, so that they make their parameters."""
        state, start = self._state, own["start"]
        self._require_same("data set", identity.difference(own["data"], self._data))
        if (start["source"] is None) == self._batches.streams:
            raise self._restart.refusal("is of another call: only one of the two has batches=")
        set_random_states(decode_states(start["random"], state.device))
        set_host_states(start["host"])
        if self._batches.source is not None:
            self._batches.source.go_to(start["source"])
            self._batches.wait()
        if why := identity.difference(own["first_batch"], identity.batch_of(self._first_batch())):
            raise self._restart.refusal(
                f"is of other batches: {why}. Batches must come in the same order each time, so a "
                "generator must start from its beginning, and seed any random generator of its own"
            )
        zero_grads(state.gradient(self._first_batch()).parameters)
        found = identity.parameters_of(state)
        expected = {*found, *map(identity.label, own["first_parameters"])}
        described = {name: text for name, text in stored["described"].items() if name in expected}
        self._require_same("model, guide or optimiser", identity.difference(described, found))

    def _check_probe(
        self, stored: Data, probe: Data | None, entries: Mapping[str, SavedParameter]
    ) -> None:
        if probe is None:
            return
        for name in stored["probed_at"]:
            self._provide(name, stored["parameters"][name]["path"], entries[name])
        found = self._probed(stored["probed_at"], probe["buffers"])
        why = identity.probe_difference(probe, found, self._is_moved(probe))
        self._require_same("model, guide, loss or data set", why)
        rows = self._captured_rows(probe["subsampled"])
        before = {path: each for path, each in probe["captured"].items() if path in rows}
        self._require_same("data set", identity.difference(before, {k: rows[k] for k in before}))

    def _catch_up(self, own: Data, done: int) -> None:
        if self._batches.streams and not self._batches.go_to(own["batches"], done):
            raise self._restart.refusal(f"has {done} steps, and the batches end sooner")
        now = self._state.python_state()
        if paths := [path for path, crc in own["python"].items() if _checksum(now, path) != crc]:
            warn(
                f"`{paths[0]}` may have changed during the steps that the checkpoint holds, and no "
                "checkpoint can hold it. The fit goes on with its present value. To have a counter "
                "or the like restored, keep it in a tensor and change that in place."
            )

    def _provide(self, name: str, path: str | None, entry: SavedParameter) -> Tensor:
        """The parameter of this name, which is made if only later steps use it."""
        state, store = self._state, pyro.get_param_store()
        if (parameter := state.parameters.get(name)) is None:
            if name not in store:
                held = state.python_state().tensors.get(path) if path else None
                held = entry.value.clone().requires_grad_() if held is None else held
                put_parameter(store, name, held, entry.constraint)
            move(StoreEntry(name), state.placement)
            parameter = stored_tensors(store)[name]
        state.add_parameter(name, parameter, entry.constraint)
        return parameter

    def _fill_parameters(self, parameters: Data, entries: Mapping[str, SavedParameter]) -> None:
        optim = self._state.svi.optim
        for name, stored in parameters.items():
            parameter = self._provide(name, stored["path"], entries[name])
            assign([(parameter, entries[name].value)])
            if stored["successor"] is not None:
                assign([(stored_tensors(pyro.get_param_store())[name], stored["successor"])])
            # An optimiser skips a parameter that never had a gradient, but not one with zeros.
            parameter.grad = torch.zeros_like(parameter) if stored["has_gradient"] else None
            if stored["optimizer"] is not None:
                pending_states(optim).pop(name, None)
                fill_optimizer(start_optimizer(optim, parameter), stored["optimizer"])


def _fill_tensors(python: PythonState, values: Mapping[str, Tensor]) -> list[str]:
    """Gives the paths at which there is no tensor of the value's shape."""
    tensors = python.tensors
    found = {p: x for p, x in values.items() if p in tensors and tensors[p].shape == x.shape}
    assign((tensors[path], x) for path, x in found.items())
    return [path for path in values if path not in found]


def _checksum(python: PythonState, path: str) -> int:
    return zlib.crc32(python.text(path).encode())


def _copy(tensor: Tensor) -> Tensor:
    return copy_to(tensor.detach(), CPU)
