"""The rate's integral pair by pair, over one stretch of a window."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from contim_ppl.building.partners import ContactIndex, Partners
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges, End
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.intervals import merged
from contim_ppl.forecasting.attendance import alike_epochs
from contim_ppl.forecasting.pair_table import PairTable
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.overlap import Recording, TimeOverlap
from contim_ppl.likelihood.pairs import OTHER
from contim_ppl.support.arrays import take

_MOST_STRETCHES = 16
_TRIGGERS_AT_ONCE = 1024


def stretches(risk: RiskSet) -> Iterator[RiskSet]:
    """Parts of a window, each of the epochs with the same nodes; or if need be, much the same."""
    events, epochs = risk.events, np.column_stack([risk.epochs[:-1], risk.epochs[1:]])
    length = np.diff(Recording.of(risk, None).elapsed(risk.epochs, None))
    if len(length) == 1 or not (length > 0).any():
        yield risk
        return
    for part in alike_epochs(risk, length, _MOST_STRETCHES):
        gaps = merged(np.vstack([epochs[~part], events.t_gaps]))
        t_start, t_end = epochs[part].min(), epochs[part].max()
        yield RiskSet(events.replace(t_start=t_start, t_end=t_end, t_gaps=gaps))


class PairIntegrals:
    """The integrals of a rate over a stretch. A node that is there for half of it counts half.

    A trigger's *load* is the integral of a term's kernels, shape (K,). The count that it adds to
    a pair is its load times that pair's `weights`. An undirected pair has the sum of its two ways.

    Args:
        rate: One value of the parameters.
        risk: The stretch.
        contacts: What partner rules read.
    """

    def __init__(self, rate: Rate, risk: RiskSet, contacts: ContactIndex) -> None:
        self.rate, self.risk, self._contacts, events = rate, risk, contacts, risk.events
        self._size, self._ways = events.num_nodes, 1 if events.directed else 2
        self._recording = Recording.of(risk, rate.rhythm_clock)
        spans = np.column_stack(risk.stays[1:]), np.array([events.t_start, events.t_end])
        own, whole = (np.diff(self._recording.elapsed(t, rate.rhythm)).ravel() for t in spans)
        stay = np.bincount(risk.stays.owner, own, self._size) / (whole[0] or 1.0)
        self._present = {end: able * stay for end, able in risk.able.items()}
        self._shares: dict[tuple[End, Partners], PairTable] = {}

    def loads(self, triggers: Edges, labels: np.ndarray | None) -> dict[int, np.ndarray]:
        """Each excitation's loads of some triggers, given their label probabilities."""
        specs, by_clock = self.rate.specs, defaultdict(list)
        for term, spec in enumerate(specs):
            if spec.relation and spec.clock:
                by_clock[spec.clock].append(term)
        loads: dict[int, np.ndarray] = {}
        for clock, terms in by_clock.items():
            kernels = [heights(specs[term], self.rate.factors[term]) for term in terms]
            whole = self._integrals(triggers.t, clock.edges, np.vstack(kernels) / self._ways)
            bounds = np.cumsum([len(kernel) for kernel in kernels])[:-1]
            loads |= dict(zip(terms, np.split(whole, bounds, axis=1), strict=True))
        for term, load in loads.items():
            relation = specs[term].relation
            if specs[term].labelled:
                load *= labels
            if relation and relation.by_sender:
                load *= triggers.sender[:, None] == np.arange(load.shape[1])
        return loads

    def weights(self, term: int, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """What a term's loads are multiplied by for some pairs, shape (pairs, K)."""
        spec, pair = self.rate.specs[term], self.rate.factors[term].pair
        if spec.relation and spec.partners:
            end = spec.relation.free[0]
            node, picked = (i, j) if end == "receiver" else (j, i)
            shares = [self._share_table(end, rule).at(node, picked) for rule in spec.partners]
            return take(self._node_weights(term, OTHER[end]), node) * np.column_stack(shares)
        group = np.array(spec.groups)
        weights = take(self._node_weights(term, "sender"), i)
        weights = weights * take(self._node_weights(term, "receiver"), j)
        return weights if pair is None else weights * pair[group[i], group[j]]

    def open_table(self, sums: dict[int, np.ndarray]) -> PairTable:
        """The backgrounds and the relations with an open end, given their loads' sums by key."""
        tables, picks = [], defaultdict[End, Any](lambda: defaultdict(float))
        for term, spec in enumerate(self.rate.specs):
            relation = spec.relation
            if relation is None:
                tables.append(self._product_table(term, "sender", self._background_load(term)))
            elif spec.partners:
                totals = sums[term] * self._node_weights(term, relation.target[0])
                for rule, total in zip(spec.partners, totals.T, strict=True):
                    picks[relation.free[0]][rule] += total
            elif relation.free:
                keyed = relation.target[0] if relation.target else "sender"
                tables.append(self._product_table(term, keyed, sums[term]))
        for end, own in picks.items():
            table = PairTable.total([self._share_table(end, r).times(n) for r, n in own.items()])
            tables.append(table if end == "receiver" else table.flipped())
        nothing = np.empty((self._size, 0))
        return PairTable.total(tables or [PairTable.low_rank(nothing, nothing)])

    def _integrals(self, t: np.ndarray, edges: np.ndarray, kernels: np.ndarray) -> np.ndarray:
        """Each trigger's recorded time in each lag cell × the kernels: (triggers, kernels)."""
        events, result = self.risk.events, np.zeros((len(t), len(kernels)))
        order, table = np.argsort(t), self._recording.table(self.rate.rhythm)
        for start in range(0, len(t), _TRIGGERS_AT_ONCE):
            rows = order[start : start + _TRIGGERS_AT_ONCE]
            # Triggers close in time reach the stretch through the same few cells.
            first = max(int(np.searchsorted(edges, events.t_start - t[rows[-1]])) - 1, 0)
            stop = int(np.searchsorted(edges[:-1], events.t_end - t[rows[0]]))
            if first < stop:
                ends = t[rows, None] + edges[first : stop + 1]
                elapsed = self._recording.interpolate(ends, table)
                result[rows] = np.maximum(np.diff(elapsed), 0) @ kernels[:, first:stop].T
        return result

    def _background_load(self, term: int) -> np.ndarray:
        spec, rate = self.rate.specs[term], self.rate
        time = TimeOverlap(self.risk, spec.clock, rate.rhythm_clock).at(rate.rhythm).sum(axis=0)
        return heights(spec, rate.factors[term]) @ time / self._ways

    def _node_weights(self, term: int, end: End) -> np.ndarray:
        present, weights = self._present[end][:, None], getattr(self.rate.factors[term], end)
        return present * (np.ones(self.rate.specs[term].components) if weights is None else weights)

    def _product_table(self, term: int, keyed: End, load: np.ndarray) -> PairTable:
        ends = {end: self._node_weights(term, end) for end in self.risk.able}
        ends[keyed] = ends[keyed] * load
        left, right, pair = ends["sender"], ends["receiver"], self.rate.factors[term].pair
        if pair is not None:
            group = np.array(self.rate.specs[term].groups)
            left = left[:, None] * pair[group]
            right = right[:, None] * np.eye(len(pair))[group][..., None]
        return PairTable.low_rank(left.reshape(self._size, -1), right.reshape(self._size, -1))

    def _share_table(self, end: End, rule: Partners) -> PairTable:
        """[node, partner]: the probability that the node picks the partner for `end`."""
        key = (end if self.risk.events.bipartite else "receiver"), rule
        if key not in self._shares:
            table = self._candidates(*key)
            total, present = table.margins()[0], self._present[end]
            has_some = total > 0.5
            table = table.times(has_some / np.maximum(total, 1))
            fallback = ~has_some / np.maximum(present.sum() - present, 1e-300)
            anyone = PairTable.low_rank(fallback[:, None], present[:, None])
            self._shares[key] = PairTable.total([table, anyone])
        return self._shares[key]

    def _candidates(self, end: End, rule: Partners) -> PairTable:
        """[node, partner]: how often a rule lists the partner, halfway through the stretch."""
        elapsed, epochs = self._recording.elapsed(self.risk.epochs, None), self.risk.epochs
        epoch = np.searchsorted(elapsed[1:-1], (elapsed[0] + elapsed[-1]) / 2)
        t = epochs[epoch : epoch + 2].mean()  # at which nobody joins or leaves
        lists = self._contacts.latest(t, rule.size)
        is_there = self.risk.present(end, np.arange(self._size), t)
        if rule.kind == "active":  # one list for all nodes, so the table has rank one
            counts = lists[[-1]].toarray().T * is_there[:, None]
            return PairTable.low_rank(np.ones((self._size, 1)), counts)
        listed = (lists[:-1] @ lists[:-1] if rule.kind == "shared" else lists[:-1]).tocoo()
        kept = is_there[listed.col] & (listed.row != listed.col)
        return PairTable.of_pairs(self._size, listed.row[kept], listed.col[kept], listed.data[kept])
