"""Curves on the cells of a clock: the sigmoid of a Gaussian process, or any positive values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.tree_util import register_dataclass
from numpyro.distributions import constraints

from contim_ppl.building.clocks import Clock
from contim_ppl.building.kernels import Kernel, Matern
from contim_ppl.support.arrays import Array, namespace, sigmoid


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Curve:
    """Any non-negative values on a clock's cells, shape (cells,) or (components, cells).

    On a lag clock, the mean of the values is the integral of the kernel.
    """

    clock: Clock
    values: Array


@register_dataclass
@dataclasses.dataclass(frozen=True)
class SigmoidCurve:
    """σ(mean + Φ·(s ⊙ coefficients)), with Φ and s from the kernel. See `SparseGP.curve`."""

    clock: Clock
    kernel: Kernel
    coefficients: Array
    mean: tuple[float, ...] = dataclasses.field(metadata={"static": True})

    @property
    def latent(self) -> Array:
        """The Gaussian process at the cells, shape (..., cells)."""
        weights = self.kernel.scales() * self.coefficients
        return np.array(self.mean) + weights @ self.kernel.features(self.clock).T

    @property
    def values(self) -> Array:
        """The curve at the cells, between 0 and 1."""
        return sigmoid(self.latent)


class SparseGP(dist.Distribution):
    """A Gaussian process on a clock. Its value is the whitened coefficients of a finite basis.

    Args:
        clock: The cells.
        kernel: The covariance. Its parameters' shape is the batch shape.
        mean: The prior mean: a constant, or one for each cell.
    """

    support = constraints.real_vector
    pytree_data_fields = ("kernel",)
    pytree_aux_fields = ("clock", "level")

    def __init__(
        self, clock: Clock, kernel: Kernel, mean: Any = 0.0, *, validate_args: bool | None = None
    ) -> None:
        if isinstance(mean, jax.core.Tracer):
            raise ValueError("A SparseGP's mean must be constant. The scale sets the level.")
        self.clock, self.kernel = clock, kernel.on(clock)
        self.level = tuple(np.broadcast_to(mean, clock.size).astype(float).tolist())
        batch_shape = np.broadcast_shapes(*map(np.shape, jax.tree.leaves(kernel)))
        basis = self.kernel.features(clock).shape[1:]
        super().__init__(batch_shape, basis, validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.normal(key, self.shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        density = -0.5 * jnp.sum(value**2 + np.log(2 * np.pi), axis=-1)
        return jnp.broadcast_to(density, np.broadcast_shapes(density.shape, self.batch_shape))

    def curve(self, coefficients: Array) -> SigmoidCurve:
        """The sigmoid of the function that a draw of this distribution stands for."""
        return SigmoidCurve(self.clock, self.kernel, coefficients, self.level)


def sample_kernel(
    name: str,
    kernel: Callable[..., Kernel] = Matern,
    *,
    amplitude: float = 2.0,
    length_scale: float = 0.2,
    **settings: Any,
) -> Kernel:
    """A kernel whose parameters are the sites `{name}_amplitude` and `{name}_length_scale`.

    Their priors are log-normal, with the given medians and log standard deviations of 0.3 and
    0.5. The settings go to `kernel`.
    """
    return kernel(
        numpyro.sample(f"{name}_amplitude", dist.LogNormal(np.log(amplitude), 0.3)),
        numpyro.sample(f"{name}_length_scale", dist.LogNormal(np.log(length_scale), 0.5)),
        **settings,
    )


def sample_curve(
    name: str, clock: Clock, kernel: Kernel | None = None, *, mean: Any = 0.0
) -> SigmoidCurve:
    """Sample the site `name` from a `SparseGP` and return its sigmoid curve.

    Inside a plate it gives one curve per component. The default kernel is `sample_kernel(name)`.
    """
    process = SparseGP(clock, kernel or sample_kernel(name), mean)
    return process.curve(numpyro.sample(name, process))


def exponential_curve(clock: Clock, decay: Array) -> Curve:
    """The kernel decay·exp(−decay·lag), averaged within each cell of a lag clock.

    `decay` is per unit of model time: a number, a site, or one per component.
    """
    xp = namespace(decay)
    decay = xp.asarray(decay)[..., None]
    mass = -xp.exp(-decay * clock.edges[:-1]) * xp.expm1(-decay * np.diff(clock.edges))
    # Far cells would underflow to zero, whose logarithm has no gradient.
    return Curve(clock, clock.size * mass + 1e-30)
