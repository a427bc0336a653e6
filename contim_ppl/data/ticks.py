"""Finds whether a clock is so coarse that an event and its reply can share a timestamp."""

from functools import lru_cache

import numpy as np

from contim_ppl.data.edges import EdgeEvents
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
    # Dates in a time zone lie on a lattice of hours, but no two are closer than 23.
    tick = max(events.resolution, float(gaps[gaps > 0].min()))
    instant, hidden = np.append(0, np.cumsum(gaps != 0)), 0
    if getattr(events, "directed", True):
        met = group_numbers(np.tile(instant, 2), np.append(sender, receiver))
        hidden += group_numbers(met, np.tile(sender, 2)).max() - met.max()  # further senders
    # On a clock that is mostly idle, a pair's second row in one tick is a duplicate.
    is_crowded = np.mean(gaps[gaps > 0] < 1.5 * tick) > _CROWDED_TICKS
    if is_crowded or isinstance(events, EventStreams):
        hidden += len(t) - 1 - group_numbers(instant, sender, receiver).max()
    return tick if hidden >= max(_NOTABLE_TIES * len(t), _FEWEST_TIES) else 0.0


def group_numbers(*keys: np.ndarray) -> np.ndarray:
    """Numbers from 0 that are equal where all the keys are."""
    order = np.lexsort(keys[::-1])
    changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    groups = np.empty(len(order), np.int64)
    groups[order] = np.append(0, np.cumsum(changes))
    return groups
