"""Divide the rows of a regression among processes, and then the chains of a sampler.

It gives the same mode however many processes there are, and also runs under plain `python`.

    torchrun --nproc-per-node 2 examples/sharded.py
"""

import os

import pyro
import pyro.distributions as dist
import torch

from ppl_devices import DevicePolicy
from problems import posteriors, sparse

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
policy = DevicePolicy("auto")  # Each rank gets its own device.


def spam_filter(words, spam):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(words.shape[1]), 1.0).to_event(1))
    with pyro.plate("message", len(spam)):
        pyro.sample("spam", dist.Bernoulli(logits=words @ beta), obs=spam)


# Each rank passes its own rows. With large data, it would also read only those.
words, spam = (whole[rank::ranks] for whole in sparse.sms_spam())
rows = policy.tensor(words), policy.tensor(spam.astype(float))
best = policy.find_map(spam_filter, rows, shard_sites=["spam"])

# Each rank has all the data and some of the chains. All get the whole run.
model, data, _ = posteriors.load("kid_score")
run = policy.sample(model, data, chains=4, seed=0, shard_chains=True)

if rank == 0:
    print(f"Log density at the mode: {best.logp:.4f}, with {len(spam):,} rows on this rank")
    print(run)
