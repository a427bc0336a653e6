"""Draws from a fit's rate given the observed past: a Poisson process, which cannot explode."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from contim_ppl.building.partners import ContactIndex
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges, End
from contim_ppl.distributions.simulation import Brood, Simulator
from contim_ppl.inspection.rows import Scored, draw_labels

_FILLED_AT_ONCE = 20_000


class OneStep:
    """Draws background events and the observed events' direct offspring, which excite nothing."""

    def __init__(self, scored: Scored, rng: np.random.Generator) -> None:
        self._scored, self._rng, self._observed = scored, rng, Edges.of(scored.events)

    def draw(self, rate: Rate, ends: Sequence[End] = ("sender", "receiver")) -> Edges:
        """One draw, in no order. An end that is not among `ends` may be left as -1."""
        simulator = Simulator(rate, self._scored.risk, self._rng)
        labels = np.zeros(len(self._observed.t), int)
        if rate.labelled_reply is not None:
            labels = draw_labels(self._scored.prediction.labels, self._rng)
        brood = Brood.join([simulator.immigrants(), simulator.offspring(self._observed, labels)])
        is_open = np.min([getattr(brood, end) for end in ends], axis=0) < 0
        parts, unfilled = [brood.at(~is_open)], np.flatnonzero(is_open)
        for start in range(0, len(unfilled), _FILLED_AT_ONCE):
            rows = unfilled[start : start + _FILLED_AT_ONCE]
            parts.append(simulator.fill(brood.at(rows), self._contacts))
        return Brood.join(parts).edges

    @cached_property
    def _contacts(self) -> ContactIndex:
        return ContactIndex(self._observed, self._scored.events.num_nodes)
