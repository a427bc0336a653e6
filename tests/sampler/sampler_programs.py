"""Tiny events, and programs as users might write them, for the tests of the sampler."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

import contim_ppl as cp
from contim_ppl import clocks, partners, relations
from contim_ppl.priors import pair_rate, sample_labels, sample_weights

PAPER_MODELS = ["np_pp", "np_hp", "np_hp_c", "constant_background"]
NETWORKS = {
    "directed": {},
    "undirected": {"directed": False},
    "bipartite": {"bipartite": True},
    "presence and gaps": {"presence": {0: (3.2, None), 3: (None, 9.3)}, "gaps": [(5.2, 6.7)]},
}


def tiny_events(size=20, nodes=4, start=0, **network):
    """Events at whole times up to 12, so that clocks have few cells. A third are replies."""
    rng = np.random.default_rng(1)
    sender, time = rng.integers(nodes, size=size), rng.integers(11, size=size)
    receiver = (sender + rng.integers(1, nodes, size)) % nodes
    third = size // 3
    sender[:third], receiver[:third] = receiver[-third:], sender[-third:].copy()
    time[:third] = time[-third:] + rng.integers(1, 3, third)
    labels = range(nodes)
    if network.get("bipartite"):
        sender, receiver = sender % 2, 2 + receiver % (nodes - 2)
        labels = {"senders": [0, 1], "receivers": range(2, nodes)}
    keep = np.ones(size, bool)
    for node, (join, leave) in network.get("presence", {}).items():
        keep &= (sender != node) & (receiver != node) | (time > (join or -1)) & (
            time < (leave or 99)
        )
    for low, high in network.get("gaps", []):
        keep &= (time < low) | (time > high)
    return cp.EdgeEvents(
        sender[keep], receiver[keep], time[keep], start, 12, nodes=labels, **network
    )


def prior_draws(model, events, size, **options):
    """Draws of the latent sites and of the rate, by NumPyro alone."""

    def draw(key):
        trace = handlers.trace(handlers.seed(model, key)).get_trace(events, **options)
        sites = [site for site in trace.values() if site["type"] == "sample"]
        process = next(site["fn"] for site in sites if isinstance(site["fn"], cp.EdgeProcess))
        return {s["name"]: s["value"] for s in sites if not s["is_observed"]}, process.rate

    keys = jax.random.split(jax.random.key(0), size)
    return jax.tree.map(np.asarray, jax.jit(lambda keys: jax.lax.map(draw, keys))(keys))


def every_term(events):
    """Pair and node relations, partner rules, a rhythm, pair groups and learned Gamma shapes."""
    lags, groups = clocks.log_lag(events, 5, max_lag=8), np.arange(events.num_nodes) % 2
    fixed = cp.kernels.Matern(1.0, 0.3)
    rhythm = cp.sample_curve("rhythm", clocks.periodic(events, 4, 4), cp.kernels.Periodic(), mean=1)
    with numpyro.plate("component", 2):
        scale = numpyro.sample("scale", dist.Gamma(2.0, 2.5 / pair_rate(events)))
        f = cp.sample_curve("f", clocks.calendar(events, 5), fixed)
        out, into = sample_weights("out", events, 3.0), sample_weights("into", events, 3.0)
    blocks = numpyro.sample("blocks", dist.Gamma(3.0, 3.0).expand([2, 2]))
    terms = [
        cp.background(scale, f, sender=out, receiver=into, pair=cp.GroupEffect(groups, blocks))
    ]

    with numpyro.plate("node", events.num_nodes):
        both = numpyro.sample("both", dist.Gamma(3.0, 3.0))
        own = numpyro.sample("own", dist.Gamma(3.0, 3.0))
    g = cp.sample_curve("g", lags, fixed)
    within = cp.same_group(groups, numpyro.sample("within", dist.Gamma(3.0, 3.0)))
    repeat = numpyro.sample("repeat", dist.Gamma(2.0, 5.0))
    terms.append(
        cp.excitation(relations.REPEAT, repeat, g, sender=both, receiver=both, pair=within)
    )
    spread = numpyro.sample("spread", dist.Gamma(2.0, 20.0))
    terms.append(cp.excitation(relations.RECEIVER_RECEIVED, spread, g, sender=own, receiver=own))

    rules = [partners.recent(2), partners.active(3), partners.shared(2), partners.anyone()]
    with numpyro.plate("rule", len(rules)):
        stirred = numpyro.sample("stirred", dist.Gamma(2.0, 15.0))
        h = cp.sample_curve("h", lags, fixed)
    terms.append(cp.excitation(relations.SENDER_SENT, stirred, h, sender=own, partners=rules))
    numpyro.sample("events", cp.EdgeProcess(events, terms, rhythm=rhythm), obs=events)


def shared_sites(events):
    """Conjugate: one scale, one kernel and one curve serve several slots."""
    kernel = cp.sample_kernel("shared", cp.kernels.RBF)
    level = numpyro.sample("level", dist.Gamma(2.0, 2.0))
    with numpyro.plate("component", 2):
        g = cp.sample_curve("g", clocks.log_lag(events, 6), kernel, mean=-0.5)
    with numpyro.plate("node", events.num_nodes):
        talk = numpyro.sample("talk", dist.Exponential(1.0))
    terms = [
        cp.background(level * pair_rate(events), sender=talk),
        cp.excitation(relations.REPLY, level * np.array([0.1, 0.4]), g, receiver=talk),
        cp.excitation(relations.REPEAT, np.array([0.3, 0.1]), g),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


def labels_and_more(events):
    """Labelled terms beside an unlabelled one, with uneven label probabilities."""
    lags, fixed = clocks.log_lag(events, 5), cp.kernels.Matern(1.5, 0.3)
    with numpyro.plate("component", 2):
        scale = numpyro.sample("scale", dist.Gamma(2.0, 6 / pair_rate(events)))
        v = numpyro.sample("v", dist.Gamma(1.0, np.array([0.7, 3.0])))
        g = cp.sample_curve("g", lags, fixed)
    labels = sample_labels("z", events, numpyro.sample("rho", dist.Dirichlet(np.array([1.0, 2.0]))))
    repeat = numpyro.sample("repeat", dist.Gamma(2.0, 8.0))
    terms = [
        cp.excitation(relations.REPEAT, repeat, cp.exponential_curve(lags, 0.5)),
        cp.excitation(relations.REPLY, v, g, labelled=True),
        cp.background(scale, labelled=True),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms, labels=labels), obs=events)


def regression(events):
    """Not conjugate: a covariate on log-normal senders, a learned decay, and a factor."""
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    decay = numpyro.sample("decay", dist.LogNormal(-0.5, 0.7))
    with numpyro.plate("node", events.num_nodes):
        noise = numpyro.sample("noise", dist.LogNormal(0.0, 0.5))
        popular = numpyro.sample("popular", dist.Gamma(2.0, 2.0))
    numpyro.factor("penalty", -((slope - decay) ** 2))
    talk = numpyro.deterministic("talk", noise * jnp.exp(slope * np.linspace(-1, 1, len(noise))))
    scale = numpyro.sample("scale", dist.Exponential(1 / pair_rate(events)))
    v = numpyro.sample("v", dist.Beta(2.0, 2.0))
    terms = [
        cp.background(scale, sender=talk, receiver=popular),
        cp.excitation(relations.REPLY, v, cp.exponential_curve(clocks.log_lag(events, 6), decay)),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


def hierarchy(events):
    """Not conjugate: hyperpriors over coupled weights, and a half-normal scale beside a curve."""
    shape = numpyro.sample("shape", dist.Uniform(1.0, 6.0))
    mean = numpyro.sample("mean", dist.LogNormal(0.0, 0.3))
    with numpyro.plate("node", events.num_nodes):
        pi = numpyro.sample("pi", dist.Gamma(shape, shape / mean))
    scale = numpyro.sample("scale", dist.HalfNormal(2 * pair_rate(events)))
    kernel = cp.kernels.RBF(numpyro.sample("amplitude", dist.Gamma(4.0, 3.0)), 0.3)
    f = cp.sample_curve("f", clocks.calendar(events, 6), kernel)
    terms = [cp.background(scale, f, sender=pi, receiver=pi)]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


def covariates(events):
    """Not conjugate: regressions in the priors of two sites, one of which is in two terms."""
    slope = numpyro.sample("slope", dist.Normal(0.0, 0.7))
    shape = numpyro.sample("shape", dist.LogNormal(0.5, 0.5))
    mean = jnp.exp(slope * np.linspace(-1, 1, events.num_nodes))
    with numpyro.plate("node", events.num_nodes):
        talk = numpyro.sample("talk", dist.Gamma(shape, shape / mean))
        popular = numpyro.sample("popular", dist.Gamma(shape, shape))
    ratio = numpyro.sample("ratio", dist.LogNormal(0.0, 0.5))
    within = cp.same_group(np.arange(events.num_nodes) % 2, ratio)
    kernel = cp.exponential_curve(clocks.log_lag(events, 6), 0.5)
    terms = [
        cp.background(0.6 * pair_rate(events), sender=talk, receiver=popular, pair=within),
        cp.excitation(relations.REPLY, 0.3, kernel, sender=talk),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)
