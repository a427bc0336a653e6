"""Dates written as text, read one way for the whole column.

pandas reads the days. It can take 20 µs a value, so it gets each day once, without its clock.
"""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import distinct, matches, nulled
from contim_ppl.data.messages import warn
from contim_ppl.data.zones import ZONE, to_utc

_JOINTS = " \N{NO-BREAK SPACE}T,_-"  # what may stand between a day and its clock
_BEFORE_COLON = rf"(^|[{_JOINTS}])([01]?\d|2[0-3])$"
_AFTER_COLON = (
    r"^(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d(?:[.,]\d+)?))?[ \x{a0}\x{202f}]?"
    rf"(?P<am_pm>(?i:[AP]\.?M\.?)|) ?{ZONE}(?: \(\w+\))?(?P<rest>|[ ,].*)$"
)
_BARE_CLOCKS = {  # 093000, 0930 or 09h30, 9 AM, and none
    r"^([^:]*\d{4}[^:]*[ T]\d\d)(\d\d)(\d\d)": r"\1:\2:\3",
    r"^(?:([^:]*\d{4}[^:]*[ T]\d\d)|([^:]*\d)h)(\d\d)": r"\1\2:\3",
    r"^([^:]* \d\d?)( ?[AaPp][Mm])$": r"\1:00\2",
    "^[^:]*$": r"\0 0:00",
}
_CLOCK_FORMAT = r"^([^:zZ]+)[ T,_-]%[HI]:%M(?::%S(?:[.,]%f)?)?(?: ?%p)?(?: ?%[zZ])?( %Y|)$"
_MONTH, _DAY, _WEEKDAY = "(0?[1-9]|1[0-2])", r"([0-2]?\d|3[01])", "(?:[A-Za-z]+,? )?"
_YEAR_LAST = rf"^{_WEEKDAY}(?P<a>\d\d?)[/.-] ?(?P<b>\d\d?)[/.-] ?(?P<year>\d{{4}}|\d\d)$"
# pandas would swap a day and a month that do not fit, and make up a year or a day that is absent.
_WHOLE_DAY = (
    rf"^({_MONTH}/{_DAY}/\d+|{_WEEKDAY}\d{{4}}([/. -]+{_MONTH}([/. -]+{_DAY})?|{_MONTH}\d\d)\.?)$"
    rf"|^\D*({_DAY}\D+(\d\d|\d{{4}})|\d{{4}}\W[A-Za-z]+\W{_DAY}|[A-Za-z] \d{{4}})( at)?$"
)
_YEARS_AHEAD = 10  # a two-digit year further in the future is taken to be of the last century


def parse_dates(
    text: pa.ChunkedArray, dayfirst: bool | None, time_format: str | None
) -> tuple[pa.ChunkedArray, pa.ChunkedArray | pa.Array | None]:
    """Naive or UTC timestamps, null where unreadable, and text that ends in each one's zone."""
    if time_format and (compact := re.fullmatch("(.+)%H%M(%S)?", time_format)):
        time_format = f"{compact[1].rstrip(_JOINTS)} %H:%M"
        for place, mark in enumerate(":: " if compact[2] else ": ", 1):  # 093000 as 09:30:00
            text = pc.utf8_replace_slice(text, 1 - 3 * place, 1 - 3 * place, mark)
    if time_format and not re.match(_CLOCK_FORMAT, time_format):
        dates = _parse_days(text, dayfirst, time_format).to_numpy()
        zones = text if "%z" in time_format.lower() else None
    else:
        day_format = time_format and re.sub(_CLOCK_FORMAT, r"\1\2", time_format).strip(_JOINTS)
        dates, zones = _parse_with_clock(text, dayfirst, day_format)
    kind = pa.timestamp(np.datetime_data(dates.dtype)[0], None if zones is None else "UTC")
    return pa.chunked_array([pa.array(dates, kind, from_pandas=True)]), zones


