"""A fit's parameters as they stand at the start of a forecast."""

import dataclasses
from functools import cached_property

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.distributions.simulation import SimulatedEvents, draw_labels
from contim_ppl.forecasting.level import Level
from contim_ppl.forecasting.window import ForecastWindow
from contim_ppl.likelihood.compensator import Compensator
from contim_ppl.likelihood.exposure import Exposures, TermExposure
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.likelihood.prediction import Prediction, with_new_nodes
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arrays import Array

_LATEST_EVENTS = 16_384  # what the level is read from; a fixed number is compiled once
_FEWEST_EVENTS = 12
_FEWEST_BLOCKS, _MOST_BLOCKS = 12, 128
_TINY = 1e-300


class ForecastRates:
    """Rates for a window, with their slow causes at the level of the latest events.

    A background *drifts* if it has a calendar curve and the window lies mostly after training. If
    any does, the *slow* causes are those backgrounds and the lags that are longer than the window.
    A kernel's long lags stand in for who is in touch with whom, and rise and fall with the rest.

    Args:
        fit: The posterior.
        window: What to simulate. Its history is all that is read.
    """

    def __init__(self, fit: Posterior, window: ForecastWindow) -> None:
        risk, t_start, events = window.simulated, window.t_start, window.events
        self.fit, self.risk, self._t_start = fit, risk, t_start
        self._earlier = window.earlier
        average = self._in_step(fit.average_rate)
        self._prediction = Prediction([average], events)
        can_filter = len(risk.history) >= _FEWEST_EVENTS and events.t[0] < events.t_start
        middle = (t_start + events.t_end) / 2 if can_filter else -np.inf
        clocks = [(term, spec.clock) for term, spec in enumerate(average.specs) if spec.clock]
        self._drifting = [n for n, c in clocks if c.kind == "calendar" and c.cuts[-2] < middle]
        # For each term, whether it is slow; or for an excitation, which of its cells are.
        self._slow: list[Array] = [term in self._drifting for term in range(len(average.specs))]
        for term, spec in enumerate(average.specs):
            if self._drifting and spec.relation and spec.clock:
                self._slow[term] = spec.clock.edges[:-1] >= events.t_end - events.t_start

    @cached_property
    def mean(self) -> Rate:
        """The mean rate, at a level of one."""
        return self._flattened(self._prediction.member(0))

    def draw(self, index: int) -> Rate:
        """One posterior draw. Its drifting total is the mean's, as `levels` holds that doubt."""
        rate = self._flattened(with_new_nodes(self._in_step(self.fit.rates.draw(index)), self.risk))
        if not self._drifting:
            return rate
        ratio = self._drifting_total(self.mean) / max(self._drifting_total(rate), _TINY)
        for term in self._drifting:
            rate = rate.with_term(term, scale=rate.factors[term].scale * ratio)
        return rate

    def levels(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of what the slow causes are multiplied by."""
        if not self._drifting:
            return np.ones(size)
        events, (edges, _) = self.risk.events, self._blocks
        lead, length = np.diff([events.t_start, self._t_start, events.t_end]) / np.diff(edges)[-1]
        return self._level.draw(size, lead, length, rng)

    def at_level(self, rate: Rate, level: float) -> Rate:
        """The rate with its slow causes multiplied by a level."""
        return rate.reweighted([np.where(is_slow, level, 1) for is_slow in self._slow])

    def is_slow(self, events: SimulatedEvents) -> np.ndarray:
        """Which simulated events have a slow cause."""
        is_slow, lag = np.isin(events.term, self._drifting), events.t - events.parent_t
        for term, (spec, cells) in enumerate(zip(self.mean.specs, self._slow, strict=True)):
            if self._drifting and spec.relation and spec.clock:
                is_slow |= (events.term == term) & (lag > spec.clock.edges[np.sum(~cells)])
        return is_slow

    @property
    def count_at_training_pace(self) -> float:
        """How many events the window would hold at the training events' mean rate."""
        train = self.fit.events
        duration = RiskSet(train).duration if isinstance(train, EdgeEvents) else train.duration
        return len(train) * self.risk.duration / duration

    @cached_property
    def label_probs(self) -> np.ndarray | None:
        """The label probabilities of the history's events, for a clustered model."""
        if self.fit.rates.labelled_reply is None:
            return None
        if not len(self.risk.history):
            return np.empty((0, len(self.mean.label_probs)))
        return self._prediction.labels[self.risk.history]

    def history_labels(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """A draw of the labels of some of the history's events, for a clustered model."""
        return None if self.label_probs is None else draw_labels(self.label_probs[rows], rng)

    def _in_step(self, rate: Rate) -> Rate:
        """The rate with its rhythm moved as the history was, on a coarse clock."""
        if not self._earlier or (clock := rate.rhythm_clock) is None:
            return rate
        moved = dataclasses.replace(clock, cuts=tuple((clock.edges - self._earlier).tolist()))
        return dataclasses.replace(rate, rhythm_clock=moved)

    def _flattened(self, rate: Rate) -> Rate:
        """The rate with the drifting curves at their last value throughout."""
        for term in self._drifting:
            curve = rate.factors[term].curve
            rate = rate.with_term(term, curve=np.broadcast_to(curve[:, -1:], curve.shape))
        return rate

    def _drifting_total(self, rate: Rate) -> float:
        terms = zip(self._exposures, self._drifting, strict=True)
        total = sum(exposure.expected(rate.factors[term]).sum() for exposure, term in terms)
        return float(total if rate.rhythm is None else total * rate.rhythm.mean())

    @cached_property
    def _exposures(self) -> list[TermExposure]:
        return Exposures([self.mean.specs[term] for term in self._drifting], self.risk).under(None)

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, Edges]:
        """The edges of blocks about as long as the forecast, and the latest events."""
        events = self.risk.events
        points = Edges.of(events).at(self.risk.history[-_LATEST_EVENTS:])
        covered = events.t_start - points.t[0] or events.t_start - events.t[0]
        length = events.t_end - self._t_start
        width = float(np.clip(length, covered / _MOST_BLOCKS, covered / _FEWEST_BLOCKS))
        day = events.timeline.day
        if day and width > day:
            width = width // day * day  # or the daily cycle would pass for noise
        return events.t_start - width * np.arange(int(covered / width + 1e-9), -1, -1), points

    @cached_property
    def _level(self) -> Level:
        events, mean, (edges, points) = self.risk.events, self.mean, self._blocks
        labels, slow = self._prediction.labels, mean.reweighted(self._slow)
        past = RiskSet(events.replace(t_start=edges[0], t_end=edges[-1]))
        expected = Compensator(mean, past, labels).at(edges[1:], [slow]).steps
        points = points.at(points.t > edges[0])
        rates = PointRates(mean, self.risk, points, labels, self._prediction.tables).total
        share = rates(slow.factors) / np.maximum(rates(mean.factors), _TINY)
        return Level.filtered(expected, np.searchsorted(edges[1:-1], points.t), share)
