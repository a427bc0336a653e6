"""Quick fits of hand-written programs to one tiny network."""

import jax
import numpyro
import numpyro.distributions as dist
from networks import tiny_network

import contim_ppl as cp

EVENTS = tiny_network(size=60, nodes=5)
GAMMA = dist.Gamma(2.0, 2.0)


def observe(events, *terms, process=cp.EdgeProcess):
    numpyro.sample("events", process(events, terms), obs=events)


def fit(model, events=EVENTS, **options):
    return cp.vi(model, events, progress_bar=False, **options)


def sample(model, events=EVENTS, **options):
    settings = {"num_chains": 1, "num_warmup": 200, "num_samples": 1000, "progress_bar": False}
    return cp.gibbs(model, events, **settings | options)


def by_nuts(model):
    kernel = numpyro.infer.NUTS(model)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=20, num_samples=4, progress_bar=False)
    mcmc.run(jax.random.key(0), EVENTS)
    return mcmc
