"""The linear response: one Gaussian over all curves and scales, with nothing augmented."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.lapack import dtrtri

from contim_ppl.building.relations import Edges
from contim_ppl.building.terms import Factors
from contim_ppl.inference.assembly.draws import Draws
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.sigmoid_gp import CurveBlock
from contim_ppl.inference.blocks.state import State
from contim_ppl.inference.blocks.weights import GammaBlock
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.support.arrays import Array, sigmoid, sum_to

_MOST_SCORES = 8_000_000  # events × parameters; more events than that are subsampled
_KERNEL_STEPS = 4
_TRUSTED_CHANGE = 1.2  # of a kernel site's log; the Gaussian does not hold further out
_ROUNDING = 1e-13  # information below this share of the largest could come out negative


class Scale(NamedTuple):
    """A Gamma site with one entry for each component of one term."""

    block: GammaBlock
    term: int


class Response:
    """The Gaussian over all curves' coefficients and the logs of `scales`, about a state's mode."""

    def __init__(
        self, engine: Engine, state: State, counts: list[Factors], rng: np.random.Generator
    ) -> None:
        self._engine, self._state, self._counts = engine, state, counts
        own = {
            block.bindings[0].term: block
            for block in engine.weights
            if block.is_scale and len(block.bindings) == 1 and block.bindings[0].places is None
        }
        self.scales = scales = [Scale(block, term) for term, block in own.items()]
        shapes = {curve.name: engine.plan.shapes[curve.name] for curve in engine.curves}
        self._shapes = shapes | {block.name: (int(np.prod(block.shape)),) for block, _ in scales}
        stops = np.cumsum([0, *(np.prod(shape) for shape in self._shapes.values())]).astype(int)
        self._parts = dict(zip(self._shapes, map(slice, stops, stops[1:]), strict=False))
        self._size = int(stops[-1])
        # For each curve, how its latent function and its log height move with each coefficient.
        self._bases = {c.name: c.scales(state)[..., None, :] * c.features for c in engine.curves}
        self._slopes = {curve.name: sigmoid(-curve.latent(state)) for curve in engine.curves}
        self._cell_data = {}  # each cell's count and expected count
        for curve in engine.curves:
            data = engine.rhythm_data(state) if curve.is_rhythm else curve.data(state, counts)
            self._cell_data[curve.name] = data[0], data[1] * state.mean[curve.name]
        self._covariances: dict[str, np.ndarray] = {}  # of each curve's coefficients
        if self._size:
            self._precision = self._information(rng) + np.diag(self._prior_precision())
            root = dtrtri(cholesky(self._precision, lower=True, check_finite=False), lower=1)[0]
            for curve in engine.curves:
                columns = root.T[self._parts[curve.name]].reshape(*self._shapes[curve.name], -1)
                self._covariances[curve.name] = columns @ columns.mT
                self._rule_out_high_rates(curve)

    def with_best_kernels(self) -> State:
        """The state with its kernels' sites at their modes under this Gaussian's likelihood.

        The ascent fitted them to expected counts, which lack the noise of real ones and so pass
        for evidence that a curve is smooth.
        """
        old, new = self._state, self._state.copy()
        for curve in self._engine.curves:
            likelihood, names = self._likelihood(curve), [hyper.name for hyper in curve.hypers]
            for _ in range(_KERNEL_STEPS):
                curve.fit_kernel(new, *likelihood)
            changes = (np.abs(np.log(new.value[name] / old.value[name])) for name in names)
            too_far = sum((change > _TRUSTED_CHANGE for change in changes), np.zeros(curve.batch))
            for name in names:
                stays = sum_to(too_far, np.shape(old.value[name])) > 0
                new.value[name] = np.where(stays, old.value[name], new.value[name])
                new.spread[name] = np.where(stays, old.spread[name], new.spread[name])
        return new

    def freedom(self, term: int) -> Array:
        """How many coefficients of each of a term's curves the events decide."""
        if (name := self._engine.wiring.curve_of.get(term)) is None:
            return 0.0
        return (1 - np.diagonal(self._covariances[name], axis1=-2, axis2=-1)).sum(axis=-1)

    def draw(self, size: int, kernels: list[Draws], rng: np.random.Generator) -> Draws:
        """Changes of the coefficients, and of the logs of the components' expected counts.

        Draw d is given the kernels' sites `kernels[d % len(kernels)]`.
        """
        if not self._size:
            return {}
        flat = rng.standard_normal((size, self._size))
        for number, values in enumerate(kernels):
            own = flat[number :: len(kernels)]
            own[:] = self._given_kernels(values, own)
        changes = {
            n: flat[:, part].reshape(size, *self._shapes[n]) for n, part in self._parts.items()
        }
        for block, term in self.scales:
            if name := self._engine.wiring.curve_of.get(term):
                mass = self._state.cells(term) * self._state.factors(term).curve
                mass = mass / (mass.sum(axis=1, keepdims=True) + 1e-300) * self._slopes[name]
                pull = (mass[:, None, :] @ self._bases[name])[:, 0]
                own = changes[name].reshape(size, -1, pull.shape[1])
                changes[block.name] = changes[block.name] + (own * pull).sum(axis=2)
        return changes

    def _likelihood(self, curve: CurveBlock) -> tuple[np.ndarray, np.ndarray]:
        """The precision and shift that the events give a curve's weights, all else summed out."""
        coefficients, scales = self._state.value[curve.name], curve.scales(self._state)
        (count, expected), slope = self._cell_data[curve.name], self._slopes[curve.name]
        # The scores leave out the curvature of the cells that the curve misses.
        missed = curve.gram((expected - count) * slope * (2 * slope - 1))
        precision = np.linalg.inv(self._covariances[curve.name])
        precision += missed * scales[..., :, None] * scales[..., None, :]
        values, axes = np.linalg.eigh(precision)
        gained = np.maximum(values - 1, _ROUNDING * values[..., -1:])
        axes = axes / scales[..., None]
        gram = (axes * gained[..., None, :]) @ axes.mT
        # At the mode, the likelihood's slope balances the prior's.
        return gram, (gram @ (scales * coefficients)[..., None])[..., 0] + coefficients / scales

    def _given_kernels(self, values: Draws, noise: np.ndarray) -> np.ndarray:
        """Changes under other values of the kernels' sites, which alter the prior alone."""
        extra, pull = np.zeros((2, self._size))
        for curve in self._engine.curves:
            ratio = curve.scales(self._state) / curve.scales(self._state, **values)
            part, mean = self._parts[curve.name], self._state.value[curve.name]
            extra[part] = np.broadcast_to(np.maximum(ratio**2, 1e-6) - 1, mean.shape).ravel()
            pull[part] = -extra[part] * mean.ravel()
        precision = self._precision.copy()
        precision[np.diag_indices(self._size)] += extra
        factor = cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
        centre = solve_triangular(factor, pull, lower=True, check_finite=False)
        return solve_triangular(factor, (centre + noise).T, "T", lower=True, check_finite=False).T

    def _prior_precision(self) -> np.ndarray:
        precision = np.ones(self._size)
        for block, term in self.scales:
            own = np.broadcast_to(block.prior(self._state)[0], block.shape).ravel()
            # The ridge between a scale and its curve's level is bent. This keeps draws where the
            # straight line strays from it by less than the posterior's own width.
            bent = np.sqrt(self._counts[term].scale) * (term in self._engine.wiring.curve_of)
            precision[self._parts[block.name]] = own + bent
        return precision

    def _information(self, rng: np.random.Generator) -> np.ndarray:
        """Σ score · scoreᵀ over the events. Rates are linear in curves, so passes give scores."""
        engine, rate = self._engine, self._state.rate()
        rows = everything = engine.risk.scored
        if len(rows) * self._size > _MOST_SCORES:
            rows = np.sort(
                rng.choice(rows, min(max(_MOST_SCORES // self._size, 8192), len(rows)), False)
            )
        points = Edges.of(engine.events).at(rows)
        rates = PointRates(rate, engine.risk, points, self._state.labels).by_term
        plain = rates(rate.factors)
        inverse = 1 / sum(own.sum(axis=1, keepdims=True) for own in plain)
        scores = np.zeros((self._size, len(rows)))
        for block, term in self.scales:
            scores[self._parts[block.name]] = (plain[term] * inverse).T
        curves = [curve for curve in engine.curves if not curve.is_rhythm]
        for basis in range(max((curve.features.shape[1] for curve in curves), default=0)):
            factors, active = list(rate.factors), [c for c in curves if basis < c.features.shape[1]]
            for curve in active:
                change = self._slopes[curve.name] * self._bases[curve.name][..., basis]
                for term in curve.terms:
                    factors[term] = factors[term]._replace(curve=factors[term].curve * change)
            moved = rates(factors)
            for curve in active:
                own = scores[self._parts[curve.name]][basis :: curve.features.shape[1]]
                own += sum(sum_to((moved[term] * inverse).T, own.shape) for term in curve.terms)
        if engine.rhythm and rate.rhythm_clock:
            name = engine.rhythm.name
            table = (self._slopes[name][..., None] * self._bases[name]).reshape(
                rate.rhythm_clock.size, -1
            )
            scores[self._parts[name]] = table[
                rate.rhythm_clock.cell_at(points.t, engine.events.timeline)
            ].T
        return scores @ scores.T * (len(everything) / len(rows))

    def _rule_out_high_rates(self, curve: CurveBlock) -> None:
        """Add what a cell with no events says: its score is silent, but its rate is not high."""
        basis, slope = self._bases[curve.name], self._slopes[curve.name]
        count, expected = self._cell_data[curve.name]
        variance = ((basis @ self._covariances[curve.name]) * basis).sum(axis=-1) * slope**2
        inflation = np.minimum(expected * np.expm1(np.minimum(variance / 2, 6)), 1 + expected)
        emptiness = np.maximum(1 - count / (expected + 1e-300), 0)
        blocks = (basis.mT * (inflation * emptiness * slope**2)[..., None, :]) @ basis
        start = self._parts[curve.name].start
        for block in blocks.reshape(-1, *blocks.shape[-2:]):
            self._precision[start : start + len(block), start : start + len(block)] += block
            start += len(block)
