"""The block of a Gamma site: shape + count, rate + exposure."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from scipy.special import gammaln

from contim_ppl.building.relations import End
from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.hypers import Hyper
from contim_ppl.inference.blocks.state import SMALLEST, State
from contim_ppl.inference.tracing.plan import Binding, Plan
from contim_ppl.likelihood.pairs import Among, Linear
from contim_ppl.support.arrays import Array, namespace, product

_SCAN_TOLERANCE = 1e-10


def negative_binomial(shape: Array, rate: Array, count: Array, exposure: Array) -> Array:
    """The log likelihood of a Gamma prior, with the weights integrated out."""
    xp = namespace(shape, rate, exposure)
    log_gamma = gammaln if xp is np else jax.scipy.special.gammaln
    gained = log_gamma(shape + count) - (shape + count) * xp.log(rate + exposure)
    return gained + shape * xp.log(rate) - log_gamma(shape)


class GammaBlock:
    """A Gamma site, with the hyperparameter of its prior if that has a collapsed update.

    Where the site feeds both ends of a term, a node's exposure depends on the other nodes'
    weights, and those bindings are called *coupled*.
    """

    def __init__(self, plan: Plan, name: str) -> None:
        self.name, self.shape, self.bindings = name, plan.shapes[name], plan.bindings[name]
        self.degree = Counter(binding.term for binding in self.bindings)
        self._linear = [binding for binding in self.bindings if self.degree[binding.term] == 1]
        self._coupled = [binding for binding in self.bindings if self.degree[binding.term] == 2]
        hyper, self._hyper_roles = plan.shapes_of.get(name, (None, (False, False)))
        self.hyper = Hyper(hyper) if hyper else None
        self.is_scale = all(binding.slot == "scale" for binding in self.bindings)

    def prior(self, state: State) -> tuple[Array, Array, Array]:
        """Shape, rate and log normaliser."""
        if self.hyper is None:
            return state.gamma_priors[self.name]  # type: ignore[return-value]
        shape, rate = self._prior_at(state, state.value[self.hyper.name])
        return shape, rate, shape * np.log(rate) - gammaln(shape)

    def count(self, counts: list[Factors]) -> np.ndarray:
        """The events allocated to each entry."""
        return sum(b.collect(getattr(counts[b.term], b.slot), self.shape) for b in self.bindings)  # type: ignore[return-value]

    def set(self, state: State, value: Array, shape: Array = None) -> None:
        """Record a draw; or with a shape, a variational factor of that mean."""
        state.value[self.name] = value = np.asarray(np.maximum(value, SMALLEST))
        state.spread[self.name] = shape
        state.set_factor(self.name, value)

    def rescale(self, state: State, by: Array) -> None:
        """Multiply the draw or the variational variable."""
        self.set(state, state.value[self.name] * by, state.spread[self.name])

    def update(self, state: State, counts: list[Factors], with_hypers: bool = False) -> None:
        """Raise the ELBO over this site's factor."""
        count, exposure = self.count(counts), Exposure(state, self, self._linear).at()
        if self.hyper and with_hypers:
            self.hyper.climb(state, self._evidence(state, count, exposure))
        prior_shape, prior_rate, _ = self.prior(state)
        shape, rate = prior_shape + count, prior_rate + exposure
        mean, coupled = state.value[self.name], Exposure(state, self, self._coupled)
        for _ in range(2 if self._coupled else 0):
            # wᵢwⱼ ≤ (wᵢ²·wⱼ°/wᵢ° + wⱼ²·wᵢ°/wⱼ°)/2 parts the nodes, so all can move at once and
            # the bound still rises. Its fixed point is that of updating them one by one.
            mean = 2 * shape / (rate + np.sqrt(rate**2 + 4 * shape * coupled.at(mean) / mean))
        self.set(state, mean if self._coupled else shape / rate, shape)

    def draw(self, state: State, counts: list[Factors], rng: np.random.Generator) -> None:
        """Draw the site from its conditional, coupled nodes one after another."""
        count, exposure = self.count(counts), Exposure(state, self, self._linear).at()
        if self.hyper:
            self.hyper.walk(state, self._evidence(state, count, exposure), rng)
        prior_shape, prior_rate, _ = self.prior(state)
        unit, rate = rng.standard_gamma(prior_shape + count), prior_rate + exposure
        self.set(state, self.scan(state, unit, rate) if self._coupled else unit / rate)

    def scan(self, state: State, unit: np.ndarray, rate: Array) -> np.ndarray:
        """Solve wᵢ = unitᵢ / (rateᵢ + exposure to new lower nodes and to old higher nodes).

        That is the scan over the nodes. The system is triangular, so iterating on all nodes at
        once reaches its solution in at most N rounds, and to the tolerance in about fifteen.
        """
        value, coupled = state.value[self.name], Exposure(state, self, self._coupled)
        rate, lower = rate + coupled.ordered("higher")(value), coupled.ordered("lower")
        for _ in range(value.size + 1):
            value, before = np.maximum(unit / (rate + lower(value)), SMALLEST), value
            if np.abs(value / before - 1).max() < _SCAN_TOLERANCE:
                break
        return value

    def bound(self, state: State) -> float:
        """E log prior + entropy."""
        prior_shape, prior_rate, normaliser = self.prior(state)
        mean, shape = state.value[self.name], state.spread[self.name]
        log, psi = state.logs(self.name)
        prior = normaliser + prior_shape * log - prior_rate * mean
        own = np.sum(prior + shape * (1 - psi) + gammaln(shape))
        return float(own) + (self.hyper.bound(state) if self.hyper else 0.0)

    def _prior_at(self, state: State, hyper: Array) -> tuple[Any, ...]:
        given = state.gamma_priors[self.name][:2]
        return tuple(
            hyper if role else own for role, own in zip(self._hyper_roles, given, strict=True)
        )

    def _evidence(self, state: State, count: Array, exposure: Array) -> Callable[[Array], Array]:
        def evidence(values: np.ndarray) -> np.ndarray:
            widened = values.reshape(-1, *(1,) * (count.ndim - values.ndim + 1), *values.shape[1:])
            shape, rate = self._prior_at(state, widened)
            return negative_binomial(shape, rate, count, exposure)

        return evidence


