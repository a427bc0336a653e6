"""Exact simulation, generation by generation, at a cost linear in the number of events."""

import heapq
from typing import NamedTuple

import numpy as np

from contim_ppl.building import partners
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges, End
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.ordering import sort_edges
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.support.arrays import product, take

MAX_EVENTS = 20_000_000
_OPEN = -1  # an end that a partner rule has yet to fill
_ENDS: tuple[End, End] = ("sender", "receiver")


class ExplosionError(RuntimeError):
    """A simulation passed its cap on the number of events."""


class Brood(NamedTuple):
    """Simulated events with their causes. `parent_t` is NaN for a background event."""

    sender: np.ndarray
    receiver: np.ndarray
    t: np.ndarray
    term: np.ndarray
    component: np.ndarray
    parent_t: np.ndarray
    label: np.ndarray

    @property
    def edges(self) -> Edges:
        """Who and when."""
        return Edges(self.sender, self.receiver, self.t)

    def at(self, rows: np.ndarray | slice) -> "Brood":
        """Some of the rows."""
        return Brood(*(column[rows] for column in self))

    @classmethod
    def join(cls, broods: list["Brood"]) -> "Brood":
        """Several broods as one."""
        broods = [brood for brood in broods if len(brood.t)] or [_NO_EVENTS]
        if len(broods) == 1:
            return broods[0]
        return cls(*map(np.concatenate, zip(*broods, strict=True)))


_NO_EVENTS = Brood(*(np.empty(0, kind) for kind in (int, int, float, int, int, float, int)))


class _Integrals(NamedTuple):
    """Each component's integral up to some knots in lag or time, and its slope after them."""

    knots: np.ndarray
    integrals: np.ndarray
    slopes: np.ndarray

    def at(self, x: np.ndarray) -> np.ndarray:
        """The integrals up to x, with the components on a further axis."""
        x = np.maximum(x, self.knots[0])
        knot = self.knots.searchsorted(x, "right") - 1
        beyond = (x - self.knots[knot])[..., None]
        return self.integrals.take(knot, axis=0) + self.slopes.take(knot, axis=0) * beyond


