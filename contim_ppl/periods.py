"""Looks for the period of a rhythm in events whose unit of time is unknown."""

from functools import lru_cache

import numpy as np
from scipy.ndimage import median_filter

from contim_ppl.data.edges import EdgeEvents

_BINS = 1 << 16
_FEWEST_CYCLES = 10
_FALSE_ALARMS = 1e-3
_NEIGHBOURS = 101  # frequencies whose median power is the noise floor


@lru_cache(maxsize=2)
def strongest_period(events: EdgeEvents) -> float | None:
    """The period of the highest peak of the periodogram, in model time, if it is no accident.

    Bursts raise the power at all low frequencies, so a peak is judged against its neighbours.
    """
    span = events.t_end - events.t_start
    share = (np.unique(events.t[events.num_history :]) - events.t_start) / (span or 1.0)
    highest = int(min(_BINS / 8, span / events.resolution / 6, len(share)))
    if highest < _FEWEST_CYCLES + _NEIGHBOURS:
        return None
    counts = np.bincount((share * (_BINS - 1)).round().astype(int), minlength=_BINS)
    # Padding fourfold finds peaks that fall between whole numbers of cycles.
    power = np.abs(np.fft.rfft(counts - counts.mean(), 4 * _BINS)[: 4 * highest]) ** 2
    floor = median_filter(power[::4], _NEIGHBOURS, mode="reflect").repeat(4) / np.log(2)
    is_peak = power > 1.5 * np.log(highest / _FALSE_ALARMS) * floor
    is_peak[: 4 * _FEWEST_CYCLES] = False
    if not is_peak.any():
        return None
    cycles = (np.argmax(power * is_peak) + np.linspace(-1, 1, 41)) / 4
    sample = share[:: len(share) // 20_000 + 1]
    exact = [abs(np.exp(2j * np.pi * each * sample).sum()) for each in cycles]
    return float(span / cycles[np.argmax(exact)])
