"""Choose the bandwidth H from the data: the lag beyond which no more covariance turns up."""

from typing import NamedTuple

import numpy as np

from contim_ppl.cumulants.record import MAX_CELLS, Binned, Record, bin_events

BINS_PER_BANDWIDTH = 2.5  # the window [-H, H] is five bins

_STEPS = np.array([3, 4, 5])  # per doubling of the bin width, try H = (step + 1/2) bins
_QUIET, _CLEAR = 2.0, 4.0  # z-scores of growth that is noise, and that surely is not
_MAX_WIDENING = 32


class Bandwidth(NamedTuple):
    """The choice, and whether the search went as it should."""

    value: float
    stationary: bool  # the integrated covariance levels off and stays level


def bin_for(record: Record, bandwidth: float) -> Binned:
    """Counts in bins of which five span the window [-H, H]."""
    return bin_events(record, record.whole_ticks(bandwidth / BINS_PER_BANDWIDTH))


def search_range(record: Record) -> tuple[float, float]:
    """The narrowest bin and the widest bandwidth worth trying.

    The narrowest bins give about ten counts per event, which keeps the work linear in the events.
    """
    total_time = record.duration.sum()
    widest = min(total_time / 30, record.typical_duration / 6)
    cells = np.clip(10 * sum(map(len, record.time)), 200_000, MAX_CELLS // 2)
    narrowest = total_time * max(record.num_streams, 2) / cells
    return record.whole_ticks(min(narrowest, widest / 16)), widest


def choose_bandwidth(record: Record) -> Bandwidth:
    """The first H at which doubling it adds no more to the pooled covariance than noise would."""
    total_time, counts = record.duration.sum(), record.counts()
    narrowest, widest = search_range(record)
    smallest = BINS_PER_BANDWIDTH * narrowest
    # Each stream gets variance 1/d, so that a busy one does not drown the others.
    pool = np.sqrt(total_time / (np.maximum(counts, 1) * record.num_streams))
    lag, within, within_twice = _pooled_covariance(record, narrowest, widest, pool)
    if not len(lag):  # the record is only a few ticks long
        return Bandwidth(smallest, stationary=True)

    noise = np.sqrt(4 * lag / total_time)
    # With few coincidences the noise is that of a count, and far from normal.
    noise = np.hypot(noise, 3 / counts.sum())
    excess = (within - 1) / noise
    growth = (within_twice - within) / (np.maximum.accumulate(np.maximum(within, 1)) * noise)
    if max(excess.max(), growth.max()) < 3.5:
        typical_gap = total_time / counts.sum()
        # A faint excess at a long lag is likelier to be chance than excitation.
        near = excess * (lag < 3 * record.num_streams * typical_gap)
        guess = 1.5 * lag[near.argmax()] if near.max() > _QUIET else typical_gap
        return Bandwidth(max(smallest, min(guess, widest)), stationary=True)

    # Noise in the timestamps flattens the start of the curve, which must not pass for its end.
    seen = np.flatnonzero(excess >= min(_CLEAR, excess.max()))[0]
    index, stationary = _level_off(lag[seen:], growth[seen:], growth[seen:] * noise[seen:])
    stationary &= bool(lag[seen + index] < widest / 2)  # or else no level stretch was seen
    # Among few streams, each entry of G carries more of what the window cuts off.
    value = lag[seen + index] * (0.9 + 1 / record.num_streams)
    return Bandwidth(max(smallest, min(value, 2 * widest)), stationary)


def _level_off(lag: np.ndarray, growth: np.ndarray, relative: np.ndarray) -> tuple[int, bool]:
    """Where the curve levels off, and whether it does so as a stationary Hawkes process would."""
    quiet = growth < _QUIET
    if not quiet.any():
        return int(relative.argmin()), False
    first = int(quiet.argmax())
    largest_later = np.maximum.accumulate(np.abs(growth)[::-1])[::-1]
    settled = quiet & (largest_later < _CLEAR)
    # A second rise soon after the first is a delayed kernel. A far one, or a fall, is a rhythm or
    # a drift in the rates, and the window should stop short of it.
    if settled.any() and growth.min() > -_CLEAR:
        last = int(settled.argmax())
        if lag[last] <= _MAX_WIDENING * lag[first]:
            return last, True
    steepest = int(growth[: first + 1].argmax())
    dips = np.flatnonzero(relative[:steepest] < 0.5 * relative[steepest])
    return (int(relative[:steepest].argmin()) if len(dips) else first), False


def _pooled_covariance(
    record: Record, narrowest: float, widest: float, pool: np.ndarray
) -> np.ndarray:
    """Rows of H, and of the pooled stream's autocovariance integrated up to H and to about 2H."""
    binned = bin_events(record, narrowest, pool)
    rows: list[tuple[float, float, float]] = []
    steps = np.array([2, *_STEPS])
    while (steps[0] + 0.5) * binned.width <= widest:
        covariance = binned.lagged_covariances(2 * steps[-1] + 1)[:, 0, 0]
        within = 2 * np.cumsum(covariance) - covariance[0]
        twice = (within[2 * steps] + within[2 * steps + 1]) / 2
        rows += zip((steps + 0.5) * binned.width, within[steps], twice, strict=True)
        binned, steps = binned.coarsened(), _STEPS
    return np.array([row for row in rows if row[0] <= widest]).reshape(-1, 3).T
