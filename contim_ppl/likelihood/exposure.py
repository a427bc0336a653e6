"""The integral of the rate over all pairs at risk, and each factor's exposure to it."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from contim_ppl.building.clocks import Clock
from contim_ppl.building.relations import Edges, End, Relation
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, TermSpec
from contim_ppl.data.intervals import Intervals
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.overlap import LagOverlap, Recording, TimeOverlap
from contim_ppl.likelihood.pairs import ListedPairs, OpenPairs, PairsBySender
from contim_ppl.support.arrays import Array, Grouping, stable_order, take
from contim_ppl.support.machine import check_memory

_MOST_BY_EPOCH = 100_000_000  # triggers or nodes, times epochs, times cells
_BYTES_OF_A_PIECE = 250  # at the peak, and for the several relations that hold it
_FEWER_PIECES = "Merge stays that are close together, or give the lag clock a shorter max_lag."


class TermExposure(NamedTuple):
    """A term's rows: the pairs they stand for, and their time in each cell, shape (rows, cells).

    An undirected pair's rate is the mean over its two ways round, so `share` is then ½.
    """

    spec: TermSpec
    pairs: ListedPairs | OpenPairs | PairsBySender
    time: Array
    share: float

    def row_weights(self, factors: Factors, labels: Array = None) -> Array:
        """Shape (rows, K). The rows of a labelled excitation are weighted by their `labels`."""
        return self.pairs.weights(factors) if labels is None else labels

    def of_cells(self, factors: Factors, labels: Array = None) -> Array:
        """The exposure of scale × curve, shape (K, cells)."""
        envelope = self.spec.clock.envelope if self.spec.clock else 1.0
        return (self.row_weights(factors, labels).T @ self.time) * (envelope * self.share)

    def unit_load(self, curve: Array) -> Array:
        """Each row's integral of the curve, shape (rows, K); or with no curve (rows, 1)."""
        levels = curve * self.spec.clock.envelope if self.spec.clock else np.ones((1, 1))
        return self.time @ (levels.T * self.share)

    def expected(self, factors: Factors, labels: Array = None) -> Array:
        """Each component's expected number of events, shape (K,)."""
        cells = self.of_cells(factors, labels)
        return factors.scale * (cells if factors.curve is None else cells * factors.curve).sum(1)


