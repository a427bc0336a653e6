"""The events of a window as plain arrays, and their counts in bins."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from contim_ppl.data.streams import EventStreams

MAX_CELLS = 200_000_000
MAX_STREAMS = 300  # of `nphc`, which takes the most


class Record(NamedTuple):
    """Per realization: each event's stream, its time since the start, and the duration."""

    stream: list[np.ndarray]
    time: list[np.ndarray]
    duration: np.ndarray
    num_streams: int
    resolution: float = 0.0

    @classmethod
    def of(cls, streams: EventStreams) -> Record:
        """The events inside the window of `streams`, in time order, split at its gaps."""
        streams = streams.split_at_gaps()
        if not len(streams) or not (streams.t_end > streams.t_start).any():
            raise ValueError("Cumulants need events at two or more different times.")
        stream, time = [], []
        bounds = np.searchsorted(streams.realization_index, np.arange(len(streams.t_start) + 1))
        is_history = streams.is_history
        for start, low, high in zip(streams.t_start, bounds[:-1], bounds[1:], strict=True):
            low += np.count_nonzero(is_history[low:high])
            stream.append(streams.stream_index[low:high].astype(np.intp))
            time.append(streams.t[low:high] - start)
        duration = streams.t_end - streams.t_start
        # Finding the clock's tick takes a sort, and only a coarse tick matters here.
        gaps = np.abs(np.diff(streams.t[:4000]))
        gaps = gaps[gaps > 0]
        is_fine = len(gaps) > 0 and gaps.min() * 500 < np.sort(gaps)[len(gaps) // 2]
        tick = 0.0 if is_fine else streams.resolution
        if tick * 8 > duration.max():  # the smallest of a handful of gaps, and no tick at all
            tick = 0.0
        return cls(stream, time, duration, streams.num_streams, tick)

    @property
    def typical_duration(self) -> float:
        """Half of all observed time lies in realizations at least this long."""
        ordered = np.sort(self.duration)
        return float(ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)])

    def counts(self) -> np.ndarray:
        """Events per stream."""
        return np.sum([np.bincount(s, minlength=self.num_streams) for s in self.stream], axis=0)

    def select(self, keep: np.ndarray) -> Record:
        """Only the streams where the mask `keep` holds, renumbered."""
        if keep.all():
            return self
        number = np.cumsum(keep) - 1
        return self._replace(
            stream=[number[s[keep[s]]] for s in self.stream],
            time=[t[keep[s]] for s, t in zip(self.stream, self.time, strict=True)],
            num_streams=int(keep.sum()),
        )

    def aligned(self, offsets: np.ndarray) -> Record:
        """With `offsets` subtracted, over the part of each window that every stream covers."""
        if self.resolution:
            offsets = np.round(offsets / self.resolution) * self.resolution
        duration = np.maximum(self.duration - np.ptp(offsets), 0.0)
        stream, time = [], []
        for s, t, end in zip(self.stream, self.time, duration, strict=True):
            t = t - (offsets - offsets.min())[s]
            inside = np.flatnonzero((t >= 0) & (t <= end))
            inside = inside[np.argsort(t[inside], kind="stable")]
            stream.append(s[inside])
            time.append(t[inside])
        return self._replace(stream=stream, time=time, duration=duration)

    def whole_ticks(self, width: float) -> float:
        """The nearest bin width that holds a whole number of the clock's ticks.

        Bins that hold now two ticks and now three would look like bursts of events.
        """
        if not self.resolution:
            return width
        return max(1, round(width / self.resolution)) * self.resolution


def check_size(streams: EventStreams, limit: int, job: str) -> None:
    """Refuse at once when there are more streams than `job` can take."""
    if not hasattr(streams, "stream_index"):
        raise TypeError(
            f"{job} takes EventStreams, not {type(streams).__name__}. Build them with "
            "EventStreams(stream, time), EventStreams.from_tick or EventStreams.from_edges."
        )
    if streams.num_streams > limit:
        raise ValueError(
            f"{job} takes at most {limit} streams, and these are {streams.num_streams:,}. "
            + many_streams_advice(streams.num_streams)
        )


