"""The time zones that dates are written with."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import distinct
from contim_ppl.data.messages import warn

ZONE = r"(?:UTC|GMT)??(?P<zone>[-+]\d\d?(?::?\d\d)?|[A-Z]\w+/[\w/-]+|[A-Z]{1,5}|)"
# Common abbreviations that the zone database lacks, in hours east of UTC.
_HOURS = {"Z": 0, "BST": 1, "CEST": 2, "EEST": 3, "EDT": -4, "MDT": -6, "PDT": -7, "PST": -8}
# The usual zone that changes its clocks, by its hours east of UTC in winter.
_REGIONS = {0: "Europe/London", 1: "CET", 2: "EET", 10: "Australia/Sydney", 12: "Pacific/Auckland"}
_REGIONS |= {-5: "EST5EDT", -6: "CST6CDT", -7: "MST7MDT", -8: "PST8PDT"}


def to_utc(written: np.ndarray, zones: pa.Array) -> np.ndarray:
    """The instants of times that are each on the clock of their own zone."""
    if pc.min(zones).as_py() == "":
        raise ValueError("Some times have a UTC offset and some have none. Give all one, or none.")
    utc = written.copy()
    for zone, rows in _rows_by_zone(zones):
        local = pd.DatetimeIndex(written[rows]).tz_localize(zone, False, nonexistent="NaT")
        utc[rows] = local.tz_convert(None)
    return utc


def in_written_zone(dates: pa.ChunkedArray, endings: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same instants, in a zone whose clock shows them as they were written, or else in UTC."""
    groups = list(_rows_by_zone(endings))
    if len(zones := {zone for zone, _ in groups}) == 1:
        zone = zones.pop()
    else:
        utc = pd.DatetimeIndex(dates.to_numpy(), tz="UTC")
        written = np.full(len(utc), np.nan)
        for zone, rows in groups:
            written[rows] = _hours_east(utc[rows], zone)
        zone = _REGIONS.get(pd.Series(written).min(), "UTC")
        if not np.array_equal(_hours_east(utc, zone), written, equal_nan=True):
            zone = "UTC"
            warn(
                "The times have no one zone, so daily rhythms will follow UTC. "
                'For another clock pass, for example, timezone="Europe/Paris".'
            )
    return dates.cast(pa.timestamp(dates.type.unit, zone))


def _hours_east(utc: pd.DatetimeIndex, zone: str) -> pd.Index:
    return (utc.tz_convert(zone).tz_localize(None) - utc.tz_localize(None)) / pd.Timedelta("1h")


def _rows_by_zone(endings: pa.ChunkedArray) -> Iterator[tuple[str, np.ndarray]]:
    """Each zone that some text ends in, as pandas calls it, and where it does."""
    texts, text = distinct(endings)
    names, name = distinct(pc.extract_regex(texts, f"{ZONE}$").flatten()[0])
    for number, written in enumerate(names.to_pylist()):
        if written:
            yield _zone_called(written), (name == number)[text]


def _zone_called(name: str) -> str:
    offset = re.fullmatch(r"([-+]\d\d?):?(\d\d)?", f"{_HOURS[name]:+}" if name in _HOURS else name)
    zone = f"{offset[1][0]}{offset[1][1:]:0>2}:{offset[2] or '00'}" if offset else name
    try:
        pd.Timestamp(0, tz=zone)
    except (KeyError, ValueError):
        raise ValueError(
            f"The time zone {name!r} is unknown or ambiguous. Write it as an offset like +08:00, "
            "or remove it and pass timezone=."
        ) from None
    return "UTC" if zone in ("GMT", "+00:00", "-00:00") else zone
