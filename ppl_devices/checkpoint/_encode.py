"""What a checkpoint holds of a store, a guide, an optimiser, an `SVI` or a fit."""

from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import constraints
from pyro.infer import ELBO, SVI, Predictive, TracePosterior
from pyro.infer.autoguide import AutoGuide
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.optim import PyroOptim
from pyro.params.param_store import ParamStoreDict
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.parameter import is_lazy

from ppl_devices.checkpoint._autoguides import encode_autoguide
from ppl_devices.checkpoint._constraints import encode_constraint
from ppl_devices.checkpoint.file import Stored
from ppl_devices.checkpoint.first_call import pending_of
from ppl_devices.checkpoint.generators import encode_random
from ppl_devices.checkpoint.modules import Declared, ModuleIndex, declared_in, tensors_by_role
from ppl_devices.checkpoint.optimizers import encode_optimizer, is_torch_optimizer
from ppl_devices.checkpoint.pyro_optim import encode_pyro_optim, trained_by
from ppl_devices.checkpoint.results import encode_engine
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.results.fit import FitResult
from ppl_devices.transfer.pyro_private import BASELINE_PREFIX, pending_states, stored_tensors
from ppl_devices.transfer.wrap import placement_of, unwrap

_NOT_GUIDES = (type, Predictive, PyroOptim, ELBO, TracePosterior, MCMCKernel, Distribution)


class _Role(NamedTuple):
    """A guide or a model: its content, and the names in the store that it is seen to use."""

    content: dict[str, Any]
    names: list[str]
    found: ModuleIndex


def encode_stateful(obj: object) -> Stored:
    store = pyro.get_param_store()
    with DisableTorchFunction():
        if isinstance(obj, FitResult):
            return Stored("FitResult", _encode_fit(obj))
        if isinstance(obj, SVI):
            return Stored("SVI", _encode_svi(obj))
        if isinstance(obj, ParamStoreDict):
            return Stored("ParamStore", {"parameters": _encode_parameters(declared_in(obj))})
        if isinstance(obj, PyroOptim):
            return Stored("PyroOptim", {"optim": encode_pyro_optim(obj, stored_tensors(store))})
        if is_torch_optimizer(obj):
            return Stored("Optimizer", encode_optimizer(obj))
        if is_guide(obj):
            return Stored("guide", _encode_guide(obj))
    found = f"the class {obj.__name__}" if isinstance(obj, type) else f"a {type(obj).__name__}"
    raise UnsupportedTypeError(
        f"Cannot save {found}; expected a result of sample, fit or find_map, a dict of samples, "
        "the parameter store, a guide, an optimiser, an SVI or an MCMC. Save one of those, or put "
        "the tensors in a dict."
    )


def is_guide(obj: object) -> bool:
    return callable(obj) and not isinstance(obj, _NOT_GUIDES)


def _role(name: str, root: object, svi: SVI | None = None) -> _Role:
    index, store = ModuleIndex(root, trained_only=True), pyro.get_param_store()
    tensors = {path: each for path, each in index.tensors().items() if not is_lazy(each)}
    guides = {
        path: encode_autoguide(each)
        for path, each in index.modules.items()
        if isinstance(each, AutoGuide) and each.prototype_trace is not None
    }
    loads = [x.roles[name] for x in map(pending_of, (svi, root)) if x and name in x.roles]
    if loads:  # It was loaded, and has not yet taken all that it was given.
        tensors, guides = loads[0].late_tensors | tensors, loads[0].late_guides | guides
    own = set(tensors.values())
    names = [name for name, each in store.named_parameters() if each in own]
    content = {"classes": index.classes(), "tensors": tensors, "autoguides": guides}
    return _Role(content, names + index.mentioned(store), index)


def _encode_guide(guide: object) -> dict[str, Any]:
    store, role = pyro.get_param_store(), _role("guide", guide)
    if not isinstance(unwrap(guide), nn.Module):
        declared = declared_in(store)  # Nothing tells which of them a function uses.
    else:
        loose = [
            name
            for name, each in stored_tensors(store).items()
            if not isinstance(each, nn.Parameter)
        ]
        declared = declared_in(store, role.names + (loose if role.found.code else []))
        declared |= _displaced(role, declared)
    if not (declared or role.content["tensors"]):
        raise InvalidValueError(
            f"Cannot save this {type(unwrap(guide)).__name__}: it has no parameters, and code is "
            "not stored. Save a guide once it has been fitted, and before the store is cleared."
        )
    return {"parameters": _encode_parameters(declared), "guide": role.content}


