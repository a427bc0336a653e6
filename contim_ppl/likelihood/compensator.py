"""The rate of the whole network and its integral, exactly, at any times."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.risk import RiskSet
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.likelihood.overlap import Recording
from contim_ppl.support.arrays import Array, numerics

_TRIGGERS_AT_ONCE = 16_384


class Totals(NamedTuple):
    """The sum over all pairs at risk, at some sorted times.

    Attributes:
        steps: The rate's integral from the time before, or the window's start, to each time.
        level: The rate just before each time, without the rhythm.
    """

    steps: np.ndarray
    level: np.ndarray


class Compensator:
    """Without its rhythm, the total rate is a step function: this sums its jumps.

    A trigger makes one jump at each edge of a lag clock, so the work is events × cells.

    Args:
        like: A rate with the terms and the clocks of those to come.
        risk: The window, with the events that act as triggers.
        labels: For a clustered model, each event's label probabilities.
    """

    def __init__(self, like: Rate, risk: RiskSet, labels: Array) -> None:
        self._specs, self._risk, self._labels = like.specs, risk, labels
        self._exposures = Exposures(like.specs, risk, like.rhythm_clock)
        self._recording = Recording.of(risk, like.rhythm_clock)
        self._share = 1.0 if risk.events.directed else 0.5
        self._pairs, self._runs = self._exposures.pairs, list[_Run]()
        for term, spec in enumerate(like.specs):
            if spec.relation:
                self._add(term, self._exposures.overlap(term))

    def at(self, t: np.ndarray, members: Sequence[Rate]) -> Totals:
        """The totals at sorted times, for the mean of some members that share a rhythm."""
        events, rhythm = self._risk.events, members[0].rhythm
        jumps = _Jumps(np.append(events.t_start, t), self._recording, rhythm)
        for term, spec in enumerate(self._specs):
            if spec.relation is None:
                cuts, epochs, cells = self._stretches(spec.clock)
                level = self._loads([term], members)[cells, epochs]
                jumps.add(np.append(-np.inf, cuts[1:-1]), np.diff(level, prepend=0))
        for run in self._runs:
            tables = [
                (np.diff(self._loads(terms, members), axis=0, prepend=0, append=0), row)
                for terms, row in run.sources.values()
            ]
            edges = np.flatnonzero(np.any([table.any(axis=1) for table, _ in tables], axis=0))
            for start in range(0, len(run.t), _TRIGGERS_AT_ONCE):
                part = slice(start, start + _TRIGGERS_AT_ONCE)
                for cell in edges:
                    when = run.t[part] + run.edges[cell]
                    if self._risk.changes:
                        when = np.minimum(np.maximum(when, run.earliest[part]), run.latest[part])
                    jumps.add(when, sum(table[cell].take(row[part]) for table, row in tables))
        return jumps.totals()

    def _add(self, term: int, overlap: Any) -> None:
        """File a term, by its `LagOverlap`, under a run of triggers that others may share."""
        order = np.argsort(overlap.spans[:, 0], kind="stable")
        t, earliest, latest = np.ascontiguousarray(overlap.spans[order].T)
        run = _Run(overlap.edges, t, earliest, latest, {})
        same = (old for old in self._runs if all(map(np.array_equal, old[:4], run[:4])))
        if (found := next(same, None)) is None:
            self._runs.append(found := run)
        found.sources.setdefault(id(overlap), ([], overlap.row[order]))[0].append(term)

    def _loads(self, terms: list[int], members: Sequence[Rate]) -> np.ndarray:
        """The rate that one trigger of each row adds in each cell, shape (cells, rows)."""
        total: Any = 0.0
        with numerics():
            for member, term in itertools.product(members, terms):
                factors = member.factors[term]
                if term == member.labelled_reply:
                    weights = self._labels
                else:
                    weights = self._pairs[term].weights(factors)
                level = heights(member.specs[term], factors) * (self._share / len(members))
                total += level.T @ weights.T
        return total

    def _stretches(self, clock: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cuts between which a background is constant, and each stretch's epoch and cell."""
        events, epochs = self._risk.events, self._risk.epochs
        breaks = clock.breaks(events.t_start, events.t_end, events.timeline) if clock else []
        inner = np.union1d(epochs, breaks)
        inner = inner[(inner > epochs[0]) & (inner < epochs[-1])]
        cuts = np.concatenate([epochs[:1], inner, epochs[-1:]])
        middle = (cuts[1:] + cuts[:-1]) / 2
        cell = clock.cell_at(middle, events.timeline) if clock else np.zeros(len(middle), int)
        return cuts, np.searchsorted(epochs[1:-1], middle), cell


class _Run(NamedTuple):
    """Triggers in time order. Each source is some terms, and every trigger's row in those."""

    edges: np.ndarray
    t: np.ndarray
    earliest: np.ndarray
    latest: np.ndarray
    sources: dict[int, tuple[list[int], np.ndarray]]


class _Jumps:
    """Gathers a step function's jumps into the intervals between sorted marks.

    Summing within intervals, and never over the whole window, keeps rounding errors small.
    """

    def __init__(self, marks: np.ndarray, recording: Recording, rhythm: Any) -> None:
        self._marks, self._recording, self._table = marks, recording, recording.table(rhythm)
        self._elapsed = recording.interpolate(np.append(marks, marks[-1]), self._table)
        self._change, self._partial = np.zeros((2, len(marks) + 1))

    def add(self, when: np.ndarray, size: Any) -> None:
        """Add jumps, each of which holds from just after its time."""
        low, high = np.searchsorted(self._marks, [when.min(), when.max()], "right")
        if low == len(self._marks):
            return
        mark, reached = np.searchsorted(self._marks[low:high], when, "right"), slice(low, high + 1)
        held = self._elapsed[reached].take(mark) - self._recording.interpolate(when, self._table)
        self._change[reached] += np.bincount(mark, size, high + 1 - low)
        self._partial[reached] += np.bincount(mark, size * held, high + 1 - low)

    def totals(self) -> Totals:
        """The totals at every mark but the first."""
        level = np.maximum(np.cumsum(self._change[:-1]), 0)
        steps = level[:-1] * np.diff(self._elapsed[:-1]) + self._partial[1:-1]
        return Totals(np.maximum(steps, 0), level[1:])
