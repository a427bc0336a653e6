"""Does gender change who starts a conversation, and who answers? Covariates on the nodes.

The data are four weeks of text messages among students in Copenhagen (Sapiezynski et al., 2019).
Here a conversation ends after a day of silence. The effect on starting depends on that choice.

    CONTIM_PPL_DATA=folder python examples/copenhagen.py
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


def model(events, x):
    starting_beta = numpyro.sample("starting_beta", dist.Normal().expand([x.shape[1]]))
    answering_beta = numpyro.sample("answering_beta", dist.Normal().expand([x.shape[1]]))
    # Replies are many, so their coefficients mix best in the prior mean of the weights.
    a = numpyro.sample("a", dist.LogNormal(0.0, 1.0))
    with numpyro.plate("node", events.num_nodes):
        answering = numpyro.sample("answering", dist.Gamma(a, a * jnp.exp(-x @ answering_beta)))
    # A student starts only a few conversations, and then a multiplier mixes better.
    starting = cp.priors.sample_weights("starting", events) * jnp.exp(x @ starting_beta)
    scale = numpyro.sample("scale", dist.Exponential(1 / cp.priors.pair_rate(events)))
    receiver = cp.priors.sample_weights("popularity", events)
    replies = numpyro.sample("replies", cp.priors.offspring_prior(0.5))
    repeats = numpyro.sample("repeats", cp.priors.offspring_prior(0.3))
    lags = cp.clocks.log_lag(events, 24, max_lag="1 day")
    g, h = cp.priors.sample_lag_curve("g", lags), cp.priors.sample_lag_curve("h", lags)
    terms = [
        cp.background(scale, sender=starting, receiver=receiver),
        cp.excitation(cp.relations.REPLY, replies, g, sender=answering),
        cp.excitation(cp.relations.REPEAT, repeats, h),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


folder = Path(os.environ.get("CONTIM_PPL_DATA", "."))
path = folder / "copenhagen_sms.csv"
if not path.exists():
    sys.exit(f"Set CONTIM_PPL_DATA to the folder that holds {path.name} and the genders.")
events = cp.read_edges(path, unit="s")
female = pd.read_csv(folder / "copenhagen_genders.csv", index_col=0)["female"].reindex(events.nodes)
# A centred covariate leaves the level to the scales. An unrecorded gender counts as the average.
x = events.node_values((female - female.mean()).fillna(0).to_frame())

fit = cp.gibbs(model, events, x=x, num_chains=2)
print(fit.summary(), end="\n\n")
for name in ("starting", "answering"):
    low, median, high = np.exp(np.quantile(fit.posterior[f"{name}_beta"], [0.05, 0.5, 0.95]))
    print(f"Women's rate of {name} over men's: {median:.2f} (90% interval {low:.2f} to {high:.2f})")
