"""The events' information about all curves and scales together, with nothing augmented."""

import numpy as np

from contim_ppl.building.relations import Edges
from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.sigmoid_gp import CurveBlock
from contim_ppl.inference.blocks.state import State
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.likelihood.tables import Tables
from contim_ppl.support.arrays import sigmoid, slices

_MOST_SCORES, _FEWEST_EVENTS = 8_000_000, 8192  # events × parameters; more are subsampled
_NEGLIGIBLE = 0.02  # information about a coefficient, whose prior precision is one


class CurveJacobian:
    """How a block's curves move with their coefficients u, at a state.

    Attributes:
        count: The events allocated to each cell, shape (curves, cells). `expected` is its mean.
        shares: Of their curve's.
        slope: That of log σ at the cells.
        latent: ∂f/∂u, shape (curves, basis, cells). `log_height` is ∂log σ(f)/∂u.
        log_size: ∂log Σ expected/∂u, shape (curves, basis).
        is_informed: Whether a coefficient is a parameter. The others keep their prior.
    """

    def __init__(self, engine: Engine, block: CurveBlock, state: State, counts: list[Factors]):
        self.block, own = block, state.curves[block.name]
        data = engine.cell_data(block, state, counts)
        self.count, self.expected = data.count, data.exposure * sigmoid(own.latent)
        self.slope, self.latent = sigmoid(-own.latent), own.scales[..., None] * block.features
        self.log_height = self.latent * self.slope[:, None]
        self.shares = self.expected / (self.expected.sum(axis=1, keepdims=True) + 1e-300)
        self.log_size = np.vecdot(self.log_height, self.shares[:, None])
        # Known causes could only add to the information.
        self.is_informed = np.vecdot(self.log_height**2, self.expected[:, None]) > _NEGLIGIBLE


class Parameters:
    """The informed coefficients of all curves, and then the logs of the terms' own scales.

    Attributes:
        curves: Each block's Jacobian. `curve_parts` says where its coefficients are.
        scales: By term, a Gamma site with one entry for each component, in no other term.
        scale_parts: By term, where their logs are.
    """

    def __init__(self, engine: Engine, state: State, counts: list[Factors]) -> None:
        self._engine, self._state = engine, state
        self.curves = [CurveJacobian(engine, block, state, counts) for block in engine.curves]
        self.scales = {
            block.bindings[0].term: block
            for block in engine.scales
            if len(block.bindings) == 1 and block.bindings[0].places is None
        }
        sizes = [int(own.is_informed.sum()) for own in self.curves]
        sizes += [engine.plan.specs[term].components for term in self.scales]
        parts, self.size = slices(sizes), sum(sizes)
        self.curve_parts = parts[: len(self.curves)]
        self.scale_parts = dict(zip(self.scales, parts[len(self.curves) :], strict=True))

    def prior_precision(self) -> np.ndarray:
        """It is diagonal: one for a coefficient, and the Gamma shape for a log scale."""
        precision = np.ones(self.size)
        for term, block in self.scales.items():
            precision[self.scale_parts[term]] = np.ravel(block.prior(self._state)[0])
        return precision

    def information(self, rng: np.random.Generator) -> np.ndarray:
        """Σ ∇log λ · ∇log λᵀ over the events, which estimates the Fisher information."""
        engine, rate, labels = self._engine, self._state.rate(), self._state.labels
        rows = everything = engine.risk.scored
        if len(rows) > (most := max(_MOST_SCORES // max(self.size, 1), _FEWEST_EVENTS)):
            rows = np.sort(rng.choice(rows, most, replace=False))
        points, tables = Edges.of(engine.events).at(rows), Tables(rate.specs, engine.risk)
        total, members = np.zeros((self.size, self.size)), 32
        for rates in PointRates.in_chunks(rate, points, labels and labels.labels, tables, members):
            scores = self._scores(rates)
            total += scores.T @ scores
        return total * (len(everything) / len(rows))

    def _scores(self, rates: PointRates) -> np.ndarray:
        """∇log λ, shape (points, parameters). The rate is linear in each curve and scale."""
        rate, scores = self._state.rate(), np.empty((len(rates.points.t), self.size))
        by_term = rates.by_term(rate.factors)
        total = sum(own.sum(axis=1, keepdims=True) for own in by_term)
        for term, part in self.scale_parts.items():
            scores[:, part] = by_term[term]
        for own, part in zip(self.curves, self.curve_parts, strict=True):
            if own.block.is_rhythm and rate.rhythm_clock:
                cell = rate.rhythm_clock.cell_at(rates.points.t, self._engine.events.timeline)
                scores[:, part] = own.log_height[own.is_informed].T[cell] * total
                continue
            places = np.cumsum([part.start, *own.is_informed.sum(axis=1)])
            for name, rows in own.block.rows.items():
                changes, moved = own.log_height[rows].swapaxes(0, 1), 0.0
                for term in own.block.terms[name]:
                    each = rates.derivatives(term, rate.factors[term], changes)
                    moved = moved + (each if changes.shape[1] > 1 else each.sum(2, keepdims=True))
                curve, basis = np.nonzero(own.is_informed[rows])
                scores[:, places[rows.start] : places[rows.stop]] = np.asarray(moved)[
                    :, basis, curve
                ]
        return np.divide(scores, total, out=scores)
