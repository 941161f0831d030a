"""The three jobs on real data, on the best device present: `make demo`."""

import argparse
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pyro
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from pyro.optim import AdagradRMSProp

from ppl_devices import DevicePolicy, to_arviz
from problems import posteriors, sparse

SHOWN = ["mu", "beta", "tau", "sigma"]


def radon(policy: DevicePolicy, steps: int, draws: int, plot: Path) -> None:
    """The model knows nothing of devices, and its data stays on the CPU."""
    model, data, _ = posteriors.load("radon")
    svi = policy.move(SVI(model, AutoDelta(model), AdagradRMSProp({}), Trace_ELBO()))
    losses = [svi.step(*data) for _ in range(steps)]
    # A joint mode is a good place to start, but a bad estimate of a group scale such as tau.
    print(f"A start for NUTS, by Pyro's own SVI: loss {losses[0]:.0f} to {losses[-1]:.0f}")

    options = {"warmup": draws, "draws": draws, "seed": 0, "progress": False}
    run = policy.sample(model, data, init=svi.guide, **options)
    print(f"NUTS: 4 chains of {draws} draws, {run.engine}")
    best = policy.find_map(model, data, integrate="z", progress=False)
    print("Laplace: the mode with the county effects integrated out, and its standard error\n")

    result = to_arviz(run)
    table = az.summary(result, var_names=SHOWN, round_to=3)[["mean", "sd", "ess_bulk", "r_hat"]]
    table["laplace"] = [best.values[name].item() for name in table.index]
    table["se"] = [best.standard_errors(name).item() for name in table.index]
    print(table.round(3).astype({"ess_bulk": int}))

    plt.switch_backend("agg")
    with plt.rc_context({"figure.constrained_layout.use": True}):
        az.plot_trace(result, var_names=SHOWN)
    plt.savefig(plot)
    print(f"\nTrace plot saved to {plot}")


def spam_filter(policy: DevicePolicy) -> None:
    counts, spam = sparse.sms_spam()
    held_out = np.arange(len(spam)) % 5 == 0
    with pm.Model() as model:
        words = policy.sparse(counts[~held_out])
        beta = pm.Normal("beta", shape=words.shape[1])
        logit = pm.Deterministic("logit", pm.Normal("intercept", sigma=5) + words @ beta)
        pm.Bernoulli("spam", logit_p=logit, observed=spam[~held_out])
    best = policy.find_map(model, progress=False)
    print(f"{words.shape[0]:,} messages x {words.shape[1]:,} words and pairs, kept sparse")
    print(best.message)

    words.set_value(counts[held_out])
    flagged = policy.predict(model, best, sites="logit", reduce="mean")["logit"].numpy() > 0
    is_spam = spam[held_out] == 1
    print(
        f"Held-out accuracy: {np.mean(flagged == is_spam):.1%} on {len(is_spam):,} messages "
        f"(flagging none gives {np.mean(~is_spam):.1%})\n"
        f"It catches {flagged[is_spam].sum()} of {is_spam.sum()} spam messages, "
        f"and flags {flagged[~is_spam].sum()} of the others"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    policy = DevicePolicy(options.device)
    pyro.set_rng_seed(0)

    print(f"Running on {policy.device}\n\nRadon in 919 Minnesota houses")
    radon(policy, options.steps, options.draws, options.output / "radon_trace.png")
    print("\nSpam among text messages")
    spam_filter(policy)


if __name__ == "__main__":
    main()
