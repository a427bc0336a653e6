"""The block of a Gamma site: shape + count, rate + exposure."""

from collections import Counter
from functools import partial

import jax
import numpy as np
from scipy.special import digamma, gammaln

from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.factor_map import FactorMap
from contim_ppl.inference.blocks.hypers import Hyper
from contim_ppl.inference.blocks.node_scan import NodeScan
from contim_ppl.inference.blocks.proposals import multiple_proposal
from contim_ppl.inference.blocks.state import SMALLEST, GammaState, HyperState, Lazy, State
from contim_ppl.inference.tracing.plan import Binding
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.support.arrays import Array, namespace, product, sum_to


def negative_binomial(shape: Array, rate: Array, count: Array, exposure: Array) -> Array:
    """The log likelihood of a Gamma prior, with the weights integrated out."""
    xp = namespace(shape, rate, exposure)
    log_gamma = gammaln if xp is np else jax.scipy.special.gammaln
    posterior = shape + count
    gained = log_gamma(posterior) - posterior * xp.log(rate + exposure)
    return gained + (shape * xp.log(rate) - log_gamma(shape))


def _logs(mean: Array, shape: Array) -> tuple[Array, Array]:
    if shape is None:
        return np.log(mean), None
    psi = digamma(shape)
    return psi + np.log(mean / shape), psi


