"""Columns of times: numbers, datetimes or durations, possibly written as text."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data import columns
from contim_ppl.data.columns import as_column, matches
from contim_ppl.data.dates import parse_dates
from contim_ppl.data.messages import RowError
from contim_ppl.data.zones import in_written_zone

_NUMBERS = (pa.int64(), pa.float64())
_ISO_DATES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_NO_TIME = pa.array(["na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n"])
_NUMBER_LIKE = r"^[-+]?[\d.,' \x{a0}\x{202f}]*\d[.,]?([eE][-+]?\d+)?$"
_DOTTED_DATE = r"^(\d{1,2}\.\d{1,2}\.\d{2,4}|\d{4}\.\d{1,2}\.\d{1,2})$"
_DURATION = r"^(-?\d+ days?\b.*|-?\d+:\d\d:\d\d(\.\d+)?|-?P[\dT].*)$"
_GROUPING = {".": r"[,' \x{a0}\x{202f}]", ",": r"[.' \x{a0}\x{202f}]"}
_PROBE = 200  # rows that decide which kind of time a column holds


def as_times(
    values: Any,
    *,
    dayfirst: bool | None = None,
    time_format: str | None = None,
    decimal: str | None = None,
    keep_local_time: bool = False,
) -> pa.ChunkedArray:
    """A column of int64, float64, timestamps or durations; blanks are null.

    Args:
        values: The times.
        dayfirst: Whether 01/02/2024 is 1 February; by default the whole column decides.
        time_format: A `strptime` format for every value, or "excel" for spreadsheet day numbers.
        decimal: "." or ","; by default the whole column decides.
        keep_local_time: Give dates written with UTC offsets a zone that has those offsets.
    """
    column = as_column(values, "time")
    if time_format == "excel":
        return _from_spreadsheet_days(as_times(column, decimal=decimal))
    if time_format and "%" not in time_format:
        raise ValueError(f'time_format is "excel" or like "%d/%m/%Y %H:%M", not {time_format!r}.')
    if time_format and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        column = column.cast(pa.int64()).cast(pa.string())
    if columns.is_text(column):
        column, zones = _from_text(column, dayfirst, time_format, decimal)
        if keep_local_time and getattr(column.type, "tz", None):
            column = in_written_zone(column, zones)
    kind = column.type
    if pa.types.is_integer(kind):
        return column.cast(pa.int64())
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return as_column(column.cast(pa.float64()), "time")
    if pa.types.is_date(kind):
        return column.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return column
    raise ValueError(f"The times must be numbers, dates or durations, not {kind} values.")


def check_decimal_mark(text: pa.ChunkedArray, mark: str) -> None:
    """Refuse numbers in which `mark` could as well separate thousands as decimals."""
    could_group = rf"^\s*-?(\d{{1,3}}|[1-9]\d{{0,2}}[{mark}]\d{{3}})\s*$|^\s*$"
    if columns.all_match(text, could_group) and (has_mark := matches(text, f"[{mark}]")).any():
        example = text[int(has_mark.argmax())].as_py()
        raise ValueError(
            f"The time {example!r} may have a decimal mark or a thousands separator, and no other "
            'time settles it. Pass decimal="." or decimal="," to the reader.'
        )


def _from_text(
    text: pa.ChunkedArray, dayfirst: bool | None, time_format: str | None, decimal: str | None
) -> tuple[pa.ChunkedArray, Any]:
    """The times, and text that ends in each one's zone if they have one."""
    kinds = [] if time_format else _ISO_DATES if decimal else [*_NUMBERS, *_ISO_DATES]
    if (plain := columns.cast_or_none(text, *kinds)) is None:
        text = columns.trimmed(text)
        if (pc.min(pc.binary_length(text)).as_py() or 0) <= 4:
            text = columns.nulled(text, pc.is_in(pc.ascii_lower(text), _NO_TIME))
        plain = columns.cast_or_none(text, *kinds)
    if plain is not None:
        return plain, getattr(plain.type, "tz", None) and pc.utf8_slice_codeunits(text, -6)
    probe = text.drop_null()[:_PROBE]
    if not len(probe):
        return text.cast(pa.float64()), None
    if not time_format:
        if (matches(probe, _NUMBER_LIKE) & ~matches(probe, _DOTTED_DATE)).mean() >= 0.5:
            return _parse_numbers(text, decimal), None
        if matches(probe, _DURATION).mean() >= 0.5:
            durations = pd.to_timedelta(text.to_pandas(), errors="coerce")
            is_read = durations.notna().to_numpy() & matches(text, _DURATION)
            _refuse_unreadable(text, is_read, "a duration like the others")
            return as_column(durations, "time"), None
    dates, zones = parse_dates(text, dayfirst, time_format)
    _refuse_unreadable(text, dates.is_valid().to_numpy(), "a number or a known form of date")
    return dates, zones


def _refuse_unreadable(text: pa.ChunkedArray, is_read: np.ndarray, what: str) -> None:
    if len(rows := np.flatnonzero(~is_read & text.is_valid().to_numpy())):
        value = text[int(rows[0])].as_py()[:60]
        raise RowError(
            f"The time in {{rows}} is not {what}: {value!r}. Correct it, check that this is the "
            'time column, or describe the dates, as in time_format="%d/%m/%Y %H:%M".',
            rows,
        )


def _parse_numbers(text: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray:
    if decimal not in (None, *_GROUPING):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    if decimal != "," and (numbers := columns.cast_or_none(text, *_NUMBERS)) is not None:
        return numbers
    if decimal is None:
        check_decimal_mark(text, ",")
    fits = {mark: matches(text, _number_pattern(mark)) for mark in decimal or _GROUPING}
    mark = max(fits, key=lambda mark: np.count_nonzero(fits[mark]))
    _refuse_unreadable(text, fits[mark], "a number like the others")
    bare = pc.replace_substring_regex(text, rf"^\+|{_GROUPING[mark]}", "")
    return columns.cast_or_none(pc.replace_substring(bare, ",", "."), *_NUMBERS)


def _from_spreadsheet_days(days: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_duration(days.type):  # a day number joined to its time of day
        days = as_column(days.to_pandas() / pd.Timedelta("1D"), "time")
    if days.type not in _NUMBERS:
        return days
    dates = pd.to_datetime(days.to_pandas(), unit="D", origin="1899-12-30")
    return as_column(dates.dt.round("ms"), "time")  # spreadsheets keep no more


def _number_pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_GROUPING[mark]}\d{{3}})+)"
    point = re.escape(mark)
    return rf"^[-+]?({whole}({point}\d*)?|{point}\d+)([eE][-+]?\d+)?$"
