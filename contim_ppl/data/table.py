"""A user's table before its columns have roles, and where in a grid of cells it starts."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import made_of, matches
from contim_ppl.data.messages import RowError, warn

HEAD_ROWS = 60  # the table must start within this many rows, comments aside
COMMENT_MARKS = ("#", "%")
CLOCK = r"^\s*\d{1,2}:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?(Z|[-+][\d:]+)?\s*$"
DATE = r"^\s*(\d{1,4}[/.-]\w{1,3}[/.-]\d{1,4}|\d{1,2} \w+ \d{4}|\w+ \d{1,2}, \d{4})\s*$"
MIDNIGHT = r"(\d)[ T]00:00:00(\.0+)?$"  # how a date without a time comes out of a workbook
_COMMENT = r"^\s*[#%]+(\s|[-=*!]|$)"
_LONGEST_TIME = 40
_TIME_LIKE = re.compile(r"[-+]?[.,]?\d[\d.,eE+\s-]*$|.*\d(:\d\d|[/. -]\w+,?[/. -]\d)")


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns that are fetched only if they are used.

    Attributes:
        names: The header, or None if there is none.
        width: Number of columns.
        column: Gives the column at a position.
        numbering: What the source calls a row, and its numbers for given positions.
        delimiter: The separator, if the table was delimited text.
    """

    names: list[Any] | None
    width: int
    column: Callable[[int], Any]
    numbering: tuple[str, Callable[[np.ndarray], np.ndarray]] | None = None
    delimiter: str | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the events are in a grid: their header, first row (from 0) and usual width."""

    names: list[str] | None
    first_row: int
    width: int


def table_of_frame(frame: Any) -> Table:
    """View a pandas, Polars or Arrow table, or a dict of columns."""
    if isinstance(frame, pd.DataFrame):
        names, columns = list(frame.columns), [column.array for _, column in frame.items()]
        is_timed = isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex)
        for level, name in enumerate(frame.index.names):
            if (name is not None and name not in names) or (name is None and is_timed):
                names.append("time" if name is None else name)
                columns.append(frame.index.get_level_values(level))
    elif isinstance(frame, Mapping):
        names, columns = list(frame), list(frame.values())
    elif hasattr(frame, "__arrow_c_stream__"):
        arrow = pa.table(frame)
        names, columns = arrow.column_names, arrow.columns
    else:
        raise TypeError(
            f"Give a pandas, Polars or Arrow table or a dict, not {type(frame).__name__}."
        )
    has_header = names != list(range(len(names)))
    return Table(names if has_header else None, len(names), columns.__getitem__)


def find_layout(
    head: list[list[str]], count_names: Callable[[list[str]], int], header: bool | None
) -> Layout:
    """Tell titles, comments and the header from events, in the first rows of a grid.

    An event has a cell that could be a time, and a header has none.

    Args:
        head: The first rows, as text.
        count_names: How many cells of a row name a column that is wanted.
        header: Whether there is a header, if the user said.
    """
    head = [[cell.strip() for cell in row] for row in head]
    rows = {number: row for number, row in enumerate(head) if any(row)}
    if not rows:
        raise ValueError("There are no events: it is empty.")
    timed = {number for number, row in rows.items() if has_time(row)}
    plain = {number: row for number, row in rows.items() if not is_comment(row[0])} or rows
    widths = Counter(len(plain[number]) for number in sorted(timed & plain.keys(), reverse=True))
    width = (widths or Counter(map(len, plain.values()))).most_common(1)[0][0]
    wide = [n for n, row in plain.items() if len(row) == width and sum(map(bool, row)) > 1]
    full = [number for number in wide if number in timed and all(rows[number])]

    above = None
    if header is not False:
        scores = {
            # A row of events can match two names by chance, with labels like "to", but not three.
            number: count_names(_uncommented(row)) - (number in timed)
            for number, row in rows.items()
            if number in plain or len(_uncommented(row)) == width
            if number not in timed or number <= min(wide, default=0)
        }
        named = max(scores, key=scores.__getitem__, default=None)
        if named is not None and scores[named] > 1:
            above = named
        elif wide and (header or (wide[0] not in timed and all(rows[wide[0]][1:]))):
            above = wide[0]
        elif wide:
            _check_not_numbered_header([rows[number] for number in wide[:2]])
    first_row = above + 1 if above is not None else wide[0] if wide else min(plain)
    skipped = [n + 1 for n in (plain if above is None else full) if n < first_row and n != above]
    if skipped:
        warn(RowError("Skipped {rows} above the table.", np.array(skipped)).numbered("line"))
    return Layout(None if above is None else _uncommented(rows[above]), first_row, width)


def has_time(row: list[str]) -> bool:
    """Whether some cell could be a time."""
    return any(_TIME_LIKE.match(cell[:_LONGEST_TIME]) for cell in row)


def is_comment(text: str) -> bool:
    """Whether a line that starts so is a comment; "#general" is a label."""
    return bool(re.match(_COMMENT, text))


def table_of_grid(
    columns: list[pa.ChunkedArray],
    names: list[str] | None,
    numbers: np.ndarray,
    noun: str,
    delimiter: str | None = None,
) -> Table:
    """A table of text columns, less empty rows, comments and empty unnamed columns at the end.

    `numbers` holds each row's number in the file, and `noun` is what the file calls a row.
    """
    is_skipped = _empty_or_comment(columns, numbers, noun)
    if is_skipped.any():
        columns, numbers = [column.filter(~is_skipped) for column in columns], numbers[~is_skipped]
    while len(columns) > len(names or [0]) and _is_blank(columns[-1]):
        columns = columns[:-1]
    if delimiter == " " and len(columns) != len(names or []):
        columns = _rejoin_dates(columns)
    if (
        names
        and delimiter in (" ", "\t")
        and len(columns) == len(names) + 1
        and _counts(columns[0])
    ):
        names = ["", *names]  # R's write.table gives its row numbers no name
    if names and len(columns) > len(names):
        extra = np.any([matches(column, r"\S") for column in columns[len(names) :]], axis=0)
        raise too_many_cells(numbers[extra], noun, len(names))
    return Table(names, len(columns), columns.__getitem__, (noun, numbers.__getitem__), delimiter)


def too_many_cells(numbers: np.ndarray, noun: str, width: int) -> ValueError:
    """The error for rows that are wider than the table."""
    message = (
        f"The table has {width} columns, but there are more cells in {{rows}}. Quote values that "
        "hold the separator, name every column, or pass delimiter= if it was mistaken."
    )
    return ValueError(RowError(message, numbers).numbered(noun))


def mostly(column: pa.ChunkedArray, pattern: str) -> bool:
    """Whether most of the first values of a text column match."""
    return len(column) > 0 and matches(column[:HEAD_ROWS], pattern).mean() > 0.5


def joined(*columns: pa.ChunkedArray) -> pa.ChunkedArray:
    """A date and the parts of its time of day as one text; null if any is blank."""
    parts = [pc.utf8_trim_whitespace(column.cast(pa.string())) for column in columns]
    parts[0] = pc.replace_substring_regex(parts[0], MIDNIGHT, r"\1")
    parts = [pc.if_else(pc.equal(part, ""), None, part) for part in parts]
    return pc.binary_join_element_wise(*parts, " ")


def _uncommented(row: list[str]) -> list[str]:
    if not row[0].startswith(COMMENT_MARKS):
        return row
    return [row[0].lstrip("#% \t") or row[0], *row[1:]]


def _check_not_numbered_header(rows: list[list[str]]) -> None:
    first = rows[0][1:] if rows[0][0] == "" else rows[0]
    is_numbered = first == [str(position) for position in range(len(first))]
    if is_numbered and not re.fullmatch(r"\d{1,3}(\.\d*)?", rows[-1][-1]):
        raise ValueError(
            f"The first row, {', '.join(first)}, may be an event or a header that numbers the "
            "columns. Pass header=True or header=False."
        )


def _counts(column: pa.ChunkedArray) -> bool:
    """Whether the column runs 1, 2, 3 and so on."""
    first = column[:HEAD_ROWS].to_pylist()
    return len(first) > 2 and first == [str(number + 1) for number in range(len(first))]


def _is_blank(column: pa.ChunkedArray) -> bool:
    return not matches(column[:HEAD_ROWS], r"\S").any() and not matches(column, r"\S").any()


def _empty_or_comment(columns: list[pa.ChunkedArray], numbers: np.ndarray, noun: str) -> np.ndarray:
    is_skipped = np.zeros(len(numbers), bool)
    # Space, "#" and "%" sort before "&", so quick comparisons find the few rows to examine.
    if made_of(columns[0], "&", "~") and pc.min(pc.binary_length(columns[0])).as_py():
        return is_skipped
    rows = np.flatnonzero(pc.less(columns[0], "&").fill_null(True).to_numpy())
    if not len(rows):
        return is_skipped
    cells = [column.take(rows) for column in columns]
    is_comment_row = matches(cells[0], _COMMENT)
    is_skipped[rows] = is_comment_row | ~np.any([matches(cell, r"\S") for cell in cells], axis=0)
    marked = rows[matches(cells[0], r"^#") & ~is_comment_row]
    if 0 < len(marked) < len(numbers) / 2:
        message = 'Read "#" in {rows} as part of a label. To comment a line out, write "# ".'
        warn(RowError(message, numbers[marked]).numbered(noun))
    return is_skipped


def _rejoin_dates(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    """Put back together a date and its clock time that splitting on spaces took apart."""
    for start in range(len(columns) - 1):
        if mostly(columns[start + 1], CLOCK) and mostly(columns[start], DATE):
            stop = start + 2
            if stop < len(columns) and mostly(columns[stop], r"^([AaPp][Mm]|[-+]\d\d:?\d\d|UTC)$"):
                stop += 1
            return [*columns[:start], joined(*columns[start:stop]), *columns[stop:]]
    return columns
