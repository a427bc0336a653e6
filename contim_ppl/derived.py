"""What users read off a posterior: rate curves, kernels, shares and the branching ratio."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from contim_ppl.clocks import Clock
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.likelihood.exposure import TermExposure
from contim_ppl.rate import Rate


def derived_variables(
    draws: Rate, cells: Sequence[np.ndarray], plain: Sequence[TermExposure], risk: Any, chains: int
) -> xr.Dataset:
    """The derived variables of some draws, with the dimensions chain and draw first.

    Args:
        draws: The draws of all chains, one chain after another.
        cells: For each term, the draws' exposures of scale × curve, shape (draws, K, cells).
        plain: The terms' exposures with no rhythm.
        risk: The training events' `RiskSet`.
        chains: How many chains there are.
    """
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
    coords: dict[str, Any] = {"term": [spec.name for spec in draws.specs]}
    expected, offspring = [], []
    for spec, factors, exposure, term in zip(draws.specs, draws.factors, cells, plain, strict=True):
        height = factors.scale[..., None] * (1.0 if spec.clock is None else factors.curve)
        expected.append((height * exposure).sum(axis=(1, 2)))
        envelope = spec.clock.envelope if spec.clock else 1.0
        # Exposure over bare time is the weight of a typical trigger, or of all pairs together.
        ways = term.share if spec.relation else 1.0
        time = (term.time.sum(axis=0) * envelope).sum() * ways
        curves = height * envelope * (exposure.sum(axis=2, keepdims=True) / (time or 1.0))
        if spec.relation and spec.clock:
            offspring.append((curves @ np.diff(spec.clock.edges)).sum(axis=1))
        else:
            offspring.append(np.zeros(len(curves)))
        name = f"{spec.name}_{'kernel' if spec.relation else 'rate'}"
        axis = () if spec.clock is None else (_axis(spec.clock, spec.name, risk.events, coords),)
        curves = curves if axis else curves[..., 0]
        labels: list[Any] = [str(rule) for rule in spec.partners] or list(range(spec.components))
        if spec.relation and spec.relation.by_sender and spec.clock:
            weights = factors.sender[:, :-1] if factors.sender is not None else 1.0
            matrix = weights * height.mean(axis=2)[:, None]
            variables["excitation"] = ("stream", "source"), matrix
            coords["stream"] = coords["source"] = labels = list(risk.events.nodes[:-1])
        component = _dimension("rule" if spec.partners else "component", spec.name, labels, coords)
        variables[name] = axis, curves.sum(axis=1)
        variables[f"{name}_by_component"] = (component, *axis), curves
    totals = np.column_stack(expected)
    variables["expected_events"] = (), totals.sum(axis=1)
    variables["share"] = ("term",), totals / totals.sum(axis=1, keepdims=True)
    if any(spec.relation for spec in draws.specs):
        variables["branching_ratio"] = (), sum(offspring)  # type: ignore[assignment]
        variables["branching_ratio_by_term"] = ("term",), np.column_stack(offspring)
    if draws.rhythm_clock:
        axis = (_axis(draws.rhythm_clock, "rhythm", risk.events, coords),)
        variables["rhythm"] = axis, draws.rhythm / draws.rhythm.mean(axis=1, keepdims=True)
    return with_chains(variables, coords, chains)


def with_chains(
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]], coords: dict[str, Any], chains: int
) -> xr.Dataset:
    """A dataset from arrays whose first axis holds one chain after another."""
    arrays = {
        name: (("chain", "draw", *dims), values.reshape(chains, -1, *values.shape[1:]))
        for name, (dims, values) in variables.items()
    }
    dataset = xr.Dataset(arrays)
    return dataset.assign_coords(
        {dim: coords.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
    )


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
