"""Runs the pass for some terms at some points, on one device or sharded over many."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Factors, Slots, TermSpec
from contim_ppl.likelihood import scan
from contim_ppl.likelihood.scan import Chunk, Layout, Packed
from contim_ppl.likelihood.tables import Tables
from contim_ppl.support.arrays import Array, Grouping, assigned, bucket, namespace, padded, take

# Events at a time: few enough for a CPU's cache, or enough to keep an accelerator busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2048, 262_144
_AXIS = "events"


class Allocation(NamedTuple):
    """Σ log rate; each factor's counts; and with labels, each event's shares of the causes."""

    log_sum: float
    counts: list[Factors]
    shares: np.ndarray | None


class EventPass:
    """Rates and allocations of fixed points, for any values of the terms' factors.

    Args:
        specs: The terms.
        risk: The risk set of the events that act as triggers.
        points: Where rates are wanted.
        devices: Where the points' tables are kept, a share on each; a process builds only those
            of its own devices. With none they stay in NumPy, as `log_sum` needs under a trace.
    """

    def __init__(
        self, specs: Sequence[TermSpec], risk: RiskSet, points: Edges, devices: Sequence[Any] = ()
    ) -> None:
        self.specs, self.size = tuple(specs), len(points.t)
        self._num_nodes, self._ways = risk.events.num_nodes, 1 if risk.events.directed else 2
        self._devices = list(devices)
        self._mesh = Mesh(np.array(devices), (_AXIS,)) if len(devices) > 1 else None
        self._share = -(-self.size // max(len(devices), 1))
        rows = max(bucket(self._share), 64)
        self._chunk = min(
            rows, _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
        )
        self._rows = -(-rows // self._chunk) * self._chunk
        # With few points in a large network, only their own nodes' weights are worth packing.
        is_few = 4 * self.size < self._num_nodes
        self._nodes = np.union1d(points.sender, points.receiver) if is_few else None
        tables = Tables(specs, risk)
        self.layout = tables.layout
        self.slices = scan.component_slices(self.layout)

        def build(part: slice) -> Chunk:
            own = points.at(part)
            ends = own[:2] if self._nodes is None else np.searchsorted(self._nodes, own[:2])
            columns = (padded(end.astype(np.int32), self._rows) for end in ends)
            valid = np.arange(self._rows) < len(own.t)
            return Chunk(*columns, valid, tables.columns(own, self._rows))  # type: ignore[call-arg]

        self._chunks = self._place(build)

    def log_sum(self, factors: Sequence[Factors]) -> Array:
        """Σ log rate, differentiable at the cost of one pass."""
        chunks = self._chunks

        @jax.custom_jvp
        def total(packed: Packed) -> Array:
            return scan.allocate(self.layout, packed, chunks)[0]

        @total.defjvp
        def tangent(primals: tuple[Packed], tangents: tuple[Packed]) -> tuple[Array, Array]:
            # The rate is linear in each factor, so the gradient is count / factor.
            value, counts, _ = scan.allocate(self.layout, primals[0], chunks)
            leaves = zip(*map(jax.tree.leaves, (counts, primals[0], tangents[0])), strict=True)
            return value, sum(jnp.sum(n / jnp.where(x > 0, x, 1) * dx) for n, x, dx in leaves)

        return total(jax.tree.map(jnp.asarray, self._pack(factors)))

    def allocate(
        self,
        factors: Sequence[Factors],
        rng: np.random.Generator | None = None,
        boost: np.ndarray | None = None,
        outside: np.ndarray | None = None,
    ) -> Allocation:
        """Allocate the points to their causes: in expectation, or at random with an `rng`."""
        inputs = {
            "uniform": None if rng is None else 1 - rng.random(self.size),
            "boost": boost,
            "outside": outside,
        }
        given = {name: column for name, column in inputs.items() if column is not None}
        placed = self._place(
            lambda part: {name: padded(own[part], self._rows) for name, own in given.items()}, True
        )
        run = _compiled(scan.allocate, self.layout, self._mesh)
        result = run(self._pack(factors), self._chunks._replace(**placed))
        log_sum, counts, shares = jax.tree.map(np.asarray, result)
        if shares is not None:
            shares = shares.reshape(self._rows, -1)[: self.size]
        return Allocation(float(log_sum), self._unpack(counts), shares)

    def _place(self, build: Callable[[slice], Any], is_used_once: bool = False) -> Any:
        """Build each local device's share of per-event arrays, cut into chunks."""

        def share(number: int) -> Any:
            arrays = build(slice(number * self._share, (number + 1) * self._share))
            return jax.tree.map(lambda x: x.reshape(-1, self._chunk, *x.shape[1:]), arrays)

        if not self._devices or (is_used_once and self._mesh is None):
            return share(0)
        shares = [
            jax.device_put(share(number), device)
            for number, device in enumerate(self._devices)
            if device.process_index == jax.process_index()
        ]
        if self._mesh is None:
            return shares[0]
        sharding = NamedSharding(self._mesh, PartitionSpec(_AXIS))

        def join(*parts: Array) -> Array:
            shape = (len(self._devices) * len(parts[0]), *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

        return jax.tree.map(join, *shares)

    def _pack(self, factors: Sequence[Factors]) -> Packed:
        xp, nodes = namespace(*jax.tree.leaves(factors)), self._nodes
        used = self._num_nodes if nodes is None else len(nodes)
        size = max(bucket(self._num_nodes if nodes is None else 2 * self.size), 256)

        def table(end: str) -> Array:
            packed = xp.ones((size, self.slices[-1].stop))
            for part, weights in zip(self.slices, (getattr(f, end) for f in factors), strict=True):
                if weights is not None:
                    own = weights if nodes is None else take(weights, nodes)
                    packed = assigned(packed, np.s_[:used, part], own)
            return packed

        return Packed(
            table("sender"),
            table("receiver"),
            tuple(heights(s, f) / self._ways for s, f in zip(self.specs, factors, strict=True)),
            tuple(None if f.pair is None else f.pair.reshape(-1, len(f.scale)) for f in factors),
        )

    def _unpack(self, counts: Packed) -> list[Factors]:
        sender, receiver = (
            table[: self._num_nodes]
            if self._nodes is None
            else Grouping(self._nodes, self._num_nodes).sum(table[: len(self._nodes)])
            for table in counts[:2]
        )
        terms = zip(self.specs, self.slices, counts.heights, counts.pairs, strict=True)
        return [
            Slots(
                cells.sum(axis=1),
                sender[:, part],
                receiver[:, part],
                None if pair is None else pair.reshape(spec.num_groups, spec.num_groups, -1),
                cells,
            )
            for spec, part, cells, pair in terms
        ]


def heights(spec: TermSpec, factors: Factors) -> Array:
    """Scale × curve × envelope, shape (K, cells); one cell if the term has no curve."""
    scale = factors.scale[:, None]
    return scale if spec.clock is None else scale * factors.curve * spec.clock.envelope


@lru_cache(maxsize=64)
def _compiled(function: Callable[..., Any], layout: Layout, mesh: Mesh | None) -> Callable:
    run = partial(function, layout)
    if mesh is None:
        return jax.jit(run)
    return jax.jit(
        jax.shard_map(
            lambda packed, chunks: jax.lax.psum(run(packed, chunks), _AXIS),
            mesh=mesh,
            in_specs=(PartitionSpec(), PartitionSpec(_AXIS)),
            out_specs=PartitionSpec(),
            check_vma=False,
        )
    )
