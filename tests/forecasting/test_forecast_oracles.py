"""Forecasts against closed forms and against exact simulation."""

import numpy as np
import pytest
from known_rates import FALLING, KINDS, LAGS, fit_of, known, pair_counts
from scipy import stats

import contim_ppl as cp
from contim_ppl.forecasting.pair_table import PairTable

ERRORS = 4.5  # Monte Carlo errors allowed, over the few hundred comparisons here


def tables(forecast, events):
    grid = events.nodes[:, None], events.nodes
    return forecast.probability(*grid), forecast.expected(*grid)


def assert_matches(forecast, events, counts, slack=0.0):
    probability, expected = tables(forecast, events)
    root = np.sqrt(len(counts))
    error = np.sqrt(probability * (1 - probability)) / root
    assert (abs((counts > 0).mean(axis=0) - probability) <= ERRORS * error + slack).all()
    error = np.sqrt(np.maximum(counts.var(axis=0), expected)) / root
    assert (abs(counts.mean(axis=0) - expected) <= ERRORS * error + slack).all()


@pytest.mark.parametrize("draws", [150, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_forecast_agrees_with_exact_simulation(kind, draws):
    fit, events = known(kind)
    forecast = fit.forecast(events, 40, 44, num_samples=20 * draws)
    futures = fit.simulate(events, 40, 44, num_samples=draws)
    totals = np.array([len(future) for future in futures])
    assert stats.ks_2samp(totals, forecast.total).pvalue > 1e-3
    assert abs(totals.mean() - forecast.total.mean()) < ERRORS * totals.std() / np.sqrt(draws)
    if kind != "rules":  # a forecast holds the contacts fixed, which moves events between pairs
        assert_matches(forecast, events, np.array([pair_counts(future) for future in futures]))


@pytest.mark.parametrize("kind", KINDS)
def test_integrals_agree_with_the_forecasts_own_frequencies(kind):
    fit, events = known(kind)
    forecast = fit.forecast(events, 40, 44, num_samples=8000)
    sample = forecast._futures.sample
    counts = np.zeros((8000, 6, 6))
    np.add.at(counts, (sample.draw, sample.events.sender, sample.events.receiver), 1)
    counts = counts[: forecast._futures.sample_size]
    assert_matches(forecast, events, counts if events.directed else counts + counts.swapaxes(1, 2))
    expected = tables(forecast, events)[1]
    np.testing.assert_allclose(forecast.nodes().iloc[:, 0], expected.sum(axis=1), atol=1e-9)
    np.testing.assert_allclose(forecast.nodes().iloc[:, -1], expected.sum(axis=0), atol=1e-9)


def quick_process(relation, rate, scale, nodes=3):
    """Offspring come at once, beside a window of length one."""
    empty = cp.EdgeEvents.empty(nodes, -1.0, 0.0)
    quick = cp.Curve(cp.clocks.Clock("lag", (0.0, 1e-6)), np.ones(1))
    terms = [cp.background(rate), cp.excitation(relation, scale, quick)]
    return fit_of(empty, cp.EdgeProcess(empty, terms)), empty


def test_repeats_raise_the_count_but_not_the_chance_of_a_first_event():
    fit, empty = quick_process(cp.relations.REPEAT, 0.5, 0.6)
    forecast = fit.forecast(empty, 0, 1, num_samples=20_000)
    assert forecast.probability(0, 1) == pytest.approx(1 - np.exp(-0.5), rel=1e-6)
    assert forecast.expected(0, 1) == pytest.approx(0.5 / (1 - 0.6), rel=0.05)


@pytest.mark.parametrize(("rate", "nodes"), [(0.5, 3), (1e-4, 150)])
def test_replies_to_replies_have_their_closed_form_for_busy_and_for_rare_pairs(rate, nodes):
    fit, empty = quick_process(cp.relations.REPLY, rate, 0.7, nodes)
    forecast = fit.forecast(empty, 0, 1, num_samples=20_000 if nodes == 3 else 2000)
    probability, expected = (table[~np.eye(nodes, dtype=bool)] for table in tables(forecast, empty))
    # A first event is a background event, or one of the replies to the other side's.
    hazard = rate * (1 + 1 - np.exp(-0.7))
    np.testing.assert_allclose(probability, 1 - np.exp(-hazard), rtol=0.05 if nodes == 3 else 0.5)
    assert probability.mean() == pytest.approx(1 - np.exp(-hazard), rel=0.03)
    assert expected.mean() == pytest.approx(rate / (1 - 0.7), rel=0.1)


def test_the_total_holds_the_posteriors_uncertainty():
    empty = cp.EdgeEvents.empty(5, 0.0, 1.0)
    rates = stats.gamma(4, scale=1.0).ppf((np.arange(50) + 0.5) / 50)
    fit = fit_of(empty, *(cp.EdgeProcess(empty, [cp.background(rate)]) for rate in rates))
    assert fit.forecast(empty, 1, 2).total.var() == pytest.approx(
        20 * rates.mean() + 400 * rates.var(), rel=0.1
    )
    sharp = fit.forecast(empty, 1, 2, point_estimate=True).total
    assert sharp.var() == pytest.approx(20 * rates.mean(), rel=ERRORS * np.sqrt(2 / len(sharp)))


def test_a_long_history_is_thinned_without_bias():
    rng, size = np.random.default_rng(0), 60_000
    sender = rng.integers(4, size=size)
    events = cp.EdgeEvents(sender, (sender + 1) % 4, rng.uniform(0, 8, size), start=0.0, end=8.0)
    terms = [cp.background(1e-9), cp.excitation(cp.relations.REPLY, 0.002, FALLING)]
    forecast = fit_of(events, cp.EdgeProcess(events, terms)).forecast(
        events, 8, 9, num_samples=4000
    )
    mass = np.append(0, np.cumsum(FALLING.values)) / 4
    later, sooner = (np.interp(t - events.t, LAGS.edges, mass) for t in (9, 8))
    mean = 0.002 * (later - sooner).sum()
    assert forecast.nodes()["sent"].sum() == pytest.approx(mean, rel=0.003)
    assert forecast.total.mean() == pytest.approx(mean, abs=ERRORS * np.sqrt(mean / 4000) + 0.02)
    assert forecast.total.var() == pytest.approx(mean, rel=ERRORS * np.sqrt(2 / 4000))


def test_the_average_rate_is_blind_to_how_draws_share_out_a_product():
    empty, weights = cp.EdgeEvents.empty(3, 0.0, 1.0), np.array([1.0, 2.0, 3.0])
    terms = [[cp.background(c**-2, sender=c * weights, receiver=c * weights)] for c in (0.1, 10.0)]
    (mean,) = fit_of(empty, *(cp.EdgeProcess(empty, t) for t in terms)).average_rate.factors
    np.testing.assert_allclose(
        mean.scale * mean.sender @ mean.receiver.T, np.outer(weights, weights)
    )


@pytest.mark.parametrize("seed", range(5))
def test_largest_pairs_are_those_of_the_dense_table(seed, monkeypatch):
    monkeypatch.setattr("contim_ppl.forecasting.pair_table._PAIRS_AT_ONCE", 16)
    rng = np.random.default_rng(seed)
    left, right = rng.gamma(0.5, 1, (2, 60, 3))
    i, j = rng.integers(60, size=(2, 200))
    listed = PairTable.of_pairs(60, i, j, rng.normal(0, 5, 200))
    table = PairTable.total([PairTable.low_rank(left, right), listed])
    allowed = rng.random((60, 60)) < 0.7
    dense = (left @ right.T + table.listed.toarray()) * allowed
    i, j = table.largest(25, lambda i, j: allowed[i, j])
    np.testing.assert_array_equal(i * 60 + j, np.argsort(-dense.ravel())[:25])


def test_streams_have_their_closed_form():
    empty = cp.EventStreams.empty(["a", "b"], 0.0, 1.0)
    quick = cp.Curve(cp.clocks.Clock("lag", (0.0, 1e-6)), np.ones(1))
    baseline, matrix = np.array([1.0, 0.2]), np.array([[0.3, 0.0], [0.5, 0.2]])
    fit = fit_of(empty, cp.StreamProcess(empty, baseline, matrix, quick))
    forecast = fit.forecast(empty, 1, 2, num_samples=20_000)
    expected = np.linalg.solve(np.eye(2) - matrix, baseline)
    np.testing.assert_allclose(forecast.expected(["a", "b"]), expected, rtol=0.03)
    assert forecast.probability("a") == pytest.approx(1 - np.exp(-1), rel=1e-3)
    assert forecast.total.mean() == pytest.approx(expected.sum(), rel=0.03)
    assert list(forecast.top(1)["stream"]) == ["a"]
