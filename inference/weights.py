"""The block of a Gamma site: shape + count, rate + exposure."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import digamma, gammaln

from contim_ppl.arrays import Array, product
from contim_ppl.inference.hypers import Hyper
from contim_ppl.inference.plan import Binding, Plan
from contim_ppl.inference.state import State
from contim_ppl.likelihood.pairs import Among
from contim_ppl.terms import Factors

SMALLEST = 1e-100  # keeps products of weights clear of underflow
_SCAN_TOLERANCE = 1e-10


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
        if shape is None:
            state.set_factor(self.name, value)
            return
        ratio = np.exp(digamma(shape)) / shape
        state.spread[self.name] = shape
        state.set_factor(self.name, value, np.asarray(np.maximum(value * ratio, SMALLEST)))

    def rescale(self, state: State, by: Array) -> None:
        """Multiply the draw or the variational variable."""
        state.value[self.name] = value = np.asarray(state.value[self.name] * by)
        state.set_factor(self.name, value, np.asarray(state.geometric[self.name] * by))

    def update(self, state: State, counts: list[Factors], with_hypers: bool = False) -> None:
        """Raise the ELBO over this site's factor."""
        count, exposure = self.count(counts), self.exposure(state, self._linear)(None, None)
        if self.hyper and with_hypers:
            self.hyper.climb(state, self._evidence(state, count, exposure))
        prior_shape, prior_rate, _ = self.prior(state)
        shape, rate = prior_shape + count, prior_rate + exposure
        mean, coupled = state.value[self.name], self.exposure(state, self._coupled)
        for _ in range(2 if self._coupled else 0):
            # wᵢwⱼ ≤ (wᵢ²·wⱼ°/wᵢ° + wⱼ²·wᵢ°/wⱼ°)/2 parts the nodes, so all can move at once and
            # the bound still rises. Its fixed point is that of updating them one by one.
            mean = 2 * shape / (rate + np.sqrt(rate**2 + 4 * shape * coupled(mean, None) / mean))
        self.set(state, mean if self._coupled else shape / rate, shape)

    def draw(self, state: State, counts: list[Factors], rng: np.random.Generator) -> None:
        """Draw the site from its conditional, coupled nodes one after another."""
        count, exposure = self.count(counts), self.exposure(state, self._linear)(None, None)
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
        value, coupled = state.value[self.name], self.exposure(state, self._coupled)
        rate = rate + coupled(value, "higher")
        for _ in range(len(value) + 1):
            value, before = np.maximum(unit / (rate + coupled(value, "lower")), SMALLEST), value
            if np.abs(value / before - 1).max() < _SCAN_TOLERANCE:
                break
        return value

    def bound(self, state: State) -> float:
        """E log prior + entropy."""
        prior_shape, prior_rate, normaliser = self.prior(state)
        mean, shape = state.value[self.name], state.spread[self.name]
        log = np.log(state.geometric[self.name])
        entropy = shape * (1 - np.log(shape / mean)) + gammaln(shape)
        own = np.sum(normaliser + (prior_shape - shape) * log - prior_rate * mean + entropy)
        return float(own) + (self.hyper.bound(state) if self.hyper else 0.0)

    def exposure(self, state: State, bindings: list[Binding]) -> Callable[[Array, Among], Array]:
        """The exposure through some bindings, as a function of the site's value (None: as it is)."""
        wiring, terms = state.wiring, {binding.term for binding in bindings}
        factors = {term: state.factors(term) for term in terms}
        loads = {
            term: state.exposures[term].load(factors[term])
            for term in {binding.term for binding in bindings if binding.slot != "scale"}
        }
        others = [wiring.factor(b[1:3], state.mean, state.rest, self.name) for b in bindings]

        def exposure(value: Array, among: Among) -> Array:
            now, total = dict(factors), np.zeros(self.shape)
            for binding, other in zip(bindings, others, strict=True) if value is not None else ():
                changed = {binding.slot: product(binding.spread(value), other)}
                now[binding.term] = now[binding.term]._replace(**changed)
            for (_, term, slot, *_), binding, other in zip(bindings, bindings, others, strict=True):
                if slot == "scale":
                    own = product(state.cells(term), now[term].curve).sum(axis=1)
                else:
                    own = state.exposures[term].pairs.pull(slot, now[term], loads[term], among)
                total += binding.collect(
                    np.broadcast_to(product(own, other), binding.shape), self.shape
                )
            return total

        return exposure

    def _prior_at(self, state: State, hyper: Array) -> tuple[Any, ...]:
        given = state.gamma_priors[self.name][:2]
        return tuple(
            hyper if role else own for role, own in zip(self._hyper_roles, given, strict=True)
        )

    def _evidence(self, state: State, count: Array, exposure: Array) -> Callable[[Array], Array]:
        """The negative binomial: the likelihood of the prior with the weights integrated out."""

        def evidence(values: np.ndarray) -> np.ndarray:
            widened = values.reshape(-1, *(1,) * (count.ndim - values.ndim + 1), *values.shape[1:])
            shape, rate = self._prior_at(state, widened)
            gained = gammaln(shape + count) - (shape + count) * np.log(rate + exposure)
            return gained + shape * np.log(rate) - gammaln(shape)

        return evidence


