"""Splits each kernel into what an event triggers and what lasts.

A pair whose rate is high for weeks is, in law, a pair whose events raise its rate for weeks. So a
kernel's long lags hold lasting ties and drifting activity, and so does a like amount at its short
lags. *Triggering* is what a kernel has, within the horizon, above that slow level.
"""

import dataclasses
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from contim_ppl.building.risk import RiskSet
from contim_ppl.likelihood.compensator import expected_events
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.results.confounding import KernelDraws, unconfounded
from contim_ppl.results.derived import curve_name, draws_of, lag_exposures, with_chains
from contim_ppl.results.posterior import Posterior

AnyFit = TypeVar("AnyFit", bound=Posterior)

_FEWEST_TICKS = 10  # with fewer, the next tick is needed to show the slow level
_FEWEST_CELLS = 10  # with no more past the horizon, none can be spared
_MOST_OFFSPRING = 0.75  # past it, cascades outlast a kernel over fourfold, as lasting ties do
_BANDS = np.array([1, 3, 9])  # the slow level is read off the lags between these many horizons h
_DECAYS = np.linspace(-0.7, 0.7, 29)  # per horizon; what decays faster is the tail of triggering
_RECORDED = 0.01  # of the triggers; at a lag that fewer were followed for, a kernel is all prior
_THRESHOLDS = 3, 6  # standard deviations at which an excess starts to count, and counts in full
_TINY = 1e-300


def split_kernels(fit: AnyFit, horizon: float | None = None) -> AnyFit:
    """The fit with its variables of triggering worked out, at this horizon or the default one."""
    specs = fit.rates.specs
    whole = fit.derived.isel(term=slice(len(specs)))
    if not any(spec.relation for spec in specs):
        return dataclasses.replace(fit, derived=whole.assign(share=whole["whole_share"]))
    risk = RiskSet(fit.ordered(fit.events).events)
    rows = Exposures(specs, risk, fit.rates.rhythm_clock)
    exposures = lag_exposures(rows, fit.rates)
    kernels = {
        term: KernelDraws(
            spec.clock, draws_of(fit, f"{curve_name(spec)}_by_component"), exposures[term]
        )
        for term, spec in enumerate(specs)
        if spec.relation and spec.clock
    }
    horizon = horizon or _default_horizon(list(kernels.values()), *_horizon_range(fit, risk))
    corrected = unconfounded(fit, kernels, (horizon * _BANDS).tolist())
    excess = [_excess(corrected[n], horizon)[..., : own.clock.size] for n, own in kernels.items()]
    parts = {
        term: np.minimum(own / np.maximum(kernel.offspring, _TINY), 1)
        for (term, kernel), own in zip(kernels.items(), _netted(_thresholded(excess)), strict=True)
    }
    derived = _with_variables(fit, whole, kernels, parts)
    means = {term: _mean_part(kernels[term], part) for term, part in parts.items()}
    if mode := fit.mean_rate:  # attribution reads the mode, which is not quite the draws' mean
        labels = fit.ordered_labels if mode.labelled_reply is not None else None
        cells = expected_events(rows.under(mode.rhythm), mode, labels)
        total, shares = sum(map(np.sum, cells)), derived["share"].to_numpy().mean(axis=(0, 1))
        for term, part in means.items():
            ratio = shares[term] * total / max(np.sum(part * cells[term]), _TINY)
            means[term] = np.minimum(part * min(ratio, 2), 1)
    triggering = tuple(map(means.get, range(len(specs))))
    return dataclasses.replace(fit, derived=derived, horizon=float(horizon), triggering=triggering)


def _horizon_range(fit: Posterior, risk: RiskSet) -> tuple[float, float]:
    """From a hundredth of the recorded time to four, as far as realizations and clocks allow."""
    longest, tick = float(np.max(fit.events.t_end - fit.events.t_start)), fit.rates.tick
    clocks = [spec.clock for spec in fit.rates.specs if spec.relation and spec.clock]
    shortest = 1.5 * tick if 0 < _FEWEST_TICKS * tick < longest else min(c.cuts[1] for c in clocks)
    usual = min(risk.duration / 100, longest / 40)
    return max(usual, shortest), max(4 * usual, shortest)


def _default_horizon(kernels: list[KernelDraws], shortest: float, longest: float) -> float:
    """The shortest horizon; or a longer one, if the kernels die away there."""

    def within(lags: np.ndarray) -> Any:
        running = (np.cumsum(own.offspring.mean(axis=0).sum(axis=0)) for own in kernels)
        pairs = zip(kernels, running, strict=True)
        return sum(np.interp(lags, own.clock.edges, np.append(0, sums)) for own, sums in pairs)

    choices = np.minimum(shortest * np.array([1, 2, 4]), longest)
    octave = within(2 * choices) - within(choices)
    has_died = (octave < octave[0] / 2) & (within(choices) < _MOST_OFFSPRING)
    return float(choices[np.where(has_died, octave, np.inf).argmin()])


