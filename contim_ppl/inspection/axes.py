"""What the plots share: bands, real dates, readable lags, and labels that stay plain text."""

from collections.abc import Sequence
from typing import Any

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from contim_ppl.data.timeline import Timeline
from contim_ppl.inspection.summary import INTERVAL

_UNIX_DAYS = (3_650, 47_500)  # 1980 to 2100: fine-grained numbers in this range are Unix times
_ROUND_LAGS = ["1 us", "1 ms", "0.1 s", "1 s", "10 s", "1 min", "10 min", "1 hour"]
_ROUND_LAGS += ["1 day", "1 week", "1 month", "1 year", "10 years", "100 years"]
_MOST_TICKS = 8
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "title_fontsize": "small"}


def axes_for(ax: Axes | None) -> Axes:
    """The given axes, or new ones."""
    return ax or plt.subplots(figsize=(7, 3.6), layout="constrained")[1]


def band(ax: Axes, x: Any, draws: np.ndarray, **style: Any) -> Any:
    """Draw the mean of some draws and their 90% band. Returns the line."""
    (line,) = ax.plot(x, draws.mean(axis=0), **style)
    low, high = np.quantile(draws, INTERVAL, axis=0)
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> None:
    """A legend that keeps the axes' earlier entries, and reads no label as markup."""
    for handle, label in zip(handles, labels, strict=True):
        handle.set_gid(str(label))  # Matplotlib would hide a label that starts with "_"
    drawn = [*ax.lines, *ax.collections, *ax.patches]
    named = [one for one in drawn if one.get_gid() or str(one.get_label() or "_")[0] != "_"]
    box = ax.legend(named, ["x"] * len(named), fontsize="small", **options)
    for text, artist in zip(box.get_texts(), named, strict=True):
        text.set(text=artist.get_gid() or artist.get_label(), parse_math=False, usetex=False)


def rate_unit(timeline: Timeline) -> tuple[float, str]:
    """What turns a rate into a readable one, and the words for its unit."""
    if timeline.day is None:
        return 1.0, "per unit of time"
    return (timeline.day, "per day") if timeline.day >= 1 else (1.0, f"per {timeline.describe(1)}")


def has_calendar(timeline: Timeline) -> bool:
    """Whether times are dates, or numbers that can only be Unix times."""
    day = timeline.day
    if timeline.kind != "number" or day is None:
        return timeline.is_datetime
    is_recent = day >= 86_400 and _UNIX_DAYS[0] < timeline.origin / day < _UNIX_DAYS[1]
    return is_recent or timeline.timezone is not None


def time_axis(ax: Axes, t: np.ndarray, timeline: Timeline) -> Any:
    """Label the x axis for model times, and return them as they are to be plotted."""
    day = timeline.day
    if timeline.is_datetime:
        dates = timeline.decode(t).tz_localize(None)
    elif timeline.kind == "timedelta":
        ax.set_xlabel("time (days)")
        return timeline.decode(t) / pd.Timedelta(days=1)
    elif day and has_calendar(timeline):
        dates = pd.to_datetime((t + timeline.origin) / day, unit="D", utc=True)
        dates = dates.tz_convert(timeline.timezone or "UTC").tz_localize(None)
    elif day and day > 1 and np.ptp(t) > 3 * day:
        ax.set_xlabel("time (days)")
        return (t + timeline.origin) / day
    else:
        ax.set_xlabel(f"time ({timeline.unit})" if timeline.unit else "time")
        return t + timeline.origin
    locator = mdates.AutoDateLocator(maxticks=8)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(mdates.ConciseDateFormatter(locator))
    ax.set_xlabel(f"date ({timeline.timezone})" if timeline.timezone else "date")
    return dates.to_numpy()


def lag_axis(ax: Axes, low: float, high: float, timeline: Timeline) -> None:
    """Make the x axis a logarithmic one of lags, with ticks such as "1 min" and "1 day"."""
    ax.set(xscale="log", xlabel="lag")
    lags = {timeline.duration(name): name for name in _ROUND_LAGS} if timeline.unit else {}
    ticks: list[float] = []
    for lag in lags:
        if low <= lag <= high and (not ticks or (lag / ticks[-1]) ** _MOST_TICKS > high / low):
            ticks.append(lag)
    if len(ticks) >= 2:
        ax.set_xticks(ticks, [lags[tick] for tick in ticks])
        ax.xaxis.set_minor_locator(NullLocator())
    elif timeline.unit:
        ax.set_xlabel(f"lag ({timeline.unit})")
    ax.set_xlim(low, high)
