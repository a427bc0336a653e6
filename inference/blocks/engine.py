"""One sweep of coordinate ascent or of Gibbs sampling, over the same blocks."""

from typing import Any

import jax
import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors
from contim_ppl.building.tick_order import order_within
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.inference.blocks.allocation import Allocator, LabelAllocator
from contim_ppl.inference.blocks.gradient import GradientBlock, collapsible
from contim_ppl.inference.blocks.rescaling import Rescaling
from contim_ppl.inference.blocks.sigmoid_gp import CurveBlock
from contim_ppl.inference.blocks.state import State, Wiring
from contim_ppl.inference.blocks.weights import GammaBlock
from contim_ppl.inference.tracing.guard import check_rate
from contim_ppl.inference.tracing.limits import check_size
from contim_ppl.inference.tracing.plan import RHYTHM, Plan
from contim_ppl.inference.tracing.program import Program
from contim_ppl.likelihood.exposure import Exposures

_HYPER_PERIOD = 3  # sweeps between updates of the hyperparameters under `vi`
# An update of the rhythm costs a few passes. Under `vi` it has all but settled after the first few.
_RHYTHM_PERIOD, _SETTLED_RHYTHM_PERIOD = 3, 12
_RIDGE_ROUNDS = 2  # each has fresh surrogate data, which is what frees the kernels' sites
_FEWEST_TO_SHARD = 4096  # events per device


