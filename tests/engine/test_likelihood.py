"""log_prob, the exposures, the predictions and the simulator against the slow oracle."""

import itertools

import jax
import numpy as np
import pytest
from networks import KINDS, every_term, random_process, tiny_network
from oracle import Oracle
from scipy.special import logsumexp

import contim_ppl as cp
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.distributions.simulation import Simulator, with_window
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.likelihood.prediction import Prediction
from contim_ppl.support.arrays import stable_order

pytestmark = pytest.mark.usefixtures("x64")


def numbers(process):
    return jax.tree.map(np.asarray, process.rate)


def log_prob(process, events):
    return float(jax.jit(lambda process: process.log_prob(events))(process))


@pytest.mark.parametrize("kind", KINDS)
def test_every_term_agrees_with_the_oracle(kind):
    events = tiny_network(kind).window(start=1.5)
    process, _ = random_process(every_term, events)
    oracle, prediction = Oracle(numbers(process), events), Prediction([numbers(process)], events)
    expected = oracle.log_likelihood()
    assert log_prob(process, events) == pytest.approx(expected, rel=1e-10)
    assert prediction.log_likelihood() == pytest.approx(expected, rel=1e-10)
    rng = np.random.default_rng(0)
    points = Edges(*rng.integers(events.num_nodes, size=(2, 60)), rng.uniform(0, 12, 60))
    wanted = [oracle.intensity(*point) for point in zip(*points, strict=True)]
    np.testing.assert_allclose(prediction.intensity(points), wanted, rtol=1e-10)


def test_a_pass_over_few_of_many_nodes_agrees_with_the_oracle():
    events = tiny_network(size=3, nodes=14)
    process, values = random_process(cp.models.np_hp, events, components=2)
    oracle = Oracle(numbers(process), events)
    assert log_prob(process, events) == pytest.approx(oracle.log_likelihood(), rel=1e-10)
    engine = Engine.of(cp.models.np_hp, events, {"components": 2})
    counts = engine.allocate(engine.state_at(values)).counts
    for end, nodes in [("sender", events.source), ("receiver", events.target)]:
        found = sum(getattr(own, end).sum(axis=1) for own in counts)
        np.testing.assert_allclose(found, np.bincount(nodes, minlength=14), atol=1e-12)


@pytest.mark.parametrize("highest", [3, 2**40, 2**62])
def test_the_quick_stable_order_is_numpys(highest):
    key = np.random.default_rng(0).choice([-1, 0, 1, 2, highest], 1000)
    np.testing.assert_array_equal(stable_order(key), np.argsort(key, kind="stable"))


@pytest.mark.parametrize("model", [cp.models.np_pp, cp.models.np_hp, cp.models.exponential_hawkes])
def test_built_in_log_prob_agrees_with_the_oracle(model):
    events = tiny_network()
    process, _ = random_process(model, events, components=2)
    expected = Oracle(numbers(process), events).log_likelihood()
    assert log_prob(process, events) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("model", [cp.models.np_hp_c, cp.models.constant_background])
def test_labelled_log_prob_completes_the_joint_density(model):
    events = tiny_network(nodes=3)
    process, values = random_process(model, events, components=2)
    expected = Oracle(numbers(process), events, np.eye(2)[values["z"]]).log_joint()
    own_site = np.log(values["rho"][values["z"]]).sum()
    assert log_prob(process, events) + own_site == pytest.approx(expected, rel=1e-10)


def test_label_bound_is_just_under_the_enumerated_likelihood():
    events = tiny_network(nodes=2, size=6, seed=3)
    model, options = cp.models.np_hp_c, {"components": 2}
    process, values = random_process(model, events, **options)
    labellings = [np.eye(2)[list(z)] for z in itertools.product(range(2), repeat=6)]
    exact = logsumexp([Oracle(numbers(process), events, z).log_joint() for z in labellings])
    engine = Engine.of(model, events, options)
    state, bounds = engine.state_at(values), []
    for _ in range(20):
        state, bound, _ = engine.allocate(state)
        bounds.append(bound - sum(state.terms[term].expected().sum() for term in range(2)))
    assert np.diff(bounds).min() > -1e-10
    assert exact - 0.5 < bounds[-1] <= exact


@pytest.mark.parametrize("model", [cp.models.np_hp, cp.models.np_hp_c])
def test_a_fits_scores_agree_with_the_oracle(model):
    train, test = tiny_network(size=30, nodes=3).split(0.6)
    fit = cp.vi(model, train, components=2, progress_bar=False)
    oracle = Oracle(fit.mean_rate, test)
    oracle = oracle if fit.labels is None else oracle.filter_labels()
    assert fit.log_likelihood(test) == pytest.approx(oracle.log_likelihood(), rel=1e-9)
    times = np.linspace(0.1, 11.9, 9)
    wanted = [oracle.intensity(2, 0, t) for t in test.timeline.encode(times)]
    np.testing.assert_allclose(fit.intensity(test, 2, 0, times), wanted, rtol=1e-9)


