import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import contim_ppl as cp
from contim_ppl.data.io import files

CLEAN = "sender,receiver,time\n007,NA,0.5\nMuñoz,7,12.25\nNA,Muñoz,1234.75\n"
HEADER, BODY = CLEAN.split("\n", 1)
EXPECTED = [("007", "NA", 0.5), ("Muñoz", "7", 12.25), ("NA", "Muñoz", 1234.75)]
FRAME = pd.DataFrame(EXPECTED, columns=["sender", "receiver", "time"])


def rows_of(events):
    return list(events.to_frame().itertuples(index=False, name=None))


@pytest.fixture
def read(tmp_path):
    def write_and_read(contents, name="events.csv", **options):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return cp.read_edges(path, **options)

    return write_and_read


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def workbook(**sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return buffer.getvalue()


SPELLINGS = {
    "no header": BODY,
    "no final newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "".join(f"  {a:<8} {b:>8}   {t} \n" for a, b, t in EXPECTED),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": BODY.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.75", '"1,234.75"'),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "padded": FRAME.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).replace(",", ", "),
    "row numbers": FRAME.to_csv(),
    "row numbers under #": "#" + FRAME.to_csv(),
    "R's write.table": '"to" "from" "t"\n'
    + "".join(f'"{n}" "{b}" "{a}" {t}\n' for n, (a, b, t) in enumerate(EXPECTED, 1)),
    "other names and order": FRAME.set_axis(["Caller ID", "callee_id", "Time (s)"], axis=1)
    .iloc[:, ::-1]
    .to_csv(index=False),
    "title": "Calls, 2024\n\nExported,2024-05-01\n" + CLEAN,
    "padded title": "Calls,,\n,,\n" + CLEAN,
    "separator line": "sep=,\n" + CLEAN,
    "long preamble": "# a note, with a comma\n" * 300 + BODY,
    "commented header": "# Nodes: 4 Edges: 3\n# ToNodeId FromNodeId time\n"
    + "".join(f"{b} {a} {t}\n" for a, b, t in EXPECTED),
    "comments between": CLEAN.replace("Muñoz,7", "# checked\n# a,b,3\n%% x\nMuñoz,7"),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators, no header": BODY.replace("\n", ",\n"),
    "optional last column": HEADER + ",note\n" + BODY.replace("0.5", '0.5,"two\nlines, too"'),
    "inch mark": HEADER + ",note\n" + BODY.replace("\n", ',5" disk\n'),
    "time first": "".join(f"{t},{a},{b}\n" for a, b, t in EXPECTED),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_events(read, spelling):
    with warnings.catch_warnings(action="error"):
        assert rows_of(read(SPELLINGS[spelling])) == EXPECTED


FORMATS = {
    "a.csv.gz": lambda: gzip.compress(CLEAN.encode()),
    "a.CSV.BZ2": lambda: bz2.compress(CLEAN.encode()),
    "a.txt.xz": lambda: lzma.compress(CLEAN.encode()),
    "a.zip": lambda: zipped(**{"in/a.csv": CLEAN, "__MACOSX/in/._a.csv": "x"}),
    "a.parquet": FRAME.to_parquet,
    "a.xlsx": lambda: workbook(notes=pd.DataFrame({"Read me": ["Hello"]}), calls=FRAME),
    "a.jsonl": lambda: FRAME.to_json(orient="records", lines=True),
    "a.jsonl.gz": lambda: gzip.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "a.json": lambda: FRAME.to_json(orient="records", indent=2),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_clean_events(read, name):
    assert rows_of(read(FORMATS[name](), name)) == EXPECTED


def test_a_guessed_code_page_is_reported(read):
    with pytest.warns(cp.DataWarning, match="1252.*encoding="):
        assert rows_of(read(CLEAN.encode("cp1252"))) == EXPECTED


def test_open_files():
    assert rows_of(cp.read_edges(io.StringIO(CLEAN))) == EXPECTED
    assert rows_of(cp.read_edges(io.BytesIO(CLEAN.encode()))) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "from,to,date,time\na,b,13/01/2024,09:30\n",
        "time,date,from,to\n09:30:00,2024-01-13,a,b\n",
        "a b 2024-01-13 09:30:00\n",
        "from to time\na b 2024-01-13 09:30:00\n",
        "from to date time\na b 2024-01-13 09:30:00\n",
        "1/13/2024 9:30 AM a b\n",
    ],
)
def test_date_and_clock_in_two_columns(read, text):
    assert rows_of(read(text)) == [("a", "b", pd.Timestamp("2024-01-13 09:30"))]


def test_a_date_column_does_not_hide_an_unnamed_clock(read):
    text = "from,to,date,hh:mm\na,b,2024-01-13,09:30\n"
    with pytest.raises(ValueError, match=r"time=\('date', 'hh:mm'\)"):
        read(text)
    assert read(text, time="date").start == pd.Timestamp("2024-01-13")
    assert read(text, time=("date", "hh:mm")).start == pd.Timestamp("2024-01-13 09:30")


def test_date_and_clock_as_typed_cells(read):
    moment = pd.Timestamp("2024-01-13 09:30")
    frame = pd.DataFrame(
        {"from": ["a"], "to": "b", "date": moment.normalize(), "time": moment.time()}
    )
    assert cp.EdgeEvents.from_frame(frame).start == moment
    assert read(workbook(a=frame), "a.xlsx").start == moment


@pytest.mark.parametrize("delimiter", ",;|\t ")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("names", [['Cy "the" Fox', '5" disk'], ["Smith, J.", "Ray, B."]])
def test_quotes_do_not_hide_the_separator(read, delimiter, quoting, header, names):
    rows = [(*names, 10), (*names[::-1], 20), (*names, 30)]
    frame = pd.DataFrame(rows, columns=FRAME.columns)
    text = frame.to_csv(sep=delimiter, quoting=quoting, header=header, index=False)
    assert rows_of(read(text)) == rows


def test_rows_of_unequal_length_do_not_hide_the_separator(read):
    with pytest.warns(cp.DataWarning, match="Dropped 1 row"):
        assert len(read("a,b,1\nb,a,2\nc,a\na,c,4\n", drop_missing=True)) == 3


def test_a_whole_email_in_a_cell(read):
    assert len(read('from,to,t,body\na,b,1,"' + "Hello, you.\n" * 200_000 + '"\nb,a,2,Hi\n')) == 2
    assert len(read('from,to,t,body\na,b,1,"' + "Hello, you. " * 20_000 + '"\nb,a,2,Hi\n')) == 2


def test_json_keeps_long_numbers_exact(read):
    records = [{"from": 2**63 + 1, "to": "007", "t": 10**18 + n} for n in (1, 2)]
    events = read("\n".join(map(json.dumps, records)), "a.jsonl")
    assert rows_of(events) == [(str(2**63 + 1), "007", 10**18 + n) for n in (1, 2)]


def test_hashtags_are_labels(read):
    assert rows_of(read("#a,#b,1\n##c,#a,2\n")) == [("#a", "#b", 1), ("##c", "#a", 2)]
    assert rows_of(read("#a #b 1\n##c #a 2\n")) == [("#a", "#b", 1), ("##c", "#a", 2)]
    with pytest.warns(cp.DataWarning, match='"#" in line 2'):
        read("1 2 10\n#1 3 11\n2 1 12\n")


def test_a_skipped_line_that_may_be_an_event_is_reported(read):
    with pytest.warns(cp.DataWarning, match="Skipped line 1"):
        assert len(read("1 2\n1 3 11\n2 1 12\n")) == 2


TIME_FIRST = "".join(f"{20 * n} {n % 7} {n % 5 + 7 * (n % 5 == n % 7)}\n" for n in range(1, 60))
DOUBTS = [
    ("", "empty", None),
    (HEADER + "\n", "no events", None),
    (
        "x,y,z\na,b,1\n",
        "'x', 'y', 'z'.*sender=, receiver=, time=",
        {"sender": "X", "receiver": 1, "time": -1},
    ),
    ("source,from,to,t\nweb,a,b,1\n", "which column is the sender", {"sender": "from"}),
    (
        "a,b,4,1\n",
        r"4 columns and no header.*3 \(starting '1'\)",
        {"sender": 0, "receiver": 1, "time": 3},
    ),
    (TIME_FIRST, "unlike times", {"time": 0}),
    ("0.5 1 2\n1.5 2 3\n", "unlike times", {"time": 0}),
    (
        "0,1,2\n5,6,1700000000\n",
        "header=True or header=False",
        {"header": True, "sender": 0, "receiver": 1, "time": 2},
    ),
    ("a,b,01/02/2024\n", "dayfirst", {"dayfirst": True}),
    ("a,b,20240131\nb,a,20240201\n", 'time_format="%Y%m%d"', {"time_format": "%Y%m%d"}),
    ("a;b;1,234\nb;a;2,500\n", "decimal=", {"decimal": ","}),
    ("a;b;1.234\nb;a;987\n", "decimal=", {"decimal": ","}),
    (CLEAN + "\n# note\na,,3\nb,c\n", "lines 7, 8.*drop_missing", {"drop_missing": True}),
    ("a,b,\nb,c,1\nc,a,2\n", "time is missing.*line 1", {"drop_missing": True}),
    ("1 2 3\n1 4\n2 1 5\n", "missing.*line 2", {"drop_missing": True}),
    (CLEAN + "a,b,soon\n", "line 5 .*'soon'", None),
    (CLEAN + CLEAN, "line 5 .*'time'", None),
    (CLEAN + "a,b,1,5\n", "more cells in line 5", None),
    (HEADER + "\na,b,1,5\nb,a,2,5\n", "more cells in lines 2, 3", None),
    (HEADER + ',note\na,b,1,"oops\nb,a,2,fine\nb,c,3,ok\n', "quotation mark.*line 2", None),
    (HEADER + ',note\na,b,1,"oops\nb,a,2,fine\nb,c,3,"ok"\n', "quotation mark.*line 2", None),
    (b"\x00\x81\x8d\xff" * 50, "encoding=", None),
    ("just words\n", "no events|too few", None),
]


@pytest.mark.filterwarnings("ignore::contim_ppl.DataWarning")
@pytest.mark.parametrize(("text", "message", "remedy"), DOUBTS)
def test_doubtful_files_are_refused_and_the_remedy_works(read, text, message, remedy):
    with pytest.raises(ValueError, match=f"events.csv.*({message})"):
        read(text)
    if remedy:
        assert len(read(text, **remedy)) > 0


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.gz", lambda: gzip.compress(CLEAN.encode())[:-9], "Cannot decompress"),
        ("a.zip", lambda: zipped(a=CLEAN, b=CLEAN), "holds 2 files"),
        ("a.xlsx", lambda: workbook(may=FRAME, june=FRAME), "'may', 'june'.*sheet="),
        ("a.xlsx", lambda: workbook(a=FRAME)[:-99], "workbook"),
        ("a.xlsx", lambda: workbook(a=FRAME.assign(sender=2**60)), "spreadsheet has rounded"),
        ("a.xlsx", lambda: workbook(a=FRAME.assign(time=[1, None, 2])), "missing.*row 5"),
        ("a.parquet", lambda: FRAME.to_parquet()[:-9], "[Pp]arquet"),
        ("a.jsonl", lambda: '{"from": 1, "to": 2, "t": 3}\n\n{"from": 1', "Line 3 is not JSON"),
        ("a.jsonl", lambda: '{"from": [2, 3], "to": 1, "t": 3}', "sender column holds lists"),
    ],
)
def test_faulty_containers_are_named(read, name, contents, message):
    with pytest.raises(ValueError, match=message):
        read(contents(), name)


