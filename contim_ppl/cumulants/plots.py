"""Plots of an excitation matrix, and of cumulants against the bandwidth."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from contim_ppl.cumulants.bandwidth import bin_for, choose_bandwidth, search_range
from contim_ppl.cumulants.record import MAX_CELLS, MAX_STREAMS, Record, check_size
from contim_ppl.cumulants.windows import Windows
from contim_ppl.data.streams import EventStreams

_MAX_TICKS = 30
_MAX_ANNOTATED = 10


def plot_excitation(
    fit: Any, labels: Any = None, *, vmax: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw G as a heat map, with causes along the bottom and effects down the side.

    Args:
        fit: A d×d array, or anything with one as `excitation`.
        labels: Names of the streams; by default the fit's `streams`, or else numbers.
        vmax: Top of the colour scale, to share it between plots.
        ax: Axes to draw on; by default new ones.
    """
    matrix = np.asarray(getattr(fit, "excitation", fit), dtype=float)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not np.isfinite(matrix).all():
        raise ValueError("plot_excitation takes a fit, or a square matrix of finite numbers.")
    d = len(matrix)
    labels = getattr(fit, "streams", range(d)) if labels is None else labels
    if len(labels) != d:
        raise ValueError(f"There are {len(labels)} labels for {d} streams.")
    ax = ax or plt.subplots(layout="constrained")[1]
    top = vmax or max(matrix.max(), 0) or 1.0
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=top)
    ax.figure.colorbar(image, ax=ax, label="events caused per event", shrink=0.8)
    ticks = range(0, d, -(-d // _MAX_TICKS))
    names = [str(label) for label in labels][:: ticks.step]
    is_long = max(map(len, names)) * len(names) > 40
    ax.set_xticks(ticks, names, rotation=90 * is_long, parse_math=False, usetex=False)
    ax.set_yticks(ticks, names, parse_math=False, usetex=False)
    ax.set(xlabel="source (cause)", ylabel="target (effect)")
    if d <= _MAX_ANNOTATED:
        for i, j in np.argwhere(np.abs(matrix) >= 0.005):
            colour = "white" if matrix[i, j] > 0.6 * top else "black"
            text = f"{matrix[i, j]:.2f}".removeprefix("0")
            ax.text(j, i, text, ha="center", va="center", color=colour, size="small")
    return ax


def plot_cumulants(streams: EventStreams, bandwidth: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw the pooled streams' integrated covariance and skewness against the bandwidth H.

    Both are relative to a Poisson process, with bands of two standard errors. For a stationary
    Hawkes process they rise and level off, and H belongs where the level starts. A later rise
    means drifting rates or clocks that are far apart.

    Args:
        streams: The events.
        bandwidth: The H to mark; by default the one that these data suggest.
        ax: Axes to draw on; by default new ones.
    """
    check_size(streams, MAX_STREAMS, "plot_cumulants")
    record = Record.of(streams)
    given = bandwidth is not None and streams.timeline.positive_duration(bandwidth, "bandwidth")
    bandwidth = given or choose_bandwidth(record).value
    pooled = record._replace(stream=[np.zeros_like(s) for s in record.stream], num_streams=1)
    narrowest, widest = search_range(pooled)
    shortest = max(narrowest / 5, bandwidth / 30, 5 * record.duration.sum() / MAX_CELLS)
    grid = np.geomspace(min(shortest, widest / 4), np.clip(30 * bandwidth, shortest, widest), 20)
    lag, value, error = np.array([_pooled_cumulants(pooled, h) for h in grid]).transpose(1, 2, 0)

    ax = ax or plt.subplots(layout="constrained")[1]
    for order, name in enumerate(["covariance", "skewness"]):
        (line,) = ax.plot(lag[order], value[order], marker=".", label=name)
        factor = np.exp(np.minimum(2 * error[order] / np.maximum(value[order], 1), 5))
        low, high = value[order] / factor, value[order] * factor
        ax.fill_between(lag[order], low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    words = streams.timeline.describe(float(f"{bandwidth:.3g}"))
    ax.axvline(bandwidth, color="grey", linestyle="--", label=f"H = {words}")
    unit = f" ({streams.timeline.unit})" if streams.timeline.unit else ""
    ax.set(xscale="log", yscale="log", xlabel=f"bandwidth H{unit}", ylabel="cumulant / mean rate")
    ax.set_ylim(0.7 * min(1, max(value[0].min(), 0.1)), 2 * max(value.max(), 1) ** 1.3)
    ax.tick_params(which="minor", labelbottom=False)
    ax.legend(loc="upper left", fontsize="small")
    return ax


def _pooled_cumulants(pooled: Record, bandwidth: float) -> np.ndarray:
    """Rows of H, the value and its standard error; columns of the second and third cumulant."""
    windows = Windows(bin_for(pooled, bandwidth))
    sums = np.empty((len(windows.time), 2))
    for at, x, y in windows.chunks():
        sums[at] = np.stack([x * y, x * y * y], axis=1).sum(axis=(2, 3), dtype=float)
    events = max(windows.total[0], 1)
    scatter = sums - np.outer(windows.time / windows.time.sum(), sums.sum(axis=0))
    error = np.linalg.norm(scatter, axis=0) / events
    return np.array([[windows.length / 2] * 2, sums.sum(axis=0) / events, error])
