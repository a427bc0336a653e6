"""Exact simulation, at a cost nearly linear in the number of events. `branching` has the loop."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from contim_ppl.building.clocks import Clock
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges, End
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, TermSpec
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.ordering import sort_edges
from contim_ppl.distributions import branching
from contim_ppl.distributions.branching import EVENT, ContactLists, Tables, branch
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.support.arrays import Array

MAX_EVENTS = 20_000_000
_TINY = 1e-300
_SPARE_ROWS, _GROWTH = 1 << 15, 8
_POOL_PER_EVENT = 16  # four listings, in lists that double and leave their old room behind
_TERM_FIELDS = [
    *("components", "cells", "num_groups", "is_background", "gives_label", "by_label", "by_sender"),
    *("knots", "integrals", "groups", "pair", "rules"),
]
_TERM = np.dtype([(name, np.int64) for name in _TERM_FIELDS])
_END = np.dtype([(name, np.int64) for name in ("source", "weights", "step")])


class ExplosionError(RuntimeError):
    """A simulation passed its cap on the number of events."""


class SimulatedEvents(NamedTuple):
    """Simulated events with their causes.

    Attributes:
        parent: A row of the given parents, followed by these events as they were returned.
        parent_t: The parent's time. A background event has NaN, and the parent -1.
    """

    sender: np.ndarray
    receiver: np.ndarray
    term: np.ndarray
    component: np.ndarray
    label: np.ndarray
    parent: np.ndarray
    t: np.ndarray
    parent_t: np.ndarray

    @property
    def edges(self) -> Edges:
        """Who and when."""
        return Edges(self.sender, self.receiver, self.t)

    def at(self, rows: np.ndarray | slice) -> "SimulatedEvents":
        """Some of the rows."""
        return SimulatedEvents(*(column[rows] for column in self))

    @classmethod
    def join(cls, parts: Iterable["SimulatedEvents"]) -> "SimulatedEvents":
        """Several sets as one."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Simulator:
    """Draws a window's events from a rate. Every result is in time order.

    Args:
        rate: One value of the parameters.
        risk: The window, whose history excites. Events inside it are ignored.
        rng: The source of randomness.
        max_events: The cap on all results together, past which `ExplosionError` is raised.
    """

    def __init__(
        self, rate: Rate, risk: RiskSet, rng: np.random.Generator, max_events: int = MAX_EVENTS
    ) -> None:
        self._rate, self._risk, self._rng = rate, risk, rng
        self._max_events, self._count = int(max_events), 0
        self._tables = _tables(rate, risk.events, *_node_tables(rate, risk))

    def with_curves(self, rate: Rate, max_events: int) -> "Simulator":
        """A new simulator for a rate with the same node weights, which are not copied again."""
        other = copy.copy(self)
        other._rate, other._max_events, other._count = rate, int(max_events), 0
        other._tables = _tables(rate, self._risk.events, self._tables.ends, self._tables.weights)
        return other

    def run(self, history_labels: np.ndarray | None = None) -> SimulatedEvents:
        """All events of the window. The history's labels are drawn if not given."""
        history = Edges.of(self._risk.events).at(self._risk.history)
        if history_labels is None and (probs := self._rate.label_probs) is not None:
            history_labels = draw_labels(np.tile(probs, (len(history.t), 1)), self._rng)
        return self.offspring(history, history_labels, None, with_background=True)

    def offspring(
        self,
        parents: Edges,
        labels: np.ndarray | None,
        contacts: ContactLists | None,
        with_background: bool = False,
        boost: float = 1.0,
    ) -> SimulatedEvents:
        """One generation at `boost` times the rate, whose partner rules read the given contacts.

        With no contacts given, all generations. A run that outgrows its room is replayed.
        """
        events, given, cap = self._risk.events, 1 + len(parents.t), self._max_events - self._count
        room, state = 2 * (given + len(events)) + _SPARE_ROWS, self._rng.bit_generator.state
        options = given, with_background, contacts is None, float(boost), self._max_events
        while True:
            room = min(room, cap)
            rows, heap = _records(parents, 1, room), np.empty(room, EVENT)
            rows["label"][1:given] = 0 if labels is None else labels
            lists = contacts or contact_lists(parents, events.num_nodes, room)
            stop = branch(self._tables, self._risk.presence, lists, rows, *options, heap, self._rng)
            if stop >= 0:
                break
            if stop == branching.EXPLODED or room == cap:
                raise ExplosionError(
                    f"The simulation passed its cap of {self._max_events:,} events. Usually some "
                    "events cause more than one offspring each, and the process explodes. Shorten "
                    "the window, lower the excitation, or raise max_events."
                )
            self._rng.bit_generator.state, room = state, _GROWTH * room
        self._count += stop - given
        columns = {name: rows[name][given:stop].copy() for name in SimulatedEvents._fields[:-1]}
        rows["t"][0] = np.nan
        parent_t = rows["t"][columns["parent"]]
        columns["parent"] -= 1
        return SimulatedEvents(**columns, parent_t=parent_t)


def contact_lists(observed: Edges, num_nodes: int, room: int = 0) -> ContactLists:
    """Empty lists, for some events in time order and `room` simulated ones."""
    stop, size = np.zeros((2, num_nodes + 1), np.int64)
    pool = np.empty(_POOL_PER_EVENT * (len(observed.t) + room), np.int32)
    return ContactLists(_records(observed, 0, 0), stop, size, pool, np.zeros(2, np.int64))


