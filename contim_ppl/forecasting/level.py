"""The level of the slow causes after training, filtered from the latest events.

This is a local level model. In block b of the past, the log level is xᵦ + εᵦ, where x is a random
walk and ε is noise. It is filtered on a grid (a point-mass filter), with convolutions by FFT. The
standard deviations of walk and noise are averaged over, and may be zero, so a steady level stays
sharp and a restless one widens the forecast.
"""

import dataclasses

import numpy as np
from scipy.interpolate import CubicSpline

_GRID = np.linspace(-11, 9, 1024, endpoint=False)  # the log level
_STEP = _GRID[1] - _GRID[0]
_KNOTS = np.linspace(_GRID[0], _GRID[-1], 81)
_SDS = np.array([0, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0])
_SD_PRIOR = np.append(0.5, np.full(len(_SDS) - 1, 0.5 / (len(_SDS) - 1)))
_FIRST_SD = 1.5
_LARGEST_VARIANCE = 1.0  # far ahead, a free walk would put nearly all its mass at zero
_FLOOR = 1e-12  # above the transforms' rounding, and what lets the filter follow a sudden jump


@dataclasses.dataclass(frozen=True)
class Level:
    """The joint posterior of the walk's sd, the noise's sd and the latest log level."""

    probabilities: np.ndarray

    @classmethod
    def filtered(cls, expected: np.ndarray, block: np.ndarray, share: np.ndarray) -> "Level":
        """Run the filter over the evidence, which is given at a level of one.

        Args:
            expected: The slow causes' integral over each block, oldest first.
            block: Each event's block, sorted.
            share: The slow causes' share of each event's rate.
        """
        walk = _transforms(_SDS)[:, None]
        noise = _transforms(_SDS).conj()
        first = np.exp(-0.5 * (_GRID / _FIRST_SD) ** 2)
        state = np.outer(_SD_PRIOR, _SD_PRIOR)[..., None] * first
        bounds = np.searchsorted(block, np.arange(1, len(expected)))
        # At level L, a block's log-likelihood is Σ log(1 + (L − 1)·share) − L·expected.
        excess, shares = np.expm1(_KNOTS), np.split(share, bounds)
        gains = [np.log1p(np.outer(excess, own)).sum(axis=1) for own in shares]
        logs = CubicSpline(_KNOTS, gains, axis=1)(_GRID) - np.outer(expected, np.exp(_GRID))
        for likelihood in np.exp(logs - logs.max(axis=1, keepdims=True)):
            state = _blurred(state, walk) * _blurred(likelihood, noise)
            state /= state.sum()
        return cls(state)

    def draw(self, size: int, lead: float, length: float, rng: np.random.Generator) -> np.ndarray:
        """Draws of the mean level over `length` blocks, which begin `lead` blocks from now."""
        chosen = rng.choice(self.probabilities.size, size, p=self.probabilities.ravel())
        walk, noise, place = np.unravel_index(chosen, self.probabilities.shape)
        n = max(length, 1.0)
        steps = lead + (n + 1) * (2 * n + 1) / (6 * n)  # the variance of a walk's mean
        variance = _SDS[walk] ** 2 * steps + _SDS[noise] ** 2 / n
        variance = np.minimum(variance, _LARGEST_VARIANCE)
        now = _GRID[place] + _STEP * rng.uniform(-0.5, 0.5, size)
        return np.exp(now + rng.normal(-variance / 2, np.sqrt(variance)))


def _transforms(sds: np.ndarray) -> np.ndarray:
    """Fourier transforms of steps in the log level that leave the level's mean as it is."""
    offset = np.fft.fftfreq(len(_GRID)) * len(_GRID) * _STEP
    sd = np.maximum(sds, _STEP / 100)[:, None]
    density = np.exp(-0.5 * (offset / sd + sd / 2) ** 2)
    return np.fft.rfft(density / density.sum(axis=1, keepdims=True))


def _blurred(values: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    blurred = np.fft.irfft(np.fft.rfft(values) * transforms)
    return np.maximum(blurred, _FLOOR * blurred.max(axis=-1, keepdims=True))
