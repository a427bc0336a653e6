"""An ELBO written from the program's trace equals the engine's, which stops where it is flat.

Each variational parameter is free here, those of the marks and the thinned events included.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from dense import expected_log_likelihood
from jax.scipy.special import digamma
from numpyro import handlers
from numpyro.distributions.kl import kl_divergence
from sampler_programs import NETWORKS, every_term, tiny_events

import contim_ppl as cp
from contim_ppl.inference.blocks import sigmoid_gp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.variational.ascent import ascend
from contim_ppl.inference.variational.start import start
from contim_ppl.support.arrays import numerics

slow = pytest.mark.slow
CASES = [
    pytest.param(cp.models.np_pp, "directed", marks=slow),
    pytest.param(cp.models.np_hp, "directed", marks=slow),
    pytest.param(cp.models.np_hp_c, "directed"),
    pytest.param(cp.models.constant_background, "directed", marks=slow),
    pytest.param(every_term, "presence and gaps", marks=slow),
    pytest.param(every_term, "undirected", marks=slow),
]


def unwrapped(fn):
    return unwrapped(fn.base_dist) if isinstance(fn, dist.ExpandedDistribution) else fn


def run(model, events, values):
    """The priors and the process, with the sites at these values."""
    trace = handlers.trace(handlers.substitute(model, values)).get_trace(events)
    priors = {
        name: unwrapped(site["fn"]) for name, site in trace.items() if site["type"] == "sample"
    }
    return priors, next(fn for fn in priors.values() if isinstance(fn, cp.EdgeProcess))


def latent_moments(gp, own):
    basis = gp.kernel.scales()[..., None, :] * gp.kernel.features(gp.clock)
    mean = np.array(gp.level) + (basis * own["mean"][..., None, :]).sum(axis=-1)
    return mean, mean**2 + ((basis @ own["root"].mT) ** 2).sum(axis=-1)


def curve_parts(gp, own):
    """What a sigmoid gives an event's rate and the integral, and its divergence from the prior."""
    (mean, square), tilt = latent_moments(gp, own), own["tilt"]
    mark = jnp.tanh(tilt / 2) / (2 * tilt)
    marks_divergence = jnp.log(jnp.cosh(tilt / 2)) - tilt**2 * mark / 2
    common = -np.log(2) - mark * square / 2 - marks_divergence
    thinned = jnp.exp(own["log_thinned"]) * (common - mean / 2 - own["log_thinned"] + 1)
    diagonal = jnp.diagonal(own["root"], axis1=-2, axis2=-1)
    divergence = ((own["root"] ** 2).sum() + (own["mean"] ** 2 - 1).sum()) / 2 - jnp.log(
        diagonal
    ).sum()
    return jnp.exp(common + mean / 2), 1 - thinned, divergence


def with_curves(process, values, curves):
    """The process with other values in place of each site's sigmoid curve."""

    def swap(curve):
        name = next(
            (n for n in curves if curve and values[n] is getattr(curve, "coefficients", None)), None
        )
        return cp.Curve(curve.clock, curves[name]) if name else curve

    terms = [
        dataclasses.replace(t, slots=t.slots._replace(curve=swap(t.slots.curve)))
        for t in process.terms
    ]
    return cp.EdgeProcess(process.events, terms, rhythm=swap(process.rhythm), labels=process.labels)


