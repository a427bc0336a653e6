"""Finds whether a clock is so coarse that an event and its reply can share a timestamp."""

from functools import lru_cache

import numpy as np

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.ordering import group_numbers
from contim_ppl.data.streams import EventStreams

_NOTABLE_TIES = 0.01  # of the events; with fewer, under 0.01 of a branching ratio is hidden
_FEWEST_TIES = 30  # to learn anything from
_CROWDED_TICKS = 0.25  # of the timestamps, which then have another in the very next tick
_LATEST = 200_000


@lru_cache(maxsize=4)
def tick_of(events: EdgeEvents | EventStreams) -> float:
    """The clock's step if it often hides which of two related events came first, and else 0."""
    if isinstance(events, EdgeEvents):
        ends = events.source, events.target
    else:
        ends = events.stream_index, np.full(len(events.t), -1)
    sender, receiver, t = (column[-_LATEST:] for column in (*ends, events.t))
    gaps = np.diff(t)
    if not (gaps > 0).any() or not (gaps == 0).any():
        return 0.0
    tick = _nominal_step(gaps[gaps > 0], events.resolution)
    instant, hidden = np.append(0, np.cumsum(gaps != 0)), 0
    if getattr(events, "directed", True):
        met = group_numbers(np.tile(instant, 2), np.append(sender, receiver))
        message = getattr(events, "message", None)
        author = np.tile(sender if message is None else message[-_LATEST:], 2)
        hidden += group_numbers(met, author).max() - met.max()  # further messages at a node
    # On a clock that is mostly idle, a pair's second row in one tick is a duplicate.
    is_crowded = np.mean(gaps[gaps > 0] < 1.5 * tick) > _CROWDED_TICKS
    if is_crowded or isinstance(events, EventStreams):
        hidden += len(t) - 1 - group_numbers(instant, sender, receiver).max()
    return tick if hidden >= max(_NOTABLE_TIES * len(t), _FEWEST_TIES) else 0.0


def step_of(events: EdgeEvents | EventStreams) -> float:
    """The step between the times that could be recorded, which no cell of a clock should split."""
    return tick_of(events) or events.resolution


def _nominal_step(gaps: np.ndarray, resolution: float) -> float:
    """Months, years and the dates of a time zone are uneven, and lie on a far finer lattice."""
    if gaps.min() < 1.5 * resolution:
        return resolution
    single = gaps[gaps < 1.5 * gaps.min()]
    usual, mean = float(np.median(single)), float(single.mean())
    return usual if abs(mean / usual - 1) < 0.01 else mean
