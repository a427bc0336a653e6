"""Relations say which earlier events can trigger an event from i to j."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from contim_ppl.building.clocks import Clock
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.support.arrays import stable_order
from contim_ppl.support.compiling import compiled_in_place, inner_in_place

End = Literal["sender", "receiver"]
PAIR: tuple[End, ...] = ("sender", "receiver")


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
        return tuple(end for end in PAIR if end not in self.target)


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


class Triggers:
    """Triggers sorted by key and time, so that a point's possible parents are one run of them.

    Attributes:
        order: The triggers' original rows, in sorted order.
        t: Their times, in that order.
    """

    def __init__(self, key: np.ndarray, t: np.ndarray) -> None:
        self.order = stable_order(key)
        self.t, key = t[self.order], key[self.order].astype(np.int64, copy=False)
        most = np.iinfo(np.uint16).max
        spans = (self.t[most:] - self.t[:-most])[key[most:] == key[:-most]]
        self._shortest_overflow = spans.min(initial=np.inf)
        # A guide table over the keys' leading bits. Small keys, such as nodes, have a slot each.
        shift = max(int(key.max(initial=0)).bit_length() - len(key).bit_length(), 0)
        starts = np.append(0, np.cumsum(np.bincount(key >> shift)))
        self._index = starts, shift, key if shift else key[:0].copy(), self.t

    @classmethod
    def of(cls, events: EdgeEvents, ends: tuple[End, ...]) -> "Triggers":
        """The events `as_triggers`, keyed by the nodes at some ends."""
        edges = Edges.of(events).as_triggers(events.directed)
        return cls(edges.key(ends, events.num_nodes), edges.t)

    def before(self, key: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The run of triggers with each key that are strictly earlier than each time."""
        first, stop = np.empty((2, len(t)), np.int64)
        _find_runs(self._index, np.array(key, np.int64), np.array(t, float), first, stop)
        return first, stop

    def lag_counts(self, key: np.ndarray, t: np.ndarray, clock: Clock) -> np.ndarray:
        """Each point's triggers in each lag cell, shape (points, cells)."""
        # The type rests on all triggers, so that every shard of the points agrees on it.
        can_overflow = self._shortest_overflow <= np.diff(clock.edges).max()
        counts = np.zeros((len(t), clock.size), np.uint32 if can_overflow else np.uint16)
        _count_lags(self.t, *self.before(key, t), np.array(t, float), clock.edges, counts)
        return counts

    def runs(self, key: np.ndarray, t: np.ndarray, clock: Clock) -> tuple[np.ndarray, ...]:
        """(point, cell, first, stop) of the lag cells that hold parents, `order[first:stop]`."""
        counts = self.lag_counts(key, t, clock)
        point, cell = np.nonzero(counts)
        size = counts[point, cell].astype(np.int64)
        earlier = np.cumsum(total := counts.sum(axis=1, dtype=np.int64)) - total
        stop = (self.before(key, t)[1] + earlier)[point] - np.cumsum(size) + size
        return point, cell, stop - size, stop


@inner_in_place
def bisect_left(times: np.ndarray, first: int, stop: int, t: float) -> int:
    """The first place from `first` whose time is not before t; at most `stop`."""
    size = stop - first
    while size > 0:
        half = size >> 1
        first += (size - half) * (times[first + half] < t)  # no branch to mispredict
        size = half
    return first


@compiled_in_place
def _find_runs(
    index: tuple, key: np.ndarray, t: np.ndarray, first: np.ndarray, stop: np.ndarray
) -> None:
    starts, shift, keys, times = index
    for point in range(len(t)):
        slot, last = key[point] >> shift, len(starts) - 1
        low, high = starts[min(slot, last)], starts[min(slot + 1, last)]
        if shift:
            low = bisect_left(keys, low, high, key[point])
            high = bisect_left(keys, low, high, key[point] + 1)
        first[point], stop[point] = low, bisect_left(times, low, high, t[point])


@compiled_in_place
def _count_lags(
    times: np.ndarray,
    first: np.ndarray,
    stop: np.ndarray,
    t: np.ndarray,
    edges: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Step back through each run by exponential search, at a cost of log(count) for each cell."""
    for point in range(len(t)):
        oldest, place = first[point], stop[point]
        for cell in range(len(edges) - 1):
            if place == oldest:
                break
            earliest, step = t[point] - edges[cell + 1], 1
            if t[point] - times[place - 1] <= edges[cell + 1]:
                while place - step > oldest and times[place - step] >= earliest:
                    step *= 4
                start = bisect_left(times, max(place - step, oldest), place - 1, earliest)
                counts[point, cell], place = place - start, start
