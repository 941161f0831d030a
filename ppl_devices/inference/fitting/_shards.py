"""`fit(shard_sites=)`: the ranks take every step together, with the mean of their gradients.

Each rank counts its own rows once for every rank. So the mean of the ranks' losses has each row
once and every other term once, and no term has to be taken out of Pyro's own losses.
"""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.placement import CPU, dtype_name
from ppl_devices.core.random import set_random_states
from ppl_devices.inference.fitting._bad_step import BadStep
from ppl_devices.inference.fitting._batches import Batch
from ppl_devices.inference.fitting._buffers import drawn_buffers, writable
from ppl_devices.inference.fitting._identity import parameters_of
from ppl_devices.inference.fitting._state import FitState, Gradient, assign
from ppl_devices.inference.fitting._tracer import Tracer
from ppl_devices.inference.fitting.step.compiled import CompiledStep
from ppl_devices.inference.fitting.step.graph import packed
from ppl_devices.models.pyro.step_shards import ShardChecks
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.results.fit import Stop

_CHECKED_STEPS = 3
_SECONDS_BETWEEN_ALIGNMENTS = 1.0


class Plan(NamedTuple):
    """What to do next: stop, run a graph on each batch's `tensors`, or else take a stock step."""

    stop: Stop | None = None
    compiled: CompiledStep | None = None
    tensors: Sequence[Sequence[Tensor]] = ()


