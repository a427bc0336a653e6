"""The rate at fixed points, for one value of the parameters after another."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors
from contim_ppl.likelihood.event_pass import EventPass, heights
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.support.arrays import Array, numerics


class PointRates:
    """Counts the points' possible parents once. Its rates leave out the rhythm.

    Args:
        like: A rate with the terms of those to come.
        risk: The risk set of the events that act as triggers.
        points: Where rates are wanted.
        labels: Each event's label probabilities. With None, a labelled excitation is left out.
    """

    @numerics()
    def __init__(self, like: Rate, risk: RiskSet, points: Edges, labels: Array) -> None:
        self._like, self._reply = like, None if labels is None else like.labelled_reply
        self._pass = EventPass(like.unlabelled(like.specs), risk, points, jax.local_devices()[:1])
        if self._reply is not None:
            self._parents = LabelledParents(like.specs[self._reply], risk.events, points)
            self._label_counts = self._parents.label_counts(labels)

    @numerics()
    def by_term(self, factors: Sequence[Factors]) -> list[np.ndarray]:
        """For each term, each point's rate from each component."""
        whole = self._pass.rates(self._like.unlabelled(factors))
        rates = [whole[:, part] for part in self._pass.slices]
        if (reply := self._reply) is not None:
            kernels = heights(self._like.specs[reply], factors[reply])
            rates.insert(reply, self._parents.rates_by_label(self._label_counts, kernels))
        return rates

    def total(self, factors: Sequence[Factors]) -> np.ndarray:
        """Each point's rate."""
        return np.sum([np.einsum("pk->p", own) for own in self.by_term(factors)], axis=0)

    def mean(self, members: Iterable[Rate]) -> list[np.ndarray]:
        """`by_term`, averaged over some rates."""
        totals, count = None, 0
        for member in members:
            own, count = self.by_term(member.factors), count + 1
            totals = own if totals is None else list(map(np.add, totals, own))
        return [total / count for total in totals or ()]
