"""The methods of a fit that forecast."""

from typing import Any

import numpy as np

from contim_ppl.distributions.simulation import MAX_EVENTS, Simulator
from contim_ppl.forecasting.cascades import Sampling
from contim_ppl.forecasting.forecast import Forecast, StreamForecast
from contim_ppl.forecasting.rates import ForecastRates
from contim_ppl.forecasting.window import ForecastWindow
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_counts, check_simulations

_CAP_OVER_USUAL, _LOWEST_CAP = 100, 100_000


class Forecasts(Posterior):
    """The methods of a fit that forecast."""

    def forecast(
        self,
        events: Any,
        start: Any,
        end: Any,
        *,
        num_samples: int | None = None,
        seed: int = 0,
        max_events: int | None = None,
        point_estimate: bool = False,
        realization: Any = None,
    ) -> Any:
        """Forecast the window (start, end] from the events up to `start`.

        Args:
            events: The history, which may reach past training. Events after `start` are not read.
            start: A time, as the events tell it. So is `end`.
            num_samples: Draws of the future. By default 1,000, or down to 40 for a busy window.
            seed: Decides the draws.
            max_events: A draw is stopped past this many events. By default that is ten times the
                usual count of such a window, at least 5,000, and a runaway conversation is also
                stopped once it takes a node past its own record. Giving a number turns that off.
            point_estimate: Use the mean parameters in every draw. That is several times quicker
                and as good for ranking pairs, but the intervals are too narrow.
            realization: Which one to continue, for streams that have several.

        Returns:
            A `Forecast`, or for streams a `StreamForecast`.
        """
        window = ForecastWindow.of(self, events, start, end, realization)
        _check_given(num_samples=num_samples, max_events=max_events)
        kind = Forecast if window.streams is None else StreamForecast
        return kind(self, window, Sampling(num_samples, seed, max_events, point_estimate))

    def simulate(
        self,
        events: Any = None,
        start: Any = None,
        end: Any = None,
        *,
        num_samples: int | None = None,
        seed: int = 0,
        max_events: int | None = None,
        realization: Any = None,
    ) -> Any:
        """Draw whole sets of events exactly, each from its own draw of the posterior.

        With `start` and `end` they continue the events up to `start`. With neither, they are
        replicates of the events' own window, given its history.

        Args:
            events: The training events by default.
            start: A time, as the events tell it. So is `end`.
            num_samples: Return a list of this many, instead of one.
            seed: Decides the draws.
            max_events: The cap on a draw. By default 100 times the count that the window would
                have at the pace of training, within 100,000 and 20 million.
            realization: Which one to continue, for streams that have several.

        Returns:
            `EdgeEvents` or `EventStreams`, with the earlier events as history.

        Raises:
            ExplosionError: If a draw passes `max_events`.
        """
        events = self.events if events is None else events
        if start is None and end is None and realization is None:
            window = ForecastWindow.replicating(self, events)
        elif start is None or end is None:
            raise ValueError("Give start and end to continue the events, or neither to replicate.")
        else:
            window = ForecastWindow.of(self, events, start, end, realization)
        _check_given(num_samples=num_samples, max_events=max_events)
        check_simulations(num_samples=num_samples or 1)
        risk, rng = window.simulated, np.random.default_rng(seed)
        rates, results = ForecastRates(self, window), []
        usual = _CAP_OVER_USUAL * rates.count_at_training_pace
        cap = max_events or int(np.clip(usual, _LOWEST_CAP, MAX_EVENTS))
        for level in rates.levels(num_samples or 1, rng):
            rate = rates.at_level(rates.draw(int(rng.integers(self.num_rates))), level)
            labels = rates.history_labels(np.arange(len(risk.history)), rng)
            edges = Simulator(rate.keeping_ticks(), risk, rng, cap).run(labels).edges
            results.append(window.filled(edges, self.rates))
        return results if num_samples else results[0]


def _check_given(**counts: Any) -> None:
    check_counts(**{name: count for name, count in counts.items() if count is not None})
