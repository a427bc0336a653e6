"""A Metropolis jump of a curve's scale, which carries the curve along.

Where σ saturates, the ridge between scale and level bends, and no fixed metric suits all of it.
The jump keeps the coefficients' place within a Laplace approximation that is made anew for each
scale. That is made from the counts alone, so the way back is the same map's inverse.
"""

from typing import NamedTuple

import numpy as np

from contim_ppl.inference.blocks.ridge import CellData
from contim_ppl.support.arrays import Array, sigmoid

_JUMPS, _NEWTON_STEPS = 2, 3
_PSEUDO_COUNT = 0.3


class _Point(NamedTuple):
    """A log multiplier of the scale, the coefficients there, and their log density."""

    log: Array
    coefficients: Array
    density: Array


def jump(
    basis: Array,
    level: Array,
    coefficients: Array,
    data: CellData,
    step: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array, Array]:
    """New coefficients, what the scale is multiplied by, and the acceptance rate.

    The process at the cells is level + basis @ coefficients.
    """
    jumps = step * rng.standard_normal((_JUMPS, *data.shape.shape))
    log = np.zeros(data.shape.shape)
    mode, factor = _laplace(basis, level, data, log)
    residual = factor.mT @ (coefficients[..., None] - mode)

    def point(log: Array, coefficients: Array, factor: Array) -> _Point:
        height = sigmoid(level + (basis @ coefficients[..., None])[..., 0])
        expected = data.rate + (data.exposure * height).sum(axis=-1)
        density = (data.count * np.log(height)).sum(-1) + data.shape * log - expected * np.exp(log)
        volume = np.log(np.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)
        return _Point(log, coefficients, density - (coefficients**2).sum(axis=-1) / 2 - volume)

    here, accepted = point(log, coefficients, factor), 0.0
    for change in jumps:
        mode, factor = _laplace(basis, level, data, here.log + change)
        carried = (mode + np.linalg.solve(factor.mT, residual))[..., 0]
        there = point(here.log + change, carried, factor)
        accept = rng.standard_exponential(np.shape(change)) > here.density - there.density
        here = _Point(
            *(np.where(accept.T, new.T, old.T).T for new, old in zip(there, here, strict=True))
        )
        accepted += accept / _JUMPS
    return here.coefficients, np.exp(here.log), accepted


def _laplace(basis: Array, level: Array, data: CellData, log: Array) -> tuple[Array, Array]:
    """About the coefficients' mode, as a column, and a Cholesky factor of their precision."""
    count, exposure = data.count, data.exposure * np.exp(log)[..., None]
    height = np.clip((count + _PSEUDO_COUNT) / (exposure + 1e-300), 1e-6, 0.9)
    latent, pull = np.log(height / (1 - height)) - level, 0.0
    weight = np.minimum(count + _PSEUDO_COUNT, count + exposure) * (1 - height) ** 2
    for _ in range(_NEWTON_STEPS):
        precision = np.eye(basis.shape[-1]) + (basis.mT * weight[..., None, :]) @ basis
        mode = np.linalg.solve(precision, basis.mT @ (weight * latent + pull)[..., None])
        latent = (basis @ mode)[..., 0]
        height = sigmoid(level + latent)
        surplus = count - exposure * height
        pull = surplus * (1 - height)
        weight = (1 - height) * (exposure * height * (1 - height) + np.maximum(surplus, 0))
    return mode, np.linalg.cholesky(precision)
