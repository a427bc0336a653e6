"""Dates written as text, read one way for the whole column."""

import datetime
import re
import warnings
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from contim_ppl.data.columns import as_column, cast_or_none, matches
from contim_ppl.data.messages import RowError, warn

ISO_DATES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_YEAR_LAST = r"^(?P<a>\d{1,2})(?P<mark>[/.-])(?P<b>\d{1,2})[/.-](?P<year>\d{4}|\d\d)\b"
_OFFSET = r":\d\d(?:\.\d+)? ?(?:[AP]M )?(?:UTC|GMT)?(?P<offset>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"
_MAX_FORMATS = 20  # spreadsheets drop zero seconds and midnights, so a column has several
_ZONE_PROBES = 50


def parse_dates(
    text: pa.ChunkedArray, dayfirst: bool | None, time_format: str | None
) -> pa.ChunkedArray:
    """Naive or UTC timestamps of trimmed text. The arguments are those of `as_times`."""
    if not time_format and (dates := cast_or_none(text, *ISO_DATES)) is not None:
        return dates
    if dayfirst is None and not time_format:
        dayfirst = _settle_day_first(text)
    layout = time_format or _format_of(text.drop_null()[0].as_py(), bool(dayfirst))
    dates = _parse_quickly(text, layout)
    is_left = pc.and_(dates.is_null(), text.is_valid())
    rest, has_zone = _parse_formats(pc.if_else(is_left, text, None), bool(dayfirst), time_format)
    if dates.null_count < len(dates):
        has_zone.add(False)
    dates = pc.if_else(is_left, rest, dates.cast(rest.type))
    refuse_unreadable(text, dates.is_valid().to_numpy(), "a number or a known form of date")
    if len(has_zone) > 1:
        raise ValueError("Some times have a UTC offset and some have none. Give all one, or none.")
    return dates.cast(pa.timestamp(dates.type.unit, "UTC")) if True in has_zone else dates


