"""Sums over possible parents that differ by their labels, without listing (event, parent) pairs."""

import numpy as np

from contim_ppl.building.relations import Edges, Triggers
from contim_ppl.building.terms import TermSpec
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.support.arrays import Array, Grouping, namespace, ranges, stable_order, take


class LabelledParents:
    """The possible parents of some points, as *entries*: a parent as seen from one lag cell.

    Entries are ordered so that a point's parents in a cell are a run of them, whose total is a
    difference of prefix sums. There are at most events × cells entries and as many runs.

    The network is directed. `triggers` are those of the term's relation, if they are at hand.

    Attributes:
        parent: Each entry's row in the events.
        cell: Each entry's lag cell.
    """

    def __init__(
        self, spec: TermSpec, events: EdgeEvents, points: Edges, triggers: Triggers | None = None
    ) -> None:
        assert spec.relation is not None
        assert spec.clock is not None
        triggers = triggers or Triggers.of(events, spec.relation.trigger)
        key = points.key(spec.relation.target, events.num_nodes)
        point, cell, first, stop = triggers.runs(key, points.t, spec.clock)
        stride = len(events.t) + 1
        start, length = cell * stride + first, stop - first
        order = stable_order(start)
        covered = np.maximum.accumulate(np.append(0, (start + length)[order]))[:-1]
        fresh = np.maximum(start[order], covered)
        added = np.maximum((start + length)[order] - fresh, 0)
        self.cell, position = np.divmod(ranges(fresh, added), stride)
        self.parent, self._first = triggers.order[position], start.copy()
        self._first[order] += np.cumsum(added) - added - fresh
        self._stop, self._point, self._run_cell = self._first + length, point, cell
        self._points = Grouping(point, len(points.t))

    def run_totals(self, labels: Array, heights: Array, geometric: bool) -> tuple[Array, Array]:
        """Each entry's weight and each run's total rate.

        Args:
            labels: Each event's label probabilities, shape (events, K).
            heights: The kernels, shape (K, cells).
            geometric: Whether to average a parent's kernels on the log scale.
        """
        xp = namespace(labels, heights)
        # Weights are relative to their cell's highest, or prefix sums would drown the long lags.
        top = xp.maximum(heights.max(axis=0), 1e-300)
        table = xp.log(xp.maximum(heights / top, 1e-300)) if geometric else heights / top
        weight = xp.einsum("ek,ek->e", take(labels, self.parent), take(table.T, self.cell))
        weight = xp.exp(weight) if geometric else weight
        prefix = xp.concatenate([xp.zeros(1), xp.cumsum(weight)])
        totals = (prefix[self._stop] - prefix[self._first]) * top[self._run_cell]
        return (weight, top), totals

    def rates(self, totals: Array) -> Array:
        """Each point's rate from all its parents."""
        return self._points.sum(totals)

    def label_counts(self, labels: Array) -> Array:
        """Each run's parents of each label, shape (runs, K)."""
        xp = namespace(labels)
        prefix = xp.pad(xp.cumsum(take(labels, self.parent), axis=0), [(1, 0), (0, 0)])
        return take(prefix, self._stop) - take(prefix, self._first)

    def rates_by_label(self, label_counts: Array, heights: Array) -> Array:
        """Each point's rate by label, (points, members, K), for heights (members, K, cells)."""
        members, size, _ = heights.shape
        rates = label_counts[:, None] * take(heights.transpose(2, 0, 1), self._run_cell)
        return self._points.sum(rates.reshape(-1, members * size)).reshape(-1, members, size)

    def expected_children(self, weights: tuple[Array, Array], per_rate: np.ndarray) -> np.ndarray:
        """Each entry's children, where a point is a reply with probability per_rate × its rate."""
        weight, top = weights
        step, size = per_rate[self._point] * top[self._run_cell], len(weight) + 1
        change = np.bincount(self._first, step, size) - np.bincount(self._stop, step, size)
        return weight * np.maximum(np.cumsum(change)[:-1], 0)

    def drawn_children(
        self, weights: tuple[Array, Array], totals: Array, is_reply: Array, rng: np.random.Generator
    ) -> np.ndarray:
        """Each entry's children, where each reply draws one parent."""
        runs = np.flatnonzero(is_reply[self._point])
        point, replies = self._point[runs], np.flatnonzero(is_reply)
        bounds = np.searchsorted(point, replies), np.searchsorted(point, replies, "right")
        run = runs[draw_within(totals[runs] / self.rates(totals)[point], *bounds, rng)]
        entry = draw_within(weights[0], self._first[run], self._stop[run], rng)
        return np.bincount(entry, minlength=len(self.cell)).astype(float)


def draw_within(
    weight: np.ndarray, first: np.ndarray, stop: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """One index out of each range [first, stop), in proportion to the weights."""
    prefix = np.append(0, np.cumsum(weight))
    target = prefix[first] + rng.random(len(first)) * (prefix[stop] - prefix[first])
    return np.clip(np.searchsorted(prefix, target, "right") - 1, first, stop - 1)
