"""Do anonymous users edit less than registered ones? A bipartite network of users and articles.

The data are 1,000 edits of Wikipedia articles, from J. Lerner's eventnet.

    CONTIM_PPL_DATA=folder python examples/wikipedia.py
"""

import os
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import contim_ppl as cp


def model(events, anonymous):
    beta = numpyro.sample("beta", dist.Normal(0.0, 1.0))
    a = numpyro.sample("a", dist.LogNormal(0.0, 1.0))
    with numpyro.plate("node", events.num_nodes):
        activity = numpyro.sample("activity", dist.Gamma(a, a * jnp.exp(-anonymous * beta)))
    appeal = cp.priors.sample_weights("appeal", events)
    scale = numpyro.sample("scale", dist.Exponential(0.5 / cp.priors.pair_rate(events)))
    growth = cp.sample_curve("growth", cp.clocks.calendar(events))
    repeats = numpyro.sample("repeats", cp.priors.offspring_prior(0.5))
    g = cp.priors.sample_lag_curve("g", cp.clocks.log_lag(events))
    terms = [
        cp.background(scale, growth, sender=activity, receiver=appeal),
        cp.excitation(cp.relations.REPEAT, repeats, g),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


path = Path(os.environ.get("CONTIM_PPL_DATA", ".")) / "wiki_hm_events_snippet.csv"
if not path.exists():
    sys.exit(f"Set CONTIM_PPL_DATA to the folder that holds {path.name}.")
events = cp.read_edges(path, "user", "article", unit="ms", bipartite=("user", "article"))
# An anonymous user is listed by network address. Only users with an edit are in the file, so
# the comparison is among those.
anonymous = pd.Series(events.nodes).str.match(r"user:\d+\.\d+\.\d+\.").to_numpy(float)

fit = cp.gibbs(model, events, anonymous=anonymous, num_chains=2)
print(fit.summary())
low, median, high = np.exp(fit.posterior["beta"].quantile([0.05, 0.5, 0.95]).values)
print(
    f"\nAn anonymous user takes up articles at {median:.2f} times a registered user's rate "
    f"(90% interval {low:.2f} to {high:.2f})."
)
