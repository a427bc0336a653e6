"""Who can interact, and when: the two sides of a network, presence and recording gaps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.labels import label_index, listed_labels
from contim_ppl.data.messages import counted, some, warn
from contim_ppl.data.timeline import Timeline

if TYPE_CHECKING:
    from contim_ppl.data.edges import EdgeEvents

# A silence is suspect if it takes this share of the window and dwarfs the tenth longest.
_SUSPECT_SHARE = 0.05
_SUSPECT_RANK = 10
_SUSPECT_RATIO = 10
_FEWEST_TIMES = 100
_NIGHT_TO_LONG_WEEKEND = (0.25, 4.0)  # days


def node_columns(
    sender: pa.ChunkedArray, receiver: pa.ChunkedArray, nodes: Any, bipartite: Any
) -> list[pa.ChunkedArray]:
    """Five columns of labels: senders, receivers, extra senders, extra receivers, other extras."""
    sides = nodes if bipartite and isinstance(nodes, Mapping) else {}
    if sides.keys() - {"senders", "receivers"}:
        raise ValueError('With bipartite, give nodes={"senders": [...], "receivers": [...]}.')
    extras = [listed_labels(sides.get(side), "nodes") for side in ("senders", "receivers")]
    columns = [sender, receiver, *extras]
    if isinstance(bipartite, tuple | list):
        if len(set(bipartite)) != 2:
            raise ValueError('Name the two sides differently, as in bipartite=("user", "page").')
        columns = [
            pc.binary_join_element_wise(str(side), column.cast(pa.string()), ":")
            for side, column in zip([*bipartite, *bipartite], columns, strict=True)
        ]
    return [*columns, listed_labels(None if sides else nodes, "nodes")]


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


def encode_presence(
    presence: Any, nodes: np.ndarray, timeline: Timeline
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's times of joining and leaving, infinite where open."""
    t_join, t_leave = np.full(len(nodes), -np.inf), np.full(len(nodes), np.inf)
    if presence is None:
        return t_join, t_leave
    if isinstance(presence, pd.DataFrame):
        if presence.shape[1] == 3:
            presence = presence.set_index(presence.columns[0])
        if set(presence.columns) == {"join", "leave"}:
            presence = presence[["join", "leave"]]
        labels = presence.index
    elif isinstance(presence, Mapping):
        labels, presence = list(presence), list(presence.values())
    else:
        raise TypeError("presence must be a dict of label: (join, leave), or a pandas DataFrame.")
    index = label_index(nodes, labels, "node")
    if (repeated := np.bincount(index, minlength=len(nodes)) > 1).any():
        raise ValueError(f"presence lists {some(nodes[repeated])} twice. Give one stay per node.")
    t_join[index], t_leave[index] = _encode_periods(presence, timeline, "presence").T
    return t_join, t_leave


def encode_gaps(gaps: Any, timeline: Timeline) -> np.ndarray:
    """Sorted, disjoint periods with no recording, of shape (G, 2)."""
    if gaps is None:
        return np.empty((0, 2))
    periods = _encode_periods(gaps, timeline, "gaps")
    if not np.isfinite(periods).all():
        raise ValueError("A gap needs both its ends. To cut the window short, use start= or end=.")
    merged: list[list[float]] = []
    for low, high in sorted(periods[periods[:, 0] < periods[:, 1]].tolist()):
        if merged and low < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return np.reshape(merged, (-1, 2))


def check_at_risk(events: "EdgeEvents") -> None:
    """Refuse events inside a gap, or of a node that is absent. Both ends of a period are fine."""
    t, decode = events.t, events.timeline.decode
    for low, high in events.t_gaps:
        inside = t[np.searchsorted(t, low, "right") : np.searchsorted(t, high)]
        if len(inside):
            raise ValueError(
                f"The gap from {decode(low)} to {decode(high)} holds "
                f"{counted(len(inside), 'event')}, the first at {decode(inside[0])}. "
                "Narrow the gap or remove those events."
            )
    if np.isinf(events.t_join).all() and np.isinf(events.t_leave).all():
        return
    for node in (events.source, events.target):
        absent = np.flatnonzero((t < events.t_join[node]) | (t > events.t_leave[node]))
        if len(absent):
            raise ValueError(
                f"Node {some(events.nodes[pd.unique(node[absent])])} has events outside its "
                f"presence, the first at {decode(t[absent[0]])}. Widen presence or remove them."
            )


def silences(events: "EdgeEvents") -> tuple[np.ndarray, np.ndarray]:
    """The window's bounds and event times, and the recorded time between each and the next."""
    marks = np.concatenate([[events.t_start], events.t[events.num_history :], [events.t_end]])
    lengths = np.diff(marks)
    for low, high in np.clip(events.t_gaps, events.t_start, events.t_end):
        if low < high:
            lengths[np.searchsorted(marks, low, "right") - 1] -= high - low
    return marks, lengths


def warn_of_silence(events: "EdgeEvents") -> None:
    """Warn of silences that look like periods with no recording."""
    # A silence is also one among every hundredth event, which rules most data out cheaply.
    thinned = np.r_[events.t_start, events.t[events.num_history :: _FEWEST_TIMES], events.t_end]
    recorded = events.t_end - events.t_start - np.diff(events.t_gaps).sum()
    if np.diff(thinned).max() <= _SUSPECT_SHARE * recorded:
        return
    marks, lengths = silences(events)
    suspects = np.flatnonzero(lengths > _SUSPECT_SHARE * lengths.sum())
    if not len(suspects) or np.count_nonzero(lengths) < _FEWEST_TIMES:
        return
    ordinary = np.partition(lengths, -_SUSPECT_RANK)[-_SUSPECT_RANK]
    suspects = suspects[lengths[suspects] > _SUSPECT_RATIO * ordinary]
    timeline = events.timeline
    if timeline.day:
        days = lengths[suspects] / timeline.day
        suspects = suspects[np.digitize(days, _NIGHT_TO_LONG_WEEKEND) != 1]
    if len(suspects):
        times = timeline.decode(np.column_stack([marks[suspects], marks[suspects + 1]]).ravel())
        typed = times.tolist() if timeline.kind == "number" else [str(time) for time in times]
        periods = list(zip(typed[::2], typed[1::2], strict=True))
        warn(
            f"No event for {timeline.describe(lengths[suspects].max())}, "
            f"{lengths[suspects].max() / lengths.sum():.0%} of the window. If nothing was recorded "
            f"then, pass gaps={periods}; otherwise the silence is fitted as real. "
            "Check too for a mistyped time at either end of it."
        )


def _encode_periods(periods: Any, timeline: Timeline, name: str) -> np.ndarray:
    """Pairs of times as model time, shape (P, 2); a missing end is infinite."""
    if isinstance(periods, pd.DataFrame):
        periods = periods.itertuples(index=False)
    pairs = list(periods)
    if any(
        isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2 for pair in pairs
    ):
        raise ValueError(f"Each entry of {name} must be a pair of times (from, to).")
    t = np.tile([-np.inf, np.inf], (len(pairs), 1))
    for side in (0, 1):
        given = [row for row, pair in enumerate(pairs) if not pd.isna(pair[side])]
        try:
            t[given, side] = timeline.encode([pairs[row][side] for row in given])
        except ValueError as error:
            raise ValueError(f"{name} is not usable. {error}") from None
    if len(backwards := np.flatnonzero(t[:, 0] > t[:, 1])):
        raise ValueError(f"In {name}, {tuple(pairs[backwards[0]])} ends before it starts.")
    return t
