"""A fit's parameters as they stand at the start of a forecast."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property

import jax
import numpy as np

from contim_ppl.arrays import product
from contim_ppl.clocks import Clock
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.forecasting.level import Blocks, Level
from contim_ppl.likelihood.exposure import Exposures, TermExposure
from contim_ppl.posterior import Posterior
from contim_ppl.prediction import Prediction, with_new_nodes
from contim_ppl.rate import Rate
from contim_ppl.relations import Edges
from contim_ppl.risk import RiskSet
from contim_ppl.terms import Factors, Slots

_LATEST_EVENTS = 16_384  # what the level is read from; a fixed number is compiled once
_FEWEST_EVENTS = 12
_FEWEST_BLOCKS, _MOST_BLOCKS = 12, 128
_TINY = 1e-300


class Outlook:
    """Rates for a window, with the backgrounds that drift at the level of the latest events.

    A background drifts if it has a calendar curve and the window lies mostly after training.

    Args:
        fit: The posterior.
        average: Its mean rate; see `average_rate`.
        risk: The window to simulate, whose history is all that is read.
        t_start: Where the part of that window begins that the level is wanted for.

    Attributes:
        drifting: The terms that `levels` multiply.
        mean: The mean rate, at a level of one.
    """

    def __init__(self, fit: Posterior, average: Rate, risk: RiskSet, t_start: float) -> None:
        self.fit, self.risk, self._t_start, events = fit, risk, t_start, risk.events
        self._prediction = Prediction([average], events)
        self._fitted = self._prediction.member(0)
        can_filter = len(risk.history) >= _FEWEST_EVENTS and events.t[0] < events.t_start
        self.drifting = [
            term
            for term, spec in enumerate(average.specs)
            if can_filter
            and spec.clock
            and spec.clock.kind == "calendar"
            and spec.clock.cuts[-2] < (t_start + events.t_end) / 2
        ]
        self.mean = self._flattened(self._fitted)

    def draw(self, index: int) -> Rate:
        """One posterior draw. Its drifting total is the mean's, as `levels` holds that doubt."""
        rate = self._flattened(with_new_nodes(self.fit.rates.draw(index), self.risk))
        if not self.drifting:
            return rate
        ratio = self._drifting_total(self.mean) / max(self._drifting_total(rate), _TINY)
        return scaled(rate, self.drifting, ratio)

    def levels(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of what the drifting terms are multiplied by."""
        if not self.drifting:
            return np.ones(size)
        events, (edges, _) = self.risk.events, self._blocks
        lead, length = np.diff([events.t_start, self._t_start, events.t_end]) / np.diff(edges)[-1]
        return self._level.draw(size, lead, length, rng)

    @property
    def count_at_training_pace(self) -> float:
        """How many events the window would hold at the training events' mean rate."""
        train = self.fit.events
        duration = (
            RiskSet(train).duration
            if isinstance(train, EdgeEvents)
            else float(np.sum(train.t_end - train.t_start))
        )
        return len(train) * self.risk.duration / duration

    @cached_property
    def label_probs(self) -> np.ndarray | None:
        """The label probabilities of the history's events, for a clustered model."""
        if self.mean.labelled_reply is None:
            return None
        if not len(self.risk.history):
            return np.empty((0, len(self.mean.label_probs)))
        return self._prediction.labels[self.risk.history]

    def history_labels(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A draw of the labels of some of the history's events."""
        if self.label_probs is None:
            return np.zeros(len(rows), np.int64)
        below = np.cumsum(self.label_probs[rows], axis=1)[:, :-1]
        return (below < rng.random((len(rows), 1))).sum(axis=1)

    def _flattened(self, rate: Rate) -> Rate:
        """The rate with the drifting curves at their last value throughout."""
        factors = list(rate.factors)
        for term in self.drifting:
            curve = factors[term].curve
            flat = np.broadcast_to(curve[:, -1:], curve.shape)
            factors[term] = factors[term]._replace(curve=flat)
        return dataclasses.replace(rate, factors=tuple(factors))

    def _drifting_total(self, rate: Rate) -> float:
        terms = zip(self._exposures, self.drifting, strict=True)
        total = sum(exposure.expected(rate.factors[term]).sum() for exposure, term in terms)
        return float(total if rate.rhythm is None else total * rate.rhythm.mean())

    @cached_property
    def _exposures(self) -> list[TermExposure]:
        return Exposures([self.mean.specs[term] for term in self.drifting], self.risk).under(None)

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
        clock = Clock("calendar", tuple(edges.tolist()))
        specs = [dataclasses.replace(mean.specs[term], clock=clock) for term in self.drifting]
        past = RiskSet(events.replace(t_start=edges[0], t_end=edges[-1]))
        exposures = Exposures(specs, past, mean.rhythm_clock).under(mean.rhythm)
        rates = self._prediction.rates(points)
        expected, background = np.zeros(clock.size), np.zeros(len(points.t))
        for term, exposure in zip(self.drifting, exposures, strict=True):
            factors, own_clock = self._fitted.factors[term], mean.specs[term].clock
            assert own_clock is not None
            last = factors.curve[:, -1]
            expected += (factors.scale * last) @ exposure.of_cells(factors)
            fitted = factors.curve.T[own_clock.cell_at(points.t, events.timeline)]
            background += (rates[term] / np.maximum(fitted, _TINY)) @ last
        others = sum(r.sum(axis=1) for term, r in enumerate(rates) if term not in self.drifting)
        share = background / np.maximum(background + others, _TINY)
        inside = points.t > edges[0]
        block = clock.cell_at(points.t[inside], events.timeline)
        return Level.filtered(Blocks(expected, block, share[inside]))


def scaled(rate: Rate, terms: Iterable[int], by: float) -> Rate:
    """The rate with some terms multiplied by a number."""
    factors = list(rate.factors)
    for term in terms:
        factors[term] = factors[term]._replace(scale=factors[term].scale * by)
    return dataclasses.replace(rate, factors=tuple(factors))


def average_rate(fit: Posterior) -> Rate:
    """One rate that stands for the posterior mean.

    Draws trade a scale against weights and curves, so their plain means would not do. Here each
    factor's shape is averaged with the component's size as weight, which keeps all its margins.
    """
    if fit.mean_rate:
        return fit.mean_rate
    draws = fit.rates
    level = None if draws.rhythm is None else draws.rhythm.mean(axis=1, keepdims=True)
    rest = dataclasses.replace(
        draws, factors=(), rhythm=None if level is None else draws.rhythm / level
    )
    return dataclasses.replace(
        jax.tree.map(lambda array: array.mean(axis=0), rest),
        factors=tuple(_average_factors(factors, level) for factors in draws.factors),
    )


def _average_factors(draws: Factors, level: np.ndarray | None) -> Factors:
    indices = {"sender": "nk", "receiver": "nk", "pair": "ghk", "curve": "kc"}
    tables = {slot: getattr(draws, slot) for slot in indices if getattr(draws, slot) is not None}
    means = {
        slot: np.einsum(f"d{indices[slot]}->dk", table, dtype=float) * draws.scale.size / table.size
        for slot, table in tables.items()
    }
    size = np.maximum(product(draws.scale, level, *means.values()), _TINY)
    weight = size / size.sum(axis=0)
    shapes = {
        slot: np.einsum(
            f"d{indices[slot]},dk->{indices[slot]}", table, weight / np.maximum(means[slot], _TINY)
        )
        for slot, table in tables.items()
    }
    return Slots(size.mean(axis=0), *map(shapes.get, indices))
