import numpy as np
import pandas as pd
import pytest
from hawkes_oracles import CHAIN
from scipy import stats

import contim_ppl as cp


@pytest.mark.parametrize(
    ("options", "cdf"),
    [
        ({"decay": 2.0}, lambda i, j: stats.expon(scale=0.5).cdf),
        (
            {"decay": [[1, 5], [0.3, 2]]},
            lambda i, j: stats.expon(0, [[1, 0.2], [1 / 0.3, 0.5]][i][j]).cdf,
        ),
        ({"kernel": stats.gamma(3)}, lambda i, j: stats.gamma(3).cdf),
        ({"kernel": lambda rng, size: rng.uniform(1, 2, size)}, lambda i, j: stats.uniform(1).cdf),
        (
            {"kernel": [[stats.uniform(j, 1 + i) for j in range(2)] for i in range(2)]},
            lambda i, j: stats.uniform(j, 1 + i).cdf,
        ),
    ],
)
def test_rescaled_times_are_poisson(options, cdf):
    excitation, baseline = np.array([[0.3, 0.1], [0.5, 0.2]]), [0.1, 0.05]
    (times,) = cp.simulate_hawkes(excitation, baseline, 3000, seed=1, **options).to_tick()
    for i in range(2):
        compensator = baseline[i] * times[i] + sum(
            excitation[i, j] * cdf(i, j)(times[i][:, None] - times[j]).sum(axis=1) for j in range(2)
        )
        assert stats.kstest(np.diff(compensator), "expon").pvalue > 0.001


def test_realizations_are_sorted_independent_and_seeded():
    streams = cp.simulate_hawkes([[0.5]], 1.0, 200, decay=50, num_realizations=400, seed=3)
    assert (np.lexsort((streams.t, streams.realization_index)) == np.arange(len(streams))).all()
    counts = np.bincount(streams.realization_index)
    assert abs(counts.mean() - 400) < 4 * np.sqrt(1600 / 400)
    assert abs(counts.var() / 1600 - 1) < 4 * np.sqrt(2 / 400)
    again = cp.simulate_hawkes([[0.5]], 1.0, 200, decay=50, num_realizations=400, seed=3)
    np.testing.assert_array_equal(streams.t, again.t)


def test_a_zero_baseline_gives_empty_streams():
    streams = cp.simulate_hawkes(CHAIN, 0.0, 10)
    assert (len(streams), streams.num_streams) == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[0.5, 0.9], [0.9, 0.5]], 1, 10), {}, "explosive"),
        (([[1.0]], 1, 10), {}, "explosive"),
        (([[-0.1]], 1, 10), {}, "non-negative"),
        (([[0.1, 0.2]], 1, 10), {}, "square"),
        ((CHAIN, [1, 2], 10), {}, "baseline has shape"),
        ((CHAIN, np.nan, 10), {}, "finite"),
        ((CHAIN, 1, -1), {}, "end must"),
        ((CHAIN, 1, 1e12), {}, "max_events"),
        ((CHAIN, 1, 10), {"decay": 0}, "decay"),
        ((CHAIN, 1, 10), {"decay": 1, "kernel": stats.expon()}, "not both"),
        ((CHAIN, 1, 100), {"kernel": stats.norm()}, "negative delay"),
        ((CHAIN, 1, 10), {"num_realizations": 0}, "num_realizations"),
    ],
)
def test_bad_settings_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        cp.simulate_hawkes(*arguments, **options)


def test_each_stream_gets_its_own_noise():
    streams = cp.EventStreams(np.repeat(["a", "b", "c"], 2000), np.zeros(6000), start=-99, end=99)
    moved = cp.translate(
        streams, sd=[2, 0, 0], offset={"a": 0, "b": 0, "c": -3}, noise={"b": stats.expon(scale=4)}
    )
    time = {label: moved.time[moved.stream == label] for label in "abc"}
    assert stats.kstest(time["a"], stats.norm(0, 2).cdf).pvalue > 0.001
    assert stats.kstest(time["b"], stats.expon(scale=4).cdf).pvalue > 0.001
    assert (time["c"] == -3).all()
    assert (np.diff(moved.t) >= 0).all()


def test_events_that_leave_the_window_are_accounted_for():
    streams = cp.EventStreams(["a", "a", "b", "b"], [1.0, 5.0, 5.0, 9.0], start=0, end=10)
    moved = cp.translate(streams, offset=[-2, 2])
    np.testing.assert_array_equal(moved.time, [3, 7])
    assert (moved.is_history.sum(), moved.num_dropped) == (1, 1)


def test_datetimes_shift_in_days():
    times = pd.to_datetime(["2020-01-01", "2020-01-09"])
    moved = cp.translate(cp.EventStreams(["a", "b"], times), offset=[0.5, 0])
    assert moved.time[0] == pd.Timestamp("2020-01-01 12:00")


def test_bad_noise_is_refused():
    streams = cp.simulate_hawkes(CHAIN, 1, 10)
    with pytest.raises(ValueError, match="non-negative"):
        cp.translate(streams, sd=-1)
    with pytest.raises(ValueError, match="do not exist"):
        cp.translate(streams, noise={"z": stats.norm()})
    with pytest.raises(TypeError, match="distribution or a function"):
        cp.translate(streams, noise=1.0)
