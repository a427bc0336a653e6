"""Moves on a curve's cell counts that travel the ridge between its level and its scale.

Only scale × σ(f) is well determined, and Pólya-Gamma draws alone crawl along that ridge. These
moves leave out the thinned events and integrate out the scale:

1. Hamiltonian Monte Carlo on the coefficients, with the counts' curvature as its metric.
2. Metropolis steps on the kernel's sites, given surrogate data drawn with that curvature. They
   carry the coefficients along, so that what the events pin down stays and the rest rescales.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from contim_ppl.building.curves import SigmoidCurve
from contim_ppl.building.kernels import Kernel
from contim_ppl.inference.blocks.hypers import log_prior
from contim_ppl.support.arrays import Array, namespace, sum_to

_TRAJECTORIES, _LEAPFROGS, _WALKS = 2, 10, 3


class CellData(NamedTuple):
    """Counts and exposures, and the posterior shape and prior rate of their common scale."""

    count: Array
    exposure: Array
    shape: Array
    rate: Array

    def log_likelihood(self, log_height: Array, height: Array) -> Array:
        """The Poisson log likelihood of each curve, with its scale integrated out."""
        expected = (self.exposure * height).sum(axis=-1) / self.rate
        return (self.count * log_height).sum(-1) - self.shape * namespace(height).log1p(expected)


def curvature(features: Array, count: Array, slope: Array, shape: Array) -> Array:
    """The Fisher information about the basis weights, less what a free scale takes of it.

    `slope` is that of log σ at the cells.
    """
    pull = (count * slope) @ features
    gram = (features.T * (count * slope**2)[..., None, :]) @ features
    return gram - pull[..., :, None] * pull[..., None, :] / shape[..., None, None]


def move(
    curve: SigmoidCurve,
    places: tuple[int, ...],
    priors: list[Any],
    data: CellData,
    slope: np.ndarray,
    steps: list[np.ndarray],
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """New coefficients and new values of the kernel's leaves at `places`, and acceptance rates.

    `slope` must not depend on the present curve. `steps` has the step size of each of the results.
    """
    shape, (leap, *walks) = curve.coefficients.shape, steps
    noise = {
        "momentum": rng.standard_normal((_TRAJECTORIES, *shape)),
        "step": leap * rng.uniform(0.2, 1.6, (_TRAJECTORIES, *shape[:-1])),
        "slack": rng.standard_exponential((_TRAJECTORIES, *shape[:-1])),
    }
    jumps = [step * rng.standard_normal((_WALKS, *step.shape)) for step in walks]
    slacks = [rng.standard_exponential(jump.shape) for jump in jumps]
    model = (
        curve.kernel,
        curve.kernel.features(curve.clock),
        np.array(curve.mean),
        priors,
        data,
        slope,
    )
    result = _move(
        places, curve.coefficients, *model, noise, rng.standard_normal(shape), jumps, slacks
    )
    return jax.tree.map(np.asarray, result)


@partial(jax.jit, static_argnums=0)
def _move(
    places: tuple[int, ...],
    coefficients: Array,
    kernel: Kernel,
    features: Array,
    level: Array,
    priors: list[Any],
    data: CellData,
    slope: Array,
    noise: dict[str, Array],
    surrogate_noise: Array,
    jumps: list[Array],
    slacks: list[Array],
) -> tuple[list[Array], list[Array]]:
    identity, (leaves, structure) = np.eye(features.shape[1]), jax.tree.flatten(kernel)
    gram = curvature(features, data.count, slope, data.shape)
    gram += identity * (1e-9 * jnp.trace(gram, axis1=-2, axis2=-1)[..., None, None] + 1e-9)

    def log_likelihood(weights: Array) -> Array:
        log_height = jax.nn.log_sigmoid(level + weights @ features.T)
        return data.log_likelihood(log_height, jnp.exp(log_height))

    def precision_at(scales: Array) -> Array:
        return identity + scales[..., :, None] * scales[..., None, :] * gram

    scales = kernel.scales()
    factor = _each(_cholesky, precision_at(scales))
    root = _each(lambda lower: solve_triangular(lower, identity, lower=True), factor)

    def log_density(z: Array) -> Array:
        return log_likelihood(scales * z) - (z**2).sum(axis=-1) / 2

    coefficients, leapt = _hamiltonian(log_density, coefficients, root, noise)
    if not places:
        return [coefficients], [leapt]

    surrogate = _times(gram, scales * coefficients)
    surrogate += _times(_each(_cholesky, gram), surrogate_noise)
    residual = _times(factor.mT, coefficients) - _times(root, scales * surrogate)

    def carried(logs: list[Array]) -> tuple[Array, Array]:
        """The evidence at these values of the kernel's sites, and the coefficients there."""
        given = dict(zip(places, map(jnp.exp, logs), strict=True))
        scales = jax.tree.unflatten(
            structure, [given.get(i, x) for i, x in enumerate(leaves)]
        ).scales()
        evidence, z = _each(_carry, precision_at(scales), scales * surrogate, residual)
        return evidence + log_likelihood(scales * z), z

    def walk(carry: tuple[Any, ...], noise: tuple[list[Array], ...]) -> tuple[tuple, list[Array]]:
        logs, here, z = carry
        accepted = []
        for index, (prior, jump, slack) in enumerate(zip(priors, *noise, strict=True)):
            tried = [log + jump if i == index else log for i, log in enumerate(logs)]
            there, moved = carried(tried)
            gain = log_prior(prior, tried[index]) - log_prior(prior, logs[index])
            accept = sum_to(there - here, jump.shape) + gain > -slack
            logs = [
                jnp.where(accept, t, x) if t is not x else x
                for t, x in zip(tried, logs, strict=True)
            ]
            here, z = jnp.where(accept, there, here), jnp.where(accept[..., None], moved, z)
            accepted.append(accept * 1.0)
        return (logs, here, z), accepted

    logs = [jnp.log(leaves[place]) for place in places]
    (logs, _, coefficients), walked = jax.lax.scan(walk, (logs, *carried(logs)), (jumps, slacks))
    return [coefficients, *map(jnp.exp, logs)], [leapt, *(each.mean(axis=0) for each in walked)]


