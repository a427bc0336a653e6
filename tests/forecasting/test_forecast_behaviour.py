"""What a user relies on: no look-ahead, new nodes, the level, explosions, and clear errors."""

import pickle
import tracemalloc

import matplotlib
import numpy as np
import pandas as pd
import pytest
from known_rates import FALLING, fit_of, known

import contim_ppl as cp
from contim_ppl.building.clocks import Clock

matplotlib.use("Agg")


def drifting(times, end, train_end=50.0):
    """A fit with a calendar curve at 20 events per unit of time, and events at the given times."""
    sender = np.random.default_rng(0).integers(5, size=len(times))
    events = cp.EdgeEvents(sender, (sender + 1) % 5, times, start=0.0, end=end)
    train = events.window(end=train_end)
    curve = cp.Curve(cp.clocks.calendar(train, 20), np.ones(20))
    return fit_of(train, cp.EdgeProcess(train, [cp.background(1.0, curve)])), events


def poisson_times(rate, start, end):
    rng = np.random.default_rng(1)
    return rng.uniform(start, end, rng.poisson(rate * (end - start)))


def assert_identical(first, second):
    np.testing.assert_array_equal(first.cumulative, second.cumulative)
    pd.testing.assert_frame_equal(first.top(100), second.top(100), check_exact=True)
    pd.testing.assert_frame_equal(first.nodes(), second.nodes(), check_exact=True)


@pytest.mark.parametrize("kind", ["rules", "labels", "undirected", "drifting"])
def test_deleting_later_events_changes_no_bit(kind):
    fit, events = drifting(poisson_times(20, 0, 80), 80.0) if kind == "drifting" else known(kind)
    frame, start = events.to_frame(), events.end - 10
    # Node 50 is new before the start; node -1 only after it, and it sorts first.
    frame.loc[len(frame)], frame.loc[len(frame) + 1] = (50, 1, start - 1), (-1, 2, start + 1)
    frame = frame.astype({"sender": int, "receiver": int})
    whole, early = (
        cp.EdgeEvents.from_frame(rows, directed=events.directed)
        for rows in (frame, frame[frame["time"] <= start])
    )
    forecast = fit.forecast(whole, start, start + 3, num_samples=200)
    for cut in (early, whole.window(end=start)):
        assert_identical(forecast, fit.forecast(cut, start, start + 3, num_samples=200))
    assert forecast.probability(50, 1) > 0
    assert 0 < forecast.probability(-1, 2) < 1
    assert 50 in forecast.nodes().index
    assert -1 not in forecast.nodes().index
    other = fit.forecast(whole, start, start + 3, num_samples=200, seed=1)
    assert not np.array_equal(other.total, forecast.total)


@pytest.mark.parametrize("rate", [2, 20, 100])
def test_the_background_follows_its_level_long_after_training(rate):
    times = np.append(poisson_times(20, 0, 50), poisson_times(rate, 50, 150))
    fit, events = drifting(times, 150.0)
    forecast = fit.forecast(events, 150, 155)
    assert forecast.total.mean() == pytest.approx(5 * rate, rel=0.35)
    assert forecast.nodes()["sent"].sum() == pytest.approx(forecast.total.mean(), rel=0.05)
    continued = np.mean([len(e) for e in fit.simulate(events, 150, 155, num_samples=100)])
    assert continued == pytest.approx(forecast.total.mean(), rel=0.2)
    if rate == 20:  # a steady background adds little to the Poisson spread
        assert forecast.total.std() < 1.25 * np.sqrt(100)


@pytest.mark.parametrize("level", [0.3, 1.0, 1.4])
def test_long_lags_follow_the_level_and_short_ones_do_not(level):
    lags, empty = Clock("lag", (0.0, 0.01, 2.0, 12.0)), cp.EdgeEvents.empty(5, 0.0, 200.0)

    def process(events, level):
        """A repeat follows at once with probability 0.4, and after long with 0.3 × level."""
        background = cp.background(level, cp.Curve(cp.clocks.calendar(events, 4), np.ones(4)))
        kernel = cp.Curve(lags, np.array([0.4, 0, 0.3 * level]))
        return cp.EdgeProcess(events, [background, cp.excitation(cp.relations.REPEAT, 3.0, kernel)])

    events = process(empty, level).simulate(0)
    train = events.window(end=20.0)
    forecast = fit_of(train, process(train, 1.0)).forecast(events, 200, 201)
    old = np.clip(201 - events.time, 2, 12) - np.clip(200 - events.time, 2, 12)
    exact = level * (20 + 0.03 * old.sum()) / (1 - 0.4)
    # The level is read from at least 1,500 slow events, so its error is about 3%.
    assert forecast.total.mean() == pytest.approx(exact, rel=0.1)
    assert forecast.nodes()["sent"].sum() == pytest.approx(exact, rel=0.1)
    # The count's dispersion is 1/(1 − 0.4)² at every level, since quick repeats keep their pace.
    assert forecast.total.var() / forecast.total.mean() == pytest.approx(1 / 0.6**2, rel=0.4)