class Exposure:
    """A Gamma site's exposure through some of its bindings, with all other sites as they are."""

    def __init__(self, state: State, block: GammaBlock, bindings: list[Binding]) -> None:
        self._state, self._shape, self._bindings = state, block.shape, bindings
        self._factors = {term: state.factors(term) for term in {b.term for b in bindings}}
        self._loads = {
            term: state.exposures[term].load(self._factors[term])
            for term in {binding.term for binding in bindings if binding.slot != "scale"}
        }
        # What else is in each binding's slot.
        self._beside = [
            state.wiring.factor((b.term, b.slot), state.mean, state.rest, skip=block.name)
            for b in bindings
        ]

    def at(self, value: Array = None) -> np.ndarray:
        """The exposure, with the site at this value or as it is."""
        state, now, pulls = self._state, dict(self._factors), []
        if value is not None:
            for binding, factor in zip(self._bindings, self._slots(value), strict=True):
                now[binding.term] = now[binding.term]._replace(**{binding.slot: factor})
        for _, term, slot, *_ in self._bindings:
            if slot == "scale":
                pulls.append(product(state.cells(term), now[term].curve).sum(axis=1))
            else:
                pulls.append(state.exposures[term].pairs.pull(slot, now[term], self._loads[term]))
        return self._collected(pulls)

    def ordered(self, among: Among) -> Linear:
        """The exposure of coupled bindings to lower or higher nodes, given the site's value."""
        pulls = []
        for _, term, slot, *_ in self._bindings:
            pairs, end = self._state.exposures[term].pairs, cast(End, slot)
            pulls.append(pairs.ordered_pull(end, self._factors[term], self._loads[term], among))

        def exposure(value: np.ndarray) -> np.ndarray:
            slots = self._slots(value)  # each term's sender, and then its receiver
            return self._collected([pull(slots[index ^ 1]) for index, pull in enumerate(pulls)])

        return exposure

    def _slots(self, value: Array) -> list[np.ndarray]:
        pairs = zip(self._bindings, self._beside, strict=True)
        return [product(binding.spread(value), beside) for binding, beside in pairs]

    def _collected(self, pulls: list[np.ndarray]) -> np.ndarray:
        parts = zip(self._bindings, pulls, self._beside, strict=True)
        return sum(
            (b.collect(product(x, y), self._shape) for b, x, y in parts), np.zeros(self._shape)
        )
