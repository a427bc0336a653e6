import dataclasses
import itertools
import pickle
import warnings
import weakref

import jax
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import contim_ppl as cp
from contim_ppl.data import base
from contim_ppl.data.ordering import sort_edges

ROWS = [("b", "a", 3), ("a", "b", 1), ("c", "a", 3), ("a", "c", 7), ("b", "a", 3), ("b", "c", 9)]


def make(rows=ROWS, **options):
    return cp.EdgeEvents(*zip(*rows, strict=True), **options)


def rows_of(events):
    return list(events.to_frame().itertuples(index=False, name=None))


def in_order(rows):
    return sorted(rows, key=lambda row: (row[2], row[0], row[1]))


def test_rows_are_sorted_and_duplicates_kept():
    events = make()
    assert rows_of(events) == in_order(ROWS)
    assert (len(events), events.start, events.end) == (6, 1, 9)
    assert (events.source.dtype, events.t.dtype) == (np.int32, np.float64)


@pytest.mark.parametrize("num_nodes", [5, 2**31 - 1])
@pytest.mark.parametrize("outlier", [0, 1e18])
def test_sorting_agrees_with_lexsort(num_nodes, outlier):
    rng = np.random.default_rng(0)
    source, target = rng.integers(num_nodes, size=(2, 3_000), dtype=np.int32)
    t = np.r_[rng.integers(-500, 500, 2_999) / 7, outlier]
    order = np.lexsort((target, source, t))
    for ours, given_column in zip(sort_edges(source, target, t), (source, target, t), strict=True):
        np.testing.assert_array_equal(ours, given_column[order])


@pytest.mark.parametrize(
    ("sender", "receiver", "nodes"),
    [
        (["10", "9"], ["2", "-1"], [-1, 2, 9, 10]),
        (["007", "7"], ["NA", "null"], ["007", "7", "NA", "null"]),
        ([" a ", "a"], ["b\t", "b"], ["a", "b"]),
        ([1, 2], ["x", "1"], ["1", "2", "x"]),
        ([1.0, 2.0], [2, 3], [1, 2, 3]),
        (["1.0", "2.0"], ["2", "3"], [1, 2, 3]),
        (["1.0", "1"], ["2", "3"], ["1", "1.0", "2", "3"]),
        (["0x10", "+1"], ["16", "1"], ["+1", "0x10", "1", "16"]),
        ([2**63 + 1, 2**63 + 2], [1, 2], [1, 2, 2**63 + 1, 2**63 + 2]),
        ([str(2**62), str(2**62 + 1)], [-(2**62), 0], [-(2**62), 0, 2**62, 2**62 + 1]),
        ([2**70, 1], [2, 2], ["1", str(2**70), "2"]),
        (["Jose\u0301", "A\u00a0B"], ["A B", "Jos\u00e9"], ["A B", "Jos\u00e9"]),
        (pd.Categorical(["z", "y"], ["z", "y", "w"]), np.array(["x", "x"]), ["x", "y", "z"]),
    ],
)
def test_labels(sender, receiver, nodes):
    events = cp.EdgeEvents(sender, receiver, [1, 2])
    assert events.nodes.tolist() == nodes
    assert events.node_index(nodes).tolist() == list(range(len(nodes)))
    assert events.node_index(events.sender).tolist() == events.source.tolist()


def test_node_index_keeps_shape_and_names_strangers():
    events = make(nodes=["d"])
    assert events.node_index("d") == 3
    assert events.node_index([["b"], ["a"]]).tolist() == [[1], [0]]
    with pytest.raises(ValueError, match="Unknown node 'zed'"):
        events.node_index(["a", "zed"])


def test_node_values_follow_node_order():
    events = make()
    ages = {"c": 30, "extra": 0, "a": 10, "b": 20}
    assert events.node_values(ages).tolist() == [10, 20, 30]
    frame = pd.DataFrame({"age": ages, "twice": pd.Series(ages) * 2})
    assert events.node_values(frame).tolist() == [[10, 20], [20, 40], [30, 60]]
    for lacking in ({"a": 1, "c": 2}, pd.Series({"a": 1, "b": np.nan, "c": 2})):
        with pytest.raises(ValueError, match="No value for node 'b'"):
            events.node_values(lacking)
    with pytest.raises(ValueError, match="More than one value for node 'a'"):
        events.node_values(pd.Series([1, 2, 3, 4], index=list("abca")))


def test_start_makes_history_and_end_is_counted():
    with pytest.warns(cp.DataWarning, match="1 event later than end"):
        events = make(start=3, end=8)
    assert (len(events), events.num_history, events.num_dropped) == (4, 1, 1)


def test_split_keeps_ties_together():
    train, test = make().split(0.4)
    assert (len(train), train.end, test.start, test.end) == (4, 3, 3, 9)
    assert (len(test), test.num_history) == (2, 4)
    assert train.nodes.tolist() == test.nodes.tolist()
    train, test = make().split(at=5.5)
    assert (len(train), train.end, len(test)) == (4, 5.5, 2)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=30), st.sets(st.integers(1, 11)))
