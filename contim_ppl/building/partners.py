"""Partner rules: how a triggered node picks the other end of its event.

A rule gives shares that sum to one over the partners at risk, from earlier events alone. So it
moves a node's rate between pairs and leaves the integral of the rate as it was.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import sparse

from contim_ppl.building.relations import Edges, End, bisect_left
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.support.arrays import ranges, stable_order
from contim_ppl.support.compiling import compiled_in_place, inner

_NOBODY = -1
_MOST_CANDIDATES = 4096
_KINDS = "recent", "shared", "active", "anyone"
_SHARED, _ACTIVE = 1, 2


@dataclasses.dataclass(frozen=True)
class Partners:
    """A rule. Build one with `recent`, `shared`, `active` or `anyone`."""

    kind: Literal["recent", "shared", "active", "anyone"]
    size: int = 0

    def __post_init__(self) -> None:
        if self.kind != "anyone" and not (self.size > 0 and self.width <= _MOST_CANDIDATES):
            raise ValueError(
                f"A partner rule takes 1 to {_MOST_CANDIDATES} candidates; "
                f"{self.kind}({self.size}) does not. Choose another size."
            )

    def __str__(self) -> str:
        return f"{self.kind} {self.size}" if self.size else self.kind

    @property
    def width(self) -> int:
        """The most candidates that the rule lists."""
        return self.size**2 if self.kind == "shared" else self.size


def recent(size: int) -> Partners:
    """The other end of one of the node's last `size` events, sent or received."""
    return Partners("recent", size)


def shared(size: int) -> Partners:
    """One of the last `size` contacts of one of the node's last `size` contacts."""
    return Partners("shared", size)


def active(size: int) -> Partners:
    """One of the last `size` nodes to take part in any event."""
    return Partners("active", size)


def anyone() -> Partners:
    """Any node at risk."""
    return Partners("anyone")


def usual(events: EdgeEvents) -> list[Partners]:
    """Rules from the very recent to the indifferent. A bipartite network has no shared partners."""
    rules = [recent(2), recent(16), recent(256), active(16), active(256), anyone()]
    return rules if events.bipartite else [*rules, shared(12)]


def _listings(edges: Edges, num_nodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Owner of the list, partner and time, four times for each event, in the events' order."""
    owner, partner = np.full((2, len(edges.t), 4), num_nodes, np.int32)
    owner[:, 0] = partner[:, 1] = partner[:, 3] = edges.sender
    owner[:, 1] = partner[:, 0] = partner[:, 2] = edges.receiver
    return owner.ravel(), partner.ravel(), edges.t.repeat(4)


class ContactIndex:
    """Each node's partners in time order. The list of node N holds everybody's.

    Attributes:
        lists: (starts, times, partners). Node n's rows are `starts[n]` to `starts[n + 1]`.
    """

    def __init__(self, edges: Edges, num_nodes: int) -> None:
        owner, partner, t = _listings(edges, num_nodes)
        order = stable_order(owner)
        starts = np.searchsorted(owner[order], np.arange(num_nodes + 2))
        self.lists = starts, t[order], partner[order]

    def latest(self, t: float, size: int) -> sparse.csr_array:
        """[node, partner]: how often each is among the `size` last before t. Row N is everybody."""
        starts, times, partners = self.lists
        earlier = np.diff(np.append(0, np.cumsum(times < t))[starts])
        kept = np.minimum(earlier, size)
        listed = partners[ranges(starts[:-1] + earlier - kept, kept)]
        owner = np.repeat(np.arange(len(kept), dtype=np.int32), kept)
        return sparse.csr_array((np.ones(len(owner)), (owner, listed)), (len(kept), len(kept) - 1))


def shares(
    rules: Sequence[Partners], contacts: ContactIndex, risk: RiskSet, end: End, points: Edges
) -> np.ndarray:
    """The probability that the node at the other end picks the node at `end`: (points, rules).

    A rule's *candidates* are the entries of its lists that are at risk, but for the picker itself.
    Each is equally likely; and if there is none, every node at risk is.
    """
    events, t = risk.events, np.array(points.t, float)
    node, picked = np.array(points[:2] if end == "receiver" else points[1::-1], np.int32)
    others = risk.count(end, t) - risk.able[end][node]
    result = np.repeat(1 / np.maximum(others, 1)[:, None], len(rules), axis=1)
    join = np.empty(0)  # which says that everybody can be picked at any time
    if events.bipartite or risk.has_presence:
        join = np.where(risk.able[end], events.t_join, np.inf)
        picked[~risk.present(end, picked, t)] = _NOBODY
    picked[picked == node] = _NOBODY
    absences = np.searchsorted(events.absent_node, np.arange(len(join) + 1))
    presence = join, events.t_leave.copy(), absences, events.t_away.copy(), events.t_back.copy()
    kinds = np.array([_KINDS.index(rule.kind) for rule in rules])
    sizes = np.array([rule.size for rule in rules], np.int64)
    stops = contacts.lists[0][:-1].copy()
    _count_candidates(contacts.lists, presence, kinds, sizes, node, picked, t, stops, result)
    return result


@compiled_in_place
def _count_candidates(
    lists: tuple,
    presence: tuple,
    kinds: np.ndarray,
    sizes: np.ndarray,
    node: np.ndarray,
    picked: np.ndarray,
    t: np.ndarray,
    stops: np.ndarray,
    result: np.ndarray,
) -> None:
    """`stops` remembers where each list was last cut, which is often where it is cut next."""
    starts, times, partners = lists
    for point in range(len(t)):
        who, whom, when = node[point], picked[point], t[point]
        for rule in range(len(kinds)):
            kind, size, hits, total = kinds[rule], sizes[rule], 0, 0
            owner = len(stops) - 1 if kind == _ACTIVE else who
            stop = _cut(starts, times, stops, owner, when)
            first = max(starts[owner], stop - size)
            # The picked node is counted first. If it is not listed, one candidate settles it.
            for is_total in range(2):
                # One list is read; or for shared contacts, the list of each node on it.
                for via in range(first, stop if kind == _SHARED else first + 1):
                    low, high = first, stop
                    if kind == _SHARED:
                        high = _cut(starts, times, stops, partners[via], when)
                        low = max(starts[partners[via]], high - size)
                    if not is_total:
                        hits += _occurrences(partners, low, high, whom)
                    elif hits and not len(presence[0]):
                        total += high - low - _occurrences(partners, low, high, who)
                    else:
                        while low < high and (hits or not total):
                            other, low = partners[low], low + 1
                            total += other != who and not _is_absent(presence, other, when)
                        if total and not hits:
                            break
            if total:
                result[point, rule] = hits / total


@inner
def _cut(starts: np.ndarray, times: np.ndarray, stops: np.ndarray, owner: int, t: float) -> int:
    """Where the part of a list that is strictly before t stops."""
    first, stop, end = starts[owner], stops[owner], starts[owner + 1]
    if (stop < end and times[stop] < t) or (stop > first and times[stop - 1] >= t):
        stop = stops[owner] = bisect_left(times, first, end, t)
    return stop


@inner
def _occurrences(partners: np.ndarray, low: int, high: int, node: int) -> int:
    count = 0
    for place in range(np.uint64(low), np.uint64(high)):  # unsigned, so that it vectorises
        count += partners[place] == node
    return count


@inner
def _is_absent(presence: tuple, node: int, t: float) -> bool:
    join, leave, absences, away, back = presence
    if not len(join):
        return False
    begun = bisect_left(away, absences[node], absences[node + 1], t)
    return t < join[node] or t > leave[node] or (begun > absences[node] and t < back[begun - 1])
