"""`gibbs` against NUTS and against enumeration, on means and standard deviations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import expected_log_likelihood
from invariance import LIMIT
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from sampler_programs import (
    NETWORKS,
    covariates,
    every_term,
    hierarchy,
    prior_draws,
    regression,
    shared_sites,
    tiny_events,
)
from scipy.special import logsumexp

import contim_ppl as cp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.support.arrays import numerics

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::contim_ppl.ConvergenceWarning")]


def mean_and_error(draws):
    """Of draws with the axes chain and draw first. The error is the Monte Carlo standard error."""
    size = np.minimum(effective_sample_size(draws), 1.5 * np.prod(draws.shape[:2]))
    return draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)) / np.sqrt(np.abs(size))


def summaries(fit):
    """Sites summed over interchangeable components. Cube roots give positive ones light tails."""
    axes = {name: axis for family in fit.families for name, axis in family.axes.items()}
    found = {}
    for name, site in fit.sites.items():
        draws = np.cbrt(site.data) if (site.data > 0).all() else site.data
        found[name] = draws.sum(axis=axes[name]) if name in axes else draws
    endings = "_rate", "_kernel", "whole_branching_ratio"
    curves = [name for name in fit.derived if name.endswith(endings)]
    return found | {name: np.cbrt(fit.derived[name].data) for name in curves}


@pytest.mark.parametrize(
    ("model", "network", "options"),
    [
        (cp.models.np_pp, "directed", {"components": 2}),
        (cp.models.np_hp, "directed", {"components": 1}),
        (shared_sites, "directed", {}),
        (regression, "presence and gaps", {}),
        (covariates, "directed", {}),
        (hierarchy, "undirected", {}),
        (every_term, "presence and gaps", {}),
    ],
)
def test_gibbs_agrees_with_nuts(model, network, options, x64):
    events = tiny_events(50, **NETWORKS[network])
    nuts = MCMC(
        NUTS(model, target_accept_prob=0.9), num_warmup=400, num_samples=2500, progress_bar=False
    )
    nuts.run(jax.random.key(0), events, **options)
    settings = {"num_chains": 1, "num_warmup": 200, "num_samples": 3500, "progress_bar": False}
    ours, theirs = (
        summaries(cp.gibbs(model, events, **settings, **options)),
        summaries(cp.to_fit(nuts)),
    )
    assert ours.keys() == theirs.keys()
    for name, draws in ours.items():
        centre, spread = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
        for power in (1, 2):
            both = [mean_and_error(((x - centre) / spread) ** power) for x in (draws, theirs[name])]
            error = np.hypot(both[0][1], both[1][1])
            assert (error < 0.15 * power).all(), f"{name} has too few effective draws to tell"
            # One more error is allowed, since the errors are themselves estimates.
            assert (np.abs(both[0][0] - both[1][0]) < (LIMIT + 1) * error).all(), (name, power)


def replies():
    """Seven events, the first of them history, with quick replies, slow ones and none."""
    return cp.EdgeEvents(
        [0, 1, 0, 1, 2, 0, 1], [1, 0, 1, 0, 0, 2, 2], [0, 2, 3, 4, 4, 9, 10], 1, 12
    )


def enumerated(events, rates):
    """Every labelling, and its log joint with the events under each draw of the rate."""
    labellings = np.array(list(itertools.product(range(2), repeat=len(events.t))))

    def log_joint(rate, labels):
        logs = jax.tree.map(jnp.log, (rate.factors, rate.label_probs))
        return expected_log_likelihood(events, rate.specs, logs[0], rate.factors, labels, logs[1])

    everywhere = jax.vmap(log_joint, (None, 0))
    run = jax.jit(
        lambda rates: jax.lax.map(lambda rate: everywhere(rate, np.eye(2)[labellings]), rates)
    )
    return labellings, np.asarray(run(rates))


@pytest.mark.parametrize("model", [cp.models.np_hp_c, cp.models.constant_background])
def test_a_clustered_model_agrees_with_enumeration(model):
    """Labels are enumerated, and the other sites are weighted draws of their prior."""
    events, rng, size = replies(), np.random.default_rng(0), 2500
    with numerics():
        engine = Engine.of(model, events, {"components": 2})
        draws, rates = prior_draws(model, events, 60_000, components=2)
        labellings, log_joint = enumerated(events, rates)
        chain, states = Chain(engine, rng, 100), []
        for _ in range(100 + size):
            chain.step()
            states.append(chain.state)
        joint, states = np.exp(log_joint - logsumexp(log_joint)), states[100:]
        best = joint.sum(axis=1).argmax()
        fixed, given_best = engine.state_at({n: x[best] for n, x in draws.items()}), []
        for _ in range(size // 2):
            fixed = engine.allocate(fixed, rng).state
            given_best.append(fixed.labels.labels.argmax(axis=1))

    def features(labels):
        first, second = np.triu_indices(labels.shape[1], 1)
        return np.hstack([labels, labels[:, first] == labels[:, second]]) * 1.0

    mean, error = mean_and_error(features(np.array(given_best))[None])
    exact = joint[best] @ features(labellings) / joint[best].sum()
    assert (np.abs(mean - exact) < LIMIT * np.nan_to_num(error) + 10 / size).all()

    weights = joint.sum(axis=1)
    assert 1 / (weights**2).sum() > 500
    labels = np.array([state.labels.labels.argmax(axis=1) for state in states])
    compared = {
        "labels": (features(labels), joint @ features(labellings) / (weights[:, None] + 1e-300))
    }
    for name in draws.keys() - {engine.plan.labels}:
        own = np.cbrt([engine.sites(state)[name] for state in states]), np.cbrt(draws[name])
        compared[name] = [
            np.hstack([x.reshape(len(x), -1) ** power for power in (1, 2)]) for x in own
        ]
    for name, (sampled, weighted) in compared.items():
        (mean, error), exact = mean_and_error(sampled[None]), weights @ weighted
        error = np.hypot(error, np.sqrt(weights**2 @ (weighted - exact) ** 2))
        assert (np.abs(mean - exact) < (LIMIT + 1) * error).all(), name
