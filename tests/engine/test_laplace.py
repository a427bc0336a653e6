"""The Laplace approximation behind the intervals of `vi`, against dense computations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import every_term, tiny_network

import contim_ppl as cp
from contim_ppl.building.relations import Edges
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.variational import information, laplace
from contim_ppl.inference.variational.ascent import ascend, recentre
from contim_ppl.inference.variational.start import start
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.support.arrays import numerics


@pytest.fixture(autouse=True)
def _numerics():
    with numerics():
        yield


def at_the_mode(model, events, **options):
    engine, rng = Engine.of(model, events, options), np.random.default_rng(0)
    state, counts = recentre(engine, ascend(engine, start(engine, rng), 30, 1e-6).state)
    return engine, state, information.Parameters(engine, state, counts)


def dense_precision(engine, state, parameters):
    """Prior + JᵀJ, where JAX differentiates the log rates that the program itself gives."""
    sites = {name: x for name, x in engine.sites(state).items() if name in engine.plan.shapes}
    points = Edges.of(engine.events).at(engine.risk.scored)
    rates = PointRates(state.rate(), engine.risk, points, None)

    def log_rates(change):
        values = dict(sites)
        for own, part in zip(parameters.curves, parameters.curve_parts, strict=True):
            moved = jnp.asarray(own.block.stacked(sites)).at[own.is_informed].add(change[part])
            values |= own.block.split(moved)
        for term, block in parameters.scales.items():
            growth = jnp.exp(change[parameters.scale_parts[term]]).reshape(block.shape)
            values[block.name] = sites[block.name] * growth
        rate = engine.plan.program.run(values).process.rate
        total = sum(own.sum(axis=1) for own in rates.by_term(rate.factors))
        return jnp.log(total * rate.rhythm_at(points.t, engine.events.timeline))

    jacobian = np.asarray(jax.jit(jax.jacfwd(log_rates))(np.zeros(parameters.size)))
    shapes = [block.prior(state)[0] * np.ones(block.shape) for block in parameters.scales.values()]
    prior = np.concatenate([np.ones(parameters.curve_parts[-1].stop), *map(np.ravel, shapes)])
    return jacobian.T @ jacobian + np.diag(prior)


@pytest.mark.parametrize(
    ("model", "kind"), [(cp.models.np_hp, "directed"), (every_term, "undirected")]
)
def test_the_precision_is_the_priors_plus_the_squared_scores(model, kind):
    engine, state, parameters = at_the_mode(model, tiny_network(kind, size=150))
    ours = parameters.information(np.random.default_rng(0)) + np.diag(parameters.prior_precision())
    assert parameters.size > 20
    np.testing.assert_allclose(ours, dense_precision(engine, state, parameters), atol=1e-8)


def test_draws_have_the_dense_covariance_under_any_kernel(monkeypatch):
    monkeypatch.setattr(information, "_NEGLIGIBLE", 0.3)
    monkeypatch.setattr(laplace, "_expected_curvature", lambda own, precision: 0 * precision)
    engine, state, parameters = at_the_mode(cp.models.np_hp, tiny_network(size=150), components=1)
    rng, size = np.random.default_rng(0), 40_000
    doubled = [2 * state.curves[block.name].scales for block in engine.curves]
    changes, flat = laplace.Laplace(parameters, state, rng).draw(size, doubled, rng)
    precision, informed = (
        dense_precision(engine, state, parameters),
        parameters.curve_parts[-1].stop,
    )
    precision[:informed, :informed] -= 0.75 * np.eye(informed)
    whitened = np.hstack(
        [flat @ np.linalg.cholesky(precision)]
        + [
            change[:, ~own.is_informed] / 2
            for change, own in zip(changes, parameters.curves, strict=True)
        ]
    )
    assert whitened.shape[1] > parameters.size
    error = np.sqrt(2 / size)  # of a variance
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(whitened.shape[1]), atol=5 * error)


def test_the_expected_curvature_is_the_average_over_draws(monkeypatch):
    monkeypatch.setattr(laplace, "_CURVATURE_STEPS", 40)
    own = at_the_mode(cp.models.np_hp, tiny_network(size=150), components=1)[2].curves[1]
    basis, expected = (own.log_height - own.log_size[..., None])[0], own.expected[0]
    precision = np.eye(len(basis)) + (basis * expected) @ basis.T
    extra = laplace._expected_curvature(own, precision[None])[0]
    covariance, size = np.linalg.inv(precision + extra), 400_000
    draws = np.random.default_rng(0).multivariate_normal(np.zeros(len(basis)), covariance, size)
    bend = (own.slope * (1 - own.slope))[0]
    tilted = (bend - bend @ expected / expected.sum()) * (draws @ own.latent[0])
    deficit = np.maximum(expected - own.count[0], 0)
    traces = np.expm1(draws @ basis) @ (deficit * (basis**2).sum(axis=0))
    traces += tilted**2 @ (expected * (own.latent[0] ** 2).sum(axis=0))
    assert np.trace(extra) == pytest.approx(traces.mean(), abs=5 * traces.std() / np.sqrt(size))
    assert np.trace(extra) > 20 * traces.std() / np.sqrt(size)