def test_a_stretch_past_the_record_is_simulated_and_not_taken_for_silence():
    fit, events = drifting(poisson_times(20, 0, 50), 50.0)
    assert fit.forecast(events, 80, 85).total.mean() == pytest.approx(100, rel=0.15)
    assert fit.forecast(events.replace(t_end=80.0), 80, 85).total.mean() < 10
    future = fit.simulate(events, 80, 85)
    assert future.time.min() > 80
    assert future.num_history > len(events) + 300


@pytest.mark.parametrize("kind", ["rules", "undirected", "bipartite", "presence"])
def test_top_lists_the_likeliest_allowed_pairs(kind):
    fit, events = known(kind, end=8.0)
    forecast = fit.forecast(events, 8, 12, num_samples=100)
    probability = forecast.probability(events.nodes[:, None], events.nodes)
    seen = np.zeros((6, 6), bool)
    seen[events.source, events.target] = True
    listed = probability if events.directed else np.triu(probability)
    for top, table in [
        (forecast.top(99), listed),
        (forecast.top(99, new=True), listed * ~seen),
        (forecast.top(99, sender=2), probability[2]),
    ]:
        np.testing.assert_allclose(top["probability"], np.sort(table[table > 0])[::-1])
    assert not probability.diagonal().any()
    assert kind != "bipartite" or not (probability[3:].any() or probability[:, :3].any())
    assert kind != "presence" or probability[0, 1] == 0 < probability[0, 2]


