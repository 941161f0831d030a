"""`policy.fit` beside stock SVI, `JitTrace_ELBO` and NumPyro's `svi.run`, on one thread.

    python benchmarks/svi.py [--models eight_schools radon vae] [--device cpu] [--full]

Each contender runs in a fresh process, with Adam at a rate of 0.01 and one particle. Times are from
call to result, after the imports. Pyro's own losses take the same time for every step, so their
10,000 steps are worked out from a few hundred unless `--full` is given.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from harness import in_new_process, installed, print_hardware, print_table, seconds

STEPS = 10_000
VAE_STEPS = 1_500
RATE = 0.01
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}
PIXELS, HIDDEN, LATENT, BATCH = 784, 64, 8, 64


def steps_of(name: str) -> int:
    return VAE_STEPS if name == "vae" else STEPS


def autoencoder() -> tuple[Any, Any, list[Any]]:
    """784-64-8, with batches of 64 random binary images."""
    import pyro
    import pyro.distributions as dist
    import torch
    from torch import nn

    encoder = nn.Sequential(nn.Linear(PIXELS, HIDDEN), nn.Softplus(), nn.Linear(HIDDEN, 2 * LATENT))
    decoder = nn.Sequential(nn.Linear(LATENT, HIDDEN), nn.Softplus(), nn.Linear(HIDDEN, PIXELS))

    def model(x):
        pyro.module("decoder", decoder)
        with pyro.plate("image", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(LATENT), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x):
        pyro.module("encoder", encoder)
        loc, log_scale = encoder(x).chunk(2, dim=-1)
        with pyro.plate("image", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

    logits = torch.randn(32 * BATCH, 4) @ torch.randn(4, PIXELS)
    return model, guide, [(x,) for x in logits.sigmoid().bernoulli().split(BATCH)]


def pyro_problem(name: str) -> tuple[Any, Any, list[Any], Any]:
    """The model, the guide, the arguments of successive steps, and an optimiser."""
    import pyro
    import torch
    from pyro.infer.autoguide import AutoNormal

    from problems.posteriors import load

    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first one imports for seconds.
    optim = pyro.optim.Adam({"lr": RATE / 10 if name == "vae" else RATE})
    if name == "vae":
        return *autoencoder(), optim
    model, args, _ = load(name)
    return model, AutoNormal(model), [args], optim


def run_ours(name: str, device: str, _: bool) -> dict[str, Any]:
    import ppl_devices.inference.fitting.fit  # noqa: F401
    from ppl_devices import DevicePolicy

    results = []

    def timed(steps: int) -> float:
        model, guide, calls, optim = pyro_problem(name)
        data = {"batches": calls} if name == "vae" else {"args": calls[0]}
        options = {"steps": steps, "optim": optim, "seed": 0, "progress": False, **data}
        return seconds(lambda: results.append(DevicePolicy(device).fit(model, guide, **options)))

    steps = steps_of(name)
    total = timed(steps)
    # The autoencoder's step keeps its share of recording and compiling.
    step = total / steps if name == "vae" else (timed(6 * steps) - timed(steps)) / (5 * steps)
    loss = float(results[0].losses[-500:].mean())
    return {"total": total, "step": step, "loss": loss, "engine": results[0].engine.kind}


def pyro_runner(loss_name: str) -> Callable[[str, str, bool], dict[str, Any]]:
    def run(name: str, device: str, full: bool) -> dict[str, Any]:
        from pyro import infer

        from ppl_devices import DevicePolicy

        model, guide, calls, optim = pyro_problem(name)
        svi = infer.SVI(model, guide, optim, getattr(infer, loss_name)(ignore_jit_warnings=True))
        if device != "cpu":
            svi = DevicePolicy(device).move(svi)

        def timed(count: int) -> float:
            return seconds(lambda: [svi.step(*calls[i % len(calls)]) for i in range(count)])

        start, rest = timed(20), steps_of(name) - 20
        step = timed(rest) / rest if full else min(timed(100) for _ in range(3)) / 100
        return {"total": start + rest * step, "step": step}

    return run


def run_numpyro(name: str, *_: Any) -> dict[str, Any]:
    import jax
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO
    from numpyro.infer.autoguide import AutoNormal

    import nuts_numpyro
    from problems.posteriors import load

    model, args = getattr(nuts_numpyro, name), [x.numpy() for x in load(name).args]
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(RATE), Trace_ELBO())
    results = []

    def run() -> None:
        result = svi.run(jax.random.PRNGKey(0), STEPS, *args, progress_bar=False)
        results.append(jax.block_until_ready(result))

    total = seconds(run)
    # `svi.run` compiles in every call, so its step is timed in a scan that is already compiled.
    scan = jax.jit(
        lambda state: jax.lax.scan(lambda s, _: svi.update(s, *args), state, None, STEPS)
    )
    times = [seconds(lambda: jax.block_until_ready(scan(results[0].state))) for _ in range(3)]
    return {
        "total": total,
        "step": min(times) / STEPS,
        "loss": float(results[0].losses[-500:].mean()),
    }


RUNNERS = {
    "fit": run_ours,
    "Trace_ELBO": pyro_runner("Trace_ELBO"),
    "JitTrace_ELBO": pyro_runner("JitTrace_ELBO"),
    "NumPyro": run_numpyro,
}


def compare(name: str, device: str, full: bool) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as cache:
        env = {**ONE_THREAD, "PPL_DEVICES_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        contenders = {"fit, empty cache": "fit", "fit, warm cache": "fit"}
        contenders |= {each: each for each in list(RUNNERS)[1 : 3 if name == "vae" else None]}
        if "NumPyro" in contenders and not installed(["numpyro"]):
            del contenders["NumPyro"]
        found = {}
        for label, runner in contenders.items():
            found[label] = in_new_process(
                __file__, "--work", runner, name, device, int(full), env=env
            )
            print(name, label, found[label], file=sys.stderr, flush=True)
    ours = found["fit, warm cache"]
    return [
        [
            f"{name}, {steps_of(name):,} steps",
            label + (f" ({run['engine']})" if "engine" in run else ""),
            f"{run['step'] * 1e6:,.1f}",
            f"{run['step'] / ours['step']:,.1f}",
            f"{run['total']:.2f}",
            f"{run['total'] / ours['total']:.1f}",
            f"{run['loss']:.1f}" if "loss" in run else "",
        ]
        for label, run in found.items()
    ]


def main() -> None:
    if sys.argv[1:2] == ["--work"]:
        runner, name, device, full = sys.argv[2:]
        print(json.dumps(RUNNERS[runner](name, device, bool(int(full)))))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["eight_schools", "radon", "vae"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()
    print_hardware(options.device)
    rows = [row for name in options.models for row in compare(name, options.device, options.full)]
    header = ["problem", "run by", "us a step", "over fit", "seconds", "over fit", "final loss"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
