"""Splits each event's rate among terms, components and single earlier events."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building.relations import Edges, Triggers
from contim_ppl.building.terms import TermSpec
from contim_ppl.inspection.rows import Scored
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.likelihood.tables import Tables, TermLayout
from contim_ppl.support.arrays import numerics, product, stable_order, take

_ENTRIES_AT_ONCE = 200_000  # so that a chunk's arrays stay in the cache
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
    """What one trigger in each lag cell would add to some points, through one term."""

    spec: TermSpec
    points: Edges
    by_cell: np.ndarray  # shape (points, cells), or (points, senders × cells)


def find_causes(scored: Scored, with_parents: bool = True) -> Causes:
    """The causes of the scored events, averaged over the members."""
    finder = _Finder(scored)
    with numerics():
        rates, *columns = zip(*finder.chunks(with_parents), strict=True)
    lasting, parent, parent_rate = map(np.concatenate, columns)
    by_term = [np.concatenate(parts) for parts in zip(*rates, strict=True)]
    if (reply := finder.labelled) is not None:
        prediction = scored.prediction
        possible = LabelledParents(scored.specs[reply], scored.events, scored.points)
        counts = possible.label_counts(prediction.labels)
        by_term.insert(reply, possible.rates_by_label(counts, finder.labelled_kernels))
        rest = prediction.labelled_kernels - finder.labelled_kernels
        lasting += possible.rates_by_label(counts, rest).sum(axis=1)
    return Causes(by_term, lasting, parent, parent_rate)


class _Term:
    """A term with the members' components side by side, so that one product averages them."""

    def __init__(self, scored: Scored, index: int, layout: TermLayout) -> None:
        self.spec, self._layout = scored.specs[index], layout
        factors = [member.factors[index] for member in scored.members]
        share = len(factors) * (1 if scored.events.directed else 2)
        whole = np.stack([heights(self.spec, own) for own in factors]) / share
        self._heights = whole * scored.triggering[index] if self.spec.relation else whole
        self._lasting = whole - self._heights
        self._stacked = self._heights.reshape(-1, self._heights.shape[2])
        self._tables = [
            None if tables[0] is None else np.stack([t.reshape(-1, t.shape[-1]) for t in tables], 1)
            for tables in zip(*((f.sender, f.receiver, f.pair) for f in factors), strict=True)
        ]
        self._by_sender = bool(self.spec.relation and self.spec.relation.by_sender)
        cells = self._heights.shape[2] if self.spec.relation else 1
        self.width = max(
            len(self._stacked), cells * (self.spec.components if self._by_sender else 1)
        )

    def evaluate(
        self, points: Edges, columns: list[np.ndarray], with_cells: bool
    ) -> tuple[np.ndarray, Any, Any]:
        """Each component's rate, the lasting rate and, if asked, what a trigger adds by cell."""
        layout, size = self._layout, len(points.t)
        groups = None if layout.groups is None else columns[layout.groups]
        indices = zip(self._tables, (points.sender, points.receiver, groups), strict=True)
        weight = product(
            *(take(table, index) for table, index in indices if table is not None),
            None if layout.shares is None else columns[layout.shares][:, None],
        )
        weight = np.broadcast_to(
            1.0 if weight is None else weight, (size, *self._heights.shape[:2])
        )
        if layout.lag_counts is None:
            cell = np.zeros(size, int) if layout.cell is None else columns[layout.cell]
            kernel = take(self._stacked.T, cell)
            return np.einsum("pmk,pmk->pk", weight, kernel.reshape(weight.shape)), 0.0, None
        counts = columns[layout.lag_counts].astype(float)
        if self._by_sender:
            by_cell, lasting = (
                (weight.transpose(2, 0, 1) @ own.swapaxes(0, 1)).swapaxes(0, 1)
                for own in (self._heights, self._lasting)
            )
            rates = (by_cell * counts).sum(axis=2)
            return rates, np.einsum("pkc,pkc->p", lasting, counts), by_cell.reshape(size, -1)
        rates = np.einsum("pmk,pmk->pk", weight, (counts @ self._stacked.T).reshape(weight.shape))
        weight = weight.reshape(size, -1)
        lasting = np.einsum("pc,pc->p", weight @ self._lasting.reshape(self._stacked.shape), counts)
        return rates, lasting, weight @ self._stacked if with_cells else None

    def best_cell(self, by_cell: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
        """The column of `by_cell` that adds most, of those that hold a trigger, if any does."""
        assert self._layout.lag_counts is not None
        is_held = columns[self._layout.lag_counts].reshape(by_cell.shape) > 0
        best = (by_cell * is_held).argmax(axis=1)
        return np.where(is_held[np.arange(len(best)), best], best, NO_PARENT)


class _Finder:
    def __init__(self, scored: Scored) -> None:
        self._scored, self._events, first = scored, scored.events, scored.members[0]
        self.labelled = reply = first.labelled_reply
        if reply is not None:
            self.labelled_kernels = scored.prediction.labelled_kernels * scored.triggering[reply]
        self._tables = Tables(first.unlabelled(scored.specs), scored.risk)
        indices = first.unlabelled(range(len(scored.specs)))
        layouts = zip(indices, self._tables.layout, strict=True)
        self._terms = [_Term(scored, index, layout) for index, layout in layouts]
        self._edges, self._indices = (
            Edges.of(self._events),
            dict[Any, tuple[np.ndarray, np.ndarray]](),
        )

    def chunks(self, with_parents: bool) -> Iterator[Causes]:
        """The causes of one chunk of points after another, less the labelled term's rates."""
        points = self._scored.points
        all_columns = self._tables.columns(points, len(points.t))
        step = max(_ENTRIES_AT_ONCE // max(term.width for term in self._terms), 64)
        labelled = []
        if with_parents and self.labelled is not None:
            labelled.append(self._labelled_parents(self._scored.specs[self.labelled], points))
        for start in range(0, len(points.t), step):
            rows = slice(start, start + step)
            part = points.at(rows)
            rates: list[Any] = [0.0] * len(self._terms)
            lasting, offers, candidates = (
                np.zeros(len(part.t)),
                [],
                [parents[rows] for parents in labelled],
            )
            for way, own in zip([part, part.flipped()], all_columns, strict=False):
                columns = [column[rows] for column in own]
                for index, term in enumerate(self._terms):
                    rate, slow, by_cell = term.evaluate(way, columns, with_parents)
                    rates[index] += rate
                    lasting += slow
                    if with_parents and by_cell is not None:
                        offers.append(_Offer(term.spec, way, by_cell))
                        best = term.best_cell(by_cell, columns)
                        candidates.append(self._latest(term.spec, way, best))
            yield Causes(rates, lasting, *self._best(part, candidates, offers))

    def _best(
        self, points: Edges, candidates: list[np.ndarray], offers: list[_Offer]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of each term's best parent, the one that adds most through all terms."""
        parent, most = np.full(len(points.t), NO_PARENT), np.zeros(len(points.t))
        for candidate in candidates:
            added = self._added(points, candidate, offers) * (candidate != NO_PARENT)
            parent, most = np.where(added > most, candidate, parent), np.maximum(added, most)
        return parent, most

    def _added(self, points: Edges, parent: np.ndarray, offers: list[_Offer]) -> np.ndarray:
        trigger, added = self._edges.at(parent), np.zeros(len(parent))
        for spec, way, by_cell in offers:
            assert spec.relation is not None
            for own in [trigger] if self._events.directed else [trigger, trigger.flipped()]:
                rows, cell = _matches(spec, own, way)
                if spec.relation.by_sender:
                    cell = cell + own.sender[rows] * (by_cell.shape[1] // spec.components)
                added[rows] += by_cell[rows, cell]
        if self.labelled is not None:
            rows, cell = _matches(self._scored.specs[self.labelled], trigger, points)
            added[rows] += self._labelled_rate(parent[rows], cell)
        return added

    def _latest(self, spec: TermSpec, points: Edges, column: np.ndarray) -> np.ndarray:
        """The latest trigger in a lag cell of each point. All in one cell add the same."""
        assert spec.relation is not None
        assert spec.clock is not None
        size, rows = self._events.num_nodes, np.flatnonzero(column != NO_PARENT)
        points, (sender, cell) = points.at(rows), np.divmod(column[rows], spec.clock.size)
        key = points.key(spec.relation.target, size)
        key = key * size + sender if spec.relation.by_sender else key
        order, ordered = self._triggers(spec)
        place = np.searchsorted(ordered, key + 1j * (points.t - spec.clock.edges[cell])) - 1
        parent = np.full(len(column), NO_PARENT)
        parent[rows] = order[place] // (1 if self._events.directed else 2)
        return parent

    def _labelled_parents(self, spec: TermSpec, points: Edges) -> np.ndarray:
        """Step back through each point's possible parents while an earlier one could add more."""
        assert spec.relation is not None
        assert spec.clock is not None
        size = self._events.num_nodes
        triggers = Triggers(self._edges.key(spec.relation.trigger, size), self._edges.t)
        highest = np.append(self.labelled_kernels.max(axis=0), 0)
        bound = np.maximum.accumulate(highest[::-1])[::-1]
        first, stop = triggers.before(points.key(spec.relation.target, size), points.t)
        parent, most = np.full(len(first), NO_PARENT), np.zeros(len(first))
        rows = np.flatnonzero(stop > first)
        while len(rows):
            stop[rows] -= 1
            tried = triggers.order[stop[rows]]
            cell = np.searchsorted(spec.clock.edges[1:], points.t[rows] - self._events.t[tried])
            is_open = bound[cell] > most[rows]
            rows, tried, cell = rows[is_open], tried[is_open], cell[is_open]
            added = self._labelled_rate(tried, cell)
            is_better = added > most[rows]
            parent[rows[is_better]], most[rows[is_better]] = tried[is_better], added[is_better]
            rows = rows[stop[rows] > first[rows]]
        return parent

    def _labelled_rate(self, parent: np.ndarray, cell: np.ndarray) -> np.ndarray:
        labels = self._scored.prediction.labels[parent]
        return np.einsum("pk,pk->p", labels, self.labelled_kernels.T[cell])

    def _triggers(self, spec: TermSpec) -> tuple[np.ndarray, np.ndarray]:
        """The triggers' order by key, and each as key + i·time, for one search to find both."""
        assert spec.relation is not None
        ends, by_sender = name = spec.relation.trigger, spec.relation.by_sender
        if name not in self._indices:
            edges = self._edges.as_triggers(self._events.directed)
            key = edges.key((*ends, "sender") if by_sender else ends, self._events.num_nodes)
            order = stable_order(key)
            self._indices[name] = order, (key + 1j * edges.t)[order]
        return self._indices[name]


def _matches(spec: TermSpec, trigger: Edges, points: Edges) -> tuple[np.ndarray, np.ndarray]:
    """The rows in which the trigger excites the point through a term, and their lag cells."""
    assert spec.relation is not None
    assert spec.clock is not None
    lag = points.t - trigger.t
    excites = (lag > 0) & (lag <= spec.clock.span)
    for own, target in zip(spec.relation.trigger, spec.relation.target, strict=True):
        excites &= getattr(trigger, own) == getattr(points, target)
    rows = np.flatnonzero(excites)
    return rows, np.searchsorted(spec.clock.edges[1:], lag[rows])
