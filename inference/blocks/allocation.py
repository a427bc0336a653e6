"""Allocates events to their causes, and for the clustered models updates their labels too."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import digamma, gammaln

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, Slots
from contim_ppl.inference.blocks.factor_map import FactorMap
from contim_ppl.inference.blocks.state import SMALLEST, LabelState, State
from contim_ppl.likelihood.event_pass import EventPass, heights
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.support.arrays import Array

Rng = np.random.Generator | None


class Allocation(NamedTuple):
    """The state with any labels updated, the events' part of the ELBO, and each term's counts."""

    state: State
    log_sum: float
    counts: list[Factors]


class Allocator:
    """For a model without labels: one pass, and no sites of its own."""

    def __init__(self, factor_map: FactorMap, risk: RiskSet) -> None:
        points = Edges.of(risk.events).at(risk.scored)
        self._pass = EventPass(factor_map.specs, risk, points, may_shard=True)
        self.spans_processes = self._pass.spans_processes

    def init(self, values: dict[str, Array]) -> LabelState | None:
        """The labels' state at these values of the sites."""
        return None

    def allocate(self, state: State, rate: Rate, rng: Rng = None) -> Allocation:
        """Allocate in expectation, or with an `rng` at random."""
        return Allocation(state, *self._pass.allocate(rate.factors, rng)[:2])

    def update(self, state: State, rng: Rng = None) -> State:
        """Update the labels' probabilities, or with an `rng` draw them."""
        return state

    def geometric_probs(self, state: State) -> Array:
        """The geometric mean of the labels' probabilities."""
        return None

    def bound(self, state: State) -> float:
        """Minus their divergence from their prior."""
        return 0.0


class _Direction:
    """The events from a lower to a higher node, or the others. Their parents are all the others."""

    def __init__(self, factor_map: FactorMap, risk: RiskSet, rows: np.ndarray) -> None:
        rate = Rate(factor_map.specs, ())
        self.rows, self.is_scored = rows, np.isin(rows, risk.scored)
        points = Edges.of(risk.events).at(rows[self.is_scored])
        spec = factor_map.specs[rate.labelled_reply or 0]
        assert spec.clock is not None
        self.event_pass = EventPass(rate.unlabelled(factor_map.specs), risk, points)
        self.parents = LabelledParents(spec, risk.events, points)
        self.source = rate.label_source(self.event_pass.slices)
        self._shape = len(risk.events.t), spec.clock.size
        self._by_cell = np.searchsorted(self.parents.cell, np.arange(spec.clock.size + 1))

    def matrix(self, children: np.ndarray) -> sparse.csc_array:
        """This direction's replies by parent and lag cell."""
        return sparse.csc_array((children, self.parents.parent, self._by_cell), shape=self._shape)


