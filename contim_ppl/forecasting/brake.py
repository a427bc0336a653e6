"""Stops runaway conversations in a forecast.

Fitted to real networks, a linear model often lets a few nodes or pairs cause over one event per
event at busy hours. Simulated freely they grow without bound, which no real node does.
"""

import numpy as np

from contim_ppl.building.relations import Edges, Triggers
from contim_ppl.data.edges import EdgeEvents

_LONG_CASCADE = 20  # events, below which a cascade is never stopped
_LOWEST_LIMIT = 50
_LATEST_EVENTS = 200_000
_FEWEST_WINDOWS = 4  # a shorter past holds no fair record, so its pace is stretched


def node_limits(past: EdgeEvents, length: float, num_nodes: int) -> np.ndarray:
    """Each node's record: the most events that it took part in within any stretch this long."""
    edges = Edges.of(past).at(slice(-_LATEST_EVENTS, None)).as_triggers(directed=False)
    triggers = Triggers(edges.sender, edges.t)
    node, records = edges.sender[triggers.order], np.zeros(num_nodes, np.int64)
    stop = triggers.before(node, np.nextafter(triggers.t + length, np.inf))[1]
    np.maximum.at(records, node, stop - np.arange(len(stop)))
    span = np.ptp(edges.t) if len(edges.t) else 0.0
    return np.maximum(records * max(_FEWEST_WINDOWS * length / (span or np.inf), 1), _LOWEST_LIMIT)


class Brake:
    """Counts each node's events in each future, and stops long cascades at nodes past a limit."""

    def __init__(self, limits: np.ndarray, num_roots: int, num_draws: int) -> None:
        self._limits, self._sizes = limits, np.zeros(num_roots, np.int64)
        self._counts = np.zeros(num_draws * len(limits), np.int32)

    def stops(self, edges: Edges, root: np.ndarray, draw: np.ndarray) -> np.ndarray:
        """Count one generation, and say which of its events are to have no offspring."""
        np.add.at(self._sizes, root, 1)
        node = np.append(edges.sender, edges.receiver)
        place = np.tile(draw, 2) * len(self._limits) + node
        np.add.at(self._counts, place, np.int32(1))
        is_over = self._counts[place] > self._limits[node]
        return (self._sizes[root] > _LONG_CASCADE) & is_over.reshape(2, -1).any(axis=0)
