"""A fit in a few lines: what causes the events, how fast, and how far to trust that."""

from typing import Any

import numpy as np
import pandas as pd

from contim_ppl.building.terms import TermSpec
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.messages import counted
from contim_ppl.data.streams import EventStreams
from contim_ppl.data.summary import Summary
from contim_ppl.data.ticks import tick_of
from contim_ppl.data.timeline import Timeline
from contim_ppl.inspection.rows import term_names
from contim_ppl.results.derived import curve_name, draws_of
from contim_ppl.results.posterior import Posterior

INTERVAL = (0.05, 0.95)
_NOTABLE_SHARE = 0.01
_NOTABLE_IN_FIRST_CELL = 0.1
_LASTING = (
    "Triggering is what a kernel has, within the horizon, above its slow level. The rest is\n"
    '"{}": standing ties, drifting activity and slower influence, which cannot be told apart.'
)


def headline(fit: Posterior) -> str:
    """The `repr` of a fit."""
    state = "converged" if fit.converged else "NOT converged"
    what = f"{fit.model} by {fit.method} on {_data(fit)}"
    return f"<{type(fit).__name__}: {what}; {_draws(fit)}; {state}>"


def summarize(fit: Posterior) -> Summary:
    """See `Fit.summary`."""
    timeline, masses = fit.events.timeline, _lag_masses(fit)
    terms = _terms(fit, masses)
    verdict = "yes" if fit.converged else f"NO. {fit.problem or ''}".strip()
    rows: list[tuple[str, Any, str]] = [
        ("model", fit.model, fit.model),
        ("method", fit.method, f"{fit.method}, {_draws(fit)}"),
        ("events", len(fit.events), _data(fit)),
        ("converged", fit.converged, verdict),
    ]
    if fit.elbo is not None:
        text = f"{fit.elbo[-1]:,.1f} after {counted(len(fit.elbo), 'sweep')}"
        rows.append(("ELBO", float(fit.elbo[-1]), text))
    notes = _resolution_notes(fit, terms, masses, timeline)
    if fit.horizon is not None:
        ratio = draws_of(fit, "branching_ratio")
        low, high = np.quantile(ratio, INTERVAL)
        text = f"{ratio.mean():.3f} ({low:.3f} to {high:.3f}) events triggered by a typical event"
        rows.append(("branching_ratio", float(ratio.mean()), text))
        text = f"{in_words(fit.horizon, timeline)}; fit.with_horizon(...) sets another"
        rows.append(("horizon", fit.horizon, text))
        notes.insert(0, _LASTING.format(fit.lasting_name))
        if (whole := draws_of(fit, "whole_branching_ratio").mean()) >= 1:
            notes.append(f"The whole kernels sum to {whole:.2f}, so long simulations may explode.")
    text = _terms_text(terms, timeline, fit.rates.tick)
    rows.append(("terms", terms, f"mean shares and median lags, with 90% intervals\n{text}"))
    if masses and timeline.unit is None:
        notes.append('Times have no unit. State one, such as unit="s", to read lags in words.')
    return Summary(rows, notes)


def in_words(length: float, timeline: Timeline) -> str:
    """A length of model time in a readable unit, to two digits."""
    number, _, unit = timeline.describe(length).partition(" ")
    two_digits = float(format(float(number.replace(",", "")), ".2g"))
    rounded = f"{two_digits:,.12g}"
    unit = unit.removesuffix("s") if rounded == "1" and len(unit) > 2 else unit
    return f"{rounded} {unit}".strip()


def _data(fit: Posterior) -> str:
    events = fit.events
    if isinstance(events, EventStreams):
        return f"{counted(len(events), 'event')} in {counted(events.num_streams, 'stream')}"
    return f"{counted(len(events), 'event')} among {counted(events.num_nodes, 'node')}"


def _draws(fit: Posterior) -> str:
    chains, draws = fit.derived.sizes["chain"], fit.derived.sizes["draw"]
    if fit.method == "vi":
        return counted(chains * draws, "draw")
    return f"{counted(chains, 'chain')} of {counted(draws, 'draw')}"


def _lag_masses(fit: Posterior) -> dict[TermSpec, np.ndarray]:
    """Each excitation's shares of its triggering by lag cell, in the draws that have some."""
    masses = {}
    for spec in fit.rates.specs:
        if spec.relation and spec.clock:
            mass = draws_of(fit, f"{spec.name}_triggering") * np.diff(spec.clock.edges)
            if len(mass := mass[mass.sum(axis=1) > 0]):
                masses[spec] = mass / mass.sum(axis=1, keepdims=True)
    return masses


def _median_lags(mass: np.ndarray, edges: np.ndarray) -> np.ndarray:
    below, rows = np.cumsum(mass, axis=1), np.arange(len(mass))
    cell = (below < 0.5).sum(axis=1)
    return edges[cell + 1] - np.diff(edges)[cell] * (below[rows, cell] - 0.5) / mass[rows, cell]


