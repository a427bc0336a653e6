"""What `Fit.forecast` returns."""

import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from contim_ppl.building.relations import PAIR, Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.names import name_index
from contim_ppl.forecasting.cascades import Futures, Sampling
from contim_ppl.forecasting.pairs import PairForecast, pair_forecast
from contim_ppl.forecasting.rates import ForecastRates
from contim_ppl.forecasting.window import ForecastWindow
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_counts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CAPPED = 0.05  # of the draws; beyond it, the 90% interval's upper end is the cap
_MOST_RUNAWAY = 0.5  # of the simulated events; beyond it, the brake decides the count


class ExplosionWarning(UserWarning):
    """So much of a forecast ran away that its counts reflect where it was stopped."""


class CountForecast:
    """Draws of the number of events in a window.

    Attributes:
        start: The window is (start, end], as the user tells time.
        total: Draws of the count, shape (draws,).
        times: Even times from `start` to `end`.
        cumulative: Each draw's count up to those times, shape (draws, times).
        exploded: Which draws had a runaway that was cut short. See `Fit.forecast`.
        max_events: The cap on a draw.
    """

    def __init__(self, fit: Posterior, window: ForecastWindow, sampling: Sampling) -> None:
        self._window, self._rates = window, ForecastRates(fit, window)
        self._futures = futures = Futures(self._rates, window.t_start, sampling)
        if futures.capped.mean() > _MOST_CAPPED or futures.runaway_share > _MOST_RUNAWAY:
            warnings.warn(
                f"The model explodes in this window: {futures.stopped.mean():.0%} of the draws "
                f"were cut short, and {futures.capped.mean():.0%} reached the cap of "
                f"{futures.max_events:,} events. The counts reflect that as much as the model. "
                "Shorten the window, or give a higher max_events to see what the model does "
                "unchecked.",
                ExplosionWarning,
                stacklevel=3,
            )
        decode = window.events.timeline.decode
        self.start, self.end = decode(window.t_start), decode(window.events.t_end)
        self.times, self.cumulative = decode(futures.times), futures.cumulative
        self.total = futures.cumulative[:, -1].copy()
        self.exploded, self.max_events = futures.stopped, futures.max_events

    def __repr__(self) -> str:
        low, high = self.interval()
        stopped = f"; {self.exploded.sum()} cut short" if self.exploded.any() else ""
        return (
            f"<{type(self).__name__} from {self.start} to {self.end}: {np.median(self.total):,.0f} "
            f"events, 90% interval {low:,} to {high:,}, from {len(self.total):,} draws{stopped}>"
        )

    def interval(self, prob: float = 0.9) -> tuple[int, int]:
        """The central interval that holds the total with this probability, ends included."""
        if not 0 < prob < 1:
            raise ValueError(f"prob={prob!r} must be between 0 and 1, such as 0.9.")
        low, high = np.quantile(self.total, [0.5 - prob / 2, 0.5 + prob / 2], method="inverted_cdf")
        return int(low), int(high)

    def plot(self, ax: "Axes | None" = None, *, observed: Any = None) -> "Axes":
        """Draw the fan of cumulative counts: the median, with 50% and 90% bands.

        Args:
            ax: Axes to draw on; by default new ones.
            observed: Events whose actual count is drawn too, as far as their record goes. Of
                streams, the forecast's realization.
        """
        from contim_ppl.inspection.check_plots import plot_fan

        window = self._window
        seen = None if observed is None else window.observed(self._rates.fit, observed)
        return plot_fan(self._futures.times, self.cumulative, window.events.timeline, seen, ax)

    @cached_property
    def _pairs(self) -> PairForecast:
        return pair_forecast(self._rates, self._futures, self._window.reported())


