"""Each pair's expected count, and its hazard: minus the log probability that it has no event.

The history and the simulated events are triggers whose kernels are integrated exactly, the latter
with the weight 1/draws. Cascades arrive as a Poisson process, so a pair's hazard is the expected
number of cascades that reach it. Within a cascade, triggers therefore count only until one of them
has a child on the pair. What they add afterwards is the *surplus*, which the hazard leaves out.

What a pair's simulated events do to that pair and its reverse is their *echo*. It is noisy where
few draws reach the pair, so there it is shrunk towards the echo of all such pairs.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from contim_ppl.building.partners import ContactIndex
from contim_ppl.building.relations import PAIR, Edges, End, Relation, Triggers
from contim_ppl.building.risk import RiskSet
from contim_ppl.forecasting.cascades import Cascades, Futures
from contim_ppl.forecasting.pair_integrals import PairIntegrals, stretches
from contim_ppl.forecasting.pair_table import PairTable
from contim_ppl.forecasting.rates import ForecastRates
from contim_ppl.likelihood.prediction import with_new_nodes
from contim_ppl.support.arrays import Grouping, numerics, take

_HISTORY_ENTRIES = 4_000_000
_ARRIVALS_TO_TRUST = 10.0  # simulated arrivals at which a pair's own echo gets half the weight


class PairForecast(NamedTuple):
    """The two tables of a window. Those of an undirected network are symmetric."""

    expected: PairTable
    hazard: PairTable


@numerics()
def pair_forecast(rates: ForecastRates, futures: Futures, risk: RiskSet) -> PairForecast:
    """The tables for the window and the nodes of `risk`."""
    sample, reached = futures.sample, _Reached(futures.sample, risk)
    arrivals, echo, surplus = _integrate(rates, futures, risk, reached)
    relations = (spec.relation for spec in rates.mean.specs)
    is_echo = np.array([bool(relation and not relation.free) for relation in relations])
    counts = reached.counts(~is_echo[sample.events.term] | (sample.parent < 0))
    if not risk.events.directed:
        arrivals = PairTable.total([arrivals, arrivals.flipped()])
        echo, surplus = (x + x[reached.reverse] for x in (echo, surplus))
    table = partial(_with_echo, arrivals, reached, counts, futures.sample_size)
    return PairForecast(table(echo), table(echo - surplus))


def _integrate(
    rates: ForecastRates, futures: Futures, risk: RiskSet, reached: "_Reached"
) -> tuple[PairTable, np.ndarray, np.ndarray]:
    """All that arrives at each pair but its echo; and the reached pairs' echo and surplus."""
    rate = with_new_nodes(rates.at_level(rates.mean, futures.level), risk).keeping_ticks()
    events, sample, size = risk.events, futures.sample, risk.events.num_nodes
    simulated = sample.events.edges.as_triggers(events.directed)
    probs = rate.label_probs
    labels = None if probs is None else np.eye(len(probs))[sample.events.label]
    contacts = ContactIndex(Edges.of(events), size)
    tables: list[PairTable] = []
    echo, surplus = np.zeros((2, len(reached.pairs.t)))
    for stretch in stretches(risk):
        integrals = PairIntegrals(rate, stretch, contacts)
        sums = _add_history(integrals, rates.label_probs, tables)
        for term, load in integrals.loads(simulated, labels).items():
            relation = rate.specs[term].relation
            assert relation is not None
            load, weights = load / futures.sample_size, integrals.weights(term, *reached.pairs[:2])
            surplus += (reached.surplus_load(relation, load) * weights).sum(axis=1)
            if relation.free:
                sums[term] = sums[term] + _by_key(simulated, relation, load, size)
            else:
                echo += (reached.echo_load(relation, load) * weights).sum(axis=1)
        tables.append(integrals.open_table(sums))
    return PairTable.total(tables), echo, surplus


def _add_history(
    integrals: PairIntegrals, labels: np.ndarray | None, tables: list[PairTable]
) -> dict[int, np.ndarray]:
    """Add the history's pair relations to the tables, and return the others' loads by key."""
    events, specs = integrals.risk.events, integrals.rate.specs
    history, size = Edges.of(events).as_triggers(events.directed), events.num_nodes
    sums: dict[int, np.ndarray] = defaultdict(float)  # type: ignore[arg-type]
    step = _HISTORY_ENTRIES // sum(spec.components for spec in specs)
    for start in range(0, len(history.t), step):
        rows = slice(start, start + step)
        triggers, probs = history.at(rows), None if labels is None else labels[rows]
        for term, load in integrals.loads(triggers, probs).items():
            relation = specs[term].relation
            assert relation is not None
            if relation.free:
                sums[term] = sums[term] + _by_key(triggers, relation, load, size)
            else:
                i, j = (getattr(triggers, end) for end in relation.target)
                values = (load * integrals.weights(term, i, j)).sum(axis=1)
                tables.append(PairTable.of_pairs(size, i, j, values))
    return sums


