"""A saved fit as a `FitResult` again, with as much of its code as the caller can give."""

import contextlib
import functools
from typing import Any, get_args

import pyro
from pyro.infer.autoguide import AutoGuide
from pyro.params.param_store import ParamStoreDict
from torch import Tensor, nn

from ppl_devices.checkpoint._autoguides import standard_guide
from ppl_devices.checkpoint._constraints import UsersConstraint
from ppl_devices.checkpoint._content import field, require, table
from ppl_devices.checkpoint._declarations import await_declarations
from ppl_devices.checkpoint._load import checked_target, fill, fill_roles
from ppl_devices.checkpoint.errors import CheckpointError
from ppl_devices.checkpoint.file import Stored
from ppl_devices.checkpoint.loader import Loader, decode_entries
from ppl_devices.checkpoint.modules import Declared, ModuleIndex, declared_in
from ppl_devices.checkpoint.results import decode_engine
from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.results.fit import FitResult, HeldParameters, Stop, Unfilled
from ppl_devices.results.held import Held
from ppl_devices.results.sample import HeldCall, ModelCall
from ppl_devices.transfer.move import move
from ppl_devices.transfer.pyro_private import GUIDE_MODEL, stored_constraints, stored_tensors
from ppl_devices.transfer.wrap import unwrap

_NO_GUIDE = (
    "This fit was loaded without its guide, whose code is not stored. Build the guide again, and "
    "use policy.load(path, into=guide)."
)
_NO_MODEL = (
    "This fit's model has modules, which were not there to be filled when it was loaded. Build "
    "them again, and use policy.load(path, into=SVI(model, guide, optim, loss))."
)


def decode_fit(stored: Stored, placement: Placement, into: Any) -> Any:
    content = stored.content
    target = None if into is None else checked_target(stored.kind, into)
    if target not in (None, "svi", "guide"):
        return fill(stored, placement, into)
    # All is read before anything is filled.
    entries, params = decode_entries(content), table(content, "params", Tensor | None)
    values = {name: (entry.value, entry.constraint) for name, entry in entries.items()}
    facts = {
        "losses": field(content, "losses", Tensor),
        "params": {k: values[k][0].clone() if each is None else each for k, each in params.items()},
        "engine": decode_engine(content),
        "stopped_by": field(content, "stopped_by", str),
        "_streamed": field(content, "streamed", bool),
    }
    require(facts["stopped_by"] in get_args(Stop), "why it stopped is unknown")
    require(facts["losses"].dim() == 1, "the losses are not a vector")
    # A guide may reach the model's modules too, as in a VAE.
    of_guide = {id(each) for each in table(field(content, "guide", dict), "tensors").values()}
    of_model = table(field(content, "model", dict | None) or {"tensors": {}}, "tensors")
    needs_model = any(id(each) not in of_guide for each in of_model.values())

    roots = {"guide": into}
    if target == "svi":
        roots = {"guide": unwrap(into.guide), "model": unwrap(into.model)}
    elif needs_model and GUIDE_MODEL in getattr(unwrap(into), "__dict__", ()):
        roots["model"] = unwrap(into).model
    if target is None:
        guide, live = _without_code(content, placement)
    else:
        guide, live = roots["guide"], fill_roles(content, placement, into, roots)[1]
        for name, (value, constraint) in values.items():
            if isinstance(constraint, UsersConstraint):
                values[name] = value, stored_constraints(pyro.get_param_store())[name]
    facts |= {"guide": guide, "_parameters": HeldParameters(values, live)}
    if target == "svi":
        return FitResult(
            **facts, optim=into.optim, _call=HeldCall(ModelCall(roots["model"], (), {}))
        )
    lacks_model = needs_model and "model" not in roots
    obstacle = _NO_MODEL if lacks_model else _NO_GUIDE if guide is None else None
    kept = {key: part for key, part in content.items() if key != "restart"}
    return FitResult(**facts, optim=None, _unfilled=Held(Unfilled(kept, obstacle)))


def _without_code(content: object, placement: Placement) -> tuple[Any, dict[str, Tensor]]:
    """The guide, if it is one of Pyro's plain autoguides. The global store is left alone."""
    role = field(content, "guide", dict)
    with pyro.settings.context(module_local_params=False):
        guide = standard_guide(role)
    if guide is not None:
        # It does not fit if the original's constraints had been changed.
        with contextlib.suppress(CheckpointError), DisableTorchFunction():
            loader = Loader(decode_entries(content), contextlib.ExitStack())
            loader.fill_role("guide", guide, role)
            live = loader.fill_store(store := ParamStoreDict(), reused=set())
            move((guide, store), placement)
            others = declared_in(store, store.keys() - ModuleIndex(guide).declared().keys())
            guide.register_forward_pre_hook(functools.partial(_enter_store, Held(others)))
            return guide, live
    return None, {}


def _enter_store(of_model: Held[Declared], guide: AutoGuide, args: object) -> None:
    """A call puts a guide's parameters into the store. The model's must go with them.

    Pyro would put namesakes in their place without a word.
    """
    store, others = pyro.get_param_store(), of_model.get() or {}
    # A module of the model replaces the loaded tensor with its own.
    kept = {k: each for k, each in others.items() if not isinstance(each[0], nn.Parameter)}
    kept |= ModuleIndex(guide).declared()
    if foreign := [
        k for k, (each, _) in kept.items() if stored_tensors(store).get(k, each) is not each
    ]:
        raise InvalidValueError(
            f"The parameter store holds {quoted(foreign)} of another fit, which would replace "
            "those of this loaded one. Call pyro.clear_param_store() first, or use policy.predict."
        )
    for name, (tensor, constraint) in others.items():
        if name not in store:
            store.set_state({"params": {name: tensor}, "constraints": {name: constraint}})
            await_declarations([tensor])
