"""Orders the events within each tick of a coarse clock, so that they can trigger one another."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building.relations import PAIR, Edges, Triggers
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.ordering import group_numbers


class TickOrder(NamedTuple):
    """Events in an order within their ticks, and the row that each had as it was recorded."""

    events: EdgeEvents
    rows: np.ndarray

    def as_recorded(self, values: np.ndarray) -> np.ndarray:
        """Values for each of these rows, back in the recorded order."""
        return values[np.argsort(self.rows)]


@lru_cache(maxsize=2)
def order_within(events: EdgeEvents, tick: float) -> TickOrder:
    """Give each message a place in its tick. With no tick, nothing changes.

    Unless the events say which were one message, it is a sender's events to different receivers in
    one tick; in an undirected network, the events of different pairs. Its events stay tied, so it
    is never a cascade.
    """
    if not tick or not len(events.t):
        return TickOrder(events, np.arange(len(events.t)))
    risk, edges = RiskSet(whole_ticks(events, tick)), Edges.of(events)
    rng, instant = np.random.default_rng(0), np.append(0, np.cumsum(np.diff(events.t) != 0))
    author = group_numbers(instant, events.source) if events.directed else instant
    message = events.message
    if message is None:
        message = _ranks(group_numbers(instant, events.source, events.target))
    message = group_numbers(author, message)
    first = np.unique(message, return_index=True)[1]
    if _is_busy(edges, events.num_nodes, tick):
        # An order alone would make a busy pair's rate climb through every tick and then drop.
        narrowest = np.diff(np.unique(events.t)).min(initial=tick)
        shift = rng.uniform(-0.499, 0.499, len(first)) * narrowest
    else:
        # So small a shift leaves every lag in the cell of its timestamps.
        shift = _places(instant[first], author[first], rng) * min(tick, events.resolution) / -100
    t = events.t + shift[message]
    t[risk.history] = events.t[risk.history]
    rows = np.argsort(t, kind="stable")
    source, target, t = edges._replace(t=t).at(rows)
    return TickOrder(risk.events.replace(source=source, target=target, t=t), rows)


def _is_busy(edges: Edges, num_nodes: int, tick: float) -> bool:
    """Whether most events are of a pair that also had several in each of the two ticks before."""
    pair = edges.key(PAIR, num_nodes)
    triggers = Triggers(pair, edges.t)
    earlier = [triggers.before(pair, edges.t - ticks * tick)[1] for ticks in (2.5, 1.5, 0.5)]
    return bool(np.mean((np.diff(earlier, axis=0) > 1).all(axis=0)) > 0.5)


def _places(instant: np.ndarray, author: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The share of its tick's messages that come after each.

    The r-th of a sender's n messages has the expected place r/(n + 1), and equal places are ordered
    at random. That favours neither of two senders, so chance alone shows no triggering.
    """
    expected = (_ranks(author, rng.random(len(author))) + 1) / (np.bincount(author)[author] + 1)
    return _ranks(instant, rng.random(len(author)), expected) / np.bincount(instant)[instant]


def _ranks(group: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each entry's rank within its group, by the last key first."""
    order, sizes = np.lexsort((*keys, group)), np.bincount(group)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks


def whole_ticks(events: EdgeEvents, tick: float) -> EdgeEvents:
    """The events with their window, gaps and stays made of whole ticks, each centred on its stamp.

    A bound takes in the tick that it lies in if some event has that stamp. Otherwise it is read as
    the start of its tick, as it is for times that were rounded down.
    """
    if not tick:
        return events
    t, history = np.r_[-np.inf, events.t, np.inf], np.r_[-np.inf, events.t[RiskSet(events).history]]

    def closing(bound: Any) -> Any:
        last = t[np.searchsorted(t[:-1], bound, "right") - 1]
        return np.maximum(bound - tick / 2, last + tick / 2)

    def opening(bound: Any) -> Any:
        first = t[np.searchsorted(t, bound)]
        return np.where(first < bound + tick, first, bound) - tick / 2

    def resuming(bound: Any) -> Any:
        """`opening`, but for the tick of an event that is not scored."""
        unscored = history[np.searchsorted(history, bound, "right") - 1]
        return np.maximum(opening(bound), unscored + tick / 2)

    start, back = resuming(events.t_start), opening(events.t_back)
    stops, resumes = closing(events.t_gaps[:, 0]), resuming(events.t_gaps[:, 1])
    return events.replace(
        t_start=start,
        t_end=max(closing(events.t_end), start),
        t_gaps=np.column_stack([np.minimum(stops, resumes), resumes]),
        t_join=opening(events.t_join),
        t_leave=closing(events.t_leave),
        t_away=np.minimum(closing(events.t_away), back),
        t_back=back,
    )


def stamped(t: np.ndarray, events: EdgeEvents, tick: float) -> np.ndarray:
    """The timestamps that the events' coarse clock would have given to some times."""
    if not tick or not len(events.t):
        return t
    stamps = np.unique(events.t)
    # Counting from the nearest observed stamp keeps uneven ticks, such as months, in step.
    nearest = stamps[np.searchsorted((stamps[1:] + stamps[:-1]) / 2, t)]
    return nearest + np.rint((t - nearest) / tick) * tick