class Exposures:
    """The rows of some terms over a window. Terms with the same triggers share an overlap."""

    def __init__(
        self, specs: Sequence[TermSpec], risk: RiskSet, rhythm_clock: Clock | None = None
    ) -> None:
        self.specs, self.risk, self._rhythm_clock = tuple(specs), risk, rhythm_clock
        self._share = 1.0 if risk.events.directed else 0.5
        self._overlaps: dict[Hashable, LagOverlap | TimeOverlap] = {}
        self._keys: dict[Hashable, np.ndarray] = {}
        rows = [self._rows(spec) for spec in specs]
        self._names, self.pairs = [row[0] for row in rows], [row[1] for row in rows]
        self._sources = {name: self._source(name) for name in self._overlaps}

    def overlap(self, term: int) -> LagOverlap | TimeOverlap:
        """The overlap of a term's rows."""
        return self._overlaps[self._names[term]]

    def under(self, rhythm: Array = None) -> list[TermExposure]:
        """Each term's exposure under a rhythm."""
        sources = self._sources.items()
        times = {name: self._overlaps[name].at(rhythm) for name, (_, rows) in sources if not rows}
        times |= {name: rows.sum(times[source]) for name, (source, rows) in sources if rows}
        return [self.of_term(term, times[name]) for term, name in enumerate(self._names)]

    def of_term(self, term: int, time: Array) -> TermExposure:
        """A term's exposure, given its rows' time in each cell."""
        return TermExposure(self.specs[term], self.pairs[term], time, self._share)

    def of_rhythm(
        self, rhythm: np.ndarray, factors: Sequence[Factors], weights: Sequence[np.ndarray]
    ) -> np.ndarray:
        """The exposure of the rhythm's cells, given each term's factors and rows' weights."""
        exposure = np.zeros(len(rhythm))
        for name in dict.fromkeys(source for source, _ in self._sources.values()):
            levels, columns = [], []
            for term, (source, rows) in enumerate(map(self._sources.__getitem__, self._names)):
                if source == name:
                    levels.append(heights(self.specs[term], factors[term]))
                    columns.append(take(weights[term], rows.index) if rows else weights[term])
            exposure += self._overlaps[name].gradient(rhythm, np.hstack(columns), np.vstack(levels))
        return np.maximum(exposure * self._share, 0)

    @cached_property
    def _recording(self) -> Recording:
        return Recording.of(self.risk, self._rhythm_clock)

    def _source(self, name: Hashable) -> tuple[Hashable, Grouping | None]:
        """The overlap that this one is worked out from: a node's is the sum of its pairs'."""
        if isinstance(name, tuple) and len(name[1]) == 1 and not (self.risk.changes or name[4]):
            pairs, size = (name[0], ("sender", "receiver"), *name[2:]), self.risk.events.num_nodes
            if pairs in self._overlaps:
                return pairs, Grouping(
                    np.divmod(self._keys[pairs], size)[name[1] != ("sender",)], size
                )
        return name, None

    def _rows(self, spec: TermSpec) -> tuple[Hashable, ListedPairs | OpenPairs | PairsBySender]:
        relation, risk, size = spec.relation, self.risk, self.risk.events.num_nodes
        if relation is None:
            if spec.clock not in self._overlaps:
                self._overlaps[spec.clock] = TimeOverlap(risk, spec.clock, self._rhythm_clock)
            return spec.clock, OpenPairs(spec, risk, None)

        by_epoch = bool(relation.free) and not spec.partners
        # In a bipartite network, a node cannot turn up at the end opposite to its own.
        is_void = risk.events.bipartite and relation.trigger != relation.target
        by_sender, by_label = relation.by_sender, spec.labelled
        name = spec.clock, relation.trigger, by_epoch and risk.changes, is_void, by_sender, by_label
        if name not in self._overlaps:
            self._add_overlap(name, spec, relation, by_epoch, is_void)
        if by_sender:
            return name, PairsBySender(spec, risk)
        if by_epoch:
            return name, OpenPairs(spec, risk, relation.target[0] if relation.target else None)
        key = self._keys[name]
        nodes = (key,) if relation.free else np.divmod(key, size)
        ends = {end: n.astype(np.int32) for end, n in zip(relation.target, nodes, strict=True)}
        return name, ListedPairs(spec, size, ends)

    def _add_overlap(
        self, name: Hashable, spec: TermSpec, relation: Relation, by_epoch: bool, is_void: bool
    ) -> None:
        assert spec.clock is not None
        risk, events = self.risk, self.risk.events
        triggers = Edges.of(events).as_triggers(events.directed)
        ends: tuple[End, ...] = ("sender",) if relation.by_sender else relation.trigger
        row = keys = triggers.key(ends, events.num_nodes)
        if spec.labelled:
            row = np.arange(len(keys))
        elif len(ends) == 2:
            keys, row = np.unique(keys, return_inverse=True)
        else:
            keys = np.arange(events.num_nodes if ends else 1)
        epochs = len(risk.epochs) - 1 if by_epoch else 1
        if epochs > 1 and max(len(row), len(keys)) * epochs * spec.clock.size > _MOST_BY_EPOCH:
            raise ValueError(
                f"Term {spec.name!r} spreads over all partners, who join or leave at "
                f"{epochs:,} different times: too many for this many events. Round those "
                "times, or give the term partners=[cp.partners.anyone()]."
            )
        # A trigger's reach is cut into pieces, one for each stay that its nodes share.
        trigger, low, high = np.arange(len(row)), triggers.t, triggers.t + spec.clock.edges[-1]
        for end in relation.trigger if risk.changes else ():
            node = getattr(triggers, end)[trigger]
            pieces = int(risk.stays.num_overlaps(node, low, high).sum())
            subject = f"Following term {spec.name!r} through every stay"
            check_memory(_BYTES_OF_A_PIECE * pieces, subject, _FEWER_PIECES)
            whole, (_, low, high) = risk.stays.intersect(node, low, high)
            trigger = trigger[whole]
        row = row[trigger]
        if epochs > 1:
            each = Intervals(np.zeros(epochs, int), risk.epochs[:-1], risk.epochs[1:])
            whole, (_, low, high) = each.intersect(0, low, high)
            trigger, row = trigger[whole], row[whole] * epochs + each.next_after(0, low)
        spans = np.column_stack([triggers.t[trigger], low, high])
        order = stable_order(row)[: 0 if is_void else None]
        self._keys[name] = keys
        self._overlaps[name] = LagOverlap(
            self._recording, spec.clock, row[order], spans[order], len(keys) * epochs
        )
