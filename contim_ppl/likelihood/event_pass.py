"""The pass: allocates fixed points to their causes, and returns every factor's counts."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, Slots, TermSpec
from contim_ppl.likelihood.pass_loop import CHUNK, UNUSED, allocate
from contim_ppl.likelihood.tables import Tables
from contim_ppl.support.arrays import Array, padded, slices

_FEWEST_TO_SHARD = 4096  # points for each device
_POINTS_AT_ONCE = 512 * CHUNK  # while the columns are built
_INDICES, _SHARES, _LAGS = range(3)


class Allocation(NamedTuple):
    """Σ log rate; each factor's counts; and with labels, each event's shares of the causes."""

    log_sum: float
    counts: list[Factors]
    shares: np.ndarray


def heights(spec: TermSpec, factors: Factors) -> Array:
    """Scale × curve × envelope, shape (K, cells); one cell if the term has no curve."""
    scale = factors.scale[:, None]
    return scale if spec.clock is None else scale * factors.curve * spec.clock.envelope


class EventPass:
    """Allocations of fixed points, for any values of the terms' factors.

    Args:
        specs: The terms.
        risk: The risk set of the events that act as triggers.
        points: What is allocated.
        may_shard: Whether each of `jax.devices()` stands for a share of the points. A process
            builds those of its own devices alone, and runs each on a thread.
    """

    def __init__(
        self, specs: Sequence[TermSpec], risk: RiskSet, points: Edges, may_shard: bool = False
    ) -> None:
        self.specs, self.size, self._ways = tuple(specs), len(points.t), 2 - risk.events.directed
        self.slices = slices(spec.components for spec in specs)
        self._recipes: list[dict[Hashable, tuple[Any, ...]]] = [{}, {}, {}]
        self._columns = [self._columns_of(s, way) for way in range(self._ways) for s in specs]
        self._causes: Array = None
        is_sharded = may_shard and self.size >= _FEWEST_TO_SHARD * jax.device_count()
        devices = jax.devices() if is_sharded else jax.local_devices()[:1]
        share, tables = -(-self.size // len(devices)), Tables(specs, risk)
        self._shards = [
            (part, self._built(tables, points.at(part)))
            for number, device in enumerate(devices)
            if device.process_index == jax.process_index()
            for part in [slice(number * share, (number + 1) * share)]
        ]
        self.spans_processes = len(self._shards) < len(devices)

    def allocate(
        self,
        factors: Sequence[Factors],
        rng: np.random.Generator | None = None,
        labelled: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Allocation:
        """Allocate the points to their causes: in expectation, or at random with an `rng`.

        `labelled` has what each point's rate from each component is multiplied by, and the rate of
        one more cause. Each point's shares of all those are then returned too.
        """
        tables = [
            (*own[1:4], heights(spec, own) / self._ways)
            for spec, own in zip(self.specs, factors, strict=True)
        ]
        flat = [np.ravel(() if table is None else table) for own in tables for table in own]
        values, parts = np.concatenate([*flat, [0.0]], dtype=float), slices(map(len, flat))
        if self._causes is None:
            self._causes = self._lay_out(parts)
        uniform = np.empty(0) if rng is None else 1 - rng.random(self.size)
        boost, outside = labelled or (np.empty((0, 0)), np.empty(0))
        shares = np.zeros((len(boost), len(self._causes) + 1))

        def run(part: slice, columns: list[np.ndarray]) -> np.ndarray:
            counts, scratch = np.zeros(len(values)), np.empty((2, len(self._causes) + 1, CHUNK))
            size, given = len(range(self.size)[part]), (uniform[part], boost, outside)
            arguments: Any = self._causes, *columns, size, values, *given, scratch, counts, shares
            counts[-1] = allocate(*arguments)
            return counts

        if len(self._shards) == 1:
            counts = run(*self._shards[0])
        else:
            with ThreadPoolExecutor(len(self._shards)) as pool:
                counts = np.sum([*pool.map(run, *zip(*self._shards, strict=True))], axis=0)
        counts = process_allgather(counts).sum(axis=0) if self.spans_processes else counts
        found = iter(parts)
        by_term = [[_shaped(counts[next(found)], table) for table in own] for own in tables]
        return Allocation(counts[-1], [Slots(own[3].sum(axis=1), *own) for own in by_term], shares)

    def _columns_of(self, spec: TermSpec, way: int) -> tuple[int, ...]:
        """A term's columns of senders, receivers, groups, cells, partner shares and lag counts."""

        def column(kind: int, name: Hashable, width: int, build: Any, *arguments: Any) -> int:
            recipes = self._recipes[kind]
            first = sum(own[1] for own in recipes.values())
            return recipes.setdefault((name, way), (first, width, way, build, arguments))[0]

        relation, clock, rules, size = spec.relation, spec.clock, spec.partners, spec.components
        ends = [column(_INDICES, end, 1, lambda _, p, n: p[n], end) for end in (0, 1)]
        groups = cells = shares = lags = UNUSED
        if spec.groups:
            groups = column(_INDICES, spec.groups, 1, Tables.groups, spec.groups)
        if relation is None or clock is None:
            cells = column(_INDICES, clock, 1, Tables.cells, clock)
        else:
            width = clock.size * (size if relation.by_sender else 1)
            lags = column(_LAGS, (relation, clock, width), width, Tables.lag_counts, spec)
        if relation and rules:
            end = relation.free[0]
            shares = column(_SHARES, (end, rules), size, Tables.shares, end, rules)
        return *ends, groups, cells, shares, lags

    def _built(self, tables: Tables, points: Edges) -> list[np.ndarray]:
        """The three kinds of column, each of shape (chunks, columns, CHUNK)."""
        lags = (tables.lag_counts(points.at(slice(0)), s) for s in self.specs if s.relation)
        types: list[Any] = [np.uint32, float, np.result_type(np.uint16, *lags)]
        arrays = []
        for recipes, dtype in zip(self._recipes, types, strict=True):
            widths = sum(own[1] for own in recipes.values())
            arrays.append(np.empty((-(-len(points.t) // CHUNK), widths, CHUNK), dtype))
            for start in range(0, len(points.t), _POINTS_AT_ONCE):
                part = points.at(slice(start, start + _POINTS_AT_ONCE))
                chunks = arrays[-1][start // CHUNK : (start + _POINTS_AT_ONCE) // CHUNK]
                for first, width, way, build, arguments in recipes.values():
                    rows = build(tables, part.flipped() if way else part, *arguments)
                    rows = padded(rows, len(chunks) * CHUNK).reshape(-1, CHUNK, width)
                    chunks[:, first : first + width] = rows.swapaxes(1, 2)
        return arrays

    def _lay_out(self, parts: list[slice]) -> np.ndarray:
        """The table of causes that `pass_loop` reads, given where each factor's values are."""
        causes = []
        for number, (*indices, shares, lags) in enumerate(self._columns):
            term = number % len(self.specs)
            spec, own = self.specs[term], parts[4 * term : 4 * term + 4]
            cells, by_sender = spec.clock.size if spec.clock else 1, spec.relation and spec.by_type
            for k in range(spec.components):
                lookups = [
                    (column if part.stop > part.start else UNUSED, part.start + k, spec.components)
                    for column, part in zip(indices[:3], own, strict=False)
                ]
                lookups.append((indices[3], own[3].start + k * cells, 1))
                share, lag = shares + k * bool(spec.partners), lags + k * cells * bool(by_sender)
                causes.append([*lookups, (share, lag, cells if spec.relation else 0)])
        return np.array(causes, np.int64)


def _shaped(counts: np.ndarray, like: Array) -> Array:
    return None if like is None else counts.reshape(like.shape)
