"""How well a forecast ranks the pairs that went on to have an event."""

import numpy as np

from contim_ppl.building.relations import PAIR, Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.forecasting.forecast import Forecast

_MOST_PAIRS = 300_000  # scored for the AUC; beyond this, a sample of the quiet pairs
_MOST_RANKED, _MOST_CANDIDATES = 1000, 2_000_000
_FEWEST_RANKED = 50
_ROUNDING = 1e-13


def auc(positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive scores above a negative, with ties counting half."""
    negative = np.sort(negative)
    low, high = _tied_with(positive)
    below = np.searchsorted(negative, low) + np.searchsorted(negative, high, "right")
    return float(below.mean() / (2 * len(negative)))


def _tied_with(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The range of values that equal each score but for rounding."""
    return scores - _ROUNDING * abs(scores), scores + _ROUNDING * abs(scores)


class LinkTask:
    """The pairs of one window that are scored, the same for every forecast.

    Args:
        events: The window, with what came in it.
        rng: Samples the pairs where there are too many.

    Attributes:
        is_usable: Whether some pairs at risk had an event and some had none.
    """

    def __init__(self, events: EdgeEvents, rng: np.random.Generator) -> None:
        self._events, self._risk, size = events, RiskSet(events), events.num_nodes
        came = Edges.of(events).at(self._risk.scored).as_triggers(events.directed)
        self._linked = np.unique(came.key(PAIR, size))
        is_there = np.isin(np.arange(size), self._risk.stays.owner)
        ends = [np.flatnonzero(able & is_there) for able in self._risk.able.values()]
        self._receivers = ends[1]
        if len(ends[0]) * len(ends[1]) <= _MOST_PAIRS:
            i, j = (grid.ravel() for grid in np.meshgrid(*ends))
        else:
            i, j = (rng.choice(nodes, _MOST_PAIRS) for nodes in ends)
        is_quiet = self._is_quiet(i, j)
        self._quiet = i[is_quiet], j[is_quiet]
        ranked = np.clip(_MOST_CANDIDATES // max(len(ends[1]), 1), _FEWEST_RANKED, _MOST_RANKED)
        self._ranked = np.sort(rng.permutation(self._linked)[:ranked])
        self._senders = np.unique(self._ranked // size)
        self._is_rival = self._is_quiet(self._senders[:, None], self._receivers)
        self.is_usable = bool(len(self._linked) and is_quiet.any())

    def scores(self, forecast: Forecast) -> dict[str, float]:
        """The AUC, and the mean reciprocal rank and top-ten share of the true receivers."""
        nodes, size = self._events.nodes, self._events.num_nodes

        def probability(i: np.ndarray, j: np.ndarray) -> np.ndarray:
            return forecast.probability(nodes[i], nodes[j])

        sender, receiver = np.divmod(self._ranked, size)
        grid = probability(self._senders[:, None], self._receivers)
        rivals = np.where(self._is_rival, grid, -1.0)[np.searchsorted(self._senders, sender)]
        low, high = _tied_with(probability(sender, receiver)[:, None])
        # A tie is broken at random, so the rank is uniform over above + 1, ..., above + tied.
        above = np.count_nonzero(rivals > high, axis=1)
        tied = np.count_nonzero(rivals >= low, axis=1) - above + 1
        harmonic = np.append(0, np.cumsum(1 / np.arange(1, size + 2)))
        return {
            "auc": auc(probability(*np.divmod(self._linked, size)), probability(*self._quiet)),
            "mrr": float(np.mean((harmonic[above + tied] - harmonic[above]) / tied)),
            "hits_at_10": float(np.mean(np.clip((10 - above) / tied, 0, 1))),
        }

    def _is_quiet(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Whether each pair was at risk and had no event."""
        is_linked = np.isin(i * self._events.num_nodes + j, self._linked)
        return self._risk.can_meet(i, j) & ~is_linked