def _parse_with_clock(
    text: pa.ChunkedArray, dayfirst: bool | None, day_format: str | None
) -> tuple[np.ndarray, pa.Array | None]:
    if not pc.all(pc.match_substring(text, ":")).as_py():
        values, rows = distinct(text)
        for pattern, with_colons in _BARE_CLOCKS.items():
            values = pc.replace_substring_regex(values, pattern, with_colons)
        dates, zones = _parse_with_clock(values, dayfirst, day_format)
        return dates[rows], None if zones is None else zones.take(rows)

    # What comes before the first colon, and what comes after it, each have few distinct values.
    halves = pc.split_pattern(text, ":", max_splits=1)
    (heads, head), (tails, tail) = (distinct(pc.list_element(halves, half)) for half in (0, 1))
    heads = nulled(heads, ~matches(heads, _BEFORE_COLON))
    days = pc.utf8_rtrim(pc.ascii_rtrim(heads, "0123456789"), _JOINTS)
    hours = _numbers(pc.utf8_ltrim(pc.utf8_slice_codeunits(heads, -2), _JOINTS))[head]
    minute, second, am_pm, zone, rest = pc.extract_regex(tails, _AFTER_COLON).flatten()
    if pc.max(am_pm).as_py():
        is_twelve_hour = matches(am_pm, ".")[tail] & (hours <= 12)
        hours = np.where(is_twelve_hour, hours % 12 + 12 * matches(am_pm, "(?i)p")[tail], hours)
    if pc.max(rest).as_py():  # the year, or the whole day, comes after the clock
        nothing = pa.scalar("", days.type)
        days = pc.binary_join_element_wise(days.take(head), rest.take(tail), nothing)
        days, head = pc.utf8_ltrim(days, " ,"), np.arange(len(days))

    tick, per_second = ("ns", 1e9) if matches(second, r"\d{7}").any() else ("us", 1e6)
    ticks = np.rint((60 * _numbers(minute) + _numbers(second)) * per_second)[tail]
    ticks += hours * (3_600 * per_second)
    dates = _parse_days(days, dayfirst, day_format).as_unit(tick).to_numpy()[head]
    dates += ticks.astype(f"m8[{tick}]")
    if not pc.max(zone).as_py():
        return dates, None
    return to_utc(dates, zones := zone.take(tail)), zones


def _numbers(digits: pa.Array) -> np.ndarray:
    """Floats, with 0 for no digits and NaN for a null."""
    digits = pc.utf8_lpad(pc.replace_substring(digits, ",", "."), 1, "0")
    return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _parse_days(text: pa.Array, dayfirst: bool | None, layout: str | None) -> pd.DatetimeIndex:
    days, rows = distinct(text)
    if not layout:
        dayfirst = _settle_day_first(days) if dayfirst is None else dayfirst
        month_first = r"\2/\1/\3" if dayfirst else r"\1/\2/\3"
        days = pc.replace_substring_regex(days, _YEAR_LAST, month_first)
        days = nulled(days, ~matches(days, _WHOLE_DAY))
    dates = pd.to_datetime(days.to_pylist(), format=layout or "mixed", errors="coerce", utc=True)
    has_two_digits = "%y" in layout if layout else ~matches(days, r"\d{4}")
    if (is_ahead := has_two_digits & (dates.year > pd.Timestamp.now().year + _YEARS_AHEAD)).any():
        dates = dates.where(~is_ahead, dates - pd.DateOffset(years=100))
        warn(
            f"Read the two-digit years as {dates.min().year} to {dates.max().year}. "
            "If that is wrong, write them with four digits."
        )
    return dates.tz_localize(None)[rows]


def _settle_day_first(days: pa.Array) -> bool:
    """Whether dates such as 03/04/2024 have the day first, judged by all of them."""
    if not len(days := days.filter(matches(days, _YEAR_LAST))):
        return False
    a, b, year = map(_numbers, pc.extract_regex(days, _YEAR_LAST).flatten())
    if year.max() <= 31 and b.max() <= 12 and len(set(a)) < len(set(year)):
        raise ValueError(
            f"In dates like {days[0]} the year may come first or last. "
            'Pass dayfirst=, or a format such as time_format="%y/%m/%d".'
        )
    if a.max() > 12 and b.max() > 12:
        raise ValueError(
            f"The dates are mixed: {days[a.argmax()]} has the day first and {days[b.argmax()]} "
            "the month. Write them all one way; dayfirst= lists the rows that differ."
        )
    if max(a.max(), b.max()) <= 12 and (a != b).any():
        raise ValueError(
            f"The date {days[(a != b).argmax()]} may have the day or the month first, and no other "
            "date settles it. Pass dayfirst=True or dayfirst=False, or write it as year-month-day."
        )
    return bool(a.max() > 12)
