import io
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import contim_ppl as cp
from contim_ppl.results.manifest import Decoder, Encoder

pytestmark = pytest.mark.filterwarnings("ignore:Set aside")

# Two messages share a sender and a time, one names its own sender, and the times are unsorted.
SENDERS, TIMES = ["c", "a", "a", "b"], [9, 5, 5, 1]
LISTS = [["b", "c", "a"], ["d", "b"], ["c"], ["a"]]
MESSAGES = [("a", ["b", "d"], 5), ("a", ["c"], 5), ("b", ["a"], 1), ("c", ["a", "b"], 9)]


def messages_of(events):
    groups = events.to_frame().groupby(["message", "sender", "time"])["receiver"]
    return sorted((sender, sorted(names), time) for (_, sender, time), names in groups)


@pytest.fixture
def events():
    return cp.EdgeEvents(SENDERS, LISTS, TIMES)


@pytest.mark.parametrize("column", [list, pd.Series, pa.array, pl.Series])
def test_a_list_is_one_message(column):
    events = cp.EdgeEvents(SENDERS, column(LISTS), TIMES)
    assert messages_of(events) == MESSAGES
    assert (len(events), events.num_self_loops, events.num_nodes) == (6, 1, 4)


def test_lists_in_json_keep_integer_labels():
    file = io.StringIO(
        json.dumps([{"from": 1, "to": [2, 3], "t": 0}, {"from": 2, "to": 1, "t": 1}])
    )
    file.name = "mail.json"
    assert messages_of(cp.read_edges(file)) == [(1, [2, 3], 0), (2, [1], 1)]


@pytest.mark.parametrize("separator", [";", "; ", ", ", " ", "|"])
def test_email_addresses_are_split_unasked(separator):
    cells = [separator.join(f"{name}@example.org" for name in names) for names in LISTS]
    frame = pd.DataFrame({"from": [f"{name}@example.org" for name in SENDERS], "to": cells})
    events = cp.read_edges(io.StringIO(frame.assign(time=TIMES).to_csv(index=False)))
    assert events.nodes.tolist() == [f"{name}@example.org" for name in "abcd"]
    assert [len(names) for _, names, _ in messages_of(events)] == [2, 1, 1, 2]


@pytest.mark.parametrize(
    ("write", "separator"), [("; ".join, ";"), (",".join, ","), ("|".join, "|"), (str, ",")]
)
def test_other_lists_are_asked_about(write, separator):
    cells = [write(names) for names in LISTS]
    with pytest.raises(ValueError, match=rf"receiver_separator='\{separator}'.*separator=False"):
        cp.EdgeEvents(SENDERS, cells, TIMES)
    split = cp.EdgeEvents(SENDERS, cells, TIMES, receiver_separator=separator)
    assert messages_of(split) == MESSAGES
    whole = cp.EdgeEvents(SENDERS, cells, TIMES, receiver_separator=False)
    assert (sorted(whole.receiver), whole.message) == (sorted(cells), None)


@pytest.mark.parametrize("senders", [["Ann", "Bob"], ["Smith, K.", "Lee, J."]])
def test_a_name_with_a_comma_stays_whole(senders):
    events = cp.EdgeEvents(senders, ["Smith, J.", "Lee, K."], [1, 2])
    assert (events.receiver.tolist(), events.message) == (["Smith, J.", "Lee, K."], None)


@pytest.mark.parametrize(
    ("cell", "separator"), [("Smith, J.; Lee, K.;", ";"), ('"Smith, J.", "Lee, K."', ",")]
)
def test_names_with_commas_in_a_list(cell, separator):
    events = cp.EdgeEvents(["Ann"], [cell], [1], receiver_separator=separator)
    assert messages_of(events) == [("Ann", ["Lee, K.", "Smith, J."], 1)]


def test_a_separator_after_one_name_matters_only_if_that_name_is_known():
    assert cp.EdgeEvents(["a", "b"], [";", "amp;"], [1, 2]).receiver.tolist() == [";", "amp;"]
    with pytest.raises(ValueError, match="receiver_separator=';'"):
        cp.EdgeEvents(["a", "b"], ["b;", "a;"], [1, 2])


def test_an_empty_list_is_a_missing_receiver():
    with pytest.raises(ValueError, match=r"receiver is missing.*row 1"):
        cp.EdgeEvents(["a", "b"], [["b", "c"], []], [1, 2])


def test_messages_given_as_a_column(events):
    frame = events.to_frame()
    again = cp.EdgeEvents(frame.sender, frame.receiver, frame.time, message=frame.message)
    assert messages_of(again) == MESSAGES


def test_messages_follow_their_rows(events):
    train, test = events.split(at=5)
    assert (messages_of(train), messages_of(test)) == (MESSAGES[:3], MESSAGES[3:])
    assert messages_of(events.window(2, 5)) == MESSAGES[:2]
    assert messages_of(cp.EdgeEvents(SENDERS, LISTS, TIMES, start=2, end=9)) == [
        message for message in MESSAGES if message[2] > 2
    ]
    assert messages_of(events.aligned_to(cp.EdgeEvents(["d"], ["z"], [3]))) == MESSAGES
    undirected = cp.EdgeEvents(SENDERS, LISTS, TIMES, directed=False).to_frame()
    assert sorted(undirected.groupby("message").size()) == [1, 1, 2, 2]


def test_other_rows_have_no_messages(events):
    assert events.replace(source=events.target, target=events.source, t=events.t).message is None
    assert messages_of(events.replace(t_end=20.0)) == MESSAGES


def test_messages_are_saved(events):
    encoder = Encoder({})
    manifest = json.loads(json.dumps(encoder.record(events)))
    assert messages_of(Decoder({}, encoder.pools(), []).value(manifest)) == MESSAGES
    del manifest["fields"]["message"]
    assert Decoder({}, encoder.pools(), []).value(manifest).message is None
