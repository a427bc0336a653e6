"""When streams were watched: the start, empty realizations and gaps, through to the results."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import contim_ppl as cp
from contim_ppl.cumulants.offsets import ClockOffsets

EXCITATION, BASELINE, GAP = np.array([[0.3, 0.0], [0.3, 0.0]]), 0.05, (2e4, 6e4)


def fitted(streams):
    return cp.vi(cp.models.multivariate_hawkes, streams, progress_bar=False)


def assert_baseline(fit, truth):
    draws = fit.posterior["baseline"].stack(sample=("chain", "draw"))
    assert (abs(draws.mean("sample") - truth) < 4 * draws.std("sample")).all()


@pytest.fixture(scope="module")
def halves():
    """The streams and times of a record whose middle half is missing."""
    whole = cp.simulate_hawkes(EXCITATION, BASELINE, 8e4)
    is_kept = (whole.time < GAP[0]) | (whole.time > GAP[1])
    return whole.stream[is_kept], whole.time[is_kept]


@pytest.fixture(scope="module")
def gapped(halves):
    return cp.EventStreams(*halves, start=0, end=8e4, gaps=[GAP])


@pytest.fixture(scope="module")
def fit(gapped):
    return fitted(gapped)


@pytest.mark.parametrize("origin", [1.7e9, 1.7e12, 34_200.0])
@pytest.mark.parametrize("size", [20, 2000])
def test_tick_times_that_do_not_count_from_zero_start_at_their_first_event(origin, size):
    times = np.sort(np.random.default_rng(0).uniform(0, 3000, size))
    assert cp.EventStreams.from_tick([times]).start == 0
    assert cp.EventStreams.from_tick([origin + times]).start == origin + times[0]
    assert cp.EventStreams.from_tick([origin + times], start=origin).start == origin
    days = cp.EventStreams.from_tick([[origin + times], [origin + 86_400 + times]])
    np.testing.assert_allclose(days.duration, 2 * np.ptp(times), rtol=1e-6)


def test_unix_times_from_tick_give_the_true_branching_ratio():
    times = cp.simulate_hawkes([[0.4]], BASELINE, 4e4).time
    fit = fitted(cp.EventStreams.from_tick([1.7e9 + times], unit="s"))
    assert abs(fit.excitation - 0.4) < 4 * fit.excitation_sd < 0.15


def test_short_realizations_are_asked_for_their_windows_and_empty_ones_count():
    simulated = cp.simulate_hawkes([[0.0]], 0.04, 50, num_realizations=1500)
    frame = simulated.to_frame()
    columns = frame.stream, frame.time, frame.realization
    with pytest.raises(ValueError, match=r"Give start= and end=.*realizations=.*'first'"):
        cp.EventStreams(*columns)
    with pytest.raises(ValueError, match="Give end=,"):
        cp.EventStreams.from_tick([run for run in simulated.to_tick() if len(run[0])])
    own = cp.EventStreams(*columns, start="first", end="last")
    np.testing.assert_array_equal(own.end, frame.groupby("realization").time.max())
    for options in [
        {"end": 50, "realizations": 1500},
        {"end": dict.fromkeys(range(1500), 50)},
        {"end": pd.Series(50, range(1500))},
    ]:
        streams = cp.EventStreams.from_frame(frame, start=0, **options)
        assert streams.duration == 1500 * 50
        assert streams.summary()["empty_windows"] == 1500 - frame.realization.nunique() > 100
    assert_baseline(fitted(streams), 0.04)


def test_long_realizations_keep_their_own_windows():
    frame = cp.simulate_hawkes([[0.0]], 1.0, 200, num_realizations=100).to_frame()
    assert cp.EventStreams.from_frame(frame).duration == pytest.approx(100 * 200, rel=0.02)


def test_a_long_silence_is_pointed_out_until_it_is_declared():
    times = np.r_[np.arange(200), np.arange(400, 600)]
    with pytest.warns(cp.DataWarning, match=r"34% of the window.*gaps=\[\(199, 400\)\]"):
        cp.EventStreams(times % 2, times)
    columns = np.zeros(1000), np.r_[np.arange(600), times], ["a"] * 600 + ["b"] * 400
    with pytest.warns(cp.DataWarning, match=r"realization 'b'.*gaps=\{'b': \[\(199, 400\)\]\}"):
        cp.EventStreams(*columns)
    with warnings.catch_warnings(action="error"):
        summary = cp.EventStreams(*columns, gaps={"b": [(199, 400)]}).summary()
    assert (summary["gaps"], summary["longest_silence"]) == (1, 1)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("cut", [None, 4.5, 6.0])
def test_the_likelihood_with_gaps_agrees_with_a_direct_formula(cut):
    rng = np.random.default_rng(0)
    run, stream, time = rng.integers(3, size=70), rng.integers(2, size=70), rng.uniform(0, 9, 70)
    gaps = {0: [(4, 5), (8, 30)], 1: [(-20, 2.5), (5, 5.5)], 2: [(-9, 0.5), (3, 4), (12, 13)]}
    is_kept = [not any(a < t < b for a, b in gaps[r]) for r, t in zip(run, time, strict=True)]
    run, stream, time = run[is_kept], stream[is_kept], time[is_kept]
    streams = cp.EventStreams(stream, time, run, start=2.0, end=9.0, gaps=gaps)
    streams, start = (streams, 2.0) if cut is None else (streams.split(at=cut)[1], cut)

    def recorded(r, low, high):
        low, high = np.clip([low, high], start, 9)
        return high - low - sum(np.ptp(np.clip(gap, low, high)) for gap in gaps[r])

    baseline, weights = rng.uniform(0.2, 1, 2), rng.uniform(0, 0.3, (2, 2))
    lag, duration = time[:, None] - time, sum(recorded(r, 0, 9) for r in gaps)
    excites = (run[:, None] == run) & (lag > 0) & (lag < 1.5)
    rates = baseline[stream] + (excites * weights[stream][:, stream]).sum(axis=1) / 1.5
    seen = [recorded(r, t, t + 1.5) for r, t in zip(run, time, strict=True)]
    integral = duration * baseline.sum() + weights.sum(axis=0)[stream] @ seen / 1.5
    kernel = cp.Curve(cp.clocks.linear_lag(streams, 1, max_lag=1.5), np.ones(1))
    process = cp.StreamProcess(streams, baseline, weights, kernel)
    found = jax.jit(lambda process: process.log_prob(streams))(process)
    assert found == pytest.approx(np.log(rates[time >= start]).sum() - integral, rel=1e-10)
    assert streams.duration == pytest.approx(duration)


def test_a_fit_with_gaps_finds_the_truth_and_survives_saving(fit, gapped, tmp_path):
    assert (abs(fit.excitation - EXCITATION) < 4 * fit.excitation_sd + 0.01).all()
    assert_baseline(fit, BASELINE)
    assert fit.intensity(gapped, 0, 3e4) == 0
    fit.save(tmp_path / "fit.nc")
    loaded = cp.load(tmp_path / "fit.nc")
    np.testing.assert_array_equal(loaded.events.gaps, gapped.gaps)
    assert loaded.log_likelihood(loaded.events) == fit.log_likelihood(gapped)


def test_simulations_leave_the_gaps_empty():
    gaps = {"a": [(100, 700)], "b": [(900, 2000)]}
    empty = cp.EventStreams.empty(1, 0, 1000, realizations=["a", "b"], gaps=gaps)
    kernel = cp.Curve(cp.clocks.linear_lag(empty, 1, max_lag=1.0), np.ones(1))
    drawn = cp.StreamProcess(empty, np.ones(1), np.zeros((1, 1)), kernel).simulate(0)
    for streams in (drawn, cp.translate(drawn, sd=5)):
        times = streams.to_frame().groupby("realization").time
        for label, expected in {"a": 400, "b": 900}.items():
            assert not times.get_group(label).between(*gaps[label][0]).any()
            assert abs(times.size()[label] - expected) < 4 * np.sqrt(expected)


def test_forecasts_honour_a_realizations_own_gaps(fit):
    gaps = {"b": [(1100, 1900)]}
    history = cp.EventStreams([0, 1], [5.0, 9.0], ["a", "b"], 0, 1000, gaps=gaps)
    rate = np.linalg.solve(np.eye(2) - fit.excitation, fit.posterior["baseline"].mean(axis=(0, 1)))
    for label, length in {"a": 1000, "b": 200}.items():
        forecast = fit.forecast(history, 1000, 2000, realization=label, point_estimate=True)
        error = forecast.total.std() / np.sqrt(len(forecast.total))
        for found in (forecast.total.mean(), forecast.streams().expected.sum()):
            edge_effects = 2 * rate.sum()
            assert abs(found - rate.sum() * length) < 4 * error + edge_effects
    future = fit.simulate(history, 1000, 2000, realization="b")
    assert not future.to_frame().time.between(1100, 1900).any()


def test_cumulants_take_the_stretches_between_gaps_as_realizations(gapped, halves):
    stream, time = halves
    apart = cp.EventStreams(stream, time, time > GAP[1], [0, GAP[1]], [GAP[0], 8e4])
    assert [[t.tolist() for t in run] for run in gapped.to_tick()] == [
        [t.tolist() for t in run] for run in apart.to_tick()
    ]
    tools = [
        lambda streams: cp.nphc(streams).excitation,
        lambda streams: cp.observe_cumulants(streams).value,
        lambda streams: cp.estimate_cumulants(streams, method="exact").covariance,
        lambda streams: cp.clock_offsets(streams).offsets,
    ]
    for tool in tools:
        np.testing.assert_allclose(tool(gapped), tool(apart), rtol=1e-9)


def test_removing_offsets_widens_the_gaps(gapped):
    offsets = ClockOffsets(gapped.streams, np.array([-30, 50]), [0, 0], 1.0)
    removed = offsets.remove(gapped)
    assert removed.timeline.decode(np.ravel(removed.gaps[1:])).tolist() == [19_950, 60_030]
    assert not removed.to_frame().time.between(19_950, 60_030).any()


def test_gaps_follow_the_events_to_another_unit():
    hours = cp.EventStreams([0, 0], [1, 9], unit="hours", gaps=[(2, 8)])
    assert hours.aligned_to(cp.EventStreams.empty(1, 0, 5, "minutes")).duration == 120


@pytest.mark.parametrize(("size", "is_nphc_named"), [(250, True), (40_000, False)])
def test_too_many_streams_are_sent_only_where_they_fit(size, is_nphc_named):
    with pytest.raises(ValueError, match="at most 200") as caught:
        fitted(cp.EventStreams(np.arange(size), np.arange(size)))
    assert ("nphc" in str(caught.value)) == is_nphc_named
