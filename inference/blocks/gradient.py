"""The sites with no closed-form block: NUTS within Gibbs, and a Gaussian factor within VI.

Both work on counts and exposures, so a gradient costs no pass over the events.
"""

import operator
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from numpyro.infer.hmc import hmc
from scipy.optimize import minimize
from scipy.special import ndtri

from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.factor_map import FactorMap, Reading
from contim_ppl.inference.blocks.gamma import GammaBlock, negative_binomial
from contim_ppl.inference.blocks.hypers import log_prior
from contim_ppl.inference.blocks.state import GradientState, State
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.inference.tracing.program import Run
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.support.arrays import Array

_FIXED_DRAWS = 16
_MOST_FOR_DENSE_MASS = 24
_MOST_TO_SEARCH = 32  # entries of stepped sites
# A program may use batched LAPACK, which deadlocks if several threads fill JAX's thread pool.
_ONE_AT_A_TIME = threading.RLock()


class Given(NamedTuple):
    """All that the gradient sites' conditional depends on.

    `collapsed` has the Gamma sites to integrate out: each one's count, and its exposure through
    the terms that no gradient site changes.
    """

    mean: dict[str, Array]
    log: dict[str, Array]
    counts: dict[tuple[int, str], Array]
    times: dict[int, Array]
    labels: Array
    collapsed: dict[str, tuple[Array, Array]]


def gradient_of(state: State) -> GradientState:
    """The state of the gradient sites, for a program that has some."""
    assert state.gradient is not None
    return state.gradient


def collapsible(plan: Plan, blocks: list[GammaBlock]) -> list[list[GammaBlock]]:
    """The Gamma sites under gradient hyperpriors, in groups that can be integrated out together.

    Weights that few events inform would otherwise hold their prior's parameters nearly still.
    """
    groups: list[list[GammaBlock]] = [[]]
    for block in blocks:
        if block.name in plan.moving_priors and max(block.degree.values()) == 1:
            apart = (g for g in groups if not any(b.degree.keys() & block.degree for b in g))
            if (group := next(apart, None)) is None:
                groups.append(group := [])
            group.append(block)
    return groups


