"""Plots of what a fit found. `Inspection` documents their arguments."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from contim_ppl.building.clocks import Clock
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import TermSpec
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.data.timeline import Timeline
from contim_ppl.inspection import axes
from contim_ppl.inspection.attribution import background_share, node_rates, term_shares
from contim_ppl.inspection.axes import BESIDE, axes_for, band, legend, rate_unit
from contim_ppl.inspection.causes import NO_PARENT, find_causes
from contim_ppl.inspection.rows import Scored, component_names
from contim_ppl.inspection.summary import INTERVAL, in_words
from contim_ppl.results.derived import curve_name, draws_of
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_counts

_MOST_CURVES = 10
_BINS, _FEWEST_IN_BIN = 100, 25
_WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_FROM_ZERO = ", counted from time 0"
_ZERO = {"number": 0, "timedelta": np.timedelta64(0, "s")}


def plot_background(fit: Posterior, term: str | None, ax: Axes | None) -> Axes:
    """See `Fit.plot_background`."""
    spec, events = _terms(fit, term, excites=False)[0], fit.as_edges(fit.events)
    ax, (factor, per) = axes_for(ax), rate_unit(events.timeline)
    curves = draws_of(fit, f"{curve_name(spec)}_by_component") * factor
    if spec.clock is None:
        x = _when(ax, fit, events, np.array([events.t_start, events.t_end]))
        curves = np.repeat(curves[..., None], 2, axis=2)
    elif spec.clock.kind == "periodic":
        x, order = _phase_axis(ax, spec.clock, events.timeline)
        curves = curves[..., order]
    else:
        x = _when(ax, fit, events, spec.clock.centres[: curves.shape[2]])
    sizes = curves.mean(axis=(0, 2))
    names = [f"{k} ({size / sizes.sum():.0%})" for k, size in enumerate(sizes)]
    _draw_largest(ax, [(x, own) for own in curves.swapaxes(0, 1)], names, sizes, "component")
    ax.set(ylabel=f"background events {per}", ylim=(0, None))
    return ax


def plot_kernels(fit: Posterior, term: str | None, ax: Axes | None) -> Axes:
    """See `Fit.plot_kernels`."""
    specs, events = _terms(fit, term, excites=True), fit.as_edges(fit.events)
    ax, kernels, lasting, title = axes_for(ax), [], dict[Clock, Any](), "term"
    for spec in specs:
        assert spec.clock is not None
        assert spec.relation is not None
        triggering = draws_of(fit, f"{spec.name}_triggering")
        rest = (draws_of(fit, curve_name(spec)) - triggering).mean(axis=0)
        lasting[spec.clock] = lasting.get(spec.clock, 0.0) + rest
        if len(specs) > 1:
            kernels.append((spec.name, spec.clock, triggering))
            continue
        parts = draws_of(fit, f"{curve_name(spec)}_by_component")
        parts = (parts * fit.triggering[fit.rates.specs.index(spec)]).swapaxes(0, 1)
        names = component_names(fit, spec)
        kernels += [(name, spec.clock, own) for name, own in zip(names, parts, strict=True)]
        title = "rule" if spec.partners else "source" if spec.relation.by_sender else "component"

    def per_decade(clock: Clock, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edges = np.append(clock.edges[1] / 3, clock.edges[1:])  # a log axis has no zero
        x = np.sqrt(edges[1:] * edges[:-1])
        # Lags longer than the events span have no data, and would show the prior alone.
        seen = x <= max(np.ptp(events.t), x[0])
        return x[seen], (heights * np.diff(clock.edges) / np.diff(np.log10(edges)))[..., seen]

    curves = [per_decade(clock, draws) for _, clock, draws in kernels]
    sizes = np.array([(draws @ np.diff(clock.edges)).mean() for _, clock, draws in kernels])
    names = [f"{kernel[0]} ({size:.2f})" for kernel, size in zip(kernels, sizes, strict=True)]
    for number, item in enumerate(lasting.items()):
        label = None if number else fit.lasting_name
        ax.plot(*per_decade(*item), "--", color="grey", label=label)
    ax.axvline(fit.horizon or 0, color="grey", linestyle=":", label="horizon")
    _draw_largest(ax, curves, names, sizes, f"{title}\n(triggered offspring)")
    low, high = min(x[0] for x, _ in curves), max(x[-1] for x, _ in curves)
    axes.lag_axis(ax, low, max(high, 2 * low), events.timeline)
    ax.set(ylabel="offspring per tenfold of lag", ylim=(0, None))
    return ax


def plot_nodes(fit: Posterior, term: str | None, top: int, ax: Axes | None) -> Axes:
    """See `Fit.plot_nodes`."""
    check_counts(top=top)
    spec, events = _terms(fit, term, excites=False)[0], fit.as_edges(fit.events)
    index, risk, ax = fit.rates.specs.index(spec), RiskSet(events), axes_for(ax)
    factor, per = rate_unit(events.timeline)
    actors = fit.actors(events)
    size, noun = len(actors), actors.name
    rates = node_rates(fit, index, risk)
    draws = [fit.rates.draw(number).factors[index] for number in range(fit.num_rates)]
    mean = np.asarray(sum(map(rates, draws)))[:size] * (factor / len(draws))
    ends = np.concatenate([events.source[risk.scored], events.target[risk.scored]])
    shown = np.argsort(-np.bincount(ends, minlength=size)[:size], kind="stable")[:top]
    totals = np.array([rates(draw)[shown].sum(axis=1) for draw in draws]) * factor
    x, below = np.arange(len(shown)), np.cumsum(mean[shown], axis=1) - mean[shown]
    bars = [ax.bar(x, mean[shown, k], bottom=below[:, k])[0] for k in range(spec.components)]
    ax.vlines(x, *np.quantile(totals, INTERVAL, axis=0), color="black", linewidth=1)
    names = [str(name) for name in actors[shown]]
    is_long = max(map(len, names)) * len(names) > 50
    ax.set_xticks(x, names, rotation=90 * is_long, size="small", parse_math=False, usetex=False)
    ax.set_xlabel(noun if len(shown) == size else f"the {len(shown)} busiest of {size:,} {noun}s")
    ax.set_ylabel(f"background events {per}")
    if spec.components > 1:
        legend(ax, bars, range(spec.components), title="component", **BESIDE)
    return ax


def plot_background_share(fit: Posterior, scored: Scored, ax: Axes | None) -> Axes:
    """See `Fit.plot_background_share`."""
    causes, ax = find_causes(scored), axes_for(ax)
    share = background_share(scored, term_shares(scored, causes)[0])
    groups, lines = {"all events": np.ones(len(share), bool)}, []
    has_parent = causes.parent != NO_PARENT
    if _FEWEST_IN_BIN <= has_parent.sum() < 0.95 * len(share):
        groups["events with a possible parent"] = has_parent
    for rows in groups.values():
        own = share[rows]
        t, sizes, mean, spread = _binned(scored.points.t[rows], own, own * (1 - own))
        x, error = _when(ax, fit, scored.events, t), 1.645 * np.sqrt(np.maximum(spread, 0) / sizes)
        lines += ax.plot(x, mean, marker="." if len(t) < 10 else None)
        colour = lines[-1].get_color()
        ax.fill_between(x, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
    ax.set(ylabel="share of events with no trigger", ylim=(0, 1.02))
    legend(ax, lines, list(groups))
    return ax


def plot_labels(fit: Posterior, ax: Axes | None) -> Axes:
    """See `Fit.plot_labels`."""
    if fit.labels is None:
        raise ValueError(f"{fit.model} has no labels. Fit a clustered model, such as np_hp_c.")
    events, ax = fit.as_edges(fit.events), axes_for(ax)
    rows = RiskSet(events).scored
    t, _, *shares = _binned(events.t[rows], *fit.labels[rows].T)
    layers = ax.stackplot(_when(ax, fit, events, t), *shares, linewidth=0)
    names = [f"{k} ({share:.0%})" for k, share in enumerate(fit.labels[rows].mean(axis=0))]
    legend(ax, layers, names, title="label", **BESIDE)
    ax.set(ylabel="share of events", ylim=(0, 1), xmargin=0)
    return ax


def plot_rhythm(fit: Posterior, ax: Axes | None) -> Axes:
    """See `Fit.plot_rhythm`."""
    if (clock := fit.rates.rhythm_clock) is None:
        raise ValueError(
            f"This fit of {fit.model} has no rhythm. Fit cp.models.relational to dates or to "
            'numbers with a unit=, or give it a period such as period="1 day".'
        )
    ax = axes_for(ax)
    x, order = _phase_axis(ax, clock, fit.events.timeline)
    band(ax, x, draws_of(fit, "rhythm")[:, order])
    ax.axhline(1, color="grey", linewidth=0.8)
    ax.set(ylabel="rate relative to its mean", ylim=(0, None))
    return ax


def plot_elbo(fit: Posterior, ax: Axes | None) -> Axes:
    """See `Fit.plot_elbo`."""
    if fit.elbo is None:
        raise ValueError(f"A fit by {fit.method} has no ELBO. Use arviz.plot_trace on fit.idata.")
    ax = axes_for(ax)
    ax.plot(np.arange(1, len(fit.elbo) + 1), fit.elbo, marker=".", markersize=3)
    ax.set(xlabel="sweep" if fit.converged else "sweep (not converged)", ylabel="ELBO")
    return ax


def _terms(fit: Posterior, name: str | None, excites: bool) -> list[TermSpec]:
    specs = [spec for spec in fit.rates.specs if bool(spec.relation) == excites]
    kind = "excitation" if excites else "background"
    if not specs:
        raise ValueError(f"{fit.model} has no {kind} term to plot. Fit a model that has one.")
    if name is not None and name not in (names := [spec.name for spec in specs]):
        raise ValueError(f"term={name!r} must be one of the {kind} terms {names}.")
    return [spec for spec in specs if name in (None, spec.name)]


def _draw_largest(
    ax: Axes, curves: list[tuple[Any, np.ndarray]], names: list[str], sizes: np.ndarray, title: str
) -> None:
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CURVES])
    lines = [band(ax, *curves[index]) for index in shown]
    title += f", {len(shown)} largest of {len(curves)}" if len(shown) < len(curves) else ""
    legend(ax, lines, [names[index] for index in shown], title=title, **BESIDE)


def _when(ax: Axes, fit: Posterior, events: EdgeEvents, t: np.ndarray) -> Any:
    if isinstance(fit.events, EventStreams) and fit.events.num_realizations > 1:
        ax.set_xlabel("time, with the realizations end to end")
        return t
    return axes.time_axis(ax, t, events.timeline)


def _binned(t: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """Runs of equally many events: their mean times, their sizes, and the values' means."""
    bins = min(_BINS, max(len(t) // _FEWEST_IN_BIN, min(len(t), 2)))
    run = np.arange(len(t)) * bins // len(t)
    sizes = np.bincount(run)
    return [np.bincount(run, t) / sizes, sizes, *(np.bincount(run, v) / sizes for v in values)]


def _phase_axis(ax: Axes, clock: Clock, timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
    """Label the x axis for a periodic clock. Returns its cells' places, and their order on it."""
    days, is_dated = clock.span / (timeline.day or np.nan), axes.has_calendar(timeline)
    # Time counted from a study's start has no weekdays or clock times, so its period starts at 0.
    zero = 0.0 if is_dated else timeline.wall_clock(timeline.encode(_ZERO[timeline.kind]))
    phase = (clock.centres - zero) / clock.span % 1
    order, where = np.argsort(phase), f" ({timeline.timezone})" if timeline.timezone else ""
    if np.isclose(days, 7):
        ax.set_xticks(range(7), _WEEKDAYS if is_dated else list("0123456"), ha="left")
        ax.grid(axis="x", alpha=0.4)
        ax.set(xlim=(0, 7), xlabel=f"day of the week{where if is_dated else _FROM_ZERO}")
        return 7 * phase[order], order
    if np.isclose(days, 1):
        hours = range(0, 25, 3)
        ax.set_xticks(hours, [f"{hour:02}:00" if is_dated else str(hour) for hour in hours])
        ax.set(xlim=(0, 24), xlabel=f"time of day{where}" if is_dated else f"hour{_FROM_ZERO}")
        return 24 * phase[order], order
    ax.set(xlim=(0, 1), xlabel=f"share of the period of {in_words(clock.span, timeline)}")
    return phase[order], order
