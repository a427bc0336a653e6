"""Intervals against sets of whole numbers, each of which stands for the unit interval after it."""

import numpy as np
import pytest

from contim_ppl.data.intervals import Intervals

OWNERS, LENGTH = 4, 20


def cells(intervals, owner):
    rows = zip(*intervals, strict=True)
    return [t for own, low, high in rows if own == owner for t in range(int(low), int(high))]


@pytest.mark.parametrize("size", range(0, 24, 2))
def test_every_operation_agrees_with_sets(size):
    rng = np.random.default_rng(size)
    low = rng.integers(LENGTH, size=size) * 1.0
    given = rng.integers(OWNERS, size=size), low, low + rng.integers(1, 5, size)
    intervals, sets = Intervals.union(*given), [set(cells(given, k)) for k in range(OWNERS)]
    everyone, (first, last) = np.arange(OWNERS), np.sort(rng.integers(LENGTH, size=(2, OWNERS)), 0)
    whole, inside = intervals.intersect(everyone, first, last)
    outside = intervals.complement(first * 1.0, last * 1.0)
    np.testing.assert_array_equal(whole, inside.owner)
    for owner, own in enumerate(sets):
        window = set(range(first[owner], last[owner]))
        assert cells(intervals, owner) == sorted(own)
        assert cells(inside, owner) == sorted(window & own)
        assert cells(outside, owner) == sorted(window - own)
        found = intervals.contains(owner, np.arange(LENGTH) + 0.5)
        assert found.tolist() == [t in own for t in range(LENGTH)]
        found = intervals.coincide(np.full(OWNERS, owner), everyone)
        assert found.tolist() == [bool(own & other) for other in sets]
    assert not intervals.contains(intervals.owner, np.stack(intervals[1:])).any()
