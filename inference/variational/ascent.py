"""Coordinate ascent with momentum, which is dropped whenever it would lower the ELBO."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.engine import Engine, check_finite
from contim_ppl.inference.blocks.state import State

_WINDOW = 6  # sweeps over which the gain is judged
_RECENTRING_SWEEPS = 18
_SETTLED = 0.1  # standard deviations by which the components' counts may still be moving


class Ascent(NamedTuple):
    """The last state with its counts, the ELBO after each sweep, and whether it settled."""

    state: State
    counts: list[Factors]
    elbo: np.ndarray
    converged: bool


def ascend(
    engine: Engine,
    state: State,
    max_iterations: int,
    tolerance: float,
    report: Callable[[float], None] = lambda elbo: None,
) -> Ascent:
    """Sweep until the ELBO gains less than `tolerance` per event and sweep."""
    elbo, counts = engine.expect(state)
    check_finite(elbo)
    history, previous, streak = [elbo], state, 0
    enough = tolerance * _WINDOW * max(len(engine.risk.scored), 1)
    for _ in range(max_iterations):
        state = state.copy()
        engine.maximise(state, counts)
        plain, elbo = state, -np.inf
        if streak:
            state = _pushed(engine, plain, previous, streak / (streak + 2))
            elbo, counts = engine.expect(state)
        if not elbo >= history[-1]:
            state, streak = plain, 0
            elbo, counts = engine.expect(state)
            check_finite(elbo)
        previous, streak = plain, streak + 1
        history.append(elbo)
        report(elbo)
        if len(history) > _WINDOW and elbo - history[-1 - _WINDOW] < enough:
            return Ascent(state, counts, np.array(history), True)
    return Ascent(state, counts, np.array(history), False)


def recentre(engine: Engine, state: State) -> tuple[State, list[Factors]]:
    """From the ELBO's optimum, move towards the mode of the posterior with nothing augmented.

    The bound charges for uncertainty, so its optimum starves weak components and flattens curves.
    These sweeps allocate by mean rates instead, after giving each starved component a second try.
    """
    previous = state = state.copy()
    for block in engine.weights:
        if block.is_scale:
            binding = block.bindings[0]
            expected = binding.collect(state.expected(binding.term), block.shape)
            least = np.sqrt(len(engine.risk.scored)) / expected.size / len(engine.wiring.specs)
            # A component with next to no exposure would be sent far outside its prior.
            most = np.divide(*block.prior(state)[:2]) / state.value[block.name]
            block.rescale(state, np.maximum(np.minimum(least / (expected + 1e-300), most), 1))
    before = np.array(np.inf)
    for sweep in range(_RECENTRING_SWEEPS):
        plain, is_pushed = state, 1 < sweep < _RECENTRING_SWEEPS - 1
        state = _pushed(engine, plain, previous, 0.6) if is_pushed else plain.copy()
        log_sum, counts = engine.allocator.allocate(state, state.rate())
        check_finite(log_sum)
        engine.maximise(state, counts, to_mode=True)
        previous, totals = plain, np.concatenate([own.scale for own in counts])
        if sweep > 3 and (np.abs(totals - before) < _SETTLED * np.sqrt(totals + 1)).all():
            break
        before = totals
    return state, counts


def _pushed(engine: Engine, state: State, previous: State, momentum: float) -> State:
    """The state carried further along the way it came from the previous one."""

    def onward(now: np.ndarray, before: np.ndarray) -> np.ndarray:
        # Close to now × ratio^momentum, which would cost several times as much.
        growth = np.clip(now / before, 0.3, 3) - 1
        return now * (1 + growth / ((1 / momentum - 1) / 2 * growth + 1 / momentum))

    pushed = state.copy()
    for block in engine.weights:
        name = block.name
        mean = onward(state.value[name], previous.value[name])
        block.set(pushed, mean, onward(state.spread[name], previous.spread[name]))
    for curve in engine.curves:
        if not curve.is_rhythm:
            now = state.value[curve.name]
            before = previous.value[curve.name] * np.minimum(
                curve.scales(previous) / curve.scales(state), 3
            )
            curve.set(pushed, now + momentum * (now - before), state.spread[curve.name])
    if block := engine.gradient:  # type: ignore[assignment]
        now, before = state.value[block.name], previous.value[block.name]
        block.set(pushed, now + momentum * (now - before), state.spread[block.name][0])
    return pushed
