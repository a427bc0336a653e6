"""Who can interact when: the sides of the network, presence, and periods with no recording."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from contim_ppl.building.relations import Edges, End, bisect_left
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.intervals import Intervals
from contim_ppl.support.compiling import inner_in_place


class Presence(NamedTuple):
    """A risk set for compiled code. Owner n has the closed intervals `starts[n]:starts[n + 1]`.

    Owner 0 is the recording, and the nodes follow if any joins or leaves. `able` says who can be at
    each end, shape (2, N).
    """

    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    able: np.ndarray
    t_start: float
    t_end: float
    directed: bool


class RiskSet:
    """The pairs at risk over the window of some events.

    Attributes:
        able: For each end, which nodes can be there.
        join: Each node's first arrival, clipped to the window. `leave` is its last departure.
        changes: Whether any node joins or leaves within the window, or misses it.
        epochs: Times from the window's start to its end between which nobody joins or leaves.
    """

    def __init__(self, events: EdgeEvents) -> None:
        self.events, self.has_presence = events, events.has_presence
        self.able: dict[End, np.ndarray] = {"sender": events.can_send}
        self.able["receiver"] = events.can_receive
        window = events.t_start, events.t_end
        self.join, self.leave = np.clip(events.t_join, *window), np.clip(events.t_leave, *window)
        is_away = (events.t_back > window[0]) & (events.t_away < window[1])
        is_partial = (self.join > window[0]) | (self.leave < window[1])
        self.changes = bool(is_partial.any() or is_away.any())
        inner = np.unique(self.stays[1:]) if self.changes else np.empty(0)
        inner = inner[(inner > window[0]) & (inner < window[1])]
        self.epochs = np.concatenate([window[:1], inner, window[1:]])

    @cached_property
    def stays(self) -> Intervals:
        """The parts of the window in which each node is there."""
        stays = self.events.absences.complement(self.join, self.leave)
        return stays.at(stays.low < stays.high)

    @cached_property
    def periods(self) -> np.ndarray:
        """The stretches of the window with a recording and a pair at risk, shape (P, 2)."""
        events = self.events
        cuts = np.union1d(self.epochs, np.clip(events.t_gaps, events.t_start, events.t_end))
        middle = (cuts[1:] + cuts[:-1]) / 2
        fewest = 1 if events.bipartite else 2
        enough = np.minimum(*(self.count(end, middle) for end in self.able)) >= fewest
        turns = np.diff(np.concatenate([[0], enough & ~self.in_gap(middle), [0]]))
        periods = np.column_stack([cuts[turns > 0], cuts[turns < 0]])
        return periods if len(periods) else np.full((1, 2), events.t_start)

    @cached_property
    def scored(self) -> np.ndarray:
        """Rows of the events that the likelihood is about."""
        rows = np.arange(self.events.num_history, len(self.events.t))
        return rows[~self.in_gap(self.events.t[rows])]

    @cached_property
    def history(self) -> np.ndarray:
        """Rows of the other events, which only excite."""
        return np.delete(np.arange(len(self.events.t)), self.scored)

    @cached_property
    def presence(self) -> Presence:
        """The periods, and the nodes' stays inside the window and outside it."""
        events, starts, spans = self.events, np.array([0, len(self.periods)]), self.periods
        if self.has_presence:
            owner, *stays = events.absences.complement(events.t_join, events.t_leave)
            starts = np.append(0, starts[1] + np.searchsorted(owner, range(events.num_nodes + 1)))
            spans = np.vstack([spans, np.column_stack(stays)])
        able, (low, high) = np.array(list(self.able.values())), spans.T.copy()
        return Presence(starts, low, high, able, events.t_start, events.t_end, events.directed)

    @property
    def duration(self) -> float:
        """Total length of the periods."""
        return float(np.diff(self.periods).sum())

    def in_gap(self, t: np.ndarray) -> np.ndarray:
        """Whether each time is strictly inside a period with no recording."""
        gaps = self.events.t_gaps
        return np.searchsorted(gaps[:, 0], t) > np.searchsorted(gaps[:, 1], t, "right")

    def present(self, end: End, node: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Whether each node can be at this end of an event at time t."""
        return self.able[end][node] & (not self.has_presence or self.events.is_present(node, t))

    def count(self, end: End, t: np.ndarray) -> np.ndarray:
        """How many nodes can be at this end of an event at each time."""
        joins, leaves = self._sorted_presence[end]
        return np.searchsorted(joins, t, "right") - np.searchsorted(leaves, t)

    def allows(self, edges: Edges) -> np.ndarray:
        """Whether each event could be recorded, the window's bounds aside."""
        i, j, t = edges
        are_there = self.present("sender", i, t) & self.present("receiver", j, t)
        return are_there & (i != j) & ~self.in_gap(t)

    def can_meet(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Whether two different nodes are both there for some of the window. They broadcast."""
        if not self.changes:
            return (i != j) & (self.events.t_start < self.events.t_end)
        i, j = np.broadcast_arrays(i, j)
        t = np.maximum(self.join[i], self.join[j])
        can = np.asarray((i != j) & (t < np.minimum(self.leave[i], self.leave[j])))
        if len(returning := self.events.absent_node):
            asked = can & (np.isin(i, returning) | np.isin(j, returning))
            can[asked] = self.stays.coincide(i[asked], j[asked])
        return can

    @cached_property
    def _sorted_presence(self) -> dict[End, tuple[np.ndarray, np.ndarray]]:
        events, times = self.events, {}
        for end, able in self.able.items():
            _, away, back = events.absences.at(able[events.absent_node])
            joins, leaves = np.r_[events.t_join[able], back], np.r_[events.t_leave[able], away]
            times[end] = np.sort(joins), np.sort(leaves)
        return times


@inner_in_place
def is_within(presence: Presence, owner: int, t: float) -> bool:
    """Whether one of an owner's intervals holds t."""
    stop = presence.starts[owner + 1]
    row = bisect_left(presence.high, presence.starts[owner], stop, t)
    return row < stop and presence.low[row] <= t


@inner_in_place
def is_at_risk(presence: Presence, end: int, node: int, t: float) -> bool:
    """`RiskSet.present` for one node, at the sender's end 0 or the receiver's end 1."""
    is_constant = len(presence.starts) == 2
    return presence.able[end, node] and (is_constant or is_within(presence, node + 1, t))
