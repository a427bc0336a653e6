"""The pairs that each row of a term stands for, summed over without ever listing all N² of them.

`weights` gives each row's Σ sender × receiver × pair, shape (rows, K). Given each row's `load`,
the integral of its scaled curve, `gradient` gives a factor's exposure: the gradient of
Σ weights · load. `links` and `coefficients` write that sum out for a scan over the nodes.
`weights` also takes several draws side by side on the component axis.
"""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from contim_ppl.building.relations import End
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, TermSpec
from contim_ppl.support.arrays import Array, Grouping, namespace, product, ranges, take

OTHER: dict[str, End] = {"sender": "receiver", "receiver": "sender"}
_ENDS: tuple[End, ...] = ("sender", "receiver")
_MOST_IN_A_SCAN = 20_000_000


class Links(NamedTuple):
    """Σ weights · load as Σ over links of (a sum of senders) × (a sum of receivers), for i ≠ j.

    Attributes:
        size: How many links there are.
        summands: For the senders and for the receivers, the node and the link of each summand.
    """

    size: int
    summands: list[tuple[np.ndarray, np.ndarray]]


class ListedPairs:
    """Rows that each name one pair; or one node, whose partners' shares sum to one."""

    def __init__(self, spec: TermSpec, num_nodes: int, ends: dict[End, np.ndarray]) -> None:
        self._spec, self._num_nodes, self._ends = spec, num_nodes, ends
        self._index: dict[str, np.ndarray] = {str(end): nodes for end, nodes in ends.items()}
        self._sizes = dict.fromkeys(self._index, num_nodes)
        if spec.groups:
            group = np.array(spec.groups)
            self._index["pair"] = group[ends["sender"]] * spec.num_groups + group[ends["receiver"]]
            self._sizes["pair"] = spec.num_groups**2
        self._groupings = {s: Grouping(index, self._sizes[s]) for s, index in self._index.items()}
        self._rows = len(next(iter(ends.values())))

    def weights(self, factors: Factors) -> Array:
        weights = product(*(self._gather(factors, slot) for slot in self._index))
        return np.ones((self._rows, len(factors.scale))) if weights is None else weights

    def gradient(self, slot: str, factors: Factors, load: np.ndarray) -> Array:
        others = (self._gather(factors, other) for other in self._index if other != slot)
        return (
            self._groupings[slot].sum(product(load, *others)).reshape(getattr(factors, slot).shape)
        )

    def _gather(self, factors: Factors, slot: str) -> Array:
        table = getattr(factors, slot)
        return (
            None if table is None else take(table.reshape(-1, table.shape[-1]), self._index[slot])
        )

    @property
    def links(self) -> Links:
        """A row is a link."""
        return Links(self._rows, [(self._ends[end], np.arange(self._rows)) for end in _ENDS])

    def coefficients(self, end: str, factors: Factors, load: np.ndarray) -> Array:
        """What each summand's weights are multiplied by, shape (summands, K)."""
        pair = self._gather(factors, "pair") if self._spec.groups else None
        return product(load, pair) if end == "sender" else 1.0


