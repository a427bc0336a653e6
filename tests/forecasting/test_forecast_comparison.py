"""`compare` and its metrics."""

import numpy as np
import pytest
from known_rates import FALLING, fit_of, known, pair_counts
from scipy import stats

import contim_ppl as cp
from contim_ppl.forecasting.scores import LinkTask, auc


def test_auc_is_the_mann_whitney_statistic_with_ties():
    rng = np.random.default_rng(0)
    positive, negative = rng.poisson(3, 40), rng.poisson(2, 70)
    assert auc(positive, negative) == pytest.approx(
        stats.mannwhitneyu(positive, negative)[0] / 2800
    )


def test_link_metrics_agree_with_a_loop_over_the_pairs():
    fit, events = known("labels")
    window, forecast = events.window(30, 33), fit.forecast(events, 30, 33, num_samples=100)
    probability, came = (
        forecast.probability(events.nodes[:, None], events.nodes),
        pair_counts(window) > 0,
    )
    quiet = ~came & ~np.eye(6, dtype=bool)
    ranks = [1 + (probability[i, quiet[i]] > probability[i, j]).sum() for i, j in np.argwhere(came)]
    scores = LinkTask(window, np.random.default_rng(0)).scores(forecast)
    assert scores["auc"] == pytest.approx((probability[came][:, None] > probability[quiet]).mean())
    assert scores["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))


def test_a_flat_forecast_scores_as_chance():
    events = cp.EdgeEvents([0, 1], [1, 2], [0.5, 1.5], start=0.0, end=2.0, nodes=41)
    forecast = fit_of(events, cp.EdgeProcess(events, [cp.background(1e-3)])).forecast(events, 1, 2)
    scores = LinkTask(events.window(1, 2), np.random.default_rng(0)).scores(forecast)
    assert scores == pytest.approx(
        {"auc": 0.5, "mrr": np.mean(1 / np.arange(1, 41)), "hits_at_10": 0.25}
    )


def test_the_true_model_wins_and_blocks_add_up_to_the_log_likelihood():
    true, events = known("labels", end=400.0)
    test = events.split(0.3)[1]
    flat = fit_of(events, cp.EdgeProcess(events, [cp.background(len(events) / 400 / 30)]))
    table = cp.compare({"flat": flat, "true": true}, test, window=10)
    assert list(table.index) == ["true", "flat"]
    totals = [fit.log_likelihood(test) for fit in (true, flat)]
    np.testing.assert_allclose(table["log_likelihood"] * len(test), totals)
    assert table.loc["flat", "difference"] < -3 * table.loc["flat", "difference_se"] < 0
    assert table.loc["true", "auc"] > 0.5 + 3 * table.loc["true", "auc_se"]
    assert table.notna().all(axis=None)
    with pytest.raises(ValueError, match="within the test period"):
        cp.compare({"flat": flat}, test, window=1000)
    with pytest.raises(TypeError, match="dict of fits"):
        cp.compare([flat], test)


def test_streams_are_compared_by_log_likelihood():
    empty = cp.EventStreams.empty(2, 0.0, 100.0, realizations=2)
    process = cp.StreamProcess(empty, np.ones(2), np.full((2, 2), 0.2), FALLING)
    train, test = process.simulate(0).split(0.5)
    fit = fit_of(train, process)
    table = cp.compare({"true": fit}, test)
    assert table.loc["true", "log_likelihood"] * len(test) == pytest.approx(
        fit.log_likelihood(test)
    )
    assert "auc" not in table
