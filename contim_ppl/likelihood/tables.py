"""What the pass needs to know about each event, worked out once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from contim_ppl.building import partners
from contim_ppl.building.clocks import Clock
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges, End, Triggers
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import TermSpec
from contim_ppl.support.arrays import take


class Tables:
    """Builds the columns that some terms need, each once, for any points."""

    def __init__(self, specs: Sequence[TermSpec], risk: RiskSet) -> None:
        self.risk, self.events = risk, risk.events
        self._tick = Rate(tuple(specs), ()).tick
        self._triggers: dict[tuple[End, ...], Triggers] = {}
        self._running: dict[TermSpec, np.ndarray] = {}

    def triggers(self, ends: tuple[End, ...]) -> Triggers:
        """The events as triggers, keyed by the nodes at some ends."""
        if ends not in self._triggers:
            self._triggers[ends] = Triggers.of(self.events, ends)
        return self._triggers[ends]

    def lag_counts(self, points: Edges, spec: TermSpec) -> np.ndarray:
        """Possible parents in each lag cell: shape (points, cells), or (points, senders, cells)."""
        assert spec.relation is not None
        assert spec.clock is not None
        triggers, events = self.triggers(spec.relation.trigger), self.events
        key = points.key(spec.relation.target, events.num_nodes)
        counts = triggers.lag_counts(key, points.t, spec.clock)
        if not spec.relation.by_sender:
            return counts
        if spec not in self._running:
            sender = Edges.of(events).as_triggers(events.directed).sender[triggers.order]
            sent = np.r_[-1, sender][:, None] == np.arange(spec.components)
            # These running counts may wrap round, and their differences are still right.
            self._running[spec] = np.cumsum(sent, 0, counts.dtype)
        running, stop = self._running[spec], triggers.before(key, points.t)[1]
        by_sender = np.empty((len(key), spec.components, spec.clock.size), counts.dtype)
        for cell, count in enumerate(counts.T):
            by_sender[..., cell] = take(running, stop) - take(running, stop - count)
            stop -= count
        return by_sender

    def cells(self, points: Edges, clock: Clock | None) -> np.ndarray:
        """Each point's cell on a background's clock. With no clock there is one cell."""
        timeline = self.events.timeline
        return clock.cell_at(points.t, timeline) if clock else np.zeros(len(points.t), np.int32)

    def groups(self, points: Edges, groups: tuple[int, ...]) -> np.ndarray:
        """Each point's entry in the flattened matrix of a pair effect."""
        group = np.array(groups, np.int32)
        return group[points.sender] * (group.max() + 1) + group[points.receiver]

    def shares(self, points: Edges, end: End, rules: tuple[partners.Partners, ...]) -> np.ndarray:
        """The probability that each rule picks the node at `end`, shape (points, rules)."""
        return partners.shares(rules, self._contacts, self.risk, end, points)

    @cached_property
    def _contacts(self) -> partners.ContactIndex:
        # A rule that saw its own tick would pass quick replies off as a lasting choice of partner.
        edges = Edges.of(self.events)
        known = edges._replace(t=edges.t + self._tick / 2) if self._tick else edges
        return partners.ContactIndex(known, self.events.num_nodes)
