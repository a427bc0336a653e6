"""Clusters the epochs of a window by who is there, with bisecting k-means."""

import numpy as np

from contim_ppl.building.risk import RiskSet

_ROUNDING = 1e-9
_LLOYD_STEPS = 8


def alike_epochs(risk: RiskSet, length: np.ndarray, most: int) -> list[np.ndarray]:
    """Masks that share out the epochs of positive `length`.

    If there are at most `most` different sets of nodes, each mask has exactly one of them.
    """
    attendance = _Attendance(risk, length)
    parts = [(length > 0, attendance.variation(length > 0))]
    while len(parts) < most and parts[-1][1].any():
        part, variation = parts.pop()
        halves = attendance.bisect(part, int(variation.argmax()))
        parts += [(half, attendance.variation(half)) for half in halves]
        parts.sort(key=lambda entry: entry[1].sum())
    return [part for part, _ in parts]


class _Attendance:
    """The 0/1 table of nodes by epochs, which is only ever multiplied and never listed."""

    def __init__(self, risk: RiskSet, length: np.ndarray) -> None:
        self._length, self._node, self._size = length, risk.stays.owner, risk.events.num_nodes
        self._first, self._stop = np.searchsorted(risk.epochs, risk.stays[1:])

    def variation(self, part: np.ndarray) -> np.ndarray:
        """Each node's variance of presence over some epochs, times their length."""
        share = self._share(part)
        varies = np.minimum(share, 1 - share) > _ROUNDING
        return self._length[part].sum() * share * (1 - share) * varies

    def bisect(self, part: np.ndarray, node: int) -> tuple[np.ndarray, np.ndarray]:
        """Two clusters by Lloyd's algorithm, from those with and without a node that varies."""
        half = part & (self._totals(1.0 * (np.arange(self._size) == node)) > 0.5)
        for _ in range(_LLOYD_STEPS):
            one, other = self._share(half), self._share(part & ~half)
            lead = self._totals(one - other) - (one @ one - other @ other) / 2
            half = part & np.where(abs(lead) > _ROUNDING, lead > 0, half)
        return half, part & ~half

    def _share(self, part: np.ndarray) -> np.ndarray:
        """For how much of some epochs each node is there."""
        running = np.append(0, np.cumsum(self._length * part))
        own = running[self._stop] - running[self._first]
        return np.bincount(self._node, own, self._size) / running[-1]

    def _totals(self, weights: np.ndarray) -> np.ndarray:
        """The sum of the weights of those who are there, in each epoch."""
        own, size = weights[self._node], len(self._length) + 1
        change = np.bincount(self._first, own, size) - np.bincount(self._stop, own, size)
        return np.cumsum(change[:-1])