def _lasting_lags(fit: Posterior) -> np.ndarray:
    """Draws of the median lag of the lasting offspring that a window as long as the fit's holds."""
    clocks = {spec: spec.clock for spec in fit.rates.specs if spec.relation and spec.clock}
    edges = np.unique(np.concatenate([clock.edges for clock in clocks.values()]))
    span = np.max(fit.events.t_end - fit.events.t_start) + fit.rates.tick
    held = -np.diff((span - np.minimum(edges, span)) ** 2)
    mass: Any = 1e-300
    for spec, clock in clocks.items():
        rest = draws_of(fit, curve_name(spec)) - draws_of(fit, f"{spec.name}_triggering")
        cell = np.searchsorted(clock.edges[1:], edges[1:])
        mass = mass + np.pad(np.maximum(rest, 0), [(0, 0), (0, 1)])[:, cell] * held
    return _median_lags(mass / mass.sum(axis=1, keepdims=True), np.minimum(edges, span))


def _terms(fit: Posterior, masses: dict[TermSpec, np.ndarray]) -> pd.DataFrame:
    rows, columns = {}, ["lag", "lag_low", "lag_high"]
    for name, share in zip(term_names(fit), draws_of(fit, "share").T, strict=True):
        low, high = np.quantile(share, INTERVAL)
        rows[name] = {"share": share.mean(), "share_low": low, "share_high": high}
        rows[name] |= dict.fromkeys(columns if fit.horizon else [], np.nan)
    lags = {
        spec.name: _median_lags(mass, np.minimum(spec.clock.edges, fit.horizon or np.inf))
        for spec, mass in masses.items()
        if spec.clock
    }
    lags |= {fit.lasting_name: _lasting_lags(fit)} if fit.horizon else {}
    for name, draws in lags.items():
        if rows[name]["share"] > _NOTABLE_SHARE:
            # The mean of such skewed draws can lie outside their interval.
            rows[name] |= dict(zip(columns, np.quantile(draws, [0.5, *INTERVAL]), strict=True))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("term").astype("Float64")


def _terms_text(terms: pd.DataFrame, timeline: Timeline, tick: float) -> str:
    width = max(len(name) for name in terms.index) + 2
    lines = [f"  {'':<{width}}{'share of events':<26}{'typical lag' if 'lag' in terms else ''}"]
    for name, row in terms.iterrows():
        share, lag = f"{row.share:.1%} ({row.share_low:.1%} to {row.share_high:.1%})", ""
        if not pd.isna(row.get("lag")):
            words = [in_words(row[key], timeline) for key in ("lag", "lag_low", "lag_high")]
            lag = "{} ({} to {})".format(*words)
            if row.lag_high <= tick / 2:
                lag = f"within one tick of {in_words(tick, timeline)}"
        lines.append(f"  {name:<{width}}{share:<26}{lag}")
    return "\n".join(line.rstrip() for line in lines)


def _resolution_notes(
    fit: Posterior, terms: pd.DataFrame, masses: dict[TermSpec, np.ndarray], timeline: Timeline
) -> list[str]:
    if fit.horizon is None:
        return []
    notes, facts = [], fit.events.summary()
    if fit.rates.tick:
        notes.append(
            f"Times are recorded to {timeline.describe(fit.rates.tick)}. Events within that may "
            "trigger each other, in an order\nthat is unknown. Scores see earlier timestamps alone."
        )
        if fit.horizon < fit.rates.tick:
            notes.append("With no longer lag to compare it with, some of that triggering is ties.")
        if isinstance(fit.events, EdgeEvents) and fit.events.message is None:
            notes.append(
                "A sender's events to several people in one tick count as one message, which does\n"
                "not trigger itself. To tell such events apart, build them with message=."
            )
    elif tick_of(fit.events):
        notes.append(
            f"Times are recorded to {timeline.describe(tick_of(fit.events))}, and this fit sees no "
            "triggering within that.\nFit again, with lags from cp.clocks.log_lag or linear_lag."
        )
    elif facts["ties"]:
        notes.append(
            f"Times are recorded to {timeline.describe(facts['resolution'])}, so shorter lags "
            f"cannot be resolved. {counted(facts['ties'], 'event')} "
            f"({facts['ties'] / facts['events']:.1%}) had the time of the event before, and events "
            "with equal times never excite each other."
        )
    for spec, mass in masses.items():
        first, is_notable = mass[:, 0].mean(), terms.share[spec.name] > _NOTABLE_SHARE
        if spec.clock and not spec.clock.tick and first > _NOTABLE_IN_FIRST_CELL and is_notable:
            notes.append(
                f"{first:.0%} of {spec.name}'s events fall in its first lag cell, under "
                f"{in_words(spec.clock.edges[1], timeline)}, within which lags are not resolved."
            )
    return notes
