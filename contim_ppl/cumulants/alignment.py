"""Bring streams whose clocks are far apart to within one window of each other."""

from typing import NamedTuple

import numpy as np

from contim_ppl.cumulants.bandwidth import Bandwidth, bin_for, choose_bandwidth, search_range
from contim_ppl.cumulants.record import Binned, Record, bin_events, column_sums

_CLEAR_PEAK = 5.5  # z-score; up to a million lags and pairs are searched
_MAX_ROUNDS = 4


class Forest:
    """Groups of streams, and each stream's offset within its group."""

    def __init__(self, num_streams: int) -> None:
        self.group = np.arange(num_streams)
        self.offset = np.zeros(num_streams)

    def join(self, strength: np.ndarray, lag: np.ndarray) -> float:
        """Link groups by their strongest pairs, so that offset[i] - offset[j] = lag[i, j].

        Pairs whose strength is not positive are never linked. Returns the longest lag used.
        """
        longest = 0.0
        rows, columns = np.nonzero(np.triu(strength > 0, 1))
        for at in np.argsort(-strength[rows, columns]):
            i, j = rows[at], columns[at]
            if self.group[i] != self.group[j]:
                moved = self.group == self.group[j]
                self.offset[moved] += self.offset[i] - self.offset[j] - lag[i, j]
                self.group[moved] = self.group[i]
                longest = max(longest, abs(lag[i, j]))
        return longest

    def centred(self) -> np.ndarray:
        """Offsets with each group's middle stream at zero."""
        offset = self.offset.copy()
        for group in set(self.group):
            member = self.group == group
            offset[member] -= np.sort(offset[member])[(member.sum() - 1) // 2]
        return offset


class Aligned(NamedTuple):
    """Counts ready for matching."""

    binned: Binned
    bandwidth: Bandwidth
    offset: np.ndarray  # what was subtracted from each stream's times
    group: np.ndarray  # streams with equal numbers are linked by clear cross-correlations


def align(record: Record, thorough: bool = False) -> Aligned:
    """Choose the bandwidth, first shifting streams whose cross-correlations peak far out.

    Unless `thorough`, a quick look in wide bins decides whether to search at all.
    """
    max_lag, offset = record.typical_duration / 20, np.zeros(record.num_streams)
    shifted, bandwidth = record, choose_bandwidth(record)
    if not thorough:
        binned = bin_for(record, bandwidth.value)
        forest, farthest = _link_peaks(binned.coarsened(), 4, max_lag)
        if not farthest:
            return Aligned(binned, bandwidth, offset, forest.group)
    for _ in range(_MAX_ROUNDS):
        width = record.whole_ticks(max(bandwidth.value / 10, search_range(record)[0]))
        forest, farthest = _link_peaks(bin_events(shifted, width), 32, max_lag)
        proposal = offset + forest.centred()
        if farthest < 2 * width or np.ptp(proposal) > record.typical_duration / 4:
            break
        offset, shifted = proposal, record.aligned(proposal)
        bandwidth = choose_bandwidth(shifted)
    return Aligned(bin_for(shifted, bandwidth.value), bandwidth, offset, forest.group)


def _link_peaks(binned: Binned, lags: int, max_lag: float) -> tuple[Forest, float]:
    """Link streams by peaks of cross-correlation, in narrow bins first and then in wider ones."""
    d = binned.counts.shape[1]
    forest, farthest = Forest(d), 0.0
    while len(set(forest.group)) > 1 and 2 * binned.width < max_lag:
        half = binned.lagged_covariances(lags + 2)
        both = np.concatenate([half[:0:-1].mT, half])
        # Height above the neighbours, since a shared drift lifts all lags alike.
        height = both[2:-2] - (both[:-4] + both[4:]) / 2
        own, total_time = np.diag(half[0]), len(binned.counts) * binned.width
        variance = np.outer(own, own) / len(binned.counts)
        # A handful of coincidences between bursts proves nothing.
        burst = own * total_time / np.maximum(column_sums(binned.counts), 1)
        few = 3 * np.maximum(np.outer(burst, burst), 1) / total_time
        score = height.max(axis=0) / np.sqrt(1.5 * variance + few**2)
        lag = (height.argmax(axis=0) - lags) * binned.width
        # A peak at the end of the range may be the flank of one beyond it.
        strength = (score - _CLEAR_PEAK) * (np.abs(lag) < min((lags - 0.5) * binned.width, max_lag))
        farthest = max(farthest, forest.join(strength, lag))
        binned = binned.coarsened()
    return forest, farthest