def test_a_samplers_intensity_is_the_mean_over_its_draws():
    events = tiny_network()
    with pytest.warns(cp.ConvergenceWarning):
        fit = cp.gibbs(
            cp.models.np_hp, events, components=2, num_warmup=0, num_samples=3, progress_bar=False
        )
    rates = [
        Oracle(fit.rates.draw(d), events).intensity(0, 1, events.timeline.encode(7.3))
        for d in range(12)
    ]
    assert fit.intensity(events, 0, 1, 7.3) == pytest.approx(np.mean(rates), rel=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_counts_and_exposures_are_the_gradient_of_log_prob(kind):
    events = tiny_network(kind).window(start=1.5)
    process, values = random_process(every_term, events)
    engine = Engine.of(every_term, events, {})
    assert not engine.plan.gradient
    state = engine.state_at(values)
    counts = engine.allocate(state).counts

    def density(values):
        return engine.plan.program.run(values).process.log_prob(events)

    gradient = jax.jit(jax.grad(density))(values)
    for block in engine.weights:
        exposure = block.exposure(state, block.bindings)
        expected = block.count(counts) / values[block.name] - exposure
        np.testing.assert_allclose(gradient[block.name], expected, atol=1e-9, err_msg=block.name)
    for curves in engine.curves:
        count, exposure, *_ = engine.cell_data(curves, state, counts)
        height, scales = curves.stacked(state.mean), state.curves[curves.name].scales
        expected = ((count - exposure * height) * (1 - height)) @ curves.features.T * scales
        np.testing.assert_allclose(curves.stacked(gradient), expected, atol=1e-9)
    nudged = values | {"pi": values["pi"] * (1 + 1e-6)}
    change = jax.jit(density)(nudged) - log_prob(process, events)
    assert change == pytest.approx(1e-6 * np.vdot(gradient["pi"], values["pi"]), rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_simulated_counts_match_their_compensators(kind):
    """Each component's count minus its integrated rate is a martingale with that variance."""
    template = tiny_network(kind).window(start=1.5)
    rate, rng = numbers(random_process(every_term, template)[0]), np.random.default_rng(1)
    risk, observed, expected = RiskSet(template), 0, 0
    stops = np.cumsum([0, *(spec.components for spec in rate.specs)])
    for _ in range(25):
        drawn = Simulator(rate, risk, rng).run()
        assert risk.allows(drawn.edges).all()
        observed += np.bincount(stops[drawn.term] + drawn.component, minlength=stops[-1])
        simulated = RiskSet(with_window(template, drawn.edges))
        terms = Exposures(rate.specs, simulated, rate.rhythm_clock).under(rate.rhythm)
        expected += np.concatenate(
            [t.expected(f) for t, f in zip(terms, rate.factors, strict=True)]
        )
    assert expected.sum() > 500
    assert (np.abs(observed - expected) <= 4.5 * np.sqrt(expected)).all()


def test_streams_agree_with_a_direct_formula():
    rng = np.random.default_rng(0)
    run, stream, time = rng.integers(2, size=30), rng.integers(3, size=30), rng.uniform(0, 9, 30)
    streams = cp.EventStreams(stream, time, run, start=2.0, end=9.0)
    clock = cp.clocks.linear_lag(streams, 1, max_lag=1.5)
    baseline, weights = rng.uniform(0.2, 1, 3), rng.uniform(0, 0.3, (3, 3))
    process = cp.StreamProcess(streams, baseline, weights, cp.Curve(clock, np.ones(1)))
    lag = time[:, None] - time
    excites = (run[:, None] == run) & (lag > 0) & (lag < 1.5)
    rates = baseline[stream] + (excites * weights[stream][:, stream]).sum(axis=1) / 1.5
    seen = np.clip(time + 1.5, 2, 9) - np.clip(time, 2, 9)
    integral = 14 * baseline.sum() + (weights.sum(axis=0)[stream] * seen).sum() / 1.5
    assert log_prob(process, streams) == pytest.approx(np.log(rates[time >= 2]).sum() - integral)


def test_one_pair_with_more_parents_than_sixteen_bits_count():
    size = 70_000
    events = cp.EdgeEvents([0] * size + [1], [1] * size + [0], np.arange(size + 1.0))
    clock = cp.clocks.linear_lag(events, 1, max_lag=2 * size)
    terms = [
        cp.background(1e-9),
        cp.excitation(cp.relations.REPLY, 1.0, cp.Curve(clock, np.ones(1))),
    ]
    prediction = Prediction([numbers(cp.EdgeProcess(events, terms))], events)
    assert prediction.intensity(Edges.of(events).at([-1])) == pytest.approx(0.5)
