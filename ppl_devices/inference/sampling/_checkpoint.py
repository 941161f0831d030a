"""`sample(..., checkpoint=)`: what a run saves as it goes, and how the same call picks it up."""

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor

from ppl_devices.checkpoint.file import Stored
from ppl_devices.checkpoint.folder import Growing
from ppl_devices.checkpoint.objects import decode, encode
from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.errors import warn
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.tolerances import same_start
from ppl_devices.inference.sampling._buffer import Segment
from ppl_devices.inference.sampling.identity import OtherModelError, segment_after
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.nuts.schedule import Settings
from ppl_devices.results.sample import SampleResult

_KIND = "SampleResult"
_BLOCKS_A_SAVE = 3
_MOST_LATENESS = 1.5  # times the interval between saves


class Request(NamedTuple):
    """The checked arguments of `sample`."""

    draws: int
    chains: int
    seed: int | None
    settings: Settings
    sites: tuple[str, ...] | None
    thin: int

    def by_name(self) -> dict[str, object]:
        own = {"draws": self.draws, "chains": self.chains, "seed": self.seed}
        sites = None if self.sites is None else sorted(self.sites)
        return own | {"sites": sites, "thin": self.thin} | self.settings._asdict()


class Beginning(NamedTuple):
    """How a run began. With it, a later process chooses the same engine, or can begin again.

    Checkpoints store these names.
    """

    seed: int
    first: Tensor  # where the model was traced
    points: Tensor
    iterations: int

    def warn_unless_from(self, first: Tensor) -> None:
        if not same_start(self.first, first):
            warn(
                "The run continues from its checkpoint, whose chains started from another init. "
                "For this init to count, delete the folder or give another checkpoint=."
            )


class Saved(NamedTuple):
    """A stored run, and what is left to do of it."""

    run: SampleResult
    rest: Segment
    beginning: Beginning
    is_trusted: bool


def read_saved(restart: Restart, request: Request, runner: Runner) -> Saved | None:
    """The run in the folder, if there is one, once it has proved to be this call's."""
    content = restart.stored(_KIND)
    if content is None:
        return None
    run, facts = decode(Stored(_KIND, content), Placement(CPU)), content["restart"]
    beginning = Beginning(**facts["beginning"])
    chains, count = run.stats["diverging"].shape
    seed = None if request.seed is None else beginning.seed
    state = run.state
    stored = Request(request.draws, chains, seed, state.settings, state.sites, state.thin).by_name()
    for name, value in request.by_name().items():
        if value != stored[name]:
            raise restart.refusal(f"was made with {name}={stored[name]}, not {value}")
    if count > request.draws:
        raise restart.refusal(f"has {count} draws a chain, more than draws={request.draws}")
    try:
        rest = segment_after(run, runner, request.draws - count, expects_all_sites=True)
    except OtherModelError as error:
        raise restart.refusal(f"is not this model's. {error.finding}") from error
    assert rest.earlier is not None
    run = dataclasses.replace(run, stats=rest.earlier.stats)
    return Saved(run, rest, beginning, facts["is_trusted"])


class Checkpoint:
    """Saves one run into its folder, and says how long the chains may go between two saves."""

    def __init__(self, restart: Restart, beginning: Beginning, was_trusted: bool) -> None:
        self._restart, self._beginning, self._was_trusted = restart, beginning, was_trusted
        self.is_due = restart.is_due

    def next_block(self, seconds_a_draw: float, most: int) -> tuple[int, float]:
        """How many draws the next block should have, and after how many seconds it must end.

        It is planned to end in time, as a block that is cut short wastes its faster chains' work.
        """
        every = self._restart.every
        if every < math.inf:
            most = max(1, min(most, int(every / _BLOCKS_A_SAVE / seconds_a_draw)))
        return most, _MOST_LATENESS * every - self._restart.seconds_since_save()

    def save(self, run: SampleResult, is_trusted: bool, *, is_last: bool) -> None:
        content = encode(run).content
        for group in ("samples", "stats"):
            content[group] = {name: Growing(value, 1) for name, value in content[group].items()}
        content["restart"] = {"is_trusted": is_trusted, "beginning": self._beginning._asdict()}
        # The draws of a graph that proved unfaithful are dropped.
        starting_over = self._was_trusted and not is_trusted
        self._restart.save(_KIND, content, starting_over=starting_over, is_last=is_last)
        self._was_trusted = is_trusted