class FitShards:
    """Keeps the ranks on one path. Make it after any restart. Every method is a collective."""

    def __init__(self, state: FitState, tracer: Tracer, checks: ShardChecks, ranks: Ranks) -> None:
        self._state, self._tracer, self._checks, self._ranks = state, tracer, checks, ranks
        self._shared = set(state.parameters)  # those that started from rank 0's
        self._checked, self._aligned_at, self._is_time_to_align = 0, time.monotonic(), False

    def agree(self, make_plan: Callable[[Stop | None], Plan], stop: Stop | None) -> Plan:
        """As much of this rank's plan as every rank can follow."""
        if self._is_time_to_align:
            self._align()
        plan, failure = Plan(), None
        try:
            plan = make_plan(stop)
        except Exception as error:
            failure = error
        failed, interrupted, ended, refused, late, steps, parameters = self._exchange(
            failure is not None,
            plan.stop == "interrupt",
            plan.stop == "batches",
            self._tracer.refusal is not None,
            time.monotonic() - self._aligned_at >= _SECONDS_BETWEEN_ALIGNMENTS,
            len(plan.tensors),
            _crc(plan.compiled and self._names(plan.compiled.state.parameters)),
        )
        self._is_time_to_align = bool(late[0])
        if any(failed):
            self._raise_together(failure)
        if any(interrupted) or any(ended):
            return Plan("interrupt" if any(interrupted) else "batches")
        if len(set(refused)) > 1:
            rank = refused.index(1)
            self._tracer.refuse(f"on rank {rank}, {self._ranks.gather(self._tracer.refusal)[rank]}")
        if min(steps) == 0 or len(set(parameters)) > 1:
            return Plan()
        return plan._replace(tensors=plan.tensors[: min(steps)])

    @contextmanager
    def step(self, batch: Batch) -> Iterator[Gradient]:
        """Gives the mean gradient of a stock step, and checks the update that is made with it."""
        generators = self._state.random_states()
        with ExitStack() as undo:
            gradient = self._own_gradient(batch, undo)
            new = sorted(set(self._names(gradient.parameters)) - self._shared)
            if new and self._start_alike(new):
                undo.close()
                set_random_states(generators)
                gradient = self._own_gradient(batch, undo)
            if is_checked := self._checked < _CHECKED_STEPS or bool(new):
                self._checks.check(gradient.sites, lambda: self._state.call(batch))
            gradient = self._mean(gradient) if self._ranks.size > 1 else gradient
            undo.pop_all()
        with self._ranks.together():
            yield gradient
        if is_checked:
            self._checked += 1
            self._checks.check_update()

    def finish(self, first: Batch | None) -> None:
        self._align()
        if self._checked and first is not None:
            self._checks.confirm(lambda: self._state.call(first))

    def engine(self) -> Engine:
        own = self._tracer.engine()
        kind, reason = self._ranks.from_first((own.kind, own.reason))
        return Engine(kind=kind, device=own.device, reason=reason)

    def _exchange(self, *own: int) -> list[list[int]]:
        """For each of these numbers, every rank's."""
        table = torch.zeros(len(own), self._ranks.size, dtype=torch.int64, device=CPU)
        table[:, self._ranks.rank] = torch.tensor([*map(int, own)], device=CPU)
        return self._ranks.sum(table).tolist()

    def _raise_together(self, failure: Exception | None) -> None:
        with self._ranks.together():
            if failure is not None:
                raise failure

    def _own_gradient(self, batch: Batch, undo: ExitStack) -> Gradient:
        """Raises unless every rank has one, and for the same parameters."""
        gradient = failure = None
        used: dict[str, str] = {}
        try:
            gradient = self._tracer.gradient(batch)
            undo.callback(self._state.discard_gradient)
            used = self._described(gradient.parameters)
        except Exception as error:
            failure = self._checks.explain(error, lambda: self._state.call(batch))
        is_bad = isinstance(failure, BadStep)
        failed, bad, parameters = self._exchange(
            failure is not None and not is_bad, is_bad, _crc(sorted(used.items()))
        )
        if any(failed):
            self._raise_together(None if is_bad else failure)
        if any(bad):
            raise self._bad_step(bad.index(1), failure) from (failure and failure.__cause__)
        if len(set(parameters)) > 1:
            self._ranks.require_same("the parameters that a step uses", used)
        assert gradient is not None
        return gradient

    def _described(self, parameters: Sequence[Tensor]) -> dict[str, str]:
        described = {}
        for name in self._names(parameters):
            each = self._state.parameters[name]
            if each.is_complex() or (each.grad is not None and each.grad.is_sparse):
                raise UnsupportedTypeError(
                    f'With shard_sites, gradients must be dense and real, and that of "{name}" is '
                    "not. Use sparse=False in an embedding, and pairs of real parameters."
                )
            described[name] = f"{dtype_name(each.dtype)} of shape {tuple(each.shape)}"
        return described

    def _bad_step(self, rank: int, own: Exception | None) -> BadStep:
        """That of `rank`, whose parameters all then have, since it may have undone an update."""
        told = (
            (own.what, own.site, own.stepped_back, own.advice) if isinstance(own, BadStep) else None
        )
        what, *rest = self._ranks.gather(told)[rank]
        self._align(rank)
        return BadStep(f"{what} on rank {rank}", *rest)

    def _start_alike(self, names: list[str]) -> bool:
        """Give new parameters rank 0's values. Says whether any rank had others."""
        state = self._state
        with self._ranks.together():
            options = parameters_of(state)
        self._ranks.require_same("the optimiser's arguments", options)
        drawn = {} if self._shared else writable(state.python_state(), drawn_buffers(state.svi))
        self._ranks.require_same("the guide's buffers", {k: x.shape[:] for k, x in drawn.items()})
        self._shared.update(names)
        tensors = [*(state.parameters[x] for x in names), *(drawn[x] for x in sorted(drawn))]
        return any(self._exchange(self._copy_from(0, tensors))[0])

    def _align(self, rank: int = 0) -> None:
        """Equal gradients give equal updates, unless the ranks' hardware rounds differently."""
        self._copy_from(rank, [self._state.parameters[name] for name in sorted(self._shared)])
        self._aligned_at = time.monotonic()

    def _copy_from(self, rank: int, tensors: Sequence[Tensor]) -> bool:
        """Says whether this rank had other values."""
        ranks, changed = self._ranks, False
        for dtype in dict.fromkeys(each.dtype for each in tensors):
            alike = [each for each in tensors if each.dtype is dtype]
            own = torch.cat([each.detach().reshape(-1).to(self._state.device) for each in alike])
            sent = own.clone() if ranks.rank == rank else torch.zeros_like(own)
            received = ranks.sum(sent) if rank else ranks.broadcast(sent)
            if not torch.equal(own, received):
                pieces = received.split([each.numel() for each in alike])
                assign((x, piece.view(x.shape)) for x, piece in zip(alike, pieces, strict=True))
                changed = True
        return changed

    def _mean(self, gradient: Gradient) -> Gradient:
        """Leaves it in the parameters. Any that had a gradient on some rank has one on all."""
        named = {name: self._state.parameters[name] for name in self._names(gradient.parameters)}
        own = [torch.zeros_like(x) if x.grad is None else x.grad for x in named.values()]
        has_gradient = torch.tensor([x.grad is not None for x in named.values()], device=CPU)
        found = [torch.tensor(gradient.loss, dtype=torch.float64, device=CPU), has_gradient, *own]
        dtype = packed([x.new_empty(0, device=CPU) for x in found], range(len(found) - 1)).dtype
        flat = torch.cat([x.reshape(-1).to(dtype).to(self._state.device) for x in found])
        whole = self._ranks.sum(flat).div_(self._ranks.size)
        loss, counts, *pieces = whole.split([x.numel() for x in found])
        if whole.isnan().any() or not loss.isfinite():
            raise BadStep("The sum over the ranks is not finite", None)
        mean = {}
        for (name, each), count, piece in zip(named.items(), counts.tolist(), pieces, strict=True):
            if count:
                mean[name] = piece.view(each.shape).to(each.device, each.dtype)
                each.grad = torch.empty_like(each).copy_(mean[name])
        return gradient._replace(loss=float(loss), mean=mean)

    def _names(self, parameters: Sequence[Tensor]) -> list[str]:
        return sorted(self._state.names_of(parameters))


def _crc(value: object) -> int:
    return zlib.crc32(repr(value).encode())
