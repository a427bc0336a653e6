"""Draws of the gradient sites from a variational fit, widened by their joint curvature."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.hmc import hmc
from scipy.sparse.linalg import LinearOperator, cg

from contim_ppl.building.terms import Factors
from contim_ppl.inference.assembly.draws import Draws
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.gamma import GammaBlock
from contim_ppl.inference.blocks.gradient import Given, gradient_of
from contim_ppl.inference.blocks.state import State
from contim_ppl.support.arrays import Array

Energy = Callable[..., Array]
_MOST_FOR_CURVATURE = 64  # entries; larger sites keep their mean-field factors
_TRIALS, _MOST_MISFIT = 64, 0.5  # draws, and the spread of the Gaussian's error at them in nats
_WARMUP, _FEWEST_STEPS = 100, 1000


def draw_gradient_sites(
    engine: Engine,
    state: State,
    counts: list[Factors],
    scales: list[GammaBlock],
    draws: Draws,
    rng: np.random.Generator,
) -> None:
    """Draw the gradient sites; the small ones with the Gamma sites free to make up for them.

    The `scales`, at most one of each term, are integrated out and must be drawn next.
    """
    block, plan = engine.gradient, engine.plan
    assert block is not None
    size = len(next(iter(draws.values())))
    point, deviation, *_ = gradient_of(state)
    points = point + deviation * rng.standard_normal((size, block.size))
    is_small = np.repeat(
        [n <= _MOST_FOR_CURVATURE for n in block.sizes.values()], list(block.sizes.values())
    )
    small = np.flatnonzero(is_small)[:_MOST_FOR_CURVATURE]
    totals = {b.name: b.count(counts) for b in engine.weights}
    collapsed = {b.name: (totals[b.name], 0.0) for b in scales if not b.hyper}
    spread = block.given(state, counts, everything=True)._replace(collapsed=collapsed)
    priors = sorted({*plan.moving_priors, *collapsed})
    # Log means are the mode of this density wherever the factors are at their optimum.
    logs = {name: np.log(state.mean[name]) for name in plan.bindings if name not in collapsed}
    given = spread._replace(log=spread.log | logs)
    flat, unflatten = ravel_pytree((point, logs))
    fixed = {b.name: b.prior(state) for b in engine.weights if b.name not in priors}

    def energy(flat: Array, given: Given, offsets: Array = 0.0) -> Array:
        point, logs = unflatten(flat)
        means = jax.tree.map(jnp.exp, logs)
        mean_logs = {n: given.log[n] - jnp.log(given.mean[n]) + logs[n] for n in logs}
        now = given._replace(mean=given.mean | means, log=given.log | mean_logs)
        total = block.log_density(point[None] + offsets, now, priors)
        total += sum(jnp.sum(totals[n] * logs[n]) for n in logs)
        return -total - sum(jnp.sum(a * logs[n] - b * means[n]) for n, (a, b) in fixed.items())

    times = jax.jit(
        lambda v, given: jax.jvp(lambda x: jax.grad(energy)(x, given), (flat,), (v,))[1]
    )
    variances = ravel_pytree(
        (deviation**2, {name: 1 / state.weights[name].shape for name in logs})
    )[0]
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
    # Away from a mode, as in a funnel, there is no such Gaussian and the factor stands in for it.
    if len(small) and np.isfinite(columns).all() and np.linalg.eigvalsh(covariance)[0] > 0:
        response = np.linalg.solve(np.linalg.cholesky(covariance), columns)
    else:
        response = scale * (np.arange(len(flat)) == small[:, None])

    def along(noise: Array, response: Array, given: Given, offsets: Array = 0.0) -> Array:
        return energy(flat + noise @ response, given, offsets)

    noise = rng.standard_normal((size, len(small)))
    if len(small) and not _is_standard(along, (response, given), len(small), rng):
        # The other sites keep their spread. At their means alone, a funnel would have no bottom.
        offsets = deviation * rng.choice([-1, 1], block.size)
        offsets[small] = 0
        offsets = np.stack([offsets, -offsets]) if offsets.any() else offsets
        noise = _by_nuts(along, (response, spread, offsets), noise.shape, rng)
    points[:, small] = point[small]
    points += noise @ response[:, : block.size]
    start = block.size
    for name in sorted(logs):
        own = response[:, start : start + logs[name].size]
        draws[name] *= np.exp(noise @ own).reshape(draws[name].shape)
        start += logs[name].size
    for name, values in block.constrain(points).items():
        draws[name][:] = values


def _is_standard(energy: Energy, arguments: tuple, size: int, rng: np.random.Generator) -> bool:
    """Whether an energy rises as a standard Normal's does, which on a bent ridge it does not.

    Its slope is left out, since the ascent has found the centre.
    """

    def both_ways(x: Array, given: tuple) -> Array:
        return jax.vmap(lambda own: energy(own, *given))(jnp.stack([x, -x])).mean()

    trials = rng.standard_normal((_TRIALS, size))
    energies = jax.jit(lambda trials, given: jax.lax.map(lambda x: both_ways(x, given), trials))
    errors = np.asarray(energies(trials, arguments)) - (trials**2).sum(axis=1) / 2
    return bool(np.isfinite(errors).all() and errors.std() < _MOST_MISFIT)


def _by_nuts(
    energy: Energy, arguments: tuple, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Draws under an energy of about unit scale, shuffled."""
    start, step = hmc(potential_fn_gen=lambda *given: lambda x: energy(x, *given), algo="NUTS")
    length = _WARMUP + max(shape[0], _FEWEST_STEPS)

    @jax.jit
    def chain(key: Array, given: tuple) -> Array:
        def advance(now: Any, _: None) -> tuple[Any, Array]:
            return step(now, model_args=given), now.z

        options = {"adapt_mass_matrix": False, "max_tree_depth": 8, "model_args": given}
        first = start(jnp.zeros(shape[1]), _WARMUP, rng_key=key, **options)
        return jax.lax.scan(advance, first, length=length)[1]

    visited = np.asarray(chain(jax.random.key(rng.integers(2**31)), arguments))
    return rng.choice(visited[_WARMUP:], shape[0], replace=False)
