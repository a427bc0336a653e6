"""Draws from a variational fit, widened by linear response.

Mean-field factors take the allocations and the thinned events as known, so their intervals are
too narrow. The curves and scales are instead drawn from one Gaussian whose precision is that of
the likelihood with both summed out. Node weights keep their mean-field factors.
"""

from typing import NamedTuple

import jax
import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.lapack import dtrtri
from scipy.special import gammaincinv, ndtr, ndtri

from contim_ppl.arrays import Array, product, sigmoid, sum_to
from contim_ppl.inference.draws import Draws, cells_of, empty_draws, rate_of
from contim_ppl.inference.engine import Engine
from contim_ppl.inference.gradient_response import draw_gradient_sites
from contim_ppl.inference.hypers import Hyper
from contim_ppl.inference.sigmoid_gp import CurveBlock
from contim_ppl.inference.state import State
from contim_ppl.inference.weights import GammaBlock
from contim_ppl.likelihood.event_pass import EventPass, heights
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.relations import Edges
from contim_ppl.terms import Factors

_MOST_SCORES = 8_000_000  # events × parameters; more events than that are subsampled
_KERNEL_DRAWS = 6  # each costs a Cholesky factor


class _Scale(NamedTuple):
    """A Gamma site with one entry for each component of one term."""

    block: GammaBlock
    term: int


def variational_draws(
    engine: Engine, state: State, counts: list[Factors], size: int, rng: np.random.Generator
) -> tuple[Draws, list[np.ndarray]]:
    """Draws of every site, and each term's exposures at them."""
    draws = _mean_field_draws(engine, state, size, rng)
    kernels = _draw_hypers(engine, state, draws, rng)
    if engine.gradient:
        draw_gradient_sites(engine, state, counts, draws, rng)
    scales = [
        _Scale(block, block.bindings[0].term)
        for block in engine.weights
        if block.is_scale and len(block.bindings) == 1 and block.bindings[0].places is None
    ]
    scales = list({scale.term: scale for scale in scales}.values())
    changes = _Response(engine, state, counts, scales).draw(size, kernels, rng)
    for curve in engine.curves:
        widened = {h.name: _widened(draws[h.name], curve) for h in curve.hypers}
        weights = (state.value[curve.name] + changes[curve.name]) * curve.scales(state)
        draws[curve.name][:] = weights / curve.scales(state, **widened)
    rates = rate_of(engine.wiring, draws, size)
    cells = cells_of(engine, rates, state.labels)
    if scales:
        _resize(state, scales, changes, rates.factors, cells, draws)
    return draws, cells


def _resize(
    state: State,
    scales: list[_Scale],
    changes: Draws,
    factors: tuple[Factors, ...],
    cells: list[np.ndarray],
    draws: Draws,
) -> None:
    """Draw the scales so that sizes vary as the Gaussian says, whatever else was drawn.

    A component's size is a mean of logs, so that an uncertain cell can rise without sinking the
    rest. The expected events of all components together are then held as the counts hold them.
    """
    total, drawn_total, change = 0.0, 0.0, 0.0
    for block, term in scales:
        centre, expected = state.factors(term), state.expected(term)
        mass = product(state.cells(term), centre.curve) + 1e-300
        drawn = product(cells[term], factors[term].curve) + 1e-300
        growth = (mass * (np.log(drawn) - np.log(mass))).sum(axis=2) / mass.sum(axis=1)
        size = _gamma_like(changes[block.name], block.prior(state)[0])
        scale = centre.scale * size * np.exp(-growth)
        draws[block.name][:] *= (scale / factors[term].scale).reshape(-1, *block.shape)
        total += expected.sum()
        drawn_total += (scale * drawn.sum(axis=2)).sum(axis=1)
        change += changes[block.name] @ expected
    if total > 1:
        ratio = total * _gamma_like(np.divide(change, total), 1.0) / drawn_total
        for block, _ in scales:
            draws[block.name] *= ratio.reshape(-1, *(1,) * len(block.shape))