class GammaBlock:
    """A Gamma site, with the hyperparameter of its prior if that has a collapsed update.

    Where the site feeds both ends of a term, a node's exposure depends on the other nodes'
    weights, and those bindings are called *coupled*.
    """

    def __init__(self, factor_map: FactorMap, name: str, exposures: Exposures) -> None:
        plan = factor_map.plan
        self.name, self.shape, self.bindings = name, plan.shapes[name], plan.bindings[name]
        self.degree = Counter(binding.term for binding in self.bindings)
        self._linear = [binding for binding in self.bindings if self.degree[binding.term] == 1]
        self._coupled = [binding for binding in self.bindings if self.degree[binding.term] == 2]
        self.node_scan = Lazy(NodeScan, self._coupled, exposures, int(np.prod(self.shape)))
        hyper, self._hyper_roles = plan.shapes_of.get(name, (None, (False, False)))
        self.hyper = Hyper(factor_map, [hyper]) if hyper else None
        self._hyper_shape = plan.shapes[hyper] if hyper else ()
        self.is_scale = all(binding.slot == "scale" for binding in self.bindings)

    def init(self, state: State, values: dict[str, Array]) -> State:
        """The site at its value, or else at its prior mean."""
        hyper = self.hyper.init(values) if self.hyper else None
        mean: Array = values.get(self.name, np.divide(*self._prior(state, hyper and hyper.log)))
        return self._with(state, np.broadcast_to(mean, self.shape), None, hyper)

    def hyper_logs(self, state: State) -> dict[str, Array]:
        """The log of its prior's parameter, if that has a collapsed update."""
        own = state.weights[self.name].hyper
        return self.hyper.split(own.log) if self.hyper and own else {}

    def at(self, state: State, mean: Array, shape: Array = None) -> State:
        """The site at a draw; or with a shape, at a variational factor of that mean."""
        return self._with(state, mean, shape, state.weights[self.name].hyper)

    def rescaled(self, state: State, by: Array) -> State:
        """The draw or the variational variable, multiplied."""
        return self.at(state, state.mean[self.name] * by, state.weights[self.name].shape)

    def prior(self, state: State) -> tuple[Array, Array]:
        """Shape and rate."""
        hyper = state.weights[self.name].hyper
        return self._prior(state, hyper and hyper.log)

    def count(self, counts: list[Factors]) -> np.ndarray:
        """The events allocated to each entry."""
        parts = [b.scatter(getattr(counts[b.term], b.slot), self.shape) for b in self.bindings]
        return sum(parts[1:], parts[0])

    def expected(self, state: State) -> np.ndarray:
        """For a scale, the events that each entry expects in its first term."""
        first = self.bindings[0]
        return first.scatter(state.terms[first.term].expected(), self.shape)

    def exposure(self, state: State, bindings: list[Binding]) -> Array:
        """∂∫λ/∂w for each entry w, through some of the bindings."""
        total: Array = 0.0
        for binding in bindings:
            term = state.terms[binding.term]
            if binding.slot == "scale":
                own = term.scale_exposure()
            else:
                own = term.exposure.pairs.gradient(binding.slot, term.factors, term.load())
            total = total + binding.scatter(product(own, self._beside(state, binding)), self.shape)
        return total

    def update(self, state: State, counts: list[Factors], with_hypers: bool = False) -> State:
        """Raise the ELBO over this site's factor."""
        count, exposure = self.count(counts), self.exposure(state, self._linear)
        hyper = state.weights[self.name].hyper
        if self.hyper and hyper and with_hypers:
            hyper = self.hyper.update(state, hyper, partial(self._evidence, state, count, exposure))
        prior_shape, prior_rate = self._prior(state, hyper and hyper.log)
        shape, rate = prior_shape + count, prior_rate + exposure
        if not self._coupled:
            return self._with(state, shape / rate, shape, hyper)
        for _ in range(2):
            # Minorise-maximise: wᵢwⱼ ≤ (wᵢ²·wⱼ°/wᵢ° + wⱼ²·wᵢ°/wⱼ°)/2 parts the nodes, so all can
            # move at once. Its fixed point is that of updating them one by one.
            ratio = self.exposure(state, self._coupled) / state.mean[self.name]
            mean = 2 * shape / (rate + np.sqrt(rate**2 + 4 * shape * ratio))
            state = self._with(state, mean, shape, hyper)
        return state

    def draw(
        self, state: State, counts: list[Factors], rng: np.random.Generator, adapting: bool = False
    ) -> State:
        """Draw the site from its conditional, coupled nodes one after another."""
        count, exposure = self.count(counts), self.exposure(state, self._linear)
        hyper = state.weights[self.name].hyper
        if self.hyper and hyper:
            own, prior = state.weights[self.name], self.hyper.log_prior

            def density(tried: Array) -> Array:
                logs = tried[:-1, :, 0]
                return self._evidence(state, count, exposure, logs) + prior(state, logs)

            logs, _, proposal = multiple_proposal(
                hyper.log[:, None], own.proposal, density, rng, adapting
            )
            hyper, own = hyper._replace(log=logs[:, 0]), own._replace(proposal=proposal)
            state = state._replace(weights=state.weights | {self.name: own})
        prior_shape, prior_rate = self._prior(state, hyper and hyper.log)
        shape, rate = prior_shape + count, prior_rate + exposure
        if not self._coupled:
            return self._with(state, rng.standard_gamma(shape) / rate, None, hyper)
        units = rng.standard_gamma(shape, (self.node_scan().repeats, *self.shape))
        return self._with(state, self.scan(state, units, rate), None, hyper)

    def scan(self, state: State, units: np.ndarray, rate: Array) -> np.ndarray:
        """Set wᵢ = unitᵢ / (rateᵢ + exposure to the other nodes) in turn, for each of the units."""
        beside = [self._beside(state, binding) for binding in self._coupled]
        return self.node_scan().run(state.terms, beside, state.mean[self.name], units, rate)

    def bound(self, state: State) -> float:
        """E log prior + entropy."""
        (shape, logs, hyper, _), (prior_shape, prior_rate) = (
            state.weights[self.name],
            self.prior(state),
        )
        (log, psi), total = logs(), 0.0
        normaliser = state.reading.gamma_priors[self.name][2]
        if self.hyper and hyper:
            normaliser = prior_shape * np.log(prior_rate) - gammaln(prior_shape)
            total = self.hyper.log_prior(state, hyper.log).sum()
        prior = normaliser + prior_shape * log - prior_rate * state.mean[self.name]
        return float(total + (prior + shape * (1 - psi) + gammaln(shape)).sum())

    def _with(self, state: State, mean: Array, shape: Array, hyper: HyperState | None) -> State:
        mean = np.asarray(np.maximum(mean, SMALLEST), float)
        old = state.weights.get(self.name)
        own = GammaState(shape, Lazy(_logs, mean, shape), hyper, old.proposal if old else None)
        return state.with_means({self.name: mean}, weights=state.weights | {self.name: own})

    def _beside(self, state: State, binding: Binding) -> Array:
        """What else is in a binding's slot, or None."""
        place = binding.term, binding.slot
        return state.factor_map.factor(place, state.mean, state.reading.rest, skip=self.name)

    def _prior(self, state: State, logs: Array) -> tuple[Array, Array]:
        """Shape and rate, given the hyperparameter's logs, which may have a leading axis."""
        shape, rate, _ = state.reading.gamma_priors[self.name]
        if logs is None:
            return shape, rate
        padding = (1,) * (len(self.shape) - len(self._hyper_shape))
        hyper = np.exp(logs).reshape(logs.shape[:-1] + padding + self._hyper_shape)
        return hyper if self._hyper_roles[0] else shape, hyper if self._hyper_roles[1] else rate

    def _evidence(self, state: State, count: Array, exposure: Array, logs: Array) -> np.ndarray:
        each = negative_binomial(*self._prior(state, logs), count, exposure)
        return sum_to(each, self._hyper_shape, 1).reshape(logs.shape)
