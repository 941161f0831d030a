"""Runs a model once, notes each misplaced tensor where it first matters, and carries on."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.core import operations
from ppl_devices.core.operations import Function, FunctionMode, Operation
from ppl_devices.core.placement import HALF_DTYPES, Placement
from ppl_devices.core.source import calling_frames, location, module_of, user_frames
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.diagnose.report import Finding
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.transfer.mixed_dtypes import run_with_any_dtypes
from ppl_devices.transfer.walk import Walk, tensors_held
from ppl_devices.transfer.wrap import placement_of, unwrap

_NEW = "new tensor"
# A plate's indices and the like: Pyro makes them on the CPU, and they work from there.
_BOOKKEEPERS = ("pyro.poutine", "pyro.infer", "pyro.ops")
_TRANSFERS = frozenset({Tensor.to, Tensor.cuda, Tensor.type_as, torch.as_tensor})


def watch_run(
    run: Function,
    owner: Any,
    placement: Placement,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[Finding]:
    """The findings of one run, which leaves the store and the generators as they were."""
    wrapped_at = placement_of(getattr(owner, "model", owner)) or placement_of(owner)
    if wrapped_at == placement and placement.dtype in HALF_DTYPES:
        placement = Placement(placement.device)  # The wrap keeps its sums in float32 on purpose.
    findings = _Findings(placement, sys._getframe())
    given = {"args": tuple(args), "kwargs": dict(kwargs)}
    for name, root in (*given.items(), (type(unwrap(owner)).__name__, owner)):
        walk = Walk(root)
        for node in walk.tensors:
            findings.names.setdefault(id(node.value), node.path(name))
            if walk.placement_for(node, placement).device != placement.device:
                findings.note_creation(node.value, is_cause=False)  # Torch wants it on the host.
    unmarked = sandbox(owner, grad=True, validate=None, device=placement.device)
    with unmarked, _SiteAuditor(findings), _OperationAuditor(findings):
        result = run(*args, **kwargs)
    for tensor in tensors_held(result) + (tensors_held(given) if wrapped_at is None else []):
        findings.note_use(tensor)
    return findings.distinct()


class _Findings:
    """What is known of each tensor met so far."""

    def __init__(self, placement: Placement, outermost: FrameType) -> None:
        self.placement = placement
        self.names: dict[int, str] = {}
        self._outermost = outermost
        self._held: dict[int, Tensor] = {}  # Kept alive, so that no id is reused.
        self._unused: dict[int, Finding] = {}
        self._found: dict[int, Finding] = {}
        self._at_sites: set[int] = set()
        self._site_lines: set[str | None] = set()

    def distinct(self) -> list[Finding]:
        """Without repeats from loops, or constants on a line whose site is already reported."""
        return [
            finding
            for finding in dict.fromkeys(self._found.values())
            if finding.path != _NEW or finding.source not in self._site_lines
        ]

    def note_creation(self, tensor: Tensor, *, is_cause: bool) -> None:
        """A tensor that an operation made. It is reported when used, but only if `is_cause`."""
        if id(tensor) not in self._held:
            self._held[id(tensor)] = tensor
            if is_cause:
                self._unused[id(tensor)] = self._finding(tensor, _NEW)

    def note_use(self, tensor: Tensor) -> None:
        key = id(tensor)
        if key in self._unused:
            self._found[key] = self._unused.pop(key)
        elif key not in self._held and not self.placement.holds(tensor):
            self._held[key] = tensor
            self._found[key] = self._finding(tensor, self._name(tensor) or _NEW)

    def note_site(self, tensor: Tensor, path: str) -> None:
        key = id(tensor)
        if self.placement.holds(tensor) or key in self._at_sites:
            return
        earlier = self._found.pop(key, None) or self._unused.pop(key, None)
        name = self._name(tensor) if key not in self._held else earlier and earlier.path
        finding = self._finding(tensor, path if name in (None, _NEW) else f"{path} ({name})")
        self._site_lines.add(finding.source)
        if earlier is not None and earlier.path == _NEW:  # The line to change is where it was made.
            finding = dataclasses.replace(finding, source=earlier.source, code=earlier.code)
        self._held[key], self._found[key] = tensor, finding
        self._at_sites.add(key)

    def _finding(self, tensor: Tensor, path: str) -> Finding:
        frame = next(user_frames(self._outermost), None)
        source, code = (None, None) if frame is None else location(frame)
        return Finding(
            path=path,
            device=tensor.device,
            dtype=tensor.dtype,
            shape=tuple(tensor.shape),
            source=source,
            code=code or None,
        )

    def _name(self, tensor: Tensor) -> str | None:
        """What the user calls a tensor that was made before the run."""
        if id(tensor) in self.names:
            return self.names[id(tensor)]
        if name := pyro.get_param_store().param_name(tensor):
            return f'param "{name}"'
        for name, value in _variables(list(user_frames(self._outermost))):
            if node := Walk(value).nodes.get(id(tensor)):
                return node.path(name)
        return None


def _variables(frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    for frame in frames:
        code, local = frame.f_code, frame.f_locals
        yield from ((f'closure "{n}"', local[n]) for n in code.co_freevars if n in local)
        yield from (
            (f'global "{n}"', frame.f_globals[n]) for n in code.co_names if n in frame.f_globals
        )
    for frame in frames:
        yield from ((f'variable "{name}"', value) for name, value in frame.f_locals.items())


class _OperationAuditor(FunctionMode):
    """Leaves tensors where the model puts them, and copies only to get past a mix of devices."""

    def __init__(self, findings: _Findings) -> None:
        super().__init__()
        self._findings = findings

    def run(self, op: Operation) -> object:
        function, findings, placement = op.function, self._findings, self._findings.placement
        if function in operations.NUMPY_READS:
            return op.converted(Tensor.cpu).run()
        is_read = function in operations.HOST_READS and function is not Tensor.cpu
        if is_read or operations.reads_no_values(function):
            return op.run()
        misplaced = [tensor for tensor in op.tensors() if not placement.holds(tensor)]
        if function not in _TRANSFERS and len({tensor.device for tensor in op.tensors()}) > 1:
            host = op.host_argument()
            misplaced = [tensor for tensor in misplaced if tensor is not host]
            op = op.converted(lambda each: each if each is host else each.to(placement.device))
        result = run_with_any_dtypes(op)
        outputs = [each for each in operations.tensors_in((result,)) if not placement.holds(each)]
        if outputs or function not in _TRANSFERS:
            for tensor in misplaced:
                findings.note_use(tensor)
        is_cause = not misplaced and function not in operations.SECOND_ARGUMENT_ON_HOST
        for tensor in outputs:
            findings.note_creation(tensor, is_cause=is_cause and not _is_bookkeeping())
        return result


def _is_bookkeeping() -> bool:
    modules = map(module_of, calling_frames())
    callers = (each for each in modules if not each.startswith(("ppl_devices.", "torch.overrides")))
    return next(callers, "").startswith(_BOOKKEEPERS)


class _SiteAuditor(Messenger):
    def __init__(self, findings: _Findings) -> None:
        super().__init__()
        self._findings = findings

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if site_is_subsample(msg):
            return
        value_name = "obs" if msg["is_observed"] else "value"
        fields = {value_name: msg["value"], **{key: msg[key] for key in ("fn", "mask", "scale")}}
        for field, held in fields.items():
            self._note(held, f'site "{msg["name"]}", {field}')
        is_users = not type(msg["fn"]).__module__.startswith(("torch.", "pyro."))
        if is_users and hasattr(msg["fn"], "log_prob"):
            msg["fn"].log_prob(msg["value"], *msg["args"], **msg["kwargs"])

    def _pyro_post_param(self, msg: dict[str, Any]) -> None:
        self._note(msg["value"], f'site "{msg["name"]}", param')

    def _note(self, held: Any, path: str) -> None:
        with DisableTorchFunction():
            for node in Walk(held, shallow=True).tensors:
                self._findings.note_site(node.value, node.path(path))
