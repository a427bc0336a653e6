"""A rate with numbers for all its factors: what is simulated from and predicted with."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax.tree_util import register_dataclass

from contim_ppl.building.clocks import Clock
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, Slots, TermSpec
from contim_ppl.support.arrays import Array

_RECENT_SHARE = 0.05  # the part of a calendar whose level carries on past its end
_AT_ONCE = 1e-4  # of a tick
_COMPONENT_AXES = Slots(-1, -1, -1, -1, -2)
_MOST_MEMBERS, _ROWS_OF_A_BATCH = 64, 1 << 23


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Rate:
    """One value of the rate's parameters; or with a leading axis on every array, many draws.

    Attributes:
        specs: What is fixed about each term.
        factors: Each term's arrays.
        rhythm_clock: The rhythm's periodic clock, or None.
        rhythm: What every term is multiplied by in each of that clock's cells.
        label_probs: The label probabilities of events that no labelled background caused.
    """

    specs: tuple[TermSpec, ...]
    factors: tuple[Factors, ...]
    rhythm_clock: Clock | None = None
    rhythm: Array = None
    label_probs: Array = None

    @property
    def labelled_reply(self) -> int | None:
        """Which term is the labelled excitation, if any is."""
        return next((i for i, s in enumerate(self.specs) if s.labelled and s.relation), None)

    @property
    def reach(self) -> float:
        """The longest lag at which an event excites."""
        return max((s.clock.span for s in self.specs if s.relation and s.clock), default=0.0)

    @property
    def tick(self) -> float:
        """The step of coarse timestamps, if events within one excite each other; and else 0."""
        return max((spec.clock.tick for spec in self.specs if spec.clock), default=0.0)

    @property
    def num_members(self) -> int:
        """How many rates are `side_by_side` in this one."""
        return len(self.factors[0].scale) // self.specs[0].components

    def with_term(self, term: int, **slots: Array) -> "Rate":
        """The rate with other values for some factors of one term."""
        factors = list(self.factors)
        factors[term] = factors[term]._replace(**slots)
        return dataclasses.replace(self, factors=tuple(factors))

    def scaled(self, by: float) -> "Rate":
        """The rate with every term multiplied by a number."""
        factors = tuple(own._replace(scale=own.scale * by) for own in self.factors)
        return dataclasses.replace(self, factors=factors)

    def reweighted(self, multipliers: Sequence[Array]) -> "Rate":
        """The rate with each excitation's cells, and each background, multiplied; if any are."""
        factors = list(self.factors)
        for term, by in enumerate(multipliers):
            slot = "curve" if self.specs[term].relation else "scale"
            factors[term] = factors[term]._replace(**{slot: getattr(factors[term], slot) * by})
        return dataclasses.replace(self, factors=tuple(factors))

    def recut(self, term: int, cuts: Sequence[float], curve: np.ndarray) -> "Rate":
        """The rate with a curve on other cells. `curve` keeps the units of the present one."""
        specs, clock = list(self.specs), self.specs[term].clock
        assert clock is not None
        other = dataclasses.replace(clock, cuts=tuple(cuts))
        specs[term] = dataclasses.replace(specs[term], clock=other)
        curve = curve * (other.size / clock.size) if clock.kind == "lag" else curve
        return dataclasses.replace(self.with_term(term, curve=curve), specs=tuple(specs))

    def keeping_ticks(self) -> "Rate":
        """The rate to simulate from: offspring of one tick come at once, and so stay in it."""
        rate = self
        for term, (spec, own) in enumerate(zip(self.specs, self.factors, strict=True)):
            if (clock := spec.clock) and clock.tick:
                cuts = 0.0, _AT_ONCE * clock.tick, *clock.cuts[1:]
                rate = rate.recut(term, cuts, np.insert(own.curve, 1, 0.0, axis=-1))
        return rate

    def draw(self, index: Any) -> "Rate":
        """One draw, or some draws, out of many."""
        return jax.tree.map(lambda array: array[index], self)

    def reordered(self, terms: Sequence[int], order: np.ndarray) -> "Rate":
        """The rate with some terms' components in another order."""
        factors = list(self.factors)
        for term in terms:
            axes = zip(factors[term], _COMPONENT_AXES, strict=True)
            factors[term] = Slots(*(None if x is None else x.take(order, axis) for x, axis in axes))
        probs = self.label_probs
        probs = probs.take(order, -1) if self.labelled_reply in terms else probs
        return dataclasses.replace(self, factors=tuple(factors), label_probs=probs)

    def continued(self) -> "Rate":
        """The rate with each calendar curve carried on past its end, at its recent mean."""
        rate = self
        for term, (spec, own) in enumerate(zip(self.specs, self.factors, strict=True)):
            if (clock := spec.clock) and clock.kind == "calendar":
                cells = int(np.ceil(_RECENT_SHARE * clock.size))
                recent = own.curve[..., -cells:].mean(axis=-1, keepdims=True)
                cuts = *clock.cuts, clock.cuts[-1] + _RECENT_SHARE * clock.span
                rate = rate.recut(term, cuts, np.concatenate([own.curve, recent], axis=-1))
        return rate

    def label_source(self, slices: Sequence[slice]) -> slice:
        """The labelled background's components, out of those of the `unlabelled` terms."""
        terms = zip(self.unlabelled(self.specs), slices, strict=True)
        return next(part for spec, part in terms if spec.labelled)

    def unlabelled(self, per_term: Any) -> list[Any]:
        """The items of all terms but the labelled excitation, which the pass leaves out."""
        skipped = self.labelled_reply
        return [item for index, item in enumerate(per_term) if index != skipped]

    def without_labelled_reply(self) -> "Rate":
        """The rate of the `unlabelled` terms."""
        specs, factors = (tuple(self.unlabelled(own)) for own in (self.specs, self.factors))
        return dataclasses.replace(self, specs=specs, factors=factors)

    def rhythm_at(self, t: np.ndarray, timeline: Any) -> Array:
        """The rhythm at model times; ones if there is none."""
        if self.rhythm_clock is None:
            return np.ones(len(t))
        return self.rhythm[self.rhythm_clock.cell_at(t, timeline)]


def side_by_side(members: Sequence[Rate]) -> Rate:
    """Some rates as one, whose components are those of one member after another.

    Its rhythm has a column for each member.
    """
    if len(members) == 1:
        return members[0]
    factors = []
    for term in zip(*(member.factors for member in members), strict=True):
        slots = zip(zip(*term, strict=True), _COMPONENT_AXES, strict=True)
        factors.append(Slots(*(None if x[0] is None else np.concatenate(x, a) for x, a in slots)))
    rhythms = [member.rhythm for member in members]
    rhythm = None if rhythms[0] is None else np.column_stack(rhythms)
    return dataclasses.replace(members[0], factors=tuple(factors), rhythm=rhythm)


def batch_size(risk: RiskSet) -> int:
    """How many rates fit `side_by_side`, when each has weights for every node and event."""
    rows = len(risk.events.t) + 4 * risk.events.num_nodes
    return int(np.clip(_ROWS_OF_A_BATCH // rows, 1, _MOST_MEMBERS))


def in_batches(members: Iterable[Rate], risk: RiskSet) -> Iterator[Rate]:
    """The members `side_by_side`, a batch at a time."""
    remaining = iter(members)
    while batch := list(islice(remaining, batch_size(risk))):
        yield side_by_side(batch)