class Simulator:
    """Draws a window's events from a rate.

    Events are proposed for all pairs and times at the highest rhythm and pair effect, and thinned.

    Args:
        rate: One value of the parameters.
        risk: The window, whose history excites. Events inside it are ignored.
        rng: The source of randomness.
        max_events: The cap, past which `ExplosionError` is raised.
    """

    def __init__(
        self, rate: Rate, risk: RiskSet, rng: np.random.Generator, max_events: int = MAX_EVENTS
    ) -> None:
        self.rate, self.risk, self.events, self.rng = rate, risk, risk.events, rng
        self._max_events, self._count = max_events, 0
        peak = 1.0 if rate.rhythm is None else rate.rhythm.max()
        self._peak, ways = peak, 1 if self.events.directed else 2
        self._curves = [self._cumulative(term, peak / ways) for term in range(len(rate.specs))]
        self._window = np.array([[self.events.t_start], [self.events.t_end]])
        self._running: dict[tuple[int, End], np.ndarray] = {}

    def run(self, history_labels: np.ndarray | None = None) -> Brood:
        """All events of the window, in time order. History's labels are drawn if not given."""
        history = Edges.of(self.events).at(self.risk.history)
        labels = self._labels(len(history.t)) if history_labels is None else history_labels
        has_rules = any(spec.partners for spec in self.rate.specs)
        contacts = partners.ContactLog(history, self.events.num_nodes) if has_rules else None
        brood = Brood.join([self.immigrants(), self.offspring(history, labels)])
        done: list[Brood] = []
        waiting: list[tuple[float, int, Brood]] = []
        while len(brood.t) or waiting:
            if not len(brood.t):
                # A partner rule reads all earlier events, so open ends are filled in time order.
                assert contacts is not None
                brood = self.fill(heapq.heappop(waiting)[2], contacts)
            is_open = np.minimum(brood.sender, brood.receiver) == _OPEN
            for row in is_open.nonzero()[0].tolist():
                one = brood.at(slice(row, row + 1))
                heapq.heappush(waiting, (float(one.t[0]), id(one), one))
            done.append(brood := brood.at(~is_open))
            if contacts and len(brood.t):
                contacts.add(brood.edges)
            brood = self.offspring(brood.edges, brood.label)
        brood = Brood.join(done)
        return brood.at(np.argsort(brood.t, kind="stable"))

    def immigrants(self) -> Brood:
        """The background events."""
        broods = []
        for term, spec in enumerate(self.rate.specs):
            if spec.relation is None:
                broods.append(self._spawn(term, np.zeros(1), {}, None))
        return self._recorded(Brood.join(broods))

    def offspring(self, parents: Edges, labels: np.ndarray) -> Brood:
        """The direct offspring of some events. An end left to a partner rule is -1; see `fill`."""
        triggers, broods = parents.as_triggers(self.events.directed), []
        for term, spec in enumerate(self.rate.specs if len(parents.t) else ()):
            if relation := spec.relation:
                pairs = zip(relation.target, relation.trigger, strict=True)
                fixed = {target: getattr(triggers, trigger) for target, trigger in pairs}
                only = labels if spec.labelled else triggers.sender if relation.by_sender else None
                broods.append(self._spawn(term, triggers.t, fixed, only))
        return self._recorded(Brood.join(broods))

    def fill(self, brood: Brood, contacts: partners.Contacts) -> Brood:
        """The brood with its open ends drawn by their partner rules."""
        ends = {end: getattr(brood, end).copy() for end in _ENDS}
        for end, other in (_ENDS, _ENDS[::-1]):
            is_open = ends[end] == _OPEN
            causes = zip(brood.term[is_open], brood.component[is_open], strict=True)
            for term, k in sorted(set(causes)):
                rows = np.flatnonzero(is_open & (brood.term == term) & (brood.component == k))
                rule, node = self.rate.specs[term].partners[k], ends[other][rows]
                ends[end][rows] = partners.pick(
                    rule, contacts, self.risk, end, node, brood.t[rows], self.rng
                )
        return brood._replace(sender=ends["sender"], receiver=ends["receiver"])

    def _cumulative(self, term: int, boost: float) -> _Integrals:
        spec, factors, events = self.rate.specs[term], self.rate.factors[term], self.events
        level, knots = heights(spec, factors) * boost, np.array([events.t_start, events.t_end])
        if spec.clock and spec.relation:
            knots = spec.clock.edges
        elif spec.clock:
            breaks = spec.clock.breaks(events.t_start, events.t_end, events.timeline)
            knots = np.union1d(knots, np.clip(breaks, *knots))
            level = level[:, spec.clock.cell_at((knots[1:] + knots[:-1]) / 2, events.timeline)]
        if factors.pair is not None:
            level = level * factors.pair.max(axis=(0, 1))[:, None]
        none = np.zeros((1, spec.components))
        integrals = np.cumsum(level * np.diff(knots), axis=1).T
        return _Integrals(knots, np.vstack([none, integrals]), np.vstack([level.T, none]))

    def _spawn(
        self, term: int, t: np.ndarray, fixed: dict[End, np.ndarray], only: np.ndarray | None
    ) -> Brood:
        """Proposals of one term from triggers at times t, through component `only` if given."""
        spec, factors, rng = self.rate.specs[term], self.rate.factors[term], self.rng
        curve = self._curves[term]
        low, high = curve.at(self._window - t)
        drawn = [] if spec.partners else [end for end in _ENDS if end not in fixed]
        tables = {end: getattr(factors, end) for end in fixed}
        mass = product(
            np.maximum(high - low, 0),
            *(take(table, fixed[end]) for end, table in tables.items() if table is not None),
            *(self._running_weights(term, end)[:, -1] for end in drawn),
            None if only is None else only[:, None] == np.arange(spec.components),
        )
        running = mass.cumsum()
        if not running[-1] < 20 * self._max_events + 1e4:
            raise self._explosion()
        if not (size := rng.poisson(running[-1])):
            return _NO_EVENTS
        places = np.sort(rng.random(size)) * running[-1]
        trigger, component = np.divmod(np.searchsorted(running, places, "right"), spec.components)
        low, high = low[trigger, component], high[trigger, component]
        level = low + (high - low) * rng.random(size)
        lag = np.empty(size)
        ends = {end: fixed[end][trigger] if end in fixed else np.full(size, _OPEN) for end in _ENDS}
        for k in np.bincount(component).nonzero()[0]:
            rows = (component == k).nonzero()[0]
            lag[rows] = np.interp(level[rows], curve.integrals[:, k], curve.knots)
            for end in drawn:
                weights = self._running_weights(term, end)[k]
                ends[end][rows] = np.searchsorted(
                    weights, rng.random(len(rows)) * weights[-1], "right"
                )
        label = component if spec.labelled and not spec.relation else self._labels(size)
        parent_t = t[trigger] if spec.relation else np.full(size, np.nan)
        times, terms = t[trigger] + lag, np.full(size, term)
        brood = Brood(ends["sender"], ends["receiver"], times, terms, component, parent_t, label)
        if factors.pair is None:
            return brood
        group = np.array(spec.groups)
        effect = factors.pair[group[brood.sender], group[brood.receiver], component]
        return brood.at(rng.random(size) * factors.pair.max(axis=(0, 1))[component] < effect)

    def _running_weights(self, term: int, end: End) -> np.ndarray:
        if (term, end) not in self._running:
            able = self.risk.able[end][:, None] * np.ones(self.rate.specs[term].components)
            weights = product(able, getattr(self.rate.factors[term], end))
            self._running[term, end] = np.cumsum(np.ascontiguousarray(weights.T), axis=1)
        return self._running[term, end]

    def _recorded(self, brood: Brood) -> Brood:
        """Thin proposals by the rhythm and by who is at risk."""
        if not len(brood.t):
            return brood
        keep = np.searchsorted(self.risk.periods.ravel(), brood.t) % 2 == 1
        keep &= brood.sender != brood.receiver
        for end in _ENDS:
            node = getattr(brood, end)
            keep &= (node == _OPEN) | self.risk.present(end, node, brood.t)
        if self.rate.rhythm is not None:
            rhythm = self.rate.rhythm_at(brood.t, self.events.timeline)
            keep &= self.rng.random(len(keep)) * self._peak < rhythm
        self._count += int(keep.sum())
        if self._count > self._max_events:
            raise self._explosion()
        return brood.at(keep)

    def _labels(self, size: int) -> np.ndarray:
        if self.rate.label_probs is None:
            return np.zeros(size, np.int64)
        return np.searchsorted(np.cumsum(self.rate.label_probs)[:-1], self.rng.random(size))

    def _explosion(self) -> ExplosionError:
        return ExplosionError(
            f"The simulation passed its cap of {self._max_events:,} events. Usually some events "
            "cause more than one offspring each, and the process explodes. Shorten the window, "
            "lower the excitation, or raise max_events."
        )


def with_window(events: EdgeEvents, edges: Edges) -> EdgeEvents:
    """The events' history, followed by these in place of their window's events."""
    columns = zip(Edges.of(events).at(RiskSet(events).history), edges, strict=True)
    sender, receiver, t = map(np.concatenate, columns)
    source, target, t = sort_edges(sender, receiver, t, events.directed)
    return events.replace(source=source, target=target, t=t)
