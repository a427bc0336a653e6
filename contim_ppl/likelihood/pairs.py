"""The pairs that each row of a term stands for, summed over without ever listing all N² of them.

`weights` gives each row's Σ sender × receiver × pair, shape (rows, K). Given each row's `load`,
the integral of its scaled curve, `pull` gives a factor's exposure: the gradient of
Σ weights · load. `ordered_pull` is the same for one end, as a function of the other end's weights,
and counts only each node's lower or higher partners.
`weights` also takes several draws side by side on the component axis.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, cast

import numpy as np
from scipy import sparse

from contim_ppl.building.relations import End
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, TermSpec
from contim_ppl.support.arrays import Array, Grouping, namespace, product, ranges, take

Among = Literal["lower", "higher"]
Linear = Callable[[np.ndarray], np.ndarray]
OTHER: dict[str, End] = {"sender": "receiver", "receiver": "sender"}
_MOST_IN_A_SCAN = 20_000_000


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

    def pull(self, slot: str, factors: Factors, load: np.ndarray) -> Array:
        others = (self._gather(factors, other) for other in self._index if other != slot)
        return (
            self._groupings[slot].sum(product(load, *others)).reshape(getattr(factors, slot).shape)
        )

    def _gather(self, factors: Factors, slot: str) -> Array:
        table = getattr(factors, slot)
        return (
            None if table is None else take(table.reshape(-1, table.shape[-1]), self._index[slot])
        )

    def ordered_pull(self, end: End, factors: Factors, load: np.ndarray, among: Among) -> Linear:
        rows, entries = self._halves[(end == "sender") == (among == "lower")]
        pair = self._gather(factors, "pair") if self._spec.groups else None
        size = self._num_nodes * load.shape[1]
        places = entries[end], entries[OTHER[end]]
        matrix = sparse.coo_array((take(product(load, pair), rows).ravel(), places), (size, size))
        return lambda other: (matrix @ other.ravel()).reshape(other.shape)

    @cached_property
    def _halves(self) -> list[tuple[np.ndarray, dict[End, np.ndarray]]]:
        """The rows whose sender is the lower node, then the rest, and their ends' flat entries."""
        falling, size = self._ends["sender"] > self._ends["receiver"], self._spec.components
        components = np.arange(size, dtype=np.int32)
        return [
            (rows, {e: (n[rows, None] * size + components).ravel() for e, n in self._ends.items()})
            for rows in map(np.flatnonzero, (~falling, falling))
        ]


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

    def pull(self, slot: str, factors: Factors, load: np.ndarray) -> Array:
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

    def ordered_pull(self, end: End, factors: Factors, load: np.ndarray, among: Among) -> Linear:
        (present, member), matrix = self._scan_masks, self._oriented(factors, end)[2]
        loaded = present * load.reshape(-1, self._epochs, matrix.shape[2])
        gives, takes = (loaded, present) if self._keyed == OTHER[end] else (present, loaded)
        order = slice(None, None, 1 if among == "lower" else -1)
        # Shape (nodes, epochs, groups, K), in the order of the running sum.
        gives = ((gives * self._risk.able[OTHER[end]][:, None, None])[:, :, None] * member)[order]
        takes = takes * self._risk.able[end][:, None, None]
        takes = (takes[:, :, None] * take(matrix, self._group)[:, None])[order]

        def pull(other: np.ndarray) -> np.ndarray:
            running = np.cumsum(gives * other[order, None, None], axis=0)
            exposure = np.zeros(other.shape)
            exposure[1:] = np.einsum("iegk,iegk->ik", running[:-1], takes[1:])
            return exposure[order]

        return pull

    @cached_property
    def _scan_masks(self) -> tuple[np.ndarray, np.ndarray]:
        nodes, components = len(self._group), self._spec.components
        if self._epochs > 1 and nodes * self._epochs * self._groups * components > _MOST_IN_A_SCAN:
            raise ValueError(
                f"Term {self._spec.name!r} has one site for senders and receivers, and its "
                f"{nodes:,} nodes join or leave at {self._epochs:,} different times: too many to "
                "sample. Round those times, give senders and receivers a site each, or use vi()."
            )
        present, length = (
            np.full((nodes, self._epochs), not self._risk.changes),
            self._stop - self._first,
        )
        present[np.repeat(self._owner, length), ranges(self._first, length)] = True
        member = self._group[:, None] == np.arange(self._groups)
        return present[..., None] * 1.0, member[:, None, :, None] * 1.0


class PairsBySender:
    """`OpenPairs` for a network-wide relation whose component k has sender k's triggers alone."""

    def __init__(self, spec: TermSpec, risk: RiskSet) -> None:
        self._open, self._components = OpenPairs(spec, risk, None), spec.components
        self._own = np.eye(risk.events.num_nodes, spec.components)[:, None]

    def weights(self, factors: Factors) -> Array:
        own = np.tile(self._own, len(factors.scale) // self._components)
        return (own * self._open.weights(factors)).reshape(-1, len(factors.scale))

    def pull(self, slot: str, factors: Factors, load: np.ndarray) -> Array:
        return self._open.pull(slot, factors, self._own_load(load))

    def ordered_pull(self, end: End, factors: Factors, load: np.ndarray, among: Among) -> Linear:
        return self._open.ordered_pull(end, factors, self._own_load(load), among)

    def _own_load(self, load: np.ndarray) -> np.ndarray:
        return (self._own * load.reshape(len(self._own), -1, self._components)).sum(axis=0)