def test_options_for_what_is_not_detected(read):
    assert read(workbook(a=FRAME, b=FRAME[:1]), "a.xlsx", sheet="b").nodes.tolist() == ["007", "NA"]
    assert read("Ольга,Иван,1\n".encode("cp1251"), encoding="cp1251").sender[0] == "Ольга"
    assert rows_of(read("1 2\t5\n2 3\t6\n", delimiter=" ")) == [(1, 2, 5), (2, 3, 6)]
    with pytest.raises(ValueError, match=r"no column 'who'.*'sender', 'receiver', 'time'"):
        read(CLEAN, sender="who")


def test_spreadsheet_day_numbers(read):
    with pytest.warns(cp.DataWarning, match='time_format="excel"'):
        read("a,b,45296.5\n")
    assert read("a,b,45296.5\n", time_format="excel").start == pd.Timestamp("2024-01-05 12:00")


def test_a_missing_extra_is_named(read, monkeypatch):
    contents = workbook(a=FRAME)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"contim-ppl\[excel\]"):
        read(contents, "a.xlsx")


@pytest.mark.parametrize("name", ["a.csv", "a.gz"])
def test_size_limit(read, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_BYTES", 1_000)
    contents = BODY.encode() * 100
    with pytest.raises(ValueError, match="more than the limit"):
        read(gzip.compress(contents) if name == "a.gz" else contents, name)


def test_what_only_the_last_rows_of_a_long_file_show(read):
    text = "sender,receiver,time\n" + "".join(f"7,8,{n}\n" for n in range(400_000))
    events = read((text + "007,Zoë,400000.5\n").encode())
    assert events.nodes.tolist() == ["007", "7", "8", "Zoë"]
    assert (len(events), events.end) == (400_001, 400_000.5)
    with pytest.raises(ValueError, match="line 400003"):
        read(text + "\n7,8\n")


LABELS = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=6, unique=True),
    st.lists(
        st.text("ab07 ,;'\"$é李|", min_size=1, max_size=6).map(str.strip).filter(bool),
        min_size=2,
        max_size=6,
        unique=True,
    ),
)
TIMES = {
    "integers": lambda seconds: seconds,
    "floats": lambda seconds: seconds / 7e4,
    "naive": lambda seconds: pd.to_datetime(seconds * 1_001, unit="ms"),
    "aware": lambda seconds: pd.to_datetime(seconds, unit="s", utc=True).tz_convert("US/Eastern"),
    "durations": lambda seconds: pd.to_timedelta(seconds, unit="s"),
}
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t"),
    "a.txt": lambda frame, path: frame.to_csv(path, sep=";", index=False, encoding="utf-16"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.jsonl": lambda frame, path: frame.astype(str).to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(labels=LABELS, kind=st.sampled_from(list(TIMES)), seed=st.integers(0, 99))
def test_round_trip(tmp_path_factory, name, labels, kind, seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 30)
    pairs = [[labels[i] for i in rng.permutation(len(labels))[:2]] for _ in range(size)]
    times = TIMES[kind](rng.integers(1_600_000_000, 1_700_000_000, size))
    events = cp.EdgeEvents(*zip(*pairs, strict=True), times, receiver_separator=False)
    path = tmp_path_factory.getbasetemp() / name
    WRITERS[name](events.to_frame(), path)
    assert rows_of(cp.read_edges(path, receiver_separator=False)) == rows_of(events)
    assert sorted((str(a), str(b), t) for a, b, t in rows_of(events)) == sorted(
        (str(a), str(b), t) for (a, b), t in zip(pairs, times, strict=True)
    )