def draw_labels(probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One categorical draw for each row of probabilities, by inversion."""
    return (np.cumsum(probs[:, :-1], axis=1) < rng.random((len(probs), 1))).sum(axis=1)


def with_window(events: EdgeEvents, edges: Edges) -> EdgeEvents:
    """The events' history, followed by these in place of their window's events."""
    columns = zip(Edges.of(events).at(RiskSet(events).history), edges, strict=True)
    sender, receiver, t = map(np.concatenate, columns)
    source, target, t = sort_edges(sender, receiver, t, events.directed)
    return events.replace(source=source, target=target, t=t)


def _records(edges: Edges, before: int, after: int) -> np.ndarray:
    """Some events as records, between rows of zeros."""
    rows = np.zeros(before + len(edges.t) + after, EVENT)
    for name, column in zip(Edges._fields, edges, strict=True):
        rows[name][before : len(rows) - after] = column
    return rows


def _append(parts: list[np.ndarray], part: Array) -> int:
    """Add to some arrays that are to lie end to end, and return where the part will begin."""
    parts.append(np.ravel(part))
    return sum(map(len, parts[:-1]))


def _tables(rate: Rate, events: EdgeEvents, ends: np.ndarray, weights: np.ndarray) -> Tables:
    terms, (knots, integrals, pair, groups, rules) = [], (list[np.ndarray]() for _ in range(5))
    rhythm, *steps = _rhythm(rate, events)
    # An undirected pair is proposed both ways round.
    peak, starts = rhythm.max() / (1 if events.directed else 2), dict[Clock | None, int]()
    for spec, factors in zip(rate.specs, rate.factors, strict=True):
        is_background, size = spec.relation is None, spec.components
        cuts, level = _step_function(spec, factors, events)
        if spec.clock not in starts:
            starts[spec.clock] = _append(knots, cuts)
        highest = 1.0 if factors.pair is None else factors.pair.max(axis=(0, 1))
        sums = _running((level * np.diff(cuts)).T * (highest * peak))
        term = {
            "components": size,
            "cells": len(cuts) - 1,
            "num_groups": spec.num_groups if spec.groups else 0,
            "is_background": is_background,
            "gives_label": spec.labelled and is_background,
            "by_label": spec.labelled and not is_background,
            "by_sender": bool(spec.relation and spec.relation.by_sender),
            "knots": starts[spec.clock],
            "integrals": _append(integrals, sums),
            "groups": _append(groups, spec.groups),
            "pair": _append(pair, () if factors.pair is None else factors.pair / (highest + _TINY)),
            "rules": _append(rules, [rule.flags for rule in spec.partners]),
        }
        terms.append(tuple(term[name] for name in _TERM_FIELDS))
    flats = [np.concatenate(own, dtype=float) for own in (knots, integrals, pair)]
    flats += [np.concatenate(own).astype(np.int64) for own in (groups, rules)]
    label_sums = _running(np.ones(1) if rate.label_probs is None else rate.label_probs)
    rest = label_sums, rhythm / (rhythm.max() + _TINY), *steps
    return Tables._make([ends, weights, np.array(terms, _TERM), *flats, *rest])


def _node_tables(rate: Rate, risk: RiskSet) -> tuple[np.ndarray, np.ndarray]:
    """`Tables.ends` and `Tables.weights`."""
    ends, weights = [], list[np.ndarray]()
    for spec, factors in zip(rate.specs, rate.factors, strict=True):
        for end, able in risk.able.items():
            source, table, size = _source(spec, end), getattr(factors, end), spec.components
            if source == branching.BY_WEIGHT:
                table = np.ones((len(able), size)) if table is None else table
                table = _running(table if able.all() else table * able[:, None])
            step = 0 if table is None else size
            ends.append((source, _append(weights, table if step else np.ones(size)), step))
    return np.array(ends, _END).reshape(-1, 2), np.concatenate(weights, dtype=float)


def _source(spec: TermSpec, end: End) -> int:
    if spec.relation and end in spec.relation.target:
        is_sender = spec.relation.trigger[spec.relation.target.index(end)] == "sender"
        return branching.FROM_SENDER if is_sender else branching.FROM_RECEIVER
    return branching.BY_RULE if spec.partners else branching.BY_WEIGHT


def _step_function(
    spec: TermSpec, factors: Factors, events: EdgeEvents
) -> tuple[np.ndarray, np.ndarray]:
    """A kernel's knots in lag, or a background's over the window; and the heights between them."""
    level, knots = heights(spec, factors), np.array([events.t_start, events.t_end])
    if spec.clock and spec.relation:
        knots = spec.clock.edges
    elif spec.clock:
        breaks = spec.clock.breaks(events.t_start, events.t_end, events.timeline)
        knots = np.insert(knots, 1, breaks[(breaks > knots[0]) & (breaks < knots[1])])
        level = level[:, spec.clock.cell_at((knots[1:] + knots[:-1]) / 2, events.timeline)]
    return knots, level


def _rhythm(rate: Rate, events: EdgeEvents) -> tuple[np.ndarray, float, float]:
    """The rhythm at even steps, their start and their width. With no summer time, one period."""
    if (clock := rate.rhythm_clock) is None:
        return np.ones(1), 0.0, np.inf
    timeline, step = events.timeline, clock.step(events.timeline)
    times = clock.breaks(events.t_start, events.t_start, timeline)[0] + step * np.arange(
        int((events.t_end - events.t_start) / step) + 2 if timeline.timezone else clock.size
    )
    return np.array(rate.rhythm_at(times + step / 2, timeline), float), float(times[0]), step


def _running(values: np.ndarray) -> np.ndarray:
    """Cumulative sums down the first axis, after a row of zeros."""
    sums = np.zeros((len(values) + 1, *values.shape[1:]))
    np.cumsum(values, axis=0, out=sums[1:])
    return sums
