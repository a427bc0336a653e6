"""Positive hyperparameters, updated on the log scale against their block's evidence."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from contim_ppl.inference.blocks.factor_map import FactorMap
from contim_ppl.inference.blocks.state import HyperState, State
from contim_ppl.support.arrays import Array, slices
from contim_ppl.support.newton import newton_step

# Maps logs of shape (points, entries) to each entry's log evidence.
Evidence = Callable[[np.ndarray], np.ndarray]
_DIFFERENCE = 0.02
_STENCIL = _DIFFERENCE * np.array([[0.0], [-1.0], [1.0]])
_GRID = np.linspace(-6, 6, 513)[:, None]  # in standard deviations


def log_prior(prior: Any, log_value: Array) -> Array:
    """The density of a log value under a prior with a leading axis of draws, averaged over them."""

    def one(fn: Any) -> Array:
        value = jnp.exp(log_value)
        return jnp.where(fn.support(value), fn.log_prob(value) + log_value, -jnp.inf)

    return jax.vmap(one)(prior).mean(axis=0) if jax.tree.leaves(prior) else one(prior)


_log_prior_compiled = jax.jit(log_prior)


def _derivatives(values: np.ndarray) -> tuple[Array, Array]:
    """Slope and curvature, by central differences on the stencil."""
    here, below, above = values
    with np.errstate(invalid="ignore"):
        return (above - below) / (2 * _DIFFERENCE), (2 * here - above - below) / _DIFFERENCE**2


class Hyper:
    """Some sites, whose entries are independent given the rest and are held end to end."""

    def __init__(self, factor_map: FactorMap, names: Sequence[str]) -> None:
        plan, priors = factor_map.plan, [factor_map.reading.priors[name] for name in names]
        self.shapes = {name: plan.shapes[name] for name in names}
        self._parts = slices(int(np.prod(shape)) for shape in self.shapes.values())
        self._log_normal = None  # the default prior is spared a compilation
        if not {*names} & {*plan.moving_priors} and {*map(type, priors)} == {dist.LogNormal}:
            self._log_normal = [
                self._joined([getattr(prior, field)[0] for prior in priors])
                for field in ("loc", "scale")
            ]

    def init(self, values: dict[str, Array]) -> HyperState:
        """The state at these values of the sites."""
        log = np.log(self._joined([values[name] for name in self.shapes]))
        return HyperState(log, (log, 0 * log, 0 * log))

    def split(self, flat: Array) -> dict[str, Array]:
        """Each site's part of an array whose last axis has the entries."""
        parts = zip(self.shapes.items(), self._parts, strict=True)
        return {n: flat[..., part].reshape(flat.shape[:-1] + shape) for (n, shape), part in parts}

    def log_prior(self, state: State, log: np.ndarray) -> np.ndarray:
        """The prior density of each entry's log."""
        if self._log_normal:
            loc, scale = self._log_normal
            return -(((log - loc) / scale) ** 2) / 2 - np.log(scale * np.sqrt(2 * np.pi))
        priors = state.reading.priors
        parts = [np.asarray(_log_prior_compiled(priors[n], x)) for n, x in self.split(log).items()]
        return np.concatenate([part.reshape(*log.shape[:-1], -1) for part in parts], axis=-1)

    def update(self, state: State, own: HyperState, evidence: Evidence) -> HyperState:
        """A Newton step towards the mode."""

        def objective(logs: np.ndarray) -> np.ndarray:
            return evidence(logs) + self.log_prior(state, logs)

        points = own.log + _STENCIL
        evidences = evidence(points)
        values = evidences + self.log_prior(state, points)
        # Beside a bound of the prior, a difference is one-sided and shows only the way to go.
        values = np.where(np.isfinite(values), values, values[0])
        log = newton_step(objective, own.log, values[0], *_derivatives(values))
        return HyperState(log, (own.log, *_derivatives(evidences)))

    def quantiles(self, state: State, own: HyperState, ranks: np.ndarray) -> np.ndarray:
        """Logs at some ranks, under the prior times the evidence's second-order expansion.

        The expansion holds only nearby, so it may move the mode by one standard deviation at most.
        A bounded prior holds it by itself.
        """
        at, slope, curvature = own.expansion
        curvature, prior = np.maximum(curvature, 0), self.log_prior(state, own.log + _STENCIL)
        prior_slope, prior_curvature = np.nan_to_num(_derivatives(prior), posinf=0, neginf=0)
        root = np.sqrt(np.maximum(curvature + prior_curvature, 1))
        change = _GRID / root
        prior = self.log_prior(state, grid := own.log + change)
        most = np.where(np.isfinite(prior).all(axis=0), root, np.inf)
        slope = np.clip(slope - curvature * (own.log - at) + prior_slope, -most, most) - prior_slope
        density = change * (slope - curvature * change / 2) + prior
        mass = np.exp(density - density.max(axis=0)).cumsum(axis=0)
        found = list(map(np.searchsorted, mass.T, (ranks * mass[-1]).T))
        return np.take_along_axis(grid, np.transpose(found), axis=0)

    def _joined(self, values: Sequence[Array]) -> np.ndarray:
        pairs = zip(values, self.shapes.values(), strict=True)
        return np.concatenate(
            [np.broadcast_to(x, shape).ravel() for x, shape in pairs], dtype=float
        )
