"""The fan chart of a forecast."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from contim_ppl.data.timeline import Timeline
from contim_ppl.inspection.axes import axes_for, time_axis


def plot_fan(
    t: np.ndarray,
    cumulative: np.ndarray,
    timeline: Timeline,
    observed: tuple[np.ndarray, float] | None,
    ax: Axes | None,
) -> Axes:
    """Draw counts up to the model times t. `observed` is event times and their record's end."""
    ax = axes_for(ax)
    x = time_axis(ax, t, timeline)
    (line,) = ax.plot(x, np.median(cumulative, axis=0), label="median")
    for prob, alpha in [(0.5, 0.35), (0.9, 0.15)]:
        low, high = np.quantile(cumulative, [0.5 - prob / 2, 0.5 + prob / 2], axis=0)
        style: dict[str, Any] = {"color": line.get_color(), "alpha": alpha, "linewidth": 0}
        ax.fill_between(x, low, high, label=f"{prob:.0%} interval", **style)
    if observed is not None:
        times, t_end = observed
        steps = np.concatenate([t[:1], times, [t_end]])
        counts = np.minimum(np.arange(len(steps)), len(times))
        shown = time_axis(ax, np.append(steps, t[-1]), timeline)[:-1]  # in the units of all of t
        ax.step(shown, counts, where="post", color="black", linewidth=1, label="observed")
    ax.set_ylabel("events since the start")
    ax.set_ylim(bottom=0)
    ax.margins(x=0)
    ax.legend(loc="upper left", frameon=False)
    return ax