def test_a_large_network_makes_no_dense_table():
    size, rng = 50_000, np.random.default_rng(0)
    sender = rng.integers(size - 1, size=5000)
    events = cp.EdgeEvents(sender, sender + 1, rng.uniform(0, 10, 5000), nodes=size)
    rules = [cp.partners.recent(4), cp.partners.active(64)]
    terms = [
        cp.background(1e-7),
        cp.excitation(cp.relations.SENDER_SENT, 0.2, FALLING, partners=rules),
    ]
    fit = fit_of(events, cp.EdgeProcess(events, terms))
    tracemalloc.start()
    top = fit.forecast(events, 10, 11, num_samples=20).top(100, new=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(top) == 100
    assert peak < 200e6


def replying(*scales):
    empty = cp.EdgeEvents.empty(3, 0.0, 1.0)
    terms = [[cp.background(1.0), cp.excitation(cp.relations.REPLY, v, FALLING)] for v in scales]
    return fit_of(empty, *(cp.EdgeProcess(empty, own) for own in terms)), empty


@pytest.mark.filterwarnings("error")
def test_a_few_explosive_draws_do_not_swamp_the_forecast():
    fit, empty = replying(*[0.3] * 49, 6.0)
    calm, forecast = (f.forecast(empty, 1, 6) for f in (replying(0.3)[0], fit))
    assert 0 < forecast.exploded.mean() < 0.05
    assert np.median(forecast.total) == pytest.approx(np.median(calm.total), rel=0.1)
    assert forecast.total.mean() < 2 * calm.total.mean()
    assert forecast.expected(0, 1) < 2 * calm.expected(0, 1)


def test_an_explosive_model_is_stopped_and_says_so():
    fit, empty = replying(6.0)
    with pytest.warns(cp.ExplosionWarning, match="100% reached the cap of 500 events"):
        forecast = fit.forecast(empty, 1, 30, num_samples=10, max_events=500)
    assert forecast.exploded.all()
    assert 0 < forecast.probability(0, 1) <= 1
    with pytest.raises(cp.ExplosionError, match="cap of 100,000 events"):
        fit.simulate(empty, 1, 30)


def test_replicates_keep_the_window_and_its_history():
    fit, events = known("labels")
    test = events.split(0.5)[1]
    replicate = fit.simulate(test)
    assert (replicate.start, replicate.end) == (test.start, test.end)
    np.testing.assert_array_equal(replicate.t[: replicate.num_history], test.t[: test.num_history])
    assert not np.isin(replicate.time, test.time).any()
    assert fit.simulate().num_history == 0


def test_streams_are_continued_in_the_chosen_realization():
    streams = cp.EventStreams(
        ["a"] * 31 + ["b"], [9.9] * 30 + [1.0, 2.0], ["x"] * 30 + ["y"] * 2, 0, 10
    )
    matrix = np.array([[0.0, 0.0], [0.5, 0.0]])
    fit = fit_of(streams, cp.StreamProcess(streams, np.full(2, 0.01), matrix, FALLING))
    busy, quiet = (fit.forecast(streams, 10, 18, realization=run) for run in "xy")
    assert busy.expected("b") == pytest.approx(30 * 0.5 * 0.6 + 0.08, abs=0.1)
    assert quiet.expected("b") < 0.2
    future = fit.simulate(streams, 10, 18, realization="x")
    assert (future.start, future.end, future.is_history.sum()) == (10, 18, 30)
    assert fit.simulate().num_realizations == 2
    with pytest.raises(ValueError, match="Say which with realization="):
        fit.forecast(streams, 10, 18)


def test_the_fan_shows_dates_and_what_came():
    times = pd.date_range("2024-03-01", periods=240, freq="h", tz="Europe/Paris")
    events = cp.EdgeEvents(["a", "b"] * 120, ["b", "a"] * 120, times)
    fit = fit_of(events, cp.EdgeProcess(events, [cp.background(12.0)]))
    forecast = fit.forecast(events, "2024-03-08", "2024-03-10")
    assert forecast.times[-1] == pd.Timestamp("2024-03-10", tz="Europe/Paris")
    median, observed = forecast.plot(observed=events).lines
    assert median.get_ydata()[-1] == np.median(forecast.total)
    assert observed.get_ydata()[-1] == 48
    assert (np.diff(forecast.cumulative) >= 0).all()


def test_bad_arguments_name_the_remedy():
    fit, events = known("bipartite")
    forecast = fit.forecast(events, 40, 41, num_samples=5)
    for call, message in [
        (lambda: fit.forecast(events, 41, 40), "must be after"),
        (lambda: fit.forecast(events, "2024-01-01", 40), "start='2024-01-01' is not usable"),
        (lambda: fit.forecast(events, 40, np.inf), "end"),
        (lambda: fit.forecast(events, 40, 1e12), "check the unit"),
        (lambda: fit.forecast(events, 40, 41, num_samples=0), "at least 1"),
        (lambda: fit.simulate(events, 40), "start and end"),
        (lambda: forecast.probability("nobody", 3), "Unknown node"),
        (lambda: forecast.probability([0, 1], [3, 4, 5]), "do not fit"),
        (lambda: forecast.top(0), "at least 1"),
        (lambda: forecast.interval(90), "between 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_intervals_of_fitted_models_cover():
    covered = []
    for seed in range(8):
        empty = cp.EdgeEvents.empty(8, 0.0, 200.0)
        terms = [cp.background(0.08), cp.excitation(cp.relations.REPLY, 0.5, FALLING)]
        train, test = cp.EdgeProcess(empty, terms).simulate(seed).split(at=100)
        fit = cp.vi(cp.models.np_hp, train, components=1, num_samples=40, progress_bar=False)
        for start in range(100, 200, 4):
            low, high = fit.forecast(test, start, start + 4, num_samples=200, seed=start).interval()
            covered.append(low <= len(test.window(start, start + 4)) <= high)
    assert np.mean(covered) == pytest.approx(0.9, abs=3 * np.sqrt(0.09 / len(covered)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::contim_ppl.ConvergenceWarning")
def test_draws_of_a_sampler_forecast_like_their_exact_simulations():
    # Mean parameters stand in for the draws only once the events decide the components.
    _, events = known("labels", end=1000.0)
    options = {"num_chains": 2, "num_warmup": 100, "num_samples": 100, "progress_bar": False}
    fit = cp.gibbs(cp.models.constant_background, events, components=2, **options)
    forecast = fit.forecast(events, 1000, 1004, num_samples=4000)
    came = np.zeros((6, 6))
    for future in fit.simulate(events, 1000, 1004, num_samples=1000):
        came[future.sender, future.receiver] += 1 / 1000
    probability = forecast.probability(events.nodes[:, None], events.nodes)
    # The mean parameters stand in for the draws, which is allowed two points.
    assert (
        abs(came - probability) <= 4 * np.sqrt(probability * (1 - probability) / 1000) + 0.02
    ).all()


def test_a_forecast_can_be_pickled():
    fit, events = known("labels")
    forecast = fit.forecast(events, 30, 33, num_samples=20)
    assert pickle.loads(pickle.dumps(forecast)).expected(0, 1) == forecast.expected(0, 1)
