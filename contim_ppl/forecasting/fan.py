"""The fan chart of a forecast."""

from typing import Any

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from contim_ppl.data.timeline import Timeline


def plot_fan(
    t: np.ndarray,
    cumulative: np.ndarray,
    timeline: Timeline,
    observed: tuple[np.ndarray, float] | None,
    ax: Axes | None,
) -> Axes:
    """Draw counts up to the model times t. `observed` is event times and their record's end."""
    ax = ax or plt.subplots(layout="constrained")[1]

    def shown(t: np.ndarray) -> np.ndarray:
        times = timeline.decode(t)
        if timeline.kind == "timedelta":
            return times / np.timedelta64(1, "D")
        return times.tz_localize(None) if timeline.is_datetime else times

    (line,) = ax.plot(shown(t), np.median(cumulative, axis=0), label="median")
    for prob, alpha in [(0.5, 0.35), (0.9, 0.15)]:
        low, high = np.quantile(cumulative, [0.5 - prob / 2, 0.5 + prob / 2], axis=0)
        style: dict[str, Any] = {"color": line.get_color(), "alpha": alpha, "linewidth": 0}
        ax.fill_between(shown(t), low, high, label=f"{prob:.0%} interval", **style)
    if observed is not None:
        times, t_end = observed
        steps = np.concatenate([t[:1], times, [t_end]])
        counts = np.minimum(np.arange(len(steps)), len(times))
        ax.step(shown(steps), counts, where="post", color="black", linewidth=1, label="observed")
    if timeline.is_datetime:
        ax.xaxis.set_major_formatter(mdates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    note = timeline.timezone if timeline.is_datetime else timeline.unit
    ax.set(xlabel=f"time ({note})" if note else "time", ylabel="events since the start")
    ax.set_ylim(bottom=0)
    ax.margins(x=0)
    ax.legend(loc="upper left", frameon=False)
    return ax
