"""Positive hyperparameters, each entry updated on the log scale against its block's evidence."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtr

from contim_ppl.inference.blocks.state import SMALLEST, State
from contim_ppl.support.arrays import Array, sum_to

# Maps values with one extra leading axis to the log evidence of each entry, before summing.
Evidence = Callable[[np.ndarray], np.ndarray]
WALK_ACCEPTANCE = 0.44
_STEP, _LONGEST_STEP = 0.02, 0.7
_GRID = 256


def log_prior(prior: Any, log_value: Array) -> Array:
    """The density of a log value under a prior with a leading axis of draws, averaged over them."""

    def one(fn: Any) -> Array:
        value = jnp.exp(log_value)
        return jnp.where(fn.support(value), fn.log_prob(value) + log_value, -jnp.inf)

    return jax.vmap(one)(prior).mean(axis=0) if jax.tree.leaves(prior) else one(prior)


_log_prior_compiled = jax.jit(log_prior)


def _slope_and_bend(values: np.ndarray) -> tuple[Array, Array]:
    here, below, above = values
    return (above - below) / (2 * _STEP), (2 * here - above - below) / _STEP**2


class Hyper:
    """One site, whose entries are independent given the rest."""

    def __init__(self, name: str) -> None:
        self.name = name

    def log_prior(self, state: State, log_value: np.ndarray) -> np.ndarray:
        """The prior density on the log scale."""
        prior = state.priors[self.name]
        if (
            type(prior) is dist.LogNormal and len(prior.loc) == 1
        ):  # the default: spare a compilation
            score = (log_value - prior.loc[0]) / prior.scale[0]
            return -(score**2) / 2 - np.log(prior.scale[0] * np.sqrt(2 * np.pi))
        return np.asarray(_log_prior_compiled(prior, log_value))

    def bound(self, state: State) -> float:
        """Its part of the ELBO."""
        return float(self.log_prior(state, np.log(state.value[self.name])).sum())

    def climb(self, state: State, evidence: Evidence) -> None:
        """One Newton step by finite differences, kept only where it gains."""
        objective, now = self._objective(state, evidence), np.log(state.value[self.name])
        points = np.stack([now, now - _STEP, now + _STEP])
        values = objective(points)
        if self._bounds(state):
            own = sum_to(evidence(np.exp(points)), now.shape, 1)
            state.tangents[self.name] = now, *_slope_and_bend(own)
        with np.errstate(invalid="ignore"):
            slope, bend = _slope_and_bend(values)
            step = np.nan_to_num(slope / np.maximum(bend, np.abs(slope) / _LONGEST_STEP + 1e-9))
        points = np.concatenate([points, [now + step]])
        best = np.concatenate([values, objective(points[-1:])]).argmax(axis=0)
        state.value[self.name] = np.exp(np.take_along_axis(points, best[None], axis=0)[0])
        state.spread[self.name] = np.where(np.isfinite(bend), np.maximum(bend, 1.0), 1 / _STEP**2)

    def logs_at(self, state: State, scores: np.ndarray) -> np.ndarray:
        """The logs with the ranks of some standard Normal scores, by Laplace's method.

        The mode may lie on a bound of the prior. So a bounded prior is taken as it is, on a grid.
        """
        mode = np.log(state.value[self.name])
        if not (bounds := self._bounds(state)):
            logs = mode + scores / np.sqrt(state.spread[self.name])
            return np.where(np.isfinite(self.log_prior(state, logs)), logs, mode)
        at, slope, bend = state.tangents[self.name]
        reach = 6 / np.sqrt(np.maximum(bend, 1.0))
        ends = np.maximum(mode - reach, bounds[0]), np.minimum(mode + reach, bounds[1])
        edges = np.linspace(*ends, _GRID + 1)
        grid = (edges[1:] + edges[:-1]) / 2
        density = slope * (grid - at) - np.maximum(bend, 0) * (grid - at) ** 2 / 2
        density += self.log_prior(state, grid)
        mass = np.insert(np.exp(density - density.max(axis=0)).cumsum(axis=0), 0, 0, axis=0)
        logs = ndtr(scores) * mass[-1]
        for entry in np.ndindex(mode.shape):
            own = (slice(None), *entry)
            logs[own] = np.interp(logs[own], mass[own], edges[own])
        return logs

    def walk(self, state: State, evidence: Evidence, rng: np.random.Generator) -> None:
        """A few random-walk Metropolis steps."""
        objective, now = self._objective(state, evidence), np.log(state.value[self.name])
        step, here = state.tuned_step(self.name, 0.3), objective(now[None])[0]
        for _ in range(3):
            proposal = now + step * rng.standard_normal(now.shape)
            there = objective(proposal[None])[0]
            accept = rng.standard_exponential(now.shape) > here - there
            now, here = np.where(accept, proposal, now), np.where(accept, there, here)
        state.tune(self.name, step, accept - WALK_ACCEPTANCE)
        state.value[self.name] = np.exp(now)

    def _bounds(self, state: State) -> tuple[Array, Array] | None:
        """The logs of the prior's bounds, unless it allows every positive number."""
        support = state.priors[self.name].support
        low, high = (
            np.mean(np.atleast_1d(getattr(support, name, default)), axis=0)  # over draws
            for name, default in [("lower_bound", 0.0), ("upper_bound", np.inf)]
        )
        if np.all(low <= 0) and np.all(high == np.inf):
            return None
        return np.log(np.maximum(low, SMALLEST)), np.log(high)

    def _objective(self, state: State, evidence: Evidence) -> Evidence:
        shape = np.shape(state.value[self.name])
        return lambda logs: sum_to(evidence(np.exp(logs)), shape, 1) + self.log_prior(state, logs)
