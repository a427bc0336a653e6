"""A prior for the entries of G whose shape is learned: a spike at zero and a ladder of sizes.

The weight of the spike is the sparsity, so a sparse G is pruned and a dense one is only shrunk.
"""

from typing import NamedTuple

import numpy as np

_RUNG_RATIO = 1.7
_RUNG_WIDTH = 0.3  # a rung is a normal distribution with this standard deviation over its mean
_EM_STEPS = 3
_IMAGINARY = 10
_PAIRS_AT_ONCE = 256


class Belief(NamedTuple):
    """What is believed about each entry."""

    mean: np.ndarray
    variance: np.ndarray
    absent: np.ndarray  # probability of being exactly zero


class LadderPrior:
    """A mixture of normals, fitted by EM to the cavity distributions of some entries.

    The first component is the spike. The last one moves and narrows to fit the typical edge.
    """

    def __init__(self, smallest: float, largest: float, typical: float) -> None:
        rungs = 1 + int(np.ceil(np.log(largest / smallest) / np.log(_RUNG_RATIO)))
        self.location = np.concatenate([[0.0], np.geomspace(smallest, largest, rungs), [typical]])
        self.variance = (_RUNG_WIDTH * self.location) ** 2
        self.vague = np.concatenate([[0.5], np.full(rungs, 0.35 / rungs), [0.15]])
        self.weight = self.vague

    @classmethod
    def spanning(cls, mean: np.ndarray, sd: np.ndarray, per_row: int) -> "LadderPrior":
        """Rungs from the noise, or a small share of one row's entries, to the largest mean."""
        smallest = np.clip(np.sort(sd)[len(sd) // 4], 1e-3 / per_row, 0.1 / per_row)
        weight = np.maximum(mean, 0) / sd**2
        typical = max(smallest, weight @ mean / max(weight.sum(), 1e-300))
        return cls(smallest, max(0.8, np.max(mean - 2 * sd)), typical)

    def update(self, mean: np.ndarray, noise: np.ndarray) -> Belief:
        """Return the entries' posterior given cavities N(mean, noise), and refit the prior."""
        total = noise[:, None] + self.variance
        gap = mean[:, None] - self.location
        fit = _relative(-0.5 * (gap**2 / total + np.log(total)), axis=1)
        for _ in range(_EM_STEPS):
            count = self.weight * (1 / (fit @ self.weight) @ fit)
            # Imaginary entries keep every size possible.
            self.weight = (count + _IMAGINARY * self.vague) / (len(mean) + _IMAGINARY)
        share = fit * self.weight / (fit @ self.weight)[:, None]
        # Pairs cost the square of the number of components, so they skip the idle ones.
        self.in_use = (share.max(axis=0) > 0.02) | (self.location == 0)
        gain = self.variance / total
        location, variance = self.location + gain * gap, gain * noise[:, None]
        belief = _summarize(share, location, variance, share[:, 0], axis=1)

        # The last component narrows only on the word of many entries; a few agree by chance.
        share, location, variance = share[:, -1], location[:, -1], variance[:, -1]
        extra = max(0.5, _IMAGINARY - share.sum())
        count = share.sum() + extra
        typical = max((share @ location + extra * self.location[-1]) / count, self.location[1])
        scatter = share @ ((location - typical) ** 2 + variance)
        scatter += extra * (_RUNG_WIDTH * typical) ** 2
        self.location[-1], self.variance[-1] = typical, min(scatter / count, (0.5 * typical) ** 2)
        return belief

    def of_pairs(self, own: np.ndarray, mutual: np.ndarray, shift: np.ndarray) -> Belief:
        """Joint posterior of G[i, j] and G[j, i], which the data may not tell apart.

        The likelihood of a pair x is exp(shift·x − x·Px/2), where P has the diagonal `own`
        [2, pairs] and the off-diagonal `mutual` [pairs]. The results have shape [2, pairs].
        """
        belief = Belief(*np.empty((3, *own.shape)))
        m, s = self.location[self.in_use, None], self.variance[self.in_use, None]
        weight = np.outer(self.weight[self.in_use], self.weight[self.in_use])
        for low in range(0, len(mutual), _PAIRS_AT_ONCE):
            at = slice(low, low + _PAIRS_AT_ONCE)
            (p, q), (h, k) = own[:, at, None, None], shift[:, at, None, None]
            r = mutual[at, None, None]
            # Axis 1 is the component of the first entry, and axis 2 that of the second.
            slope, slope_back = h - p * m - r * m.T, k - q * m.T - r * m
            determinant = (1 + s * p) * (1 + s.T * q) - s * s.T * r**2
            variance = s * (1 + s.T * q) / determinant
            variance_back = s.T * (1 + s * p) / determinant
            shared = -s * s.T * r / determinant
            move = variance * slope + shared * slope_back
            move_back = variance_back * slope_back + shared * slope
            log_fit = m * (h + slope) + m.T * (k + slope_back) + slope * move
            log_fit += slope_back * move_back
            share = _relative(0.5 * (log_fit - np.log(determinant)), axis=(1, 2))
            share *= weight
            share /= share.sum(axis=(1, 2), keepdims=True)
            first = _summarize(share, m + move, variance, share[:, 0].sum(axis=1), (1, 2))
            second = _summarize(share, m.T + move_back, variance_back, share[..., 0].sum(1), (1, 2))
            for whole, *parts in zip(belief, first, second, strict=True):
                whole[:, at] = parts
        return belief


def _relative(log_fit: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
    return np.exp(np.maximum(log_fit - log_fit.max(axis=axis, keepdims=True), -200))


def _summarize(
    share: np.ndarray,
    location: np.ndarray,
    variance: np.ndarray,
    absent: np.ndarray,
    axis: int | tuple[int, int],
) -> Belief:
    mean = (share * location).sum(axis=axis)
    second = (share * (location**2 + variance)).sum(axis=axis)
    return Belief(mean, np.maximum(second - mean**2, 0), absent)
