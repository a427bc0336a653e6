"""Attribution: what caused each event, what each node does, and which events were unexpected."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from contim_ppl.building.relations import REPLY
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors
from contim_ppl.inspection.causes import NO_PARENT, Causes, find_causes
from contim_ppl.inspection.rows import Scored, component_names, term_names
from contim_ppl.results.derived import curve_name, draws_of
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arrays import product


def event_table(fit: Posterior, scored: Scored) -> pd.DataFrame:
    """See `Fit.attribution`."""
    causes, specs = find_causes(scored), scored.specs
    shares, total = term_shares(scored, causes)
    term = shares.argmax(axis=1)
    names = [name for spec in specs for name in component_names(fit, spec)]
    component, terms = np.full(len(term), len(names)), term_names(fit)
    for index, rates in enumerate(causes.rates):
        first = sum(spec.components for spec in specs[:index])
        component[term == index] = first + rates[term == index].argmax(axis=1)
    codes, distinct = pd.factorize(np.array(names, object))
    columns = {
        "background": background_share(scored, shares),
        "term": pd.Categorical.from_codes(term, terms),
        "component": pd.Categorical.from_codes(np.append(codes, -1)[component], distinct.tolist()),
        **_parent_columns(scored, causes.parent),
        "parent_probability": np.minimum(causes.parent_rate / total, 1),
    }
    if scored.members[0].labelled_reply is not None:
        labels = fit.ordered_labels if scored.given is fit.events else scored.prediction.labels
        columns["label"] = labels[scored.risk.scored].argmax(axis=1)
    return scored.frame(columns | {f"p_{name}": p for name, p in zip(terms, shares.T, strict=True)})


def term_shares(scored: Scored, causes: Causes) -> tuple[np.ndarray, np.ndarray]:
    """The probability of each of `term_names` for each event, and the event's rate."""
    lasting = [causes.lasting] if any(spec.relation for spec in scored.specs) else []
    rates = np.column_stack([own @ np.ones(own.shape[1]) for own in causes.rates] + lasting)
    total = rates @ np.ones(rates.shape[1])
    if len(impossible := np.flatnonzero(~(total > 0))):
        number = scored.numbers[scored.risk.scored[impossible[0]]]
        raise ValueError(
            f"Event {number} has rate zero under this fit, so nothing can have caused it. "
            "Give the model a background term that covers every pair."
        )
    return rates / total[:, None], total


def background_share(scored: Scored, shares: np.ndarray) -> np.ndarray:
    """The probability that each event had no trigger."""
    triggers = [term for term, spec in enumerate(scored.specs) if spec.relation]
    return np.delete(shares, triggers, axis=1).sum(axis=1)


def _parent_columns(scored: Scored, parent: np.ndarray) -> dict[str, Any]:
    events, given, is_missing = scored.events, scored.given, parent == NO_PARENT
    ends = {"stream": events.source}
    if not scored.is_streams:
        ends = {"sender": events.source, "receiver": events.target}
    t = given.t[scored.given_rows]
    lag: Any = np.where(is_missing, np.nan, t[scored.risk.scored] - t[parent])
    if given.timeline.kind == "number":
        lag = pd.arrays.FloatingArray(lag, is_missing)
    else:
        lag = pd.to_timedelta(lag, "D").round("us")
    columns: dict[str, Any] = {"parent": pd.arrays.IntegerArray(scored.numbers[parent], is_missing)}
    for end, node in ends.items():
        codes = np.where(is_missing, -1, node[parent])
        columns[f"parent_{end}"] = pd.Categorical.from_codes(codes, scored.actors.rename(None))
    return columns | {"lag": lag}


def node_table(fit: Posterior, scored: Scored) -> pd.DataFrame:
    """See `Fit.node_attribution`."""
    shares, _ = term_shares(scored, find_causes(scored, with_parents=False))
    points, size, directed = scored.points, len(scored.actors), scored.events.directed
    ends = [points.sender] if directed else [points.sender, points.receiver]

    def summed(values: np.ndarray | None) -> np.ndarray:
        return np.sum([np.bincount(node, values, size) for node in ends], axis=0)

    own = summed(None)
    columns: dict[str, Any] = {"events": own}
    if directed and not scored.is_streams:
        columns = {"sent": own, "received": np.bincount(points.receiver, minlength=size)}
    columns["background"] = _ratio(summed(background_share(scored, shares)), own)
    is_reply = [s.relation is not None and s.relation.target == REPLY.target for s in scored.specs]
    if any(is_reply) and "received" in columns:
        replies = summed(shares[:, np.flatnonzero(is_reply)].sum(axis=1))
        columns["reply_rate"] = _ratio(replies, columns["received"])
    for name, share in zip(term_names(fit), shares.T, strict=True):
        columns[f"by_{name}"] = summed(share)
    columns |= {} if scored.is_streams else _memberships(fit, scored)
    return pd.DataFrame(columns, index=scored.actors)


def node_rates(fit: Posterior, term: int, risk: RiskSet) -> Callable[[Factors], np.ndarray]:
    """From a background's factors to its components' mean rates, shared out by node weights.

    The result has shape (nodes, K). Each event counts for both its ends.
    """
    spec = fit.rates.specs[term]
    curves = draws_of(fit, f"{curve_name(spec)}_by_component")
    level = curves.reshape(len(curves), spec.components, -1).mean(axis=(0, 2))

    def rates(factors: Factors) -> np.ndarray:
        ends = (product(able[:, None] * 1.0, getattr(factors, e)) for e, able in risk.able.items())
        return level * sum(weights / np.maximum(weights.sum(axis=0), 1e-300) for weights in ends)

    return rates


def _memberships(fit: Posterior, scored: Scored) -> dict[str, Any]:
    rates: dict[str, Any] = {}
    for term, spec in enumerate(scored.specs):
        if spec.relation is None:
            factors = (member.factors[term] for member in scored.members)
            rates[spec.name] = sum(map(node_rates(fit, term, scored.risk), factors))
    total = sum(own.sum(axis=1) for own in rates.values())
    return {
        f"{name + '_' if len(rates) > 1 else ''}membership_{k}": _ratio(part, total)
        for name, own in rates.items()
        for k, part in enumerate(own.T)
    }


def surprise_table(scored: Scored) -> pd.DataFrame:
    """See `Fit.surprise`."""
    rates = find_causes(scored, with_parents=False).total
    t = scored.points.t
    total = scored.prediction.compensator.at(t, scored.members)
    overall = np.maximum(total.level, np.maximum(rates, 1e-300))
    rhythm = scored.prediction.rhythm_at(t)
    mean_gap = (scored.risk.duration or 1.0) / len(t)
    with np.errstate(divide="ignore"):
        who = np.log(overall / rates)
        when = total.steps - np.log(overall * rhythm * mean_gap)
    return scored.frame({"surprise": who + when, "who": who, "when": when})


def _ratio(top: Any, bottom: Any) -> Any:
    return pd.arrays.FloatingArray(top / np.where(bottom > 0, bottom, 1), ~(bottom > 0))
