"""The map between a user's times and model time."""

import dataclasses
import datetime
import math
import re
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import map_blocks
from contim_ppl.data.messages import RowError, some
from contim_ppl.data.times import as_times

_DAY = 86_400
_EPOCH_AFTER_MONDAY = 3  # 1 January 1970 was a Thursday
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Each unit: its length in nanoseconds, and its other spellings.
_UNITS = {
    "ns": (1, "nanosecond"),
    "us": (10**3, "µs microsecond"),
    "ms": (10**6, "millisecond"),
    "s": (10**9, "sec second"),
    "minutes": (60 * 10**9, "min minute"),
    "hours": (3_600 * 10**9, "h hr hour"),
    "days": (_DAY * 10**9, "d day"),
    "weeks": (7 * _DAY * 10**9, "w week"),
    "months": (2_629_800 * 10**9, "month"),
    "years": (31_557_600 * 10**9, "y yr year"),
}
_UNIT_NAMES = {name: name for name in _UNITS} | {
    spelling + plural: name
    for name, (_, spellings) in _UNITS.items()
    for spelling in spellings.split()
    for plural in ("", "s")
}
_NUMBER_AND_UNIT = re.compile(r"\s*([\d.]+)\s*([^\W\d]*)\s*")
_KIND_WORDS = {"number": "numbers", "datetime": "dates", "timedelta": "durations"}


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Maps a user's times to *model time*: float64 since an origin near the first event.

    Model time is in the user's unit for numbers, and in days for datetimes and timedeltas.

    Attributes:
        kind: "number", "datetime" or "timedelta".
        origin: The user's number at model time 0; for the other kinds, whole seconds.
        unit: Unit of model time, or None if unknown.
        timezone: Name of the zone of the wall clock, or None for naive times.
        is_integer: Whether the user's numbers are integers.
        tick: Precision of decoded datetimes and timedeltas, "us" or "ns".
    """

    kind: str = "number"
    origin: int = 0
    unit: str | None = None
    timezone: str | None = None
    is_integer: bool = False
    tick: str = "us"

    @classmethod
    def for_times(cls, times: Any, unit: str | None = None, timezone: Any = None) -> Self:
        """The timeline that suits a non-empty column of times."""
        column = as_times(times)
        kind, unit = _kind_of(column), _standard_unit(unit)
        zone = _zone_name(timezone or getattr(column.type, "tz", None))
        if kind == "number":
            if zone and not unit:
                raise ValueError("timezone= needs dates, or Unix times with their unit=.")
            first, is_integer = pc.min(column).as_py(), pa.types.is_integer(column.type)
            # Subtracting a smaller positive integer from a float is exact.
            origin = first if is_integer else math.floor(first) if 0 < first < 2**53 else 0
            return cls(kind, origin, unit, zone, is_integer)
        if unit not in (None, "days"):
            raise ValueError(
                f"unit={unit!r} describes numeric times, but these are {_KIND_WORDS[kind]}, "
                "whose rates are always per day. Leave unit out."
            )
        first = pc.min(column.cast(pa.int64())).as_py() // _TICKS_PER_SECOND[column.type.unit]
        return cls(kind, first, "days", zone, tick="ns" if column.type.unit == "ns" else "us")

    @property
    def is_datetime(self) -> bool:
        """Whether the user's times are dates."""
        return self.kind == "datetime"

    @property
    def day(self) -> float | None:
        """Length of a day in model time, or None when no unit is known."""
        return None if self.unit is None else _UNITS["days"][0] / _UNITS[self.unit][0]

    def encode(self, times: Any) -> Any:
        """Model time of the user's times, as float64 in the same shape.

        Naive datetimes are read on the wall clock of the timeline's zone.
        """
        if isinstance(times, pa.ChunkedArray | pd.Index | pd.Series):
            return self._encode_column(as_times(times))
        array = np.asarray(times, dtype=None if hasattr(times, "dtype") else object)
        return self._encode_column(as_times(array.ravel())).reshape(array.shape)[()]

    def decode(self, t: Any) -> Any:
        """The user's times at finite model times.

        Returns:
            Numbers as an array (integers if the user's were and these are whole), datetimes and
            timedeltas as a pandas index; a scalar for a scalar.
        """
        t = np.asarray(t, np.float64)
        if t.ndim == 0:
            value = self.decode(t[None])[0]
            return value.item() if self.kind == "number" else value
        if self.kind == "number":
            is_whole = self.is_integer and ((t == np.rint(t)) & (np.abs(t) < 2**63)).all()
            return (t.astype(np.int64) if is_whole else t) + self.origin
        if not np.isfinite(t).all():
            raise ValueError(f"Only finite model times can be shown as {_KIND_WORDS[self.kind]}.")
        ticks = self._ticks(t.ravel())
        if self.kind == "timedelta":
            times = pd.TimedeltaIndex(ticks.view(f"m8[{self.tick}]"))
        else:
            times = pd.DatetimeIndex(ticks.view(f"M8[{self.tick}]"))
            times = times.tz_localize("UTC").tz_convert(self.timezone) if self.timezone else times
        return times if t.ndim == 1 else times.to_numpy().reshape(t.shape)

    def duration(self, length: Any) -> float:
        """A length of time in model units: from a number, a timedelta or text like "1 day"."""
        if not isinstance(length, str | datetime.timedelta | np.timedelta64):
            return float(length)
        words = _NUMBER_AND_UNIT.fullmatch(length) if isinstance(length, str) else None
        if words and not words[2]:
            return float(words[1])
        if self.unit is None:
            raise ValueError(
                f"{length!r} cannot be measured in times of unknown unit. Give a number, "
                'or state the unit when you build the events, such as unit="s".'
            )
        if words and words[2].lower() in _UNIT_NAMES:
            return float(words[1]) * _UNITS[_UNIT_NAMES[words[2].lower()]][0] / _UNITS[self.unit][0]
        try:
            return pd.Timedelta(length).as_unit("ns").value / _UNITS[self.unit][0]
        except ValueError:
            raise ValueError(f'{length!r} is not a length of time like "1 day".') from None

    def positive_duration(self, length: Any, name: str) -> float:
        """The `duration` of the argument `name`, which must be positive and finite."""
        if not 0 < (value := self.duration(length)) < 1e100:
            raise ValueError(f"{name}={length!r} must be a positive length of time.")
        return value

    def wall_clock(self, t: Any) -> Any:
        """Local wall-clock time in model units, counted from a Monday 00:00.

        It follows daylight saving. Numbers are taken as Unix times; with no unit they are
        returned as the user gave them.
        """
        t = np.asarray(t, np.float64)
        if self.day is None:
            return t + self.origin
        origin = self.origin if self.kind == "number" else self.origin / _DAY
        clock = t + (origin + _EPOCH_AFTER_MONDAY * self.day)
        if self.timezone is None:
            return clock
        seconds = np.floor(np.round((t + origin) * (_DAY / self.day), 4)).astype(np.int64).ravel()
        utc = pd.DatetimeIndex(seconds.view("M8[s]"), tz="UTC")
        offset = utc.tz_convert(self.timezone).tz_localize(None).as_unit("s").asi8 - seconds
        return clock + offset.reshape(t.shape) * (self.day / _DAY)

    def convert(self, t: Any, other: "Timeline") -> Any:
        """Model times of this timeline as model times of `other`; infinities are kept.

        Numbers with no stated unit are taken to be in the other's unit.
        """
        if self == other:
            return t
        if self.kind != other.kind:
            raise ValueError(
                f"One set of events has {_KIND_WORDS[self.kind]} for times and the other "
                f"{_KIND_WORDS[other.kind]}. Build both with the same kind of time."
            )
        converted = np.array(t, np.float64)
        is_finite = np.isfinite(converted)
        times = self.decode(converted[is_finite])
        if self.unit and other.unit and self.unit != other.unit:
            mine, theirs = _UNITS[self.unit][0], _UNITS[other.unit][0]
            times = times * (mine / theirs) if mine > theirs else times / (theirs / mine)
        converted[is_finite] = other.encode(times)
        return converted[()]

    def describe(self, length: float) -> str:
        """A length of model time in words, such as "19 minutes"."""
        if self.unit is None:
            return f"{length:,.10g}"
        nanoseconds = length * _UNITS[self.unit][0]
        names = ("days", "hours", "minutes", "s", "ms", "us")
        name = next((n for n in names if nanoseconds >= 0.9999 * _UNITS[n][0]), "ns")
        number = f"{float(f'{nanoseconds / _UNITS[name][0]:.4g}'):,.12g}"
        return f"{number} {name[:-1] if number == '1' and len(name) > 2 else name}"

    def _encode_column(self, column: pa.ChunkedArray) -> np.ndarray:
        if not len(column):
            return np.empty(0)
        if column.null_count:
            raise ValueError("A time is missing (NaN, NaT, None or blank). Give every time.")
        if _kind_of(column) != self.kind:
            raise ValueError(
                f"These events' times are {_KIND_WORDS[self.kind]}, such as {self.decode(0.0)}, "
                f"but {column[0]} is not. Give times as {_KIND_WORDS[self.kind]}."
            )
        if self.kind == "number":
            return map_blocks(lambda numbers: numbers - self.origin, column, np.float64)
        column = self._on_this_clock(column)
        per_second = _TICKS_PER_SECOND[column.type.unit]

        def to_days(ticks: np.ndarray) -> np.ndarray:
            # Seconds and their fraction apart, so an instant is the same float at any precision.
            seconds = ticks // per_second
            return (seconds - self.origin + (ticks - seconds * per_second) / per_second) / _DAY

        return map_blocks(to_days, column.cast(pa.int64()), np.float64)

    def _ticks(self, t: np.ndarray) -> np.ndarray:
        seconds = t * _DAY
        whole = np.floor(seconds)
        per_second = _TICKS_PER_SECOND[self.tick]
        # Digits below the rounding error of model time are noise: a century on, 1 s is still 1 s.
        noise = np.maximum(4 * np.spacing(np.abs(seconds)) * per_second, 1)
        step = 10 ** np.ceil(np.log10(noise))
        fraction = np.rint((seconds - whole) * per_second / step) * step
        return (whole.astype(np.int64) + self.origin) * per_second + fraction.astype(np.int64)

    def _on_this_clock(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if not self.is_datetime or bool(column.type.tz) == bool(self.timezone):
            return column
        if column.type.tz:
            raise ValueError(
                f"{column[0]} has a time zone, but these events' times have none. "
                "Drop the zone, or build the events with timezone=."
            )
        naive = pd.DatetimeIndex(column.to_numpy())
        local = naive.tz_localize(self.timezone, ambiguous="NaT", nonexistent="NaT")
        if local.hasnans:
            raise RowError(
                f"In {{rows}}, the time ({some(naive[local.isna()].astype(str), 2)}) was skipped "
                f"or came twice when clocks changed in {self.timezone}. Give times with their UTC "
                "offsets, or leave timezone out to take them as written.",
                np.flatnonzero(local.isna()),
            )
        return pa.chunked_array([pa.array(local)])


def _kind_of(column: pa.ChunkedArray) -> str:
    if pa.types.is_timestamp(column.type):
        return "datetime"
    return "timedelta" if pa.types.is_duration(column.type) else "number"


def _standard_unit(unit: str | None) -> str | None:
    if unit is None:
        return None
    if name := _UNIT_NAMES.get(str(unit).strip().lower()):
        return name
    raise ValueError(f"Unknown unit {unit!r}. Use one of {', '.join(_UNITS)}, or leave it out.")


def _zone_name(zone: Any) -> str | None:
    if zone is None:
        return None
    try:
        return pa.timestamp("s", pd.Timestamp(0, tz=zone).tz).tz
    except (KeyError, ValueError, TypeError) as error:
        raise ValueError(f'Unknown timezone {zone!r}. Use a name like "Europe/Paris".') from error
