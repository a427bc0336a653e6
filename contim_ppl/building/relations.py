"""Relations say which earlier events can trigger an event from i to j."""

import dataclasses
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from contim_ppl.building.clocks import Clock
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.support.arrays import stable_order

End = Literal["sender", "receiver"]


@dataclasses.dataclass(frozen=True)
class Relation:
    """A trigger excites the pairs whose `target` ends are the nodes at its own `trigger` ends.

    Attributes:
        name: The default name of a term with this relation.
        trigger: Ends of the earlier event: none, one, or ("sender", "receiver").
        target: The matching ends of the excited pair.
        by_sender: Component k counts only the triggers that node k sent.
    """

    name: str
    trigger: tuple[End, ...]
    target: tuple[End, ...]
    by_sender: bool = False

    def __post_init__(self) -> None:
        keys = [(), ("sender",), ("receiver",), ("sender", "receiver")]
        ends = set(self.target).intersection(keys[-1])
        if self.trigger not in keys or not len(ends) == len(self.target) == len(self.trigger):
            raise ValueError(
                f"Relation {self.name!r} needs a trigger out of {keys}, and as many target ends."
            )

    @property
    def free(self) -> tuple[End, ...]:
        """The ends of the excited pair that the trigger leaves open."""
        ends: tuple[End, ...] = ("sender", "receiver")
        return tuple(end for end in ends if end not in self.target)


REPLY = Relation("reply", ("sender", "receiver"), ("receiver", "sender"))
REPEAT = Relation("repeat", ("sender", "receiver"), ("sender", "receiver"))
SENDER_SENT = Relation("sender_sent", ("sender",), ("sender",))
SENDER_RECEIVED = Relation("sender_received", ("receiver",), ("sender",))
RECEIVER_SENT = Relation("receiver_sent", ("sender",), ("receiver",))
RECEIVER_RECEIVED = Relation("receiver_received", ("receiver",), ("receiver",))
NETWORK = Relation("network", (), ())


def possible_in(events: EdgeEvents) -> list[Relation]:
    """Those of the six pair and node relations that can occur, and differ, in this network."""
    if not events.directed:
        return [REPEAT, SENDER_SENT]
    if events.bipartite:
        return [REPEAT, SENDER_SENT, RECEIVER_RECEIVED]
    return [REPLY, REPEAT, SENDER_SENT, SENDER_RECEIVED, RECEIVER_SENT, RECEIVER_RECEIVED]


class Edges(NamedTuple):
    """Node indices and model times of events, or of points at which a rate is wanted."""

    sender: np.ndarray
    receiver: np.ndarray
    t: np.ndarray

    @classmethod
    def of(cls, events: EdgeEvents) -> "Edges":
        """All stored events, history included."""
        return cls(events.source, events.target, events.t)

    def at(self, rows: np.ndarray | slice) -> "Edges":
        """Some of the rows."""
        return Edges(self.sender[rows], self.receiver[rows], self.t[rows])

    def flipped(self) -> "Edges":
        """The same with the ends swapped."""
        return Edges(self.receiver, self.sender, self.t)

    def as_triggers(self, directed: bool) -> "Edges":
        """Themselves; or if undirected, each both ways round, at rows 2m and 2m + 1."""
        if directed:
            return self
        return Edges(*(np.column_stack(x).ravel() for x in zip(self, self.flipped(), strict=True)))

    def key(self, ends: tuple[End, ...], num_nodes: int) -> np.ndarray:
        """One integer for the nodes at these ends."""
        key = np.zeros(len(self.t), np.int64)
        for end in ends:
            key = key * num_nodes + getattr(self, end)
        return key


class ParentRuns(NamedTuple):
    """Point `query` has the parents `Triggers.order[first:stop]` in lag cell `cell`."""

    query: np.ndarray
    cell: np.ndarray
    first: np.ndarray
    stop: np.ndarray


class Triggers:
    """Triggers sorted by key and time, so that a point's possible parents are one run of them.

    Attributes:
        order: The triggers' original rows, in sorted order.
    """

    def __init__(self, key: np.ndarray, t: np.ndarray) -> None:
        self.order = stable_order(key)
        # NumPy orders complex numbers by real part first, so one search finds key and time.
        self._keys, self._t = key[self.order], t[self.order]
        self._sorted = self._keys + 1j * self._t

    def before(self, key: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The run of triggers with each key that are strictly earlier than each time."""
        order = stable_order(key)  # searches in order are several times faster
        first, stop = np.empty((2, len(key)), np.int64)
        first[order] = np.searchsorted(self._keys, key[order])
        stop[order] = np.searchsorted(self._sorted, key[order] + 1j * t[order])
        return first, stop

    def most_within(self, lag: float) -> int:
        """The most triggers with one key in any stretch of this length."""
        stop = np.searchsorted(self._sorted, self._sorted + 1j * lag, "right")
        return int((stop - np.arange(len(stop))).max(initial=0))

    def runs(self, key: np.ndarray, t: np.ndarray, clock: Clock) -> Iterator[ParentRuns]:
        """Each point's non-empty lag cells: first all the nearest, then all the next, and so on.

        The work is one search per non-empty cell, however many parents the cell holds.
        """
        first, stop = self.before(key, t)
        query = np.flatnonzero(stop > first)
        query = query[stable_order(stop[query])]
        first, stop, point = first[query], stop[query], key[query] + 1j * t[query]
        reach = np.append(clock.edges[1:], np.inf)
        while len(query):
            cell = np.searchsorted(clock.edges[1:], point.imag - self._t[stop - 1])
            if (beyond := cell == clock.size).any():
                query, first, stop, point, cell = (
                    x[~beyond] for x in (query, first, stop, point, cell)
                )
            # Many a cell holds one trigger, and then there is nothing to search for.
            start, oldest = stop - 1, point - 1j * reach[cell]
            has_more = np.flatnonzero((start > first) & (self._t[start - 1] >= oldest.imag))
            start[has_more] = np.searchsorted(self._sorted, oldest[has_more])
            yield ParentRuns(query, cell, start, stop)
            more = np.flatnonzero(start > first)
            query, first, stop, point = query[more], first[more], start[more], point[more]


def parent_runs(
    events: EdgeEvents, relation: Relation, clock: Clock, points: Edges
) -> tuple[ParentRuns, np.ndarray]:
    """All runs of possible parents, sorted by point, and the event row that each position is."""
    edges, size = Edges.of(events).as_triggers(events.directed), events.num_nodes
    triggers = Triggers(edges.key(relation.trigger, size), edges.t)
    nothing = ParentRuns(*np.empty((4, 0), np.int64))
    rounds = [nothing, *triggers.runs(points.key(relation.target, size), points.t, clock)]
    runs = ParentRuns(*map(np.concatenate, zip(*rounds, strict=True)))
    order = stable_order(runs.query)
    rows = triggers.order if events.directed else triggers.order // 2
    return ParentRuns(*(column[order] for column in runs)), rows
