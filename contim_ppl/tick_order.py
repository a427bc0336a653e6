"""Orders the events within each tick of a coarse clock, so that they can trigger one another."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.ticks import group_numbers
from contim_ppl.relations import Edges
from contim_ppl.risk import RiskSet


class TickOrder(NamedTuple):
    """Events in an order within their ticks, and the row that each had as it was recorded."""

    events: EdgeEvents
    rows: np.ndarray

    def as_recorded(self, values: np.ndarray) -> np.ndarray:
        """Values for each of these rows, back in the recorded order."""
        return values[np.argsort(self.rows)]


@lru_cache(maxsize=2)
def order_within(events: EdgeEvents, tick: float) -> TickOrder:
    """Put each message at its expected place in its tick. With no tick, nothing changes.

    A *message* is a sender's events to different receivers in one tick; in an undirected network,
    the events of different pairs. Its events stay tied, so it is never a cascade. The r-th of a
    sender's n messages has the expected place r/(n + 1), and equal places are ordered at random.
    That favours neither of two senders, so chance alone shows no triggering.
    """
    if not tick or not len(events.t):
        return TickOrder(events, np.arange(len(events.t)))
    risk, edges = RiskSet(_through_last_ticks(events, tick)), Edges.of(events)
    # Within a quarter of a step, every lag and phase stays in the cell of its timestamps.
    t = events.t + _places(events) * min(tick, events.resolution) / 4
    stays_put = ~risk.allows(edges._replace(t=t))
    stays_put[risk.history] = True
    t = np.where(stays_put, events.t, t)
    rows = np.argsort(t, kind="stable")
    source, target, t = edges._replace(t=t).at(rows)
    return TickOrder(risk.events.replace(source=source, target=target, t=t), rows)


def _places(events: EdgeEvents) -> np.ndarray:
    """The share of its tick's messages that come before each event."""
    rng, instant = np.random.default_rng(0), np.append(0, np.cumsum(np.diff(events.t) != 0))
    author = group_numbers(instant, events.source) if events.directed else instant
    copy = _ranks(group_numbers(instant, events.source, events.target))
    message = group_numbers(author, copy)
    first = np.unique(message, return_index=True)[1]
    author, instant, size = author[first], instant[first], len(first)
    expected = (_ranks(author, rng.random(size)) + 1) / (np.bincount(author)[author] + 1)
    return (_ranks(instant, rng.random(size), expected) / np.bincount(instant)[instant])[message]


def _ranks(group: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each entry's rank within its group, by the last key first."""
    order, sizes = np.lexsort((*keys, group)), np.bincount(group)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks


def _through_last_ticks(events: EdgeEvents, tick: float) -> EdgeEvents:
    """The events with each recorded period lasting to the end of its last event's tick."""
    t, gaps = events.t, events.t_gaps.copy()
    last = np.append(-np.inf, t)[np.searchsorted(t, gaps[:, 0], "right")]
    gaps[:, 0] = np.clip(last + tick, gaps[:, 0], gaps[:, 1])
    return events.replace(t_end=max(events.t_end, t[-1] + tick), t_gaps=gaps)
