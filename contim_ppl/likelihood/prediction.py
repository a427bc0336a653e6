"""The posterior-mean rate on any events: at points, and integrated over their window."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from contim_ppl.building.rate import Rate, batch_size, in_batches
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.likelihood.compensator import Compensator, expected_events
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.likelihood.tables import Tables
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
        return dataclasses.replace(rate.scaled(rate.rhythm.mean()), rhythm=self.rhythm)

    @property
    def members(self) -> Iterator[Rate]:
        """Each `member`, made only when its turn comes."""
        return map(self.member, range(len(self._members)))

    @cached_property
    def tables(self) -> Tables:
        """The events, indexed once for all points."""
        return Tables(self.specs, self.risk)

    @cached_property
    def compensator(self) -> Compensator:
        """For the rate of the whole network."""
        return Compensator(self._first, self.risk, self.labels)

    def chunks(self, points: Edges, members: int) -> Iterator[PointRates]:
        """The evaluators of one chunk of points after another, for so many members at once."""
        return PointRates.in_chunks(self._first, points, self.labels, self.tables, members)

    def intensity(self, points: Edges) -> np.ndarray:
        """The rate at each point; zero for a pair that is not at risk."""

        def evaluate(chunk: PointRates, factors: Sequence[Factors]) -> np.ndarray:
            own = chunk.points
            return chunk.total(factors) * self.rhythm_at(own.t) * self.risk.allows(own)

        return self._mean(evaluate, points)

    def rhythm_at(self, t: np.ndarray) -> np.ndarray:
        """The mean rhythm at model times; ones if there is none."""
        mean = dataclasses.replace(self._first, rhythm=self.rhythm)
        return mean.rhythm_at(t, self.events.timeline)

    @numerics()
    def expected(self) -> list[np.ndarray]:
        """For each term, each component's integral over the window and all pairs at risk."""
        terms = Exposures(self.specs, self.risk, self._first.rhythm_clock).under(self.rhythm)
        each = [expected_events(terms, member, self.labels) for member in self.members]
        return [np.mean(term, axis=0).sum(axis=1) for term in zip(*each, strict=True)]

    def log_likelihood(self) -> float:
        """Σ log rate − ∫ rate over the window."""
        rates = self.intensity(Edges.of(self.events).at(self.risk.scored))
        with np.errstate(divide="ignore"):
            return float(np.log(rates).sum() - sum(total.sum() for total in self.expected()))

    @cached_property
    def labels(self) -> Array:
        """Each event's label probabilities given that it came, and given what came before it.

        Nothing later is used. Each depends on those of the event's possible parents alone, so
        iterating on all events at once reaches the answer of a filter run forward in time.
        It is None for a model without labels.
        """
        points, reply = Edges.of(self.events), self._first.labelled_reply
        if reply is None:
            return None
        probs, spec = np.mean([m.label_probs for m in self._members], axis=0), self.specs[reply]
        rest = Prediction([own.without_labelled_reply() for own in self._members], self.events)
        source, rest.tables = [own.labelled for own in rest.specs].index(True), self.tables

        def unreplied(chunk: PointRates, factors: Sequence[Factors]) -> np.ndarray:
            rates = chunk.by_term(factors)
            tied = rates.pop(source)
            other = sum((own.sum(axis=1) for own in rates), np.zeros(len(tied)))
            return np.column_stack([tied, other])

        rates = rest._mean(unreplied, points)
        tied, other = rates[:, :-1], rates[:, -1]
        parents = LabelledParents(spec, self.events, points)
        kernels = np.mean([heights(spec, own.factors[reply]) for own in self.members], axis=0)
        labels, total = np.broadcast_to(probs, np.shape(tied)), np.sum(tied, axis=1) + 1e-300
        for _ in range(len(points.t) + 1):
            untied = other + parents.rates(parents.run_totals(labels, kernels, False)[1])
            labels, before = (tied + np.outer(untied, probs)) / (total + untied)[:, None], labels
            if np.abs(labels - before).max(initial=0) < _FILTER_TOLERANCE:
                break
        return labels

    @numerics()
    def _mean(self, evaluate: Callable[..., Array], points: Edges) -> Array:
        """The members' mean of what is evaluated for a chunk of points and a batch of factors."""
        count, size = len(self._members), min(len(self._members), batch_size(self.risk))
        chunks: Any = self.chunks(points, size)
        chunks = list(chunks) if count > size else chunks
        total = sum(
            np.concatenate([evaluate(chunk, batch.factors) for chunk in chunks])
            for batch in in_batches(self.members, self.risk)
        )
        return total / count


def with_new_nodes(rate: Rate, risk: RiskSet) -> Rate:
    """The rate in float64, with the population's mean weights for nodes it lacks."""
    rate = jax.tree.map(lambda array: np.asarray(array, np.float64), rate)
    size = risk.events.num_nodes
    for term, spec in enumerate(rate.specs):
        if 0 < len(spec.groups) < size:
            raise ValueError(
                f"Node {risk.events.nodes[len(spec.groups)]} is new, so term {spec.name!r} knows "
                "no group for it. List it in nodes= of the training events, and fit again."
            )
        for end, able in risk.able.items():
            weights = getattr(rate.factors[term], end)
            if weights is not None and len(weights) < size:
                mean = weights[able[: len(weights)]].mean(axis=0)
                added = np.broadcast_to(mean, (size - len(weights), len(mean)))
                rate = rate.with_term(term, **{end: np.vstack([weights, added])})
    return rate
