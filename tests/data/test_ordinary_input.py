"""Ordinary input gives the right events, or a refusal that names the argument to pass."""

import io
import struct
import warnings
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from ordinary_files import events_in, ordinary_file

import contim_ppl as cp

pytestmark = pytest.mark.filterwarnings("error::contim_ppl.DataWarning")

MORNING = pd.Timestamp("2024-01-13 09:30")


def edges(text, **options):
    return cp.read_edges(io.StringIO(text), **options)


def streams(text, **options):
    return cp.read_streams(io.StringIO(text), **options)


def times_of(events):
    return events.to_frame()["time"].tolist()


def events_at(times, **options):
    return cp.EdgeEvents(["a"] * len(times), ["b"] * len(times), times, **options)


@pytest.mark.parametrize(
    ("roles", "read"),
    [(["sender", "receiver"], cp.read_edges), (["stream"], cp.read_streams), ([], cp.read_streams)],
)
def test_random_ordinary_files_give_their_events_or_a_refusal(roles, read):
    num_files, num_refused = 120, 0
    for seed in range(num_files):
        file = ordinary_file(seed, roles)
        try:
            with warnings.catch_warnings(action="ignore", category=cp.DataWarning):
                events = read(io.BytesIO(file.contents))
        except ValueError as error:
            num_refused += 1
            assert "=" in str(error), seed  # noqa: PT017 (it names an argument)
        else:
            assert events_in(events, roles) == file.events, seed
    assert num_refused < 0.1 * num_files


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_first_events_that_lack_a_last_cell_are_kept(separator):
    text = "a,b,1700000000\nb,c,1700000060,late\nc,a,1700000120,fine\n".replace(",", separator)
    events = edges(text, sender=0, receiver=1, time=2)
    assert times_of(events) == [1700000000, 1700000060, 1700000120]


def test_a_first_row_of_another_width_is_never_dropped_if_it_may_be_an_event():
    text, roles = "a,5\nb,60,late\na,120,fine\n", {"stream": 0, "time": 1}
    with pytest.raises(ValueError, match="a, 5, may be an event or a title"):
        streams(text, **roles)
    assert times_of(streams(text, header=False, **roles)) == [5, 60, 120]
    with pytest.raises(ValueError, match="more cells in line 1"):
        streams("a,10,late\nb,20\na,30\n", **roles)


def test_a_title_that_stands_apart_is_not_read_as_an_event():
    rows = "Ann Lee,1700000000\nBob Ray,1700000060\nAnn Lee,1700000120\n"
    with pytest.raises(ValueError, match="may be an event or a title"):
        streams("Calls in May, 2024\n\n" + rows)
    assert len(streams(rows.replace("\n", "\n\n"))) == 3


STREAMS = "type,time\nZoë,2024-01-13 09:30\nbid,2024-02-01 17:05\n"
STREAM_SPELLINGS = {
    "semicolons": STREAMS.replace(",", ";"),
    "tabs": STREAMS.replace(",", "\t"),
    "spaces": STREAMS.replace(",", " "),
    "capitals": STREAMS.replace("type,time", "TYPE,Time"),
    "no header": STREAMS.split("\n", 1)[1],
    "title": "Trades in 2024\n\n" + STREAMS,
    "empty rows": STREAMS.replace("\n", "\r\n,\r\n\r\n"),
    "day first": "type;time\nZoë;13.01.2024 09:30\nbid;01.02.2024 17:05\n",
    "month names": 'type,time\nZoë,"Jan 13, 2024 at 9:30 a.m."\nbid,1 February 2024 5:05 PM\n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("spelling", STREAM_SPELLINGS)
def test_every_spelling_gives_the_clean_streams(spelling, encoding):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Read the file as Windows-1252")
        read = cp.read_streams(io.BytesIO(STREAM_SPELLINGS[spelling].encode(encoding)))
    assert events_in(read, ["stream"]) == [
        ("Zoë", MORNING),
        ("bid", pd.Timestamp("2024-02-01 17:05")),
    ]


def test_a_code_page_that_shows_only_late_in_the_file():
    text = "a,b,1\n" * 50_000 + "Zoë,b,2\n"
    with pytest.warns(cp.DataWarning, match="1252"):
        assert cp.read_edges(io.BytesIO(text.encode("cp1252"))).sender[-1] == "Zoë"


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("day,time", "2024-01-13,09:30:00"),
        ("time,Datum", "09:30,13.01.2024"),
        ("date,time", "20240113,9:30 AM"),
        ("year,month,day,time", "2024,1,13,09:30:00"),
        ("Day,Month,Year,Hour,Minute,Second", "13,Jan,2024,9,30,0"),
        ("date,hour,minute", "2024-01-13,9,30"),
        ("date,hour", "2024-01-13,09:30"),
        ("timestamp,day,hour", "2024-01-13 09:30,2024-01-13,9"),
    ],
)
def test_a_time_in_several_columns_is_joined(names, cells):
    assert times_of(edges(f"from,to,{names}\na,b,{cells}\n")) == [MORNING]
    assert times_of(streams(f"{names},type\n{cells},a\n")) == [MORNING]


