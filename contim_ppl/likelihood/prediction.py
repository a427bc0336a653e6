"""The posterior-mean rate on any events: at points, and integrated over their window."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import jax
import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.support.arrays import Array, numerics

_FILTER_TOLERANCE = 1e-11


class Prediction:
    """The mean of some rates, given the events that came before each time.

    The rhythm is averaged apart from the rest, so that one integral serves every member.

    Args:
        members: Values of the parameters, to be averaged over.
        events: With the fit's nodes first and on its timeline. Further nodes get the mean weights.
    """

    def __init__(self, members: Sequence[Rate], events: EdgeEvents) -> None:
        self.events, self.risk, self._members = events, RiskSet(events), members
        self.specs, self._first = members[0].specs, members[0]
        self.rhythm = None
        if self._first.rhythm is not None:
            self.rhythm = np.mean([m.rhythm / m.rhythm.mean() for m in members], axis=0)

    def member(self, index: int) -> Rate:
        """One member in float64, for all the events' nodes and with the mean rhythm."""
        rate = with_new_nodes(self._members[index], self.risk)
        if self.rhythm is None:
            return rate
        factors = tuple(f._replace(scale=f.scale * rate.rhythm.mean()) for f in rate.factors)
        return dataclasses.replace(rate, factors=factors, rhythm=self.rhythm)

    def rates(self, points: Edges) -> list[np.ndarray]:
        """For each term, each point's rate from each component. Who is at risk is not asked."""
        rates = self._mean_rates(points, self.labels)
        rhythm = self.member(0).rhythm_at(points.t, self.events.timeline)
        return [rate * rhythm[:, None] for rate in rates]

    def intensity(self, points: Edges) -> np.ndarray:
        """The rate at each point; zero for a pair that is not at risk."""
        return sum(rate.sum(axis=1) for rate in self.rates(points)) * self.risk.allows(points)

    @numerics()
    def expected(self) -> list[np.ndarray]:
        """For each term, each component's integral over the window and all pairs at risk."""
        terms = Exposures(self.specs, self.risk, self._first.rhythm_clock).under(self.rhythm)
        totals = [np.zeros(spec.components) for spec in self.specs]
        for index in range(len(self._members)):
            for number, factors in enumerate(self.member(index).factors):
                if number != self._first.labelled_reply:
                    totals[number] += terms[number].expected(factors) / len(self._members)
        if (reply := self._first.labelled_reply) is not None:
            totals[reply] = ((self.labels.T @ terms[reply].time) * self.labelled_kernels).sum(
                axis=1
            )
        return totals

    def log_likelihood(self) -> float:
        """Σ log rate − ∫ rate over the window."""
        rates = self.intensity(Edges.of(self.events).at(self.risk.scored))
        with np.errstate(divide="ignore"):
            return float(np.log(rates).sum() - sum(total.sum() for total in self.expected()))

    @cached_property
    def labelled_kernels(self) -> np.ndarray:
        """The labelled excitation's mean kernels, shape (K, cells)."""
        term = self._first.labelled_reply or 0
        members = map(self.member, range(len(self._members)))
        return np.mean([heights(self.specs[term], m.factors[term]) for m in members], axis=0)

    @cached_property
    def labels(self) -> Array:
        """Each event's label probabilities given that it came, and given what came before it.

        Nothing later is used. Each depends on those of the event's possible parents alone, so
        iterating on all events at once reaches the answer of a filter run forward in time.
        It is None for a model without labels.
        """
        points, first = Edges.of(self.events), self._first
        if first.labelled_reply is None:
            return None
        probs = np.mean([member.label_probs for member in self._members], axis=0)
        terms = list(zip(first.unlabelled(self.specs), self._mean_rates(points, None), strict=True))
        tied = sum(rate for spec, rate in terms if spec.labelled)
        other = sum(rate.sum(axis=1) for spec, rate in terms if not spec.labelled)
        parents = LabelledParents(self.specs[first.labelled_reply], self.events, points)
        labels, total = np.broadcast_to(probs, np.shape(tied)), np.sum(tied, axis=1) + 1e-300
        for _ in range(len(points.t) + 1):
            untied = other + parents.rates(
                parents.run_totals(labels, self.labelled_kernels, False)[1]
            )
            labels, before = (tied + np.outer(untied, probs)) / (total + untied)[:, None], labels
            if np.abs(labels - before).max(initial=0) < _FILTER_TOLERANCE:
                break
        return labels

    def _mean_rates(self, points: Edges, labels: np.ndarray | None) -> list[np.ndarray]:
        members = map(self.member, range(len(self._members)))
        return PointRates(self._first, self.risk, points, labels).mean(members)


def with_new_nodes(rate: Rate, risk: RiskSet) -> Rate:
    """The rate in float64, with the population's mean weights for nodes it lacks."""
    rate, size = (
        jax.tree.map(lambda array: np.asarray(array, np.float64), rate),
        risk.events.num_nodes,
    )
    factors = list(rate.factors)
    for term, spec in enumerate(rate.specs):
        if 0 < len(spec.groups) < size:
            raise ValueError(
                f"Node {risk.events.nodes[len(spec.groups)]} is new, so term {spec.name!r} knows "
                "no group for it. List it in nodes= of the training events, and fit again."
            )
        for end, able in risk.able.items():
            weights = getattr(factors[term], end)
            if weights is not None and len(weights) < size:
                mean = weights[able[: len(weights)]].mean(axis=0)
                added = np.broadcast_to(mean, (size - len(weights), len(mean)))
                factors[term] = factors[term]._replace(**{end: np.vstack([weights, added])})
    return dataclasses.replace(rate, factors=tuple(factors))
