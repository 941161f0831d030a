"""A mode that has been found, and the Laplace approximation there: standard errors and draws."""

import functools
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.autograd import differentiating, without_autocast
from ppl_devices.core.available import room_on
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.placement import CPU
from ppl_devices.core.threads import one_at_a_time
from ppl_devices.core.tolerances import same_evaluation
from ppl_devices.inference.mode._index import chosen_places
from ppl_devices.inference.mode._integrate import WIDEST_NORMAL, Integrated
from ppl_devices.inference.mode._objective import values_at, with_objective
from ppl_devices.models.density import Density
from ppl_devices.models.model import Model, as_model
from ppl_devices.models.products.hessian import longest_vector, sparse_hessian
from ppl_devices.optimize.determinant import ScaledHessian
from ppl_devices.optimize.gaussian import Gaussian
from ppl_devices.optimize.krylov import BLOCKS_IN_A_SOLVE, NotPositive
from ppl_devices.optimize.objective import Objective, Point
from ppl_devices.optimize.scaling import Probes, equilibrate
from ppl_devices.ranks.collectives import Ranks, join_ranks
from ppl_devices.results.sample import HeldCall, ModelCall, NoState, Origin, SampleResult

T = TypeVar("T")

# Without an index, errors are exact up to this many entries, or entries times coordinates.
_MOST_EXACT_ERRORS, _MOST_EXACT_NUMBERS = 1000, 10_000_000
_DRAWS_FOR_ERRORS = 200
_COLUMNS_WORTH_ASSEMBLY = 8
_MOST_WORKING_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Mode:
    """What a `MapResult` holds of its model. `log_prob` is that of `density` at `position`."""

    density: Density
    position: Tensor
    log_prob: float
    use_differences: bool
    on_kink: tuple[str, ...]
    memory_limit: int | None = None
    integrated: Integrated | None = None

    @property
    def model(self) -> Model | None:
        """`None` if ranks divide the data, so that one rank's rows are not exported as all."""
        density = self.density
        if density.share is not None:
            return None
        return as_model(density.model, density.args, density.kwargs, density.placement)

    def joint_log_prob(self, flat: Tensor) -> float:
        """The log joint density, without the Jacobians that the integrated variables have."""
        density = self.density
        inner = self.integrated.marginal.inner.blocks if self.integrated else ()
        if any(block.constrained for block in inner) and (model := self.model) is not None:
            init = values_at(density, flat)
            density = model.density(jacobian=False, params=True, init=init, hessian=True)
        with torch.no_grad():
            return density.log_prob(flat).item()

    @one_at_a_time
    def standard_errors(self, name: str, index: Any) -> Tensor:
        density = self.density
        with self._working("standard_errors") as ranks:
            flat = self.position.detach().requires_grad_()
            values = values_at(density, flat, deterministic=name not in density.layout.slices)[name]
            places = chosen_places(name, values.shape, index, density.labels)
            ranks.require_same("the errors asked for", {"name": name, "index": places.tolist()})
            most = max(_MOST_EXACT_ERRORS, _MOST_EXACT_NUMBERS // len(flat))
            if index is None and places.size > most:
                warn(
                    f'The standard errors of "{name}" are estimated from {_DRAWS_FOR_ERRORS} '
                    f"draws, to within about 5% each, since it has {places.size} entries. For "
                    f"exact ones, choose entries, as in standard_errors({name!r}, [0, 5])."
                )
                task, count = functools.partial(self._estimated_variances, name), _DRAWS_FOR_ERRORS
            else:
                task, count = functools.partial(_exact_variances, values, places, flat), places.size
            variances = self._with_gaussian(ranks, task, count, f'"{name}"')
        return variances.sqrt().reshape(places.shape)

    @one_at_a_time
    def draw(self, count: int, seed: int | None, engine: Engine) -> SampleResult:
        density = self.density
        with self._working("draw") as ranks:
            ranks.require_same("the arguments of draw", {"n": count, "seed": seed})
            seed = secrets.randbits(63) if seed is None else seed
            task = functools.partial(self._draws, count, seed)
            samples, first = self._with_gaussian(ranks, task, count, "every variable")
            is_whole = density.share is None
            log_density = self.joint_log_prob(first.to(self.position.device)) if is_whole else None
        if self.integrated is not None and (names := self.integrated.poorly_determined()):
            warn(
                f"The data say little about {quoted(names)}: the standard error is over "
                f"{WIDEST_NORMAL} on the log or logit scale, so normal draws there spread much too "
                f"far. Use a prior that vanishes at the boundary, such as Gamma(2, rate), or draw "
                f"from the posterior instead."
            )
        state: Any = NoState("They are from a Laplace approximation; for more, call draw again.")
        call = ModelCall(density.model, density.args, density.kwargs)
        return SampleResult(
            samples=samples,
            stats={"diverging": torch.zeros(1, count, dtype=torch.bool, device=CPU)},
            state=state,
            engine=engine,
            _call=HeldCall(call if is_whole else None),
            _origin=Origin("Laplace", 0, list(density.param_names), log_density),
            _labels=density.labels,
        )

    @contextmanager
    def _working(self, task: str) -> Iterator[Ranks]:
        if self.on_kink:
            raise InvalidValueError(
                f"The maximum is on a kink of the density in {quoted(self.on_kink)}, where it has "
                f"no curvature to give standard errors or draws. Draw from the posterior instead."
            )
        joined = join_ranks(self.position.device, task, alone=self.density.share is None)
        with joined as ranks, differentiating(), without_autocast():
            yield ranks

    def _with_gaussian(
        self, ranks: Ranks, task: Callable[[Gaussian, int], T], columns: int, subject: str
    ) -> T:
        """Runs `task(approximation, columns in a block)` on rank 0. All ranks get its result."""

        def run(objective: Objective) -> T:
            point = objective.at(self.position)
            if not same_evaluation(-point.loss, self.log_prob, self.position.dtype):
                raise InvalidValueError(
                    "The model or its data has changed since this fit. Run find_map again."
                )
            try:
                gaussian = self._gaussian(point, columns)
                return task(gaussian, min(gaussian.precision.width, self._width()))
            except NotPositive:
                raise InvalidValueError(
                    f"The model does not determine {subject}: the log density is level along a "
                    f"direction in which it changes. Give it a proper prior."
                ) from None

        return with_objective(self.density, ranks, run, use_differences=self.use_differences)

    def _gaussian(self, point: Point, columns: int) -> Gaussian:
        position = self.position
        if self.integrated is not None:
            return self.integrated.gaussian()
        assembled = None
        is_plain = self.density.share is None and not self.use_differences
        if is_plain and columns >= _COLUMNS_WORTH_ASSEMBLY:
            point.release()
            leaf = position.detach().requires_grad_()
            (slope,) = torch.autograd.grad(-self.density.log_prob(leaf), leaf, create_graph=True)
            assembled = sparse_hessian(slope, leaf, self._room())

        def by_columns(block: Tensor) -> Tensor:
            return torch.stack([point.curvature(column.contiguous()) for column in block.T], 1)

        diagonal = scale = assembled.diagonal if assembled else None
        if scale is None:
            scale = equilibrate(point.sketch, torch.ones_like(position), Probes(position))
        precision = ScaledHessian(assembled or by_columns, scale, (), position)
        inner = torch.ones_like(position, dtype=torch.bool)
        return Gaussian(
            precision, inner, position.new_zeros(len(position), 0), diagonal is not None
        )

    def _room(self) -> int:
        return int(min(room_on(self.position.device, self.memory_limit).nbytes, 2**62))

    def _width(self) -> int:
        """How many columns fit in half the room. The other half is for the residuals of a draw."""
        longest = longest_vector(self.density.log_prob(self.position.detach().requires_grad_()))
        numbers = (BLOCKS_IN_A_SOLVE + 4) * len(self.position) + longest
        room = min(self._room(), _MOST_WORKING_BYTES) // 2
        return max(room // (numbers * self.position.element_size()), 1)

    def _deviations(
        self, gaussian: Gaussian, width: int, count: int, seed: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator(CPU).manual_seed(seed)
        room = min(self._room(), _MOST_WORKING_BYTES) // 2
        for start in range(0, count, width):
            yield gaussian.deviations(min(width, count - start), generator, room)

    def _draws(
        self, count: int, seed: int, gaussian: Gaussian, width: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The values, and the flat point of the first draw."""
        like = self._values(self.position)
        needed = count * sum(value.nbytes for value in like.values())
        room_on(CPU).require(needed, f"Keeping {count} draws", "Ask for fewer at a time.")
        samples = {k: v.new_empty((1, count, *v.shape), device=CPU) for k, v in like.items()}
        blocks = self._deviations(gaussian, width, count, seed)
        move = self.position.add if self.integrated is None else self.integrated.moved_by
        points = (move(x) for own, shared in blocks for x in (own + shared).T)
        for number, flat in enumerate(points):
            if number == 0:
                first = flat.to(CPU)
            for name, value in self._values(flat).items():
                samples[name][0, number] = value
        return samples, first

    def _values(self, flat: Tensor) -> dict[str, Tensor]:
        density = self.density
        if not density.deterministic_names and not any(
            b.constrained for b in density.layout.blocks
        ):
            return density.layout.split(flat)  # That saves a run of the model.
        with torch.no_grad():
            return density.constrain(flat, deterministic=True)

    def _estimated_variances(self, name: str, gaussian: Gaussian, width: int) -> Tensor:
        """The variances of a whole variable, from draws of its linearisation."""
        layout = self.density.layout
        is_plain = any(block.name == name and not block.constrained for block in layout.blocks)
        length = torch.finfo(self.position.dtype).eps ** 0.25
        centre = self._values(self.position)[name]
        total = torch.zeros_like(centre).reshape(-1)
        for own, shared in self._deviations(gaussian, width, _DRAWS_FOR_ERRORS, seed=0):
            if is_plain:
                total += own.shape[1] * gaussian.coordinate_variances(own)[layout.slices[name]]
                continue
            for deviation in (own + shared).T:
                moved = self._values(self.position + length * deviation)[name]
                total += ((moved - centre) / length).square().reshape(-1)
        return (total / _DRAWS_FOR_ERRORS).to(CPU)


def _exact_variances(
    values: Tensor, places: np.ndarray, flat: Tensor, gaussian: Gaussian, width: int
) -> Tensor:
    """The variances of the entries of `values`, a function of `flat`, at `places`."""
    entries, chosen = values.reshape(-1), places.reshape(-1).tolist()
    found = torch.zeros(len(chosen), dtype=flat.dtype, device=CPU)
    for start in range(0, len(chosen) if values.requires_grad else 0, width):
        gradients = [
            torch.autograd.grad(entries[place], flat, retain_graph=True)[0]
            for place in chosen[start : start + width]
        ]
        found[start : start + width] = gaussian.variances(torch.stack(gradients, 1))
    return found
