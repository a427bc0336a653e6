"""Delimited text as a table: CleverCSV finds the separator and Arrow parses."""

import contextlib
import csv
import io
import re
from collections.abc import Callable

import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from contim_ppl.data.columns import matches
from contim_ppl.data.table import (
    COMMENT_MARKS,
    HEAD_ROWS,
    Layout,
    Table,
    find_layout,
    is_comment,
    table_of_grid,
    too_many_cells,
)

_DELIMITERS = [",", ";", "\t", "|"]
_SNIFFED_LINES = 15
_QUOTED_BLOCK_BYTES = 2**24  # a row must fit in a block, and a quoted cell can be a whole email
_SNIFFED_CHARACTERS = 20_000


def read_delimited(
    data: bytes,
    count_names: Callable[[list[str]], int],
    delimiter: str | None,
    header: bool | None,
) -> Table:
    """Parse UTF-8 text, keeping every cell as it was typed."""
    delimiter = delimiter or _sniff(_head(data), count_names)
    if len(delimiter) != 1:
        raise ValueError('delimiter must be one character; " " stands for any run of spaces.')
    data = _without_padding(data, delimiter)
    rows = _rows_by_line(head := _head(data), delimiter)
    layout = find_layout(rows, count_names, header)
    if len(rows) == len(head) < HEAD_ROWS and not any(map(any, rows[layout.first_row :])):
        raise ValueError("There are no events below the header.")

    odd_rows: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd_rows[row.number] = row.text
        return "skip"

    has_quotes = b'"' in data
    names = [str(position) for position in range(layout.width)]
    columns = pyarrow.csv.read_csv(
        pa.BufferReader(data if data.endswith(b"\n") else data + b"\n"),
        pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=layout.first_row,
            block_size=_QUOTED_BLOCK_BYTES if has_quotes else None,
            use_threads=False,  # with threads Arrow does not know row numbers
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    ).columns
    first = layout.first_row + 1
    numbers = np.arange(first, first + len(columns[0]) + len(odd_rows), dtype=np.int32)
    if odd_rows:
        numbers = np.delete(numbers, np.array(list(odd_rows)) - first)
    if has_quotes:
        _check_quotes(data, delimiter, columns, numbers, odd_rows)
    columns, numbers = _with_odd_rows(columns, numbers, odd_rows, layout, delimiter)
    return table_of_grid(columns, layout.names, numbers, "line", delimiter)


def _head(data: bytes) -> list[str]:
    """The first lines, however many comments come among them."""
    head, counted = [], 0
    for line in io.TextIOWrapper(io.BytesIO(data), "utf-8", errors="replace"):
        head.append(line.rstrip("\n"))
        counted += bool(line.strip()) and not is_comment(line)
        if counted == HEAD_ROWS:
            break
    return head


def _rows_by_line(head: list[str], delimiter: str) -> list[list[str]]:
    """The cells of the row that starts on each line; none where a quoted cell runs on."""
    if delimiter == " ":
        head = [re.sub(r"^([#%]+) ", r"\1\t", line) for line in head]  # the mark is not a cell
    rows: list[list[str]] = []
    reader = csv.reader(head, delimiter=delimiter)
    with contextlib.suppress(csv.Error):  # a huge cell ends the sample
        for row in reader:
            rows += [row, *[[]] * (reader.line_num - len(rows) - 1)]
    return rows


def _sniff(head: list[str], count_names: Callable[[list[str]], int]) -> str:
    """The separator. Names and dates are full of spaces, so a space is one only if nothing is."""
    lines = [line for line in head if line.strip() and not is_comment(line)]
    # A line that names our columns has the separator, whatever the labels below it contain.
    headers = [line for line in lines if _is_header(line, count_names)]
    sample = "\n".join(headers[:1] or lines[len(lines) // 3 :][-_SNIFFED_LINES:])[
        -_SNIFFED_CHARACTERS:
    ]
    # Only the separator is wanted, so quoted text and what could pass for a quote are hidden.
    sample = re.sub(r'"[^"\n]*"|[^\w\s,;|.:"-]', "x", sample)
    dialect = clevercsv.Sniffer().sniff(sample, _DELIMITERS)
    if dialect is None:
        raise ValueError(
            f"Cannot tell what separates the columns in {lines[-1][:60]!r}. Pass delimiter=."
        )
    return dialect.delimiter or " "


def _is_header(line: str, count_names: Callable[[list[str]], int]) -> bool:
    if re.search(r"\d", line):
        return False
    # A title such as "Calls from Ann to Bob" has two of our names among its words.
    return count_names(re.split(r"[,;\t|]", line)) > 1 or count_names(line.split()) > 2


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])


