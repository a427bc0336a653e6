"""Plots of residuals, of predictive checks, of forecasts, and of posteriors overlaid."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from contim_ppl.data.timeline import Timeline
from contim_ppl.inspection.axes import axes_for, lag_axis, legend, time_axis
from contim_ppl.inspection.summary import INTERVAL
from contim_ppl.support.arviz_compat import is_arviz_1, to_arviz

_QUANTILES = 400
_COLUMNS = 3


def plot_residuals(values: np.ndarray, margin: float, label: str, ax: Axes | None) -> Axes:
    """A Q-Q plot against Exp(1), with the band whose Kolmogorov-Smirnov distance is `margin`."""
    ax, ordered, size = axes_for(ax), np.sort(values), len(values)
    expected = -np.log1p(-(np.arange(size) + 0.5) / size)
    rows = np.unique(np.searchsorted(expected, np.linspace(0, expected[-1], _QUANTILES)))
    x, top = expected[rows], 1.5 * expected[-1]
    if ax.lines:  # several sets of residuals share the axes
        top = max(top, ax.get_ylim()[1])
    else:
        low, high = (-np.log(np.clip(np.exp(-x) + s, np.exp(-top), 1)) for s in (margin, -margin))
        ax.fill_between(x, low, high, color="grey", alpha=0.25, linewidth=0)
        ax.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    (points,) = ax.plot(x, np.minimum(ordered[rows], 0.99 * top), ".", markersize=4)
    legend(ax, [points], [label], loc="lower right")
    ax.set(xlabel="quantile of Exp(1)", ylabel=f"residual (cut at {top:.3g})", ylim=(0, top))
    ax.set_xlim(0, top / 1.45)
    return ax


def plot_statistic(name: str, observed: float, simulated: Any, ax: Axes | None) -> Axes:
    """A statistic's observed value over the histogram of its simulated ones."""
    ax = axes_for(ax)
    bars: Any = ax.hist(simulated, color="C0", alpha=0.4)[2]
    line = ax.axvline(observed, color="black")
    ax.set(xlabel=name, ylabel="simulations")
    legend(ax, [bars[0], line], ["simulated", "observed"])
    return ax


def plot_histogram(
    name: str,
    histogram: tuple[np.ndarray, np.ndarray, np.ndarray],
    timeline: Timeline,
    has_replies: bool,
    one_step: bool,
    ax: Axes | None,
) -> Axes:
    """The observed counts in some bins, with the 90% band of the simulated ones."""
    ax, (edges, counts, simulated) = axes_for(ax), histogram
    if name == "counts":
        x = time_axis(ax, (edges[1:] + edges[:-1]) / 2, timeline)
        ax.set_ylabel("events")
    elif name == "lags":
        x = np.sqrt(edges[1:] * edges[:-1])
        lag_axis(ax, edges[0], edges[-1], timeline)
        kind = "reverse" if has_replies else "like"
        ax.set(xlabel=f"{ax.get_xlabel()} since the latest {kind} event", ylabel="events")
    else:
        x = np.arange(len(counts))
        ax.set_xticks(x, [f"{n}+" if n > 1 else f"{n}" for n in edges[:-1]], size="small")
        ax.set(xlabel="partners gained", ylabel="nodes")
    shade = ax.fill_between(x, *np.quantile(simulated, INTERVAL, axis=0), alpha=0.35, linewidth=0)
    (observed,) = ax.plot(x, counts, ".-", color="black", linewidth=1)
    legend(ax, [shade, observed], [f"simulated{' one step' * one_step}, 90%", "observed"])
    ax.set_ylim(0, None)
    return ax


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


def plot_overlay(panels: dict[str, dict[str, np.ndarray]]) -> Figure:
    """Each fit's density of each panel's draws, through the installed ArviZ."""
    import arviz as az

    titles = list(next(iter(panels.values())))
    size = min(len(own[titles[0]]) for own in panels.values())
    trees = {}
    # ArviZ gets neutral names, since it would read the user's as markup or as patterns.
    for number, own in enumerate(panels.values()):
        variables = {
            f"panel{index}": (("chain", "draw"), [x[np.arange(size) * len(x) // size]])
            for index, x in enumerate(own.values())
        }
        posterior = xr.Dataset(variables, {"chain": [0], "draw": np.arange(size)})
        trees[f"fit{number}"] = to_arviz(xr.DataTree.from_dict({"posterior": posterior}))
    columns, rows = min(len(titles), _COLUMNS), -(-len(titles) // _COLUMNS)
    shape, colours = (3 * columns + 1, 2.1 * rows), [f"C{i}" for i in range(len(trees))]
    options: dict[str, Any] = {"backend": "matplotlib"}
    if is_arviz_1():
        hidden = ["credible_interval", "point_estimate", "point_estimate_text"]
        options |= {"col_wrap": columns, "figure_kwargs": {"figsize": shape}, "color": colours}
        plot = az.plot_dist(trees, kind="kde", visuals=dict.fromkeys(hidden, False), **options)
        figure = plot.viz["figure"].item()
    else:
        options |= {"grid": (rows, columns), "figsize": shape, "textsize": 9, "show": False}
        options |= {"hdi_prob": 1, "point_estimate": None, "colors": colours, "shade": 0.15}
        figure = np.ravel(az.plot_density(list(trees.values()), **options))[0].figure
    for ax in figure.axes:
        if ax.get_legend():
            ax.get_legend().remove()
        if index := ax.get_title().strip().removeprefix("panel"):
            ax.set_title(titles[int(index)], size="medium", parse_math=False, usetex=False)
            ax.locator_params(axis="x", nbins=4)
    keys = [figure.axes[0].plot([], [], color=colour)[0] for colour in colours]
    figure.set_layout_engine("constrained")
    box = figure.legend(keys, list(trees), loc="outside right upper")
    for text, name in zip(box.get_texts(), panels, strict=True):
        text.set(text=str(name), parse_math=False, usetex=False)
    return figure
