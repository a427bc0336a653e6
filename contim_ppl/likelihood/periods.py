"""The periods of a rhythm: a day and a week, looked for if the unit of time is unknown."""

from functools import lru_cache

import numpy as np
from scipy.ndimage import median_filter

from contim_ppl.building.clocks import Clock, periodic
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.ticks import step_of
from contim_ppl.likelihood.overlap import TimeOverlap

_BINS = 1 << 16
_FEWEST_CYCLES = 10
_FALSE_ALARMS = 1e-3
_NEIGHBOURS = 101  # frequencies whose median power is the noise floor
_MOST_PERIODS = 50_000  # in the window; with more, the unit of time is in doubt
_PRIOR_COUNT = 0.5
_LEAST_AGREEMENT = 0.6  # three standard errors of a correlation over 24 cells


def usual_periods(events: EdgeEvents) -> tuple[list[float], float | None]:
    """Of a day and a week, those that the window and the timestamps can show; and the day."""
    day, span = events.timeline.day or strongest_period(events), events.t_end - events.t_start
    choices = [day, 7 * day] if day else []
    return [period for period in choices if 3 * step_of(events) <= period <= span / 1.5], day


def rhythm_cells(period: float, day: float | None) -> int:
    """How many cells a rhythm of this period has."""
    return 168 if day and period > day else 24


def repeating_rhythm(events: EdgeEvents) -> tuple[Clock, np.ndarray] | None:
    """The events' pace over a week or a day, of mean one, as far as it repeats; or None.

    The profiles of the odd and the even periods must agree, which bursts that come once do not.
    """
    periods, day = usual_periods(events)
    risk, span = RiskSet(events), events.t_end - events.t_start
    for period in [period for period in periods if 2 <= span / period <= _MOST_PERIODS][::-1]:
        clock = periodic(events, period, rhythm_cells(period, day))
        double = Clock("periodic", (*clock.cuts, *(clock.edges[1:] + clock.span).tolist()))
        cells = double.cell_at(events.t[risk.scored], events.timeline)
        counts = np.bincount(cells, minlength=double.size).reshape(2, -1)
        usual = TimeOverlap(risk, double, None).at(None).sum(axis=0).reshape(2, -1)
        usual *= (counts.sum(axis=1) / np.maximum(usual.sum(axis=1), 1e-300))[:, None]
        odd, even = (counts + _PRIOR_COUNT) / (usual + _PRIOR_COUNT) - 1
        agreement = odd @ even / (np.linalg.norm(odd) * np.linalg.norm(even) + 1e-300)
        if agreement > _LEAST_AGREEMENT:
            pace = (counts.sum(axis=0) + _PRIOR_COUNT) / (usual.sum(axis=0) + _PRIOR_COUNT)
            # Spearman and Brown's formula gives the reliability of the two halves together.
            return clock, 1 + (pace / pace.mean() - 1) * 2 * agreement / (1 + agreement)
    return None


@lru_cache(maxsize=2)
def strongest_period(events: EdgeEvents) -> float | None:
    """The period of the highest peak of the periodogram, in model time, if it is no accident.

    Bursts raise the power at all low frequencies, so a peak is judged against its neighbours.
    """
    span = events.t_end - events.t_start
    share = (np.unique(events.t[events.num_history :]) - events.t_start) / (span or 1.0)
    highest = int(min(_BINS / 8, span / step_of(events) / 6, len(share)))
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
