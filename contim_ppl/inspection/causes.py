"""Splits each event's rate among terms, components and single earlier events."""

from typing import NamedTuple

import numpy as np

from contim_ppl.building.clocks import Clock
from contim_ppl.building.rate import side_by_side
from contim_ppl.building.relations import Edges, Relation
from contim_ppl.inspection.rows import Scored
from contim_ppl.likelihood.point_rates import TermAtPoints
from contim_ppl.likelihood.prediction import Prediction
from contim_ppl.support.arrays import numerics

NO_PARENT = -1


class Causes(NamedTuple):
    """What caused some points. Rates are before the rhythm, which multiplies all alike.

    Attributes:
        rates: For each term, shape (points, K). An excitation's are those of its triggering.
        lasting: The rest of all excitations' rates, shape (points,).
        parent: The row of the earlier event whose triggering adds most, or `NO_PARENT`.
        parent_rate: What it adds, through all terms together.
    """

    rates: list[np.ndarray]
    lasting: np.ndarray
    parent: np.ndarray
    parent_rate: np.ndarray

    @property
    def total(self) -> np.ndarray:
        """Each point's rate."""
        return self.lasting + sum(own @ np.ones(own.shape[1]) for own in self.rates)


class _Offer(NamedTuple):
    """What one trigger would add to some points through a term, shape (points, types, cells)."""

    term: TermAtPoints
    relation: Relation
    clock: Clock
    by_trigger: np.ndarray


@numerics()
def find_causes(scored: Scored, with_parents: bool = True) -> Causes:
    """The causes of the scored events, averaged over the members."""
    prediction, size, chunks = scored.prediction, len(scored.members), []
    given = scored.triggering or (None,) * len(scored.specs)
    parts = [np.ones(1) if part is None else np.tile(part, (size, 1)) for part in given]
    mean = side_by_side(scored.members).scaled(1 / size)
    triggering = mean.reweighted(parts).factors
    lasting = mean.reweighted([1 - part for part in parts]).factors
    search = _ParentSearch(prediction)
    for own in prediction.chunks(scored.points, size):
        offers = [
            _Offer(term, term.spec.relation, term.spec.clock, term.by_trigger(factors))
            for ways, factors in zip(own.terms, triggering, strict=True)
            for term in ways
            if with_parents and term.spec.relation and term.spec.clock
        ]
        parents = search.best(offers, len(own.points.t))
        chunks.append((*own.by_term(triggering), own.total(lasting), *parents))
    *rates, slow, parent, parent_rate = map(np.concatenate, zip(*chunks, strict=True))
    return Causes(rates, slow, parent, parent_rate)


class _ParentSearch:
    """Takes each term's best parent, and of those the one that adds most through all terms."""

    def __init__(self, prediction: Prediction) -> None:
        self._events, self._labels = prediction.events, prediction.labels
        self._triggers = prediction.tables.triggers

    def best(self, offers: list[_Offer], size: int) -> tuple[np.ndarray, np.ndarray]:
        """Each point's parent, and what that adds."""
        parent, most = np.full(size, NO_PARENT), np.zeros(size)
        for offer in sorted(offers, key=lambda own: not own.term.spec.labelled):
            tried = self._best_labelled(offer) if offer.term.spec.labelled else self._latest(offer)
            added = sum(self._added(own, tried) for own in offers) * (tried != NO_PARENT)
            parent, most = np.where(added > most, tried, parent), np.maximum(added, most)
        return parent, most

    def _added(self, offer: _Offer, parent: np.ndarray) -> np.ndarray:
        """What an event adds to each point through one term."""
        (term, relation, clock, _), trigger = offer, Edges.of(self._events).at(parent)
        lag, added = term.points.t - trigger.t, np.zeros(len(parent))
        for way in [trigger] if self._events.directed else [trigger, trigger.flipped()]:
            excites = (lag > 0) & (lag <= clock.span)
            for own, target in zip(relation.trigger, relation.target, strict=True):
                excites &= getattr(way, own) == getattr(term.points, target)
            rows = np.flatnonzero(excites)
            cell = np.searchsorted(clock.edges[1:], lag[rows])
            if term.spec.labelled:
                added[rows] += self._by_label(offer, rows, parent[rows], cell)
            else:
                added[rows] += offer.by_trigger[rows, way.sender[rows] * relation.by_sender, cell]
        return added

    def _latest(self, offer: _Offer) -> np.ndarray:
        """The latest trigger of the type and lag cell that adds most. All of those add the same."""
        (term, relation, clock, by_trigger), size = offer, self._events.num_nodes
        is_held = term.lag_counts().reshape(len(by_trigger), -1) > 0
        best = (by_trigger.reshape(is_held.shape) * is_held).argmax(axis=1)
        rows = np.flatnonzero(is_held[np.arange(len(best)), best])
        points, (sender, cell) = term.points.at(rows), np.divmod(best[rows], clock.size)
        ends, key = relation.trigger, points.key(relation.target, size)
        if relation.by_sender:
            ends, key = (*ends, "sender"), key * size + sender
        triggers, parent = self._triggers(ends), np.full(len(best), NO_PARENT)
        stop = triggers.before(key, points.t - clock.edges[cell])[1]
        parent[rows] = triggers.order[stop - 1] // (1 if self._events.directed else 2)
        return parent

    def _best_labelled(self, offer: _Offer) -> np.ndarray:
        """Step back through each point's possible parents while an earlier one could add more."""
        term, relation, clock, by_trigger = offer
        triggers, points = self._triggers(relation.trigger), term.points
        highest = np.append(by_trigger[0].max(axis=0), 0)  # the same for all points
        bound = np.maximum.accumulate(highest[::-1])[::-1]
        first, stop = triggers.before(points.key(relation.target, self._events.num_nodes), points.t)
        parent, most = np.full(len(first), NO_PARENT), np.zeros(len(first))
        rows = np.flatnonzero(stop > first)
        while len(rows):
            stop[rows] -= 1
            tried = triggers.order[stop[rows]]
            cell = np.searchsorted(clock.edges[1:], points.t[rows] - self._events.t[tried])
            is_open = bound[cell] > most[rows]
            rows, tried, cell = rows[is_open], tried[is_open], cell[is_open]
            added = self._by_label(offer, rows, tried, cell)
            is_better = added > most[rows]
            parent[rows[is_better]], most[rows[is_better]] = tried[is_better], added[is_better]
            rows = rows[stop[rows] > first[rows]]
        return parent

    def _by_label(
        self, offer: _Offer, rows: np.ndarray, parent: np.ndarray, cell: np.ndarray
    ) -> np.ndarray:
        return np.einsum("pk,pk->p", self._labels[parent], offer.by_trigger[rows, :, cell])
