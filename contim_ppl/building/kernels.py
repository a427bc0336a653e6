"""Covariance kernels of the Gaussian processes, each a fixed Fourier basis with a spectrum."""

import dataclasses
from functools import lru_cache

import numpy as np
from jax.tree_util import register_dataclass

from contim_ppl.building.clocks import Clock
from contim_ppl.support.arrays import Array, namespace

_SPECTRUM_FLOOR = 1e-12


class Kernel:
    """A kernel k = Φ diag(s²) Φᵀ on the cells of a clock. Kernels add with `+`."""

    def on(self, clock: Clock) -> "Kernel":
        """The kernel with its basis fixed for this clock, as `features` and `scales` need."""
        raise NotImplementedError

    def features(self, clock: Clock) -> np.ndarray:
        """Φ, shape (cells, basis)."""
        raise NotImplementedError

    def scales(self) -> Array:
        """s, shape (..., basis)."""
        raise NotImplementedError

    def covariance(self, clock: Clock) -> Array:
        """The covariance between cells, shape (..., cells, cells)."""
        kernel = self.on(clock)
        weighted = kernel.features(clock) * kernel.scales()[..., None, :]
        return weighted @ weighted.swapaxes(-1, -2)

    def __add__(self, other: "Kernel") -> "Sum":
        return Sum(self, other)


@dataclasses.dataclass(frozen=True)
class _Stationary(Kernel):
    amplitude: Array = 1.0
    length_scale: Array = 0.2
    harmonics: int = dataclasses.field(default=24, metadata={"static": True})
    circle: float = dataclasses.field(default=1.5, kw_only=True, metadata={"static": True})

    def spectrum(self, frequency: Array) -> Array:
        """Spectral density, up to a constant, at angular frequency times length scale."""
        raise NotImplementedError

    def on(self, clock: Clock) -> Kernel:
        harmonics = max(min(self.harmonics, clock.size // 3), 1)
        circle = 1.0 if clock.kind == "periodic" else self.circle
        return dataclasses.replace(self, harmonics=harmonics, circle=circle)

    def features(self, clock: Clock) -> np.ndarray:
        return _fourier(clock, self.harmonics, self.circle, by_order=True)

    def scales(self) -> Array:
        harmonic = np.arange(1, self.harmonics + 1)
        return self._scales(2 * np.pi * np.concatenate([[0], harmonic, harmonic]) / self.circle)

    def _scales(self, frequency: np.ndarray) -> Array:
        xp = namespace(self.amplitude, self.length_scale)
        density = self.spectrum(xp.asarray(self.length_scale)[..., None] * frequency)
        density = (density + _SPECTRUM_FLOOR) * np.where(frequency > 0, 2, 1)
        # A cosine and its sine add up to one unit of variance between them.
        total = density @ np.where(frequency > 0, 0.5, 1)
        return xp.asarray(self.amplitude)[..., None] * xp.sqrt(density / total[..., None])


@register_dataclass
@dataclasses.dataclass(frozen=True)
class RBF(_Stationary):
    """The squared-exponential kernel.

    Args:
        amplitude: Prior standard deviation of the function.
        length_scale: As a share of the clock's axis.
        harmonics: Sines in the basis, and as many cosines; at most a third of the cells.
        circle: The basis repeats after this many axis lengths, which keeps the two ends apart.
    """

    def spectrum(self, frequency: Array) -> Array:
        return namespace(frequency).exp(-(frequency**2) / 2)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Matern(_Stationary):
    """The Matérn kernel of smoothness `nu`. The other arguments are those of `RBF`."""

    nu: float = dataclasses.field(default=1.5, metadata={"static": True})

    def spectrum(self, frequency: Array) -> Array:
        return (1 + frequency**2 / (2 * self.nu)) ** -(self.nu + 0.5)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Periodic(_Stationary):
    """A Matérn-3/2 kernel wrapped round a period, with mean zero over each period.

    Args:
        amplitude: Prior standard deviation of the function.
        length_scale: As a share of the period.
        harmonics: Sines in the basis, and as many cosines; at most half the cells of a period.
        period: In model time. The clock's whole axis by default.
    """

    harmonics: int = dataclasses.field(default=8, metadata={"static": True})
    period: float | None = dataclasses.field(default=None, metadata={"static": True})

    def spectrum(self, frequency: Array) -> Array:
        return Matern().spectrum(frequency)

    def on(self, clock: Clock) -> Kernel:
        cells_per_period = clock.size * (self.period or clock.span) / clock.span
        most = int(cells_per_period / 2 + 1e-6)
        return dataclasses.replace(self, harmonics=max(min(self.harmonics, most), 1))

    def features(self, clock: Clock) -> np.ndarray:
        return _fourier(clock, self.harmonics, self.period or clock.span, by_order=False)[:, 1:]

    def scales(self) -> Array:
        return self._scales(2 * np.pi * np.tile(np.arange(1, self.harmonics + 1), 2))


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum(Kernel):
    """The kernel of a sum of two independent processes."""

    first: Kernel
    second: Kernel

    def on(self, clock: Clock) -> Kernel:
        return Sum(self.first.on(clock), self.second.on(clock))

    def features(self, clock: Clock) -> np.ndarray:
        return np.hstack([self.first.features(clock), self.second.features(clock)])

    def scales(self) -> Array:
        parts = self.first.scales(), self.second.scales()
        xp, batch = namespace(*parts), np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return xp.concatenate([xp.broadcast_to(p, batch + p.shape[-1:]) for p in parts], axis=-1)


@lru_cache(maxsize=32)
def _fourier(clock: Clock, harmonics: int, period: float, by_order: bool) -> np.ndarray:
    """A constant, cosines and sines: of the cells' order scaled to [0, 1], or of their times."""
    order = (np.arange(clock.size) + 0.5) / clock.size
    place = order if by_order else clock.centres - clock.cuts[0]
    angle = 2 * np.pi * np.outer(place / period, np.arange(1, harmonics + 1))
    return np.hstack([np.ones((clock.size, 1)), np.cos(angle), np.sin(angle)])