def elbo(q, model, events):
    means = {name: jnp.exp(own["log_mean"]) for name, own in q["gamma"].items()}
    shapes = {name: jnp.exp(own["log_shape"]) for name, own in q["gamma"].items()}
    geometric = {n: means[n] * jnp.exp(digamma(shapes[n])) / shapes[n] for n in means}
    others = {name: jnp.exp(log) for name, log in q["point"].items()}
    others |= {name: own["mean"] for name, own in q["curve"].items()}
    others |= {name: jax.nn.softmax(log) for name, log in q["dirichlet"].items()}
    others |= {name: np.zeros(len(events.t), int) for name in q["labels"]}
    priors, at_means = run(model, events, means | others)

    total = sum((priors[n].log_prob(others[n]) + log).sum() for n, log in q["point"].items())
    for name, mean in means.items():
        prior = dist.Gamma(getattr(priors[name], "concentration", 1.0), priors[name].rate)
        total -= kl_divergence(dist.Gamma(shapes[name], shapes[name] / mean), prior).sum()
    parts = {name: curve_parts(priors[name], own) for name, own in q["curve"].items()}
    total -= sum(part[2] for part in parts.values())
    at_logs = with_curves(
        run(model, events, geometric | others)[1], others, {n: p[0] for n, p in parts.items()}
    )
    at_means = with_curves(at_means, others, {name: part[1] for name, part in parts.items()})

    if model is every_term:  # from `log_prob`, which has its own oracle

        def integral(process):
            twice = cp.Curve(process.rhythm.clock, 2 * process.rhythm.values)
            doubled = cp.EdgeProcess(events, process.terms, rhythm=twice)
            return process.log_prob(events) - doubled.log_prob(events) + len(events) * np.log(2)

        return total + at_logs.log_prob(events) + integral(at_logs) - integral(at_means)

    labels = log_probs = None
    for (name, log), logits in zip(q["dirichlet"].items(), q["labels"].values(), strict=True):
        total -= kl_divergence(dist.Dirichlet(jnp.exp(log)), priors[name])
        labels, log_probs = (
            jax.nn.softmax(logits),
            digamma(jnp.exp(log)) - digamma(jnp.exp(log).sum()),
        )
        total -= (labels * jax.nn.log_softmax(logits)).sum()
    logs, rate = jax.tree.map(jnp.log, at_logs.rate.factors), at_means.rate
    return total + expected_log_likelihood(
        events, rate.specs, logs, rate.factors, labels, log_probs
    )


def parameters(engine, state, roots):
    """The engine's variational distribution in the terms of `elbo`."""
    plan, value, labels = engine.plan, engine.sites(state), state.labels
    roots = {
        name: roots[block.name][rows].reshape(*value[name].shape, -1)
        for block in engine.curves
        for name, rows in block.rows.items()
    }
    q = {
        "gamma": {
            n: {"log_mean": np.log(value[n]), "log_shape": np.log(state.weights[n].shape)}
            for n in plan.bindings
        },
        "point": {name: np.log(value[name]) for name in plan.hypers},
        "curve": {name: {"mean": value[name], "root": roots[name]} for name in plan.curves},
        "dirichlet": {plan.label_probs: np.log(labels.concentration)} if plan.labels else {},
        "labels": {plan.labels: np.log(labels.labels)} if plan.labels else {},
    }
    for name, own in q["curve"].items():
        curve = engine.factor_map.curve(name, value)
        mean, square = latent_moments(cp.SparseGP(curve.clock, curve.kernel, curve.mean), own)
        own["tilt"] = np.sqrt(square)
        own["log_thinned"] = -mean / 2 - np.log(2 * np.cosh(own["tilt"] / 2))
    return q


@pytest.mark.parametrize(("model", "network"), CASES)
def test_the_engine_climbs_the_elbo_to_a_stationary_point(model, network, monkeypatch):
    roots, conditional, update = {}, sigmoid_gp.conditional, sigmoid_gp.CurveBlock.update

    def recording(*arguments):  # the state keeps only summaries of the covariance
        mean, roots["latest"] = conditional(*arguments)
        return mean, roots["latest"]

    def naming(self, *arguments):
        state, roots[self.name] = update(self, *arguments), roots["latest"]
        return state

    monkeypatch.setattr(sigmoid_gp, "conditional", recording)
    monkeypatch.setattr(sigmoid_gp.CurveBlock, "update", naming)
    events = tiny_events(40, start=1, **NETWORKS[network])
    with numerics():
        engine = Engine.of(model, events, {})
        compiled = jax.jit(jax.value_and_grad(lambda q: elbo(q, model, events)))

        def independent(q):
            return jax.tree.map(np.array, compiled(q))

        state = start(engine, np.random.default_rng(0))
        state, early, counts = engine.expect(state)
        value, gradient = independent(parameters(engine, state, roots))
        # Here each event's cause is at its best; under labels the engine's is half a sweep old.
        assert -1e-8 < value - early < (1.0 if engine.plan.labels else 1e-8)
        assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) > 0.05

        state, counts, history, converged = ascend(engine, state, 3000, 1e-12)
        assert converged
        for _ in range(6):
            state, last, counts = engine.expect(engine.maximise(state, counts))
            history = np.append(history, last)
        value, gradient = independent(parameters(engine, state, roots))
    assert np.diff(history).min() > -1e-9
    assert last == pytest.approx(value, abs=1e-7)
    for own in gradient["curve"].values():
        own["root"] = np.tril(own["root"])
    for path, leaf in jax.tree.leaves_with_path(gradient):
        # The point estimates move by finite differences, whose error is of this size.
        assert np.abs(leaf).max() < 1e-3, jax.tree_util.keystr(path)
