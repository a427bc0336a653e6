"""Labelled streams of event times, over one or several realizations."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd

from contim_ppl.data import base
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.labels import (
    extend_labels,
    index_labels,
    listed_labels,
    values_by_label,
)
from contim_ppl.data.lattice import resolution_of
from contim_ppl.data.messages import counted, some
from contim_ppl.data.ordering import sort_streams
from contim_ppl.data.summary import Summary, summarize_streams
from contim_ppl.data.timeline import Timeline

_ROW_FIELDS = ("stream_index", "realization_index", "t", "is_history")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class EventStreams(base.Events):
    """Event times of several streams, observed once or in independent realizations.

    Args:
        stream: Label of each event's stream.
        time: Numbers, datetimes, timedeltas, or text for one of these, in any order.
        realization: Label of each event's realization; by default there is one, called 0.
        start: Start of the window: one time, a list in the order of `realizations`, or a dict by
            label. By default each realization's first event. Earlier events are history.
        end: End of the window, likewise. Later events are left out.
        unit: What numeric times are in, such as "s", "ms", "hours" or "days".
        streams: Further streams with no events.
        timezone: As for `EdgeEvents`, like `dayfirst`, `time_format` and `drop_missing`.

    Attributes:
        streams: Sorted labels of the streams.
        realizations: Sorted labels of the R realizations.
        stream_index: Each event's stream, int32. Rows are sorted by (realization, t).
        realization_index: Each event's realization, int32.
        t: Model time of each event, float64.
        is_history: Whether each event precedes its window, so that it excites but is not scored.
        t_start: Start of each realization's window in model time, shape (R,).
        t_end: End of each window, shape (R,).
        timeline: The map between the user's times and model time.
        num_dropped: Rows of the input left out as incomplete or later than `end`.
    """

    streams: np.ndarray
    realizations: np.ndarray
    stream_index: np.ndarray
    realization_index: np.ndarray
    is_history: np.ndarray
    t_start: np.ndarray
    t_end: np.ndarray
    num_dropped: int

    _dtypes: ClassVar[dict[str, type]] = {
        **dict.fromkeys(["stream_index", "realization_index"], np.int32),
        **dict.fromkeys(["t", "t_start", "t_end"], np.float64),
        "is_history": np.bool_,
    }

    def __init__(
        self,
        stream: Any,
        time: Any,
        realization: Any = None,
        start: Any = None,
        end: Any = None,
        unit: str | None = None,
        *,
        streams: Any = None,
        timezone: Any = None,
        dayfirst: bool | None = None,
        time_format: str | None = None,
        drop_missing: bool = False,
    ) -> None:
        groups = {} if realization is None else {"realization": realization}
        (stream, *grouping), t, timeline, num_incomplete = base.timed_rows(
            {"stream": stream, **groups},
            time,
            unit,
            timezone,
            drop_missing,
            dayfirst=dayfirst,
            time_format=time_format,
        )
        labels, (index, _) = index_labels(stream, listed_labels(streams, "streams"))
        realizations, (run,) = (
            index_labels(*grouping) if grouping else (np.arange(1), [np.zeros_like(index)])
        )
        index, run, t = sort_streams(index, run, t)

        edges = np.searchsorted(run, np.arange(len(realizations) + 1))
        t_start = (
            t[edges[:-1]] if start is None else _bounds(start, "start", realizations, timeline)
        )
        t_end = t[edges[1:] - 1] if end is None else _bounds(end, "end", realizations, timeline)
        is_kept = base.check_window(t, t_start[run], t_end[run], timeline)
        _check_order(t_start, t_end, realizations)
        self._store(
            timeline=timeline,
            streams=labels,
            realizations=realizations,
            stream_index=index[is_kept],
            realization_index=run[is_kept],
            t=t[is_kept],
            is_history=(t < t_start[run])[is_kept],
            t_start=t_start,
            t_end=t_end,
            num_dropped=num_incomplete + int((~is_kept).sum()),
        )

    @classmethod
    def empty(
        cls,
        streams: Any,
        start: Any,
        end: Any,
        unit: str | None = None,
        *,
        realizations: Any = None,
        timezone: Any = None,
    ) -> Self:
        """Windows with no events, to simulate into.

        `streams` and `realizations` are labels or counts. By default there is one realization,
        or as many as `start` or `end` lists.
        """
        if realizations is None:
            keyed = [bound for bound in (start, end) if isinstance(bound, Mapping)]
            realizations = list(keyed[0]) if keyed else max(np.size(start), np.size(end))
        labels, _ = index_labels(listed_labels(streams, "streams"))
        runs, _ = index_labels(listed_labels(realizations, "realizations"))
        if not len(labels) or not len(runs):
            raise ValueError("Give at least one stream and one realization.")
        timeline = Timeline.for_times(_per_realization(start, "start", runs), unit, timezone)
        t_start, t_end = (
            _bounds(start, "start", runs, timeline),
            _bounds(end, "end", runs, timeline),
        )
        _check_order(t_start, t_end, runs)
        return cls.from_fields(
            timeline=timeline,
            streams=labels,
            realizations=runs,
            t_start=t_start,
            t_end=t_end,
            num_dropped=0,
            **dict.fromkeys(_ROW_FIELDS, ()),
        )

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        stream: Any = None,
        time: Any = None,
        realization: Any = None,
        **options: Any,
    ) -> Self:
        """From a pandas, Polars or Arrow table. Columns are picked as in `read_streams`."""
        from contim_ppl.data.readers import from_frame

        choices = {"stream": stream, "time": time, "realization": realization}
        return from_frame(cls, frame, choices, options)

    @classmethod
    def from_tick(cls, timestamps: Any, end: Any = None, unit: str | None = None) -> Self:
        """From tick's format: one array per stream, or a list of such lists, one per realization.

        Streams and realizations are numbered from 0. Each window starts at time 0, and ends at
        `end` (one time or one per realization), or else at its last event.
        """
        if not len(timestamps) or not all(map(np.iterable, timestamps)):
            raise ValueError("There are no events in tick's format: one array of times per stream.")
        is_nested = any(len(item) and np.ndim(item[0]) for item in timestamps)
        runs = timestamps if is_nested else [timestamps]
        if len({len(run) for run in runs}) > 1:
            raise ValueError(
                f"The realizations have {some([len(run) for run in runs])} streams. "
                "Give each the same streams, with an empty array where one has no events."
            )
        arrays = [np.asarray(times, np.float64) for run in runs for times in run]
        cell = np.repeat(np.arange(len(arrays)), [len(times) for times in arrays])
        run, stream = np.divmod(cell, len(runs[0]))
        labels, filled = np.arange(len(runs)), np.unique(run)
        if end is None and 0 < len(filled) < len(runs):
            raise ValueError("A realization has no events, so its length is unknown. Give end=.")
        ends = None if end is None else np.asarray(_per_realization(end, "end", labels))
        events = cls(
            stream,
            np.concatenate([np.empty(0), *arrays]),
            run,
            start=0.0,
            end=None if ends is None else ends[filled],
            unit=unit,
            streams=len(runs[0]),
        )
        return events.replace(
            realizations=labels,
            realization_index=filled[events.realization_index],
            t_start=np.full(len(runs), events.t_start[0]),
            t_end=events.t_end if ends is None else events.timeline.encode(ends),
        )

    @classmethod
    def from_edges(cls, events: EdgeEvents) -> Self:
        """Each node's sending as a stream; an undirected event counts for both its nodes.

        The stretches between recording gaps become separate realizations.
        """
        node, t = events.source, events.t
        is_history = np.arange(len(t)) < events.num_history
        if not events.directed:
            node = np.column_stack([node, events.target]).ravel()
            t, is_history = np.repeat(t, 2), np.repeat(is_history, 2)
        low, high = events.t_gaps.T
        gaps = events.t_gaps[(high > events.t_start) & (low < events.t_end)]
        bounds = np.concatenate([[events.t_start], gaps.ravel(), [events.t_end]])
        t_start, t_end = np.clip(bounds, events.t_start, events.t_end).reshape(-1, 2).T
        # A gap that reaches an end of the window leaves a stretch with no length and no events.
        is_kept = (t_end > t_start) | np.isin(t_end, t[~is_history])
        if not is_kept.any():
            raise ValueError("Nothing was recorded in this window. Take one outside the gaps.")
        t_start, t_end = t_start[is_kept], t_end[is_kept]
        return cls.from_fields(
            timeline=events.timeline,
            streams=events.nodes[events.can_send],
            realizations=np.arange(len(t_start)),
            stream_index=(np.cumsum(events.can_send) - 1)[node],
            realization_index=np.searchsorted(t_end, t),
            t=t,
            is_history=is_history,
            t_start=t_start,
            t_end=t_end,
            num_dropped=events.num_dropped,
        )

    def __len__(self) -> int:
        return len(self.t) - int(np.count_nonzero(self.is_history))

    def __repr__(self) -> str:
        history = f", {len(self.t) - len(self):,} more as history" if self.is_history.any() else ""
        return (
            f"<EventStreams: {counted(len(self), 'event')} in {counted(self.num_streams, 'stream')}"
            f" and {counted(self.num_realizations, 'realization')}{history}>"
        )

    @property
    def num_streams(self) -> int:
        """Number of streams, with or without events."""
        return len(self.streams)

    @property
    def num_realizations(self) -> int:
        """Number of realizations."""
        return len(self.realizations)

    @property
    def stream(self) -> np.ndarray:
        """Label of the stream of each event in the windows."""
        return self.streams[self.stream_index[~self.is_history]]

    @property
    def time(self) -> Any:
        """Time of each event in the windows, as the user tells time."""
        return self.timeline.decode(self.t[~self.is_history])

    @cached_property
    def resolution(self) -> float:
        """The step of the timestamps' lattice, or else their smallest gap, in model units."""
        gaps = np.diff(self.t)[np.diff(self.realization_index) == 0]
        return resolution_of(self.t, gaps, float((self.t_end - self.t_start).max()), self.timeline)

    def split(self, share: float | None = None, *, at: Any = None) -> tuple[Self, Self]:
        """Cut every realization in time: train is [start, t] and test is (t, end].

        Args:
            share: Share of each realization's events for training; t is the last one's time.
            at: The time t itself: one, or one per realization.
        """
        base.check_split(share, at)
        if share is None:
            cut = _bounds(at, "at", self.realizations, self.timeline).clip(self.t_start, self.t_end)
        else:
            cut = self.t_start + share * (self.t_end - self.t_start)
            for run, rows in enumerate(self._window_rows()):
                cut[run] = base.time_at_share(self.t[rows], share) if len(rows) else cut[run]
        is_early = self.t <= cut[self.realization_index]
        early = {name: getattr(self, name)[is_early] for name in _ROW_FIELDS}
        train, test = (
            self.replace(t_end=cut, **early),
            self.replace(t_start=cut, is_history=is_early),
        )
        base.check_parts(train, test)
        return train, test

    def aligned_to(self, other: "EventStreams") -> Self:
        """The same events on `other`'s timeline, with its streams first and new ones after them."""
        streams, place = extend_labels(other.streams, self.streams)
        times = {
            name: self.timeline.convert(getattr(self, name), other.timeline)
            for name in ("t", "t_start", "t_end")
        }
        return self.replace(
            timeline=other.timeline, streams=streams, stream_index=place[self.stream_index], **times
        )

    def summary(self) -> Summary:
        """What was read: events, streams, span, resolution, ties and more, as a dict."""
        return summarize_streams(self)

    def to_frame(self) -> pd.DataFrame:
        """The windows' events, with columns stream, time and realization."""
        realization = self.realizations[self.realization_index[~self.is_history]]
        return pd.DataFrame({"stream": self.stream, "time": self.time, "realization": realization})

    def to_tick(self) -> list[list[np.ndarray]]:
        """tick's format, `[realization][stream]`, in model units since each window's start."""
        nested = []
        for rows, t_start in zip(self._window_rows(), self.t_start, strict=True):
            rows = rows[np.argsort(self.stream_index[rows], kind="stable")]
            edges = np.searchsorted(self.stream_index[rows], np.arange(1, self.num_streams))
            nested.append(np.split(self.t[rows] - t_start, edges))
        return nested

    def _window_rows(self) -> list[np.ndarray]:
        rows = np.flatnonzero(~self.is_history)
        later_runs = np.arange(1, self.num_realizations)
        return np.split(rows, np.searchsorted(self.realization_index[rows], later_runs))


def _per_realization(value: Any, name: str, realizations: np.ndarray) -> Any:
    if isinstance(value, Mapping | pd.Series):
        return values_by_label(realizations, value, "realization")
    if np.ndim(value) == 0:
        return [value] * len(realizations)
    if len(value) != len(realizations):
        raise ValueError(
            f"{name} has {counted(len(value), 'time')} for "
            f"{counted(len(realizations), 'realization')}. Give one for all, or one for each."
        )
    return value


def _bounds(value: Any, name: str, realizations: np.ndarray, timeline: Timeline) -> np.ndarray:
    t = timeline.encode(_per_realization(value, name, realizations))
    if not np.isfinite(t).all():
        raise ValueError(f"{name} must be finite, not {value!r}.")
    return t


def _check_order(t_start: np.ndarray, t_end: np.ndarray, realizations: np.ndarray) -> None:
    if (t_end < t_start).any():
        raise ValueError(
            f"Realization {some(realizations[t_end < t_start])} ends before it starts. "
            "Give start and end for each realization, with start first."
        )
