"""A fit in a few lines: what causes the events, how fast, and how far to trust that."""

from typing import Any

import numpy as np
import pandas as pd

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.messages import counted
from contim_ppl.data.streams import EventStreams
from contim_ppl.data.summary import Summary
from contim_ppl.data.timeline import Timeline
from contim_ppl.inspection.rows import curve_name, draws_of
from contim_ppl.likelihood.overlap import LagOverlap, Recording
from contim_ppl.posterior import Posterior
from contim_ppl.risk import RiskSet
from contim_ppl.terms import TermSpec

INTERVAL = (0.05, 0.95)
_TRIGGERS_SAMPLED = 2_000
_NOTABLE_SHARE = 0.01
_NOTABLE_IN_FIRST_CELL = 0.1
_REMEDIES = {"vi": "raise max_iterations", "gibbs": "run on with gibbs(..., resume=fit)"}


def headline(fit: Posterior) -> str:
    """The `repr` of a fit."""
    state = "converged" if fit.converged else "NOT converged"
    return (
        f"<{type(fit).__name__}: {fit.model} by {fit.method} on {_data(fit)}; "
        f"{_draws(fit)}; {state}>"
    )


def summarize(fit: Posterior) -> Summary:
    """See `Fit.summary`."""
    events = fit.as_edges(fit.events)
    timeline, masses = events.timeline, _lag_masses(fit, events)
    terms = _terms(fit, masses)
    verdict = "yes" if fit.converged else f"NO: {_REMEDIES.get(fit.method, 'run for longer')}"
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
    if "branching_ratio" in fit.derived:
        ratio = draws_of(fit, "branching_ratio")
        low, high = np.quantile(ratio, INTERVAL)
        text = f"{ratio.mean():.3f} ({low:.3f} to {high:.3f}) events caused by a typical event"
        rows.append(("branching_ratio", float(ratio.mean()), text))
        if ratio.mean() >= 1:
            notes.append("The branching ratio is over 1, so long simulations may explode.")
    rows.append(("terms", terms, "means and 90% intervals\n" + _terms_text(terms, timeline)))
    if masses and timeline.unit is None:
        notes.append('Times have no unit. State one, such as unit="s", to read lags in words.')
    return Summary(rows, notes)


def in_words(length: float, timeline: Timeline) -> str:
    """A length of model time in a readable unit, to two digits."""
    number, _, unit = timeline.describe(length).partition(" ")
    two_digits = float(format(float(number.replace(",", "")), ".2g"))
    rounded = f"{two_digits:,.12g}"
    return (
        f"{rounded} {unit.removesuffix('s') if rounded == '1' and len(unit) > 2 else unit}".strip()
    )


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


def _lag_masses(fit: Posterior, events: EdgeEvents) -> dict[TermSpec, np.ndarray]:
    """Each excitation's share of offspring by lag cell, shape (draws, cells).

    Only offspring that the recording could hold count: a kernel's far tail is all prior.
    """
    recording, t = Recording.of(RiskSet(events), None), events.t
    t = t[:: -(-len(t) // _TRIGGERS_SAMPLED)]
    spans = np.column_stack([t, np.full((len(t), 2), [-np.inf, np.inf])])
    masses = {}
    for spec in fit.rates.specs:
        if spec.relation and spec.clock:
            time = LagOverlap(recording, spec.clock, np.zeros(len(t), int), spans, 1).at(None)
            mass = draws_of(fit, curve_name(spec)) * time + 1e-300
            masses[spec] = mass / mass.sum(axis=1, keepdims=True)
    return masses


def _median_lags(mass: np.ndarray, edges: np.ndarray) -> np.ndarray:
    below, rows = np.cumsum(mass, axis=1), np.arange(len(mass))
    cell = (below < 0.5).sum(axis=1)
    return edges[cell + 1] - np.diff(edges)[cell] * (below[rows, cell] - 0.5) / mass[rows, cell]


def _terms(fit: Posterior, masses: dict[TermSpec, np.ndarray]) -> pd.DataFrame:
    rows = {}
    for spec, share in zip(fit.rates.specs, draws_of(fit, "share").T, strict=True):
        values = {"share": share}
        if spec in masses and spec.clock:
            values["lag"] = _median_lags(masses[spec], spec.clock.edges)
        rows[spec.name] = {
            name + part: value
            for name, draws in values.items()
            for part, value in zip(
                ("", "_low", "_high"), (draws.mean(), *np.quantile(draws, INTERVAL)), strict=True
            )
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("term").astype("Float64")


def _terms_text(terms: pd.DataFrame, timeline: Timeline) -> str:
    width = max(len(name) for name in terms.index) + 2
    lines = [f"  {'':<{width}}{'share of events':<26}{'typical lag' if 'lag' in terms else ''}"]
    for name, row in terms.iterrows():
        share, lag = f"{row.share:.1%} ({row.share_low:.1%} to {row.share_high:.1%})", ""
        if not pd.isna(row.get("lag")):
            words = [in_words(row[key], timeline) for key in ("lag", "lag_low", "lag_high")]
            lag = "{} ({} to {})".format(*words)
        lines.append(f"  {name:<{width}}{share:<26}{lag}")
    return "\n".join(line.rstrip() for line in lines)


def _resolution_notes(
    fit: Posterior, terms: pd.DataFrame, masses: dict[TermSpec, np.ndarray], timeline: Timeline
) -> list[str]:
    if not masses:
        return []
    notes, facts = [], fit.events.summary()
    if facts["ties"]:
        notes.append(
            f"Times are recorded to {timeline.describe(facts['resolution'])}, so shorter lags "
            f"cannot be resolved. {counted(facts['ties'], 'event')} "
            f"({facts['ties'] / facts['events']:.1%}) had the time of the event before, and events "
            "with equal times never excite each other."
        )
    for spec, mass in masses.items():
        first = mass[:, 0].mean()
        if (
            spec.clock
            and first > _NOTABLE_IN_FIRST_CELL
            and terms.share[spec.name] > _NOTABLE_SHARE
        ):
            notes.append(
                f"{first:.0%} of {spec.name}'s events fall in its first lag cell, under "
                f"{in_words(spec.clock.edges[1], timeline)}, within which lags are not resolved."
            )
    return notes
