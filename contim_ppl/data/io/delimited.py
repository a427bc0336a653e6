"""Delimited text as a table: `csv.Sniffer` finds the separator and Arrow parses."""

import contextlib
import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from contim_ppl.data.columns import made_of, matches
from contim_ppl.data.messages import RowError, warn
from contim_ppl.data.table import HEAD_ROWS, NameCounter, Table, has_time
from contim_ppl.data.time_parts import rejoin_dates

_DELIMITERS = "\t;|,"  # in order of preference: cells often hold the later ones
_MARK = re.compile(f"[{_DELIMITERS}]")
_ONE_COLUMN = "\x1f"  # a separator that text does not hold
_COMMENT = r"^\s*[#%]+(\s|[-=*!]|$)"  # "#general" is a label
_is_remark = re.compile(rf"{_COMMENT}|\s*$").match
_TOTAL = r"(?i)(grand )?(totals?|sum|summe|gesamt|totale|totaal|mean|average)\W*(\(.*\))?"
_QUOTED = r'(?<!\w)("[^"]*("|$))+'  # not the mark for inches in 5" disk
_QUOTED_BLOCK_BYTES = 2**24  # a row must fit in a block, and a quoted cell can be a whole email


def read_delimited(
    data: bytes,
    count_names: NameCounter,
    delimiter: str | None,
    header: bool | None,
    noun: str = "line",
) -> Table:
    """Parse UTF-8 text, keeping every cell as it was typed. `noun` is what to call a row."""
    delimiter = delimiter or _sniff(_head(data), count_names)
    if len(delimiter) != 1:
        raise ValueError('delimiter must be one character; " " stands for any run of spaces.')
    data = _without_padding(data, delimiter)
    names, first, width = _find_header(_cells(_head(data), delimiter), count_names, header, noun)
    columns, numbers, odd_rows = _parse(data, delimiter, first, width)
    columns += [pa.chunked_array([pa.repeat("", len(numbers))]) for _ in (names or [])[width:]]
    if odd_events := _odd_events(odd_rows, delimiter, width):
        columns, numbers = _with_rows(columns, numbers, odd_events, noun)
    if not (is_event := _is_event(columns, numbers, noun)).all():
        columns, numbers = [column.filter(is_event) for column in columns], numbers[is_event]
    while len(columns) > len(names or [0]) and _is_blank(columns[-1]):
        columns.pop()
    if delimiter == " " and len(columns) != len(names or []):
        columns = rejoin_dates(columns)
    if names and (surplus := len(columns) - len(names)) > 0:
        counts = [str(n + 1) for n in range(min(len(numbers), HEAD_ROWS))]
        if surplus == 1 and len(counts) > 2 and columns[0][:HEAD_ROWS].to_pylist() == counts:
            names = ["", *names]  # R's write.table gives its row numbers no name
        elif (surplus > 1 or "feat" in names[-1].lower()) and not count_names(names[-1:]):
            names += [""] * surplus  # the last name covers a list of features, as in JODIE's files
        else:
            is_wide = np.any([matches(column, r"\S") for column in columns[len(names) :]], axis=0)
            raise _too_many_cells(numbers[is_wide], noun, len(names))
    return Table(names, len(columns), columns.__getitem__, (noun, numbers), delimiter)


def _head(data: bytes) -> list[str]:
    """The first lines, however many comments come among them."""
    lines, count = io.TextIOWrapper(io.BytesIO(data), "utf-8"), itertools.count()
    return list(itertools.takewhile(lambda s: _is_remark(s) or next(count) < HEAD_ROWS, lines))


