"""The results of `sample` and `find_map`, as plain data and back."""

import dataclasses
from typing import Any, get_type_hints

import torch
from torch import Tensor

from ppl_devices.checkpoint._content import field, require, sequence, table
from ppl_devices.checkpoint._labels import decode_labels, encode_labels
from ppl_devices.compiler.engine import Engine, joined_reasons
from ppl_devices.core.torch_private import tree_leaves
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.results.map import MapResult
from ppl_devices.results.sample import Fingerprint, NoState, Origin, SampleResult, SampleState

_ADDED_LATER = {"stage_log_density", "failures"}  # Older files lack these fields.


def encode_run(run: SampleResult) -> dict[str, Any]:
    content = {
        "samples": dict(run.samples),
        "stats": dict(run.stats),
        "state": _encode_state(run.state),
        "engine": encode_engine(run.engine),
        **encode_labels(run._labels),
    }
    return content if run._origin is None else content | {"origin": as_dict(run._origin)}


def decode_run(content: dict[str, Any]) -> SampleResult:
    samples, stats = table(content, "samples"), table(content, "stats")
    shape = field(stats, "diverging", Tensor).shape
    for name, value in (*samples.items(), *stats.items()):
        require(value.dim() >= 2 and value.shape[:2] == shape, f'"{name}" has other draws')
    return SampleResult(
        samples=samples,
        stats=stats,
        state=_decode_state(field(content, "state", dict), shape[0]),
        engine=decode_engine(content),
        _origin=from_dict(Origin, Origin._field_defaults | field(content, "origin", dict))
        if "origin" in content
        else None,
        _labels=decode_labels(content),
    )


def _encode_state(state: SampleState) -> dict[str, Any]:
    content = as_dict(state)
    if isinstance(state, SampleState) and (state.thin > 1 or state.sites is not None):
        # The first release then opens the draws, but does not go on and keep other ones.
        content["reason"] = "It was made with sites= or thin=, which need a later release."
    return content


def _decode_state(state: dict[str, Any], count: int) -> Any:
    if "chains" not in state:
        return NoState(field(state, "reason", str))
    chains = from_dict(ChainState, field(state, "chains", dict))
    listed = field(state, "shapes", dict)
    shapes = {name: sequence(listed, name, int) for name in listed}
    size = (count, sum(torch.Size(shape).numel() for shape in shapes.values()))
    require(
        chains.position.shape == chains.gradient.shape == size
        and chains.metric.scale.shape[1:] == size[1:],
        "the state does not fit the sites",
    )
    own = tree_leaves(chains._replace(metric=(), stage_log_density=(), failures=()))
    require(
        all(each.shape[:1] == (count,) for each in own)
        and {each.shape[:1] for each in chains.metric} in ({(count,)}, {(1,)})  # or one for all
        and chains.stage_log_density.shape in ((count,), (0,))
        and chains.failures.shape == (1,),
        "a chain has no state",
    )

    state = SampleState._field_defaults | state  # The first release wrote only the first three.
    thin, groups = field(state, "thin", int), field(state, "groups", Tensor | None)
    require(thin >= 1 and (groups is None or groups.shape == (count,)), "the state is not valid")
    fingerprint = field(state, "fingerprint", dict | None)
    if fingerprint is not None:
        positions = field(fingerprint, "positions", Tensor)
        require(len(positions) and positions.shape[1:] == size[1:], "the positions do not fit")
        fingerprint = Fingerprint(positions, table(fingerprint, "figures"))
    return SampleState(
        chains=chains,
        settings=from_dict(Settings, field(state, "settings", dict)),
        shapes=shapes,
        sites=None if state["sites"] is None else sequence(state, "sites", str),
        thin=thin,
        thinned_divergences=field(state, "thinned_divergences", int),
        groups=groups,
        fingerprint=fingerprint,
    )


def encode_mode(mode: MapResult) -> dict[str, Any]:
    return {
        "values": dict(mode.values),
        "converged": bool(mode.converged),
        "at_boundary": list(mode.at_boundary),
        "message": mode.message,
        "logp": float(mode.logp),
        "evaluations": int(mode.evaluations),
        "engine": encode_engine(mode.engine),
        "params": list(mode._params),
        "integrated": list(mode.integrated),
        "logp_error": float(mode.logp_error),
        "monte_carlo_errors": dict(mode.monte_carlo_errors or {}),
        "joint_logp": mode._joint_logp,
        **encode_labels(mode._labels),
    }


def decode_mode(content: dict[str, Any]) -> MapResult:
    values, params = table(content, "values"), sequence(content, "params", str)
    require(values and set(params) <= values.keys(), "values are missing")
    # The first release wrote none of these.
    later = {"integrated": [], "logp_error": 0.0, "monte_carlo_errors": {}, "joint_logp": None}
    content = later | content
    return MapResult(
        values=values,
        converged=field(content, "converged", bool),
        at_boundary=sequence(content, "at_boundary", str),
        message=field(content, "message", str),
        logp=field(content, "logp", float),
        evaluations=field(content, "evaluations", int),
        engine=decode_engine(content),
        integrated=sequence(content, "integrated", str),
        logp_error=field(content, "logp_error", float),
        monte_carlo_errors=table(content, "monte_carlo_errors") or None,
        _joint_logp=field(content, "joint_logp", float | None),
        _params=params,
        _labels=decode_labels(content),
    )


def encode_engine(engine: Engine) -> dict[str, Any]:
    return dataclasses.asdict(engine) | {"device": str(engine.device)}


def decode_engine(content: object) -> Engine:
    engine = field(content, "engine", dict)
    kind, name = field(engine, "kind", str), field(engine, "device", str)
    require(kind in ("compiled", "traced", "eager"), f'the engine "{kind}" is unknown')
    reason = field(engine, "reason", str | None)
    try:
        device = torch.device(name)
    except RuntimeError:  # torch knows an extension's device by name only once that is imported.
        device = torch.device("privateuseone")
        reason = joined_reasons(f"the device was called {name}", reason)
    return Engine(kind=kind, device=device, reason=reason)


def as_dict(value: Any) -> Any:
    if not hasattr(value, "_fields"):
        return value
    return {name: as_dict(item) for name, item in value._asdict().items()}


def from_dict(cls: Any, content: Any) -> Any:
    """A named tuple, each field checked against its annotation."""
    return cls(
        **{
            name: from_dict(hint, field(content, name, dict))
            if hasattr(hint, "_fields")
            else field(content, name, hint)
            for name, hint in get_type_hints(cls).items()
            if name in content or name not in _ADDED_LATER
        }
    )