def _widened(values: np.ndarray, curve: CurveBlock) -> np.ndarray:
    return values.reshape(len(values), *(values.shape[1:] or (1,) * len(curve.batch)))


def _gamma_like(change: np.ndarray, least_shape: Array) -> np.ndarray:
    """Gamma variables of mean one, with the ranks and spread of Gaussian changes in their logs."""
    deviation = change.std(axis=0) + 1e-12
    shape = np.maximum(deviation**-2, np.ravel(least_shape))
    return gammaincinv(shape, ndtr(np.clip(change / deviation, -6, 6))) / shape


def _mean_field_draws(engine: Engine, state: State, size: int, rng: np.random.Generator) -> Draws:
    draws = empty_draws(engine.plan, size)
    for block in engine.weights:
        shape, mean = state.spread[block.name], state.value[block.name]
        step = 1_000_000 // mean.size + 1
        for start in range(0, size, step):
            part = draws[block.name][start : start + step]
            part[:] = np.maximum(rng.standard_gamma(shape, part.shape) * (mean / shape), 1e-37)
    if name := engine.plan.label_probs:  # type: ignore[assignment]
        draws[name][:] = rng.dirichlet(state.spread[name], size)
    return draws


def _draw_hypers(
    engine: Engine, state: State, draws: Draws, rng: np.random.Generator
) -> list[Draws]:
    """Draw the hyperparameters by Laplace's method, each draw close to one of a few centres."""
    centres: list[Draws] = [{} for _ in range(_KERNEL_DRAWS)]
    quantiles = ndtri((np.arange(_KERNEL_DRAWS) + 0.5) / _KERNEL_DRAWS)
    for name in engine.plan.hypers:
        mode, shape = np.log(state.value[name]), draws[name].shape
        coarse = rng.permuted(np.multiply.outer(quantiles, np.ones(shape[1:])), axis=0)
        fine = np.resize(coarse, shape) + rng.standard_normal(shape) * np.sqrt(1 - quantiles.var())
        logs = mode + np.concatenate([coarse, fine]) / np.sqrt(state.spread[name])
        values = np.exp(np.where(np.isfinite(Hyper(name).log_prior(state, logs)), logs, mode))
        draws[name][:] = values[_KERNEL_DRAWS:]
        for centre, value in zip(centres, values, strict=False):
            centre[name] = value
    return centres


