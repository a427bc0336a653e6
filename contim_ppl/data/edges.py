"""Timestamped interactions between nodes."""

import dataclasses
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd

from contim_ppl.data import base, names, risk
from contim_ppl.data.frames import from_graph, from_table
from contim_ppl.data.intervals import Intervals
from contim_ppl.data.lattice import resolution_of
from contim_ppl.data.messages import counted, some, warn
from contim_ppl.data.ordering import group_numbers, sort_edge_rows, take_rows
from contim_ppl.data.receivers import receiver_cells, split_receivers
from contim_ppl.data.silence import silences, warn_of_silence
from contim_ppl.data.summary import Summary, count_row, length_row, resolution_notes, tie_rows
from contim_ppl.data.table import table_of_frame
from contim_ppl.data.timeline import Timeline

_EDGE_FIELDS = ("source", "target", "t")
_TIME_FIELDS = ("t", "t_start", "t_end", "t_join", "t_leave", "t_away", "t_back", "t_gaps")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class EdgeEvents(base.Events):
    """Who contacted whom and when, over a window of observation.

    `len`, `sender`, `receiver` and `time` describe the window in the user's terms. The stored
    arrays below also hold the *history*, earlier events that excite but are not scored.

    Args:
        sender: Label of each event's sender.
        receiver: Label of each event's receiver. Self-loops are set aside and counted. A list
            is one message to several receivers, and gives an event for each.
        time: Numbers, datetimes, timedeltas, or text for one of these, in any order.
        start: Start of the window; the first event by default. Earlier events are history.
        end: End of the window; the last event by default. Later events are left out.
        unit: What numeric times are in, such as "s", "ms", "hours" or "days".
        nodes: Further nodes with no events. For a bipartite network,
            `{"senders": [...], "receivers": [...]}`.
        directed: False if an event has no sender, only two participants.
        bipartite: True if senders and receivers are different kinds of node. If the two kinds
            share labels, name them: `("user", "page")` gives "user:1" and "page:1".
        presence: `{label: (join, leave)}` with None for an open end, or a list of such stays
            for a node that comes and goes; or a data frame with a row for each stay.
        gaps: `[(from, to), ...]`, periods with no recording.
        timezone: Zone of the local clock, such as "Europe/Paris". Naive datetimes are read in it.
        dayfirst: Whether 01/02/2024 is 1 February. Needed only if no date settles it.
        time_format: A `strptime` format for dates that are not recognised, or "excel" for
            the day numbers of spreadsheets.
        drop_missing: Leave out rows with no sender, receiver or time, instead of refusing them.
        receiver_separator: What separates several receivers in one text, such as ";", or False
            if nothing does. Not needed for email addresses.
        message: Label of each event's message, where a message to several receivers is already
            a row for each. Rows with the same label, sender and time are one message.

    Attributes:
        nodes: Sorted labels, shape (N,).
        source: Index of each sender, int32. Rows are sorted by (t, source, target).
        target: Index of each receiver; above `source` in an undirected network.
        t: Model time of each event, float64.
        num_history: How many of the first rows are history.
        t_start: Start of the window in model time.
        t_end: End of the window in model time.
        timeline: The map between the user's times and model time.
        can_send: Shape (N,); all True unless bipartite. So is `can_receive`.
        t_join: Each node's first arrival, shape (N,); -inf for one that was there from the start.
            `t_leave` is its last departure.
        absent_node: The node of each absence between two stays, which runs from `t_away` to
            `t_back`. `absences` has the three together.
        t_gaps: Sorted, disjoint periods with no recording, shape (G, 2).
        num_self_loops: Self-loops in the input, which were set aside.
        num_dropped: Rows of the input left out as incomplete or later than `end`.
        message: A number for each row, int32, shared by the rows that were one message. None
            if the input did not say.
    """

    nodes: np.ndarray
    source: np.ndarray
    target: np.ndarray
    num_history: int
    t_start: float
    t_end: float
    directed: bool
    can_send: np.ndarray
    can_receive: np.ndarray
    t_join: np.ndarray
    t_leave: np.ndarray
    t_gaps: np.ndarray
    num_self_loops: int
    num_dropped: int
    message: np.ndarray | None = None
    absent_node: Any = ()
    t_away: Any = ()
    t_back: Any = ()

    _dtypes: ClassVar[dict[str, type]] = {
        **dict.fromkeys(["source", "target", "num_history", "message", "absent_node"], np.int32),
        **dict.fromkeys(_TIME_FIELDS, np.float64),
        **dict.fromkeys(["directed", "can_send", "can_receive"], np.bool_),
    }

    def __init__(
        self,
        sender: Any,
        receiver: Any,
        time: Any,
        start: Any = None,
        end: Any = None,
        unit: str | None = None,
        *,
        nodes: Any = None,
        directed: bool = True,
        bipartite: bool | tuple[str, str] = False,
        presence: Any = None,
        gaps: Any = None,
        timezone: Any = None,
        dayfirst: bool | None = None,
        time_format: str | None = None,
        drop_missing: bool = False,
        receiver_separator: str | bool | None = None,
        message: Any = None,
    ) -> None:
        cells = {"sender": sender, "receiver": receiver_cells(receiver)}
        cells |= {} if message is None else {"message": message}
        (sender, receiver, *named), t, timeline, num_incomplete = base.timed_rows(
            cells, time, unit, timezone, drop_missing, dayfirst=dayfirst, time_format=time_format
        )
        del cells
        message = names.index_names(*named)[1][0] if named else None
        receiver, cell = split_receivers(sender, receiver, receiver_separator)
        if cell is not None:
            sender, t, message = sender.take(cell), t[cell], message[cell] if named else cell
        at_risk = nodes, directed, bipartite, presence, gaps
        network, source, target = _network(sender, receiver, timeline, *at_risk)
        message = None if message is None else group_numbers(t, source, message)
        rows = {"source": source, "target": target, "t": t, "message": message}

        is_loop = source == target
        del source, target, t  # so that each copy below frees the one before
        if num_self_loops := int(is_loop.sum()):
            if is_loop.all():
                raise ValueError(
                    "Every event is from a node to itself, which the models leave out. "
                    "Check that sender and receiver are different columns."
                )
            warn(f"Set aside {counted(num_self_loops, 'self-loop')}: the models have none.")
            rows = take_rows(rows, ~is_loop)
        rows = sort_edge_rows(rows, directed)
        t = rows["t"]

        t_start = t[0] if start is None else base.encode_bound(timeline, start, "start")
        t_end = t[-1] if end is None else base.encode_bound(timeline, end, "end")
        stop = int(base.check_window(t, t_start, t_end, timeline).sum())
        self._store(
            **take_rows(rows, slice(stop)),
            num_history=np.searchsorted(t, t_start),
            t_start=t_start,
            t_end=t_end,
            num_self_loops=num_self_loops,
            num_dropped=num_incomplete + len(t) - stop,
            **network,
        )
        self._check_at_risk()
        warn_of_silence(self.t[self.num_history :], t_start, t_end, self.t_gaps, timeline)

    @classmethod
    def empty(
        cls,
        nodes: Any,
        start: Any,
        end: Any,
        unit: str | None = None,
        *,
        directed: bool = True,
        bipartite: bool | tuple[str, str] = False,
        presence: Any = None,
        gaps: Any = None,
        timezone: Any = None,
    ) -> Self:
        """A window with no events, to simulate into. `nodes` is labels or a count."""
        timeline = Timeline.for_times([start, end], unit, timezone)
        t_start = base.encode_bound(timeline, start, "start")
        t_end = base.encode_bound(timeline, end, "end")
        if t_end <= t_start:
            raise ValueError(f"end={end} must be after start={start}.")
        nobody = names.listed_names(None, "nodes")
        at_risk = nodes, directed, bipartite, presence, gaps
        network, source, target = _network(nobody, nobody, timeline, *at_risk)
        if len(network["nodes"]) < 2:
            raise ValueError("A network needs at least two nodes. Give their labels or a count.")
        counts = dict.fromkeys(["num_history", "num_self_loops", "num_dropped"], 0)
        return cls.from_fields(
            source=source, target=target, t=[], t_start=t_start, t_end=t_end, **counts, **network
        )

    @classmethod
    def from_frame(
        cls, frame: Any, sender: Any = None, receiver: Any = None, time: Any = None, **options: Any
    ) -> Self:
        """From a pandas, Polars or Arrow table. Columns are picked as in `read_edges`."""
        choices = {"sender": sender, "receiver": receiver, "time": time}
        return from_table(cls, table_of_frame(frame), choices, None, options)

    @classmethod
    def from_networkx(cls, graph: Any, time: str | None = None, **options: Any) -> Self:
        """From a networkx multigraph with one edge per event; `time` names the edge attribute.

        Isolated nodes are kept, and an undirected graph gives undirected events.
        """
        return from_graph(cls, graph, time, options)

    def __len__(self) -> int:
        return len(self.t) - self.num_history

    def __repr__(self) -> str:
        kind = "bipartite " if self.bipartite else "" if self.directed else "undirected "
        unit = f" {self.unit}" if self.unit and self.timeline.kind == "number" else ""
        history = f", {self.num_history:,} more as history" if self.num_history else ""
        return (
            f"<EdgeEvents: {counted(len(self), kind + 'event')} among "
            f"{counted(self.num_nodes, 'node')} from {self.start} to {self.end}{unit}{history}>"
        )

    @property
    def num_nodes(self) -> int:
        """Number of nodes, with or without events."""
        return len(self.nodes)

    @property
    def bipartite(self) -> bool:
        """Whether senders and receivers are different nodes."""
        return not (self.can_send.all() and self.can_receive.all())

    @property
    def absences(self) -> Intervals:
        """The periods between one stay and the next, in model time. Their owners are nodes."""
        return Intervals(self.absent_node, self.t_away, self.t_back)

    @property
    def has_presence(self) -> bool:
        """Whether any node ever joins or leaves."""
        return bool(len(self.absent_node) or np.isfinite([self.t_join, self.t_leave]).any())

    @property
    def sender(self) -> np.ndarray:
        """Label of the sender of each event in the window."""
        return self.nodes[self.source[self.num_history :]]

    @property
    def receiver(self) -> np.ndarray:
        """Label of the receiver of each event in the window."""
        return self.nodes[self.target[self.num_history :]]

    @property
    def time(self) -> Any:
        """Time of each event in the window, as the user tells time."""
        return self.timeline.decode(self.t[self.num_history :])

    @cached_property
    def resolution(self) -> float:
        """The step of the timestamps' lattice, or else their smallest gap, in model units."""
        return resolution_of(self.t, np.diff(self.t), self.t_end - self.t_start, self.timeline)

    def is_present(self, node: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Whether nodes, by index, are there at some model times. Both ends of a stay count."""
        is_between = (self.t_join[node] <= t) & (t <= self.t_leave[node])
        return is_between & ~self.absences.contains(node, t) if len(self.t_away) else is_between

    def node_index(self, labels: Any) -> np.ndarray:
        """Positions in `nodes` of a label or an array of labels, in the same shape."""
        return names.name_index(self.nodes, labels, "node")

    def node_values(self, values: Any) -> np.ndarray:
        """A covariate in node order, from a dict, or a series or frame indexed by label."""
        return names.values_by_name(self.nodes, values, "node")

    def split(self, share: float | None = None, *, at: Any = None) -> tuple[Self, Self]:
        """Cut the window in time: train is [start, t] and test is (t, end].

        Both keep every node, and test carries train as history.

        Args:
            share: Share of the events for training; t is the time of the last of them.
            at: The time t itself.
        """
        base.check_split(share, at)
        if share is None:
            cut = base.encode_bound(self.timeline, at, "at")
        else:
            cut = base.time_at_share(self.t[self.num_history :], share) if len(self) else self.t_end
        stop = max(int(np.searchsorted(self.t, cut, "right")), self.num_history)
        train, test = self._until(stop, cut), self.replace(num_history=stop, t_start=cut)
        base.check_parts(train, test)
        return train, test

    def window(self, start: Any = None, end: Any = None) -> Self:
        """The part of the window in (start, end], with all earlier events as history.

        As with `split`, an event exactly at `start` is history, so successive windows share no
        event. Bounds outside the present window change nothing. The result may be empty.
        """
        low = -np.inf if start is None else base.encode_bound(self.timeline, start, "start")
        high = np.inf if end is None else base.encode_bound(self.timeline, end, "end")
        low, high = max(low, self.t_start), min(high, self.t_end)
        if low > high:
            raise ValueError(
                f"start={start} and end={end} leave nothing of the window from {self.start} "
                f"to {self.end}. Put start before end, and overlap that window."
            )
        first, stop = np.searchsorted(self.t, [low, high], "right")
        first = self.num_history if low == self.t_start else first
        return self._until(stop, high).replace(num_history=first, t_start=low)

    def aligned_to(self, other: "EdgeEvents") -> Self:
        """The same events on `other`'s timeline, with its nodes first and new ones after them."""
        if (self.directed, self.bipartite) != (other.directed, other.bipartite):
            raise ValueError(
                "These are different kinds of network. "
                "Build both with the same directed= and bipartite=."
            )
        if self.timeline == other.timeline and np.array_equal(self.nodes, other.nodes):
            return self
        nodes, place = names.extend_names(other.nodes, self.nodes)
        fields = self.fields()
        for name in _TIME_FIELDS:
            fields[name] = self.timeline.convert(fields[name], other.timeline)
        for name in ("can_send", "can_receive", "t_join", "t_leave"):
            values = np.resize(getattr(other, name), len(nodes))
            values[place] = fields[name]
            fields[name] = values
        if (fields["can_send"][: other.num_nodes] != other.can_send).any():
            raise ValueError("Some nodes are senders in one network and receivers in the other.")
        own = place[self.absent_node], fields["t_away"], fields["t_back"]
        others = other.absences.at(~np.isin(other.absent_node, place))
        both = map(np.concatenate, zip(own, others, strict=True))
        fields |= risk.absence_fields(Intervals.union(*both))
        moved = {"source": place[self.source], "target": place[self.target], "t": fields["t"]}
        rows = sort_edge_rows(self.row_fields() | moved, self.directed)
        fields.update(rows, nodes=nodes, timeline=other.timeline)
        return self.from_fields(**fields)

    def row_fields(self) -> dict[str, Any]:
        """The stored fields that have a value for each row, history included, or are None."""
        return {name: getattr(self, name) for name in (*_EDGE_FIELDS, "message")}

    def replace(self, **fields: Any) -> Self:
        """A copy with some stored fields changed. They are neither checked nor sorted.

        A new `source`, `target` or `t` means other rows, so `message` is dropped unless given too.
        """
        dropped = {"message": None} if fields.keys() & _EDGE_FIELDS else {}
        return super().replace(**dropped | fields)

    def summary(self) -> Summary:
        """What was read: events, nodes, span, resolution, ties, silences and more, as a dict."""
        window = slice(self.num_history, None)
        t, source, target = self.t[window], self.source[window], self.target[window]
        pair = source.astype(np.int64) * self.num_nodes + target
        pairs = np.unique(pair)
        is_tied = np.diff(t) == 0
        marks, lengths = silences(t, self.t_start, self.t_end, self.t_gaps)
        longest, timeline = int(lengths.argmax()), self.timeline
        silence = f"{timeline.describe(lengths[longest])}, from {timeline.decode(marks[longest])}"
        rows = [
            count_row("events", len(t)),
            count_row("history", self.num_history),
            ("nodes", self.num_nodes, f"{self.num_nodes:,}: {some(self.nodes, 4)}"),
            count_row("pairs", len(pairs)),
            ("start", self.start, str(self.start)),
            ("end", self.end, str(self.end)),
            length_row("span", self.t_end - self.t_start, timeline),
            length_row("resolution", self.resolution, timeline),
            *tie_rows(is_tied, np.diff(pair) == 0),
            count_row("self_loops", self.num_self_loops, "set aside"),
            count_row("dropped", self.num_dropped, "incomplete, or later than end"),
            count_row("gaps", len(self.t_gaps), "declared, with no recording"),
            ("longest_silence", float(lengths[longest]), silence),
        ]
        if absences := len(self.absent_node):
            rows.append(count_row("absences", absences, "between a node's stays"))
        if self.directed and not self.bipartite and len(pairs):
            reverse = pairs % self.num_nodes * self.num_nodes + pairs // self.num_nodes
            share = float(np.isin(reverse, pairs, assume_unique=True).mean())
            rows.append(("reciprocity", share, f"{share:.1%} of pairs also occur reversed"))
        return Summary(rows, resolution_notes(is_tied, self.resolution, timeline))

    def to_frame(self) -> pd.DataFrame:
        """The window's events, with columns sender, receiver, time and perhaps message."""
        columns = {"sender": self.sender, "receiver": self.receiver, "time": self.time}
        if self.message is not None:
            columns["message"] = self.message[self.num_history :]
        return pd.DataFrame(columns)

    def _check_at_risk(self) -> None:
        """Refuse events inside a gap, or of an absent node. Both ends of a period are fine."""
        t, decode, gaps = self.t, self.timeline.decode, self.t_gaps
        risk.check_gaps(Intervals(np.zeros(len(gaps), int), *gaps.T), 0, t, self.timeline)
        if not self.has_presence:
            return
        for node in (self.source, self.target):
            absent = np.flatnonzero(~self.is_present(node, t))
            if len(absent):
                raise ValueError(
                    f"Node {some(self.nodes[pd.unique(node[absent])])} has events outside its "
                    f"presence, the first at {decode(t[absent[0]])}. Widen presence or remove them."
                )

    def _until(self, stop: int, t_end: float) -> Self:
        return self.replace(**take_rows(self.row_fields(), slice(stop)), t_end=t_end)


def _network(
    sender: Any,
    receiver: Any,
    timeline: Timeline,
    nodes: Any,
    directed: bool,
    bipartite: Any,
    presence: Any,
    gaps: Any,
) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """The fields that say who is at risk and when, and each event's two node indices."""
    if bipartite and not directed:
        raise ValueError(
            "In a bipartite network every event goes from one side to the other. "
            "Leave directed out, and give one side as sender and the other as receiver."
        )
    nodes, indices = names.index_names(*risk.node_columns(sender, receiver, nodes, bipartite))
    fields = {"timeline": timeline, "nodes": nodes, "directed": directed}
    fields["can_send"], fields["can_receive"] = risk.sides_of(nodes, indices, bool(bipartite))
    fields |= risk.encode_presence(presence, nodes, timeline)
    return fields | {"t_gaps": risk.encode_gaps(gaps, timeline)}, indices[0], indices[1]
