"""Overlaps: how much recorded time each row of a term spends in each cell of its clock.

With a rhythm, time is weighted by it. An overlap is linear in the rhythm, and `gradient` is the
transpose of that map, which gives the rhythm its exposure.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from contim_ppl.building.clocks import Clock
from contim_ppl.building.risk import RiskSet
from contim_ppl.support.arrays import Array, Grouping, bucket, namespace, padded

_CHUNK = 4096
_MOST_RHYTHM_STEPS = 1 << 24


class Recording(NamedTuple):
    """The recorded periods and, with a rhythm, its cell at even steps of `width` from `first`."""

    starts: Array
    ends: Array
    first: Array = None
    width: Array = None
    cell: Array = None

    @classmethod
    def of(cls, risk: RiskSet, rhythm_clock: Clock | None) -> "Recording":
        """The recording of a window."""
        events, (starts, ends) = risk.events, risk.periods.T
        if rhythm_clock is None:
            return cls(starts, ends)
        width = rhythm_clock.step(events.timeline)
        if (events.t_end - events.t_start) / width > _MOST_RHYTHM_STEPS:
            raise ValueError(
                f"The window holds over {_MOST_RHYTHM_STEPS:,} cells of the rhythm. "
                "Check the unit of time, give a longer period, or turn the rhythm off."
            )
        breaks = rhythm_clock.breaks(events.t_start, events.t_end, events.timeline)
        cell = rhythm_clock.cell_at(breaks + width / 2, events.timeline)
        return cls(starts, ends, breaks[0], width, padded(cell, bucket(len(cell))))

    def elapsed(self, t: Array, rhythm: Array) -> Array:
        """Recorded time up to t, weighted by the rhythm, give or take a constant."""
        return self.interpolate(t, self.table(rhythm))

    def table(self, rhythm: Array) -> Array:
        """The rhythm's integral up to each step and over it, shape (steps, 2); or None."""
        if rhythm is None:
            return None
        xp, within = namespace(rhythm), rhythm[self.cell] * self.width
        return xp.stack([xp.cumsum(within) - within, within], axis=1)

    def interpolate(self, t: Array, table: Array) -> Array:
        """`elapsed`, given the rhythm's table."""
        xp = namespace(t, table)
        starts, ends = xp.asarray(self.starts), xp.asarray(self.ends)

        def unbroken(t: Array) -> Array:
            if table is None:
                return t
            steps = (t - self.first) * (1 / self.width)
            whole = steps.astype(np.int32)
            row = xp.take(table, whole, axis=0, mode="clip")
            return row[..., 0] + row[..., 1] * (steps - whole)

        if len(starts) == 1:
            return unbroken(xp.clip(t, starts[0], ends[0]))
        lost = xp.concatenate([xp.zeros(1), xp.cumsum(unbroken(starts[1:]) - unbroken(ends[:-1]))])
        period = xp.searchsorted(starts[1:], t)
        return unbroken(xp.clip(t, starts[period], ends[period])) - lost[period]


def _at_edges(table: Array, recording: Recording, edges: Array, spans: Array) -> Array:
    """Weighted time up to each lag edge, for rows of (trigger time, earliest, latest)."""
    xp = namespace(table, spans)
    t, earliest, latest = spans[:, :1], spans[:, 1:2], spans[:, 2:]
    return recording.interpolate(xp.minimum(xp.maximum(t + edges, earliest), latest), table)


_at_edges_compiled = jax.jit(_at_edges)
_edge_gradient = jax.jit(
    jax.grad(lambda table, load, *rest: (_at_edges(table, *rest) * load).sum())
)


class LagOverlap:
    """The overlap of rows that are each a set of triggers, shape (rows, cells).

    Args:
        recording: The window.
        clock: A lag clock.
        row: Each trigger's row, sorted.
        spans: Each trigger's time, and the earliest and latest time of its offspring.
        num_rows: How many rows there are.
    """

    def __init__(
        self, recording: Recording, clock: Clock, row: np.ndarray, spans: np.ndarray, num_rows: int
    ) -> None:
        self.recording, self.edges = recording, clock.edges
        self.row, self.spans, self.num_rows = row, spans, num_rows
        self._size = min(max(bucket(len(row)), 64), _CHUNK)

    def at(self, rhythm: Array) -> Array:
        """The overlap under a rhythm, or with None under none."""
        table = self.recording.table(rhythm)
        if isinstance(table, jax.Array):
            elapsed = _at_edges(table, self.recording, self.edges, self.spans)
            return Grouping(self.row, self.num_rows).sum(jnp.diff(elapsed))
        overlap = np.zeros((self.num_rows, len(self.edges) - 1))
        # With no rhythm NumPy is quick enough, and there is nothing to compile.
        run = _at_edges if rhythm is None else _at_edges_compiled
        for row, spans in self._chunks():
            cells = np.diff(np.asarray(run(table, self.recording, self.edges, spans))[: len(row)])
            grouping = Grouping(row - row[0], row[-1] - row[0] + 1)
            overlap[row[0] : row[-1] + 1] += grouping.sum(cells)
        return np.maximum(overlap, 0, out=overlap)

    def gradient(self, rhythm: np.ndarray, weights: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """The gradient in the rhythm of Σ overlap · (weights @ heights)."""
        recording, table = self.recording, self.recording.table(rhythm)
        gradient, drops = np.zeros(table.shape), -np.diff(heights, prepend=0, append=0)
        for row, spans in self._chunks():
            load = (weights[row[0] : row[-1] + 1] @ drops).take(row - row[0], axis=0)
            load = padded(load, self._size)
            gradient += np.asarray(_edge_gradient(table, load, recording, self.edges, spans))
        later = np.cumsum(gradient[::-1, 0])[::-1] - gradient[:, 0]
        return np.bincount(recording.cell, (later + gradient[:, 1]) * recording.width, len(rhythm))

    def _chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(self.row), self._size):
            part = slice(start, start + self._size)
            yield self.row[part], padded(self.spans[part], self._size)


class TimeOverlap:
    """The overlap of each epoch with the cells of a background's clock, shape (epochs, cells)."""

    def __init__(self, risk: RiskSet, clock: Clock | None, rhythm_clock: Clock | None) -> None:
        events = risk.events
        window = events.t_start, events.t_end
        breaks = [c.breaks(*window, events.timeline) for c in (clock, rhythm_clock) if c]
        cuts = np.unique(np.clip(np.concatenate([risk.epochs, *breaks]), *window))
        middle = (cuts[1:] + cuts[:-1]) / 2
        self._length = np.diff(Recording.of(risk, None).elapsed(cuts, None))
        self._epoch = np.searchsorted(risk.epochs[1:-1], middle)
        self._cell, self._beat = (
            c.cell_at(middle, events.timeline) if c else np.zeros(len(middle), int)
            for c in (clock, rhythm_clock)
        )
        self.num_rows, cells = len(risk.epochs) - 1, clock.size if clock else 1
        self._grouping = Grouping(self._epoch * cells + self._cell, self.num_rows * cells)

    def at(self, rhythm: Array) -> Array:
        """The overlap under a rhythm, or with None under none."""
        length = self._length if rhythm is None else self._length * rhythm[self._beat]
        return self._grouping.sum(length).reshape(self.num_rows, -1)

    def gradient(self, rhythm: np.ndarray, weights: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """The gradient in the rhythm of Σ overlap · (weights @ heights)."""
        load = (weights @ heights)[self._epoch, self._cell]
        return np.bincount(self._beat, self._length * load, len(rhythm))
