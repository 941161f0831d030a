"""`fit(shard_sites=)`: the ranks take every step together, with the mean of their gradients.

Each rank counts its own rows once for every rank. So the mean of the ranks' losses has each row
once and every other term once, and no term has to be taken out of Pyro's own losses.
"""

import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from pyro.infer.util import zero_grads
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.core.placement import CPU, dtype_name
from ppl_devices.core.random import set_random_states
from ppl_devices.inference.fitting._batches import Batch, Batches, Call
from ppl_devices.inference.fitting._identity import parameters_of
from ppl_devices.inference.fitting._loop import Loop
from ppl_devices.inference.fitting._state import BadStep, Gradient, StockSteps, assign
from ppl_devices.inference.fitting._tracer import Mean, Tracer
from ppl_devices.inference.fitting.step.compiled import CompiledStep
from ppl_devices.inference.fitting.step.graph import packed
from ppl_devices.models.pyro.step_shards import ShardChecks
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.results.fit import Stop

_CHECKED_STEPS = 3
_SECONDS_BETWEEN_ALIGNMENTS = 1.0


class _Offer(NamedTuple):
    """What one rank can do next. `steps` is 0 unless it has a graph, for these `parameters`."""

    has_failed: int = 0
    is_interrupted: int = 0
    has_no_batch: int = 0
    has_refused: int = 0
    is_time_to_align: int = 0
    steps: int = 0
    parameters: int = 0