def test_successive_windows_share_out_the_events(times, cuts):
    events = make([("a", "b", time) for time in times], start=0, end=12)
    bounds = [0, *sorted(cuts), 12]
    windows = [events.window(low, high) for low, high in itertools.pairwise(bounds)]
    assert [time for window in windows for time in window.time] == sorted(times)
    for window in windows:
        assert len(window.t) == sum(time <= window.end for time in times)


def test_self_loops_are_counted_and_their_nodes_kept():
    with pytest.warns(cp.DataWarning, match="2 self-loops") as caught:
        events = make([*ROWS, ("a", "a", 2), ("z", "z", 20)])
    assert caught[0].filename == __file__
    assert (len(events), events.num_self_loops, events.num_nodes, events.end) == (6, 2, 4, 9)


def test_undirected_events_are_stored_once():
    events = make(directed=False)
    assert rows_of(events) == in_order([(min(a, b), max(a, b), t) for a, b, t in ROWS])


def test_bipartite_sides():
    events = make([("u", "p", 1)], bipartite=True, nodes={"senders": ["v"], "receivers": ["q"]})
    assert events.nodes[events.can_send].tolist() == ["u", "v"]
    assert events.nodes[events.can_receive].tolist() == ["p", "q"]
    named = make([(1, 1, 1), (2, 1, 2)], bipartite=("user", "page"))
    assert rows_of(named) == [("user:1", "page:1", 1), ("user:2", "page:1", 2)]


@pytest.mark.parametrize(
    "presence",
    [
        {"c": (3, None), "a": (None, 7)},
        pd.DataFrame({"node": ["c", "a"], "join": [3, None], "leave": [None, 7]}),
        pd.DataFrame({"leave": [None, 7], "join": [3, None]}, index=["c", "a"]),
    ],
)
def test_presence(presence):
    events = make(presence=presence)
    assert events.t_join.tolist() == [-np.inf, -np.inf, 2]
    assert events.t_leave.tolist() == [6, np.inf, np.inf]


def test_gaps_are_sorted_and_merged():
    assert make(gaps=[(7, 8), (4, 6), (3, 5)]).t_gaps.tolist() == [[2, 5], [6, 7]]