class OpenPairs:
    """Rows that stand for all pairs at risk in an epoch; or if `keyed`, for all of one node's."""

    def __init__(self, spec: TermSpec, risk: RiskSet, keyed: End | None) -> None:
        self._spec, self._risk, self._keyed = spec, risk, keyed
        self._epochs, self._groups = len(risk.epochs) - 1, spec.num_groups
        self._group = np.array(spec.groups or np.zeros(risk.events.num_nodes), int)
        self._members, self._owner = Grouping(self._group, self._groups), risk.stays.owner
        # The epochs of each stay are first to stop, the latter excluded.
        self._first, self._stop = np.searchsorted(risk.epochs, risk.stays[1:])
        group, size = self._group[self._owner], (self._epochs + 1) * self._groups
        self._joins, self._leaves = (
            Grouping(epoch * self._groups + group, size) for epoch in (self._first, self._stop)
        )
        self._by_node = Grouping(self._owner, len(self._group))

    def weights(self, factors: Factors) -> Array:
        end = self._keyed or "sender"
        own, other, matrix = self._oriented(factors, end)
        xp = namespace(own, other, matrix)
        reach = xp.einsum("ghk,ehk->egk", matrix, self._totals(other))
        itself = own * other * self._diagonal(matrix)
        if self._keyed:
            weights = own[:, None] * reach.swapaxes(0, 1)[self._group] - itself[:, None]
        else:
            weights = (self._totals(own) * reach - self._totals(itself)).sum(axis=1)
        return xp.maximum(weights.reshape(-1, own.shape[1]), 0)

    def gradient(self, slot: str, factors: Factors, load: np.ndarray) -> Array:
        end = (self._keyed or "sender") if slot == "pair" else cast(End, slot)
        own, other, matrix = self._oriented(factors, end)
        # Shape (nodes, epochs, K) if keyed, else (1, epochs, K).
        load = load.reshape(-1, self._epochs, own.shape[1])
        own_load = load.sum(axis=1) if self._keyed else self._while_present(load[0][:, None])
        if slot == "pair":
            exposure = np.einsum("egk,ehk->ghk", self._loaded(own, load), self._totals(other))
            exposure[np.diag_indices(self._groups)] -= self._members.sum(own * other * own_load)
            return np.maximum(exposure if end == "sender" else exposure.swapaxes(0, 1), 0)
        if self._keyed == end:
            reach = np.einsum("ghk,ehk->gek", matrix, self._totals(other))
            exposure = (take(reach, self._group) * load).sum(axis=1)
        else:
            reach = np.einsum("ghk,ehk->egk", matrix, self._loaded(other, load))
            exposure = self._while_present(reach)
        exposure = exposure - other * (self._diagonal(matrix) * own_load)
        return self._masked(end, np.maximum(exposure, 0))

    def _oriented(self, factors: Factors, end: End) -> tuple[Array, Array, Array]:
        """The weights at `end`, those at the other end, and the pair matrix from `end`."""
        ones = np.broadcast_to(1.0, (len(self._group), len(factors.scale)))
        matrix = ones[None, :1] if factors.pair is None else factors.pair
        weights = ((e, getattr(factors, e)) for e in (end, OTHER[end]))
        own, other = (self._masked(e, ones if w is None else w) for e, w in weights)
        return own, other, matrix if end == "sender" else matrix.swapaxes(0, 1)

    def _masked(self, end: End, weights: Array) -> Array:
        return weights * self._risk.able[end][:, None] if self._bipartite else weights

    @cached_property
    def _bipartite(self) -> bool:
        return self._risk.events.bipartite

    def _diagonal(self, matrix: Array) -> Array:
        return matrix[self._group, self._group] if self._groups > 1 else matrix[0]

    def _totals(self, weights: Array) -> Array:
        """Each group's weight that is present in each epoch, shape (epochs, groups, K)."""
        if not self._risk.changes:
            return self._members.sum(weights)[None]
        weights = take(weights, self._owner)
        change = self._joins.sum(weights) - self._leaves.sum(weights)
        return change.reshape(-1, self._groups, weights.shape[1])[:-1].cumsum(axis=0)

    def _loaded(self, weights: np.ndarray, load: np.ndarray) -> np.ndarray:
        """`_totals` of the keyed end's weights times their load."""
        if not self._keyed:
            return self._totals(weights) * load[0][:, None]
        summed = self._members.sum((weights[:, None] * load).reshape(len(weights), -1))
        return summed.reshape(self._groups, self._epochs, -1).swapaxes(0, 1)

    def _while_present(self, values: np.ndarray) -> np.ndarray:
        """Each node's sum over its epochs of values of shape (epochs, groups or 1, K)."""
        is_grouped = values.shape[1] > 1
        if not self._risk.changes:
            return values[0, self._group if is_grouped else 0]
        group = self._group[self._owner] if is_grouped else 0
        running = np.concatenate([np.zeros_like(values[:1]), values.cumsum(axis=0)])
        return self._by_node.sum(running[self._stop, group] - running[self._first, group])

    @property
    def links(self) -> Links:
        """A link is an epoch and a group of receivers."""
        node, epoch = self._presence
        every_group = (self._groups * epoch[:, None] + np.arange(self._groups)).ravel()
        senders = np.repeat(node, self._groups), every_group
        receivers = node, self._groups * epoch + self._group[node]
        return Links(self._epochs * self._groups, [senders, receivers])

    def coefficients(self, end: str, factors: Factors, load: np.ndarray) -> Array:
        """What each summand's weights are multiplied by, shape (summands, K)."""
        node, epoch = self._presence
        own = self._risk.able[cast(End, end)][node, None]
        if end == (self._keyed or "sender"):
            own = own * take(load, node * self._epochs + epoch if self._keyed else epoch)
        if end == "receiver" or factors.pair is None:
            return own
        return (own[:, None] * take(factors.pair, self._group[node])).reshape(-1, load.shape[1])

    @cached_property
    def _presence(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node with each of its epochs."""
        nodes, components = len(self._group), self._spec.components
        if not self._risk.changes:
            return np.arange(nodes), np.zeros(nodes, int)
        if nodes * self._epochs * self._groups * components > _MOST_IN_A_SCAN:
            raise ValueError(
                f"Term {self._spec.name!r} has one site for senders and receivers, and its "
                f"{nodes:,} nodes join or leave at {self._epochs:,} different times: too many to "
                "sample. Round those times, give senders and receivers a site each, or use vi()."
            )
        length = self._stop - self._first
        return np.repeat(self._owner, length), ranges(self._first, length)


class PairsBySender:
    """`OpenPairs` for a network-wide relation whose component k has sender k's triggers alone."""

    def __init__(self, spec: TermSpec, risk: RiskSet) -> None:
        self._open, self._components = OpenPairs(spec, risk, None), spec.components
        self._own = np.eye(risk.events.num_nodes, spec.components)[:, None]

    def weights(self, factors: Factors) -> Array:
        own = np.tile(self._own, len(factors.scale) // self._components)
        return (own * self._open.weights(factors)).reshape(-1, len(factors.scale))

    def gradient(self, slot: str, factors: Factors, load: np.ndarray) -> Array:
        return self._open.gradient(slot, factors, self._own_load(load))

    @property
    def links(self) -> Links:
        return self._open.links

    def coefficients(self, end: str, factors: Factors, load: np.ndarray) -> Array:
        return self._open.coefficients(end, factors, self._own_load(load))

    def _own_load(self, load: np.ndarray) -> np.ndarray:
        return (self._own * load.reshape(len(self._own), -1, self._components)).sum(axis=0)