def _by_key(triggers: Edges, relation: Relation, load: np.ndarray, size: int) -> np.ndarray:
    return Grouping(triggers.key(relation.trigger, size), size if relation.trigger else 1).sum(load)


class _Reached:
    """The pairs with a simulated event either way round, and where each cascade first hits one.

    Attributes:
        pairs: Sorted by sender and receiver. Their times are unused.
        reverse: The row of each pair's reverse.
    """

    def __init__(self, sample: Cascades, risk: RiskSet) -> None:
        self._size, self._directed = risk.events.num_nodes, risk.events.directed
        self._triggers = triggers = sample.events.edges.as_triggers(self._directed)
        self._event = np.arange(len(triggers.t)) // (1 if self._directed else 2)
        self._root, self._indices = sample.root[self._event], dict[tuple[End, ...], Triggers]()
        both = [way.key(PAIR, self._size) for way in (triggers, triggers.flipped())]
        keys, inverse = np.unique(np.concatenate(both), return_inverse=True)
        self._pair, i, j = inverse[: len(triggers.t)], *np.divmod(keys, self._size)
        self.pairs = Edges(i, j, np.zeros(len(keys)))
        self.reverse = np.searchsorted(keys, j * self._size + i)

        rows = np.flatnonzero(triggers.t > risk.events.t_start)
        visit = self._root[rows] * len(keys) + self._pair[rows]
        parent = sample.parent[self._event[rows]]
        order = np.lexsort((parent, visit))
        rows, visit, parent = rows[order], visit[order], parent[order]
        is_first = np.diff(visit, prepend=-1) > 0
        hit = np.cumsum(is_first) - 1
        self._hits, self._hit_parent = rows[is_first], parent[is_first]
        twins = np.bincount(hit, parent == self._hit_parent[hit])
        # The first of n children comes, on average, after 1/(n + 1) of their parent's load.
        self._spent = 1 / (twins + 1)

    def counts(self, is_counted: np.ndarray) -> np.ndarray:
        """How many of some events each pair has."""
        return np.bincount(self._pair, is_counted[self._event], len(self.reverse))

    def echo_load(self, relation: Relation, load: np.ndarray) -> np.ndarray:
        """Each pair's load from all its triggers under a pair relation."""
        own = Grouping(self._pair, len(self.reverse)).sum(load)
        return own if relation.trigger == relation.target else own[self.reverse]

    def surplus_load(self, relation: Relation, load: np.ndarray) -> np.ndarray:
        """Each pair's load from the triggers that come after their cascade has reached it."""
        hits, room = self._hits, self._size ** len(relation.trigger)
        if relation.trigger not in self._indices:
            key = self._root * room + self._triggers.key(relation.trigger, self._size)
            self._indices[relation.trigger] = Triggers(key, self._event.astype(float))
        # Within a cascade, an event's row stands in for its time.
        triggers = self._indices[relation.trigger]
        running = np.zeros((len(load) + 1, load.shape[1]))
        wanted = self._root[hits] * room + self._triggers.at(hits).key(relation.target, self._size)
        np.cumsum(take(load, triggers.order), axis=0, out=running[1:])
        low, stop = (triggers.before(wanted, self._hit_parent + after)[1] for after in (0, np.inf))
        rows = np.flatnonzero(stop > low)
        high = triggers.before(wanted[rows], self._hit_parent[rows] + 1)[1]
        # All from the parent on, less the part of the parent's own that was spent.
        signs = np.concatenate([np.ones(len(rows)), self._spent[rows] - 1, -self._spent[rows]])
        places = np.tile(self._pair[hits[rows]], 3), np.concatenate([stop[rows], low[rows], high])
        return sparse.coo_array((signs, places), (len(self.reverse), len(running))) @ running


def _with_echo(
    arrivals: PairTable, reached: _Reached, counts: np.ndarray, draws: int, echo: np.ndarray
) -> PairTable:
    """The arrivals plus their echo: the simulated one where it is trusted, else the typical one."""
    (i, j, _), reverse = reached.pairs, reached.reverse
    mean = arrivals.at(i, j)
    trust = 1 - _ARRIVALS_TO_TRUST / (_ARRIVALS_TO_TRUST + draws * (mean + mean[reverse]))
    design = np.column_stack([counts, counts[reverse]])
    weight = np.sqrt((1 - trust) / np.maximum(design.sum(axis=1), 1))
    again, back = np.linalg.lstsq(design * weight[:, None], echo * draws * weight)[0]
    again, back = max(again + min(back, 0), -0.9), max(back, 0)
    own = trust * (echo - again * mean - back * mean[reverse])
    tables = [arrivals.times(1 + again), PairTable.of_pairs(len(arrivals.left), i, j, own)]
    return PairTable.total([*tables, arrivals.flipped().times(back)] if back else tables)
