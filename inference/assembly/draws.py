"""Many draws of the sites at once: their factors, their exposures and their room in memory."""

import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import Factors, Slots
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.factor_map import FactorMap, Place
from contim_ppl.inference.tracing.plan import RHYTHM, Plan
from contim_ppl.inference.tracing.program import Run
from contim_ppl.likelihood.exposure import TermExposure
from contim_ppl.support.arrays import Array, product

Draws = dict[str, np.ndarray]  # each site's draws, on a leading axis
MEMORY_FOR_DRAWS = 600_000_000
_FEWEST_PER_CHAIN = 4
_LARGE_SITE = 2048  # entries, from which draws are kept in float32
_ENTRIES_AT_ONCE = 500_000


def stored_types(plan: Plan) -> dict[str, type]:
    """The sites whose draws are kept, and in what precision."""
    return {
        name: np.float32 if name in plan.bindings and np.prod(shape) >= _LARGE_SITE else np.float64
        for name, shape in plan.shapes.items()
        if name != plan.labels
    }


def bytes_of_draws(plan: Plan, count: int = 1) -> int:
    """The memory that this many kept draws take, with their derived variables."""
    types = stored_types(plan)
    size = sum(np.prod(plan.shapes[name]) * np.dtype(kind).itemsize for name, kind in types.items())
    size += sum(
        32 * spec.components * (spec.clock.size if spec.clock else 1) for spec in plan.specs
    )
    return int(size) * int(count)


def draws_that_fit(plan: Plan, chains: int, memory: float) -> int:
    """How many draws per chain can be kept in this many bytes, which may be infinite."""
    if not isinstance(memory, numbers.Real) or not memory >= 0:
        raise ValueError(f"memory_for_draws={memory!r} must be a number of bytes, such as 2e9.")
    return max(int(min(memory, sys.maxsize) / bytes_of_draws(plan, chains)), _FEWEST_PER_CHAIN)


def empty_draws(plan: Plan, *leading: int) -> Draws:
    """Room for draws."""
    return {
        n: np.empty((*leading, *plan.shapes[n]), kind) for n, kind in stored_types(plan).items()
    }


def per_draw(factor_map: FactorMap, read: Callable[[Run], Any], draws: Draws, fixed: Draws) -> Any:
    """What `read` returns of the program at each draw, with some other sites fixed."""

    def one(values: Draws) -> Any:
        values = jax.tree.map(lambda value: value.astype(float), values)
        return read(factor_map.plan.program.run(fixed | values))

    return jax.tree.map(np.asarray, jax.jit(lambda values: jax.lax.map(one, values))(draws))


def rate_of(factor_map: FactorMap, draws: Draws, size: int) -> Rate:
    """The factors of `size` draws. Node weights are views of the draws where they can be."""
    plan, moving = factor_map.plan, {}
    if plan.moving_slots:
        given = {name: draws[name] for name in plan.gradient}
        moving = per_draw(
            factor_map,
            lambda run: {p: factor_map.read(run).rest[p] for p in plan.moving_slots},
            given,
            factor_map.ones,
        )
    rests, curves = factor_map.reading.rest | moving, {}
    for name, site in plan.curves.items():
        ones = (1,) * (len(plan.shapes[name]) - 1)
        hypers = {
            h: draws[h].reshape(size, *(plan.shapes[h] or ones)) for h in site.hypers.values()
        }
        curves[name] = factor_map.curve(name, draws | hypers).values

    def factor(place: Place) -> Array:
        term, slot = place
        rest = (
            curves[factor_map.curve_of[term]]
            if slot == "curve" and term in factor_map.curve_of
            else None
        )
        rest = rests.get(place) if rest is None else rest
        if rest is not None:
            rest = (
                rest.reshape(len(rest), -1)
                if term == RHYTHM
                else plan.specs[term].expand(slot, rest, 1)
            )
        whole = product(
            rest, *(b.gather(draws[b.site], (size,)) for b in factor_map.bound.get(place, ()))
        )
        return None if whole is None else np.broadcast_to(whole, (size, *whole.shape[1:]))

    terms = range(len(plan.specs))
    probs = draws[plan.label_probs] if plan.label_probs else factor_map.label_prior
    return Rate(
        plan.specs,
        tuple(Slots(*(factor((term, slot)) for slot in Slots._fields)) for term in terms),
        factor_map.rhythm_clock,
        factor((RHYTHM, "curve")),
        None if probs is None else np.broadcast_to(probs, (size, probs.shape[-1])),
    )


def cells_of(engine: Engine, rates: Rate, labels: Array = None) -> list[np.ndarray]:
    """Each term's exposure of scale × curve at each draw, under the mean shape of the rhythm."""
    level, shape = np.ones(1), None
    if rates.rhythm is not None:
        level = rates.rhythm.mean(axis=1)
        shape = (rates.rhythm / level[:, None]).mean(axis=0)
    exposures = engine.exposures.under(shape)
    cells = []
    for term, (exposure, factors) in enumerate(zip(exposures, rates.factors, strict=True)):
        size = len(factors.scale)
        if term == rates.labelled_reply:
            own = np.repeat(exposure.of_cells(factors, labels)[None], size, axis=0)
        else:
            entries = max(len(exposure.time), engine.events.num_nodes) * exposure.spec.components
            step = _ENTRIES_AT_ONCE // entries + 1
            parts = (slice(start, start + step) for start in range(0, size, step))
            own = np.concatenate([_side_by_side(exposure, factors, part) for part in parts])
        cells.append(own * level[:, None, None])
    return cells


def _side_by_side(exposure: TermExposure, factors: Factors, part: slice) -> np.ndarray:
    """`of_cells` of some draws, passed off as one draw with that many more components."""

    def widened(draws: Array) -> Array:
        if draws is None:
            return None
        moved = np.moveaxis(draws[part], 0, -2)
        return np.ascontiguousarray(moved, float).reshape(*moved.shape[:-2], -1)

    cells = exposure.of_cells(Slots(*map(widened, factors._replace(curve=None))))
    return cells.reshape(-1, exposure.spec.components, cells.shape[1])
