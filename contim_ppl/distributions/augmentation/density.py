"""The Pólya-Gamma density, by inverting its Laplace transform.

The textbook alternating series loses all its digits once h or x is large. Here the transform
cosh(√(s/2))⁻ʰ is integrated along a parabola through its saddle point, where nothing cancels.
"""

import jax
import jax.numpy as jnp
import numpy as np

from contim_ppl.support.arrays import Array

_POLE = np.pi**2 / 2  # the transform's singularities are real, and the nearest is at minus this
_NODES = np.arange(48) + 0.5
_BISECTIONS = 24


def log_cosh(x: Array) -> Array:
    """log cosh x, for a real x or a complex one whose real part is not negative."""
    if jnp.iscomplexobj(x):
        return x + jnp.log1p(jnp.exp(-2 * x)) - np.log(2)
    return jnp.logaddexp(x, -x) - np.log(2)


@jax.jit
def log_density(x: Array, h: Array, z: Array) -> Array:
    """The log density of PG(h, z) at x. PG(0, z) is a point mass, of log density 0 at x = 0."""
    x, h, z = jnp.broadcast_arrays(*(jnp.asarray(each, float) for each in (x, h, z)))
    inside = (x > 0) & (h > 0)
    untilted = _untilted(jnp.where(inside, x, 1), jnp.where(inside, h, 1))
    tilted = untilted + h * log_cosh(z / 2) - x * z**2 / 2
    return jnp.where(inside, tilted, jnp.where((x == 0) & (h == 0), 0, -jnp.inf))


def _untilted(x: Array, h: Array) -> Array:
    # Any such contour gives the same integral, so gradients need not follow it.
    apex, fixed_x = jax.lax.stop_gradient((jnp.maximum(_saddle(x / h), 1 / x), x))
    step = jnp.minimum(0.15, 0.35 / jnp.sqrt(apex * fixed_x))
    path = 1 + 1j * step[..., None] * _NODES.astype(x.dtype)
    s = apex[..., None] * path**2 - _POLE
    exponent = s * x[..., None] - h[..., None] * log_cosh(jnp.sqrt(s / 2))
    peak = jax.lax.stop_gradient(exponent[..., 0].real)
    total = (jnp.exp(exponent - peak[..., None]) * path).real.sum(axis=-1)
    return peak + jnp.log(total * 2 * apex * step / np.pi)


def _saddle(mean: Array) -> Array:
    """The distance from the pole of the s at which tilting by exp(−sx) gives PG(1, 0) this mean."""
    mean = jax.lax.stop_gradient(mean)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        root = jnp.maximum(jnp.sqrt(jnp.abs(middle - _POLE) / 2), 1e-6)
        slope = jnp.where(middle > _POLE, jnp.tanh(root), jnp.abs(jnp.tan(root)))
        is_low = slope / (4 * root) > mean
        return jnp.where(is_low, middle, low), jnp.where(is_low, high, middle)

    start = 1 / mean, 1 / mean + _POLE + 1 / (8 * mean**2)
    return jax.lax.fori_loop(0, _BISECTIONS, halve, start)[0]
