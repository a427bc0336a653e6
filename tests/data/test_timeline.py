import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import contim_ppl as cp
from contim_ppl.data.timeline import Timeline

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def events_at(times, **options):
    return cp.EdgeEvents(["a"] * len(times), ["b"] * len(times), times, **options)


def test_nanosecond_epochs_keep_every_digit():
    times = 1_700_000_000_123_456_789 + np.array([0, 1, 3, 10**15 + 7])
    events = events_at(times, unit="ns")
    assert events.t.tolist() == [0, 1, 3, 10**15 + 7]
    assert events.time.tolist() == times.tolist()
    assert events.resolution == 1


@quick
@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=20))
def test_floats_come_back_exactly(times):
    timeline = Timeline.for_times(times)
    assert timeline.decode(timeline.encode(times)).tolist() == times


@quick
@given(
    st.lists(st.integers(-(10**9), 4 * 10**9), min_size=1, max_size=20),
    st.sampled_from([None, "UTC", "America/New_York", "+05:30"]),
    st.sampled_from(["s", "ms", "us", "ns"]),
)
def test_datetimes_come_back_exactly_at_any_precision(seconds, zone, precision):
    times = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone).as_unit(precision)
    timeline = Timeline.for_times(times)
    t = timeline.encode(times)
    assert t == pytest.approx((np.array(seconds) - min(seconds)) / 86_400)
    assert list(timeline.decode(t)) == list(times)
    assert timeline.encode(times.as_unit("s")).tolist() == t.tolist()


@pytest.mark.parametrize(
    "noon",
    [
        "2024-01-02 12:00",
        "2 Jan 2024 12:00",
        datetime.datetime(2024, 1, 2, 12),
        np.datetime64("2024-01-02T12"),
        pd.Timestamp("2024-01-02 12:00"),
    ],
)
def test_a_time_can_be_given_in_any_form(noon):
    timeline = Timeline.for_times([datetime.date(2024, 1, 1)])
    assert timeline.encode(noon) == 1.5
    assert timeline.encode([[noon], [noon]]).tolist() == [[1.5], [1.5]]


def test_timedeltas_are_in_days():
    events = events_at(pd.to_timedelta(["6h", "30h"]))
    assert events.t.tolist() == [0, 1]
    assert events.end == pd.Timedelta("30h")
    assert events_at(["06:00:00", "1 days 06:00:00"]).t.tolist() == [0, 1]


def test_daylight_saving_moves_the_wall_clock_but_not_lags():
    written = ["2024-03-30 09:00", "2024-03-31 09:00"]  # a Saturday and a Sunday
    aware = pd.to_datetime(written).tz_localize("Europe/Paris")
    for events in (
        events_at(aware),
        events_at(written, timezone="Europe/Paris"),
        events_at([time.isoformat() for time in aware]),
        events_at([datetime.datetime.fromisoformat(time.isoformat()) for time in aware]),
        events_at(aware.as_unit("s").asi8, unit="s", timezone="Europe/Paris"),
    ):
        hour = events.timeline.day / 24
        assert np.diff(events.t) / hour == pytest.approx([23])
        hour_of_week = events.timeline.wall_clock(events.t) / hour % 168
        assert hour_of_week == pytest.approx([5 * 24 + 9, 6 * 24 + 9])


def test_offsets_of_several_places_fall_back_on_utc():
    with pytest.warns(cp.DataWarning, match="timezone="):
        events = events_at(["2024-01-01T12:00+09:00", "2024-01-01T12:00-05:00"])
    assert [time.hour for time in events.time] == [3, 17]


def test_wall_clock_without_a_unit_is_the_users_number():
    events = events_at([100.5, 107.0])
    assert events.timeline.day is None
    assert events.timeline.wall_clock(events.t).tolist() == [100.5, 107.0]