class Engine:
    """A program's blocks, on its own events or on others among the same nodes."""

    def __init__(self, wiring: Wiring, events: EdgeEvents | None = None) -> None:
        self.wiring, self.plan, plan = wiring, wiring.plan, wiring.plan
        events = plan.program.outline.process.events if events is None else events
        self.order = order_within(events, Rate(wiring.specs, ()).tick)
        self.events = self.order.events
        self.risk = risk = RiskSet(self.events)
        self.exposures = Exposures(wiring.specs, risk, wiring.rhythm_clock)
        self.plain_exposures = self.exposures.under(None)
        shard = not plan.labels and len(risk.scored) >= _FEWEST_TO_SHARD * jax.device_count()
        devices = jax.devices() if shard else jax.local_devices()[:1]
        self.is_sharded = len(devices) > 1
        self.allocator = (LabelAllocator if plan.labels else Allocator)(wiring, risk, devices)
        self.weights = [GammaBlock(plan, name) for name in plan.bindings]
        self._nodes = [block for block in self.weights if not block.is_scale]
        self._rescalings = {
            block.name: Rescaling.find(block, self.weights, self.events) for block in self._nodes
        }
        self.curves = [CurveBlock(wiring, name, self.weights) for name in plan.curves]
        self.rhythm = next((block for block in self.curves if block.is_rhythm), None)
        paired = [block.scale for block in self.curves]
        self._scales = [block for block in self.weights if block.is_scale and block not in paired]
        self.gradient = GradientBlock(wiring, self.plain_exposures) if plan.gradient else None
        self.collapsible = collapsible(plan, self.weights)
        if clock := wiring.rhythm_clock:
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
        engine = cls(Wiring(Plan(program)))
        state = engine._arbitrary_sites()
        check_rate(engine.plan, state.rate(), state.value, "At the start")
        return engine

    def state_at(self, values: dict[str, Any]) -> State:
        """The state of one draw of all continuous sites."""
        state = self._sites_at(values)
        self.refresh_exposures(state)
        return state

    def _arbitrary_sites(self) -> State:
        """A state in which no two entries are alike, so that any mistake in a factor shows."""
        plan, rng = self.plan, np.random.default_rng(0)
        values = {name: rng.uniform(0.5, 2, plan.shapes[name]) for name in plan.bindings}
        values |= {name: rng.normal(0, 0.3, plan.shapes[name]) for name in plan.curves}
        for name in plan.hypers:
            values[name] = self.wiring.typical[name] * rng.uniform(1, 1.05, plan.shapes[name])
        if block := self.gradient:
            values[block.name] = block.centre + rng.normal(0, 0.1, block.size)
        return self._sites_at(values)

    def _sites_at(self, values: dict[str, Any]) -> State:
        state = State(self.wiring)
        state.value |= {
            name: np.asarray(values[name], float) for name in values if name in state.value
        }
        if self.gradient:
            self.gradient.set(state, self.gradient.point_of(values))
        for block in self.weights:
            shape, rate, _ = block.prior(state)
            block.set(
                state,
                np.broadcast_to(values.get(block.name, shape / rate), block.shape).astype(float),
            )
        for curve in self.curves:
            curve.set(state, state.value[curve.name])
        self.allocator.start(state)
        return state

    def refresh_exposures(self, state: State) -> None:
        """Work out the exposures under the state's rhythm."""
        rhythm = self.wiring.factor((RHYTHM, "curve"), state.mean, state.rest)
        state.set_exposures(
            self.plain_exposures if rhythm is None else self.exposures.under(rhythm)
        )

    def expect(self, state: State) -> tuple[float, list[Factors]]:
        """Update the allocations. Returns the ELBO and the expected counts."""
        rate = state.rate(geometric=True)
        elbo, counts = self.allocator.allocate(state, rate)
        if rate.rhythm is not None:
            elbo += self.rhythm_counts @ np.log(np.maximum(rate.rhythm, 1e-300))
        elbo += self.wiring.constant - sum(state.expected(t).sum() for t in range(len(counts)))
        blocks = [*self.weights, *self.curves, self.allocator, *filter(None, [self.gradient])]
        return float(elbo + sum(block.bound(state) for block in blocks)), counts  # type: ignore[attr-defined]

    def maximise(self, state: State, counts: list[Factors], to_mode: bool = False) -> None:
        """Update every other factor, given the expected counts; curves to their modes if asked."""
        with_kernels = state.iteration > 0 and state.iteration % _HYPER_PERIOD == 0
        with_hypers = with_kernels and not to_mode
        update_curve = CurveBlock.seek_mode if to_mode else CurveBlock.update
        for block in self._nodes:
            block.update(state, counts, with_hypers)
            if rescaling := self._rescalings[block.name]:
                rescaling.apply(state)
        for curve in self.curves:
            if curve is not self.rhythm:
                update_curve(curve, state, *curve.data(state, counts), with_kernels)
                if curve.scale:
                    curve.scale.update(state, counts, with_hypers)
        for block in self._scales:
            block.update(state, counts, with_hypers)
        self.allocator.update(state)
        if self.gradient:
            self.gradient.update(state, counts)
        period = _RHYTHM_PERIOD if state.iteration < 3 * _RHYTHM_PERIOD else _SETTLED_RHYTHM_PERIOD
        if self.rhythm and state.iteration % period == 0:
            data = self.rhythm_data(state)
            for _ in range(4):
                update_curve(self.rhythm, state, *data, with_kernels)
            self.refresh_exposures(state)
        state.iteration += 1

    def allocate(self, state: State, rng: np.random.Generator) -> list[Factors]:
        """Draw each event's cause."""
        log_sum, counts = self.allocator.allocate(state, state.rate(), rng)
        check_finite(log_sum)
        return counts

    def sweep(self, state: State, rng: np.random.Generator, ridge_moves: bool = True) -> None:
        """Draw the allocations and then every site."""
        counts = self.allocate(state, rng)
        for block in self._nodes:
            block.draw(state, counts, rng)
            if ridge_moves and (rescaling := self._rescalings[block.name]):
                rescaling.apply(state, rng)
        for curve in self.curves:
            if curve is self.rhythm and state.iteration % _RHYTHM_PERIOD:
                continue
            data = self.rhythm_data(state) if curve is self.rhythm else curve.data(state, counts)
            curve.draw(state, *data, rng, with_hypers=not ridge_moves)
            for _ in range(_RIDGE_ROUNDS if ridge_moves else 0):
                curve.move(state, *data, rng)
            if curve.scale:
                curve.scale.draw(state, counts, rng)
                if ridge_moves:
                    curve.jump(state, *curve.data(state, counts), rng)
            if curve is self.rhythm:
                self.refresh_exposures(state)
        for block in self._scales:
            block.draw(state, counts, rng)
        self.allocator.update(state, rng)
        if self.gradient:
            collapsed = self.collapsible[state.iteration % len(self.collapsible)]
            self.gradient.draw(state, counts, collapsed)
            for block in collapsed:
                block.draw(state, counts, rng)
        state.iteration += 1

    def rhythm_data(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """The count and exposure of each of the rhythm's cells."""
        assert self.rhythm is not None
        rate, shape = state.rate(), state.mean[self.rhythm.name].shape
        weights = [state.row_weights(term) for term in range(len(rate.specs))]
        exposure = self.exposures.of_rhythm(rate.rhythm, rate.factors, weights)
        return self.rhythm_counts.reshape(shape), exposure.reshape(shape)


def check_finite(log_likelihood: float) -> None:
    """Refuse to go on from a state in which some event is impossible."""
    if not np.isfinite(log_likelihood):
        raise FloatingPointError(
            "Some event has rate zero or NaN, so the model cannot explain the data. Give the model "
            "a background term that covers every pair, and check the constants in its terms."
        )