def _whole(data: bytes) -> pa.Array:
    """The text as one Arrow value, uncopied, for Arrow's linear-time regular expressions."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def _without_padding(data: bytes, delimiter: str) -> bytes:
    """Remove spaces that only align the columns; Arrow has no option for them."""
    if delimiter != " ":
        if b'"' not in data or f'{delimiter} "'.encode() not in data:
            return data
        padding = rf'(\x{ord(delimiter):02x}) +("[^"]*")|("[^"]*")'
        return pc.replace_substring_regex(_whole(data), padding, r"\1\2\3")[0].as_py()
    text = _whole(data := data.replace(b"\t", b" "))
    if not data.startswith(b" ") and not matches(text, r" [ \r\n]|[\r\n] | $")[0]:
        return data
    padding = r'(?m)("[^"\n]*")|^ +| +(\r|$)|( ) +'
    return pc.replace_substring_regex(text, padding, r"\1\2\3")[0].as_py()


def _check_quotes(
    data: bytes,
    delimiter: str,
    columns: list[pa.ChunkedArray],
    numbers: np.ndarray,
    odd_rows: dict[int, str],
) -> None:
    """Refuse a stray quote, which would swallow the events on the following lines."""
    mark = rf"\x{ord(delimiter):02x}"
    cell = rf'("([^"]|"")*" *|"[^"\r\n]*"[^{mark}\r\n]*|[^"{mark}\r\n][^{mark}\r\n]*|)'
    if matches(_whole(data), rf"^({cell}[{mark}\r\n])*{cell}$")[0]:
        return
    spanning = [number for number, text in odd_rows.items() if re.search("[\r\n]", text)]
    for column in columns:
        spanning.extend(numbers[matches(column, r"[\r\n]")][:1])
    if spanning:
        raise ValueError(
            f'A quotation mark (") in line {min(spanning)} or below is never closed, so the lines '
            "after it would be lost. Close it or remove it."
        )


def _with_odd_rows(
    columns: list[pa.ChunkedArray],
    numbers: np.ndarray,
    odd_rows: dict[int, str],
    layout: Layout,
    delimiter: str,
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Put back the rows of unusual width, with blanks for the cells that they lack."""
    width = max(layout.width, len(layout.names or []))
    columns = columns + [
        pa.chunked_array([pa.repeat("", len(numbers))]) for _ in range(width - len(columns))
    ]
    rows = {
        number: _cells(text, delimiter)
        for number, text in odd_rows.items()
        if text.strip() and not (text.startswith(COMMENT_MARKS) and _is_prose(text, delimiter))
    }
    if too_long := [number for number, row in rows.items() if "".join(row[width:]).strip()]:
        raise too_many_cells(np.array(too_long), "line", width)
    if not rows:
        return columns, numbers
    if delimiter == " ":
        # Spaces do not show which cell is absent, so none but the first can be trusted.
        rows = {number: row[:1] if len(row) < layout.width else row for number, row in rows.items()}
    numbers = np.concatenate([numbers, list(rows)])
    order = np.argsort(numbers, kind="stable")
    for position, column in enumerate(columns):
        cells = pa.array([row[position] if position < len(row) else "" for row in rows.values()])
        columns[position] = pa.chunked_array([*column.chunks, cells], pa.string()).take(order)
    return columns, numbers[order]


def _is_prose(text: str, delimiter: str) -> bool:
    """Whether a line that starts with a comment mark is no event whose label starts with one."""
    return is_comment(text) or delimiter == " " or delimiter not in text