def _displaced(role: _Role, declared: Declared) -> Declared:
    """The store may have been cleared since, or hold another guide's parameters of these names."""
    known = {id(tensor) for tensor, _ in declared.values()}
    return {name: each for name, each in role.found.declared().items() if id(each[0]) not in known}


def _encode_svi(svi: SVI) -> dict[str, Any]:
    store, optim = pyro.get_param_store(), svi.optim
    guide, model = _role("guide", svi.guide, svi), _role("model", svi.model, svi)
    pending = pending_of(svi)
    names = [
        *(*guide.names, *model.names, *trained_by(optim), *pending_states(optim)),
        *(name for name in store if name.startswith(BASELINE_PREFIX)),
        *(pending.names if pending else ()),
    ]
    declared = declared_in(store, names)
    displaced = _displaced(guide, declared) | _displaced(model, declared)
    declared |= {name: each for name, each in displaced.items() if each[0] in optim.optim_objs}
    parameters = {name: tensor for name, (tensor, _) in declared.items()}
    held = tensors_by_role(guide=guide.content["tensors"], model=model.content["tensors"])
    devices = [each.device for each in (*parameters.values(), *held.values())]
    devices += [at.device for at in map(placement_of, (svi.model, svi.guide)) if at is not None]
    return {
        "parameters": _encode_parameters(declared, gradients=True),
        "guide": guide.content,
        "model": model.content,
        "optim": encode_pyro_optim(optim, held | parameters),
        "random": encode_random(sorted(set(devices), key=str)),
    }


def _encode_fit(fit: FitResult) -> dict[str, Any]:
    content = {
        "losses": fit.losses,
        "stopped_by": fit.stopped_by,
        "streamed": fit._streamed,
        "engine": encode_engine(fit.engine),
    }
    if (unfilled := fit._unfilled.get()) is not None:
        return unfilled.content | content
    values, live, call = fit._parameters.values(), fit._parameters.live(), fit._call.get()
    roles = {"guide": _role("guide", fit.guide)}
    if call is not None:
        roles["model"] = _role("model", call.model)
    # The fit's own snapshot, whatever has been trained since.
    snapshots = {id(live[name]): value for name, (value, _) in values.items()}
    for role in roles.values():  # A module takes whatever the store has under its names.
        own = role.found.declared().items()
        snapshots |= {id(tensor): values[name][0] for name, (tensor, _) in own if name in values}
    mentioned = [name for role in roles.values() for name in role.names]
    declared = declared_in(pyro.get_param_store(), mentioned)
    declared |= {name: (live[name], kind) for name, (_, kind) in values.items()}
    parameters = _encode_parameters(declared, gradients=True)
    for entry in parameters.values():
        entry["value"] = snapshots.get(id(entry["value"]), entry["value"])
    held = tensors_by_role(**{name: role.content["tensors"] for name, role in roles.items()})
    for role in roles.values():
        tensors = role.content["tensors"]
        tensors |= {path: snapshots.get(id(each), each) for path, each in tensors.items()}
    is_real = {name: kind is constraints.real for name, (_, kind) in values.items()}
    return content | {
        "params": {name: None if is_real.get(name) else each for name, each in fit.params.items()},
        "parameters": parameters,
        "guide": roles["guide"].content,
        "model": roles["model"].content if "model" in roles else None,
        "optim": encode_pyro_optim(fit.optim, held | dict(live)),
    }


def _encode_parameters(declared: Declared, *, gradients: bool = False) -> dict[str, Any]:
    return {
        name: {
            "value": tensor,
            "constraint": encode_constraint(constraint),
            "in_module": isinstance(tensor, nn.Parameter),
            "gradient": _gradient(tensor) if gradients else None,
        }
        for name, (tensor, constraint) in declared.items()
        if not is_lazy(tensor)
    }


def _gradient(tensor: Tensor) -> Tensor | str | None:
    """Zeros must not load as `None`: an optimiser skips only a parameter with no gradient."""
    gradient = tensor.grad
    if gradient is None or gradient.layout is not torch.strided:
        return None
    return gradient if gradient.any() else "zero"
