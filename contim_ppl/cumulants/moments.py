"""The whitened cumulants that are matched: measured with their noise, and implied by a G.

Counts are multiplied by a matrix W that makes them roughly uncorrelated. In that basis nearly all
the information is in the covariance C[a, c] and the d² third cumulants K[a, a, c], and the errors
of different pairs {a, c} are nearly independent. So the data of one pair are three numbers,
(C[a, c], K[a, a, c], K[c, c, a]), with a 3×3 covariance.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.cumulants.windows import Windows


class Moments(NamedTuple):
    """Whitened cumulants of d streams, for the d(d+1)/2 pairs a ≤ c."""

    rate: np.ndarray  # [d]
    basis: np.ndarray  # [d, d], the matrix W
    value: np.ndarray  # [3, pairs]
    root: np.ndarray  # [3, 3, pairs], turns a pair's errors into independent unit ones
    block_errors: np.ndarray  # [blocks, 3, pairs], each time block's share of those unit errors
    drift: np.ndarray  # [d], variance of counts over long stretches, over what the pilot implies

    def standardize(self, error: np.ndarray) -> np.ndarray:
        """Errors [..., 3, pairs] in standard deviations."""
        return np.einsum("jkp,...kp->...jp", self.root, error)

    @property
    def size(self) -> int:
        """How many numbers are matched: a pair {a, a} has only two."""
        return self.value.size - len(self.rate)


def implied(excitation: Any, rate: Any, basis: Any, xp: Any = np) -> Any:
    """The [..., 3, pairs] whitened cumulants of a Hawkes process; `xp` is NumPy or `jax.numpy`."""
    reach = xp.linalg.inv(xp.eye(len(basis)) - excitation)
    a = basis @ reach
    scaled = a * rate[..., None, :]
    cross = scaled @ reach.mT
    return _by_pair(scaled @ a.mT, a**2 @ (cross - 2 * scaled).mT + 2 * (a * cross) @ a.mT, xp)


class Linearized:
    """The standardized misfit at one G, and products with the Jacobian of the implied side."""

    def __init__(self, moments: Moments, excitation: np.ndarray) -> None:
        self.moments, self.excitation = moments, excitation
        self.reach = np.linalg.inv(np.eye(len(excitation)) - excitation)
        self.a = moments.basis @ self.reach
        self.scaled = self.a * moments.rate
        self.cross = self.scaled @ self.reach.T
        expected = implied(excitation, moments.rate, moments.basis)
        self.residual = moments.standardize(moments.value - expected)

    def jvp(self, step: np.ndarray) -> np.ndarray:
        """Jacobian times steps in G: [..., d, d] to [..., 3, pairs]."""
        a, scaled, cross = self.a, self.scaled, self.cross
        d_reach = self.reach @ step @ self.reach
        d_a = self.moments.basis @ d_reach
        d_scaled = d_a * self.moments.rate
        d_cross = d_scaled @ self.reach.T + scaled @ d_reach.mT
        half = d_scaled @ a.T
        third = (
            2 * (a * d_a) @ (cross - 2 * scaled).T
            + a**2 @ (d_cross - 2 * d_scaled).mT
            + 2 * (d_a * cross + a * d_cross) @ a.T
            + 2 * (a * cross) @ d_a.mT
        )
        return self.moments.standardize(_by_pair(half + half.mT, third))

    def vjp(self, error: np.ndarray) -> np.ndarray:
        """Transposed Jacobian times standardized errors: [3, pairs] to [d, d]."""
        a, scaled, cross, moments = self.a, self.scaled, self.cross, self.moments
        weighted = np.einsum("kp,kjp->jp", error, moments.root)
        flat = np.bincount(_pair_places(len(a)).ravel(), weighted.ravel(), 2 * a.size)
        second, third = flat.reshape(2, *a.shape)
        by_difference = third.mT @ a**2
        by_product = 2 * third @ a
        by_cross = by_difference + by_product * a
        by_a = (
            2 * a * (third @ (cross - 2 * scaled))
            + by_product * cross
            + 2 * third.mT @ (a * cross)
            + (second + second.mT) @ scaled
            + (by_cross @ self.reach - 2 * by_difference) * moments.rate
        )
        return self.reach.T @ (by_cross.mT @ scaled + moments.basis.T @ by_a) @ self.reach.T


def symmetric_start(windows: Windows) -> np.ndarray:
    """The G that gives the covariance and favours no direction, shrunk where that is noisy."""
    d, scale = len(windows.rate), np.sqrt(windows.rate)
    covariance = windows.covariance() / np.outer(scale, scale)
    noise = min(1.0, 4 * d * windows.length / windows.time.sum())
    diagonal = np.diag(np.maximum(np.diag(covariance), 1))
    values, vectors = np.linalg.eigh((1 - noise) * covariance + noise * diagonal)
    inverse_root = vectors / np.sqrt(np.maximum(values, 0.2)) @ vectors.T
    return np.eye(d) - scale[:, None] * inverse_root / scale


def measure(windows: Windows, pilot: np.ndarray, slack: float = 0.0) -> Moments:
    """The cumulants in the basis that the excitation matrix `pilot` would whiten.

    `slack` is added to the standard error of each whitened covariance.
    """
    rate, time, total_time = windows.rate, windows.time, windows.time.sum()
    d, blocks = len(rate), len(time)
    rows, columns = _pairs(d)
    basis = (np.eye(d) - pilot) / np.sqrt(rate)[:, None]
    first, square = np.empty((2, blocks, d))
    errors = np.empty((blocks, 3, len(rows)))
    ones = np.ones(windows.inside.shape[1], np.float32)
    for at, x, y in windows.chunks(basis):
        squares, second = y * y, x.mT @ y
        third = squares.mT @ x + 2 * ((x * y).mT @ y)
        errors[at] = _by_pair((second + second.mT) / 2, third / 3)
        first[at], square[at] = ones @ x, ones @ squares
    value = errors.sum(axis=0) / total_time

    # The rates are estimated from the same events. That cancels part of each block's error, once
    # through the centring and once through the rates in the implied cumulants.
    errors -= time[:, None, None] * value
    own = (square.sum(axis=0) / windows.inside.sum() + 2 * windows.length) / 3
    errors[:, 1] -= own[rows] * first[:, columns] * np.where(rows == columns, 3, 1)
    errors[:, 2] -= own[columns] * first[:, rows]
    surplus = np.linalg.solve(basis, first.T).T
    step = max(1, 20_000 // d**2)
    for low in range(0, blocks, step):
        errors[low : low + step] -= implied(pilot, surplus[low : low + step], basis)
    errors /= total_time

    skew = np.maximum(implied(pilot, rate, basis)[1, rows == columns], rate**-0.5)
    value = np.concatenate([windows.unbiased(value[:1], 2), windows.unbiased(value[1:], 3)])
    root = _inverse_root(errors, skew, windows, slack)
    moments = Moments(rate, basis, value, root, errors, _drift(first, time))
    return moments._replace(block_errors=moments.standardize(errors))


def _inverse_root(
    errors: np.ndarray, skew: np.ndarray, windows: Windows, slack: float
) -> np.ndarray:
    """[3, 3, pairs]: the inverse Cholesky factor of each pair's covariance."""
    rows, columns = _pairs(len(skew))
    same, rate, total_time = rows == columns, windows.rate, windows.time.sum()
    # Few blocks or few coincidences can make the measured noise far too small.
    evidence = np.minimum(len(errors), rate[rows] * rate[columns] * windows.length * total_time)
    share = (8 / (8 + evidence) * windows.length / total_time)[:, None, None]
    # So add a share of the noise of independent streams. An error in the covariance carries over
    # to the skewness by `load`; 5/6 is the squared area of the skewness's window of lags.
    load = np.stack([np.ones(len(rows)), skew[rows] * np.where(same, 3, 1), skew[columns]], axis=1)
    doubles = share * np.where(same, 2, 1)[:, None, None] + slack**2
    triples = share * np.where(same, 6, 2)[:, None, None] * 5 / 6 * windows.length
    covariance = doubles * load[:, :, None] * load[:, None, :] + triples * np.diag([0.0, 1.0, 1.0])
    covariance += np.einsum("bip,bjp->pij", errors, errors)
    # The third number of a pair {a, a} repeats its second.
    covariance[same, 2, :] = covariance[same, :, 2] = 0
    covariance[same, 2, 2] = 1
    root = np.linalg.inv(np.linalg.cholesky(covariance))
    root[same, 2, :] = root[same, :, 2] = 0
    return np.ascontiguousarray(root.transpose(1, 2, 0))


def _drift(surplus: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Chi-square per degree of freedom of the whitened counts, over ten stretches of blocks."""
    starts = np.arange(0, len(time), max(1, len(time) // 10))
    surplus, time = np.add.reduceat(surplus, starts), np.add.reduceat(time, starts)
    return (surplus[time > 0] ** 2 / time[time > 0, None]).sum(axis=0) / max(len(time) - 1, 9)


@cache
def _pairs(d: int) -> tuple[np.ndarray, np.ndarray]:
    return np.triu_indices(d)


@cache
def _pair_places(d: int) -> np.ndarray:
    """[3, pairs]: where each pair's numbers lie among the 2d² of the two matrices."""
    rows, columns = _pairs(d)
    places = [rows * d + columns, (d + rows) * d + columns, (d + columns) * d + rows]
    return np.array(places, np.int32)  # JAX caches this array, so it must suit both precisions


def _by_pair(second: Any, third: Any, xp: Any = np) -> Any:
    flat = xp.concatenate([second, third], axis=-2).reshape(*second.shape[:-2], -1)
    return xp.take(flat, _pair_places(second.shape[-1]), axis=-1)
