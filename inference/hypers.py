"""Positive hyperparameters, each entry updated on the log scale against its block's evidence."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from contim_ppl.arrays import Array, sum_to
from contim_ppl.inference.state import State

# Maps values with one extra leading axis to the log evidence of each entry, before summing.
Evidence = Callable[[np.ndarray], np.ndarray]
WALK_ACCEPTANCE = 0.44
_STEP, _LONGEST_STEP = 0.02, 0.7


def log_prior(prior: Any, log_value: Array) -> Array:
    """The density of a log value under a prior with a leading axis of draws, averaged over them."""

    def one(fn: Any) -> Array:
        value = jnp.exp(log_value)
        return jnp.where(fn.support(value), fn.log_prob(value) + log_value, -jnp.inf)

    return jax.vmap(one)(prior).mean(axis=0) if jax.tree.leaves(prior) else one(prior)


_log_prior_compiled = jax.jit(log_prior)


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
        here, below, above = values = objective(points)
        with np.errstate(invalid="ignore"):
            slope, bend = (above - below) / (2 * _STEP), (2 * here - above - below) / _STEP**2
            step = np.nan_to_num(slope / np.maximum(bend, np.abs(slope) / _LONGEST_STEP + 1e-9))
        points = np.concatenate([points, [now + step]])
        best = np.concatenate([values, objective(points[-1:])]).argmax(axis=0)
        state.value[self.name] = np.exp(np.take_along_axis(points, best[None], axis=0)[0])
        state.spread[self.name] = np.where(np.isfinite(bend), np.maximum(bend, 1.0), 1 / _STEP**2)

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

    def _objective(self, state: State, evidence: Evidence) -> Evidence:
        shape = np.shape(state.value[self.name])
        return lambda logs: sum_to(evidence(np.exp(logs)), shape, 1) + self.log_prior(state, logs)
