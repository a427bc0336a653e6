"""Draws of the gradient sites from a variational fit, widened by their joint curvature."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, cg

from contim_ppl.arrays import Array
from contim_ppl.inference.draws import Draws
from contim_ppl.inference.engine import Engine
from contim_ppl.inference.gradient import Given
from contim_ppl.inference.state import State
from contim_ppl.terms import Factors

_MOST_FOR_CURVATURE = 64  # entries; larger sites keep their mean-field factors


def draw_gradient_sites(
    engine: Engine, state: State, counts: list[Factors], draws: Draws, rng: np.random.Generator
) -> None:
    """Draw the gradient sites; the small ones with the Gamma sites free to make up for them."""
    block, plan = engine.gradient, engine.plan
    assert block is not None
    size = len(next(iter(draws.values())))
    point, (deviation, _) = state.value[block.name], state.spread[block.name]
    points = point + deviation * rng.standard_normal((size, block.size))
    is_small = np.repeat(
        [n <= _MOST_FOR_CURVATURE for n in block.sizes.values()], list(block.sizes.values())
    )
    small = np.flatnonzero(is_small)[:_MOST_FOR_CURVATURE]
    given = block.given(state, counts, everything=True)
    # Log means are the mode of this density wherever the factors are at their optimum.
    logs = {name: np.log(state.value[name]) for name in plan.bindings}
    flat, unflatten = ravel_pytree((point, logs))
    totals = {b.name: b.count(counts) for b in engine.weights}
    fixed = {b.name: b.prior(state)[:2] for b in engine.weights if b.name not in plan.moving_priors}

    def energy(flat: Array, given: Given) -> Array:
        point, logs = unflatten(flat)
        means = jax.tree.map(jnp.exp, logs)
        now = given._replace(mean=given.mean | means, log=given.log | logs)
        total = block.log_density(point[None], now) + sum(
            jnp.sum(totals[n] * logs[n]) for n in logs
        )
        return -total - sum(jnp.sum(a * logs[n] - b * means[n]) for n, (a, b) in fixed.items())

    times = jax.jit(
        lambda v, given: jax.jvp(lambda x: jax.grad(energy)(x, given), (flat,), (v,))[1]
    )
    variances = ravel_pytree((deviation**2, {name: 1 / state.spread[name] for name in logs}))[0]
    scale, given = np.sqrt(np.asarray(variances)), jax.device_put(given)
    # The curvature at a point misses a step. The factor's own precision has it, so make up to that.
    missed = np.zeros(len(flat))
    for index in block.searched.tolist():
        own = scale[index] ** 2 * times(np.eye(1, len(flat), index)[0], given)[index]
        missed[index] = max(1 - float(own), 0)
    hessian = LinearOperator(
        (len(flat),) * 2,
        lambda v: scale * np.asarray(times(scale * v, given)) + missed * v,
        dtype=float,
    )
    columns = np.zeros((len(small), len(flat)))
    for column, index in zip(columns, small, strict=True):
        unit = np.eye(1, len(flat), index)[0]
        column[:] = scale * cg(hessian, scale * unit, rtol=1e-6, maxiter=300)[0]
    covariance = (columns[:, small] + columns[:, small].T) / 2
    # Away from a mode, as in a funnel, there is no such Gaussian and the factor stands as it is.
    if len(small) and np.isfinite(columns).all() and np.linalg.eigvalsh(covariance)[0] > 0:
        response = np.linalg.solve(np.linalg.cholesky(covariance), columns)
        noise = rng.standard_normal((size, len(small)))
        points[:, small] = point[small]
        points += noise @ response[:, : block.size]
        start = block.size
        for name in sorted(logs):
            own = response[:, start : start + logs[name].size]
            shift = np.exp(noise @ own - (own**2).sum(axis=0) / 2)
            draws[name] *= shift.reshape(draws[name].shape)
            start += logs[name].size
    for name, values in block.constrain(points).items():
        draws[name][:] = values
