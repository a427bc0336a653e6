"""What users read off a posterior: rate curves, kernels and shares. `triggering` splits them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from contim_ppl.building.clocks import Clock
from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import TermSpec
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.likelihood.overlap import LagOverlap
from contim_ppl.support.arrays import numerics


class LagExposure(NamedTuple):
    """What a term's triggers met in each cell of its clock.

    Attributes:
        time: The recorded time, summed over the triggers.
        rhythm: The rhythm's mean over that time, relative to its mean over the period. Triggers
            come at busy hours, so it is above one at short lags.
    """

    time: np.ndarray
    rhythm: np.ndarray


@numerics()
def lag_exposures(exposures: Exposures, draws: Rate) -> list[LagExposure]:
    """Each term's exposure by cell. A background's is its bare time, at a rhythm of one."""
    rhythm, risk = draws.rhythm, exposures.risk
    rhythm = None if rhythm is None else (rhythm / rhythm.mean(1, keepdims=True)).mean(0)
    results, known = [], dict[Hashable, LagExposure]()
    for term, spec in enumerate(draws.specs):
        overlap = exposures.overlap(term)
        name: Hashable = overlap
        if isinstance(overlap, LagOverlap) and not risk.changes:
            name = spec.clock, len(overlap.row)  # relations then only group the same triggers
        if name not in known:
            time = weighted = overlap.at(None).sum(axis=0)
            if spec.relation and rhythm is not None:
                weighted = overlap.at(rhythm).sum(axis=0)
            mean = np.divide(weighted, time, out=np.ones(len(time)), where=time > 0)
            ways = 2 if spec.relation and not risk.events.directed else 1
            known[name] = LagExposure(time / ways, np.maximum(mean, 1e-12))
        results.append(known[name])
    return results


def derived_variables(
    draws: Rate, cells: Sequence[np.ndarray], exposures: Exposures, chains: int
) -> xr.Dataset:
    """The rate curves and whole kernels of some draws, with the dimensions chain and draw first.

    Args:
        draws: The draws of all chains, one chain after another.
        cells: For each term, the draws' exposures of scale × curve, shape (draws, K, cells).
        exposures: Those of the training events.
        chains: How many chains there are.
    """
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
    coords: dict[str, Any] = {"term": [spec.name for spec in draws.specs]}
    events, expected, offspring = exposures.risk.events, [], []
    terms = zip(draws.specs, draws.factors, cells, lag_exposures(exposures, draws), strict=True)
    for spec, factors, exposure, met in terms:
        height = factors.scale[..., None] * (1.0 if spec.clock is None else factors.curve)
        expected.append((height * exposure).sum(axis=(1, 2)))
        profile = (spec.clock.envelope if spec.clock else 1.0) * met.rhythm
        # Exposure over time is the weight of a typical trigger, or of all pairs together.
        weight = exposure.sum(axis=2, keepdims=True) / (met.time @ profile or 1)
        curves = height * profile * weight
        if spec.relation and spec.clock:
            offspring.append((curves @ np.diff(spec.clock.edges)).sum(axis=1))
        else:
            offspring.append(np.zeros(len(curves)))
        axis = () if spec.clock is None else (_axis(spec.clock, spec.name, events, coords),)
        curves = curves if axis else curves[..., 0]
        names: list[Any] = [str(rule) for rule in spec.partners] or list(range(spec.components))
        if spec.relation and spec.relation.by_sender:
            weights = 1.0 if factors.sender is None else factors.sender[:, events.can_send]
            matrix = weights * height.mean(axis=2)[:, None]
            variables["whole_excitation"] = ("stream", "source"), matrix
            coords["stream"] = coords["source"] = names = list(events.nodes[events.can_send])
        component = _dimension("rule" if spec.partners else "component", spec.name, names, coords)
        variables[curve_name(spec)] = axis, curves.sum(axis=1)
        variables[f"{curve_name(spec)}_by_component"] = (component, *axis), curves
    totals = np.column_stack(expected)
    variables["expected_events"] = (), totals.sum(axis=1)
    variables["whole_share"] = ("term",), totals / totals.sum(axis=1, keepdims=True)
    if any(spec.relation for spec in draws.specs):
        variables["whole_branching_ratio"] = (), np.sum(offspring, axis=0)
        variables["whole_branching_ratio_by_term"] = ("term",), np.column_stack(offspring)
    if draws.rhythm_clock:
        axis = (_axis(draws.rhythm_clock, "rhythm", events, coords),)
        variables["rhythm"] = axis, draws.rhythm / draws.rhythm.mean(axis=1, keepdims=True)
    return with_chains(variables, coords, chains)


def curve_name(spec: TermSpec) -> str:
    """The derived variable that holds a term's rate curve or kernel."""
    return f"{spec.name}_{'kernel' if spec.relation else 'rate'}"


def draws_of(fit: Any, name: str) -> np.ndarray:
    """A derived variable with all chains' draws on the first axis."""
    values = fit.derived.variables[name].to_numpy()
    return values.reshape(-1, *values.shape[2:])


def with_chains(
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]], coords: dict[str, Any], chains: int
) -> xr.Dataset:
    """A dataset from arrays whose first axis holds one chain after another."""
    arrays = {}
    for name, (dims, values) in variables.items():
        shape = chains, len(values) // chains, *values.shape[1:]
        arrays[name] = ("chain", "draw", *dims), values.reshape(shape)
    sizes = {d: n for dims, own in arrays.values() for d, n in zip(dims, own.shape, strict=True)}
    return xr.Dataset(arrays, {dim: coords.get(dim, np.arange(n)) for dim, n in sizes.items()})


def _axis(clock: Clock, owner: str, events: EdgeEvents, coords: dict[str, Any]) -> str:
    centres: Any = clock.centres
    if clock.kind == "calendar":
        centres = events.timeline.decode(centres)
        # NetCDF has no time zones, so dates are given on the local clock.
        centres = centres.tz_localize(None) if getattr(centres, "tz", None) else centres
    name = {"calendar": "time", "lag": "lag", "periodic": "phase"}[clock.kind]
    return _dimension(name, owner, centres, coords)


def _dimension(name: str, owner: str, values: Any, coords: dict[str, Any]) -> str:
    """The dimension with these coordinates: `name`, or a term's own if that is taken."""
    if name in coords and not np.array_equal(coords[name], values):
        name = f"{owner}_{name}"
    coords[name] = values
    return name
