"""How `resume=` knows that a fit is of the model, options and events that it is given.

A fingerprint holds numbers that the program itself gives, so it survives a change of machine, of
JAX or of the engine, and any rewriting of the program that leaves the model as it was.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from contim_ppl.fit import Fit
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.inference.tracing.program import event_differences
from contim_ppl.support.arrays import Array

Sites = dict[str, Array]


def fingerprint(plan: Plan, points: list[Sites]) -> dict[str, dict[str, np.ndarray]]:
    """Checksums of the options; and at some draws, of the rate and of each site's density."""
    model: dict[str, list[float]] = {}
    for point in points:
        for what, number in _model_numbers(plan, point):
            model.setdefault(what, []).append(number)
    options = {name: _option_numbers(value) for name, value in plan.program.options.items()}
    return {"options": options, "model": {what: np.array(own) for what, own in model.items()}}


def differences(fit: Fit, plan: Plan, points: list[Sites]) -> Iterator[str]:
    """What a fit has otherwise than a program, given its chains' last draws."""
    if fields := event_differences(fit.events, plan.program.events):
        yield f"the events ({', '.join(fields)})"
    if fit.fingerprint is not None:
        before, now = fit.fingerprint, fingerprint(plan, points)
        # An option that only one of them spells out may be the default. If not, the model shows it.
        for name in sorted(before["options"].keys() & now["options"]):
            if _differ(before["options"][name], now["options"][name]):
                yield f"the option {name}"
        for what in sorted(before["model"].keys() | now["model"]):
            if _differ(before["model"].get(what, ()), now["model"].get(what, ())):
                yield what
    rate = plan.graph.rate(points[0]).continued()
    if (rate.specs, rate.rhythm_clock) != (fit.rates.specs, fit.rates.rhythm_clock):
        yield "the terms or their clocks"


def _model_numbers(plan: Plan, point: Sites) -> Iterator[tuple[str, float]]:
    rate = plan.graph.rate(point)
    parts = {"the rhythm": rate.rhythm, "the labels": rate.label_probs}
    for spec, factors in zip(rate.specs, rate.factors, strict=True):
        parts |= {f"the {s} of term {spec.name!r}": x for s, x in factors._asdict().items()}
    for what, array in parts.items():
        if array is not None:
            yield what, _checksum(np.log(np.maximum(array, 1e-300)))
    for name, log_density in plan.graph.log_densities(point).items():
        yield f"the density of site {name!r}", log_density


def _option_numbers(option: Any) -> np.ndarray:
    """A number for each array or text in an option. Other objects show only in the model."""
    numbers = []
    for leaf in jax.tree.leaves(option):
        if isinstance(leaf, str | int | float) or hasattr(leaf, "__array__"):
            array = np.asarray(leaf)
            is_numeric = array.dtype.kind in "biuf"
            numbers.append(
                _checksum(array) if is_numeric else zlib.crc32(str(array.tolist()).encode())
            )
    return np.array(numbers, float)


def _checksum(array: np.ndarray) -> float:
    """A sum in which every place has another weight, and which rounding barely moves."""
    return float(np.nan_to_num(array.ravel(), posinf=0, neginf=0) @ np.cos(np.arange(array.size)))


def _differ(first: Array, second: Array) -> bool:
    is_alike = np.shape(first) == np.shape(second)
    return not (is_alike and np.allclose(first, second, 1e-10, 1e-7, equal_nan=True))
