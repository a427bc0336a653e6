"""Stops runaway conversations in a forecast.

Fitted to real networks, a linear model often lets a few nodes or pairs cause over one event per
event at busy hours. Simulated freely they grow without bound, which no real node does.
"""

import numpy as np

from contim_ppl.building.relations import Edges
from contim_ppl.data.edges import EdgeEvents

_LONG_CASCADE = 20  # events, below which a cascade is never stopped
_LOWEST_LIMIT = 50
_LATEST_EVENTS = 200_000
_FEWEST_WINDOWS = 4  # a shorter past holds no fair record, so its pace is stretched


def node_limits(past: EdgeEvents, length: float, num_nodes: int) -> np.ndarray:
    """Each node's record: the most events that it took part in within any stretch this long."""
    edges = Edges.of(past).at(slice(-_LATEST_EVENTS, None))
    points = np.sort(np.append(edges.sender, edges.receiver) + 1j * np.tile(edges.t, 2))
    within = np.searchsorted(points, points + 1j * length, "right") - np.arange(len(points))
    records = np.zeros(num_nodes)
    np.maximum.at(records, points.real.astype(int), within)
    span = np.ptp(edges.t) if len(edges.t) else 0.0
    return np.maximum(records * max(_FEWEST_WINDOWS * length / (span or np.inf), 1), _LOWEST_LIMIT)


class Brake:
    """Counts each node's events in each future, and stops long cascades at nodes past a limit."""

    def __init__(self, limits: np.ndarray, num_roots: int, num_draws: int) -> None:
        self._limits, self._sizes = limits, np.zeros(num_roots, np.int64)
        # The (future, node) met so far as sorted keys, and then one above all keys.
        self._keys, self._counts = np.array([num_draws * len(limits)]), np.zeros(1, np.int64)

    def stops(self, edges: Edges, root: np.ndarray, draw: np.ndarray) -> np.ndarray:
        """Count one generation, and say which of its events are to have no offspring."""
        np.add.at(self._sizes, root, 1)
        node = np.append(edges.sender, edges.receiver)
        keys, place = np.unique(np.tile(draw, 2) * len(self._limits) + node, return_inverse=True)
        slot = np.searchsorted(self._keys, keys)
        if (is_new := self._keys[slot] != keys).any():
            self._keys = np.insert(self._keys, slot[is_new], keys[is_new])
            self._counts = np.insert(self._counts, slot[is_new], 0)
            slot += np.cumsum(is_new) - is_new
        self._counts[slot] += np.bincount(place, minlength=len(slot))
        is_over = self._counts[slot[place]] > self._limits[node]
        return (self._sizes[root] > _LONG_CASCADE) & is_over.reshape(2, -1).any(axis=0)