def _sniff(head: list[str], count_names: NameCounter) -> str:
    """The separator of the header, if that has a usual name, or else of the typical lines."""
    lines = [line for line in head if not _is_remark(line)]
    untimed = (line for line in lines if not has_time(re.split('[\t;|, "]', line)))
    scores = {line: count_names(_MARK.split(line)) for line in untimed}
    header = max(scores, key=scores.__getitem__, default="")
    is_named = scores.get(header, 0) >= max(count_names(header.split()), 1)
    if not is_named and any(count_names(line.split()) > 2 for line in scores):
        return " "  # a title can have two usual names among its words, but hardly three
    # Quotes, titles and rows of unequal length each mislead the sniffer.
    lines = re.sub(_QUOTED, "x", header if is_named else "".join(lines)).splitlines() or [""]
    counts = [(line, len(_MARK.findall(line))) for line in lines[len(lines) // 3 :]]
    usual = statistics.mode(count for _, count in reversed(counts))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        sample = "\n".join(line for line, count in counts if count == usual)
        return sniffer.sniff(sample, _DELIMITERS).delimiter
    except csv.Error:  # there is none: this is one column, or columns aligned with spaces
        return _ONE_COLUMN if is_named else " "


def _cells(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    with contextlib.suppress(csv.Error):  # a huge cell ends the sample
        for row in csv.reader(lines, delimiter=delimiter):
            yield [cell.strip() for cell in row]


def _find_header(
    head: Iterator[list[str]], count_names: NameCounter, header: bool | None, noun: str
) -> tuple[list[str] | None, int, int]:
    """The columns' names or None, the number of the first event's row, and the events' width."""
    rows = {number: row for number, row in enumerate(head, 1) if any(row)}
    if not (plain := [number for number, row in rows.items() if not re.match(_COMMENT, row[0])]):
        raise ValueError("There are no events: it is empty.")
    timed = [number for number in plain if has_time(rows[number])]
    filled = {number: 1 + sum(map(bool, row[1:])) for number, row in rows.items()}
    width = statistics.mode(len(rows[number]) for number in reversed(timed or plain))
    fewest = min(2, max(filled[number] for number in timed or plain))  # a title fills one cell
    wide = [n for n in plain if len(rows[n]) == width and filled[n] >= fewest] or plain
    first = wide[0]

    names = {n: _uncommented(rows[n], width) for n in rows if n == first or n not in timed}
    names = {number: row for number, row in names.items() if number in plain or len(row) == width}
    # A row of events can match two names by chance, with labels like "to", but not three.
    scores = {number: count_names(row) - has_time(row) for number, row in names.items()}
    shorter = [n for n in plain if n < first and n not in timed and filled[n] > 2]  # than events
    if header is False:
        above = 0
    elif max(scores.values()) >= fewest:
        above = max(scores, key=scores.__getitem__)
    elif first not in timed and all(rows[first][1:]):
        above = first
    elif shorter and (header or scores[shorter[-1]]):
        above = shorter[-1]
    elif header:
        above = first
    else:
        above = 0
        _check_not_numbered_header([rows[number] for number in wide[:2]])
        _check_not_title({number: rows[number] for number in wide})
    if not above:
        first = _first_event({n: rows[n] for n in plain if n <= first}, rows[wide[-1]], header)

    events = [n for n in wide if n in timed and all(rows[n])] if above else plain
    if skipped := [number for number in events if number < (above or first)]:
        warn(RowError("Skipped {rows} above the table.", np.array(skipped)).numbered(noun))
    return names.get(above), above + 1 if above else first, width


def _uncommented(row: list[str], width: int) -> list[str]:
    name = row[0].lstrip("#% ")
    return row[1:] if row[0] and not name and len(row) > width else [name or row[0], *row[1:]]


def _check_not_numbered_header(rows: list[list[str]]) -> None:
    first = rows[0][1:] if rows[0][0] == "" else rows[0]
    is_numbered = first == [str(position) for position in range(len(first))]
    if is_numbered and first[1:] and not re.fullmatch(r"\d{1,3}(\.\d*)?", rows[-1][-1]):
        raise ValueError(
            f"The first row, {', '.join(first)}, may be an event or a header that numbers the "
            "columns. Pass header=True or header=False."
        )


def _check_not_title(rows: dict[int, list[str]]) -> None:
    """A title such as "Calls in May, 2024" has the two cells of a stream's event."""
    (top, *below), steps = rows.values(), np.diff(list(rows))
    first, *others = (bool(re.search(r"[^\W\d]\s+\w", row[0])) for row in rows.values())
    if len(top) == 2 and first and others:
        stands_apart = steps[0] > min(steps[1:], default=1) and len(top[1]) != len(below[0][-1])
        if stands_apart or (len(others) > 1 and not any(others)):
            raise _event_or_title(top)


def _first_event(rows: dict[int, list[str]], typical: list[str], header: bool | None) -> int:
    """The first row with a time in its usual place: events may lack a last cell, or add one."""
    place = int(np.argmax([len(cell) * has_time([cell]) for cell in typical]))
    for number, row in list(rows.items())[:-1]:
        if has_time(row[place : place + 1]):
            if len(row[place]) == len(typical[place]) or header is False:
                return number
            if number + 1 in rows:  # with a blank line below, it is a title
                raise _event_or_title(row)
    return max(rows)


def _event_or_title(row: list[str]) -> ValueError:
    return ValueError(
        f"The first row, {', '.join(row)}, may be an event or a title. Pass "
        'header=False if it is an event, and else start it with "# ".'
    )


def _rewritten(data: bytes, pattern: str, replacement: str) -> bytes:
    """`re.sub` by Arrow, whose regular expressions take linear time."""
    text = pa.array([data], pa.large_binary())
    return pc.replace_substring_regex(text, pattern, replacement)[0].as_py()


def _without_padding(data: bytes, delimiter: str) -> bytes:
    """Remove spaces that only align the columns; Arrow has no option for them."""
    if delimiter == " ":
        data = data.replace(b"\t", b" ")
        is_padded = matches(pa.array([data], pa.large_binary()), r"^ | [ \r\n]|[\r\n] | $")[0]
        padding = r'(?m)("[^"\n]*")|^ +| +(\r|$)|( ) +'
    else:
        is_padded = b'"' in data and f'{delimiter} "'.encode() in data
        padding = rf'(\x{ord(delimiter):02x}) +("[^"]*")|("[^"]*")'
    return _rewritten(data, padding, r"\1\2\3") if is_padded else data


def _parse(
    data: bytes, delimiter: str, first: int, width: int
) -> tuple[list[pa.ChunkedArray], np.ndarray, dict[int, str]]:
    """From row `first` on: the columns, their rows' numbers, and the rows of another width."""
    odd_rows: dict[int, str] = {}
    has_quotes, names = b'"' in data, [str(place) for place in range(width)]
    columns = pyarrow.csv.read_csv(
        pa.BufferReader(data if data.endswith(b"\n") else data + b"\n"),
        pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows_after_names=first - 1,
            block_size=_QUOTED_BLOCK_BYTES if has_quotes else None,
            use_threads=False,  # with threads Arrow does not know row numbers
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: odd_rows.update({row.number: row.text}) or "skip",
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    ).columns
    numbers = np.arange(first, stop := first + len(columns[0]) + len(odd_rows), dtype=np.int32)
    if has_quotes and stop - 1 <= data.count(b"\n" if b"\n" in data else b"\r", 0, -1):
        _check_quotes(data, delimiter)  # fewer rows than lines: some cell runs on
    if odd_rows:
        numbers = np.delete(numbers, np.array(list(odd_rows)) - first)
    return columns, numbers, odd_rows


def _odd_events(odd_rows: dict[int, str], delimiter: str, width: int) -> dict[int, list[str]]:
    """The cells of those rows of unusual width that are not remarks."""
    events = {}
    for number, text in odd_rows.items():
        row = next(_cells([text[: csv.field_size_limit()]], delimiter), [])
        is_prose = text.startswith(("#", "%")) and (delimiter == " " or len(row) == 1)
        if not (is_prose or _is_remark(text)):
            # Spaces do not show which cell is absent, so none but the first can be trusted.
            events[number] = row[:1] if delimiter == " " and len(row) < width else row
    return events


def _with_rows(
    columns: list[pa.ChunkedArray], numbers: np.ndarray, rows: dict[int, list[str]], noun: str
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Put rows in their places, with blanks for the cells that they lack."""
    if too_long := [number for number, row in rows.items() if any(row[len(columns) :])]:
        raise _too_many_cells(np.array(too_long), noun, len(columns))
    order = np.argsort(numbers := np.append(numbers, list(rows)), kind="stable")
    for place, column in enumerate(columns):
        cells = pa.array(["".join(row[place : place + 1]) for row in rows.values()])
        columns[place] = pa.chunked_array([*column.chunks, cells]).take(order)
    return columns, numbers[order]


def _check_quotes(data: bytes, delimiter: str) -> None:
    """Refuse a stray quote, which would swallow the events on the following lines."""
    mark = rf"\x{ord(delimiter):02x}"
    cell = rf'("([^"]|"")*" *|"[^"\r\n]*"[^{mark}\r\n]*|[^"{mark}\r\n][^{mark}\r\n]*|)'
    if rest := _rewritten(data + b"\n", rf"^({cell}[{mark}\r\n])*", ""):
        line = len(data.splitlines()) - len(rest[:-1].splitlines()) + 1
        raise ValueError(
            f'A quotation mark (") in line {line} is never closed, so the lines after it would be '
            "lost. Close it or remove it."
        )


def _too_many_cells(numbers: np.ndarray, noun: str, width: int) -> ValueError:
    message = (
        f"The table has {width} columns, but there are more cells in {{rows}}. Quote values that "
        "hold the separator, name every column, or pass delimiter= if it was mistaken."
    )
    return ValueError(RowError(message, numbers).numbered(noun))


def _is_blank(column: pa.ChunkedArray) -> bool:
    return not matches(column[:HEAD_ROWS], r"\S").any() and not matches(column, r"\S").any()


def _is_event(columns: list[pa.ChunkedArray], numbers: np.ndarray, noun: str) -> np.ndarray:
    """Which rows are not empty, nor comments, nor a total below the events."""
    is_event = np.ones(len(numbers), bool)
    # Space, "#" and "%" sort before "&", so quick comparisons find the few rows to examine.
    if not (made_of(columns[0], "&", "~") and pc.min(pc.binary_length(columns[0])).as_py()):
        rows = np.flatnonzero(pc.less(columns[0], "&").to_numpy())
        cells = [column.take(rows) if len(rows) else column[:0] for column in columns]
        is_filled = np.any([matches(cell, r"\S") for cell in cells], axis=0)
        is_event[rows] = is_filled & ~matches(cells[0], _COMMENT)
        if 0 < len(marked := rows[matches(cells[0], "^#") & is_event[rows]]) < len(numbers) / 2:
            message = 'Read "#" in {rows} as part of a label. To comment a line out, write "# ".'
            warn(RowError(message, numbers[marked]).numbered(noun))
    for last in filter(is_event.__getitem__, reversed(range(len(numbers)))):
        words = [column for column in columns if re.search(r"[^\W\d_]{2}", column[last].as_py())]
        is_total = len(words) == 1 and re.fullmatch(_TOTAL, words[0][last].as_py().strip())
        if not is_total or pc.index(words[0], words[0][last]).as_py() < last:  # others' label too
            return is_event
        is_event[last] = False
        warn(f"Skipped {noun} {numbers[last]}, which sums up the table and is not an event.")
    raise ValueError("There are no events below the header. If there are, pass delimiter=.")
