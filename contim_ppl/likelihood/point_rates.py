"""The rate at points: Σ over terms and components of weight × kernel, without the rhythm.

A component's *weight* at a point is sender × receiver × pair effect × partner share. Its *kernel*
is its height in the point's cell of time, or Σ over lag cells of height × the triggers there.
Factors may be NumPy or JAX arrays, and may hold several rates `side_by_side`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from operator import add

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges, Relation
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, TermSpec
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.likelihood.tables import Tables
from contim_ppl.support.arrays import Array, namespace, product, take

_ENTRIES_AT_ONCE = 1 << 19  # so that a chunk's arrays stay in the cache


class PointRates:
    """Counts the points' possible parents once, for any values of the factors.

    Args:
        like: A rate with the terms of those to come.
        risk: The risk set of the events that act as triggers.
        points: Where rates are wanted.
        labels: For a clustered model, each event's label probabilities.
        tables: Those of `like` and `risk`, if they are at hand.

    Attributes:
        terms: Each term at the points as they are and, if undirected, flipped.
    """

    def __init__(
        self, like: Rate, risk: RiskSet, points: Edges, labels: Array, tables: Tables | None = None
    ) -> None:
        self.points, tables = points, tables or Tables(like.specs, risk)
        ways = [points] if risk.events.directed else [points, points.flipped()]
        shares = cache(lambda way, *rules: tables.shares(ways[way], *rules))
        self.terms = [
            [TermAtPoints(spec, tables, own, partial(shares, way)) for way, own in enumerate(ways)]
            for spec in like.specs
        ]
        self._label_counts = self._count_labels(labels)

    @classmethod
    def in_chunks(
        cls, like: Rate, points: Edges, labels: Array, tables: Tables, members: int = 1
    ) -> Iterator["PointRates"]:
        """The points in order, as many at a time as suits so many members side by side."""
        widths = [spec.components * members for spec in like.specs]
        widths += [s.components * s.clock.size for s in like.specs if s.clock and s.by_type]
        step = max(_ENTRIES_AT_ONCE // max(*widths, 32), 64)
        for start in range(0, max(len(points.t), 1), step):
            yield cls(like, tables.risk, points.at(slice(start, start + step)), labels, tables)

    def by_term(self, factors: Sequence[Factors], labels: Array = None) -> list[Array]:
        """For each term, shape (points, K), summed over members. `labels` override the first."""
        counts = self._label_counts if labels is None else self._count_labels(labels)
        return [
            reduce(add, (term.by_component(own, counts) for term in ways))
            for ways, own in zip(self.terms, factors, strict=True)
        ]

    def by_member(self, factors: Sequence[Factors]) -> Array:
        """Each member's rate, shape (points, members)."""
        terms = zip(self.terms, factors, strict=True)
        return sum(term.by_member(own, self._label_counts) for ways, own in terms for term in ways)

    def derivatives(self, term: int, factors: Factors, changes: np.ndarray) -> np.ndarray:
        """`TermAtPoints.derivatives`, both ways round."""
        ways = self.terms[term]
        return reduce(add, (way.derivatives(factors, changes, self._label_counts) for way in ways))

    def total(self, factors: Sequence[Factors]) -> np.ndarray:
        """Each point's rate, summed over members."""
        return np.einsum("pm->p", self.by_member(factors))

    def _count_labels(self, labels: Array) -> Array:
        parents = next((ways[0].parents for ways in self.terms if ways[0].parents), None)
        return None if parents is None or labels is None else parents.label_counts(labels)


