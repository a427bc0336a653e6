"""The level of the slow causes after training, filtered from the latest events.

The past is cut into blocks. The log level follows a random walk from block to block, and each
block has noise of its own. Both spreads are averaged over, and may be zero, so a steady level
stays sharp and a restless one widens the forecast.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

_GRID = np.linspace(-11, 9, 1024, endpoint=False)  # the log level
_STEP = _GRID[1] - _GRID[0]
_KNOTS = np.linspace(_GRID[0], _GRID[-1], 81)
_SPREADS = np.array([0, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0])
_SPREAD_PRIOR = np.append(0.5, np.full(len(_SPREADS) - 1, 0.5 / (len(_SPREADS) - 1)))
_FIRST_SPREAD = 1.5
_LARGEST_VARIANCE = 1.0  # far ahead, a free walk would put nearly all its mass at zero
_FLOOR = 1e-12  # above the transforms' rounding, and what lets the filter follow a sudden jump


class Blocks(NamedTuple):
    """The evidence, at a level of one.

    Attributes:
        expected: The slow causes' integral over each block, oldest first.
        block: Each event's block, sorted.
        share: The slow causes' share of each event's rate.
    """

    expected: np.ndarray
    block: np.ndarray
    share: np.ndarray


@dataclasses.dataclass(frozen=True)
class Level:
    """The joint posterior of the walk's spread, the noise's spread and the latest log level."""

    probabilities: np.ndarray

    @classmethod
    def filtered(cls, blocks: Blocks) -> "Level":
        """Run the filter over the blocks."""
        walk = _transforms(_SPREADS)[:, None]
        noise = _transforms(_SPREADS).conj()
        first = np.exp(-0.5 * (_GRID / _FIRST_SPREAD) ** 2)
        state = np.outer(_SPREAD_PRIOR, _SPREAD_PRIOR)[..., None] * first
        bounds = np.searchsorted(blocks.block, np.arange(1, len(blocks.expected)))
        for expected, share in zip(blocks.expected, np.split(blocks.share, bounds), strict=True):
            gain = np.log1p(np.outer(np.expm1(_KNOTS), share)).sum(axis=1)
            log_likelihood = CubicSpline(_KNOTS, gain)(_GRID) - expected * np.exp(_GRID)
            likelihood = np.exp(log_likelihood - log_likelihood.max())
            state = _blurred(state, walk) * _blurred(likelihood, noise)
            state /= state.sum()
        return cls(state)

    def draw(self, size: int, lead: float, length: float, rng: np.random.Generator) -> np.ndarray:
        """Draws of the mean level over `length` blocks, which begin `lead` blocks from now."""
        chosen = rng.choice(self.probabilities.size, size, p=self.probabilities.ravel())
        walk, noise, place = np.unravel_index(chosen, self.probabilities.shape)
        n = max(length, 1.0)
        steps = lead + (n + 1) * (2 * n + 1) / (6 * n)  # the variance of a walk's mean
        variance = _SPREADS[walk] ** 2 * steps + _SPREADS[noise] ** 2 / n
        variance = np.minimum(variance, _LARGEST_VARIANCE)
        now = _GRID[place] + _STEP * rng.uniform(-0.5, 0.5, size)
        return np.exp(now + rng.normal(-variance / 2, np.sqrt(variance)))


def _transforms(spreads: np.ndarray) -> np.ndarray:
    """Fourier transforms of steps in the log level that leave the level's mean as it is."""
    offset = np.fft.fftfreq(len(_GRID)) * len(_GRID) * _STEP
    spread = np.maximum(spreads, _STEP / 100)[:, None]
    density = np.exp(-0.5 * (offset / spread + spread / 2) ** 2)
    return np.fft.rfft(density / density.sum(axis=1, keepdims=True))


def _blurred(values: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    blurred = np.fft.irfft(np.fft.rfft(values) * transforms)
    return np.maximum(blurred, _FLOOR * blurred.max(axis=-1, keepdims=True))
