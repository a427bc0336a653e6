"""One sweep of coordinate ascent or of Gibbs sampling, over the same blocks."""

from typing import Any

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors
from contim_ppl.building.tick_order import order_within
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.inference.blocks.allocation import Allocation, Allocator, LabelAllocator
from contim_ppl.inference.blocks.curve_batch import CellData, like_curves
from contim_ppl.inference.blocks.factor_map import FactorMap
from contim_ppl.inference.blocks.gamma import GammaBlock
from contim_ppl.inference.blocks.gradient import GradientBlock, collapsible
from contim_ppl.inference.blocks.rescaling import Rescaling
from contim_ppl.inference.blocks.sigmoid_gp import CurveBlock
from contim_ppl.inference.blocks.state import SMALLEST, State
from contim_ppl.inference.tracing.guard import check_rate
from contim_ppl.inference.tracing.limits import check_size
from contim_ppl.inference.tracing.plan import RHYTHM, Plan
from contim_ppl.inference.tracing.program import Program
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.support.arrays import Array

_HYPER_PERIOD = 3  # sweeps between updates of the hyperparameters under `vi`
# An update of the rhythm costs a few passes. Under `vi` it has all but settled after the first few.
_RHYTHM_PERIOD, _SETTLED_RHYTHM_PERIOD = 3, 12


