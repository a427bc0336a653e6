"""Coordinate ascent with momentum, which is dropped whenever it would lower the ELBO."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.engine import Engine, check_finite
from contim_ppl.inference.blocks.gradient import gradient_of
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
    state, elbo, counts = engine.expect(state)
    check_finite(elbo)
    history, previous, streak = [elbo], state, 0
    enough = tolerance * _WINDOW * max(len(engine.risk.scored), 1)
    for _ in range(max_iterations):
        plain, elbo = engine.maximise(state, counts), -np.inf
        if streak:
            pushed = _with_momentum(engine, plain, previous, streak / (streak + 2))
            state, elbo, counts = engine.expect(pushed)
        if not elbo >= history[-1]:
            (state, elbo, counts), streak = engine.expect(plain), 0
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
    for block in engine.scales:
        expected = block.expected(state)
        least = np.sqrt(len(engine.risk.scored)) / expected.size / len(state.terms)
        # A component with next to no exposure would be sent far outside its prior.
        most = np.divide(*block.prior(state)) / state.mean[block.name]
        state = block.rescaled(state, np.maximum(np.minimum(least / (expected + 1e-300), most), 1))
    previous, before = state, np.array(np.inf)
    for sweep in range(_RECENTRING_SWEEPS):
        plain, is_pushed = state, 1 < sweep < _RECENTRING_SWEEPS - 1
        state = _with_momentum(engine, plain, previous, 0.6) if is_pushed else plain
        state, _, counts = engine.allocate(state)
        state = engine.maximise(state, counts, to_mode=True)
        previous, totals = plain, np.concatenate([own.scale for own in counts])
        if sweep > 3 and (np.abs(totals - before) < _SETTLED * np.sqrt(totals + 1)).all():
            break
        before = totals
    return state, counts


def _with_momentum(engine: Engine, state: State, previous: State, momentum: float) -> State:
    """The state carried further along the way it came from the previous one."""

    def onward(now: np.ndarray, before: np.ndarray) -> np.ndarray:
        # Close to now × ratio^momentum, which would cost several times as much.
        growth = np.clip(now / before, 0.3, 3) - 1
        return now * (1 + growth / ((1 / momentum - 1) / 2 * growth + 1 / momentum))

    for block in engine.weights:
        mean = onward(state.mean[block.name], previous.mean[block.name])
        shape = onward(state.weights[block.name].shape, previous.weights[block.name].shape)
        state = block.at(state, mean, shape)
    for curves in engine.curves:
        if not curves.is_rhythm:
            now, old = state.curves[curves.name], previous.curves[curves.name]
            change = now.coefficients - old.coefficients * np.minimum(old.scales / now.scales, 3)
            state = curves.at(
                state, now._replace(coefficients=now.coefficients + momentum * change)
            )
    if engine.gradient:
        (point, deviation, *_), before = gradient_of(state), gradient_of(previous).point
        state = engine.gradient.at(state, point + momentum * (point - before), deviation)
    return state
