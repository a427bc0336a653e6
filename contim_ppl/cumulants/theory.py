"""Closed forms for a stationary Hawkes process, before and after random translation.

With R = (I - G)⁻¹ and the mean rates Λ = diag(Rμ), the integrated covariance is C = RΛRᵀ and the
integrated third cumulant is K[i, j, k] = sym Σₘ R[i, m] R[j, m] (3C - 2RΛ)[k, m]. Translation
changes neither. It does smear the kernels and the covariance density.
"""

from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.cumulants import parameters

MAX_TENSOR_STREAMS = 100
_MAX_GRID_CELLS = 20_000_000


class Cumulants(NamedTuple):
    """Cumulants of the counts in a long window, per unit of time."""

    mean: np.ndarray  # [d]
    covariance: np.ndarray  # [d, d]
    skewness: np.ndarray  # [d, d, d]


def hawkes_cumulants(excitation: Any, baseline: Any) -> Cumulants:
    """Integrated cumulants of orders 1 to 3, for any kernels and any noise; up to 100 streams."""
    excitation = parameters.stable_excitation(excitation)
    if len(excitation) > MAX_TENSOR_STREAMS:
        raise ValueError(f"The d³ third cumulants are limited to {MAX_TENSOR_STREAMS} streams.")
    rate = parameters.stationary_rate(excitation, baseline)
    reach = np.linalg.inv(np.eye(len(rate)) - excitation)
    covariance = reach * rate @ reach.T
    third = (reach[:, None] * reach) @ (3 * covariance - 2 * reach * rate).T
    return Cumulants(rate, covariance, symmetrized(third))


def symmetrized(tensor: np.ndarray) -> np.ndarray:
    """The mean over all orders of the axes."""
    return np.mean([tensor.transpose(order) for order in permutations(range(tensor.ndim))], axis=0)


class TranslatedHawkes:
    """The kernels and covariance density of a Hawkes process after random translation.

    The arguments mean what they do in `simulate_hawkes` and `translate`, except that `kernel` and
    `noise` need a `cdf`, as `scipy.stats` distributions have. Curves are averages over the cells
    of an even grid of lags, whose spacing should resolve the kernels.

    Attributes:
        mean: Each stream's rate, which translation leaves as it was.
    """

    def __init__(
        self,
        excitation: Any,
        baseline: Any,
        *,
        decay: Any = None,
        kernel: Any = None,
        sd: Any = 0.0,
        offset: Any = 0.0,
        noise: Any = None,
    ) -> None:
        self.excitation = parameters.stable_excitation(excitation)
        self.mean = parameters.stationary_rate(self.excitation, baseline)
        d = len(self.mean)
        self._decay = parameters.decay_rates(decay, kernel, d)
        self._kernel = parameters.laws(kernel, (d, d), "kernel")
        self._sd = parameters.numbers_per_stream(sd, np.arange(d), "sd")
        self._offset = parameters.numbers_per_stream(offset, np.arange(d), "offset", signed=True)
        self._noise = parameters.laws(noise, (d,), "noise")
        given = (law for law in (*self._kernel.flat, *self._noise) if law is not None)
        if bad := [law for law in given if not hasattr(law, "cdf")]:
            raise TypeError(f"kernel and noise need a cdf, as in scipy.stats; {bad[0]!r} has none.")

    def kernel(self, lag: Any) -> np.ndarray:
        """[lags, d, d]: the rate of direct children in i, at each observed lag after a j.

        It integrates to the excitation matrix, and noise gives it mass at negative lags.
        """
        return self._observed(lag, lambda kernel: kernel)

    def covariance_density(self, lag: Any) -> np.ndarray:
        """[lags, d, d]: cov(dNᵢ(t + lag), dNⱼ(t)) / dt², without each event's pairing with itself.

        Noise enters once per observed event. That of the ancestors in between cancels.
        """

        def covariance(kernel: np.ndarray) -> np.ndarray:
            reach = np.linalg.inv(np.eye(len(self.mean)) - kernel)
            return reach * self.mean @ reach.conj().mT - np.diag(self.mean)

        return self._observed(lag, covariance)

    def _observed(self, lag: Any, spectrum_of: Any) -> np.ndarray:
        """Blur a function of the kernels' Fourier transform, and read it at the lags."""
        lag, d = np.asarray(lag, dtype=float), len(self.mean)
        gaps = np.diff(lag) if lag.ndim == 1 else np.empty(0)
        if not len(gaps) or not gaps[0] > 0 or not np.allclose(gaps, gaps[0], rtol=1e-6, atol=0):
            raise ValueError("lag must be an even, rising grid, such as np.linspace(-20, 20, 401).")
        step = gaps[0] / 3
        # The transform is circular, so double the grid until nothing reaches the far side.
        half = 2 ** int(np.ceil(np.log2(2 * (np.abs(lag).max() + np.ptp(self._offset)) / step)))
        while True:
            if 2 * half * d * d > _MAX_GRID_CELLS:
                raise ValueError(
                    f"This needs over {_MAX_GRID_CELLS:,} values. Use a coarser grid of lags, "
                    "fewer streams, or kernels with lighter tails."
                )
            edges = (np.arange(-half, half + 1) - 0.5) * step
            kernel, blur = self._kernel_masses(edges), self._blur(edges)
            spectrum = spectrum_of(_transform(kernel)) * blur[:, :, None] * blur.conj()[:, None, :]
            mass = np.fft.fftshift(np.fft.irfft(spectrum, axis=0), axes=0)
            is_whole = (kernel.sum(axis=0) >= 0.999 * self.excitation).all()
            is_whole &= (blur[0].real > 0.999).all()
            far = np.abs(mass[np.abs(edges[1:]) > 0.75 * half * step]).sum()
            if is_whole and far <= 1e-4 * np.abs(mass).sum():
                break
            half *= 2
        cumulative = np.concatenate([np.zeros((1, d, d)), np.cumsum(mass, axis=0)])
        cells = np.append(lag - gaps[0] / 2, lag[-1] + gaps[0] / 2)
        at_cells = np.apply_along_axis(lambda y: np.interp(cells, edges, y), 0, cumulative)
        return np.diff(at_cells, axis=0) / gaps[0]

    def _kernel_masses(self, edges: np.ndarray) -> np.ndarray:
        cdf = -np.expm1(-np.maximum(edges, 0)[:, None, None] * self._decay)
        for (i, j), law in np.ndenumerate(self._kernel):
            if law is not None:
                cdf[:, i, j] = law.cdf(edges)
        return np.diff(cdf, axis=0) * self.excitation

    def _blur(self, edges: np.ndarray) -> np.ndarray:
        """[frequencies, d]: the characteristic function of each stream's shift."""
        step = edges[1] - edges[0]
        frequency = 2 * np.pi * np.fft.rfftfreq(len(edges) - 1, step)[:, None]
        # An offset between two grid points is shared between them, or jumps would ring.
        whole, part = np.divmod(self._offset / step, 1)
        turn = -1j * frequency * step
        blur = np.exp(turn * whole - (frequency * self._sd) ** 2 / 2)
        blur *= 1 - part + part * np.exp(turn)
        for i, law in enumerate(self._noise):
            if law is not None:
                blur[:, i] *= _transform(np.diff(law.cdf(edges)))
        return blur


def _transform(mass: np.ndarray) -> np.ndarray:
    return np.fft.rfft(np.fft.ifftshift(mass, axes=0), axis=0)
