"""The compensator Λ(t): the integral of the rate over all pairs at risk, exactly."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building.rate import Rate, in_batches
from contim_ppl.building.relations import bisect_left
from contim_ppl.building.risk import RiskSet
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.likelihood.exposure import Exposures, TermExposure
from contim_ppl.likelihood.overlap import LagOverlap
from contim_ppl.support.arrays import Array, Grouping, numerics, product
from contim_ppl.support.compiling import compiled_in_place

_GUIDES_PER_CUT = 4
_JUMPS_AT_ONCE = 100_000  # so that they stay in the cache


def expected_events(exposures: Sequence[TermExposure], rate: Rate, labels: Array) -> list[Array]:
    """For each term, the whole window's integral by component and cell, shape (K, cells)."""
    return [
        product(own.scale[:, None], own.curve, exposure.of_cells(own, weights))
        for term, (exposure, own) in enumerate(zip(exposures, rate.factors, strict=True))
        for weights in [labels if term == rate.labelled_reply else None]
    ]


class Totals(NamedTuple):
    """The sum over all pairs at risk, at some sorted times.

    Attributes:
        steps: The rate's integral from the time before, or the window's start, to each time.
        level: The rate just before each time, without the rhythm.
    """

    steps: np.ndarray
    level: np.ndarray


