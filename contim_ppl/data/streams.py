"""Labelled streams of event times, over one or several realizations."""

import dataclasses
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd

from contim_ppl.data import base
from contim_ppl.data import realizations as bounds
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.frames import from_table
from contim_ppl.data.intervals import Intervals
from contim_ppl.data.lattice import resolution_of
from contim_ppl.data.messages import counted, some
from contim_ppl.data.names import extend_names, index_names, listed_names
from contim_ppl.data.ordering import sort_streams
from contim_ppl.data.risk import check_gaps
from contim_ppl.data.silence import warn_of_silent_realizations
from contim_ppl.data.summary import Summary, count_row, length_row, resolution_notes, tie_rows
from contim_ppl.data.table import table_of_frame
from contim_ppl.data.timeline import Timeline

_ROW_FIELDS = ("stream_index", "realization_index", "t", "is_history")
_GAP_FIELDS = ("gap_realization", "t_gap_start", "t_gap_end")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class EventStreams(base.Events):
    """Event times of several streams, observed once or in independent realizations.

    Args:
        stream: Label of each event's stream.
        time: Numbers, datetimes, timedeltas, or text for one of these, in any order.
        realization: Label of each event's realization; by default there is one, called 0.
        start: Start of the window: one time, a list in the order of `realizations`, or a dict by
            label. Earlier events are history. "first" is each realization's first event, which is
            the default unless the realizations are so short that it would bias the rates.
        end: End of the window, likewise, or "last". Later events are left out.
        unit: What numeric times are in, such as "s", "ms", "hours" or "days".
        streams: Further streams with no events.
        realizations: Further realizations with no events. Labels in a dict of `start` or `end`
            count too.
        gaps: `[(from, to), ...]`, periods with no recording in every realization; or a dict of
            such lists by label.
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
        gap_realization: The realization of each period with no recording, which runs from
            `t_gap_start` to `t_gap_end`. `gaps` has the three together.
    """

    streams: np.ndarray
    realizations: np.ndarray
    stream_index: np.ndarray
    realization_index: np.ndarray
    is_history: np.ndarray
    t_start: np.ndarray
    t_end: np.ndarray
    num_dropped: int
    gap_realization: Any = ()
    t_gap_start: Any = ()
    t_gap_end: Any = ()

    _dtypes: ClassVar[dict[str, type]] = {
        **dict.fromkeys(["stream_index", "realization_index", "gap_realization"], np.int32),
        **dict.fromkeys(["t", "t_start", "t_end", "t_gap_start", "t_gap_end"], np.float64),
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
        realizations: Any = None,
        gaps: Any = None,
        timezone: Any = None,
        dayfirst: bool | None = None,
        time_format: str | None = None,
        drop_missing: bool = False,
    ) -> None:
        cells = {"stream": stream} | ({} if realization is None else {"realization": realization})
        (stream, *grouping), t, timeline, num_incomplete = base.timed_rows(
            cells, time, unit, timezone, drop_missing, dayfirst=dayfirst, time_format=time_format
        )
        names, (index, _) = index_names(stream, listed_names(streams, "streams"))
        named = bounds.named_realizations(realizations, start, end)
        runs, (run, *_) = index_names(*(grouping or [listed_names(1, "realization")]), *named)
        index, run, t = sort_streams(index, run if grouping else np.full_like(index, run[0]), t)

        t_start, t_end = bounds.windows(run, t, runs, timeline, start=start, end=end)
        is_kept = base.check_window(t, t_start[run], t_end[run], timeline)
        bounds.check_order(t_start, t_end, runs)
        self._store(
            timeline=timeline,
            streams=names,
            realizations=runs,
            stream_index=index[is_kept],
            realization_index=run[is_kept],
            t=t[is_kept],
            is_history=(t < t_start[run])[is_kept],
            t_start=t_start,
            t_end=t_end,
            num_dropped=num_incomplete + int((~is_kept).sum()),
            **_gap_fields(bounds.encode_stream_gaps(gaps, runs, timeline)),
        )
        check_gaps(self.gaps, self.realization_index, self.t, timeline)
        warn_of_silent_realizations(self, self.realization_index, self.is_history, self.gaps, runs)

    @classmethod
    def empty(
        cls,
        streams: Any,
        start: Any,
        end: Any,
        unit: str | None = None,
        *,
        realizations: Any = None,
        gaps: Any = None,
        timezone: Any = None,
    ) -> Self:
        """Windows with no events, to simulate into.

        `streams` and `realizations` are labels or counts. By default there is one realization,
        or as many as `start` or `end` lists.
        """
        named = bounds.named_realizations(realizations, start, end)
        if realizations is None and not any(map(len, named)):
            named = [listed_names(max(np.size(start), np.size(end)), "realizations")]
        names, _ = index_names(listed_names(streams, "streams"))
        runs, _ = index_names(*named)
        if not len(names) or not len(runs):
            raise ValueError("Give at least one stream and one realization.")
        timeline = Timeline.for_times(bounds.per_realization(start, "start", runs), unit, timezone)
        t_start = bounds.encode_bounds(start, "start", runs, timeline)
        t_end = bounds.encode_bounds(end, "end", runs, timeline)
        bounds.check_order(t_start, t_end, runs)
        return cls.from_fields(
            timeline=timeline,
            streams=names,
            realizations=runs,
            t_start=t_start,
            t_end=t_end,
            num_dropped=0,
            **dict.fromkeys(_ROW_FIELDS, ()),
            **_gap_fields(bounds.encode_stream_gaps(gaps, runs, timeline)),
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
        choices = {"stream": stream, "time": time, "realization": realization}
        return from_table(cls, table_of_frame(frame), choices, None, options)

    @classmethod
    def from_tick(
        cls,
        timestamps: Any,
        end: Any = None,
        unit: str | None = None,
        *,
        start: Any = None,
        gaps: Any = None,
        timezone: Any = None,
    ) -> Self:
        """From tick's format: one array per stream, or a list of such lists, one per realization.

        Streams and realizations are numbered from 0. The other arguments are those of the class,
        except that windows start at time 0 by default, as in tick. Times that plainly do not count
        from there, such as Unix times, start at their first event.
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
        arrays = [[np.asarray(times, np.float64) for times in run] for run in runs]
        times = [np.concatenate([np.empty(0), *run]) for run in arrays]
        sizes = [len(own) for run in arrays for own in run]
        run, stream = np.divmod(np.repeat(np.arange(len(sizes)), sizes), len(runs[0]))
        start = 0.0 if start is None and bounds.counts_from_zero(times) else start
        options = {"streams": len(runs[0]), "realizations": len(runs), "gaps": gaps}
        time = np.concatenate(times)
        return cls(stream, time, run, start, end, unit, timezone=timezone, **options)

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
        streams = cls.from_fields(
            timeline=events.timeline,
            streams=events.nodes[events.can_send],
            realizations=np.arange(1),
            stream_index=(np.cumsum(events.can_send) - 1)[node],
            realization_index=np.zeros(len(t)),
            t=t,
            is_history=is_history,
            t_start=[events.t_start],
            t_end=[events.t_end],
            num_dropped=events.num_dropped,
            **_gap_fields(Intervals(np.zeros(len(events.t_gaps)), *events.t_gaps.T)),
        ).split_at_gaps()
        if not streams.num_realizations:
            raise ValueError("Nothing was recorded in this window. Take one outside the gaps.")
        return streams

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
    def gaps(self) -> Intervals:
        """The periods with no recording, in model time. Their owners are realizations."""
        return Intervals(self.gap_realization, self.t_gap_start, self.t_gap_end)

    @property
    def duration(self) -> float:
        """The recorded time of all windows together, in model units."""
        recorded = self.gaps.complement(self.t_start, self.t_end)
        return float(np.sum(recorded.high - recorded.low))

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
            cut = bounds.encode_bounds(at, "at", self.realizations, self.timeline)
            cut = cut.clip(self.t_start, self.t_end)
        else:
            cut = self.t_start + share * (self.t_end - self.t_start)
            for run, rows in enumerate(self._window_rows()):
                cut[run] = base.time_at_share(self.t[rows], share) if len(rows) else cut[run]
        is_early = self.t <= cut[self.realization_index]
        early = {name: getattr(self, name)[is_early] for name in _ROW_FIELDS}
        train = self.replace(t_end=cut, **early)
        test = self.replace(t_start=cut, is_history=is_early)
        base.check_parts(train, test)
        return train, test

    def split_at_gaps(self) -> Self:
        """Each stretch between gaps as a realization, numbered from 0; itself if it has no gaps."""
        if not len(self.gaps.owner):
            return self
        stretches = self.gaps.complement(self.t_start, self.t_end)
        stretch = stretches.next_after(self.realization_index, np.nextafter(self.t, -np.inf))
        # A gap that reaches an end of the window leaves a stretch with no length and no events.
        is_kept = stretches.high > stretches.low
        is_kept[stretch[~self.is_history]] = True
        kept = stretches.at(is_kept)
        stretch = np.searchsorted(np.flatnonzero(is_kept), stretch)
        rows = np.r_[kept.owner, -1][stretch] == self.realization_index
        return self.replace(
            realizations=np.arange(len(kept.owner)),
            realization_index=stretch[rows],
            t_start=kept.low,
            t_end=kept.high,
            **{name: getattr(self, name)[rows] for name in ("stream_index", "t", "is_history")},
            **dict.fromkeys(_GAP_FIELDS, ()),
        )

    def with_gaps(self, gaps: Intervals) -> Self:
        """A copy with these gaps in place of its own. Like `replace`, it checks nothing."""
        return self.replace(**_gap_fields(gaps))

    def aligned_to(self, other: "EventStreams") -> Self:
        """The same events on `other`'s timeline, with its streams first and new ones after them."""
        streams, place = extend_names(other.streams, self.streams)
        moved = ("t", "t_start", "t_end", "t_gap_start", "t_gap_end")
        fields = {own: self.timeline.convert(getattr(self, own), other.timeline) for own in moved}
        fields |= {"streams": streams, "stream_index": place[self.stream_index]}
        return self.replace(timeline=other.timeline, **fields)

    def summary(self) -> Summary:
        """What was read: events, streams, span, resolution, ties and more, as a dict."""
        is_scored, timeline = ~self.is_history, self.timeline
        t, stream = self.t[is_scored], self.stream_index[is_scored]
        run = self.realization_index[is_scored]
        is_tied = (np.diff(t) == 0) & (np.diff(run) == 0)
        counts = np.bincount(stream, minlength=self.num_streams)
        start, end = timeline.decode(self.t_start.min()), timeline.decode(self.t_end.max())
        rows = [
            count_row("events", len(t)),
            count_row("history", len(self.t) - len(t)),
            ("streams", self.num_streams, f"{self.num_streams:,}: {some(self.streams, 4)}"),
            count_row("empty_streams", int((counts == 0).sum())),
            count_row("realizations", self.num_realizations),
            count_row("empty_windows", self.num_realizations - len(np.unique(run)), "of those"),
            ("start", start, str(start)),
            ("end", end, str(end)),
            length_row("span", float((self.t_end - self.t_start).sum()), timeline),
            length_row("resolution", self.resolution, timeline),
            *tie_rows(is_tied, np.diff(stream) == 0),
            count_row("dropped", self.num_dropped, "incomplete, or later than end"),
            count_row("gaps", len(self.gaps.owner), "declared, with no recording"),
            length_row("longest_silence", _longest_silence(self.split_at_gaps()), timeline),
        ]
        return Summary(rows, resolution_notes(is_tied, self.resolution, timeline))

    def to_frame(self) -> pd.DataFrame:
        """The windows' events, with columns stream, time and realization."""
        realization = self.realizations[self.realization_index[~self.is_history]]
        return pd.DataFrame({"stream": self.stream, "time": self.time, "realization": realization})

    def to_tick(self) -> list[list[np.ndarray]]:
        """tick's format, `[realization][stream]`, in model units since each window's start.

        tick has no gaps, so each stretch between them is a realization of its own.
        """
        if len(self.gaps.owner):
            return self.split_at_gaps().to_tick()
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


def _longest_silence(events: EventStreams) -> float:
    t, run = events.t[~events.is_history], events.realization_index[~events.is_history]
    first, last = events.t_end.copy(), events.t_start.copy()
    np.minimum.at(first, run, t)
    np.maximum.at(last, run, t)
    quiet = np.diff(t)[np.diff(run) == 0], first - events.t_start, events.t_end - last
    return float(np.concatenate(quiet).max(initial=0))


def _gap_fields(gaps: Intervals) -> dict[str, np.ndarray]:
    return dict(zip(_GAP_FIELDS, gaps, strict=True))
