"""`sample(..., checkpoint=)`: what a run saves as it goes, and how the same call picks it up."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.checkpoint.file import Stored
from ppl_devices.checkpoint.folder import Growing
from ppl_devices.checkpoint.objects import decode, encode
from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.inference.sampling._run import Earlier, Leg
from ppl_devices.inference.sampling._team import Team
from ppl_devices.inference.sampling.identity import changed_sites, restored
from ppl_devices.nuts.schedule import Settings
from ppl_devices.results.sample import SampleResult

_KIND = "SampleResult"


class Request(NamedTuple):
    """The checked arguments of `sample`."""

    draws: int
    chains: int
    seed: int | None
    settings: Settings

    def by_name(self) -> dict[str, Any]:
        own = {"draws": self.draws, "chains": self.chains, "seed": self.seed}
        return own | self.settings._asdict()


class Beginning(NamedTuple):
    """How a run began. With it, a later process chooses the same engine, or can begin again."""

    seed: int
    first: Tensor  # where the model was traced
    points: Tensor
    iterations: int

    def warn_unless_from(self, first: Tensor) -> None:
        if not torch.allclose(self.first.to(first.dtype), first, rtol=1e-3, atol=1e-3):
            warn(
                "The run continues from its checkpoint, whose chains started from another init. "
                "For this init to count, delete the folder or give another checkpoint=."
            )


class Found(NamedTuple):
    run: SampleResult
    beginning: Beginning
    leg: Leg
    is_trusted: bool


class Saver:
    """Set `beginning` before the first `save`."""

    beginning: Beginning

    def __init__(self, restart: Restart, team: Team) -> None:
        self.restart, self._team, self._was_trusted = restart, team, True

    def read(self, request: Request) -> Found | None:
        """What is left to do of the stored run, once that has proved to be this call's."""
        content = self.restart.stored(_KIND)
        if content is None:
            return None
        run, facts = decode(Stored(_KIND, content), Placement(CPU)), content["restart"]
        beginning = Beginning(**facts["beginning"])
        chains, count = run.stats["diverging"].shape
        seed = None if request.seed is None else beginning.seed
        stored = Request(request.draws, chains, seed, run.state.settings).by_name()
        for name, value in request.by_name().items():
            if value != stored[name]:
                raise self.restart.refusal(f"was made with {name}={stored[name]}, not {value}")
        if count > request.draws:
            raise self.restart.refusal(
                f"has {count} draws a chain, more than draws={request.draws}"
            )
        try:
            state = restored(run, self._team.model)
        except InvalidValueError as error:
            found = str(error).partition(". Resume")[0]
            raise self.restart.refusal(f"is not this model's. {found}") from error
        if changed := changed_sites(run, state, self._team.model):
            warn(
                f"The checkpoint has no values or other values for {quoted(changed)}. Its draws "
                f"keep the sites and values that they were saved with. Compute these from the "
                f"latent sites with policy.predict, or delete the folder to start afresh."
            )
        self._was_trusted = facts["is_trusted"]
        earlier = Earlier(run.samples, run.stats, facts["saturations"])
        leg = Leg(self._team.own(state), request.settings, request.draws - count, earlier)
        return Found(run, beginning, leg, self._was_trusted)

    def save(self, run: SampleResult, saturations: int, *, is_last: bool) -> None:
        if not self.restart.saves:
            return
        content, is_trusted = encode(run).content, self._team.is_trusted
        for group in ("samples", "stats"):
            content[group] = {name: Growing(value, 1) for name, value in content[group].items()}
        facts = {"saturations": saturations, "is_trusted": is_trusted}
        content["restart"] = facts | {"beginning": self.beginning._asdict()}
        # The draws of a graph that proved unfaithful are dropped.
        starting_over = self._was_trusted and not is_trusted
        self.restart.save(_KIND, content, starting_over=starting_over, is_last=is_last)
        self._was_trusted = is_trusted
