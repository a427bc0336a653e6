"""Corrects kernels for two things that a program may lack, before triggering is read off them.

With no rhythm in the program, short lags stand in for office hours. With a kernel that ends early,
they stand in for lasting ties, and no longer lag shows it. So the mean rate is cut into bands of
lag, and their multipliers are fitted by maximum likelihood with the rhythm and the longer lags
added. If that fits the events clearly better, each band is rescaled to what it then explains.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from contim_ppl.building.clocks import Clock
from contim_ppl.building.rate import Rate
from contim_ppl.building.risk import RiskSet
from contim_ppl.likelihood.periods import repeating_rhythm
from contim_ppl.likelihood.prediction import with_new_nodes
from contim_ppl.results.band_regression import BandRegression
from contim_ppl.results.derived import LagExposure, lag_exposures
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arrays import numerics

_CLEARLY_BETTER = 10.0  # nats
_SHORT_BANDS = 3.0 ** np.arange(-5, 1)  # as shares of the horizon, or of a kernel that ends sooner


class KernelDraws(NamedTuple):
    """A term's offspring per unit of lag, shape (draws, K, cells), on its clock."""

    clock: Clock
    draws: np.ndarray
    exposure: LagExposure

    @property
    def offspring(self) -> np.ndarray:
        """Each cell's offspring per trigger."""
        return self.draws * np.diff(self.clock.edges)


@numerics()
def unconfounded(
    fit: Posterior, kernels: dict[int, KernelDraws], slow_lags: Sequence[float]
) -> dict[int, KernelDraws]:
    """The kernels as they would be with a rhythm, and if they went on to the last of `slow_lags`.

    Args:
        fit: The posterior.
        kernels: By the number of their term.
        slow_lags: The horizon, and the further edges of the bands that must be seen.
    """
    horizon, end = slow_lags[0], min(kernel.clock.span for kernel in kernels.values())
    bands = np.union1d(_SHORT_BANDS * min(horizon, end), slow_lags)
    bands = np.union1d(bands, [3 * end] if 4 * end < horizon else [])
    own = _extended(fit.average_rate, bands)
    # Realizations of streams are laid end to end, and must stay out of the longer kernels' reach.
    longer = dataclasses.replace(fit, rates=own)
    rhythm = None if own.rhythm_clock else repeating_rhythm(longer.as_edges(fit.events))
    if rhythm is None and end >= slow_lags[-1]:
        return kernels
    risk = RiskSet(longer.ordered(fit.events).events)
    own = with_new_nodes(own, risk)
    clocks = {term: s.clock for term, s in enumerate(own.specs) if s.relation and s.clock}
    parts, factors = [np.zeros(1, int)] * len(own.specs), list(own.factors)
    for term, clock in clocks.items():
        parts[term] = np.searchsorted(bands, clock.edges[:-1], "right") + 1
        curve = _carried_on(factors[term].curve, clock, kernels[term].clock.size)
        curve = _without_ripples(curve, clock, parts[term]) if rhythm else curve
        factors[term] = factors[term]._replace(curve=curve)
    rival = Rate(own.specs, tuple(factors), *(rhythm or (own.rhythm_clock, own.rhythm)))
    regression = BandRegression(rival, risk, fit.ordered_labels, parts)
    refit = regression.fitted(rival)
    if refit.log_likelihood - regression.fitted(own).log_likelihood < _CLEARLY_BETTER:
        return kernels
    met = lag_exposures(regression.exposures, rival.draw(None))
    whole = {n: KernelDraws(clock, kernels[n].draws, met[n]) for n, clock in clocks.items()}
    return {n: _rescaled(kernel, refit.events[n], parts[n], horizon) for n, kernel in whole.items()}


def _rescaled(
    kernel: KernelDraws, events: np.ndarray, band: np.ndarray, horizon: float
) -> KernelDraws:
    """The kernel on its whole clock, with each band explaining as many events as in `events`."""
    clock, time, same_band = kernel.clock, kernel.exposure.time, band[:, None] == band
    draws = np.pad(kernel.draws, [(0, 0), (0, 0), (0, clock.size - kernel.draws.shape[2])])
    mean = draws.mean(axis=0)
    ratio = events.sum(axis=0) @ same_band / ((mean.sum(axis=0) * time) @ same_band + 1e-9)
    # Past the horizon only the level matters, so the kernel takes the regression's shape.
    slow = events / np.maximum(time, 1e-300) + (draws - mean) * np.minimum(ratio, 1)
    draws = np.where(clock.edges[:-1] < horizon, draws * ratio, np.maximum(slow, 0))
    return kernel._replace(draws=draws)


def _extended(rate: Rate, bands: np.ndarray) -> Rate:
    """The same rate, with cells of height zero for the bands that lie past a kernel's end."""
    for term, spec in enumerate(rate.specs):
        if spec.relation and (clock := spec.clock):
            later = bands[bands > 1.1 * clock.span].tolist()
            curve = np.pad(rate.factors[term].curve, [(0, 0), (0, len(later))])
            rate = rate.recut(term, (*clock.cuts, *later), curve)
    return rate


def _carried_on(curve: np.ndarray, clock: Clock, cells: int) -> np.ndarray:
    """The curve with its mass laid once more over the cells after the first so many."""
    later = curve.sum(axis=1, keepdims=True) * np.diff(clock.edges)[cells:] / clock.span
    return np.hstack([curve[:, :cells], later])


def _without_ripples(curve: np.ndarray, clock: Clock, band: np.ndarray) -> np.ndarray:
    """The curve flat within each band but the outer two, since its ripples mimic the rhythm."""
    widths, same_band = np.diff(clock.edges), band[:, None] == band
    flat = (curve @ same_band) * widths / (widths @ same_band)
    return np.where((band > band.min()) & (band < band.max()), flat, curve)