def many_streams_advice(size: int) -> str:
    """What to do with this many streams when they are too many, naming only what would work."""
    advice = "Keep the busiest streams, or merge streams into groups"
    if size <= MAX_STREAMS:
        return f"{advice}, or use cp.nphc, which takes {MAX_STREAMS}."
    return (
        f"{advice}. If the labels name independent cases, such as customers, pass them as "
        "realization= instead. If they are people who contact each other, use EdgeEvents."
    )


class Binned(NamedTuple):
    """Counts in bins, with the realizations laid end to end."""

    counts: np.ndarray  # float32[bins, columns]
    sizes: np.ndarray  # bins per realization
    width: float

    def interior(self, margin: int) -> np.ndarray:
        """Mask of the bins with at least `margin` bins of their realization on either side."""
        inside = np.ones(len(self.counts), dtype=bool)
        joints = np.concatenate([[0], np.cumsum(self.sizes)])
        near = (joints[:, None] + np.arange(-margin, margin)).ravel()
        inside[near[(near >= 0) & (near < len(inside))]] = False
        return inside

    def coarsened(self) -> Binned:
        """Bins of twice the width; an odd bin at the end of a realization is dropped."""
        parts = np.split(self.counts, np.cumsum(self.sizes)[:-1])
        counts = np.concatenate([part[:-1:2] + part[1::2] for part in parts])
        return Binned(counts, self.sizes // 2, 2 * self.width)

    def lagged_covariances(self, max_lag: int) -> np.ndarray:
        """[lag, i, j]: covariance of column i with column j `lag` bins earlier, per unit time."""
        columns = self.counts.shape[1]
        mean = (column_sums(self.counts) / len(self.counts)).astype(np.float32)
        # Zeros between realizations keep every product within one of them.
        padded = np.zeros((len(self.counts) + max_lag * len(self.sizes), columns), np.float32)
        for index, (low, size) in enumerate(zip(_starts(self.sizes), self.sizes, strict=True)):
            at = low + index * max_lag
            np.subtract(self.counts[low : low + size], mean, out=padded[at : at + size])
        lags = np.arange(max_lag + 1)
        products = np.array([padded[k:].T @ padded[: len(padded) - k] for k in lags], dtype=float)
        pairs = np.maximum(self.sizes - lags[:, None], 0).sum(axis=1)
        return products / (np.maximum(pairs, 1) * self.width)[:, None, None]


def column_sums(counts: np.ndarray, chunk: int = 4096) -> np.ndarray:
    """Sums in float64, by chunks: one float32 sum stops counting at 2²⁴."""
    ones = np.ones(chunk, np.float32)
    total = np.zeros(counts.shape[1])
    for low in range(0, len(counts), chunk):
        part = counts[low : low + chunk]
        total += ones[: len(part)] @ part
    return total


def bin_events(record: Record, width: float, pool: np.ndarray | None = None) -> Binned:
    """Count events per bin and stream, or in one column where stream i weighs `pool[i]`."""
    columns = record.num_streams if pool is None else 1
    if record.duration.sum() / width * columns > MAX_CELLS:
        raise ValueError(
            f"Bins of width {width:g} need over {MAX_CELLS:,} counts. Use a larger bandwidth."
        )
    half_tick = record.resolution / 2  # edges fall between the times a clock can show
    sizes = ((record.duration + half_tick) / width + 1e-9).astype(np.intp)
    counts = np.empty((sizes.sum(), columns), np.float32)
    starts = _starts(sizes)
    for stream, time, low, size in zip(record.stream, record.time, starts, sizes, strict=True):
        cell = ((time + half_tick) / width).astype(np.intp)
        if pool is None:
            total = np.bincount(cell * columns + stream, minlength=size * columns)
        else:
            total = np.bincount(cell, pool[stream], minlength=size)
        counts[low : low + size] = total[: size * columns].reshape(size, columns)
    return Binned(counts, sizes, width)


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes
