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
from contim_ppl.building.risk import Presence, RiskSet, is_at_risk
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.support.arrays import Array, ranges, stable_order
from contim_ppl.support.compiling import compiled_in_place, inner_in_place

_NOBODY = -1
_MOST_CANDIDATES = 4096


@dataclasses.dataclass(frozen=True)
class Partners:
    """A rule. Build one with `recent`, `shared`, `active` or `anyone`."""

    kind: Literal["recent", "shared", "active", "anyone"]
    size: int = 0

    def __post_init__(self) -> None:
        width = self.size**2 if self.kind == "shared" else self.size
        if self.kind != "anyone" and not (self.size > 0 and width <= _MOST_CANDIDATES):
            raise ValueError(
                f"A partner rule takes 1 to {_MOST_CANDIDATES} candidates; "
                f"{self.kind}({self.size}) does not. Choose another size."
            )

    def __str__(self) -> str:
        return f"{self.kind} {self.size}" if self.size else self.kind

    @property
    def flags(self) -> tuple[int, bool, bool]:
        """For compiled code: its size, whether it is shared, and whether it is active."""
        return self.size, self.kind == "shared", self.kind == "active"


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


class ContactIndex:
    """Each node's partners in time order. The list of node N holds everybody's.

    Attributes:
        lists: (starts, times, partners). Node n's rows are `starts[n]` to `starts[n + 1]`.
    """

    def __init__(self, edges: Edges, num_nodes: int) -> None:
        owner, partner = np.full((2, len(edges.t), 4), num_nodes, np.int32)  # four listings each
        owner[:, 0] = partner[:, 1] = partner[:, 3] = edges.sender
        owner[:, 1] = partner[:, 0] = partner[:, 2] = edges.receiver
        order = stable_order(owner.ravel())
        starts = np.searchsorted(owner.take(order), np.arange(num_nodes + 2))
        self.lists = starts, edges.t[order >> 2], partner.take(order)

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
    t, side = np.array(points.t, float), int(end == "receiver")
    node, picked = np.array(points[:2] if side else points[1::-1], np.int32)
    others = risk.count(end, t) - risk.able[end][node]
    result = np.repeat(1 / np.maximum(others, 1)[:, None], len(rules), axis=1)
    picked[(picked == node) | ~risk.present(end, picked, t)] = _NOBODY
    flags, stops = np.array([rule.flags for rule in rules]), contacts.lists[0][:-1].copy()
    asked = side, node, picked, t, not (risk.has_presence or risk.events.bipartite)
    _count_candidates(contacts.lists, risk.presence, flags, asked, stops, result)
    return result


@compiled_in_place
def _count_candidates(
    lists: tuple, presence: Presence, rules: Array, asked: tuple, stops: Array, result: Array
) -> None:
    """`stops` remembers where each list was last cut, which is often where it is cut next."""
    (starts, times, partners), (end, node, picked, t, all_at_risk) = lists, asked
    for point in range(len(t)):
        who, whom, when = node[point], picked[point], t[point]
        for rule in range(len(rules)):
            size, is_shared, is_active = rules[rule, 0], rules[rule, 1], rules[rule, 2]
            hits = total = 0
            owner = len(stops) - 1 if is_active else who
            stop = _cut(starts, times, stops, owner, when)
            first = max(starts[owner], stop - size)
            # The picked node is counted first. If it is not listed, one candidate settles it.
            for is_total in range(2):
                # One list is read; or for shared contacts, the list of each node on it.
                for via in range(first, stop if is_shared else first + 1):
                    low, high = first, stop
                    if is_shared:
                        high = _cut(starts, times, stops, partners[via], when)
                        low = max(starts[partners[via]], high - size)
                    if not is_total:
                        hits += _occurrences(partners, low, high, whom)
                    elif hits and all_at_risk:
                        total += high - low - _occurrences(partners, low, high, who)
                    else:
                        while low < high and (hits or not total):
                            other, low = partners[low], low + 1
                            total += other != who and is_at_risk(presence, end, other, when)
                        if total and not hits:
                            break
            if total:
                result[point, rule] = hits / total


@inner_in_place
def _cut(starts: np.ndarray, times: np.ndarray, stops: np.ndarray, owner: int, t: float) -> int:
    """Where the part of a list that is strictly before t stops."""
    first, stop, end = starts[owner], stops[owner], starts[owner + 1]
    if (stop < end and times[stop] < t) or (stop > first and times[stop - 1] >= t):
        stop = stops[owner] = bisect_left(times, first, end, t)
    return stop


@inner_in_place
def _occurrences(partners: np.ndarray, low: int, high: int, node: int) -> int:
    count = 0
    for place in range(np.uint64(low), np.uint64(high)):  # unsigned, so that it vectorises
        count += partners[place] == node
    return count
