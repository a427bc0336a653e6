"""Pólya-Gamma variables, the marked process of thinned events, and the sigmoid Cox process."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from contim_ppl.building.curves import SigmoidCurve
from contim_ppl.distributions import polya_gamma
from contim_ppl.distributions.augmentation.density import log_density
from contim_ppl.distributions.augmentation.host import on_host
from contim_ppl.support.arrays import Array, namespace


class PolyaGamma(dist.Distribution):
    """The Pólya-Gamma distribution PG(h, z), for which E exp(−ωz²/2) = cosh(z/2)⁻ʰ at tilt 0.

    Draws are exact for whole h up to 16, and have the exact mean and variance otherwise. They are
    made on the host, so they carry no gradient. In float32 `log_prob` is good to about
    10⁻⁶·h·(1 + |z|); call `numpyro.enable_x64()` for large counts.

    Args:
        h: The count, at least 0. PG(0, z) is a point mass at 0.
        z: The tilt, any finite number.
    """

    arg_constraints: ClassVar = {"h": constraints.nonnegative, "z": constraints.real}
    support = constraints.nonnegative

    def __init__(
        self, h: Array = 1.0, z: Array = 0.0, *, validate_args: bool | None = None
    ) -> None:
        self.h, self.z = promote_shapes(h, z)
        super().__init__(np.broadcast_shapes(np.shape(h), np.shape(z)), validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = self.shape(sample_shape)
        return on_host(
            lambda rng, h, z: polya_gamma.draw(np.broadcast_to(h, shape), z, rng),
            jax.ShapeDtypeStruct(shape, float),
            key,
            *jax.lax.stop_gradient((self.h, self.z)),
        )

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return log_density(value, self.h, self.z)

    @property
    def mean(self) -> Array:
        return polya_gamma.mean(self.h, self.z)

    @property
    def variance(self) -> Array:
        return polya_gamma.variance(self.h, self.z)


class MarkedPoisson(dist.Distribution):
    """A Poisson process on the cells of a clock, whose events each carry a PG(1, tilt) mark.

    A curve is constant on a cell, so all that matters of a cell is how many events it has and the
    sum of their marks. The value holds these two on its last axis: shape (..., cells, 2).

    The thinned events of a curve σ(f) are `MarkedPoisson(exposure)` in the augmented joint, and
    `MarkedPoisson(exposure * σ(−f), f)` given f.

    Args:
        expected: Each cell's expected number of events, at least 0.
        tilt: Of the marks in each cell.
    """

    arg_constraints: ClassVar = {"expected": constraints.nonnegative, "tilt": constraints.real}
    support = constraints.independent(constraints.nonnegative, 1)

    def __init__(
        self, expected: Array, tilt: Array = 0.0, *, validate_args: bool | None = None
    ) -> None:
        self.expected, self.tilt = promote_shapes(expected, tilt)
        batch_shape = np.broadcast_shapes(np.shape(expected), np.shape(tilt))
        super().__init__(batch_shape, (2,), validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = self.shape(sample_shape)

        def draw(rng: np.random.Generator, expected: Array, tilt: Array) -> np.ndarray:
            count = rng.poisson(expected, shape[:-1])
            return np.stack([count, polya_gamma.draw(count, tilt, rng)], axis=-1)

        parameters = jax.lax.stop_gradient((self.expected, self.tilt))
        return on_host(draw, jax.ShapeDtypeStruct(shape, float), key, *parameters)

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        count, marks = value[..., 0], value[..., 1]
        events = count * jnp.log(jnp.where(count > 0, self.expected, 1)) - self.expected
        total = events - gammaln(count + 1) + log_density(marks, count, self.tilt)
        return jnp.where(count == jnp.round(count), total, -jnp.inf)

    @property
    def mean(self) -> Array:
        marks = polya_gamma.mean(self.expected, self.tilt)
        return jnp.stack(jnp.broadcast_arrays(self.expected, marks), axis=-1)


class SigmoidCoxProcess(dist.Distribution):
    """Times on the axis of a curve's clock, at the rate bound · σ(f(t)) · the clock's envelope.

    With a `SparseGP` site for f, it is the sigmoid Gaussian Cox process. Its value is model times,
    such as `events.t`, padded with `inf` to shape (..., room). Observed times that are given as a
    NumPy array are put in their cells in float64.

    Args:
        curve: From `cp.sample_curve`. Its rows are the batch.
        bound: The rate before thinning; a number, or one for each row.
        room: The length of a value. A draw with more events than that is an error.
    """

    arg_constraints: ClassVar = {"bound": constraints.positive}
    support = constraints.dependent(is_discrete=False, event_dim=1)
    pytree_data_fields = ("bound", "curve")

    def __init__(
        self, curve: SigmoidCurve, bound: Array, room: int, *, validate_args: bool | None = None
    ) -> None:
        if not isinstance(curve, SigmoidCurve):
            raise TypeError(
                f"The curve is a {type(curve).__name__}. Take one from cp.sample_curve."
            )
        self.curve, self.bound = curve, bound
        batch_shape = np.broadcast_shapes(curve.latent.shape[:-1], np.shape(bound))
        super().__init__(batch_shape, (room,), validate_args=validate_args)

    @property
    def exposure(self) -> Array:
        """Each cell's expected number of events before thinning, shape (..., cells)."""
        clock = self.curve.clock
        return jnp.asarray(self.bound)[..., None] * (clock.envelope * np.diff(clock.edges))

    @property
    def thinned(self) -> MarkedPoisson:
        """The events that the curve thinned away, with their marks, given the curve."""
        latent = self.curve.latent
        return MarkedPoisson(self.exposure * jax.nn.sigmoid(-latent), latent)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape, edges = self.shape(sample_shape), self.curve.clock.edges

        def draw(rng: np.random.Generator, expected: Array) -> np.ndarray:
            counts = rng.poisson(expected, (*shape[:-1], len(edges) - 1))
            sizes = counts.sum(axis=-1, keepdims=True)
            if sizes.max(initial=0) > shape[-1]:
                raise ValueError(f"A draw has {sizes.max():,} events. Raise room={shape[-1]}.")
            cell = np.repeat(np.arange(counts.size), counts.ravel()) % counts.shape[-1]
            times = np.full(shape, np.inf)
            times[np.arange(shape[-1]) < sizes] = rng.uniform(edges[cell], edges[cell + 1])
            return np.sort(times, axis=-1)

        expected = jax.lax.stop_gradient(self.exposure * self.curve.values)
        return on_host(draw, jax.ShapeDtypeStruct(shape, float), key, expected)

    def log_prob(self, value: Array) -> Array:
        """Σ log rate − ∫ rate. A time outside the clock is impossible."""
        clock, xp = self.curve.clock, namespace(value)
        value = xp.asarray(value)
        cell = xp.searchsorted(xp.asarray(clock.edges[1:-1]), value)
        log_bound = jnp.log(self.bound)[..., None] + np.log(clock.envelope)
        log_rate = log_bound + jax.nn.log_sigmoid(self.curve.latent)
        at_events = jnp.vectorize(jnp.take, signature="(c),(e)->(e)")(log_rate, cell)
        inside = (clock.edges[0] <= value) & (value <= clock.edges[-1])
        at_events = jnp.where(inside, at_events, xp.where(value == np.inf, 0, -np.inf))
        return at_events.sum(axis=-1) - (self.exposure * self.curve.values).sum(axis=-1)
