"""The rate that scores use on a coarse clock, which may see earlier ticks alone.

It lacks the lags within a tick, yet must expect the events that those cause. These follow their
parents, so each term and band of lags is raised by a factor that is fitted to the training events.
"""

import numpy as np

from contim_ppl.building.risk import RiskSet
from contim_ppl.likelihood.prediction import Prediction, with_new_nodes
from contim_ppl.results.band_regression import BandRegression
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arrays import numerics

_LAG_BANDS = np.array([1, 4, 16, 64, 256])  # in ticks
_PRIOR_EVENTS = 10.0


@numerics()
def scoring_multipliers(fit: Posterior) -> tuple[np.ndarray, ...]:
    """For each term, what its cells are multiplied by; nothing if the clock is fine."""
    if not (tick := fit.rates.tick):
        return ()
    risk, seen, parts = RiskSet(fit.in_ticks(fit.events)), [], []
    for term, spec in enumerate(fit.rates.specs):
        lags = spec.clock.edges[:-1] / tick if spec.relation and spec.clock else np.zeros(1)
        seen.append((lags > 0) | (not (spec.clock and spec.clock.tick)))
        parts.append(term * (len(_LAG_BANDS) + 1) + np.searchsorted(_LAG_BANDS, lags))
    rate = with_new_nodes(fit.average_rate, risk).reweighted(seen)
    labels = Prediction([rate], risk.events).labels
    refit = BandRegression(rate, risk, labels, parts).fitted(rate, _PRIOR_EVENTS)
    return tuple(map(np.multiply, refit.multipliers, seen))
