"""How finely times were recorded."""

from fractions import Fraction

import numpy as np

from contim_ppl.data.timeline import Timeline

_MAX_STEPS_IN_SMALLEST_GAP = 1_000
_TOLERANCE = 1e-5  # of a step; relative, so that the unit of time does not matter
_REACH = 8  # a step measured on one gap is trusted on gaps this many times as long
_SHARE_OF_WINDOW = 1e-4


def resolution_of(t: np.ndarray, gaps: np.ndarray, window: float, timeline: Timeline) -> float:
    """The step of the lattice the times lie on, or else their smallest gap.

    With fewer than two distinct times it is a ten-thousandth of the window, or else 1.

    Args:
        t: Model times.
        gaps: Differences between successive times.
        window: Length of the window.
        timeline: The timeline of `t`.
    """
    rounded_origin = timeline.origin if timeline.kind == "number" and not timeline.is_integer else 0
    noise = 2 * float(np.spacing(np.abs(t).max(initial=0) + abs(rounded_origin)))
    gaps = np.unique(gaps[gaps > noise])
    if not len(gaps):
        return window * _SHARE_OF_WINDOW if window > 0 else 1.0
    return _lattice_step(gaps, noise) or float(gaps[0])


def _lattice_step(gaps: np.ndarray, noise: float) -> float | None:
    """An approximate common divisor of sorted gaps, refined on ever longer ones."""
    step, done = float(gaps[0]), 1
    while done < len(gaps):
        trusted = _REACH * gaps[done - 1]
        batch = gaps[done : max(done + 1, np.searchsorted(gaps, trusted))]
        slack = min(max(_TOLERANCE, _REACH * noise / step), 0.02) * max(1, batch[-1] / trusted)
        steps = batch / step
        misfits = steps[np.abs(steps - np.rint(steps)) > slack]
        if len(misfits):
            most_parts = _MAX_STEPS_IN_SMALLEST_GAP // round(gaps[0] / step)
            parts = Fraction(misfits[0]).limit_denominator(most_parts).denominator
            if parts == 1:
                return None
            step /= parts
        else:
            step, done = float(batch[-1] / np.rint(steps[-1])), done + len(batch)
    return step