class Rescaling:
    """Trades node weights against their terms' scales, which leaves every rate as it is.

    Only the priors decide this direction, and the blocks alone would crawl along it.
    """

    def __init__(self, weights: GammaBlock, scales: list[tuple[GammaBlock, int]]) -> None:
        self.weights, self.scales = weights, scales

    @classmethod
    def find(cls, weights: GammaBlock, blocks: list[GammaBlock]) -> "Rescaling | None":
        """The move, if each of the weights' terms has a scale site of its own to make up for it."""
        if len(weights.shape) not in (1, 2):
            return None
        size = int(np.prod(weights.shape))
        for binding in weights.bindings:
            entries = binding.entries[: weights.shape[0]]  # a process of streams adds a node
            if binding.slot == "pair" or not np.array_equal(entries.ravel(), np.arange(size)):
                return None
        scales = []
        for term, degree in weights.degree.items():
            own = [b for b in blocks if b.is_scale and list(b.degree) == [term]]
            if not own or own[0].bindings[0].index is not None:
                return None
            scales.append((own[0], degree))
        return cls(weights, scales)

    def apply(self, state: State, rng: np.random.Generator | None = None) -> None:
        """Go to the best trade, or with an `rng` make a Metropolis move along it."""
        # The log density of u = log(factor) is Σ power·shape·u − rate·value·exp(power·u).
        parts = []
        for block, power in [(self.weights, 1), *((b, -degree) for b, degree in self.scales)]:
            (shape, rate, _), value = block.prior(state), state.value[block.name]
            rows = len(value) if power > 0 else 1
            sums = [
                np.broadcast_to(x, value.shape).reshape(rows, -1).sum(0)
                for x in (shape, rate * value)
            ]
            parts.append((power, *sums))
        mode = np.log(parts[0][1] / parts[0][2])
        for _ in range(30):
            bend = sum(power**2 * mass * np.exp(power * mode) for power, _, mass in parts)
            slope = sum(
                power * (shape - mass * np.exp(power * mode)) for power, shape, mass in parts
            )
            mode = mode + np.clip(slope / bend, -1, 1)
            if np.abs(slope / bend).max() < 1e-10:
                break
        move = mode
        if rng is not None:
            # The proposal is a Student t on the mode, the same from every point of the line.
            def log_ratio(u: np.ndarray) -> np.ndarray:
                target = sum(
                    power * shape * u - mass * np.exp(power * u) for power, shape, mass in parts
                )
                return target + 4.5 * np.log1p((u - mode) ** 2 * bend / 8)

            move = mode + rng.standard_t(8, mode.shape) / np.sqrt(bend)
            move = move * (
                rng.standard_exponential(mode.shape) > log_ratio(0 * mode) - log_ratio(move)
            )
        self.weights.rescale(state, np.exp(move))
        for block, degree in self.scales:
            block.rescale(state, np.exp(-degree * move).reshape(block.shape))
