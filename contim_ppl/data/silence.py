"""Stretches with no event, and warnings of those that look like periods with no recording."""

from typing import Any, NamedTuple

import numpy as np

from contim_ppl.data.base import Events
from contim_ppl.data.intervals import Intervals
from contim_ppl.data.messages import warn
from contim_ppl.data.timeline import Timeline

# A silence is suspect if it takes this share of the window and dwarfs the tenth longest.
_SUSPECT_SHARE = 0.05
_SUSPECT_RANK = 10
_SUSPECT_RATIO = 10
_FEWEST_TIMES = 100
_NIGHT_TO_LONG_WEEKEND = (0.25, 4.0)  # days
_MOST_REALIZATIONS_SHOWN = 10


class _Suspects(NamedTuple):
    """The suspect silences of one window: the longest, its share, and all as a user types them."""

    longest: float
    share: float
    periods: list[tuple[Any, Any]]


def silences(
    t: np.ndarray, t_start: float, t_end: float, gaps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A window's bounds and event times, and the recorded time between each and the next."""
    marks = np.concatenate([[t_start], t, [t_end]])
    lengths = np.diff(marks)
    for low, high in np.clip(gaps, t_start, t_end):
        if low < high:
            lengths[np.searchsorted(marks, low, "right") - 1] -= high - low
    return marks, lengths


def warn_of_silence(
    t: np.ndarray, t_start: float, t_end: float, gaps: np.ndarray, timeline: Timeline
) -> None:
    """Warn of a window's suspect silences, with the `gaps=` that declares them."""
    if found := _suspects(t, t_start, t_end, gaps, timeline):
        _warn(found, timeline, "the window", str(found.periods))


def warn_of_silent_realizations(
    events: Events, run: np.ndarray, is_history: np.ndarray, gaps: Intervals, names: np.ndarray
) -> None:
    """The same for each realization of some streams. `run` is each event's place in `names`."""
    runs, timeline = np.arange(len(names) + 1), events.timeline
    rows, gap_rows = np.searchsorted(run, runs), np.searchsorted(gaps.owner, runs)
    periods, found = np.column_stack(gaps[1:]), {}
    for one in np.flatnonzero(np.diff(rows) + 1 >= _FEWEST_TIMES):
        own = slice(*rows[one : one + 2])
        window = events.t[own][~is_history[own]], events.t_start[one], events.t_end[one]
        if suspects := _suspects(*window, periods[slice(*gap_rows[one : one + 2])], timeline):
            found[names.item(one)] = suspects
    if not found:
        return
    name = max(found, key=found.__getitem__)
    if len(names) == 1:
        return _warn(found[name], timeline, "the window", str(found[name].periods))
    shown = str({run: found[run].periods for run in list(found)[:_MOST_REALIZATIONS_SHOWN]})
    if (more := len(found) - _MOST_REALIZATIONS_SHOWN) > 0:
        shown += f" and those of {more:,} more realizations"
    _warn(found[name], timeline, f"realization {name!r}", shown)


def _suspects(
    t: np.ndarray, t_start: float, t_end: float, gaps: np.ndarray, timeline: Timeline
) -> _Suspects | None:
    # A silence is also one among every hundredth event, which rules most data out cheaply.
    thinned = np.r_[t_start, t[::_FEWEST_TIMES], t_end]
    if np.diff(thinned).max() <= _SUSPECT_SHARE * (t_end - t_start - np.diff(gaps).sum()):
        return None
    marks, lengths = silences(t, t_start, t_end, gaps)
    suspects = np.flatnonzero(lengths > _SUSPECT_SHARE * lengths.sum())
    if not len(suspects) or np.count_nonzero(lengths) < _FEWEST_TIMES:
        return None
    ordinary = np.partition(lengths, -_SUSPECT_RANK)[-_SUSPECT_RANK]
    suspects = suspects[lengths[suspects] > _SUSPECT_RATIO * ordinary]
    if timeline.day:
        days = lengths[suspects] / timeline.day
        suspects = suspects[np.digitize(days, _NIGHT_TO_LONG_WEEKEND) != 1]
    if not len(suspects):
        return None
    times = timeline.decode(np.column_stack([marks[suspects], marks[suspects + 1]]).ravel())
    typed = times.tolist() if timeline.kind == "number" else [str(time) for time in times]
    longest, periods = lengths[suspects].max(), list(zip(typed[::2], typed[1::2], strict=True))
    return _Suspects(longest, longest / lengths.sum(), periods)


def _warn(found: _Suspects, timeline: Timeline, window: str, gaps: str) -> None:
    warn(
        f"No event for {timeline.describe(found.longest)}, {found.share:.0%} of {window}. "
        f"If nothing was recorded then, pass gaps={gaps}; otherwise the silence is fitted as real. "
        "Check too for a mistyped time at either end of it."
    )