class _Response:
    """The Gaussian over all curves' coefficients and the logs of some scales."""

    def __init__(
        self, engine: Engine, state: State, counts: list[Factors], scales: list[_Scale]
    ) -> None:
        self._engine, self._state, self._counts, self._scales = engine, state, counts, scales
        shapes = {curve.name: engine.plan.shapes[curve.name] for curve in engine.curves}
        self._shapes = shapes | {block.name: (int(np.prod(block.shape)),) for block, _ in scales}
        stops = np.cumsum([0, *(np.prod(shape) for shape in self._shapes.values())]).astype(int)
        self._parts = dict(zip(self._shapes, map(slice, stops, stops[1:]), strict=False))
        self._size = int(stops[-1])
        # For each curve, how its latent function and its log height move with each coefficient.
        self._bases = {c.name: c.scales(state)[..., None, :] * c.features for c in engine.curves}
        self._slopes = {curve.name: sigmoid(-curve.latent(state)) for curve in engine.curves}

    def draw(self, size: int, kernels: list[Draws], rng: np.random.Generator) -> Draws:
        """Changes of the coefficients, and of the logs of the components' expected counts.

        Draw d is given the kernels' sites `kernels[d % len(kernels)]`.
        """
        if not self._size:
            return {}
        precision = self._information(rng) + np.diag(self._prior_precision())
        root = _root(precision)
        for curve in self._engine.curves:
            # Where a cell has no events, its score is silent but a high rate is ruled out.
            count, expected = self._cell_data(curve)
            inflation = expected * np.expm1(np.minimum(self._variance(curve, root) / 2, 6))
            emptiness = np.maximum(1 - count / (expected + 1e-300), 0)
            weights = np.minimum(inflation, 1 + expected) * emptiness
            self._add(precision, curve, curve.gram(weights * self._slopes[curve.name] ** 2))
        flat = rng.standard_normal((size, self._size))
        for number, values in enumerate(kernels):
            own = flat[number :: len(kernels)]
            own[:] = self._given_kernels(values, precision, own)
        changes = {
            n: flat[:, part].reshape(size, *self._shapes[n]) for n, part in self._parts.items()
        }
        for block, term in self._scales:
            if name := self._engine.wiring.curve_of.get(term):
                mass = self._state.cells(term) * self._state.factors(term).curve
                mass = mass / (mass.sum(axis=1, keepdims=True) + 1e-300) * self._slopes[name]
                pull = (mass[:, None, :] @ self._bases[name])[:, 0]
                own = changes[name].reshape(size, -1, pull.shape[1])
                changes[block.name] = changes[block.name] + (own * pull).sum(axis=2)
        return changes

    def _given_kernels(self, values: Draws, precision: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Changes under other values of the kernels' sites, which alter the prior alone."""
        extra, pull = np.zeros((2, self._size))
        for curve in self._engine.curves:
            ratio = curve.scales(self._state) / curve.scales(self._state, **values)
            part, mean = self._parts[curve.name], self._state.value[curve.name]
            extra[part] = np.broadcast_to(np.maximum(ratio**2, 1e-6) - 1, mean.shape).ravel()
            pull[part] = -extra[part] * mean.ravel()
        factor = cholesky(precision + np.diag(extra), lower=True, check_finite=False)
        centre = solve_triangular(factor, pull, lower=True, check_finite=False)
        return solve_triangular(factor, (centre + noise).T, "T", lower=True, check_finite=False).T

    def _prior_precision(self) -> np.ndarray:
        precision = np.ones(self._size)
        for block, term in self._scales:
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
        points, reply = Edges.of(engine.events).at(rows), rate.labelled_reply
        run = EventPass(rate.unlabelled(rate.specs), engine.risk, points, jax.local_devices()[:1])
        if reply is not None:
            parents = LabelledParents(rate.specs[reply], engine.events, points)
            label_counts = parents.label_counts(self._state.labels)

        def rates(factors: list[Factors]) -> list[np.ndarray]:
            whole = run.rates(rate.unlabelled(factors))
            own = [whole[:, part] for part in run.slices]
            if reply is not None:
                kernels = heights(rate.specs[reply], factors[reply])
                own.insert(reply, parents.rates_by_label(label_counts, kernels))
            return own

        plain = rates(list(rate.factors))
        inverse = 1 / sum(own.sum(axis=1, keepdims=True) for own in plain)
        scores = np.zeros((self._size, len(rows)))
        for block, term in self._scales:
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

    def _cell_data(self, curve: CurveBlock) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's count and its expected count."""
        state = self._state
        data = (
            self._engine.rhythm_data(state) if curve.is_rhythm else curve.data(state, self._counts)
        )
        return data[0], data[1] * state.mean[curve.name]

    def _variance(self, curve: CurveBlock, root: np.ndarray) -> np.ndarray:
        """Of the log height at each cell."""
        columns = np.moveaxis(
            root[:, self._parts[curve.name]].reshape(-1, *self._shapes[curve.name]), 0, -1
        )
        basis = self._bases[curve.name]
        return ((basis @ (columns @ columns.mT)) * basis).sum(axis=-1) * self._slopes[
            curve.name
        ] ** 2

    def _add(self, precision: np.ndarray, curve: CurveBlock, gram: np.ndarray) -> None:
        scales, start = curve.scales(self._state), self._parts[curve.name].start
        blocks = gram * scales[..., :, None] * scales[..., None, :]
        for block in blocks.reshape(-1, *gram.shape[-2:]):
            precision[start : start + len(block), start : start + len(block)] += block
            start += len(block)


def _root(precision: np.ndarray) -> np.ndarray:
    """R with RᵀR the inverse."""
    return dtrtri(cholesky(precision, lower=True, check_finite=False), lower=1)[0]