class Forecast(CountForecast):
    """The forecast of a network. It also has all that `CountForecast` lists."""

    def probability(self, sender: Any, receiver: Any) -> np.ndarray:
        """The probability of at least one event from sender to receiver. The labels broadcast."""
        return -np.expm1(-self._values("hazard", *self._indices(sender, receiver)))

    def expected(self, sender: Any, receiver: Any) -> np.ndarray:
        """The expected number of events from sender to receiver. The labels broadcast."""
        return self._values("expected", *self._indices(sender, receiver))

    def nodes(self) -> pd.DataFrame:
        """Each node's expected counts: columns sent and received, or events if undirected."""
        events, (sent, received) = self._window.events, self._pairs.expected.margins()
        columns = {"sent": sent, "received": received} if events.directed else {"events": sent}
        return pd.DataFrame(columns, index=pd.Index(events.nodes, name="node"))

    def top(self, n: int = 10, *, sender: Any = None, new: bool = False) -> pd.DataFrame:
        """The n likeliest pairs, with columns sender, receiver, probability and expected.

        Args:
            n: How many. There are fewer rows if fewer pairs can have an event.
            sender: Only this node's pairs.
            new: Only pairs with no event up to `start`. In a directed network, an event the other
                way round does not count.
        """
        check_counts(n=n)
        if np.ndim(sender):
            raise ValueError("sender= takes one node. Call top once for each.")
        events = self._window.events
        both_ways = events.directed or sender is not None

        def allowed(i: np.ndarray, j: np.ndarray) -> np.ndarray:
            is_allowed = self._everyone.can_meet(i, j) & (both_ways | (i < j))
            return is_allowed & ~self._has_met(i, j) if new else is_allowed

        if sender is None:
            i, j = self._pairs.hazard.largest(n, allowed)
        else:
            i, j = self._indices(sender, events.nodes)
            hazard = self._values("hazard", i, j) * allowed(i, j)
            best = np.argsort(-hazard, kind="stable")[: min(n, np.count_nonzero(hazard))]
            i, j = i[best], j[best]
        nodes = self._window.everyone.nodes
        probability = -np.expm1(-self._values("hazard", i, j))
        columns = {"sender": nodes[i], "receiver": nodes[j], "probability": probability}
        return pd.DataFrame(columns | {"expected": self._values("expected", i, j)})

    def _indices(self, sender: Any, receiver: Any) -> tuple[np.ndarray, ...]:
        i, j = map(self._window.everyone.node_index, (sender, receiver))
        try:
            return tuple(np.broadcast_arrays(i, j))
        except ValueError:
            raise ValueError(
                f"The senders' shape {i.shape} and the receivers' {j.shape} do not fit. Give equal "
                "lengths, or a column of senders and a row of receivers."
            ) from None

    def _values(self, table: str, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        shape, i, j = i.shape, i.ravel(), j.ravel()
        values, is_known = np.empty(len(i)), np.maximum(i, j) < self._window.events.num_nodes
        values[is_known] = getattr(self._pairs, table).at(i[is_known], j[is_known])
        if not is_known.all():
            values[~is_known] = getattr(self._all_pairs, table).at(i[~is_known], j[~is_known])
        return (values * self._everyone.can_meet(i, j)).reshape(shape)[()]

    def _has_met(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        key = i.astype(np.int64) * self._window.everyone.num_nodes + j
        return self._seen[np.searchsorted(self._seen, key)] == key

    @cached_property
    def _everyone(self) -> RiskSet:
        return self._window.reported(everyone=True)

    @cached_property
    def _seen(self) -> np.ndarray:
        """The sorted keys of the history's pairs, and then one above all keys."""
        events = self._window.everyone
        history = Edges.of(events).as_triggers(events.directed)
        return np.append(np.unique(history.key(PAIR, events.num_nodes)), events.num_nodes**2)

    @cached_property
    def _all_pairs(self) -> PairForecast:
        """The tables with the nodes that only later events reveal, made when first needed."""
        return pair_forecast(self._rates, self._futures, self._everyone)


class StreamForecast(CountForecast):
    """The forecast of event streams. It also has all that `CountForecast` lists."""

    def probability(self, stream: Any) -> np.ndarray:
        """The probability of at least one event in each of some streams."""
        return self.streams()["probability"].to_numpy()[self._index(stream)]

    def expected(self, stream: Any) -> np.ndarray:
        """The expected number of events in each of some streams."""
        return self.streams()["expected"].to_numpy()[self._index(stream)]

    def streams(self) -> pd.DataFrame:
        """Every stream's probability of an event, and its expected count."""
        stream = np.arange(len(self._streams))
        expected, hazard = (t.at(stream, np.full_like(stream, len(stream))) for t in self._pairs)
        columns = {"probability": -np.expm1(-hazard), "expected": expected}
        return pd.DataFrame(columns, index=pd.Index(self._streams, name="stream"))

    def top(self, n: int = 10) -> pd.DataFrame:
        """The n streams that are likeliest to have an event."""
        return self.streams().nlargest(n, ["probability", "expected"]).reset_index()

    @property
    def _streams(self) -> np.ndarray:
        assert self._window.streams is not None
        return self._window.streams.streams

    def _index(self, stream: Any) -> np.ndarray:
        return name_index(self._streams, stream, "stream")