class Engine:
    """A program's blocks, on its own events or on others among the same nodes."""

    def __init__(self, factor_map: FactorMap, events: EdgeEvents | None = None) -> None:
        self.factor_map, self.plan, plan = factor_map, factor_map.plan, factor_map.plan
        events = plan.program.outline.process.events if events is None else events
        self.order = order_within(events, Rate(factor_map.specs, ()).tick)
        self.events = self.order.events
        self.risk = risk = RiskSet(self.events)
        self.exposures = Exposures(factor_map.specs, risk, factor_map.rhythm_clock)
        self.allocator = (LabelAllocator if plan.labels else Allocator)(factor_map, risk)
        self.weights = [GammaBlock(factor_map, name, self.exposures) for name in plan.bindings]
        self.scales = [block for block in self.weights if block.is_scale]
        self._node_weights = {
            block: Rescaling.find(block, self.weights, self.events)
            for block in self.weights
            if not block.is_scale
        }
        self.curves = [
            CurveBlock(factor_map, own, self.weights)
            for own in like_curves(factor_map, self.weights)
        ]
        self.rhythm = next((block for block in self.curves if block.is_rhythm), None)
        self.gradient = None
        if plan.gradient:
            self.gradient = GradientBlock(factor_map, self.exposures, self.hyper_logs)
        self.collapsible = collapsible(plan, self.weights)
        if clock := factor_map.rhythm_clock:
            beats = clock.cell_at(self.events.t[risk.scored], self.events.timeline)
            self.rhythm_counts = np.bincount(beats, minlength=clock.size) * 1.0

    @classmethod
    def of(cls, model: Any, events: Any, options: dict[str, Any]) -> "Engine":
        """The engine of a model on its events."""
        program = Program(model, events, options)
        if not len(events):
            raise ValueError("The window has no events to fit. Check start, end and the split.")
        if np.all(events.t_end <= events.t_start):
            raise ValueError("The window has no length. Give start= and end= with the events.")
        check_size(program)
        engine = cls(FactorMap(Plan(program)))
        state = engine._without_terms(engine._arbitrary_sites())
        check_rate(
            engine.plan, engine._rate(state, state.mean), engine.sites(state), "At the start"
        )
        return engine

    def state_at(self, values: dict[str, Any]) -> State:
        """The state of one draw of the continuous sites. Any that is left out is typical."""
        return self._under_its_rhythm(self._without_terms(values))

    def sites(self, state: State) -> dict[str, Array]:
        """The draw or mean of each continuous site."""
        sites = {block.name: state.mean[block.name] for block in self.weights}
        sites |= {name: np.exp(log) for name, log in self.hyper_logs(state).items()}
        for block in self.curves:
            sites |= block.split(state.curves[block.name].coefficients)
        if state.labels and self.plan.label_probs:
            sites[self.plan.label_probs] = state.labels.probs
        if state.gradient:
            sites |= (state.gradient.sites or {}) | {GradientBlock.name: state.gradient.point}
        return sites

    def hyper_logs(self, state: State) -> dict[str, Array]:
        """The log of each hyperparameter."""
        parts = [block.hyper_logs(state) for block in self.weights]
        parts += [block.hyper_logs(state) for block in self.curves]
        return {name: log for part in parts for name, log in part.items()}

    def allocate(self, state: State, rng: np.random.Generator | None = None) -> Allocation:
        """Allocate the events by the mean rates: in expectation, or with an `rng` at random."""
        allocation = self.allocator.allocate(state, state.rate(), rng)
        check_finite(allocation.log_sum)
        return allocation

    def expect(self, state: State) -> Allocation:
        """Allocate the events by the geometric mean rates. The result's `log_sum` is the ELBO."""
        means = {n: np.maximum(np.exp(own.logs()[0]), SMALLEST) for n, own in state.weights.items()}
        for curve in self.curves:
            means |= curve.geometric_means(state)
        rate = self._rate(state, means, is_geometric=True)
        state, elbo, counts = self.allocator.allocate(state, rate)
        if rate.rhythm is not None:
            elbo += self.rhythm_counts @ np.log(np.maximum(rate.rhythm, 1e-300))
        elbo += self.factor_map.constant - sum(term.expected().sum() for term in state.terms)
        blocks: list[Any] = [*self.weights, *self.curves, self.allocator, self.gradient]
        return Allocation(state, float(elbo + sum(b.bound(state) for b in blocks if b)), counts)

    def maximise(self, state: State, counts: list[Factors], to_mode: bool = False) -> State:
        """Update every other factor, given the expected counts; curves to their modes if asked."""
        with_kernels = state.iteration > 0 and state.iteration % _HYPER_PERIOD == 0
        with_hypers = with_kernels and not to_mode
        update_curves = CurveBlock.seek_mode if to_mode else CurveBlock.update
        for block, rescaling in self._node_weights.items():
            state = block.update(state, counts, with_hypers)
            state = rescaling.update(state) if rescaling else state
        for curves in self.curves:
            if curves is not self.rhythm:
                state = update_curves(curves, state, curves.data(state, counts), with_kernels)
        for block in self.scales:
            state = block.update(state, counts, with_hypers)
        state = self.allocator.update(state)
        if self.gradient:
            state = self.gradient.update(state, counts)
        period = _RHYTHM_PERIOD if state.iteration < 3 * _RHYTHM_PERIOD else _SETTLED_RHYTHM_PERIOD
        if self.rhythm and state.iteration % period == 0:
            data = self.cell_data(self.rhythm, state, counts)
            for _ in range(4):
                state = update_curves(self.rhythm, state, data, with_kernels)
            state = self._under_its_rhythm(state)
        return state._replace(iteration=state.iteration + 1)

    def sweep(
        self,
        state: State,
        rng: np.random.Generator,
        adapting: bool = False,
        ridge_moves: bool = True,
    ) -> State:
        """Draw the allocations and then every site. While `adapting`, the moves tune themselves."""
        state, _, counts = self.allocate(state, rng)
        for block, rescaling in self._node_weights.items():
            state = block.draw(state, counts, rng, adapting)
            state = rescaling.draw(state, rng) if rescaling and ridge_moves else state
        for curves in self.curves:
            if curves is not self.rhythm:
                state = curves.draw(state, curves.data(state, counts), rng, adapting, ridge_moves)
        for block in self.scales:
            state = block.draw(state, counts, rng, adapting)
        if self.rhythm and state.iteration % _RHYTHM_PERIOD == 0:
            data = self.cell_data(self.rhythm, state, counts)
            state = self._under_its_rhythm(
                self.rhythm.draw(state, data, rng, adapting, ridge_moves)
            )
        state = self.allocator.update(state, rng)
        if self.gradient:
            collapsed = self.collapsible[state.iteration % len(self.collapsible)]
            state = self.gradient.draw(state, counts, collapsed, adapting)
            for block in collapsed:
                state = block.draw(state, counts, rng, adapting)
        return state._replace(iteration=state.iteration + 1)

    def cell_data(self, curves: CurveBlock, state: State, counts: list[Factors]) -> CellData:
        """The count and exposure of each cell of some curves, be they the rhythm."""
        if curves is not self.rhythm:
            return curves.data(state, counts)
        factors = [term.factors for term in state.terms]
        weights = [term.exposure.row_weights(term.factors, term.labels) for term in state.terms]
        exposure = self.exposures.of_rhythm(state.rhythm(), factors, weights)
        return curves.with_priors(state, self.rhythm_counts[None], exposure[None])

    def _under_its_rhythm(self, state: State) -> State:
        return state.with_terms(self.exposures.under(state.rhythm()))

    def _rate(self, state: State, means: dict[str, Array], is_geometric: bool = False) -> Rate:
        own, rest = self.factor_map, state.reading.geometric if is_geometric else state.reading.rest
        factors = tuple(own.factors(term, means, rest) for term in range(len(own.specs)))
        probs = state.labels and state.labels.probs
        probs = self.allocator.geometric_probs(state) if is_geometric else probs
        rhythm = own.factor((RHYTHM, "curve"), means, rest)
        return Rate(own.specs, factors, own.rhythm_clock, rhythm, probs)

    def _arbitrary_sites(self) -> dict[str, Array]:
        """Values of which no two entries are alike, so that any mistake in a factor shows."""
        plan, rng = self.plan, np.random.default_rng(0)
        values = {name: rng.uniform(0.5, 2, plan.shapes[name]) for name in plan.bindings}
        values |= {name: rng.normal(0, 0.3, plan.shapes[name]) for name in plan.curves}
        for name in plan.hypers:
            values[name] = self.factor_map.typical[name] * rng.uniform(1, 1.05, plan.shapes[name])
        if block := self.gradient:
            values[block.name] = block.centre + rng.normal(0, 0.1, block.size)
        return values

    def _without_terms(self, values: dict[str, Any]) -> State:
        own, given = self.factor_map, {name: np.asarray(x, float) for name, x in values.items()}
        values = own.typical | given
        state = State(own, own.averaged(own.reading), {}, (), {}, {}, self.allocator.init(values))
        if self.gradient:
            state = self.gradient.at(state, self.gradient.point_of(given))
        for block in self.weights:
            state = block.init(state, values)
        for curves in self.curves:
            state = curves.init(state, values)
        return state


def check_finite(log_likelihood: float) -> None:
    """Refuse to go on from a state in which some event is impossible."""
    if not np.isfinite(log_likelihood):
        raise FloatingPointError(
            "Some event has rate zero or NaN, so the model cannot explain the data. Give the model "
            "a background term that covers every pair, and check the constants in its terms."
        )