def test_a_time_in_several_typed_columns_is_joined():
    ends = {"from": ["a"], "to": "b"}
    for parts in (
        {"day": MORNING.normalize(), "time": MORNING - MORNING.normalize()},
        {"year": 2024.0, "month": 1, "day": 13, "time": MORNING.time()},
    ):
        assert times_of(cp.EdgeEvents.from_frame(pd.DataFrame(ends | parts))) == [MORNING]


@pytest.mark.parametrize(
    ("names", "cells", "joined"),
    [
        (("visit", "time"), "2024-01-13,09:30:00", MORNING),
        (("day", "time"), "3,09:30:00", pd.Timedelta("3 days 09:30:00")),
        (("date", "hours"), "2024-01-13,9", MORNING.floor("h")),
    ],
)
def test_a_column_that_may_complete_the_time_is_asked_about(names, cells, joined):
    text = f"from,to,{','.join(names)}\na,b,{cells}\n"
    with pytest.raises(ValueError, match=rf"time=\('{names[0]}', '{names[1]}'\)"):
        edges(text)
    assert times_of(edges(text, time=names)) == [joined]


def test_other_parts_of_a_time_are_not_dropped():
    with pytest.raises(ValueError, match="'time' may hold only a part"):
        edges("from,to,day,time\na,b,2024-01-13,930\n")
    with pytest.raises(ValueError, match="time="):
        streams("2024-01-13,09:30:00\n2024-01-14,09:30:00\n")
    text = "from,to,day,time\na,b,45304,09:30\n"
    assert times_of(edges(text, time=("day", "time"), time_format="excel")) == [MORNING]


JODIE = (
    "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n"
    "0,0,0.0,0,0.1,0.2,0.3\n1,1,36.0,0,0.4,0.5,0.6\n"
)


@pytest.mark.parametrize(
    "options",
    [
        {"sender": "user_id", "receiver": "item_id"},
        {"sender": 0, "receiver": 1, "time": 2},
        {"sender": 0, "receiver": 1, "time": 2, "header": True},
    ],
)
def test_a_header_whose_last_name_covers_several_cells(options):
    events = edges(JODIE, bipartite=("user", "item"), **options)
    assert events_in(events, ["sender", "receiver"]) == [
        ("user:0", "item:0", 0.0),
        ("user:1", "item:1", 36.0),
    ]


def test_unusual_names_over_more_cells_are_listed():
    with pytest.raises(ValueError, match=r"'user_id', 'item_id'.*sender=, receiver="):
        edges(JODIE)


@pytest.mark.parametrize("time_format", [None, "%d/%m/%y"])
def test_two_digit_years_stay_together(time_format):
    with pytest.warns(cp.DataWarning, match="1968 to 1969"):
        events = events_at(["13/12/68", "14/01/69"], time_format=time_format)
    assert times_of(events) == [pd.Timestamp("1968-12-13"), pd.Timestamp("1969-01-14")]
    assert events_at(["13/12/99", "14/01/00"], time_format=time_format).t.tolist() == [0, 32]


@pytest.mark.parametrize(
    ("written", "time_format", "hours_apart"),
    [
        (["2024-03-30 09:00 CET", "2024-03-31 09:00 CET"], "%Y-%m-%d %H:%M %Z", 23),
        (["2024-03-30 09.00 CET", "2024-03-31 09.00 CET"], "%Y-%m-%d %H.%M %Z", 23),
        (["2024-03-30 09:00 CET", "2024-03-31 09:00 CEST"], None, 23),
        (["Sat Mar 09 09:00:00 EST 2024", "Sun Mar 10 09:00:00 EDT 2024"], None, 23),
        (["2024-03-30 09:00 GMT+5:30", "2024-03-31 09:00 GMT+5:30"], None, 24),
    ],
)
def test_a_named_zone_keeps_its_clock(written, time_format, hours_apart):
    events = events_at(written, time_format=time_format)
    assert np.diff(events.t) * 24 == pytest.approx([hours_apart])
    assert events.timeline.wall_clock(events.t) % 1 * 24 == pytest.approx([9, 9])


