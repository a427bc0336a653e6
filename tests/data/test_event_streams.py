import jax
import numpy as np
import pandas as pd
import pytest

import contim_ppl as cp


def two_runs(**options):
    return cp.EventStreams(
        ["y", "x", "x", "y", "x", "x"], [5, 2, 5, 1, 8, 4], list("bbbaaa"), **options
    )


def as_lists(nested):
    return [[times.tolist() for times in run] for run in nested]


def test_rows_are_sorted_by_realization_then_time():
    streams = two_runs(streams=["z"])
    assert streams.to_frame().to_numpy().tolist() == [
        ["y", 1, "a"],
        ["x", 4, "a"],
        ["x", 8, "a"],
        ["x", 2, "b"],
        ["x", 5, "b"],
        ["y", 5, "b"],
    ]
    assert streams.streams.tolist() == ["x", "y", "z"]
    assert (streams.start.tolist(), streams.end.tolist()) == ([1, 2], [8, 5])
    assert jax.tree.leaves(streams) == []


def test_bounds_per_realization():
    with pytest.warns(cp.DataWarning, match="1 event later than end"):
        streams = two_runs(start={"b": 3, "a": 0}, end=[6, 9])
    assert streams.is_history.tolist() == [False, False, True, False, False]
    assert as_lists(streams.to_tick()) == [[[4], [1]], [[2], [2]]]


def test_tick_round_trip_keeps_empty_streams_and_realizations():
    nested = [[[1.5, 2.0], [], [7.0]], [[], [], []], [[3.0], [], [1.25, 3.0]]]
    streams = cp.EventStreams.from_tick(nested, end=[10, 11, 12])
    assert as_lists(streams.to_tick()) == nested
    assert (streams.start.tolist(), streams.end.tolist()) == ([0, 0, 0], [10, 11, 12])
    single = cp.EventStreams.from_tick([np.array(times) for times in nested[0]])
    assert (as_lists(single.to_tick()), single.start, single.end) == (nested[:1], 0, 7)


def test_split_cuts_each_realization():
    train, test = two_runs().split(0.4)
    assert (train.end.tolist(), train.time.tolist()) == ([1, 2], [1, 2])
    assert (test.time.tolist(), len(test.t)) == ([4, 8, 5, 5], 6)
    train, test = two_runs().split(at=6)
    assert (train.end.tolist(), test.time.tolist()) == ([6, 5], [8])


def test_from_edges():
    columns = (["a", "b", "a"], ["b", "c", "c"], [1, 2, 9])
    streams = cp.EventStreams.from_edges(cp.EdgeEvents(*columns, end=10, gaps=[(2, 8)]))
    assert as_lists(streams.to_tick()) == [[[0], [1], []], [[1], [], []]]
    assert (streams.start.tolist(), streams.end.tolist()) == ([1, 8], [2, 10])
    undirected = cp.EventStreams.from_edges(cp.EdgeEvents(*columns, start=2, directed=False))
    assert as_lists(undirected.to_tick()) == [[[7], [0], [0, 7]]]
    assert undirected.is_history.sum() == 2


def test_from_edges_with_an_event_that_ends_a_leading_gap():
    edges = cp.EdgeEvents([1, 1], [2, 2], [5, 9], start=0, end=12, gaps=[(0, 5), (9, 12)])
    streams = cp.EventStreams.from_edges(edges)
    assert (streams.start, streams.end, len(streams)) == (5, 9, 2)


def test_empty_and_aligned_to():
    window = cp.EventStreams.empty(["y", "w"], 0, [60, 120], "minutes")
    assert (len(window), window.num_realizations, window.t_end.tolist()) == (0, 2, [60, 120])
    aligned = two_runs(unit="hours").aligned_to(window)
    assert aligned.streams.tolist() == ["w", "y", "x"]
    assert aligned.stream.tolist() == two_runs().stream.tolist()
    assert aligned.t.tolist() == [60, 240, 480, 120, 300, 300]


def test_resolution_ignores_steps_between_realizations():
    assert cp.EventStreams([0] * 4, [0, 10, 11, 31], [0, 0, 1, 1]).resolution == 10


def test_summary():
    summary = two_runs(streams=["z"], end=10).summary()
    expected = {"events": 6, "empty_streams": 1, "span": 17, "ties": 1, "longest_silence": 5}
    assert {name: summary[name] for name in expected} == expected


def test_files_and_frames(tmp_path):
    frame = two_runs().to_frame()
    path = tmp_path / "streams.csv"
    frame.set_axis(["Event type", "t", "Trial"], axis=1).to_csv(path)
    pd.testing.assert_frame_equal(cp.read_streams(path).to_frame(), frame)
    pd.testing.assert_frame_equal(cp.EventStreams.from_frame(frame).to_frame(), frame)
    path.write_text("0.5 bid\n1.5 ask\n")
    assert cp.read_streams(path).stream.tolist() == ["bid", "ask"]
    path.write_text("10 0\n15 1\n17 0\n")
    with pytest.raises(ValueError, match="Pass stream=, time="):
        cp.read_streams(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.EventStreams([], []), "no events"),
        (lambda: cp.EventStreams.from_tick([]), "no events"),
        (lambda: cp.EventStreams([1], [1], [1, 2]), "differ in length"),
        (lambda: two_runs(end=[9, 9, 9]), "3 times for 2 realizations"),
        (lambda: two_runs(end={"a": 9}), "No value for realization 'b'"),
        (lambda: two_runs(start=6), "'b' ends before it starts"),
        (lambda: two_runs(start=20, end=30), "excludes every event"),
        (lambda: cp.EventStreams.from_tick([[[1.0]], [[1.0], [2.0]]]), "same streams"),
        (lambda: cp.EventStreams.from_tick([[[1.0]], [[]]]), "Give end="),
        (lambda: two_runs(realizations=["c"]), "'c' has no events.*Give start= and end="),
        (lambda: two_runs(gaps=[(3, 4.5)]), "gap from 3 to 4.5 holds 1 event, the first at 4"),
        (lambda: two_runs(gaps={"c": [(2, 3)]}), "Unknown realization 'c'"),
        (lambda: two_runs(gaps={"a": (2, 3)}), "pair of times"),
        (lambda: cp.EventStreams.from_tick([1.0, 2.0]), "one array of times per stream"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
