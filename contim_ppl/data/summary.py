"""What was read, in a few lines that make a wrong reading obvious."""

from typing import TYPE_CHECKING, Any

import numpy as np

from contim_ppl.data.messages import some
from contim_ppl.data.silence import silences
from contim_ppl.data.timeline import Timeline

if TYPE_CHECKING:
    from contim_ppl.data.edges import EdgeEvents
    from contim_ppl.data.streams import EventStreams

_MANY_TIES = 0.1


class Summary(dict[str, Any]):
    """Facts about some events by name, which print as a table. Lengths are in model units."""

    def __init__(self, rows: list[tuple[str, Any, str]], notes: list[str]) -> None:
        super().__init__({name: value for name, value, _ in rows})
        lines = [f"{name.replace('_', ' '):<17}{text}" for name, _, text in rows]
        self._text = "\n".join([*lines, *notes])

    def __repr__(self) -> str:
        return self._text


def summarize_edges(events: "EdgeEvents") -> Summary:
    """See `EdgeEvents.summary`."""
    window = slice(events.num_history, None)
    t, source, target = events.t[window], events.source[window], events.target[window]
    pair = source.astype(np.int64) * events.num_nodes + target
    pairs = np.unique(pair)
    is_tied = np.diff(t) == 0
    marks, lengths = silences(t, events.t_start, events.t_end, events.t_gaps)
    longest, timeline = int(lengths.argmax()), events.timeline
    silence = f"{timeline.describe(lengths[longest])}, from {timeline.decode(marks[longest])}"
    rows = [
        _count("events", len(t)),
        _count("history", events.num_history),
        ("nodes", events.num_nodes, f"{events.num_nodes:,}: {some(events.nodes, 4)}"),
        _count("pairs", len(pairs)),
        ("start", events.start, str(events.start)),
        ("end", events.end, str(events.end)),
        _length("span", events.t_end - events.t_start, timeline),
        _length("resolution", events.resolution, timeline),
        *_tie_rows(is_tied, np.diff(pair) == 0),
        _count("self_loops", events.num_self_loops, "set aside"),
        _count("dropped", events.num_dropped, "incomplete, or later than end"),
        _count("gaps", len(events.t_gaps), "declared, with no recording"),
        ("longest_silence", float(lengths[longest]), silence),
    ]
    if absences := len(events.absent_node):
        rows.append(_count("absences", absences, "between a node's stays"))
    if events.directed and not events.bipartite and len(pairs):
        reverse = pairs % events.num_nodes * events.num_nodes + pairs // events.num_nodes
        share = float(np.isin(reverse, pairs, assume_unique=True).mean())
        rows.append(("reciprocity", share, f"{share:.1%} of pairs also occur reversed"))
    return Summary(rows, _notes(is_tied, events.resolution, timeline))


def summarize_streams(events: "EventStreams") -> Summary:
    """See `EventStreams.summary`."""
    is_scored, timeline = ~events.is_history, events.timeline
    t, stream = events.t[is_scored], events.stream_index[is_scored]
    run = events.realization_index[is_scored]
    is_tied = (np.diff(t) == 0) & (np.diff(run) == 0)
    counts = np.bincount(stream, minlength=events.num_streams)
    start, end = timeline.decode(events.t_start.min()), timeline.decode(events.t_end.max())
    rows = [
        _count("events", len(t)),
        _count("history", len(events.t) - len(t)),
        ("streams", events.num_streams, f"{events.num_streams:,}: {some(events.streams, 4)}"),
        _count("empty_streams", int((counts == 0).sum())),
        _count("realizations", events.num_realizations),
        _count("empty_windows", events.num_realizations - len(np.unique(run)), "of those"),
        ("start", start, str(start)),
        ("end", end, str(end)),
        _length("span", float((events.t_end - events.t_start).sum()), timeline),
        _length("resolution", events.resolution, timeline),
        *_tie_rows(is_tied, np.diff(stream) == 0),
        _count("dropped", events.num_dropped, "incomplete, or later than end"),
        _count("gaps", len(events.gaps.owner), "declared, with no recording"),
        _length("longest_silence", _longest_silence(events.split_at_gaps()), timeline),
    ]
    return Summary(rows, _notes(is_tied, events.resolution, timeline))


def _longest_silence(events: "EventStreams") -> float:
    t, run = events.t[~events.is_history], events.realization_index[~events.is_history]
    first, last = events.t_end.copy(), events.t_start.copy()
    np.minimum.at(first, run, t)
    np.maximum.at(last, run, t)
    quiet = np.diff(t)[np.diff(run) == 0], first - events.t_start, events.t_end - last
    return float(np.concatenate(quiet).max(initial=0))


def _count(name: str, value: int, meaning: str = "") -> tuple[str, int, str]:
    return name, value, f"{value:,} {meaning}" if value and meaning else f"{value:,}"


def _length(name: str, value: float, timeline: Timeline) -> tuple[str, float, str]:
    return name, value, timeline.describe(value)


def _tie_rows(is_tied: np.ndarray, same_labels: np.ndarray) -> list[tuple[str, int, str]]:
    return [
        _count("ties", int(is_tied.sum()), "at the time of the event before"),
        _count("duplicates", int((is_tied & same_labels).sum()), "identical to it, and kept"),
    ]


def _notes(is_tied: np.ndarray, resolution: float, timeline: Timeline) -> list[str]:
    notes = []
    if is_tied.sum() > _MANY_TIES * len(is_tied) or resolution >= 0.999 * (timeline.day or np.inf):
        notes.append(f"Lags under {timeline.describe(resolution)} cannot be resolved.")
    if timeline.unit is None:
        notes.append('Times have no unit. State one, such as unit="s", for daily rhythms.')
    return notes