class SharedLoop(Loop):
    """The ranks agree before each block or stock step, so that none takes a path alone."""

    def __init__(
        self, stock: StockSteps, tracer: Tracer, batches: Batches, checks: ShardChecks, ranks: Ranks
    ) -> None:
        super().__init__(stock, tracer, batches)
        self._checks, self._ranks = checks, ranks
        self._interrupts.is_polled = True
        self._shared: set[str] = set()  # the parameters that started from rank 0's
        self._checked, self._aligned_at = 0, time.monotonic()

    def resume(self, history: Any, done: int, is_moved: bool) -> None:
        super().resume(history, done, is_moved)
        self._shared = set(self.stock.parameters)

    def engine(self) -> Engine:
        own = super().engine()
        kind, reason = self._ranks.from_first((own.kind, own.reason))
        return Engine(kind=kind, device=own.device, reason=reason)

    def finish(self) -> None:
        self._align()
        if self._checked and (first := self.batches.first) is not None:
            self._checks.confirm(lambda: self.tracer.call(first))

    def _advance(self, most: int) -> Stop | None:
        with self._interrupts.held():
            batch = compiled = failure = None
            count, is_interrupted = 0, self._interrupts.is_waiting
            tensors: list[list[Tensor]] = []
            try:
                batch = self.batches.next()
                compiled = None if batch is None else self._compiled_for(batch)
                start = time.perf_counter()
                if compiled is not None:
                    count, tensors = self._plan(compiled, most)
            except KeyboardInterrupt:
                if batch is not None:
                    raise
                is_interrupted = True
            except Exception as error:
                failure = error
            offers = self._offers(failure, is_interrupted, batch, compiled, count)
            if any(offer.is_interrupted for offer in offers):
                return "interrupt"
            if batch is None or any(offer.has_no_batch for offer in offers):
                return "batches"
            if len({offer.has_refused for offer in offers}) > 1:
                self._refuse_together()
            count = min(offer.steps for offer in offers)
            if compiled is not None and count and len({x.parameters for x in offers}) == 1:
                self._run_block(compiled, count, tensors[:count], start)
            else:
                self._stock_step(lambda: self.tracer.gradient(batch, len(self.losses)))
            if offers[0].is_time_to_align:
                self._align()
                self._watch()
        return None

    def _offers(
        self,
        failure: Exception | None,
        is_interrupted: bool,
        batch: Batch | None,
        compiled: CompiledStep | None,
        count: int,
    ) -> list[_Offer]:
        offer = _Offer(
            has_failed=failure is not None,
            is_interrupted=is_interrupted,
            has_no_batch=batch is None,
            has_refused=self.tracer.refusal is not None,
            is_time_to_align=time.monotonic() - self._aligned_at >= _SECONDS_BETWEEN_ALIGNMENTS,
            steps=count,
            parameters=0 if compiled is None else _crc(self._names(compiled.state.parameters)),
        )
        offers = [_Offer(*row) for row in self._rows(offer)]
        if any(each.has_failed for each in offers):
            self._raise_together(failure)
        return offers

    def _rows(self, own: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, in one exchange."""
        table = torch.zeros(self._ranks.size, len(own), dtype=torch.int64, device=CPU)
        table[self._ranks.rank] = torch.tensor([*map(int, own)], device=CPU)
        return self._ranks.sum(table).tolist()

    def _raise_together(self, failure: Exception | None) -> None:
        with self._ranks.together():
            if failure is not None:
                raise failure

    def _refuse_together(self) -> None:
        reasons = self._ranks.gather(self.tracer.refusal)
        rank = next(rank for rank, reason in enumerate(reasons) if reason is not None)
        self.tracer.refuse(f"on rank {rank}, {reasons[rank]}")

    def _stock_step(self, differentiate: Callable[[], Gradient]) -> None:
        stock = self.stock
        generators, buffers = stock.random_states(), [(x, x.clone()) for x in stock.buffers]
        try:
            gradient = self._agreed_gradient(differentiate)
            new = sorted(set(self._names(gradient.parameters)) - self._shared)
            if new and self._start_alike(new):
                zero_grads(gradient.parameters)
                assign(buffers)
                set_random_states(generators)
                gradient = self._agreed_gradient(differentiate)
            if is_checked := self._checked < _CHECKED_STEPS or bool(new):
                self._checks.check(gradient.sites, self._call)
            mean = self._mean(gradient) if self._ranks.size > 1 else None
        except BaseException:
            zero_grads(stock.parameters.values())
            assign(buffers)
            raise
        with self._ranks.together():
            self._update(gradient, mean)
        if is_checked:
            self._checked += 1
            self._checks.check_update()

    def _call(self) -> Call:
        batch = self.batches.next()
        assert batch is not None
        return self.tracer.call(batch)

    def _agreed_gradient(self, differentiate: Callable[[], Gradient]) -> Gradient:
        """This rank's own, if every rank has one, and for the same parameters."""
        gradient = failure = None
        used: dict[str, str] = {}
        try:
            gradient = differentiate()
            used = self._described(gradient.parameters)
        except Exception as error:
            failure = self._checks.explain(error, self._call)
        is_bad = isinstance(failure, BadStep)
        rows = self._rows([failure is not None and not is_bad, is_bad, _crc(sorted(used.items()))])
        failed, bad, parameters = zip(*rows, strict=True)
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
            each = self.stock.parameters[name]
            if each.is_complex() or (each.grad is not None and each.grad.is_sparse):
                raise UnsupportedTypeError(
                    f'With shard_sites, gradients must be dense and real, and that of "{name}" is '
                    "not. Use sparse=False in an embedding, and pairs of real parameters."
                )
            described[name] = f"{dtype_name(each.dtype)} of shape {tuple(each.shape)}"
        return described

    def _bad_step(self, rank: int, own: Any) -> BadStep:
        """That of `rank`, whose parameters all then have, since it may have undone an update."""
        told = (own.what, own.site, own.stepped_back) if isinstance(own, BadStep) else None
        what, site, stepped_back = self._ranks.gather(told)[rank]
        for name in sorted(self._shared):
            parameter = self.stock.parameters[name]
            value = parameter.detach().clone(memory_format=torch.contiguous_format)
            assign(
                [(parameter, self._ranks.sum(value if self._ranks.rank == rank else value.zero_()))]
            )
        return BadStep(f"{what} on rank {rank}", site, stepped_back)

    def _start_alike(self, names: list[str]) -> bool:
        """Give new parameters rank 0's values. Says whether any rank had others."""
        with self._ranks.together():
            options = parameters_of(self.stock)
        self._ranks.require_same("the optimiser's arguments", options)
        drawn = {} if self._shared else dict(sorted(self.tracer.memory.drawn_buffers().items()))
        self._ranks.require_same("the guide's buffers", {k: x.shape[:] for k, x in drawn.items()})
        self._shared.update(names)
        changed = self._broadcast([*(self.stock.parameters[x] for x in names), *drawn.values()])
        return any(row[0] for row in self._rows([changed]))

    def _align(self) -> None:
        """Equal gradients give equal updates, unless the ranks' hardware rounds differently."""
        self._broadcast([self.stock.parameters[name] for name in sorted(self._shared)])
        self._aligned_at = time.monotonic()

    def _broadcast(self, tensors: Sequence[Tensor]) -> bool:
        changed = False
        for dtype in dict.fromkeys(each.dtype for each in tensors):
            alike = [each for each in tensors if each.dtype is dtype]
            own = torch.cat([each.detach().reshape(-1).to(self.stock.device) for each in alike])
            first = self._ranks.broadcast(own.clone())
            if not torch.equal(own, first):
                pieces = first.split([each.numel() for each in alike])
                assign([(x, piece.view(x.shape)) for x, piece in zip(alike, pieces, strict=True)])
                changed = True
        return changed

    def _mean(self, gradient: Gradient) -> Mean:
        """Leaves it in the parameters. Any that had a gradient on some rank has one on all."""
        named = {name: self.stock.parameters[name] for name in self._names(gradient.parameters)}
        device = self.stock.device
        own = [torch.zeros_like(x) if x.grad is None else x.grad for x in named.values()]
        has_gradient = torch.tensor([x.grad is not None for x in named.values()], device=CPU)
        found = [torch.tensor(gradient.loss, dtype=torch.float64, device=CPU), has_gradient, *own]
        dtype = packed([x.new_empty(0, device=CPU) for x in found], range(len(found) - 1)).dtype
        flat = torch.cat([x.reshape(-1).to(dtype).to(device) for x in found])
        whole = self._ranks.sum(flat).div_(self._ranks.size)
        loss, counts, *pieces = whole.split([x.numel() for x in found])
        if whole.isnan().any() or not loss.isfinite():
            raise BadStep("The sum over the ranks is not finite", None)
        gradients = {}
        for (name, each), count, piece in zip(named.items(), counts.tolist(), pieces, strict=True):
            if count:
                gradients[name] = piece.view(each.shape).to(each.device, each.dtype)
                each.grad = torch.empty_like(each).copy_(gradients[name])
        return Mean(float(loss), gradients)

    def _names(self, parameters: Sequence[Tensor]) -> list[str]:
        names = self.stock.names()
        return sorted(names[id(each)] for each in parameters)


def _crc(value: object) -> int:
    return zlib.crc32(repr(value).encode())
