"""Plots of residuals, of predictive checks, and of posteriors overlaid."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import kolmogi

from contim_ppl.inspection.axes import axes_for, lag_axis, legend, time_axis
from contim_ppl.inspection.predictive import PredictiveCheck
from contim_ppl.inspection.residuals import Residuals, ks_scale
from contim_ppl.inspection.summary import INTERVAL
from contim_ppl.support.arviz_compat import is_arviz_1, to_arviz

_QUANTILES = 400
_COLUMNS = 3


def plot_residuals(residuals: Residuals, ax: Axes | None, label: str | None) -> Axes:
    """See `Residuals.plot`."""
    ax, ordered, size = axes_for(ax), np.sort(residuals.values), len(residuals.values)
    expected = -np.log1p(-(np.arange(size) + 0.5) / size)
    rows = np.unique(np.searchsorted(expected, np.linspace(0, expected[-1], _QUANTILES)))
    x, top = expected[rows], 1.5 * expected[-1]
    if ax.lines:  # several sets of residuals share the axes
        top = max(top, ax.get_ylim()[1])
    else:
        margin = kolmogi(0.05) / ks_scale(size / residuals.repeats)
        low, high = (-np.log(np.clip(np.exp(-x) + s, np.exp(-top), 1)) for s in (margin, -margin))
        ax.fill_between(x, low, high, color="grey", alpha=0.25, linewidth=0)
        ax.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    (points,) = ax.plot(x, np.minimum(ordered[rows], 0.99 * top), ".", markersize=4)
    verdict = f"KS {residuals.statistic:.3f}, p = {residuals.p_value:.2g}"
    legend(ax, [points], [f"{label}: {verdict}" if label else verdict], loc="lower right")
    ax.set(xlabel="quantile of Exp(1)", ylabel=f"residual (cut at {top:.3g})", ylim=(0, top))
    ax.set_xlim(0, top / 1.45)
    return ax


def plot_check(check: PredictiveCheck, name: str, ax: Axes | None) -> Axes:
    """See `PredictiveCheck.plot`."""
    if name not in (names := [*check.histograms, *check.observed.index]):
        raise ValueError(f"There is no check {name!r}. Choose from {names}.")
    ax = axes_for(ax)
    if name not in check.histograms:
        simulated: Any = ax.hist(check.simulated[name], color="C0", alpha=0.4)[2]
        observed = ax.axvline(check.observed[name], color="black")
        ax.set(xlabel=name, ylabel="simulations")
        legend(ax, [simulated[0], observed], ["simulated", "observed"])
        return ax
    edges, counts, simulated = check.histograms[name]
    timeline = check.timeline
    if name == "counts":
        x = time_axis(ax, (edges[1:] + edges[:-1]) / 2, timeline)
        ax.set_ylabel("events")
    elif name == "lags":
        x = np.sqrt(edges[1:] * edges[:-1])
        lag_axis(ax, edges[0], edges[-1], timeline)
        kind = "reverse" if "reciprocity" in check.observed else "like"
        ax.set(xlabel=f"{ax.get_xlabel()} since the latest {kind} event", ylabel="events")
    else:
        x = np.arange(len(counts))
        ax.set_xticks(
            x, [f"{edge}+" if edge > 1 else f"{edge}" for edge in edges[:-1]], size="small"
        )
        ax.set(xlabel="partners gained", ylabel="nodes")
    shade = ax.fill_between(x, *np.quantile(simulated, INTERVAL, axis=0), alpha=0.35, linewidth=0)
    (observed,) = ax.plot(x, counts, ".-", color="black", linewidth=1)
    legend(ax, [shade, observed], [f"simulated{' one step' * check.one_step}, 90%", "observed"])
    ax.set_ylim(0, None)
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
    if is_arviz_1():
        hidden = dict.fromkeys(
            ["credible_interval", "point_estimate", "point_estimate_text"], False
        )
        figure = (
            az.plot_dist(
                trees,
                kind="kde",
                backend="matplotlib",
                visuals=hidden,
                color=colours,
                col_wrap=columns,
                figure_kwargs={"figsize": shape},
            )
            .viz["figure"]
            .item()
        )
    else:
        axes = az.plot_density(
            list(trees.values()),
            hdi_prob=1,
            point_estimate=None,
            colors=colours,
            shade=0.15,
            grid=(rows, columns),
            figsize=shape,
            textsize=9,
            backend="matplotlib",
            show=False,
        )
        figure = np.ravel(axes)[0].figure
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
