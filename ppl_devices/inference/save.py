"""`save`: a stock `MCMC` is stored as a run of ours, which takes its model. All else is direct."""

import sys
from typing import Any

from ppl_devices.checkpoint import objects
from ppl_devices.checkpoint.file import checked_path


def save(obj: Any, path: object) -> None:
    checked_path(path)
    api = sys.modules.get("pyro.infer.mcmc.api")
    if api is not None and isinstance(obj, api.MCMC):
        from ppl_devices.inference._save_mcmc import as_run

        obj = as_run(obj)
    objects.save(obj, path)
