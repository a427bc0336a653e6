"""Events from files."""

import functools
import os
from collections.abc import Callable
from typing import Any

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.frames import AnyEvents, from_table
from contim_ppl.data.io.files import read_table
from contim_ppl.data.roles import count_names
from contim_ppl.data.streams import EventStreams

Column = str | int | None
TimeColumn = Column | tuple[str | int, ...]


def read_edges(
    path: Any,
    sender: Column = None,
    receiver: Column = None,
    time: TimeColumn = None,
    *,
    delimiter: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    **options: Any,
) -> EdgeEvents:
    """Read a table with one interaction per row.

    Columns with usual names (source, target, timestamp and the like) are found by themselves, and
    three columns with no header are sender, receiver and time. What is ambiguous is refused, with
    the argument that settles it. Check the result with `summary()`.

    Args:
        path: Delimited text, Parquet, Excel or JSON Lines, perhaps in a .gz, .bz2, .xz or .zip
            file; or an open file.
        sender: Name of the senders' column, or its position from 0.
        receiver: The same for the receivers.
        time: The same for the times, or several columns to join, as in ("date", "clock") or
            ("year", "month", "day", "hour", "minute").
        delimiter: The separator, if it is mistaken; " " stands for any run of spaces and tabs.
        header: Whether the columns have names, if that is mistaken.
        encoding: For text that is not UTF-8, UTF-16 or Windows-1252.
        decimal: "." or ",", for numeric times like 1,234.
        sheet: Name or position of the sheet, in a workbook with several.
        **options: Passed to `EdgeEvents`, such as `unit`, `directed`, `dayfirst`, `drop_missing`
            and `receiver_separator`. `message` names a column.
    """
    choices = {"sender": sender, "receiver": receiver, "time": time}
    dialect = {"delimiter": delimiter, "header": header, "encoding": encoding, "sheet": sheet}
    return _from_file(EdgeEvents, path, choices, dialect, decimal, options)


def read_streams(
    path: Any,
    stream: Column = None,
    time: TimeColumn = None,
    realization: Column = None,
    *,
    delimiter: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    **options: Any,
) -> EventStreams:
    """Read a table with one event per row: its stream, its time and perhaps its realization.

    Files and arguments are as for `read_edges`; `options` are passed to `EventStreams`. A table
    of nothing but times is one stream, called 0, as is any table with `stream=False`.
    """
    choices = {"stream": stream, "time": time, "realization": realization}
    dialect = {"delimiter": delimiter, "header": header, "encoding": encoding, "sheet": sheet}
    return _from_file(EventStreams, path, choices, dialect, decimal, options)


def _from_file(
    build: Callable[..., AnyEvents],
    path: Any,
    choices: dict[str, Any],
    dialect: dict[str, Any],
    decimal: str | None,
    options: dict[str, Any],
) -> AnyEvents:
    try:
        table = read_table(path, functools.partial(count_names, choices=choices), **dialect)
        return from_table(build, table, choices, decimal, options)
    except ValueError as error:
        name = os.fspath(path) if isinstance(path, str | os.PathLike) else "the file"
        raise ValueError(f"Cannot read {name}. {error}") from None
