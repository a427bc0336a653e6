"""Clocks cut an axis into cells. A curve is constant on each, so every integral is exact."""

import dataclasses
import math
from functools import cached_property
from typing import Any, Literal

import jax
import numpy as np

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.data.ticks import step_of, tick_of
from contim_ppl.data.timeline import Timeline
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arrays import stable_order

Events = EdgeEvents | EventStreams


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Clock:
    """Cells on an axis. Build one with `calendar`, `log_lag`, `linear_lag` or `periodic`.

    Attributes:
        kind: Whether the axis is model time, the lag since a trigger, or the phase of a period.
        cuts: The cells' edges, one more than there are cells.
        tick: On a lag clock for coarse timestamps, their step. The first cell is then half a tick
            long and holds the lags within one tick. With 0, equal times never excite each other.
    """

    kind: Literal["calendar", "lag", "periodic"]
    cuts: tuple[float, ...]
    tick: float = 0.0

    def __repr__(self) -> str:
        return f"<Clock: {self.size} {self.kind} cells from {self.cuts[0]:g} to {self.cuts[-1]:g}>"

    @property
    def size(self) -> int:
        """Number of cells."""
        return len(self.cuts) - 1

    @property
    def span(self) -> float:
        """Length of the axis; the period of a periodic clock."""
        return self.cuts[-1] - self.cuts[0]

    @cached_property
    def edges(self) -> np.ndarray:
        """The cells' edges, shape (size + 1,)."""
        return np.array(self.cuts)

    @cached_property
    def centres(self) -> np.ndarray:
        """The cells' midpoints."""
        return (self.edges[1:] + self.edges[:-1]) / 2

    @cached_property
    def envelope(self) -> np.ndarray:
        """What a curve is multiplied by: on a lag clock, a density with equal mass in each cell."""
        return 1 / (self.size * np.diff(self.edges)) if self.kind == "lag" else np.ones(self.size)

    def cell_at(self, t: np.ndarray, timeline: Timeline) -> np.ndarray:
        """The cell of each model time. A calendar's outer cells reach outwards for ever."""
        if self.kind == "periodic":
            t = (timeline.wall_clock(t) - self.cuts[0]) % self.span + self.cuts[0]
        return np.searchsorted(self.edges[1:-1], t).astype(np.int32)

    def step(self, timeline: Timeline) -> float:
        """An even spacing in model time that holds a periodic clock's edges, summer and winter."""
        width = self.span / self.size
        if timeline.timezone is None or timeline.day is None:
            return width
        minutes = width / timeline.day * 1440
        # Clocks change by whole half hours.
        is_whole = minutes >= 1 and abs(minutes - round(minutes)) < 1e-6
        return width * math.gcd(round(minutes), 30) / round(minutes) if is_whole else width

    def breaks(self, start: float, end: float, timeline: Timeline) -> np.ndarray:
        """Model times, enclosing [start, end], between which the cell does not change."""
        if self.kind == "calendar":
            return np.concatenate([[min(start, self.cuts[0])], self.edges[1:-1], [np.inf]])
        width = self.step(timeline)
        first = start - float(timeline.wall_clock(start) - self.cuts[0]) % width
        return first + width * np.arange(int((end - first) / width) + 2)


def calendar(events: EdgeEvents, cells: int = 256) -> Clock:
    """Even cells over the events' window; fewer if the timestamps are too coarse for so many."""
    edges = np.linspace(0, _span(events), _checked(cells) + 1)
    edges = _between_lattice_points(edges, step_of(events))
    return Clock("calendar", (*(events.t_start + edges[:-1]).tolist(), events.t_end))


def log_lag(events: Events, cells: int = 48, *, max_lag: Any = None) -> Clock:
    """Cells even in log(1 + lag/τ₀), so that seconds and months are both resolved.

    τ₀ is the gap that 2% of a node's successive events (of all events, for streams) fall within,
    and at least the timestamps' resolution.

    Args:
        events: The training events.
        cells: Number of cells; fewer if the timestamps are too coarse for so many.
        max_lag: Where kernels end, as a number or a duration. Twice the window by default.
    """
    longest = _longest_lag(events, max_lag, 2 * _span(events))
    shortest = min(_short_gap(events), longest / 100)
    steps = np.linspace(0, np.log1p(longest / shortest), _checked(cells) + 1)
    return _lag_clock(shortest * np.expm1(steps), events)


def linear_lag(events: Events, cells: int = 48, *, max_lag: Any = None) -> Clock:
    """Even cells of lag up to `max_lag`, the window's length by default. The paper's choice."""
    edges = np.linspace(0, _longest_lag(events, max_lag, _span(events)), _checked(cells) + 1)
    return _lag_clock(edges, events)


def periodic(events: EdgeEvents, period: Any, cells: int = 168) -> Clock:
    """Even cells over a period of the local clock, such as "1 week" (which starts on a Monday)."""
    length = events.timeline.positive_duration(period, "period")
    step = step_of(events)
    cells = min(_checked(cells), int(length / step + 1e-6))
    if cells < 2:
        raise ValueError(
            f"period={period!r} is too short for timestamps that are "
            f"{events.timeline.describe(step)} apart. Give a longer period."
        )
    edges = np.linspace(0, length, cells + 1) - step / 2
    return Clock("periodic", tuple(edges.tolist()))


def _lag_clock(edges: np.ndarray, events: Events) -> Clock:
    if not (tick := tick_of(events)) or len(edges) < 3:
        return Clock("lag", tuple(_between_lattice_points(edges, step_of(events)).tolist()))
    # A lag of whole ticks is seen in full or not at all, so the last edge too lies between two.
    end = (np.floor(edges[-1] / tick + 1e-6) + 0.5) * tick
    later = _between_lattice_points(np.r_[0, edges[2:-1], end], tick)[1:]
    return Clock("lag", (0.0, tick / 2, *later[later > tick].tolist()), tick)


def _between_lattice_points(edges: np.ndarray, step: float) -> np.ndarray:
    """Move the inner edges off the timestamps' lattice, so that each cell holds a point of it."""
    order = np.arange(1, len(edges) - 1)
    points = np.maximum(np.floor(edges[1:-1] / step + 1e-6), order)
    inner = (np.maximum.accumulate(points - order) + order + 0.5) * step
    return np.concatenate([[0.0], inner[inner < edges[-1] - step * 0.999], edges[-1:]])


def _short_gap(events: Events) -> float:
    latest = slice(-200_000, None)
    gaps = np.diff(events.t[latest])
    if isinstance(events, EdgeEvents):
        node = np.column_stack([events.source[latest], events.target[latest]]).ravel()
        order = stable_order(node)
        gaps = np.diff(np.repeat(events.t[latest], 2)[order])[np.diff(node[order]) == 0]
    gaps = gaps[gaps > 0]
    typical = np.quantile(gaps, 0.02, method="lower") if len(gaps) else _span(events) / 1e4
    return max(float(typical), events.resolution)


def _span(events: Events) -> float:
    if (span := float(np.max(events.t_end - events.t_start))) <= 0:
        raise ValueError(
            f"All events are at {events.start}, so the window has no length and no rate exists. "
            "Check the time column, or give start= and end= when you build the events."
        )
    return span


def _longest_lag(events: Events, max_lag: Any, default: float) -> float:
    return default if max_lag is None else events.timeline.positive_duration(max_lag, "max_lag")


def _checked(cells: int) -> int:
    check_counts(cells=cells)
    return cells
