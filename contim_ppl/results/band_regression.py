"""A Poisson regression of events on parts of a fitted rate, such as its kernels' bands of lag."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from contim_ppl.building.rate import Rate, in_batches
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.likelihood.compensator import expected_events
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.support.arrays import Array

_MOST_POINTS = 30_000


class Refit(NamedTuple):
    """For each term its cells' multipliers, and its expected events by component and cell."""

    multipliers: list[np.ndarray]
    events: list[np.ndarray]
    log_likelihood: float


class BandRegression:
    """Fits one multiplier to each part of a rate, on an even sample of the events.

    Args:
        like: A rate with the terms and clocks of those to come.
        risk: The events.
        labels: For a clustered model, their label probabilities.
        parts: For each term, the number of the part that each cell belongs to. A background has
            one number.
    """

    def __init__(
        self, like: Rate, risk: RiskSet, labels: Array, parts: Sequence[np.ndarray]
    ) -> None:
        rows = risk.scored[:: -(-len(risk.scored) // _MOST_POINTS)]
        self._points, self._sampled = Edges.of(risk.events).at(rows), len(rows) / len(risk.scored)
        self._rates, self._labels = PointRates(like, risk, self._points, labels), labels
        self._parts, self.exposures = parts, Exposures(like.specs, risk, like.rhythm_clock)

    def fitted(self, rate: Rate, prior_events: float = 0.0) -> Refit:
        """The most probable multipliers. Each is drawn to the common one by so many events."""
        expected = expected_events(self.exposures.under(rate.rhythm), rate, self._labels)
        size = max(own.max() for own in self._parts) + 1
        totals = np.zeros(size)
        for part, own in zip(self._parts, expected, strict=True):
            totals += np.bincount(np.broadcast_to(part, own.shape[1]), own.sum(axis=0), size)
        used = np.flatnonzero(totals > 0)
        parts = [rate.reweighted([own == number for own in self._parts]) for number in used]
        batches = in_batches(parts, self.exposures.risk)
        rates = np.hstack([self._rates.by_member(batch.factors) for batch in batches])
        rates *= rate.rhythm_at(self._points.t, self.exposures.risk.events.timeline)[:, None]
        common = len(rates) / self._sampled / totals.sum()
        # A Gamma prior on a multiplier adds to its part's count, and as much to its exposure.
        exposed = totals[used] * self._sampled + prior_events / common
        counts, log_likelihood = _mixture(rates / exposed, prior_events)
        multiplier = np.full(size, common)
        multiplier[used] = counts / exposed
        by_term = [multiplier[part] for part in self._parts]
        return Refit(by_term, list(map(np.multiply, expected, by_term)), log_likelihood)


def _mixture(densities: np.ndarray, prior_events: float) -> tuple[np.ndarray, float]:
    """By BFGS, the argmax and the max of Σ log(densities · n) + Σ (prior · log n − n)."""
    densities = densities[densities.sum(axis=1) > 0]
    size, parts = densities.shape

    # In the roots of the shares, the curvature is about even and there are no bounds.
    def loss(roots: np.ndarray) -> tuple[float, np.ndarray]:
        shares = roots**2 + 1e-300
        total = densities @ shares
        gain = np.log(total).sum() + prior_events * np.log(shares).sum()
        slope = (1 / total) @ densities + prior_events / shares
        return shares.sum() - gain / size, 2 * roots * (1 - slope / size)

    best = minimize(loss, np.full(parts, parts**-0.5), jac=True, method="BFGS", tol=1e-6)
    return size * best.x**2, -size * best.fun
