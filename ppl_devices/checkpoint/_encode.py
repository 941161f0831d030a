"""What a checkpoint holds of a store, a guide, an optimiser, an `SVI` or a fit."""

from typing import Any

import pyro
import torch
from pyro.distributions import constraints
from pyro.infer import ELBO, SVI, Predictive, TracePosterior
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.optim import PyroOptim
from pyro.params.param_store import ParamStoreDict
from torch import nn
from torch.distributions import Distribution

from ppl_devices.checkpoint._describe import (
    Declared,
    Role,
    declared_by,
    declared_in,
    describe_parameters,
    describe_role,
)
from ppl_devices.checkpoint.file import Stored
from ppl_devices.checkpoint.first_call import pending_of
from ppl_devices.checkpoint.generators import encode_random
from ppl_devices.checkpoint.optimizers import encode_optimizer, is_torch_optimizer
from ppl_devices.checkpoint.pyro_optim import encode_pyro_optim, trained_by
from ppl_devices.checkpoint.results import encode_engine
from ppl_devices.core.calls import is_pymc_model
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.results.fit import FitResult
from ppl_devices.transfer.pyro_private import BASELINE_PREFIX, pending_states, stored_tensors
from ppl_devices.transfer.wrap import placement_of, unwrap

_NOT_GUIDES = (type, Predictive, PyroOptim, ELBO, TracePosterior, MCMCKernel, Distribution)


def encode_stateful(obj: Any) -> Stored:
    store = pyro.get_param_store()
    with DisableTorchFunction():
        if isinstance(obj, FitResult):
            return Stored("FitResult", _encode_fit(obj))
        if isinstance(obj, SVI):
            return Stored("SVI", _encode_svi(obj))
        if isinstance(obj, ParamStoreDict):
            return Stored("ParamStore", {"parameters": describe_parameters(declared_in(obj))})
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


def is_guide(obj: Any) -> bool:
    is_other = isinstance(obj, _NOT_GUIDES)
    return callable(obj) and not (is_other or is_pymc_model(obj))


def _role(name: str, root: Any, svi: Any = None) -> Role:
    pendings = [pending_of(each) for each in (svi, root)]
    late = [each.roles[name].late for each in pendings if each and name in each.roles]
    return describe_role(root, late[0] if late else None)


def _encode_guide(guide: Any) -> dict[str, Any]:
    store, role = pyro.get_param_store(), _role("guide", guide)
    if not isinstance(unwrap(guide), nn.Module):
        declared = declared_in(store)  # Nothing tells which of them a function uses.
    else:
        loose = [
            name
            for name, each in stored_tensors(store).items()
            if not isinstance(each, nn.Parameter)
        ]
        declared = declared_in(store, role.names + (loose if role.index.code else []))
        declared |= _displaced(role, declared)
    if not (declared or role.content["tensors"]):
        raise InvalidValueError(
            f"Cannot save this {type(unwrap(guide)).__name__}: it has no parameters, and code is "
            "not stored. Save a guide once it has been fitted, and before the store is cleared."
        )
    return {"parameters": describe_parameters(declared), "guide": role.content}


def _displaced(role: Role, declared: Declared) -> Declared:
    """The store may have been cleared since, or hold another guide's parameters of these names."""
    known = {id(tensor) for tensor, _ in declared.values()}
    return {
        name: each for name, each in declared_by(role.index).items() if id(each[0]) not in known
    }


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
    held = _by_path(guide=guide, model=model)  # With `module_local_params` they have no names.
    devices = [each.device for each in (*parameters.values(), *held.values())]
    devices += [at.device for at in map(placement_of, (svi.model, svi.guide)) if at is not None]
    return {
        "parameters": describe_parameters(declared, gradients=True),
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
        own = declared_by(role.index).items()
        snapshots |= {id(tensor): values[name][0] for name, (tensor, _) in own if name in values}
    mentioned = [name for role in roles.values() for name in role.names]
    declared = declared_in(pyro.get_param_store(), mentioned)
    declared |= {name: (live[name], kind) for name, (_, kind) in values.items()}
    parameters = describe_parameters(declared, gradients=True)
    for entry in parameters.values():
        entry["value"] = snapshots.get(id(entry["value"]), entry["value"])
    held = _by_path(**roles)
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


def _by_path(**roles: Role) -> dict[str, torch.Tensor]:
    return {
        f"{name}:{path}": tensor
        for name, role in roles.items()
        for path, tensor in role.content["tensors"].items()
    }