def _excess(kernel: KernelDraws, horizon: float) -> np.ndarray:
    """Each cell's offspring within the horizon, less those of the slow level. It has signs."""
    edges, (time, rhythm) = kernel.clock.edges, kernel.exposure
    # The rhythm favours some lags, and does so for lasting and triggered events alike.
    is_recorded = time / np.diff(edges) > _RECORDED * time[0] / edges[1]
    is_slow = is_recorded & (edges[:-1] >= horizon)
    if edges[1] >= horizon and not kernel.clock.tick and is_slow.sum() > _FEWEST_CELLS:
        is_slow[1] = False  # a smooth curve spills the first cell's triggering into it
    seen = np.diff(edges) * rhythm * is_slow
    before, lengths = np.cumsum(seen) - seen, horizon * np.diff(_BANDS)
    is_near = before < lengths[0]
    is_far = ~is_near & (before < before[~is_near].min(initial=np.inf) + lengths[1])

    def mean(values: np.ndarray, cells: np.ndarray) -> Any:
        return values @ (seen * cells)[:, None] / max(seen @ cells, _TINY) + _TINY

    heights, lags = kernel.draws / rhythm, np.minimum(kernel.clock.centres / horizon, 100)
    exponentials, whole = np.exp(-np.outer(_DECAYS, lags)), heights.sum(axis=1, keepdims=True)

    def decay_between(early: np.ndarray, late: np.ndarray) -> np.ndarray:
        """The rate of the exponential whose means on two bands are in the term's ratio."""
        falls, fall = (
            np.log(mean(x, early)) - np.log(mean(x, late)) for x in (exponentials, whole)
        )
        return np.interp(fall, falls[:, 0], _DECAYS) if seen @ late else 0 * fall

    # Alone, the wide bands overshoot a kernel with a flat top and the narrow ones are noisy.
    decay, is_nearest = decay_between(is_near, is_far), before < lengths[0] / 2
    # A lone cell next to the horizon has some of the triggering smoothed into it.
    if np.count_nonzero(seen * is_nearest) > 1 and seen @ (is_near & ~is_nearest):
        decay = (decay + decay_between(is_nearest, is_near & ~is_nearest)) / 2
    within = np.minimum(edges, horizon)
    inwards = np.exp(-decay * (within[1:] + within[:-1]) / (2 * horizon))
    level = mean(heights, is_near) * inwards / mean(np.exp(-decay * lags), is_near)
    level = level * (seen @ is_near > 0)
    return (kernel.draws - level * rhythm) * np.diff(within) * is_recorded


def _thresholded(excess: list[np.ndarray]) -> list[np.ndarray]:
    """Firm thresholding of each term's mean excess, but the largest. The spread stays.

    A kernel's prior has as much mass in a short cell as in a long one. So a term that the events
    say little about shows an excess of about two standard deviations, and many terms add up.
    """
    nets = np.array([own.sum(axis=(1, 2)) for own in excess])
    scores = np.abs(nets.mean(axis=1)) / np.maximum(nets.std(axis=1), 1e-12)
    removed = np.interp(scores, _THRESHOLDS, [1, 0])
    removed[nets.mean(axis=1).argmax()] = 0
    return [own - share * own.mean(axis=0) for own, share in zip(excess, removed, strict=True)]


def _netted(excess: list[np.ndarray]) -> list[np.ndarray]:
    """The positive parts, shrunk to the net excess of their component, their term and all terms.

    Cells, components and terms trade off in a posterior, so positive parts alone would add noise.
    """

    def shrinkage(net: np.ndarray, gross: np.ndarray) -> np.ndarray:
        return np.maximum(net, 0) / np.maximum(gross, _TINY)

    parts = [np.maximum(own, 0) for own in excess]
    for own, part in zip(excess, parts, strict=True):
        for axes in [(2,), (1, 2)]:
            part *= shrinkage(own.sum(axes, keepdims=True), part.sum(axes, keepdims=True))
    net, gross = (np.sum([x.sum(axis=(1, 2)) for x in each], axis=0) for each in (excess, parts))
    return [part * shrinkage(net, gross)[:, None, None] for part in parts]


def _mean_part(kernel: KernelDraws, part: np.ndarray) -> np.ndarray:
    """The part of the posterior-mean kernel that is triggering, shape (K, cells)."""
    return (kernel.draws * part).sum(axis=0) / np.maximum(kernel.draws.sum(axis=0), _TINY)


def _with_variables(
    fit: Posterior, whole: xr.Dataset, kernels: dict[int, KernelDraws], parts: dict[int, np.ndarray]
) -> xr.Dataset:
    """The derived variables, with those of triggering and a last term for all that is lasting."""
    specs, expected = fit.rates.specs, draws_of(fit, "expected_events")
    share, ratio = np.zeros((2, len(expected), len(specs) + 1))
    share[:, :-1] = draws_of(fit, "whole_share")[:, : len(specs)]
    variables: dict[str, tuple[tuple[Any, ...], np.ndarray]] = {}
    for name, own in whole.data_vars.variables.items():
        values = own.to_numpy().reshape(-1, *own.shape[2:])
        values = np.pad(values, [(0, 0), (0, 1)]) if "term" in own.dims else values
        variables[str(name)] = own.dims[2:], values
    for term, kernel in kernels.items():
        spec, triggering = specs[term], kernel.draws * parts[term]
        offspring = triggering @ np.diff(kernel.clock.edges)
        ratio[:, term] = offspring.sum(axis=1)
        triggered = np.minimum(
            triggering.sum(axis=1) @ kernel.exposure.time / expected, share[:, term]
        )
        share[:, -1] += share[:, term] - triggered
        share[:, term] = triggered
        variables[f"{spec.name}_triggering"] = whole[curve_name(spec)].dims[2:], triggering.sum(1)
        if spec.relation and spec.relation.by_sender:
            kept = offspring / np.maximum(kernel.offspring.sum(axis=2), _TINY)
            matrix = draws_of(fit, "whole_excitation") * kept[:, None]
            variables["excitation"] = ("stream", "source"), matrix
    variables |= {
        "share": (("term",), share),
        "branching_ratio": ((), ratio.sum(axis=1)),
        "branching_ratio_by_term": (("term",), ratio),
    }
    coords = {str(name): own.to_numpy() for name, own in whole.coords.variables.items()}
    coords["term"] = np.array([*coords["term"], fit.lasting_name])
    return with_chains(variables, coords, whole.sizes["chain"])