def _hamiltonian(
    log_density: Any, start: Array, root: Array, noise: dict[str, Array]
) -> tuple[Array, Array]:
    """Independent trajectories for each curve, with inverse mass rootᵀ·root."""
    gradient = jax.grad(lambda z: log_density(z).sum())

    def trajectory(z: Array, noise: dict[str, Array]) -> tuple[Array, Array]:
        step = noise["step"][..., None]

        def leapfrog(_: int, point: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = point[0] + step / 2 * _times(root.mT, point[1])
            momentum = point[1] + step * _times(root, gradient(middle))
            return middle + step / 2 * _times(root.mT, momentum), momentum

        end, momentum = jax.lax.fori_loop(0, _LEAPFROGS, leapfrog, (z, noise["momentum"]))
        spent = (momentum**2 - noise["momentum"] ** 2).sum(axis=-1) / 2
        gain = jnp.nan_to_num(log_density(end) - log_density(z) - spent, nan=-jnp.inf)
        return jnp.where((gain > -noise["slack"])[..., None], end, z), jnp.exp(jnp.minimum(gain, 0))

    end, acceptance = jax.lax.scan(trajectory, start, noise)
    return end, acceptance.mean(axis=0)


def _carry(precision: Array, shift: Array, residual: Array) -> tuple[Array, Array]:
    """One curve's log evidence from the surrogate, and its coefficients at a given residual."""
    factor = _cholesky(precision)
    centre = solve_triangular(factor, shift, lower=True)
    evidence = jnp.sum(centre**2 / 2 - jnp.log(jnp.diagonal(factor)))
    return evidence, solve_triangular(factor, centre + residual, lower=True, trans=1)


def _cholesky(matrix: Array) -> Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _each(function: Any, matrix: Array, *vectors: Array) -> Any:
    """Apply a function of one matrix to each curve's in turn.

    JAX's batched LAPACK calls wait for its own thread pool, which deadlocks when chains fill it.
    """
    if matrix.ndim == 2:
        return function(matrix, *vectors)
    return jax.lax.map(lambda arrays: _each(function, *arrays), (matrix, *vectors))


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[..., None, :]).sum(axis=-1)
