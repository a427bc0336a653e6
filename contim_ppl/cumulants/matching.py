"""Find the excitation matrix whose cumulants match the measured ones."""

from typing import NamedTuple

import numpy as np

from contim_ppl.cumulants.moments import Linearized, Moments, measure, symmetric_start
from contim_ppl.cumulants.propagation import Propagation
from contim_ppl.cumulants.record import Binned
from contim_ppl.cumulants.shrinkage import Belief
from contim_ppl.cumulants.windows import WINDOW_BINS, Windows

_FIRST_SWEEPS, _LATER_SWEEPS, _MAX_PASSES = 6, 30, 3
_PILOT_EVENTS = 4000  # of the rarest stream
_PILOT_CELLS = 600_000
_SLACK = 0.1
_MAX_REVERSALS = 20
_HOPELESS = 30  # in chi-square


class Match(NamedTuple):
    """The outcome of matching; matrices are d×d."""

    belief: Belief
    cavity_mean: np.ndarray  # what the data say of an entry without its own prior
    cavity_sd: np.ndarray
    moments: Moments
    misfit: float  # chi-square per degree of freedom


def match(binned: Binned) -> Match:
    """Estimate G from counts in bins of a fifth of the window."""
    windows = Windows(binned)
    d, opening = len(windows.rate), _opening(binned, windows)
    pilot = symmetric_start(opening)
    # Far from the answer the linearized covariance is off by more than its noise. Slack on it
    # leaves the first choice of directions to the skewness.
    state = Propagation(measure(opening, pilot, _SLACK), pilot)
    state.run(_FIRST_SWEEPS)
    # The weights are best in the basis of the answer, so measure again until that holds still.
    for _ in range(_MAX_PASSES):
        state.restart(measure(windows, state.linear.excitation))
        state.run(_LATER_SWEEPS)
        if np.sum((state.linear.a * np.sqrt(windows.rate) - np.eye(d)) ** 2) < 0.15**2 * d:
            break
    moments, precision = state.linear.moments, state.cavity_precision
    freedom = max(moments.size - np.sum(precision / (precision + state.precision)), 1)
    misfit = float(np.sum(state.linear.residual**2) / freedom)
    # The weights ignore correlation between pairs; the spread over time blocks does not.
    ratio = np.maximum(state.solver.noise_ratio(moments.block_errors), 0.8)
    ratio *= max(1.0, misfit / (1 + 2 * np.sqrt(2 / freedom)))
    sd = np.sqrt(ratio / precision)
    return Match(_admit_reversals(state), state.cavity_mean, sd, moments, misfit)


def _admit_reversals(state: Propagation) -> Belief:
    """Widen the belief for edges that fit about as well when they point the other way.

    Rotating two rows of Λ^(-1/2)(I - G) reverses an edge and leaves the covariance as it was. The
    misfit can have a second minimum there, of which the local curvature knows nothing.
    """
    linear, (mean, variance, absent) = state.linear, state.belief
    excitation, scale = linear.excitation, np.sqrt(linear.moments.rate)[:, None]
    identity = np.eye(len(mean))
    factor, candidates = (identity - excitation) / scale, []
    for i, j in np.argwhere((mean**2 * state.cavity_precision > 9) & (identity == 0)):
        cosine, sine = np.array([factor[j, j], -factor[i, j]]) / np.hypot(*factor[[i, j], j])
        rows = [i, j]
        turned = identity[rows] - scale[rows] * ([[cosine, sine], [-sine, cosine]] @ factor[rows])
        # Entries that are absent, or would turn negative, pay for the move as the data say.
        unwanted = np.where(absent[rows] > 0.5, turned, np.minimum(turned, 0))
        unwanted[1, i] = 0
        candidates.append((np.sum(unwanted**2 * state.cavity_precision[rows]), rows, turned))

    variance, absent = variance.copy(), absent.copy()
    for cost, rows, turned in sorted(candidates, key=lambda c: c[0])[:_MAX_REVERSALS]:
        if cost > _HOPELESS:
            break
        rival = excitation.copy()
        rival[rows] = turned
        cost += np.sum(Linearized(linear.moments, rival).residual ** 2 - linear.residual**2)
        # Half the usual exponent, since the rival is not refitted and the weights favour no change.
        weight = 1 / (1 + np.exp(np.clip(cost / 4, 0, 100)))
        variance += weight * (rival - excitation) ** 2
        i, j = rows
        absent[i, j], absent[j, i] = max(absent[i, j], weight), min(absent[j, i], 1 - weight)
    return Belief(mean, variance, absent)


def _opening(binned: Binned, windows: Windows) -> Windows:
    """The start of a long record, which is enough to find a basis; all of a short one."""
    parts = min(int(windows.total.min()) // _PILOT_EVENTS, binned.counts.size // _PILOT_CELLS)
    if parts < 2:
        return windows
    ends = np.minimum(np.cumsum(binned.sizes), len(binned.counts) // parts)
    head = Binned(binned.counts[: ends[-1]], np.diff(ends, prepend=0), binned.width)
    if not head.interior(WINDOW_BINS // 2).any():
        return windows
    opening = Windows(head)
    return opening if opening.total.min() > _PILOT_EVENTS / 2 else windows
