"""Pólya-Gamma moments and draws, avoiding the inputs on which `polyagamma` is silently wrong."""

import math

import numpy as np
from polyagamma import random_polyagamma

from contim_ppl.support.arrays import Array, namespace

EXACT_COUNT = 16
_DEVROYE_LIMIT = 170.0  # the library's Devroye sampler fails from about |z| = 178
_SERIES_TERMS = 12


def mean(h: Array, z: Array) -> Array:
    """The mean of PG(h, z)."""
    xp = namespace(h, z)
    z = xp.maximum(xp.abs(z), 1e-8)
    return h * xp.tanh(z / 2) / (2 * z)


def variance(h: Array, z: Array) -> Array:
    """The variance of PG(h, z), which is h (sinh z − z) / (4z³ cosh²(z/2))."""
    xp = namespace(h, z)
    large, small = xp.maximum(xp.abs(z), 0.5), xp.minimum(xp.abs(z), 0.5)
    slope = xp.tanh(large / 2)
    exact = (2 * slope - large * (1 - slope**2)) / (4 * large**3)
    # Near zero that cancels, in float32 to a few digits, so take the series of sinh.
    series = sum(small ** (2 * k) / float(math.factorial(2 * k + 3)) for k in range(6))
    return h * xp.where(xp.abs(z) < 0.5, series / (2 * xp.cosh(small / 2)) ** 2, exact)


def draw(h: np.ndarray | float, z: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
    """Draw PG(h, z), where PG(0, z) is 0.

    Draws are exact for whole h up to `EXACT_COUNT`. For any other h, the first 12 terms of the
    defining sum of Gamma variables are drawn exactly and one Gamma variable stands for the rest,
    so that the mean and variance are exact.
    """
    h, z = np.broadcast_arrays(np.asarray(h, float), np.abs(np.asarray(z, float)))
    if not (np.isfinite(z).all() and np.isfinite(h).all() and (h >= 0).all()):
        raise ValueError("PG(h, z) needs a finite z and a finite h of at least 0.")
    result = np.zeros(h.shape)
    by_series = (h > EXACT_COUNT) | (h != np.round(h))
    result[by_series] = _series(h[by_series], z[by_series], rng)
    exact = ~by_series & (h > 0)
    if (near := exact & (z < _DEVROYE_LIMIT)).any():
        result[near] = random_polyagamma(h[near], z[near], method="devroye", random_state=rng)
    if (far := exact & ~near).any():
        owner = np.repeat(np.arange(far.sum()), h[far].astype(int))
        ones = random_polyagamma(1, z[far][owner], method="alternate", random_state=rng)
        result[far] = np.bincount(owner, ones)
    return result


def _series(h: np.ndarray, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    order = np.arange(_SERIES_TERMS)[:, None] + 0.5
    weights = 1 / (2 * np.pi**2 * order**2 + z**2 / 2)
    head = (rng.standard_gamma(h, weights.shape) * weights).sum(axis=0)
    rest_mean = mean(1.0, z) - weights.sum(axis=0)
    rest_variance = variance(1.0, z) - (weights**2).sum(axis=0)
    return head + rng.gamma(h * rest_mean**2 / rest_variance, rest_variance / rest_mean)