class LabelAllocator(Allocator):
    """Updates each event's cause and label jointly, one direction at a time.

    Given the other direction, a direction's events are independent, so each half is exact.
    """

    spans_processes = False

    def __init__(self, factor_map: FactorMap, risk: RiskSet) -> None:
        self._factor_map, self._site = factor_map, factor_map.plan.label_probs
        self._term = Rate(factor_map.specs, ()).labelled_reply or 0
        self._shape = len(risk.events.t), factor_map.specs[self._term].components
        rising = risk.events.source < risk.events.target
        halves = map(np.flatnonzero, (rising, ~rising))
        self._directions = [_Direction(factor_map, risk, rows) for rows in halves]

    def init(self, values: dict[str, Array]) -> LabelState:
        children = tuple(np.zeros(len(way.parents.cell)) for way in self._directions)
        probs = values[self._site] if self._site else self._factor_map.label_prior
        return LabelState(np.full(self._shape, 1 / self._shape[1]), children, probs)

    def allocate(self, state: State, rate: Rate, rng: Rng = None) -> Allocation:
        term, ways, old = self._term, self._directions, _labels_of(state)
        kernels = heights(rate.specs[term], rate.factors[term])
        log_kernels, cost = np.log(np.maximum(kernels, 1e-300)).T, state.terms[term].load()
        labels, children, bound = old.labels.copy(), list(old.children), 0.0
        results = []
        for own, way in enumerate(ways):
            replies = (ways[1 - own].matrix(children[1 - own]) @ log_kernels)[way.rows]
            before = labels[way.rows]
            log_sum, labels[way.rows], children[own], *counts = self._half(
                way, rate, kernels, labels, replies - cost[way.rows], rng
            )
            # The halves' normalisers count each reply twice, once with a label that then changed.
            bound += log_sum - np.vdot(before if own else labels[way.rows], replies)
            results.append(counts)
        drawn = results[0][1] + results[1][1]
        new = old._replace(labels=labels, children=tuple(children), counts=drawn)
        counts = [
            Slots(*(None if a is None else a + b for a, b in zip(*both, strict=True)))
            for both in zip(results[0][0], results[1][0], strict=True)
        ]
        replies = ways[0].matrix(children[0]) + ways[1].matrix(children[1])
        cells = labels.T @ replies
        counts.insert(term, Slots(cells.sum(axis=1), None, None, None, cells))
        state = state._replace(labels=new).with_terms()
        return Allocation(state, bound + np.vdot(labels, cost), counts)

    def update(self, state: State, rng: Rng = None) -> State:
        if self._site is None:
            return state
        own = _labels_of(state)
        concentration = self._factor_map.label_prior + own.counts
        probs = concentration / concentration.sum() if rng is None else rng.dirichlet(concentration)
        own = own._replace(probs=np.maximum(probs, SMALLEST), concentration=concentration)
        return state._replace(labels=own)

    def geometric_probs(self, state: State) -> Array:
        own = _labels_of(state)
        return np.exp(_mean_log(own.concentration)) if self._site else own.probs

    def bound(self, state: State) -> float:
        if self._site is None:
            return 0.0
        prior, own = self._factor_map.label_prior, _labels_of(state).concentration
        normalisers = [gammaln(x.sum()) - gammaln(x).sum() for x in (prior, own)]
        return float(normalisers[0] - normalisers[1] + (prior - own) @ _mean_log(own))

    def _half(
        self, way: _Direction, rate: Rate, kernels: Array, labels: Array, log_tilt: Array, rng: Rng
    ) -> tuple[Any, ...]:
        """Log normaliser, labels, children, the pass's counts, and the labels drawn from `probs`.

        `log_tilt` is what each label of an event means for its replies and their absence.
        """
        top, scored = log_tilt.max(axis=1, keepdims=True), way.is_scored
        tilt = np.exp(log_tilt - top)
        untied = tilt @ rate.label_probs  # the weight of a cause that does not decide the label
        weights, totals = way.parents.run_totals(labels, kernels, geometric=True)
        reply_rate = way.parents.rates(totals)
        boost = np.repeat(untied[scored, None], way.event_pass.slices[-1].stop, axis=1)
        boost[:, way.source] = tilt[scored]
        log_sum, counts, shares = way.event_pass.allocate(
            rate.unlabelled(rate.factors), rng, (boost, reply_rate * untied[scored])
        )
        tied = np.zeros_like(tilt)
        tied[scored] = shares[:, way.source]
        drawn = tilt * rate.label_probs / untied[:, None]
        if rng is None:
            per_rate = shares[:, -1] / np.maximum(reply_rate, 1e-300)
            children = way.parents.expected_children(weights, per_rate)
        else:
            children = way.parents.drawn_children(weights, totals, shares[:, -1] > 0, rng)
            label = (drawn.cumsum(axis=1)[:, :-1] < rng.random((len(drawn), 1))).sum(axis=1)
            drawn = np.eye(tilt.shape[1])[label]
        drawn *= np.maximum(1 - tied @ np.ones(tied.shape[1]), 0)[:, None]
        log_sum += top.sum() + np.log(untied[~scored]).sum()
        return log_sum, tied + drawn, children, counts, drawn.sum(axis=0)


def _labels_of(state: State) -> LabelState:
    assert state.labels is not None
    return state.labels


def _mean_log(concentration: np.ndarray) -> np.ndarray:
    return digamma(concentration) - digamma(concentration.sum())
