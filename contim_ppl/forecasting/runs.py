"""Puts a forecast, or exact simulations, together from a fit and a window."""

import warnings
from typing import Any

import numpy as np

from contim_ppl.distributions.simulation import MAX_EVENTS, Simulator
from contim_ppl.forecasting.cascades import Futures
from contim_ppl.forecasting.forecast import Forecast, StreamForecast
from contim_ppl.forecasting.rates import ForecastRates
from contim_ppl.forecasting.window import ForecastWindow
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_counts, check_simulations

_MOST_CAPPED = 0.05  # of the draws; beyond it, the 90% interval's upper end is the cap
_MOST_RUNAWAY = 0.5  # of the simulated events; beyond it, the brake decides the count
_CAP_OVER_USUAL, _LOWEST_CAP = 100, 100_000


class ExplosionWarning(UserWarning):
    """So much of a forecast ran away that its counts reflect where it was stopped."""


def forecast(
    fit: Posterior,
    window: ForecastWindow,
    num_samples: int | None,
    seed: int,
    max_events: int | None,
    point_estimate: bool,
) -> Forecast | StreamForecast:
    """See `Fit.forecast`."""
    _check_given(num_samples=num_samples, max_events=max_events)
    rates, rng = ForecastRates(fit, window), np.random.default_rng(seed)
    futures = Futures(rates, window.t_start, rng, num_samples, max_events, point_estimate)
    if futures.capped.mean() > _MOST_CAPPED or futures.runaway_share > _MOST_RUNAWAY:
        warnings.warn(
            f"The model explodes in this window: {futures.stopped.mean():.0%} of the draws were "
            f"cut short, and {futures.capped.mean():.0%} reached the cap of {futures.max_events:,} "
            "events. The counts reflect that as much as the model. Shorten the "
            "window, or give a higher max_events to see what the model does unchecked.",
            ExplosionWarning,
            stacklevel=3,
        )
    return (Forecast if window.streams is None else StreamForecast)(window, rates, futures)


def simulate(
    fit: Posterior,
    window: ForecastWindow,
    num_samples: int | None,
    seed: int,
    max_events: int | None,
) -> Any:
    """See `Fit.simulate`."""
    _check_given(num_samples=num_samples, max_events=max_events)
    check_simulations(num_samples=num_samples or 1)
    risk, rng = window.simulated, np.random.default_rng(seed)
    rates, results = ForecastRates(fit, window), []
    usual = _CAP_OVER_USUAL * rates.count_at_training_pace
    cap = max_events or int(np.clip(usual, _LOWEST_CAP, MAX_EVENTS))
    for level in rates.levels(num_samples or 1, rng):
        rate = rates.at_level(rates.draw(int(rng.integers(fit.num_rates))), level)
        labels = rates.history_labels(np.arange(len(risk.history)), rng)
        edges = Simulator(rate.keeping_ticks(), risk, rng, cap).run(labels).edges
        results.append(window.filled(edges, fit.rates))
    return results if num_samples else results[0]


def _check_given(**counts: Any) -> None:
    check_counts(**{name: count for name, count in counts.items() if count is not None})
