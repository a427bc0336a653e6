"""Estimates of the integrated cumulants, in time linear in the number of events."""

from typing import Any

import numpy as np

from contim_ppl.cumulants.bandwidth import bin_for, choose_bandwidth
from contim_ppl.cumulants.record import Record, check_size
from contim_ppl.cumulants.theory import MAX_TENSOR_STREAMS, Cumulants, symmetrized
from contim_ppl.cumulants.windows import Windows
from contim_ppl.data.streams import EventStreams

_CHUNK_CELLS = 1_000_000


def estimate_cumulants(
    streams: EventStreams, bandwidth: Any = None, method: str = "binned"
) -> Cumulants:
    """Estimate the mean [d], covariance [d, d] and skewness [d, d, d] of up to 100 streams.

    Args:
        streams: The events.
        bandwidth: H; events further apart count as unrelated. By default the data choose it.
        method: "binned" counts in bins of H/2.5 and has no bias from the ends of the record.
            "exact" is the estimator of Achab et al., "Uncovering Causality from Multivariate
            Hawkes Integrated Cumulants", with a window of ±H round every event. It is slower, and
            biased unless each realization is much longer than rate × H².
    """
    check_size(streams, MAX_TENSOR_STREAMS, "estimate_cumulants")
    if method not in ("binned", "exact"):
        raise ValueError(f'method must be "binned" or "exact", not {method!r}.')
    record = Record.of(streams)
    given = bandwidth is not None and streams.timeline.positive_duration(bandwidth, "bandwidth")
    bandwidth = given or choose_bandwidth(record).value
    return _binned(record, bandwidth) if method == "binned" else _exact(record, bandwidth)


def _binned(record: Record, bandwidth: float) -> Cumulants:
    windows, d = Windows(bin_for(record, bandwidth)), record.num_streams
    third, total_time = np.zeros((d, d, d)), windows.time.sum()
    for _, x, y in windows.chunks():
        x, y = x.reshape(-1, d), y.reshape(-1, d)
        for i in range(d):
            third[i] += (y * x[:, i, None]).T @ y
    return Cumulants(
        windows.total / total_time,
        windows.unbiased(windows.covariance(), 2),
        windows.unbiased(symmetrized(third) / total_time, 3),
    )


def _exact(record: Record, bandwidth: float) -> Cumulants:
    d, total_time = record.num_streams, record.duration.sum()
    rate = record.counts() / total_time
    second, third, overlap = np.zeros((d, d)), np.zeros((d, d, d)), np.zeros((d, d))
    step = _CHUNK_CELLS // d
    for stream, time in zip(record.stream, record.time, strict=True):
        times = [time[stream == i] for i in range(d)]
        running = [np.concatenate([[0], np.cumsum(t, dtype=np.longdouble)]) for t in times]
        for i, own in enumerate(times):
            for low in range(0, len(own), step):
                at = own[low : low + step]
                ends = at + np.array([[-bandwidth], [bandwidth]])
                near = np.vstack([np.diff(t.searchsorted(ends, "right"), axis=0) for t in times])
                surplus = near - 2 * bandwidth * rate[:, None]
                second[i] += surplus.sum(axis=1)
                third[i] += surplus @ surplus.T
                for j in range(i + 1):
                    overlap[i, j] += _overlap(at, times[j], running[j], 2 * bandwidth)
    overlap += np.tril(overlap, -1).T
    chance = overlap / total_time - 4 * bandwidth**2 * np.outer(rate, rate)
    third = third / total_time - rate[:, None, None] * chance
    return Cumulants(rate, symmetrized(second) / total_time, symmetrized(third))


def _overlap(at: np.ndarray, times: np.ndarray, running: np.ndarray, reach: float) -> float:
    """Σ max(reach - |a - t|, 0) over both sorted sets, from the running sums of `times`."""
    total = 0.0
    # A triangle is the second difference of the ramp max(x - t, 0).
    for weight, edge in ((1, at + reach), (-2, at), (1, at - reach)):
        below = np.searchsorted(times, edge)
        total += weight * (below * edge.astype(np.longdouble) - running[below])
    return float(np.sum(total))
