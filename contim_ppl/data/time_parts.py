"""A time that is spread over several columns, such as a date and a time of day."""

import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import as_column, matches, trimmed
from contim_ppl.data.table import HEAD_ROWS, Table

_MIDNIGHT = r"[ T]00:00:00(\.0+)?$"  # how a date without a time comes out of a workbook
_CLOCK = (
    r"^\d\d?:\d\d(:\d\d([.,]\d+)?)?([ \x{a0}\x{202f}]?[AaPp][Mm])?( ?([A-Z]{1,4}|[-+][\d:]+))?$"
)
DATE = (
    rf"^([A-Za-z]+,? )?(\d+[/.-]\w+[/.-]\d+|\d+ [A-Za-z]+ \d+|[A-Za-z]+ \d+,? \d{{4}})$|{_MIDNIGHT}"
)
_DAY_NAMES = r"(\w+[ _])?(date|day|datum|tag|jour|fecha|d[ií]a|data|dag)"
_CALENDAR_NAMES = ("year|yr", "month", "day")
_CLOCK_NAMES = ("hour|hr|hh|stunde|heure|hora", "minute|min|mm", "second|sec|ss")


def time_columns(table: Table, usual: list[int]) -> list[int]:
    """The columns that make up the time, given those with a time's usual name; none if unclear."""
    names = table.names or []

    def called(*patterns: str) -> list[int]:
        return [p for x in patterns for p, n in enumerate(names) if re.fullmatch(x, _key(n))]

    def holding(pattern: str, places: Iterable[int] = range(table.width)) -> list[int]:
        return [place for place in places if mostly(table.column(place), pattern)]

    calendar = called(*_CALENDAR_NAMES) if all(map(called, _CALENDAR_NAMES)) else []
    hours = called(*_CLOCK_NAMES) if called(_CLOCK_NAMES[0]) else []
    days = holding(rf"{DATE}|^\w{{6,9}}$", usual) if usual[1:] else holding(DATE, usual)
    days = days or holding(DATE, called(_DAY_NAMES))
    clocks = holding(_CLOCK, usual)
    date = days if len(days) == 1 else calendar
    clock = clocks if len(clocks) == 1 else hours
    if date and (clock or not usual + days) and {*usual} <= {*date, *clock}:
        return date + clock
    if len(usual) != 1:
        return []
    if usual == date:
        parts = date + holding(_CLOCK) + called("hours|minute")
    elif usual == clock:
        parts = (holding(DATE) or called("year|month|week|weekday", _DAY_NAMES)) + clock
    else:  # small numbers may count from midnight
        parts = (days if days and holding(r"^\d{1,5}(\.\d+)?$", usual) else []) + usual
    if len(parts) > 1:
        name, whole = names[usual[0]], tuple(names[place] for place in parts)
        raise ValueError(
            f"{name!r} may hold only a part of the time. To join a day and its time of day, pass "
            f"their columns in order, as in time={whole!r}. If it is whole, pass time={name!r}."
        )
    return usual


def mostly(values: Any, pattern: str) -> bool:
    """Whether most of the first values of a column match, as text."""
    try:
        found = matches(_as_text(values[:HEAD_ROWS]).drop_null(), pattern)
    except (ValueError, TypeError, pa.ArrowException):  # such a column holds no times
        return False
    return 2 * found.sum() > len(found)


def joined(columns: list[Any]) -> pa.ChunkedArray:
    """A date, or its three numbers, and the parts of its time of day as one text; null if blank."""
    parts = [_as_text(column) for column in columns]
    size = 3 if parts[2:] and any(mostly(part, r"^\d{4}$") for part in parts[:3:2]) else 1
    day, clock = pc.binary_join_element_wise(*parts[:size], "-"), parts[size:]
    if clock and mostly(clock[0], r"^\d\d?$"):  # hours, then perhaps minutes and seconds
        clock = [pc.binary_join_element_wise(*clock, *["0"] * (3 - len(clock)), ":")]
    if mostly(day, r"^\d{1,5}$"):  # days that are counted make a duration
        day = pc.binary_join_element_wise(day, "days", " ")
        clock = [pc.replace_substring_regex(part, r"^\d+:\d\d$", r"\0:00") for part in clock]
    return pc.binary_join_element_wise(pc.replace_substring_regex(day, _MIDNIGHT, ""), *clock, " ")


def rejoin_dates(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    """Put back together a date and its clock time that splitting on spaces took apart."""
    for start in range(len(columns) - 1):
        if mostly(columns[start + 1], _CLOCK) and mostly(columns[start], DATE):
            ending = r"^([AaPp][Mm]|[-+]\d\d:?\d\d|UTC)$"
            stop = start + 2 + any(mostly(column, ending) for column in columns[start + 2 :][:1])
            return [*columns[:start], joined(columns[start:stop]), *columns[stop:]]
    return columns


def _key(name: Any) -> str:
    return str(name).strip().lower()


def _as_text(values: Any) -> pa.ChunkedArray:
    column = as_column(values, "time")
    if pa.types.is_duration(column.type):  # Arrow would print a count of ticks
        column = as_column(column.to_pandas().astype(str).str.removeprefix("0 days "), "time")
    return trimmed(column.cast(pa.string()))