class TermAtPoints:
    """One term at some points, one way round.

    Two things save work. A pair relation is evaluated only where the pair has a trigger, as most
    have none. And successive points with one key and time, such as a sender with each of its
    receivers, share a kernel.
    """

    def __init__(
        self, spec: TermSpec, tables: Tables, points: Edges, shares: Callable[..., np.ndarray]
    ) -> None:
        self.spec, self.points, relation = spec, points, spec.relation
        self.parents: LabelledParents | None = None
        self._ways = 1 if tables.events.directed else 2
        free = relation.free if relation else ()
        self._shares = shares(free[0], spec.partners) if spec.partners else None
        self._excited, self._place, self._kernel_row = points, None, None
        if relation is None:
            self._kernel_row = tables.cells(points, spec.clock)
        elif spec.labelled:
            triggers = tables.triggers(relation.trigger)
            self.parents = LabelledParents(spec, tables.events, points, triggers)
        else:
            self._counts = tables.lag_counts(self._distinct(tables, relation), spec)
        self._groups = tables.groups(self._excited, spec.groups) if spec.groups else None

    def by_component(self, factors: Factors, label_counts: Array) -> Array:
        """The rates summed over members, shape (points, K)."""
        rates = self._rates(factors, label_counts)
        rates = rates[:, 0] if rates.shape[1] == 1 else namespace(rates).einsum("pmk->pk", rates)
        return self._at_all_points(product(rates, self._shares))

    def by_member(self, factors: Factors, label_counts: Array) -> np.ndarray:
        """The rates summed over components, shape (points, members)."""
        rates = self._rates(factors, label_counts)
        if self._shares is None:
            summed = rates.reshape(-1, rates.shape[2]) @ np.ones(rates.shape[2])
            return self._at_all_points(summed.reshape(rates.shape[:2]))
        return (rates @ self._shares[..., None])[..., 0]

    def by_trigger(self, factors: Factors) -> np.ndarray:
        """What one trigger would add, by its type and lag cell: shape (points, types, cells).

        There is one type, or with `by_type` one for each component.
        """
        levels = self._heights(factors)
        weights = self._weights(factors, *levels.shape[:2])
        if self.spec.by_type:
            added = (weights.transpose(2, 0, 1) @ levels.swapaxes(0, 1)).swapaxes(0, 1)
        else:
            added = np.tensordot(weights, levels)[:, None]
        return self._at_all_points(added)

    def derivatives(self, factors: Factors, changes: np.ndarray, label_counts: Array) -> np.ndarray:
        """How one member's rates move with its log heights, shape (points, directions, K).

        `changes` has shape (directions, K, cells).
        """
        kernels = self._kernels(self._heights(factors) * changes, label_counts)
        return self._at_all_points(kernels * self._weights(factors, 1, changes.shape[1]))

    def lag_counts(self) -> np.ndarray:
        """Each point's triggers in each lag cell, for an excitation without labels."""
        rows = self._kernel_row
        return self._at_all_points(self._counts if rows is None else take(self._counts, rows))

    def _weights(self, factors: Factors, members: int, size: int) -> np.ndarray:
        weights = self._weighted(np.ones((len(self._excited.t), members, size)), factors)
        return weights if self._shares is None else weights * self._shares[:, None]

    def _rates(self, factors: Factors, label_counts: Array) -> Array:
        """Weight × kernel but for the shares, shape (excited points, members, K)."""
        return self._weighted(self._kernels(self._heights(factors), label_counts), factors)

    def _kernels(self, levels: Array, label_counts: Array) -> Array:
        flat = levels.reshape(-1, levels.shape[2]).T
        if self.parents:
            return self.parents.rates_by_label(label_counts, levels)
        if self.spec.relation is None:
            kernels = flat
        elif self.spec.by_type:
            counts = self._counts.astype(float).swapaxes(0, 1)
            kernels = (counts @ levels.transpose(1, 2, 0)).transpose(1, 2, 0)
        else:
            kernels = self._counts.astype(float) @ flat
        kernels = kernels.reshape(-1, *levels.shape[:2])
        return kernels if self._kernel_row is None else take(kernels, self._kernel_row)

    def _weighted(self, values: Array, factors: Factors) -> Array:
        """Values of shape (excited points, members, K) × sender × receiver × pair, in place."""
        rows = *self._excited[:2], self._groups
        for table, row in zip((factors.sender, factors.receiver, factors.pair), rows, strict=True):
            if table is not None:
                values *= take(table.reshape(-1, *values.shape[1:]), row)
        return values

    def _heights(self, factors: Factors) -> Array:
        """Shape (members, K, cells). An undirected pair's rate is the mean of its two ways."""
        levels = heights(self.spec, factors) / self._ways
        return levels.reshape(-1, self.spec.components, levels.shape[1])

    def _distinct(self, tables: Tables, relation: Relation) -> Edges:
        """The points whose lags must be counted. It notes where the others find their values."""
        points = self.points
        key = points.key(relation.target, tables.events.num_nodes)
        if not relation.free:
            is_excited = np.less(*tables.triggers(relation.trigger).before(key, points.t))
            self._excited = points.at(np.flatnonzero(is_excited))
            self._place = np.cumsum(is_excited) * is_excited
            return self._excited
        is_new = np.append(True, (key[1:] != key[:-1]) | (points.t[1:] != points.t[:-1]))
        if 2 * np.count_nonzero(is_new) > len(key):
            return points
        self._kernel_row = np.cumsum(is_new) - 1
        return points.at(np.flatnonzero(is_new))

    def _at_all_points(self, values: Array) -> Array:
        if self._place is None:
            return values
        xp = namespace(values)
        zeros = xp.zeros((1, *values.shape[1:]), values.dtype)
        return take(xp.concatenate([zeros, values]), self._place)
