"""Constant offsets between the clocks of different streams."""

import dataclasses

import numpy as np
from scipy.signal import lfilter

from contim_ppl.cumulants.alignment import Forest, align
from contim_ppl.cumulants.record import Record, check_size
from contim_ppl.cumulants.simulate import translate
from contim_ppl.data.intervals import Intervals
from contim_ppl.data.messages import some, warn
from contim_ppl.data.streams import EventStreams
from contim_ppl.support.arrays import ranges

MAX_STREAMS = 100
_HALF_BINS = 512
_MAX_PAIRS = 100_000_000
_DECAYS = np.geomspace(2, 256, 11)  # in bins


@dataclasses.dataclass(frozen=True, eq=False)
class ClockOffsets:
    """How late each stream's clock runs.

    Attributes:
        streams: Labels.
        offsets: Lateness in the streams' unit of time, with each group's middle stream at zero.
        group: Streams with the same number are linked by excitation. Offsets between different
            groups are unknown.
        step: The spacing of the offsets that were tried.
    """

    streams: np.ndarray
    offsets: np.ndarray
    group: np.ndarray
    step: float

    def remove(self, streams: EventStreams) -> EventStreams:
        """The events on one clock, with each window cut to the time that all streams cover."""
        early = dict(zip(self.streams.tolist(), -self.offsets, strict=True))
        t_start, t_end = streams.t_start - self.offsets.min(), streams.t_end - self.offsets.max()
        cut = streams.replace(t_start=t_start, t_end=np.maximum(t_start, t_end))
        run, low, high = streams.gaps
        gaps = Intervals.union(run, low - self.offsets.max(), high - self.offsets.min())
        return translate(cut.with_gaps(gaps), offset=early)


def clock_offsets(streams: EventStreams) -> ClockOffsets:
    """Estimate the offsets of up to 100 streams, as far apart as a twentieth of a realization.

    Each cross-correlation is taken to be sharpest at the true lag of zero, as it is for kernels
    that start at their peak. A delay that all of a stream's responses share cannot be told from a
    late clock, and is reported as one.
    """
    check_size(streams, MAX_STREAMS, "clock_offsets")
    record = Record.of(streams)
    rough = align(record, thorough=True)
    group = np.unique(rough.group, return_inverse=True)[1]
    step = record.whole_ticks(1.5 * rough.bandwidth.value / _HALF_BINS)
    start = np.round(rough.offset / step) * step
    # With a coarse clock the bins are wider than planned, so fewer of them cover the same lags.
    half = int(np.clip(np.ceil(1.5 * rough.bandwidth.value / step), 2, _HALF_BINS))
    score = _sharpness(*_correlograms(record.aligned(start), step, half))
    score *= (group[:, None] == group)[..., None]

    forest = Forest(record.num_streams)
    forest.join(score.max(axis=2), score.argmax(axis=2) - half)
    forest.offset = start + step * _polish(score, forest.offset.astype(int))
    if group.max() > 0:
        apart = group != np.bincount(group).argmax()
        warn(
            f"Streams {some(streams.streams[apart])} show no clear link to the others, so their "
            "offsets from them are unknown. Compare offsets only within one `group`."
        )
    return ClockOffsets(streams.streams, forest.centred(), group, step)


def _correlograms(record: Record, step: float, half: int) -> tuple[np.ndarray, np.ndarray]:
    """[i, j, lag bin]: pairs with i that much after j; and [i, j], the pairs per bin by chance."""
    d, reach, total_time = record.num_streams, (half + 0.5) * step, record.duration.sum()
    ends = [np.searchsorted(time, time + reach) for time in record.time]
    later = [end - np.arange(len(end)) - 1 for end in ends]
    # Past the budget, only every so-many-th event is paired with those after it.
    stride = 1 + sum(int(count.sum()) for count in later) // _MAX_PAIRS
    counts = np.zeros(d * d * (half + 1))
    for stream, time, partners in zip(record.stream, record.time, later, strict=True):
        anchors = np.arange(0, len(time), stride)
        for part in np.array_split(anchors, 1 + partners[anchors].sum() // 4_000_000):
            first = np.repeat(part, partners[part])
            second = ranges(part + 1, partners[part])
            lag = np.minimum(((time[second] - time[first]) / step + 0.5).astype(np.intp), half)
            np.add.at(counts, (stream[second] * d + stream[first]) * (half + 1) + lag, 1.0)
    forward = counts.reshape(d, d, half + 1)
    backward = forward.transpose(1, 0, 2)
    both = np.concatenate([backward[..., :0:-1], forward], axis=2)
    both[..., half] += backward[..., 0]
    events = record.counts()
    return both, np.outer(events, events) * step / (total_time * stride)


def _sharpness(counts: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """[i, j, lag bin]: how well two exponential tails that meet at that lag fit the surplus."""
    rows, columns = np.triu_indices(len(chance), 1)
    expected = chance[rows, columns, None]
    surplus = (counts[rows, columns] - expected) / np.sqrt(expected + 1)
    best = np.zeros_like(surplus)
    for keep in np.exp(-1 / _DECAYS):
        before = lfilter([1], [1, -keep], surplus) - surplus / 2
        after = lfilter([1], [1, -keep], surplus[:, ::-1])[:, ::-1] - surplus / 2
        fit = (np.maximum(before, 0) ** 2 + np.maximum(after, 0) ** 2) * (1 - keep**2)
        np.maximum(best, fit, out=best)
    score = np.zeros_like(counts)
    score[rows, columns], score[columns, rows] = best, best[:, ::-1]
    return score


def _polish(score: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Move one stream at a time to where the sum over all its pairs is highest."""
    d, _, bins = score.shape
    moves = np.arange(bins) - bins // 2
    for _ in range(20):
        before = offset.copy()
        for i in range(d):
            lag = np.clip(offset[i] + moves - offset[:, None] + bins // 2, 0, bins - 1)
            total = np.take_along_axis(score[i], lag, axis=1).sum(axis=0)
            if total.max() > total[bins // 2]:
                offset[i] += moves[total.argmax()]
        if (offset == before).all():
            break
    return offset