class GradientBlock:
    """All gradient sites, as one unconstrained vector.

    Under `vi`, expectations are averages over fixed stratified draws. That makes the ELBO a
    deterministic function, which a line search can be held to. A gradient is blind to a step, such
    as a threshold's, so the entries that may have one move by a pattern search instead.

    Attributes:
        centre: The vector at the sites' typical values.
        searched: The entries that `vi` moves by search.
        unsearched: The stepped sites that are too large for that.
    """

    name = "gradient sites"

    def __init__(
        self,
        factor_map: FactorMap,
        exposures: Exposures,
        hyper_logs: Callable[[State], dict[str, Array]],
    ) -> None:
        self._hyper_logs = hyper_logs
        self._factor_map, self._plan, self._exposures = factor_map, factor_map.plan, exposures
        plan = factor_map.plan
        typical = self._unconstrained({})
        self._shapes = {name: typical[name].shape for name in plan.gradient}
        self.centre = np.concatenate([typical[name].ravel() for name in plan.gradient])
        self.sizes = {name: int(np.prod(shape)) for name, shape in self._shapes.items()}
        self.size = sum(self.sizes.values())
        stepped = sorted(plan.stepped, key=self.sizes.__getitem__)
        fitting = np.count_nonzero(np.cumsum([self.sizes[n] for n in stepped]) <= _MOST_TO_SEARCH)
        owners = np.repeat(plan.gradient, list(self.sizes.values()))
        self.searched = np.flatnonzero(np.isin(owners, stepped[:fitting]))
        self.unsearched = stepped[fitting:]
        outline = plan.program.outline
        self._dense = [n for n in outline.sites if n in self._shapes or n not in outline.latent]
        self._terms = sorted({term for term, _ in plan.moving_slots})
        quantiles = ndtri((np.arange(_FIXED_DRAWS // 2) + 0.5) / _FIXED_DRAWS)
        rng, shape = np.random.default_rng(0), (len(quantiles), self.size)
        half = rng.permuted(np.broadcast_to(quantiles[:, None], shape), axis=0)
        half = half * rng.choice([-1, 1], shape) / np.sqrt(np.mean(quantiles**2))
        self._noise = np.concatenate([half, -half])
        self.evaluate = jax.jit(jax.vmap(self._evaluate))

    def point_of(self, values: dict[str, Array]) -> np.ndarray:
        """The vector that `values` holds, or that of the sites there, with typical ones besides."""
        if self.name in values:
            return values[self.name]
        if not (given := {n: np.asarray(values[n], float) for n in self._shapes if n in values}):
            return self.centre
        free = self._unconstrained(given)
        return np.concatenate([free[name].ravel() for name in self._shapes])

    def _unconstrained(self, values: dict[str, Array]) -> dict[str, np.ndarray]:
        def read(run: Run) -> dict[str, Array]:
            return {name: run.unconstrained(name) for name in self._plan.gradient}

        return self._plan.program.evaluate(read, self._factor_map.ones | values)

    def constrain(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """The sites' values at many vectors."""
        values = jax.jit(lambda points: jax.lax.map(lambda x: self._evaluate(x)[2], points))(points)
        return jax.tree.map(np.asarray, values)

    def at(self, state: State, point: np.ndarray, deviation: Array = None) -> State:
        """The sites at a draw; or with a deviation, at a Gaussian factor of that mean."""
        points = point[None] if deviation is None else point + deviation * self._noise
        with _ONE_AT_A_TIME:
            log_density, reading, values = jax.tree.map(np.asarray, self.evaluate(points))
        own = (state.gradient or GradientState(point))._replace(
            point=point,
            deviation=deviation,
            log_density=log_density.mean(),
            sites={name: draws.mean(axis=0) for name, draws in values.items()},
        )
        reading = Reading(*map(operator.or_, self._factor_map.reading, reading))
        return state._replace(gradient=own, reading=self._factor_map.averaged(reading)).with_terms()

    def given(self, state: State, counts: list[Factors], everything: bool = False) -> Given:
        """The conditional's inputs; with `everything`, also those that only Gamma sites meet."""
        terms = range(len(counts)) if everything else self._terms
        places = {*self._plan.moving_slots, *(self._factor_map.bound if everything else ())}
        return Given(
            state.mean,
            {name: own.logs()[0] for name, own in state.weights.items()} | self._hyper_logs(state),
            {(term, slot): getattr(counts[term], slot) for term, slot in places},
            {term: state.terms[term].exposure.time for term in terms},
            state.labels and state.labels.labels,
            {},
        )

    def log_density(self, points: Array, given: Given, priors: list[str] | None = None) -> Array:
        """The complete-data log density's part that `given` covers, averaged over the points."""
        factor_map, specs = self._factor_map, self._factor_map.specs
        densities, reading, _ = jax.vmap(self._evaluate)(points)
        total, rests = densities.mean(), factor_map.reading.rest | reading.rest
        for (term, slot), draws in reading.rest.items():
            logs = specs[term].expand(slot, jnp.log(jnp.maximum(draws, 1e-300)).mean(axis=0))
            total += jnp.sum(given.counts[term, slot] * logs)
        rest = {place: draws.mean(axis=0) for place, draws in rests.items()}

        def integral(weights: dict[str, Array]) -> Array:
            expected = jnp.zeros(())
            for term, time in given.times.items():
                labels = given.labels if specs[term].labelled and specs[term].relation else None
                factors = factor_map.factors(term, given.mean | weights, rest)
                expected += self._exposures.of_term(term, time).expected(factors, labels).sum()
            return expected

        # The integral is linear in the collapsed sites, so its gradient is their exposure.
        expected, slopes = jax.value_and_grad(integral)(
            {n: factor_map.ones[n] for n in given.collapsed}
        )
        total -= expected - sum(own.sum() for own in slopes.values())
        for name in self._plan.moving_priors if priors is None else priors:
            prior = (factor_map.reading.priors | reading.priors)[name]
            if name in given.collapsed:
                count, exposure = given.collapsed[name]
                total += negative_binomial(
                    prior[0][0], prior[1][0], count, exposure + slopes[name]
                ).sum()
                continue
            if name in self._plan.hypers:
                total += log_prior(prior, given.log[name]).sum()
                continue
            shape, rate = (jnp.moveaxis(parameter, 0, -1) for parameter in prior)
            log, mean = given.log[name][..., None], given.mean[name][..., None]
            total += (shape * (jnp.log(rate) + log) - gammaln(shape) - rate * mean).mean(-1).sum()
        return total

    def update(self, state: State, counts: list[Factors]) -> State:
        """A few quasi-Newton steps on the Gaussian factor, in units of its present deviations."""
        point, deviation, *_ = gradient_of(state)
        given = jax.device_put(self.given(state, counts))
        start = None

        def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal start
            with _ONE_AT_A_TIME:
                value, gradient = map(np.array, self._loss(change, point, deviation, given))
            gradient.reshape(2, -1)[:, self.searched] = 0
            start = value if start is None else start
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                return 1e30, np.zeros_like(change)
            return float(value - start), gradient

        options = {"maxiter": 8, "gtol": 1e-4}
        found = minimize(
            loss, np.zeros(2 * self.size), jac=True, method="L-BFGS-B", options=options
        )
        change, least = (found.x, found.fun) if found.fun < 0 else (np.zeros(2 * self.size), 0.0)
        for entry in self.searched:
            trials = np.tile(change, (len(self._pattern), 1))
            trials[:, [entry, self.size + entry]] = self._pattern
            losses = [loss(trial)[0] for trial in trials]
            if min(losses) < least:
                change, least = trials[np.argmin(losses)], min(losses)
        shift, growth = np.split(change, 2)
        moved = point + deviation * shift, deviation * np.exp(growth)
        return self.at(state, *moved) if least < 0 else state

    def with_nuts(
        self, state: State, counts: list[Factors], warmup: int, seed: int, deviation: Array = None
    ) -> State:
        """Set up NUTS, to adapt over its first `warmup` draws from a guess of the deviations."""
        dense = self.size <= _MOST_FOR_DENSE_MASS
        variance = np.full(self.size, 0.01) if deviation is None else deviation**2
        nuts = self._nuts[0](
            jnp.asarray(gradient_of(state).point),
            warmup,
            step_size=0.3,
            inverse_mass_matrix=np.diag(variance) if dense else variance,
            dense_mass=dense,
            max_tree_depth=7,
            model_args=(self.given(state, counts),),
            rng_key=jax.random.PRNGKey(seed),
        )
        return state._replace(gradient=gradient_of(state)._replace(nuts=nuts))

    def collapsing(self, state: State, counts: list[Factors], blocks: list[GammaBlock]) -> Given:
        """`given`, with some Gamma sites integrated out."""
        collapsed = {}
        for block in blocks:
            fixed = [binding for binding in block.bindings if binding.term not in self._terms]
            collapsed[block.name] = block.count(counts), block.exposure(state, fixed)
        return self.given(state, counts)._replace(collapsed=collapsed)

    def draw(
        self, state: State, counts: list[Factors], blocks: list[GammaBlock], adapting: bool
    ) -> State:
        """One NUTS transition with some Gamma sites integrated out, which must be drawn next."""
        own, given = gradient_of(state), self.collapsing(state, counts, blocks)
        with _ONE_AT_A_TIME:
            now = self._transition(own.nuts, given)
            divergences = own.divergences + (bool(now.diverging) and not adapting)
        own = own._replace(nuts=now, divergences=divergences)
        return self.at(state._replace(gradient=own), np.asarray(now.z))

    def bound(self, state: State) -> float:
        """E log density of the gradient and observed sites, plus the entropy."""
        own = gradient_of(state)
        return float(own.log_density + np.log(own.deviation * np.sqrt(2 * np.pi * np.e)).sum())

    def _evaluate(self, point: Array) -> tuple[Array, Reading, dict[str, Array]]:
        parts = jnp.split(point, np.cumsum(list(self.sizes.values()))[:-1])
        free = {n: p.reshape(s) for (n, s), p in zip(self._shapes.items(), parts, strict=True)}
        run = self._plan.program.run(self._factor_map.ones, free)
        rest, priors = self._factor_map.read(run)
        reading = Reading(
            {place: rest[place] for place in self._plan.moving_slots},
            {name: priors[name] for name in self._plan.moving_priors},
        )
        return run.log_density(self._dense), reading, {n: run.sites[n]["value"] for n in free}

    @cached_property
    def _pattern(self) -> list[tuple[float, float]]:
        """Shifts and log growths of one entry: near and far, and about its centre or either end."""
        sides, reach = (-1, 1), self._noise.max()
        shifts = [(side * 2.0**power, 0.0) for side in sides for power in range(-4, 8)]
        growths = [side * size for side in sides for size in (0.05, 0.2, 0.7)]
        return shifts + [(end * reach * np.expm1(g), g) for g in growths for end in (-1, 0, 1)]

    @cached_property
    def _loss(self) -> Any:
        def loss(change: Array, point: Array, deviation: Array, given: Given) -> Array:
            shift, growth = jnp.split(change, 2)
            points = point + deviation * (shift + jnp.exp(growth) * self._noise)
            return -self.log_density(points, given) - growth.sum()

        return jax.jit(jax.value_and_grad(loss))

    def _potential(self, given: Given) -> Any:
        return lambda point: -self.log_density(point[None], given)

    @cached_property
    def _nuts(self) -> Any:
        return hmc(potential_fn_gen=self._potential, algo="NUTS")

    @cached_property
    def _transition(self) -> Any:
        def transition(now: Any, given: Given) -> Any:
            energy, gradient = jax.value_and_grad(self._potential(given))(now.z)
            now = now._replace(potential_energy=energy, z_grad=gradient)
            return self._nuts[1](now, model_args=(given,))

        return jax.jit(transition)