def test_a_long_silence_is_pointed_out_until_it_is_declared():
    times = np.r_[np.arange(200), np.arange(400, 600)]
    rows = [("a", "b", time) for time in times]
    with pytest.warns(cp.DataWarning, match=r"201 days.*gaps=\[\(199, 400\)\]"):
        make(rows, unit="days")
    with warnings.catch_warnings(action="error"):
        assert make(rows, gaps=[(199, 400)]).summary()["longest_silence"] == 1
        make([(a, b, time * 15) for a, b, time in rows], unit="minutes")  # a weekend
        make([("a", "b", time) for time in np.random.default_rng(0).uniform(size=120)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.EdgeEvents([], [], []), "no events"),
        (lambda: cp.EdgeEvents([1, 2], [2], [1, 2]), "sender has 2, receiver has 1"),
        (lambda: cp.EdgeEvents([1, 2], [2, 1], [1, np.nan]), "time is missing.*row 1 "),
        (lambda: cp.EdgeEvents([1, 2], [2, 1], [np.inf, 1]), "infinite in row 0 "),
        (lambda: cp.EdgeEvents([1, None], [2, 1], [1, 2]), "sender is missing.*drop_missing"),
        (lambda: cp.EdgeEvents([1], [1], [1]), "from a node to itself"),
        (lambda: cp.EdgeEvents([2.0**60], [1], [1]), "too large to be exact"),
        (lambda: cp.EdgeEvents(["1.23457E+17"], [1], [1]), "spreadsheet has rounded"),
        (lambda: cp.EdgeEvents([[2, 3]], [1], [1]), "explode"),
        (lambda: cp.EdgeEvents(np.ones((2, 2)), [2, 3], [1, 2]), "one-dimensional"),
        (lambda: make(start=10, end=20), "excludes every event"),
        (lambda: make(start=5, end=2), "excludes every event"),
        (lambda: make(end=np.inf), "end must be one finite time"),
        (lambda: make(start="2024-01-01"), "start=.*numbers"),
        (lambda: make(gaps=[(2, 4)]), "holds 3 events"),
        (lambda: make(gaps=(4, 5)), "pair of times"),
        (lambda: make(gaps=[(5, 4)]), "ends before it starts"),
        (lambda: make(presence={"c": (4, None)}), "'c' has events outside"),
        (lambda: make(presence={"d": (4, None)}), "Unknown node 'd'"),
        (lambda: make(bipartite=True), "both send and receive"),
        (lambda: make([(1, 2, 3)], bipartite=True, nodes=[5]), "side of 5 is unknown"),
        (lambda: make().split(), "either a share"),
        (lambda: make().split(70), "between 0 and 1"),
        (lambda: make().split(at=9), "no test events"),
        (lambda: make().split(at=0), "no training events"),
        (lambda: make().window(20, 30), "leave nothing"),
        (lambda: cp.EdgeEvents.empty(1, 0, 1), "two nodes"),
        (lambda: cp.EdgeEvents.empty(3, 1, 1), "after start"),
        (lambda: make().aligned_to(make(directed=False)), "different kinds"),
        (lambda: make().aligned_to(make([(1, 2, "2024-01-01")])), "same kind of time"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_size_limit(monkeypatch):
    monkeypatch.setattr(base, "MAX_EVENTS", 5)
    with pytest.raises(ValueError, match="limit of 5"):
        make()


def test_incomplete_rows_are_dropped_on_request():
    with pytest.warns(cp.DataWarning, match="Dropped 2 rows of 8"):
        events = make([*ROWS, (" ", "z", 1), ("y", "b", None)], drop_missing=True)
    assert rows_of(events) == in_order(ROWS)
    assert (events.num_dropped, events.num_nodes) == (2, 3)


def test_aligned_to_converts_units_and_appends_nodes():
    other = make([("c", "d", 120)], unit="minutes", directed=False, presence={"d": (60, None)})
    mine = make(unit="hours", directed=False, gaps=[(4, 5)])
    aligned = mine.aligned_to(other)
    assert aligned.nodes.tolist() == ["c", "d", "a", "b"]
    assert aligned.timeline == other.timeline
    assert sorted((*sorted(row[:2]), row[2] / 60) for row in rows_of(aligned)) == sorted(
        rows_of(mine)
    )
    assert (aligned.source < aligned.target).all()
    assert aligned.t_gaps.tolist() == [[120, 180]]
    assert aligned.t_join.tolist() == [-np.inf, -60, -np.inf, -np.inf]


def test_aligned_dates_are_the_same_floats():
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(50) * 100_003, unit="s")
    whole = make([(1, 2, time) for time in times])
    late = make([(1, 2, time) for time in times[20:]])
    assert late.aligned_to(whole).t.tolist() == whole.t[20:].tolist()


def test_empty_window_and_replace():
    window = cp.EdgeEvents.empty(3, "2024-01-01", "2024-01-11")
    assert (len(window), window.nodes.tolist(), window.t_end) == (0, [0, 1, 2], 10)
    assert window.to_frame().empty
    assert window.summary()["longest_silence"] == 10
    filled = window.replace(source=[0], target=[2], t=[1.5])
    assert rows_of(filled) == [(0, 2, pd.Timestamp("2024-01-02 12:00"))]
    with pytest.raises(TypeError, match="sorce"):
        window.replace(sorce=[0])


def test_events_are_an_immutable_static_pytree():
    events = make()
    assert jax.tree.leaves(events) == []
    assert jax.jit(lambda events: len(events) + 0.0)(events) == 6
    assert events != make()
    assert {events: 1}[weakref.ref(events)()] == 1
    assert rows_of(pickle.loads(pickle.dumps(events))) == rows_of(events)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events.t_end = 0
    with pytest.raises(ValueError, match="read-only"):
        events.t[0] = 0


def test_changing_the_input_afterwards_changes_nothing():
    time, nodes = np.array([0.0, 1.0]), np.array([10**12, 1])
    events = cp.EdgeEvents(nodes, nodes[::-1], time)
    time[:], nodes[:] = 5, 5
    assert rows_of(events) == [(10**12, 1, 0.0), (1, 10**12, 1.0)]


def test_summary():
    summary = make(unit="days").summary()
    expected = {"events": 6, "nodes": 3, "pairs": 5, "span": 8, "resolution": 2, "ties": 2}
    expected |= {"duplicates": 1, "longest_silence": 4, "reciprocity": 0.8}
    assert {name: summary[name] for name in expected} == expected
    assert "Lags under 2 days cannot be resolved" in str(summary)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("When"),
        lambda frame: frame.set_index("When").rename_axis(None),
        lambda frame: frame.astype({"To": "category", "From": "string"}),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame[["From", "To", "When"]].set_axis(range(3), axis=1),
        lambda frame: frame.to_dict("list"),
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"To": pl.Categorical}),
        pa.Table.from_pandas,
    ],
)
def test_from_frame(convert):
    times = pd.to_datetime(["2024-01-01", "2024-07-01"]).tz_localize("Europe/London")
    frame = pd.DataFrame({"When": times, "To": ["NA", "007"], "From": ["007", "x"]})
    events = cp.EdgeEvents.from_frame(convert(frame))
    assert rows_of(events) == [("007", "NA", times[0]), ("x", "007", times[1])]
    assert events.timeline.timezone == "Europe/London"


def test_polars_series_are_columns():
    events = cp.EdgeEvents(pl.Series(["a", "b"]), pl.Series(["b", "c"]), pl.Series([2, 1]))
    assert rows_of(events) == [("b", "c", 1), ("a", "b", 2)]


@pytest.mark.parametrize("kind", [nx.MultiDiGraph, nx.MultiGraph])
def test_from_networkx(kind):
    graph = kind([(a, b, {"timestamp": time, "weight": 1}) for a, b, time in ROWS])
    graph.add_node("loner")
    events = cp.EdgeEvents.from_networkx(graph)
    assert rows_of(events) == rows_of(make(directed=graph.is_directed()))
    assert events.nodes.tolist() == ["a", "b", "c", "loner"]
