"""Who can interact, and when: the two sides of a network, presence and recording gaps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_list_like

from contim_ppl.data.intervals import Intervals, merged
from contim_ppl.data.messages import counted, some
from contim_ppl.data.names import listed_names, name_index
from contim_ppl.data.timeline import Timeline


def node_columns(
    sender: pa.ChunkedArray, receiver: pa.ChunkedArray, nodes: Any, bipartite: Any
) -> list[pa.ChunkedArray]:
    """Five columns of labels: senders, receivers, extra senders, extra receivers, other extras."""
    sides = nodes if bipartite and isinstance(nodes, Mapping) else {}
    if sides.keys() - {"senders", "receivers"}:
        raise ValueError('With bipartite, give nodes={"senders": [...], "receivers": [...]}.')
    extras = [listed_names(sides.get(side), "nodes") for side in ("senders", "receivers")]
    columns = [sender, receiver, *extras]
    if isinstance(bipartite, tuple | list):
        if len(set(bipartite)) != 2:
            raise ValueError('Name the two sides differently, as in bipartite=("user", "page").')
        columns = [
            pc.binary_join_element_wise(str(side), column.cast(pa.string()), ":")
            for side, column in zip([*bipartite, *bipartite], columns, strict=True)
        ]
    return [*columns, listed_names(None if sides else nodes, "nodes")]


def sides_of(
    nodes: np.ndarray, indices: list[np.ndarray], bipartite: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Which nodes can send and which can receive, from the indices of `node_columns`."""
    can_send, can_receive = np.full((2, len(nodes)), not bipartite)
    if not bipartite:
        return can_send, can_receive
    for side, index in zip([can_send, can_receive] * 2, indices[:4], strict=True):
        side[index] = True
    if (can_send & can_receive).any():
        raise ValueError(
            f"The network is bipartite, but {some(nodes[can_send & can_receive])} both send and "
            "receive. If the two sides are numbered separately, name them, as in "
            'bipartite=("user", "page"): the labels become "user:1" and "page:1".'
        )
    if not (can_send | can_receive).all():
        raise ValueError(
            f"The side of {some(nodes[~(can_send | can_receive)])} is unknown. "
            'Give nodes={"senders": [...], "receivers": [...]}.'
        )
    return can_send, can_receive


def encode_presence(presence: Any, nodes: np.ndarray, timeline: Timeline) -> dict[str, np.ndarray]:
    """The fields of each node's first arrival and last departure, and of its absences between."""
    names, periods = _listed_stays({} if presence is None else presence)
    node = name_index(nodes, names, "node") if len(names) else np.empty(0, int)
    node, low, high = Intervals.union(node, *_encode_periods(periods, timeline, "presence").T)
    t_join, t_leave = np.full(len(nodes), -np.inf), np.full(len(nodes), np.inf)
    is_first, is_last = np.diff(node, prepend=-1) != 0, np.diff(node, append=-1) != 0
    t_join[node[is_first]], t_leave[node[is_last]] = low[is_first], high[is_last]
    absences = Intervals(node[~is_last], high[~is_last], low[~is_first])
    fields = absence_fields(absences.at(absences.low < absences.high))
    return {"t_join": t_join, "t_leave": t_leave, **fields}


def absence_fields(absences: Intervals) -> dict[str, np.ndarray]:
    """Absences as `EdgeEvents` stores them."""
    return dict(zip(("absent_node", "t_away", "t_back"), absences, strict=True))


def encode_gaps(gaps: Any, timeline: Timeline) -> np.ndarray:
    """Sorted, disjoint periods with no recording, of shape (G, 2)."""
    if gaps is None:
        return np.empty((0, 2))
    periods = _encode_periods(gaps, timeline, "gaps")
    if not np.isfinite(periods).all():
        raise ValueError("A gap needs both its ends. To cut the window short, use start= or end=.")
    return merged(periods[periods[:, 0] < periods[:, 1]])


def check_gaps(gaps: Intervals, owner: Any, t: np.ndarray, timeline: Timeline) -> None:
    """Refuse events inside a gap of their realization, `owner`. Both ends of a gap are fine."""
    if (is_inside := gaps.contains(owner, t)).any():
        row = gaps.next_after(np.broadcast_to(owner, t.shape)[is_inside], t[is_inside])
        low, high, first = map(timeline.decode, (*gaps.at(row[0])[1:], t[is_inside][0]))
        raise ValueError(
            f"The gap from {low} to {high} holds {counted(int((row == row[0]).sum()), 'event')}, "
            f"the first at {first}. Narrow the gap or remove those events."
        )


def _listed_stays(presence: Any) -> tuple[Any, Any]:
    """A label and a pair of times for each stay."""
    if isinstance(presence, pd.DataFrame):
        if presence.shape[1] == 3:
            presence = presence.set_index(presence.columns[0])
        if set(presence.columns) == {"join", "leave"}:
            presence = presence[["join", "leave"]]
        return presence.index, presence
    if not isinstance(presence, Mapping):
        raise TypeError(
            "presence must be a dict of label: (join, leave) or label: [(join, leave), ...], "
            "or a pandas DataFrame."
        )
    stays = [
        (name, stay)
        for name, own in presence.items()
        for stay in (own if is_list_like(own) and any(map(is_list_like, own)) else [own])
    ]
    return [name for name, _ in stays], [stay for _, stay in stays]


def _encode_periods(periods: Any, timeline: Timeline, name: str) -> np.ndarray:
    """Pairs of times as model time, shape (P, 2); a missing end is infinite."""
    if isinstance(periods, pd.DataFrame):
        periods = periods.itertuples(index=False)
    pairs = list(periods)
    if any(isinstance(p, str) or not hasattr(p, "__len__") or len(p) != 2 for p in pairs):
        raise ValueError(f"Each entry of {name} must be a pair of times (from, to).")
    t = np.tile([-np.inf, np.inf], (len(pairs), 1))
    for side in (0, 1):
        given = [row for row, pair in enumerate(pairs) if not pd.isna(pair[side])]
        try:
            t[given, side] = timeline.encode([pairs[row][side] for row in given]) if given else []
        except ValueError as error:
            raise ValueError(f"{name} is not usable. {error}") from None
    if len(backwards := np.flatnonzero(t[:, 0] > t[:, 1])):
        raise ValueError(f"In {name}, {tuple(pairs[backwards[0]])} ends before it starts.")
    return t
