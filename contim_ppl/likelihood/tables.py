"""What the pass needs to know about each event, worked out once."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building import partners
from contim_ppl.building.clocks import Clock
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges, End, Relation, Triggers
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import TermSpec
from contim_ppl.support.arrays import padded, take


class TermLayout(NamedTuple):
    """A term's components, and the table columns it reads (None for one it does without).

    It holds nothing of the data, so that similar fits share compiled code.
    """

    components: int
    lag_counts: int | None
    cell: int | None
    shares: int | None
    groups: int | None


class Tables:
    """Builds the columns that some terms need, each once, for any points."""

    def __init__(self, specs: Sequence[TermSpec], risk: RiskSet) -> None:
        self.risk, self.events = risk, risk.events
        self._tick = Rate(tuple(specs), ()).tick
        self._recipes: list[tuple[Any, ...]] = []
        self._triggers: dict[tuple[End, ...], Triggers] = {}
        self.layout = tuple(self._lay_out(spec) for spec in specs)

    def columns(self, points: Edges, rows: int) -> list[list[np.ndarray]]:
        """The columns padded to `rows`, for the points as they are and, if undirected, flipped."""
        ways = [points] if self.events.directed else [points, points.flipped()]
        return [
            [build(way, rows, *arguments) for build, *arguments in self._recipes] for way in ways
        ]

    def triggers(self, relation: Relation) -> Triggers:
        """The events, indexed as the triggers of a relation."""
        if relation.trigger not in self._triggers:
            self._triggers[relation.trigger] = Triggers.of(self.events, relation.trigger)
        return self._triggers[relation.trigger]

    def _lay_out(self, spec: TermSpec) -> TermLayout:
        relation, clock = spec.relation, spec.clock
        return TermLayout(
            spec.components,
            self._column(self._lag_counts, relation, clock, spec.components * relation.by_sender)
            if relation
            else None,
            self._column(self._cell, clock) if clock and not relation else None,
            self._column(self._shares, relation.free[0], spec.partners)
            if relation and spec.partners
            else None,
            self._column(self._groups, spec.groups) if spec.groups else None,
        )

    def _column(self, *recipe: Any) -> int:
        if recipe not in self._recipes:
            self._recipes.append(recipe)
        return self._recipes.index(recipe)

    def _lag_counts(
        self, points: Edges, rows: int, relation: Relation, clock: Clock, senders: int
    ) -> np.ndarray:
        """Possible parents in each lag cell: shape (rows, cells), or (rows, senders, cells)."""
        triggers, key = self.triggers(relation), points.key(relation.target, self.events.num_nodes)
        counts = triggers.lag_counts(key, points.t, clock, rows)
        if not senders:
            return counts
        sender = Edges.of(self.events).as_triggers(self.events.directed).sender[triggers.order]
        # These running counts may wrap round, and their differences are still right.
        running = np.cumsum(np.r_[-1, sender][:, None] == np.arange(senders), 0, counts.dtype)
        counts = np.zeros((rows, senders, clock.size), counts.dtype)
        point, cell, first, stop = triggers.runs(key, points.t, clock)
        counts[point, :, cell] = take(running, stop) - take(running, first)
        return counts

    def _cell(self, points: Edges, rows: int, clock: Clock) -> np.ndarray:
        return np.resize(clock.cell_at(points.t, self.events.timeline), rows)

    def _groups(self, points: Edges, rows: int, groups: tuple[int, ...]) -> np.ndarray:
        group = np.array(groups, np.int32)
        return np.resize(group[points.sender] * (group.max() + 1) + group[points.receiver], rows)

    def _shares(
        self, points: Edges, rows: int, end: End, rules: tuple[partners.Partners, ...]
    ) -> np.ndarray:
        return padded(partners.shares(rules, self._contacts, self.risk, end, points), rows)

    @cached_property
    def _contacts(self) -> partners.ContactIndex:
        # A rule that saw its own tick would pass quick replies off as a lasting choice of partner.
        edges = Edges.of(self.events)
        known = edges._replace(t=edges.t + self._tick / 2) if self._tick else edges
        return partners.ContactIndex(known, self.events.num_nodes)
