"""Intervals of time that belong to many owners: nodes' stays and absences, realizations' gaps."""

from typing import Any, NamedTuple

import numpy as np

from contim_ppl.support.arrays import ranges


class Intervals(NamedTuple):
    """Sorted by owner and then by time. Those of one owner may touch, but do not overlap.

    Attributes:
        owner: The index of each interval's node or realization.
        low: Where each begins, in model time. `high` is where it ends.
    """

    owner: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def union(cls, owner: np.ndarray, low: np.ndarray, high: np.ndarray) -> "Intervals":
        """From intervals in any order, with those that overlap merged."""
        # An interval of the union opens where all the earlier ones have closed.
        opens, closes = np.sort(_keys(owner, low)), np.sort(_keys(owner, high))
        is_first = np.ones(len(opens), bool)
        is_first[1:] = opens[1:] >= closes[:-1]
        first, last = opens[is_first], closes[np.roll(is_first, -1)]
        return cls(first.real.astype(np.int32), first.imag.copy(), last.imag.copy())

    def at(self, rows: Any) -> "Intervals":
        """Some of them."""
        return Intervals(*(column[rows] for column in self))

    def next_after(self, owner: Any, t: Any) -> np.ndarray:
        """The row of the owner's first interval that ends after t, or else the row past them."""
        return np.searchsorted(_keys(self.owner, self.high), _keys(owner, t), "right")

    def begun_before(self, owner: Any, t: Any) -> np.ndarray:
        """The row past the owner's last interval that begins before t."""
        return np.searchsorted(_keys(self.owner, self.low), _keys(owner, t))

    def contains(self, owner: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Whether each time is strictly inside an interval of its owner. The two broadcast."""
        owner, t = np.broadcast_arrays(owner, t)
        is_inside = np.zeros(owner.shape, bool)
        if len(self.owner):
            asked = np.isin(owner, self.owner)
            points = owner[asked], t[asked]
            is_inside[asked] = self.next_after(*points) < self.begun_before(*points)
        return is_inside

    def num_overlaps(self, owner: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """How many of its owner's intervals each (low, high) overlaps."""
        return np.maximum(self.begun_before(owner, high) - self.next_after(owner, low), 0)

    def intersect(
        self, owner: Any, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, "Intervals"]:
        """The parts of each (low, high) in its owner's intervals, and which one each is part of."""
        count = self.num_overlaps(owner, low, high)
        whole = np.repeat(np.arange(len(count)), count)
        own = self.at(ranges(self.next_after(owner, low), count))
        bounds = np.maximum(own.low, low[whole]), np.minimum(own.high, high[whole])
        return whole, Intervals(own.owner, *bounds)

    def coincide(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether some interval of each `first` owner overlaps one of its `second`."""
        found, t = np.zeros(len(first), bool), np.full(len(first), -np.inf)
        pending, owner = np.arange(len(first)), np.r_[self.owner, -1]
        while len(pending):
            owners = np.stack([first[pending], second[pending]])
            rows = self.next_after(owners, t)
            has_more = (owner[rows] == owners).all(axis=0)
            pending, rows = pending[has_more], rows[:, has_more]
            t = self.low[rows].max(axis=0)  # no overlap begins earlier
            found[pending] = overlaps = t < self.high[rows].min(axis=0)
            pending, t = pending[~overlaps], t[~overlaps]
        return found

    def complement(self, first: np.ndarray, last: np.ndarray) -> "Intervals":
        """What they leave of [first[k], last[k]] for each owner k, parts of no length included."""
        everyone = np.arange(len(first), dtype=np.int32)
        holes = self.intersect(everyone, first, last)[1]
        before, after = (np.searchsorted(holes.owner, k) for k in (everyone, everyone + 1))
        return Intervals(
            np.insert(holes.owner, before, everyone),
            np.insert(holes.high, before, first),
            np.insert(holes.low, after, last),
        )


def merged(periods: np.ndarray) -> np.ndarray:
    """Periods of shape (n, 2) that have no owner, sorted and with those that overlap merged."""
    return np.column_stack(Intervals.union(np.zeros(len(periods)), *periods.T)[1:])


def _keys(owner: Any, t: Any) -> np.ndarray:
    """Pairs as complex numbers, which NumPy sorts and searches by real and then imaginary part."""
    keys = np.empty(np.broadcast(owner, t).shape, complex)
    keys.real, keys.imag = owner, t
    return keys
