"""Random events, written as people, spreadsheets and other programs write them."""

import csv
import dataclasses
import io

import numpy as np
import pandas as pd

LABELS = [
    [1, 2, 3, 17, 250, 4_000],
    ["Ann", "Bob", "Cy", "NA", "007", "7"],
    ["Muñoz", "Zoë Lee", "O'Neil", "D'Arcy", "van Dam", "José"],
    ["Smith, J.", "Lee, K.", "Ray, B.", "Fox, A."],
    ["ann@example.org", "bob@example.org", "#general", 'Cy "the" Fox'],
]
NAMES = {
    "sender": ["sender", "from", "Source", "caller_id"],
    "receiver": ["receiver", "to", "Target", "callee_id"],
    "stream": ["stream", "type", "Channel"],
    "time": ["time", "timestamp", "When"],
}
DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%y", "%B %d, %Y"]
CLOCKS = ["%H:%M", "%H:%M:%S", "%I:%M %p", "%H:%M:%S.%f"]
TITLES = [["Calls in 2024"], ["Exported", "2024-05-01"], ["# written by hand, twice"], []]


@dataclasses.dataclass(frozen=True)
class OrdinaryFile:
    contents: bytes
    events: list[tuple]  # the labels and the time of each, sorted


def ordinary_file(seed, roles):
    """A file whose columns are `roles` and a time, with every choice of form left to chance."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    size, labels, delimiter = pick([3, 12, 80]), pick(LABELS), pick(",,;\t| ")
    ends = [rng.permutation(len(labels))[: len(roles)] for _ in range(size)]
    columns = {
        pick(NAMES[role]): [labels[end[place]] for end in ends] for place, role in enumerate(roles)
    }
    named = list(zip(*columns.values(), strict=True)) or [()] * size
    times, written = _times(rng, pick, size, delimiter)
    columns |= written

    has_header = len(written) > 1 or rng.random() < 0.7
    if has_header and roles and rng.random() < 0.3:
        columns["remark"] = [pick(["", "late, sorry", "fine"]) for _ in range(size)]
    order = rng.permutation(list(columns)) if has_header else list(columns)
    rows = [list(row) for row in zip(*(columns[name] for name in order), strict=True)]
    rows = [rows[row] for row in rng.permutation(size)] if rng.random() < 0.3 else rows
    for _ in range(pick([0, 0, 2])):
        rows.insert(rng.integers(len(rows) + 1), pick([[], [""] * len(order)]))
    if has_header:
        case = pick([str, str.upper, str.title])
        title = [pick(TITLES) for _ in range(pick([0, 0, 2]))]
        rows = [*title, [case(name) for name in order], *rows]

    text = io.StringIO()
    quoting = pick([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
    ending = pick(["\n", "\r\n"])
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(rows)
    contents = text.getvalue().encode(pick(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    events = [(*map(str, names), time) for names, time in zip(named, times, strict=True)]
    return OrdinaryFile(contents, sorted(events))


def _times(rng, pick, size, delimiter):
    """Times in order, and the columns that spell them."""
    minutes = np.sort(rng.choice(200_000, size, replace=False))
    name, form = pick(NAMES["time"]), pick(["Unix", "decimal", "date", "date", "pair", "parts"])
    if form == "Unix":
        return list(1_700_000_000 + minutes), {name: (1_700_000_000 + minutes).tolist()}
    if form == "decimal":
        mark = pick(".,") if delimiter in ";\t" else "."
        return list(minutes / 4), {name: [f"{x / 4:.2f}".replace(".", mark) for x in minutes]}
    times = pd.Timestamp(pick(["1968-11-01", "1999-11-01", "2024-01-01"]))
    times += pd.to_timedelta(minutes, unit="min")
    days, clocks = times.strftime(pick(DAYS)), times.strftime(pick(CLOCKS))
    if form == "date":
        return list(times), {name: list(days + pick([" ", ", "]) + clocks)}
    if form == "pair":
        return list(times), {pick(["date", "day", "Datum"]): list(days), "time": list(clocks)}
    parts = ["year", "month", "day", "hour", "minute"]
    return list(times), {part: getattr(times, part).tolist() for part in parts}


def events_in(events, roles):
    frame = events.to_frame()
    labels = [frame[role].astype(str) for role in roles]
    return sorted(zip(*labels, frame["time"], strict=True))