def in_written_zone(dates: pa.ChunkedArray, text: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same instants, in a zone whose clock shows them as they were written."""
    zone = _zone_of(text.filter(dates.is_valid()), dates.drop_null())
    return dates.cast(pa.timestamp(dates.type.unit, zone))


def refuse_unreadable(text: pa.ChunkedArray, is_read: np.ndarray, what: str) -> None:
    """Raise for the values that are present but were not read as `what`."""
    rows = np.flatnonzero(~is_read & text.is_valid().to_numpy())
    if len(rows):
        value = text[int(rows[0])].as_py()[:60]
        raise RowError(
            f"The time in {{rows}} is not {what}: {value!r}. Correct it, check that this is the "
            'time column, or describe the dates, as in time_format="%d/%m/%Y %H:%M".',
            rows,
        )


def _parse_quickly(text: pa.ChunkedArray, layout: str | None) -> pa.ChunkedArray:
    """The dates that Arrow, which is many times as fast as pandas, can be trusted with."""
    if not layout or not set(re.findall("%(.)", layout)) <= set("dmyYHMS"):
        return pa.chunked_array([pa.nulls(len(text), pa.timestamp("s"))])
    dates = pc.strptime(text, layout, "s", error_is_null=True)
    # Arrow turns 30 February into early March, and takes "24" for a four-digit year.
    may_have_rolled = pc.less_equal(pc.day(dates), 3).fill_null(False).to_numpy().copy()
    may_have_rolled[may_have_rolled] = matches(text.filter(may_have_rolled), "29|30|31")
    is_ancient = pc.less(dates, pa.scalar(datetime.datetime(1700, 1, 1), dates.type))
    return pc.if_else(pc.or_(is_ancient, pa.array(may_have_rolled)), None, dates)


def _parse_formats(
    text: pa.ChunkedArray, dayfirst: bool, time_format: str | None
) -> tuple[pa.ChunkedArray, set[bool]]:
    """Naive timestamps, null where unreadable, and whether the formats found had zones."""
    encoded = text.dictionary_encode().combine_chunks()
    distinct, place = encoded.dictionary, encoded.indices
    # pandas would read "now" and "today" as the present.
    unread = distinct.to_pandas()[matches(distinct, r"\d")]
    parts, has_zone = [], set()
    for _ in range(1 if time_format else _MAX_FORMATS):
        if not len(unread):
            break
        layout = time_format or _format_of(unread.iloc[0], dayfirst)
        if layout:
            dates = pd.to_datetime(unread, format=layout, errors="coerce", utc=True).dropna()
            if len(dates):
                parts.append(dates)
                has_zone.add("%z" in layout.lower())
                unread = unread.drop(dates.index, errors="ignore")
                continue
        unread = unread.iloc[1:]
    dates = pd.concat(parts) if parts else pd.Series(dtype="datetime64[us, UTC]")
    column = as_column(dates.reindex(range(len(distinct))), "time").take(place)
    return column.cast(pa.timestamp(column.type.unit)), has_zone


def _format_of(value: str, dayfirst: bool) -> str | None:
    """The `strptime` format of one value, or None."""
    if re.fullmatch(r"\w{3} \w{3} \d\d [\d:]{8} [-+]\d{4} \d{4}", value):
        return "%a %b %d %H:%M:%S %z %Y"  # Twitter's, which pandas does not guess
    if re.search(r":\d\d,\d", value):  # a decimal comma in the seconds, as in log files
        layout = _format_of(re.sub(r"(:\d\d),", r"\1.", value), dayfirst)
        return layout and layout.replace(".%f", ",%f")
    date = re.match(_YEAR_LAST, value)
    named = re.match(r"\d{1,2}([- ])[A-Za-z]{3}\1\d\d\b", value)
    if date:
        year = "%Y" if len(date["year"]) == 4 else "%y"
        start = date["mark"].join(["%d", "%m", year] if dayfirst else ["%m", "%d", year])
    elif named:
        start = named[1].join(["%d", "%b", "%y"])
    else:
        start = ""
    if found := date or named:
        value = "1999-12-31" + value[found.end() :]  # pandas is asked only about the clock
    # pandas cannot tell the hour of "2:30 PM" from that of "12:30 AM" or "10:30 AM".
    value = re.sub(r"\b\d{1,2}(:[\d:.]+ ?)[AaPp][Mm]\b", r"10\1AM", value)
    with warnings.catch_warnings(action="ignore"):
        try:
            layout = guess_datetime_format(value)
        except ValueError:
            return None
    if not layout or "%Y" not in layout or layout == "%Y" or layout.startswith("%Y-%d"):
        return None
    return start + layout.removeprefix("%Y-%m-%d") if start else layout


def _settle_day_first(text: pa.ChunkedArray) -> bool:
    """Whether dates such as 03/04/2024 have the day first, judged by all of them."""
    date_parts = pc.unique(pc.utf8_slice_codeunits(text, 0, 11))
    found = pc.extract_regex(date_parts, _YEAR_LAST)
    examples, found = date_parts.filter(found.is_valid()), found.drop_null()
    if not len(found):
        return False
    a, b, year = (found.field(name).cast(pa.int32()).to_numpy() for name in ("a", "b", "year"))

    def example(where: np.ndarray) -> str:
        return examples[int(where.argmax())].as_py().split()[0].rstrip("T,")

    if year.max() <= 31 and b.max() <= 12 and len(set(a)) < len(set(year)):
        raise ValueError(
            f"In dates like {example(a > 0)!r} the year may come first or last. "
            'Pass dayfirst=, or a format such as time_format="%y/%m/%d".'
        )
    if a.max() > 12 and b.max() > 12:
        raise ValueError(
            f"The dates are mixed: {example(a > 12)!r} has the day first and {example(b > 12)!r} "
            "the month. Write them all one way; dayfirst= lists the rows that differ."
        )
    if max(a.max(), b.max()) <= 12 and (a != b).any():
        raise ValueError(
            f"The date {example(a != b)!r} may have the day or the month first, and no other date "
            "settles it. Pass dayfirst=True or dayfirst=False, or write it as year-month-day."
        )
    return bool(a.max() > 12)


def _zone_of(text: pa.ChunkedArray, dates: pa.ChunkedArray) -> str:
    """The name of a zone with the written offsets, or else UTC."""
    ending = re.search(_OFFSET, text[0].as_py())
    if not ending:
        return "UTC"
    tails = pc.utf8_slice_codeunits(text, -len(ending["offset"])).dictionary_encode()
    tails = tails.combine_chunks()
    minutes = np.array([_minutes(tail) for tail in tails.dictionary.to_pylist()])
    if len(set(minutes)) == 1:
        hours, rest = divmod(abs(minutes[0]), 60)
        return f"{'-' if minutes[0] < 0 else '+'}{hours:02}:{rest:02}" if minutes[0] else "UTC"
    offsets = minutes[tails.indices.to_numpy()].astype("m8[m]")
    utc = pd.DatetimeIndex(dates.to_numpy(), tz="UTC")
    rows = np.linspace(0, len(utc) - 1, _ZONE_PROBES).astype(int)
    probes: list[tuple[datetime.datetime, datetime.timedelta]] = list(
        zip(utc[rows].floor("s").to_pydatetime(), offsets[rows].tolist(), strict=True)
    )
    # Shortest first, which prefers a region's name, like CET, to that of an arbitrary city.
    for name in sorted(zoneinfo.available_timezones() - {"localtime"}, key=lambda n: (len(n), n)):
        zone = zoneinfo.ZoneInfo(name)
        if all(instant.astimezone(zone).utcoffset() == offset for instant, offset in probes) and (
            (utc.tz_convert(zone).tz_localize(None) - utc.tz_localize(None) == offsets).all()
        ):
            return name
    warn(
        "The times have UTC offsets of several places, so daily rhythms will follow UTC. "
        'For another clock pass, for example, timezone="Europe/Paris".'
    )
    return "UTC"


def _minutes(tail: str) -> int:
    """Minutes east of UTC at the end of a date."""
    found = re.search(r"([-+])(\d\d):?(\d\d)?$", tail)
    return int(found[1] + "1") * (60 * int(found[2]) + int(found[3] or 0)) if found else 0