def test_an_ambiguous_zone_is_refused():
    with pytest.raises(ValueError, match=r"'CST'.*timezone="):
        events_at(["2024-03-30 09:00 CST"])


@pytest.mark.parametrize(
    ("written", "time_format"),
    [
        ("20240113T093000", None),
        ("2024-01-13T0930", None),
        ("13/01/2024 9h30", None),
        ("2024. 01. 13. 9:30", None),
        ("09:30 13/01/2024", None),
        (20240113093000, "%Y%m%d%H%M%S"),
        ("2024-01-13 930", "%Y-%m-%d %H%M"),
        ("13/Jan/2024:09:30:00", "%d/%b/%Y:%H:%M:%S"),
    ],
)
def test_compact_and_reordered_dates(written, time_format):
    assert times_of(events_at([written], time_format=time_format)) == [MORNING]


def test_a_year_is_not_taken_for_a_clock():
    events = events_at(["Jan 13 2024", "13 January 2024 9 PM"])
    assert times_of(events) == [pd.Timestamp("2024-01-13"), pd.Timestamp("2024-01-13 21:00")]


@pytest.mark.parametrize("written", ["Jan 5 09:30", "09:30", "2024-01-13 24:30", "2024-01-13 9:61"])
def test_a_date_with_a_part_absent_or_impossible_is_refused(written):
    with pytest.raises(ValueError, match="time_format="):
        events_at([written])


def test_rows_that_sum_up_the_table_are_not_events():
    with pytest.warns(cp.DataWarning, match="Skipped line [45], which sums up"):
        assert streams("type,time\na,1\nb,2\nTotal,3\nMean:,1.5\n").streams.tolist() == ["a", "b"]
    with pytest.warns(cp.DataWarning, match="Skipped line 3"):
        assert len(edges("from,to,time\na,b,1\nGrand total,,1\n")) == 1
    assert len(streams("type,time\ntotal,1\npartial,2\ntotal,3\n")) == 3


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_bins_are_labels(convert):
    frame = pd.DataFrame({"type": pd.cut([1, 5, np.nan, 2], [0, 3, 6]), "time": [1, 2, 3, 4]})
    with pytest.warns(cp.DataWarning, match="Dropped 1 row"):
        binned = cp.EventStreams.from_frame(convert(frame), drop_missing=True)
    assert events_in(binned, ["stream"]) == [("(0, 3]", 1), ("(0, 3]", 4), ("(3, 6]", 2)]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1.5\n20.25\n", {}),
        ("spikes\n1.5\n20.25\n", {}),
        ("Cell 4\n\nTime (s)\n1,5\n20,25\n", {}),
        (",time\n0,1.5\n1,20.25\n", {}),
        ("time,note\n1.5,a\n20.25,b\n", {"stream": False}),
    ],
)
def test_times_alone_are_one_stream(text, options):
    assert events_in(streams(text, **options), ["stream"]) == [("0", 1.5), ("0", 20.25)]


def test_a_slice_of_text_with_a_blank():
    labels = pa.array(["header", "ann", "", "bob"])[1:]
    with pytest.warns(cp.DataWarning, match="Dropped 1 row"):
        read = cp.EventStreams(labels, [1, 2, 3], drop_missing=True)
    assert read.streams.tolist() == ["ann", "bob"]


def test_a_column_of_messages():
    events = edges("id,from,to,time\nx,a,b,1\nx,a,c,1\ny,a,d,1\n", message="id")
    assert events.message.tolist() == [0, 0, 1]


def test_a_short_row_with_a_huge_cell_is_kept():
    body = '"' + "Hello, you. " * 20_000 + '"'
    assert len(edges(f"from,to,t,body,seen\nb,a,1,Hi,no\nb,a,2,Hi,no\na,b,3,{body}\n")) == 3


def test_a_deflate64_zip_is_named(tmp_path):
    path = tmp_path / "events.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("events.csv", "a,b,1\n")
    contents = bytearray(path.read_bytes())
    for signature, offset in ((b"PK\x03\x04", 8), (b"PK\x01\x02", 10)):
        struct.pack_into("<H", contents, contents.index(signature) + offset, 9)  # the method
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=r"events\.zip.*Deflate64.*Extract"):
        cp.read_edges(path)


def test_a_title_with_two_cells_is_not_taken_for_an_event():
    text = "Calls in May, 2024\nann,5\nbob,7\nann,9\n"
    with pytest.raises(ValueError, match="header=False"):
        cp.read_streams(io.StringIO(text))
    assert len(cp.read_streams(io.StringIO(text), header=False)) == 4
    assert list(cp.read_streams(io.StringIO(f"# {text}")).streams) == ["ann", "bob"]