@pytest.mark.parametrize(
    ("length", "hours"),
    [
        (3, 3),
        ("3", 3),
        ("1 day", 24),
        ("2 weeks", 336),
        ("90min", 1.5),
        (pd.Timedelta("2h"), 2),
        (np.timedelta64(30, "m"), 0.5),
        (datetime.timedelta(days=1, hours=1), 25),
        (pd.Timedelta("36h"), 36),
        ("1 day 06:00:00", 30),
    ],
)
def test_duration(length, hours):
    assert Timeline.for_times([0], "h").duration(length) == pytest.approx(hours)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: events_at([1, 2]).timeline.encode("2024-01-01"), "Give times as numbers"),
        (lambda: events_at(["2024-01-01"]).timeline.encode(5), "Give times as dates"),
        (lambda: events_at(["2024-01-01"]).timeline.encode("2024-01-01T00:00Z"), "time zone"),
        (lambda: events_at([1, 2]).timeline.encode(np.nan), "missing"),
        (lambda: events_at([1, 2]).timeline.duration("1 day"), "state the unit"),
        (lambda: events_at([1, 2], unit="s").timeline.duration("a while"), '"1 day"'),
        (lambda: events_at([1, 2], unit="fortnights"), "Unknown unit"),
        (lambda: events_at(["2024-01-01"], unit="s"), "Leave unit out"),
        (lambda: events_at(["2024-01-01"], timezone="Mars/Base"), "Unknown timezone"),
        (lambda: events_at(["2024-10-27 02:30"], timezone="Europe/Paris"), "row 0.*clocks changed"),
        (lambda: events_at(["2024-01-01 10:00", "2024-01-01 11:00Z"]), "some have none"),
        (lambda: events_at([True, False]), "numbers, dates or durations"),
    ],
)
def test_the_wrong_kind_of_time_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["01/02/2024", "13/02/2024"], ["2024-02-01", "2024-02-13"]),
        (["01/02/2024", "1/13/2024"], ["2024-01-02", "2024-01-13"]),
        (["01.02.2024 09:05", "29.02.2024"], ["2024-02-01 09:05", "2024-02-29"]),
        (["1/31/24 2:30 PM", "2/1/24 12:10 am"], ["2024-01-31 14:30", "2024-02-01 00:10"]),
        (["31-Jan-24", "01-Feb-24 10:00:01"], ["2024-01-31", "2024-02-01 10:00:01"]),
        (["5 Jan 2024", "March 3, 2024"], ["2024-01-05", "2024-03-03"]),
        (
            ["2024/01/02 3:04", "2024/1/13 03:04:05.5"],
            ["2024-01-02 03:04", "2024-01-13 03:04:05.5"],
        ),
        (["Mon, 14 May 2001 16:39:00 -0700"], ["2001-05-14 16:39-07:00"]),
        (["2024-01-02 03:04:05 UTC"], ["2024-01-02 03:04:05Z"]),
        (["2024-01-02T03:04:05.123456789"], ["2024-01-02 03:04:05.123456789"]),
        (["Tue Jan 02 10:00:00 +0000 2024"], ["2024-01-02 10:00Z"]),
        (["2024-01-02 03:04:05,250"], ["2024-01-02 03:04:05.25"]),
        (["1517-10-31", "1600-01-01"], ["1517-10-31", "1600-01-01"]),
        (["03/03/2024", "04/04/2024"], ["2024-03-03", "2024-04-04"]),
    ],
)
def test_dates_as_people_write_them(written, meant):
    assert list(events_at(written).time) == [pd.Timestamp(time) for time in meant]


def test_one_late_row_settles_day_first():
    events = events_at(["01/02/2024"] * 5_000 + ["13/02/2024"])
    assert events.start == pd.Timestamp("2024-02-01")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["01/02/2024", "03/02/2024"], "dayfirst=True or dayfirst=False"),
        (["13/02/2024", "02/14/2024"], "mixed"),
        (["24/01/05", "24/02/13"], "year may come first"),
        (["13/02/2024", "30/02/2024"], "row 1.*30/02/2024"),
        (["2024-02-13", "2024-02-30"], "row 1.*2024-02-30"),
        (["2024-02-13", "2024-13-02"], "row 1.*2024-13-02"),
        (["2024-02-13", "2024-02-14", "today"], "row 2.*today"),
        (["2024-02-13", "2024-02-14", "1700000000"], "row 2"),
        (["2024-02-13", "2024-02-14", "2024"], "row 2"),
        (["1,234", "12"], "decimal="),
    ],
)
def test_doubtful_times_are_refused(written, message):
    with pytest.raises(ValueError, match=message):
        events_at(written)


def test_options_settle_doubtful_dates():
    february = pd.Timestamp("2024-02-01")
    assert events_at(["01/02/2024"], dayfirst=True).start == february
    assert events_at(["02/01/2024"], dayfirst=False).start == february
    assert events_at(["2024-02-01"], dayfirst=True).start == february
    assert events_at(["24/02/01"], time_format="%y/%m/%d").start == february
    assert events_at([20240201], time_format="%Y%m%d").start == february
    assert events_at([45323.5], time_format="excel").start == february + pd.Timedelta("12h")


@pytest.mark.parametrize("scale", [1, 1 / 86_400, 1e3, np.pi])
@pytest.mark.parametrize("origin", [0, 1_700_000_000])
@pytest.mark.parametrize("smallest_gap", [1, 7])
def test_resolution_is_the_lattice_step_in_any_unit(scale, origin, smallest_gap):
    steps = np.random.default_rng(0).integers(smallest_gap, 5_000, 500)
    seconds = origin + 20 * np.cumsum(np.r_[steps, smallest_gap])
    assert events_at(seconds * scale).resolution == pytest.approx(20 * scale, rel=1e-9)


def test_resolution_off_a_lattice_is_the_smallest_gap():
    times = np.sort(np.random.default_rng(1).uniform(0, 50, 300))
    assert events_at(times).resolution == np.diff(times).min()


def test_resolution_ignores_rounding_and_survives_an_outlier():
    assert events_at([0.1 + 0.2, 0.3, 0.5, 0.6]).resolution == pytest.approx(0.1)
    times = ["2024-01-01 00:00:00", "2024-01-01 00:00:02", "2024-01-01 00:00:05", "1924-01-01"]
    assert events_at(times).resolution * 86_400 == pytest.approx(1, rel=1e-5)


def test_resolution_of_a_single_time_follows_the_window():
    assert events_at([5, 5]).resolution == 1
    assert events_at([5], start=0, end=10).resolution * 60 == pytest.approx(
        events_at([300], start=0, end=600).resolution
    )