class Compensator:
    """The network's rate is a step function, so its integral is a sum over its jumps.

    A trigger makes one jump at each edge of a lag clock, so the work is events × cells. Time is cut
    wherever anything else changes. Jumps are summed between cuts and never over the whole window,
    which keeps rounding errors small.

    Args:
        like: A rate with the terms and the clocks of those to come.
        risk: The window, with the events that act as triggers.
        labels: For a clustered model, each event's label probabilities.
    """

    def __init__(self, like: Rate, risk: RiskSet, labels: Array) -> None:
        self._like, self._risk, self._labels = like, risk, labels
        self._exposures = Exposures(like.specs, risk, like.rhythm_clock)

    def at(self, t: np.ndarray, members: Iterable[Rate]) -> Totals:
        """The totals at sorted times, for the mean of some members that share a rhythm."""
        count, total = 0, np.zeros((2, len(t), 1))
        for batch in in_batches(members, self._risk):
            count, total = count + batch.num_members, total + self._totals(t, batch, 1)
        return Totals(*total[..., 0] / count)

    def by_member(self, t: np.ndarray, batch: Rate) -> Totals:
        """The totals of each of some rates `side_by_side`, shape (times, members)."""
        return self._totals(t, batch, batch.num_members)

    @numerics()
    def _totals(self, t: np.ndarray, batch: Rate, size: int) -> Totals:
        """Shape (times, size): with a column for each member, or one for their sum."""
        risk, cuts = self._risk, self._cuts(t)
        # Piece n of time ends at cut n. The first is all that came before the window.
        middle, length = np.append(cuts[0], (cuts[1:] + cuts[:-1]) / 2), np.diff(cuts)[:, None]
        change, partial = self._jumps(batch, cuts, size)
        excited = np.maximum(np.cumsum(change, axis=0), 0)
        background = self._background(batch, middle, size)
        pieces = np.maximum((excited[:-1] + background[1:]) * length + partial[1:], 0)
        pieces *= batch.rhythm_at(middle, risk.events.timeline).reshape(len(cuts), -1)[1:, :size]
        pieces *= np.searchsorted(risk.periods.ravel(), middle[1:, None]) % 2  # is it recorded?
        steps = Grouping(np.searchsorted(t, cuts[1:]), len(t) + 1).sum(pieces)[:-1]
        marks = np.searchsorted(cuts, t)
        return Totals(steps, excited[marks] + background[marks])

    def _cuts(self, t: np.ndarray) -> np.ndarray:
        """The times, and those at which a background, the rhythm or the risk set changes."""
        risk, events = self._risk, self._risk.events
        clocks = [s.clock for s in self._like.specs if not s.relation] + [self._like.rhythm_clock]
        window = events.t_start, events.t_end
        breaks = [clock.breaks(*window, events.timeline) for clock in clocks if clock]
        cuts = np.clip(np.concatenate([risk.epochs, risk.periods.ravel(), *breaks]), *window)
        return np.union1d(cuts, t)

    def _factored(self, batch: Rate, term: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """A term by row and cell, as weights (rows, size, J) and heights (size, J, cells)."""
        factors = batch.factors[term]
        if term == batch.labelled_reply:
            weights = np.tile(self._labels, batch.num_members)
        else:
            weights = self._exposures.pairs[term].weights(factors)
        levels = heights(batch.specs[term], factors) * (1.0 if self._risk.events.directed else 0.5)
        levels = levels.reshape(size, -1, levels.shape[1])
        return weights.reshape(-1, *levels.shape[:2]), levels

    def _background(self, batch: Rate, t: np.ndarray, size: int) -> np.ndarray:
        """The backgrounds' rate at some times, shape (times, size)."""
        epoch, total = np.searchsorted(self._risk.epochs[1:-1], t), np.zeros((len(t), size))
        for term, spec in enumerate(batch.specs):
            if spec.relation is None:
                weights, levels = self._factored(batch, term, size)
                cell = spec.clock.cell_at(t, self._risk.events.timeline) if spec.clock else 0
                met, place = np.unique(epoch * levels.shape[2] + cell, return_inverse=True)
                row, column = np.divmod(met, levels.shape[2])
                total += np.einsum("pmj,mjp->pm", weights[row], levels[..., column])[place]
        return total

    def _jumps(self, batch: Rate, cuts: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The sum of the jumps in each piece of time, and their integral up to its end."""
        sums, terms_of = np.zeros((len(cuts), 2 * size)), dict[Any, list[int]]()
        for term in range(len(batch.specs)):
            if isinstance(overlap := self._exposures.overlap(term), LagOverlap):
                terms_of.setdefault(overlap, []).append(term)
        scale = _GUIDES_PER_CUT * len(cuts) / (cuts[-1] - cuts[0] or 1.0)
        slots = ((cuts - cuts[0]) * scale).astype(np.int64)
        guide = np.searchsorted(slots, np.arange(slots[-1] + 2))
        search, work = (cuts, np.nextafter(cuts, -np.inf), guide, float(scale)), np.empty(size)
        for overlap, terms in terms_of.items():
            parts = [self._factored(batch, term, size) for term in terms]
            weights = np.concatenate([own for own, _ in parts], axis=2).swapaxes(0, 1)
            drops = np.diff(np.concatenate([own for _, own in parts], axis=1), prepend=0, append=0)
            starts = np.searchsorted(overlap.row, np.arange(overlap.num_rows + 1))
            step = max(_JUMPS_AT_ONCE // drops[:, 0].size, 1)
            for row in range(0, overlap.num_rows, step):
                jumps = np.ascontiguousarray(weights[:, row : row + step] @ drops)
                _add_jumps(starts[row:], overlap.spans, overlap.edges, jumps, search, work, sums)
        return sums[:, :size], sums[:, size:]


@compiled_in_place
def _add_jumps(
    starts: np.ndarray,
    spans: np.ndarray,
    edges: np.ndarray,
    jumps: np.ndarray,
    search: tuple,
    jump: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the jumps of each row's triggers, shape (members, rows, edges), to their pieces of time.

    A jump holds from just after its time. Its piece is found by a guide table over even slots.
    Successive triggers of a row whose jumps fall in one piece are added together.
    """
    (cuts, just_before, guide, scale), size = search, len(jump)
    for row in range(jumps.shape[1]):
        first, stop = starts[row], starts[row + 1]
        for edge in range(len(edges) if first < stop else 0):
            is_flat = True
            for member in range(size):
                jump[member] = jumps[member, row, edge]
                is_flat &= jump[member] == 0
            piece, count, held = 0, 0.0, 0.0
            for trigger in range(first, first if is_flat else stop + 1):
                when = np.inf
                if trigger < stop:
                    when = max(spans[trigger, 0] + edges[edge], spans[trigger, 1])
                    when = min(when, spans[trigger, 2])
                if when >= cuts[piece] or (piece and when < cuts[piece - 1]):
                    for member in range(size if count else 0):
                        sums[piece, member] += jump[member] * count
                    for member in range(size if count else 0):
                        sums[piece, size + member] += jump[member] * held
                    count = held = 0.0
                    if when >= cuts[-1]:
                        continue
                    slot = int(max(when - cuts[0], 0.0) * scale)
                    piece = bisect_left(just_before, guide[slot], guide[slot + 1], when)
                count, held = count + 1, held + (cuts[piece] - when)
