"""Naming the axes of each variable after the plates around its site."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.models.sites import Plate, Site
from ppl_devices.posterior.source import Group

SAMPLE_DIMS = ("chain", "draw")
# ArviZ stacks chains and draws into "sample".
_RESERVED = (*SAMPLE_DIMS, "sample")
_POINTWISE = ("log_likelihood", "log_prior")  # These groups lack the event axes.


class Variable(NamedTuple):
    values: Tensor
    dims: tuple[str, ...]
    masked: bool = False  # a log likelihood that is zero where there is no observation


class _Plated(NamedTuple):
    values: Tensor
    plates: tuple[str | None, ...]  # one for each axis after the leading ones
    padding: tuple[int, ...] = ()  # axes of length one, there only to line plates up
    loops: tuple[Plate, ...] = ()  # the sequential plates around an observed site
    masked: bool = False


def leading_dims(group: str) -> tuple[str, ...]:
    if group in ("observed_data", "constant_data"):
        return ()
    return SAMPLE_DIMS[:1] if group in ("posterior_mean", "posterior_variance") else SAMPLE_DIMS


def name_axes(
    groups: Mapping[str, Group], sites: Mapping[str, Site], dims: Mapping[str, Sequence[str]]
) -> tuple[dict[str, dict[str, Variable]], dict[str, str]]:
    """The variables with their dimensions, and the plates that had to be given another name."""
    plated = {}
    for group, tensors in groups.items():
        known = {} if group in ("sample_stats", "constant_data") else sites
        leading, pointwise = len(leading_dims(group)), group in _POINTWISE
        variables = {
            name: _align(values, leading, _site_of(name, known), pointwise)
            for name, values in tensors.items()
        }
        plated[group] = _stack_loops(variables, leading, sites)

    names = {name for group in plated if group != "constant_data" for name in plated[group]}
    renamed = {
        plate.name: _free_name(plate.name, names)
        for site in sites.values()
        for plate in site.plates
        if plate.name in names or plate.name in _RESERVED
    }
    sizes: dict[str, int] = {}
    result: dict[str, dict[str, Variable]] = {group: {} for group in plated}
    for group, variables in plated.items():
        for name, variable in variables.items():
            foreign = group == "sample_stats" or (group == "constant_data" and name in names)
            given = None if foreign else dims.get(name)
            result[group][name] = _named(name, variable, group, given, renamed, sizes)
    return result, renamed


def _site_of(name: str, sites: Mapping[str, Site]) -> Site | None:
    # A joint likelihood, "a+b", has the plates of either part.
    return sites.get(name) or sites.get(name.partition("+")[0])


def _align(values: Tensor, leading: int, site: Site | None, pointwise: bool) -> _Plated:
    shape = values.shape[leading:]
    if site is None:
        return _Plated(values, (None,) * len(shape))
    plates = {plate.dim: plate for plate in site.plates if plate.dim is not None}

    def plate_at(axis: int, event_dim: int) -> str | None:
        plate = plates.get(axis - len(shape) + event_dim)
        return plate.name if plate and plate.size in (shape[axis], -1) else None

    event_dim = 0 if pointwise else site.event_dim
    if site.kind == "deterministic" and event_dim == len(shape):
        # By default `pyro.deterministic` calls every axis an event axis, even inside a plate.
        event_dim = next(
            count
            for count in range(len(shape) + 1)
            if all(shape[i] == 1 or plate_at(i, count) for i in range(len(shape) - count))
        )
    names = tuple(plate_at(axis, event_dim) for axis in range(len(shape)))
    batch = range(len(shape) - event_dim if plates else 0)
    return _Plated(
        values,
        names,
        tuple(axis for axis in batch if shape[axis] == 1 and names[axis] is None),
        tuple(plate for plate in site.plates if plate.dim is None and site.kind == "observed"),
        pointwise and site.masked and site.kind == "observed",
    )


def _stack_loops(
    variables: dict[str, _Plated], leading: int, taken: Collection[str]
) -> dict[str, _Plated]:
    """Join observations "y_0", "y_1", ... of a sequential plate into "y", as `az.loo` needs."""
    families: dict[tuple[str, str], dict[int, str]] = {}
    for name, variable in variables.items():
        if variable.loops:
            loop = variable.loops[-1]
            index = (loop.step - 1) % loop.size
            parts = [_without_index(part, index) for part in name.split("+")]
            if all(parts):
                families.setdefault(("+".join(parts), loop.name), {})[index] = name
    result = dict(variables)
    for (stem, plate), members in families.items():
        parts_found = [variables[members[index]] for index in sorted(members)]
        first = parts_found[0]
        alike = len({(part.values.shape, part.plates) for part in parts_found}) == 1
        if alike and len(members) == first.loops[-1].size and stem not in {*result, *taken}:
            for name in members.values():
                del result[name]
            result[stem] = _Plated(
                torch.stack([part.values.cpu() for part in parts_found], leading),
                (plate, *first.plates),
                tuple(axis + 1 for axis in first.padding),
                first.loops[:-1],
                any(part.masked for part in parts_found),
            )
    return result if result.keys() == variables.keys() else _stack_loops(result, leading, taken)


def _without_index(name: str, index: int) -> str:
    """`name` without its last mention of `index`; empty if it has none."""
    mentions = [
        m for m in re.finditer(r"\[(\d+)\]|[_.\- ]?(\d+)", name) if int(m[1] or m[2]) == index
    ]
    return name[: mentions[-1].start()] + name[mentions[-1].end() :] if mentions else ""


def _free_name(name: str, taken: Collection[str]) -> str:
    name += "_dim"
    return _free_name(name, taken) if name in taken else name


def _named(
    name: str,
    variable: _Plated,
    group: str,
    given: Sequence[str] | None,
    renamed: Mapping[str, str],
    sizes: dict[str, int],
) -> Variable:
    leading = leading_dims(group)
    values, plates, padding = variable.values, variable.plates, variable.padding
    shape = values.shape[len(leading) :]
    given = list(given or ())
    if given and group not in _POINTWISE and len(given) > len(shape):
        raise InvalidValueError(
            f'dims names {len(given)} axes of "{name}" ({quoted(given)}), but in {group} it has '
            f"shape {tuple(shape)}. Name its own axes only, without chain and draw."
        )
    if given and not any(plates):
        # Without a model, only the caller's dims can show what `Predictive` has padded.
        padding = tuple(i for i in range(len(shape) - len(given)) if shape[: i + 1].numel() == 1)
    kept = [axis for axis in range(len(shape)) if axis not in padding or len(given) >= len(shape)]
    names = []
    for position, axis in enumerate(kept):
        plate = plates[axis]
        if position < len(given):
            names.append(given[position])
        # Plates without a size can share a name and differ in length.
        elif plate is not None and sizes.setdefault(plate, shape[axis]) == shape[axis]:
            names.append(renamed.get(plate, plate))
        else:
            names.append(f"{name}_dim_{position}")
    values = values.reshape((*values.shape[: len(leading)], *(shape[axis] for axis in kept)))
    return Variable(values, (*leading, *names), variable.masked)
