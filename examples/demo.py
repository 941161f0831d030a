"""The three jobs on real data, on the best device present: `make demo`."""

import argparse
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import pymc as pm
import pyro
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from pyro.optim import AdagradRMSProp

from ppl_devices import DevicePolicy, to_arviz
from problems import posteriors, sparse

SHOWN = ["mu", "beta", "tau", "sigma"]


def radon_posterior(policy: DevicePolicy, steps: int, draws: int):
    """The model knows nothing of devices, and its data stays on the CPU."""
    model, data, _ = posteriors.load("radon")
    svi = policy.move(SVI(model, AutoDelta(model), AdagradRMSProp({}), Trace_ELBO()))
    for _ in range(steps):
        loss = svi.step(*data)
    mode = svi.guide.median()
    print(f"MAP by SVI: loss {loss:.1f},", ", ".join(f"{n} {mode[n].item():.3f}" for n in SHOWN))

    run = policy.sample(model, data, init=mode, warmup=draws, draws=draws, seed=0)
    print(f"NUTS: 4 chains of {draws} draws, {run.engine}")
    return to_arviz(run)


def spam_filter(policy: DevicePolicy) -> None:
    counts, spam = sparse.sms_spam()
    with pm.Model() as model:
        words = policy.sparse(counts)
        intercept = pm.Normal("intercept", sigma=5)
        beta = pm.Normal("beta", shape=words.shape[1])
        pm.Bernoulli("spam", logit_p=intercept + words @ beta, observed=spam)
    best = policy.find_map(model, progress=False)
    logit = best.values["intercept"].item() + counts @ best.values["beta"].numpy()
    print(f"{counts.shape[0]:,} messages x {counts.shape[1]:,} words, {best.engine}")
    print(best.message)
    print(f"Training accuracy: {((logit > 0) == spam).mean():.1%}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args(arguments)
    policy = DevicePolicy(options.device)
    pyro.set_rng_seed(0)
    print(f"Running on {policy.device}\n\nRadon in 919 Minnesota houses")

    posterior = radon_posterior(policy, options.steps, options.draws)
    print(az.summary(posterior, var_names=SHOWN))
    options.output.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    with plt.rc_context({"figure.constrained_layout.use": True}):
        az.plot_trace(posterior, var_names=SHOWN)
    plt.savefig(plot := options.output / "radon_trace.png")
    print(f"Trace plot saved to {plot}\n\nSpam among text messages")
    spam_filter(policy)


if __name__ == "__main__":
    main()
